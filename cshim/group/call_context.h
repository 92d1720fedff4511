// What the ranks compare about a collective apart from its arguments: which thread made it, and
// which passes over a data set have begun since the last one.
//
// Unlike an argument, each of these may be known on only some ranks. A rank that knows any mixes it
// into the call's signature. If the signatures then differ, the ranks exchange their contexts, and
// make the call again with plain signatures unless the contexts contradict each other.
#pragma once

#include <atomic>
#include <map>
#include <mutex>
#include <thread>

#include "base/process.h"
#include "control/agreement.h"

namespace ddpffi {

// Whether a call's thread started before or after the thread that made the previous call. If two
// ranks give opposite answers, their threads have made their calls in opposite orders.
enum class ThreadSwitch : uint8_t { kUnknown, kToOlder, kToNewer };

using ThreadOrder = RuntimeCallback<DdpThreadOrder>;
// See ddpffi_set_thread_order.
void set_thread_order(std::shared_ptr<ThreadOrder> order);

// Tracks which threads call one group.
class Callers {
 public:
  // Call it for each collective, on the thread that makes it. `is_busy` says whether a blocking
  // call of another thread is in progress, and is called only if the thread has changed.
  template <class IsBusy>
  ThreadSwitch note_call(const IsBusy& is_busy) {
    const bool is_same = last_id_.load(std::memory_order_relaxed) == std::this_thread::get_id();
    return is_same ? ThreadSwitch::kUnknown : note_other_thread(is_busy());
  }
  bool are_several() const { return are_several_; }

 private:
  ThreadSwitch note_other_thread(bool overlaps);

  std::atomic<std::thread::id> last_id_;
  std::atomic<bool> are_several_{false};
  std::mutex mutex_;
  int64_t last_order_ = 0;
  int64_t last_tid_ = 0;
};

// One rank's pass over a data set that is sharded among as many ranks as the group has.
struct SamplerPass {
  auto fields() { return std::tie(rank, order); }
  int64_t rank = 0;
  // Describes the order of the samples, and where in it the pass starts.
  std::string order;
};
// By the number of samples.
using SamplerPasses = std::map<int64_t, SamplerPass>;

// The passes that have begun since a group's last collective.
class RecentPasses {
 public:
  // Keeps the latest pass for each number of samples, but prefers one whose rank is `own_rank`.
  void note(int64_t sample_count, const SamplerPass& pass, int64_t own_rank);
  bool any() const { return any_.load(std::memory_order_relaxed); }
  SamplerPasses take();

 private:
  std::atomic<bool> any_{false};
  std::mutex mutex_;
  SamplerPasses passes_;
};

struct CallContext {
  // Returns a signature's `hash` with this context mixed in.
  uint64_t mix_into(uint64_t hash, const Team& team) const;
  auto fields() { return std::tie(thread_switch, passes); }

  ThreadSwitch thread_switch = ThreadSwitch::kUnknown;
  SamplerPasses passes{};
};

struct ContextComparison {
  // Whether the plain signatures agree.
  bool calls_agree = true;
  std::optional<Error> swapped_threads;
  std::optional<Error> overlapping_samplers;
  // To add to the explanation of a mismatch.
  Text advice;
};

// Every rank calls after a Disagreement, with its plain signature, and all get the same answer.
ContextComparison compare_contexts(const Team& team, WaitContext& waiter, Signature plain,
                                   const CallContext& mine, bool has_several_threads);

}  // namespace ddpffi
