// Cutting messages into pieces.
#pragma once

#include <algorithm>

#include "tensor/bytes.h"

namespace ddpffi {

// A multiple of every element's size, and of the cache line's.
inline constexpr size_t kAlignment = 64;

inline size_t divide_up(size_t size, size_t by) { return (size + by - 1) / by; }
inline size_t align_up(size_t size) { return divide_up(size, kAlignment) * kAlignment; }

// The part of `data` that starts at `offset`; empty past its end.
inline Bytes slice(Bytes data, size_t offset, size_t size) {
  offset = std::min(offset, data.size());
  return data.subspan(offset, std::min(size, data.size() - offset));
}

inline std::vector<Bytes> pieces_of(Bytes data, size_t size) {
  std::vector<Bytes> pieces;
  for (size_t offset = 0; offset < data.size(); offset += size) {
    pieces.push_back(slice(data, offset, size));
  }
  return pieces;
}

// The part of `data` that `rank` reduces.
inline Bytes share_of(Bytes data, int64_t rank, int64_t ranks) {
  const size_t size = divide_up(data.size(), kAlignment * ranks) * kAlignment;
  return slice(data, size * rank, size);
}

inline std::vector<Bytes> shares_of(Bytes data, int64_t ranks) {
  std::vector<Bytes> shares(ranks);
  for (int64_t rank = 0; rank < ranks; ++rank) shares[rank] = share_of(data, rank, ranks);
  return shares;
}

inline size_t largest(BytesList list) { return std::ranges::max(list, {}, &Bytes::size).size(); }

inline size_t total_size(BytesList list) {
  size_t total = 0;
  for (const Bytes& bytes : list) total += bytes.size();
  return total;
}

inline void stage(std::byte* to, Bytes from) { copy_bytes({to, from.size()}, from.data()); }

}  // namespace ddpffi
