// Dense memory, which is all that transports see of tensors.
#pragma once

#include <cstring>
#include <memory>
#include <span>
#include <vector>

namespace ddpffi {

using Bytes = std::span<std::byte>;
// One for each rank.
using BytesList = std::span<const Bytes>;

// Copies, unless the two are the same memory.
inline void copy_bytes(Bytes to, const std::byte* from) {
  if (!to.empty() && to.data() != from) std::memcpy(to.data(), from, to.size());
}

inline std::vector<Bytes> equal_parts(Bytes whole, int64_t count) {
  const size_t size = whole.size() / count;
  std::vector<Bytes> parts(count);
  for (int64_t index = 0; index < count; ++index) parts[index] = whole.subspan(index * size, size);
  return parts;
}

// Uninitialised memory, aligned for any element.
//
// Large blocks come from a small pool that all threads share. Fresh pages would cost a fault each,
// and malloc would keep a block for every thread that has ever called.
class Scratch {
 public:
  Scratch() = default;
  explicit Scratch(size_t size);

  Bytes bytes() const { return {memory_.get(), size_}; }
  explicit operator bool() const { return memory_ != nullptr; }

 private:
  struct Release {
    void operator()(std::byte* memory) const;

    // 0 unless the block is for the pool.
    size_t capacity;
  };

  std::unique_ptr<std::byte, Release> memory_;
  size_t size_ = 0;
};

}  // namespace ddpffi
