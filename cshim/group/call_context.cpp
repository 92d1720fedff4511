#include "group/call_context.h"

#include <unistd.h>

#include "base/hash.h"

namespace ddpffi {
namespace {

using ThreadOrderSlot = ProcessWide<std::shared_ptr<ThreadOrder>>;

constexpr const char* kThreadAdvice = "give each thread a group of its own";

std::optional<Error> find_swapped_threads(const std::vector<CallContext>& all) {
  Ranks to_older;
  Ranks to_newer;
  for (int64_t rank = 0; rank < std::ssize(all); ++rank) {
    if (all[rank].thread_switch == ThreadSwitch::kToOlder) to_older.push_back(rank);
    if (all[rank].thread_switch == ThreadSwitch::kToNewer) to_newer.push_back(rank);
  }
  if (to_older.empty() || to_newer.empty()) return std::nullopt;
  return Error(DDP_ERROR_MISMATCH,
               {"two threads use this group in one order on ", name_ranks(to_newer),
                " and in the other on ", name_ranks(to_older),
                ", so the call before this one may have given a wrong result: ", kThreadAdvice},
               to_older.size() <= to_newer.size() ? to_older : to_newer);
}

Text describe_pass(int64_t rank, const SamplerPasses::value_type& entry) {
  return {name_rank(rank), " takes share ", entry.second.rank, " of ",
          entry.first,     " samples, ",    entry.second.order};
}

std::optional<Error> find_overlapping_samplers(const std::vector<CallContext>& all) {
  const auto overlap = [&](int64_t first, const auto& its, int64_t second, const auto& other) {
    return Error(DDP_ERROR_MISMATCH,
                 {"the ranks' samplers disagree, so their shares of the data overlap: ",
                  describe_pass(first, its), ", but ", describe_pass(second, other),
                  ". All ranks need the same data set, seed, set_epoch and resume, and each its "
                  "own rank"},
                 {second});
  };
  std::optional<int64_t> first;
  // The rank that takes each share, by the number of samples and the share.
  std::map<std::pair<int64_t, int64_t>, int64_t> takers;
  for (int64_t rank = 0; rank < std::ssize(all); ++rank) {
    const SamplerPasses& passes = all[rank].passes;
    if (passes.empty()) continue;
    if (!first) first = rank;
    const SamplerPasses& firsts = all[*first].passes;
    bool has_common_data = false;
    for (const auto& entry : passes) {
      const auto same_data = firsts.find(entry.first);
      if (same_data == firsts.end()) continue;
      has_common_data = true;
      if (same_data->second.order != entry.second.order)
        return overlap(*first, *same_data, rank, entry);
      const int64_t taker =
          takers.try_emplace({entry.first, entry.second.rank}, rank).first->second;
      if (taker != rank) return overlap(taker, entry, rank, entry);
    }
    if (!has_common_data) return overlap(*first, *firsts.begin(), rank, *passes.begin());
  }
  return std::nullopt;
}

}  // namespace

void set_thread_order(std::shared_ptr<ThreadOrder> order) { ThreadOrderSlot::lock()->swap(order); }

ThreadSwitch Callers::note_other_thread(bool overlaps) {
  if (on_library_thread()) return ThreadSwitch::kUnknown;
  const std::shared_ptr<ThreadOrder> ask = *ThreadOrderSlot::lock();
  const int64_t order = ask ? (*ask)() : 0;
  const int64_t tid = gettid();
  const std::lock_guard lock(mutex_);
  last_id_ = std::this_thread::get_id();
  const int64_t last_order = std::exchange(last_order_, order);
  const int64_t last_tid = std::exchange(last_tid_, tid);
  if (last_tid == 0) return ThreadSwitch::kUnknown;
  are_several_ = true;
  const bool are_ordered = order != 0 && last_order != 0 && order != last_order;
  // Unless the runtime orders the two threads or their calls overlap, they may be one task that has
  // moved to another thread, as a goroutine does.
  if (!are_ordered && !overlaps) return ThreadSwitch::kUnknown;
  const bool is_newer = are_ordered ? order > last_order : tid > last_tid;
  return is_newer ? ThreadSwitch::kToNewer : ThreadSwitch::kToOlder;
}

void RecentPasses::note(int64_t sample_count, const SamplerPass& pass, int64_t own_rank) {
  // This bounds the map of a group that makes no collective while more and more data sets are used.
  constexpr size_t kMaxDataSets = 64;
  const std::lock_guard lock(mutex_);
  if (passes_.size() == kMaxDataSets) passes_.clear();
  SamplerPass& known = passes_.try_emplace(sample_count, pass).first->second;
  if (pass.rank == own_rank || known.rank != own_rank) known = pass;
  any_ = true;
}

SamplerPasses RecentPasses::take() {
  const std::lock_guard lock(mutex_);
  any_ = false;
  return std::exchange(passes_, {});
}

uint64_t CallContext::mix_into(uint64_t hash, const Team& team) const {
  Hash mixed = Hash().add(hash).add(static_cast<uint64_t>(thread_switch));
  for (const auto& [sample_count, pass] : passes) {
    // Mix in the share's offset from the rank. If that is equal on all ranks, no two have one
    // share.
    mixed.add(sample_count)
        .add(pass.order)
        .add((pass.rank - team.rank() + team.size()) % team.size());
  }
  return mixed.value();
}

ContextComparison compare_contexts(const Team& team, WaitContext& waiter, Signature plain,
                                   const CallContext& mine, bool has_several_threads) {
  struct RankContext {
    auto fields() { return std::tie(plain.hash, plain.balance, context, has_several_threads); }
    Signature plain;
    CallContext context;
    bool has_several_threads;
  };
  Tally tally({plain.hash, 0});
  std::vector<CallContext> all;
  Ranks threaded;
  for (const RankContext& theirs :
       team.exchange(RankContext{plain, mine, has_several_threads}, waiter)) {
    tally.add(Tally(theirs.plain));
    if (theirs.has_several_threads) threaded.push_back(std::ssize(all));
    all.push_back(theirs.context);
  }
  ContextComparison comparison{
      tally.agrees(), find_swapped_threads(all), find_overlapping_samplers(all), {}};
  if (!threaded.empty()) {
    comparison.advice =
        Text(". Several threads use this group on ", name_ranks(threaded),
             ". If they do so at once, their order differs between ranks: ", kThreadAdvice);
  }
  return comparison;
}

}  // namespace ddpffi
