#include "tensor/bytes.h"

#include <sys/mman.h>

#include <algorithm>
#include <array>

#include "base/process.h"

namespace ddpffi {
namespace {

constexpr size_t kSmallestPooled = 128 << 10;
constexpr size_t kMaxPoolSize = 64 << 20;
constexpr size_t kHugePage = 2 << 20;

// The free blocks, newest first. Some places are empty.
struct ScratchPool {
  std::array<Bytes, 16> blocks;
};

Bytes take_scratch_block(size_t size) {
  {
    auto pool = ProcessWide<ScratchPool>::lock();
    const auto fits = [&](Bytes block) { return block.size() >= size && block.size() / 4 < size; };
    if (auto* found = std::ranges::find_if(pool->blocks, fits); found != pool->blocks.end()) {
      std::rotate(found, found + 1, pool->blocks.end());
      return std::exchange(pool->blocks.back(), {});
    }
  }
  // The kernel aligns a mapping to huge pages only if its size is a multiple of them.
  const size_t unit = size < kHugePage ? kSmallestPooled : kHugePage;
  const size_t capacity = (size + unit - 1) / unit * unit;
  void* memory =
      mmap(nullptr, capacity, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) throw std::bad_alloc();
  madvise(memory, capacity, MADV_HUGEPAGE);
  return {static_cast<std::byte*>(memory), capacity};
}

}  // namespace

Scratch::Scratch(size_t size) : size_(size) {
  const Bytes block =
      size < kSmallestPooled ? Bytes(new std::byte[size], 0) : take_scratch_block(size);
  memory_ = {block.data(), Release{block.size()}};
}

void Scratch::Release::operator()(std::byte* memory) const {
  if (capacity == 0) return delete[] memory;
  if (capacity > kMaxPoolSize) return static_cast<void>(munmap(memory, capacity));
  auto pool = ProcessWide<ScratchPool>::lock();
  // Each block moves back one place. Those that no longer fit are unmapped.
  Bytes next(memory, capacity);
  size_t total = 0;
  for (Bytes& place : pool->blocks) {
    if (total + next.size() > kMaxPoolSize) {
      munmap(next.data(), next.size());
      next = {};
    }
    total += next.size();
    std::swap(place, next);
  }
  if (!next.empty()) munmap(next.data(), next.size());
}

}  // namespace ddpffi
