// A collective's copies into staging memory and out of it.
#pragma once

#include "shm/pieces.h"

#ifdef __SSE2__
#include <emmintrin.h>
#endif

namespace ddpffi {

// Within the cache, memcpy is fastest. Beyond it, fetching ahead pays, and so do streaming stores,
// which do not first read the lines that they will overwrite.
class Copier {
 public:
  // `footprint` is the size of all ranks' inputs and outputs together.
  explicit Copier(size_t footprint) : exceeds_cache_(footprint >= kCacheSize) {}
  Copier(const Copier&) = delete;
  Copier& operator=(const Copier&) = delete;
  ~Copier() {
#ifdef __SSE2__
    if (exceeds_cache_) _mm_sfence();
#endif
  }

  // Lines that this rank has not just read are a peer's. Only memcpy overwrites those without
  // fetching them, which takes three times as long between distant cores.
  void stage(std::byte* to, Bytes from, bool just_read) const {
    if (!just_read) return ddpffi::stage(to, from);
    copy({to, from.size()}, from.data(), false);
  }
  void deliver(Bytes to, const std::byte* from) const { copy(to, from, true); }

 private:
  // Larger caches are shared among more cores.
  static constexpr size_t kCacheSize = 32 << 20;

  void copy(Bytes to, const std::byte* from, bool past_cache) const {
    if (!exceeds_cache_) return copy_bytes(to, from);
    if (to.data() != from) find_copy_kernel(past_cache)(to.data(), from, to.size());
  }

  const bool exceeds_cache_;
};

}  // namespace ddpffi
