#include "control/histories.h"

#include <algorithm>

namespace ddpffi {
namespace {

// The number of the first call that differs, among those that both remember, or 0.
int64_t first_difference(const History& one, const History& other) {
  for (int64_t number = std::max(one.first, other.first);
       number <= std::min(one.last(), other.last()); ++number) {
    if (one.at(number).hash != other.at(number).hash) return number;
  }
  return 0;
}

Text describe_difference(int64_t number, int64_t rank, const History& history, int64_t other_rank,
                         const History& other) {
  const Text ours(history.at(number).words, " on ", name_rank(rank));
  const Text theirs(other.at(number).words, " on ", name_rank(other_rank));
  return {"; the histories first differ at call #", number, ", which was ", ours, " and ", theirs};
}

// Whether, earlier in `ahead`, a call like `behind`'s last was directly followed by one like
// `ahead`'s last. That suggests that `ahead` has now skipped a call.
bool has_followed(const History& ahead, const History& behind) {
  for (int64_t number = ahead.first + 1; number < ahead.last(); ++number) {
    if (ahead.at(number - 1).hash == behind.calls.back().hash &&
        ahead.at(number).hash == ahead.calls.back().hash) {
      return true;
    }
  }
  return false;
}

}  // namespace

Text explain_mismatched_histories(const std::vector<History>& histories) {
  const History& base = histories[0];
  const int64_t now = base.last();
  if (now < 2) return {};
  int64_t earliest = now + 1;
  int64_t odd = 0;
  for (int64_t rank = 1; rank < std::ssize(histories); ++rank) {
    const int64_t number = first_difference(base, histories[rank]);
    if (number != 0 && number < earliest) std::tie(earliest, odd) = std::pair(number, rank);
  }
  if (earliest < now) {
    return {"; this is call #", now, describe_difference(earliest, 0, base, odd, histories[odd])};
  }
  Text text("; the histories first differ at this call, #", now, ", which follows ",
            base.at(now - 1).words);
  if (earliest > now) return text;
  const bool odd_is_ahead = has_followed(histories[odd], base);
  if (odd_is_ahead != has_followed(base, histories[odd])) {
    const History& behind = odd_is_ahead ? base : histories[odd];
    text.add(Text("; going by the earlier calls, ", name_rank(odd_is_ahead ? odd : 0),
                  " has skipped one ", behind.calls.back().words));
  }
  return text;
}

Text explain_late_history(int64_t waiter, const History& ahead, int64_t late,
                          const History& behind) {
  if (const int64_t number = first_difference(ahead, behind)) {
    return describe_difference(number, waiter, ahead, late, behind);
  }
  Text text("; this is call #", ahead.last(), ", and ", name_rank(late));
  if (behind.calls.empty()) return {text, " has made none in this group"};
  return {text, "'s history ends at #", behind.last(), ", ", behind.calls.back().words};
}

}  // namespace ddpffi
