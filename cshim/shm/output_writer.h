// Copies into a collective's outputs, past the cache if they are too large to stay in it.
#pragma once

#include "shm/pieces.h"

#ifdef __SSE2__
#include <emmintrin.h>
#endif

namespace ddpffi {

// An ordinary store first reads the line that it will overwrite; a streaming one does not.
class OutputWriter {
 public:
  explicit OutputWriter(BytesList outputs) {
    size_t total = 0;
    for (const Bytes& output : outputs) total += output.size();
    streams_ = total >= kSmallestStreamed;
  }
  OutputWriter(const OutputWriter&) = delete;
  OutputWriter& operator=(const OutputWriter&) = delete;
  ~OutputWriter() {
#ifdef __SSE2__
    if (streams_) _mm_sfence();
#endif
  }

  void copy(Bytes to, const std::byte* from) const {
#ifdef __SSE2__
    if (streams_ && to.data() != from) {
      constexpr size_t kVector = sizeof(__m128i);
      const Bytes head = window(to, 0, -reinterpret_cast<uintptr_t>(to.data()) % kVector);
      copy_bytes(head, from);
      size_t done = head.size();
#pragma GCC unroll 4
      for (; done + kVector <= to.size(); done += kVector) {
        _mm_stream_si128(reinterpret_cast<__m128i*>(to.data() + done),
                         _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + done)));
      }
      to = to.subspan(done);
      from += done;
    }
#endif
    copy_bytes(to, from);
  }

 private:
  static constexpr size_t kSmallestStreamed = 4 << 20;

  bool streams_ = false;
};

}  // namespace ddpffi
