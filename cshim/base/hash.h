// A hash that is the same in every build, so that ranks can compare it.
#pragma once

#include <cstdint>
#include <string_view>

namespace ddpffi {

class Hash {
 public:
  Hash& add(uint64_t value) {
    state_ = (state_ ^ value) * 0x9e3779b97f4a7c15;
    state_ ^= state_ >> 29;
    return *this;
  }
  Hash& add(std::string_view text) {
    for (const unsigned char byte : text) add(byte);
    return add(text.size());
  }

  // Never 0. The state is mixed once more, so that a sum of such values is a good hash too.
  uint64_t value() const { return Hash(*this).add(0x2545f4914f6cdd1d).add(state_).state_ | 1; }

 private:
  uint64_t state_ = 0x243f6a8885a308d3;
};

}  // namespace ddpffi
