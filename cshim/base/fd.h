// An owned file descriptor that a forked child does not keep open.
#pragma once

#include <cstdint>
#include <string>
#include <utility>

namespace ddpffi {

// A child that held a dead rank's socket or lock would hide the death from everyone else.
class Fd {
 public:
  Fd() = default;
  // Takes what a system call returned. If that is negative, throws "cannot <action>: <errno>".
  Fd(int descriptor, const std::string& action);
  Fd(Fd&& other) noexcept : descriptor_(std::exchange(other.descriptor_, -1)) {}
  Fd& operator=(Fd&& other) noexcept {
    std::swap(descriptor_, other.descriptor_);
    return *this;
  }
  ~Fd();

  int get() const { return descriptor_; }
  explicit operator bool() const { return descriptor_ >= 0; }

 private:
  int descriptor_ = -1;
};

int64_t descriptor_limit();
// Throws, with the limit and the need, unless `count` more descriptors can be opened.
void require_spare_descriptors(int64_t count, const char* user);

}  // namespace ddpffi
