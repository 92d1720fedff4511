// A collective's copies into staging memory and out of it.
#pragma once

#include "tensor/kernels.h"
#include "transport/pieces.h"

#ifdef __SSE2__
#include <emmintrin.h>
#endif

namespace ddpffi {

inline void finish_streaming() {
#ifdef __SSE2__
  _mm_sfence();
#endif
}

// Before Zen 3, memcpy must fetch each line that it overwrites from the core that holds it.
inline bool does_memcpy_fetch_lines() {
#ifdef __x86_64__
  return __builtin_cpu_is("amdfam17h");
#else
  return false;
#endif
}

// Zen 4 overwrites a line that a peer has only read four to eight times as slowly as one that the
// peer has written, or that no cache holds. Zen 3 is of the same family. Zen 2 takes a third longer
// for such a line.
inline bool are_shared_lines_slow() {
#ifdef __x86_64__
  return __builtin_cpu_is("amdfam17h") || __builtin_cpu_is("amdfam19h");
#else
  return false;
#endif
}

// Stages data that several peers read, none of which may dirty its cache lines.
inline void stage_for_many(std::byte* to, Bytes from) {
  if (!are_shared_lines_slow() || from.size() < (4 << 10)) return stage(to, from);
  find_copy_kernel(true)(to, from.data(), from.size());
  finish_streaming();
}

// Stages data for one peer that sends nothing back through the same cache lines.
inline void stage_one_way(std::byte* to, Bytes from) {
  does_memcpy_fetch_lines() ? stage_for_many(to, from) : stage(to, from);
}

// Within the cache, memcpy is fastest. Beyond it, fetching ahead pays, and so do streaming stores,
// which do not first read the lines that they will overwrite.
class Copier {
 public:
  // `footprint` is the size of all ranks' inputs and outputs together.
  explicit Copier(size_t footprint) : exceeds_cache_(footprint >= kCacheSize) {}
  Copier(const Copier&) = delete;
  Copier& operator=(const Copier&) = delete;
  ~Copier() {
    if (exceeds_cache_) finish_streaming();
  }

  bool exceeds_cache() const { return exceeds_cache_; }
  // Overwrites cache lines that this rank has just read. Lines that a peer holds need memcpy, which
  // alone overwrites them without fetching them: a fetch takes three times as long between distant
  // cores.
  void refill(std::byte* staging, Bytes from) const {
    copy({staging, from.size()}, from.data(), false);
  }
  void deliver(Bytes to, const std::byte* from) const { copy(to, from, true); }
  // Copies out a buffer that only this rank reads, and refills it with `next`. Lines that are not
  // refilled are still dirtied if are_shared_lines_slow().
  void swap(Bytes to, std::byte* staging, Bytes next = {}) const {
    const size_t both = std::min(to.size(), next.size());
    if (both > 0) find_swap_kernel(exceeds_cache_)(to.data(), staging, next.data(), both);
    stage(staging + both, next.subspan(both));
    const Bytes rest = to.subspan(both);
    if (!are_shared_lines_slow() || rest.empty()) return deliver(rest, staging + both);
    find_swap_kernel(exceeds_cache_)(rest.data(), staging + both, nullptr, rest.size());
  }

 private:
  // A typical last-level cache. Larger caches are shared by more cores.
  static constexpr size_t kCacheSize = 32 << 20;

  void copy(Bytes to, const std::byte* from, bool past_cache) const {
    if (!exceeds_cache_) return copy_bytes(to, from);
    if (to.data() != from) find_copy_kernel(past_cache)(to.data(), from, to.size());
  }

  const bool exceeds_cache_;
};

}  // namespace ddpffi
