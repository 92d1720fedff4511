// The stand-in's caching allocator, with the rules of torch's. A freed block belongs to the stream
// that allocated it, which may use it again at once, unless other streams were recorded for it.
#pragma once

#include <cstring>
#include <list>
#include <mutex>

#include "cuda_stand_in.h"
#include "tensor/owned.h"

namespace ddpffi::stand_in {

inline constexpr int kGarbage = 0x7f;

class CachingAllocator {
 public:
  std::shared_ptr<std::byte> allocate(int64_t size, Stream stream) {
    const std::lock_guard lock(mutex_);
    auto block = std::ranges::find_if(blocks_, [&](const Block& each) {
      return each.is_free && each.stream == stream && each.memory.count == size &&
             std::ranges::all_of(each.last_uses, &Event::has_passed);
    });
    if (block == blocks_.end()) {
      block =
          blocks_.insert(block, {empty_like(plain_tensor(nullptr, DDP_UINT8, {&size, 1})), stream});
      std::memset(block->memory.data, kGarbage, size);
    }
    block->is_free = false;
    block->last_uses.clear();
    peak_ = std::max(peak_, bytes_in_use_ += size);
    return {block->memory.data, [this, block](std::byte*) { release(*block); }};
  }

  void record_stream(const std::byte* address, Stream stream) {
    const std::lock_guard lock(mutex_);
    for (Block& block : blocks_) {
      if (block.memory.data == address && block.stream != stream) block.users.push_back(stream);
    }
  }

  int64_t bytes_in_use() const { return bytes_in_use_; }
  int64_t take_peak() {
    const std::lock_guard lock(mutex_);
    return std::exchange(peak_, bytes_in_use_);
  }

 private:
  struct Block {
    Tensor memory;
    Stream stream;
    bool is_free = false;
    std::vector<Stream> users{};
    Events last_uses{};
  };

  // The stream writes to the block at once, as it would if the program allocated it again.
  void release(Block& block) {
    const std::lock_guard lock(mutex_);
    for (const Stream user : block.users) block.last_uses.push_back(cuda()->record(user));
    if (std::exchange(block.users, {}).empty()) {
      queue(block.stream,
            [&memory = block.memory] { std::memset(memory.data, kGarbage, memory.count); });
    }
    block.is_free = true;
    bytes_in_use_ -= block.memory.count;
  }

  std::mutex mutex_;
  std::list<Block> blocks_;
  std::atomic<int64_t> bytes_in_use_{0};
  int64_t peak_ = 0;
};

}  // namespace ddpffi::stand_in
