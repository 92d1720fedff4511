#include "control/trail.h"

#include <algorithm>

namespace ddpffi {
namespace {

bool awaits(const Hop& hop, int64_t rank) { return std::ranges::count(hop.awaited, rank) > 0; }

std::string describe_cause(Hop::Cause cause, bool is_one) {
  const std::string has_not = is_one ? ", which has not " : ", which have not ";
  switch (cause) {
    case Hop::kUnknown:
    case Hop::kAnySender:
      return "";
    case Hop::kUnderWay:
      return is_one ? ", which has called it too" : ", which have called it too";
    case Hop::kSilent:
      return is_one ? ", which does not answer" : ", which do not answer";
    case Hop::kSilentOrLate:
      return has_not + (is_one ? "called it or does not answer" : "called it or do not answer");
    case Hop::kNotCalled:
      return has_not + "called it";
    case Hop::kNotSent:
      return has_not + "sent it";
    case Hop::kNotReceived:
      return has_not + "received it";
  }
  return "";
}

std::string name_awaited(const Hop& hop) {
  if (hop.cause == Hop::kAnySender) return "any rank";
  return hop.awaited.empty() ? "the other ranks" : name_ranks(hop.awaited).str();
}

}  // namespace

Trail::Trail(Hop first, const Trail& rest) : hops_{std::move(first)} {
  for (const Hop& hop : rest.hops_) {
    if (!deadlock().empty() || std::ranges::count(hops_, hop.rank, &Hop::rank) > 0) break;
    hops_.push_back(hop);
  }
}

Trail::Trail(Reader& in) {
  for (int64_t count = in.number(); count > 0; --count) {
    hops_.push_back({in.number(), in.text(), in.number() != 0, static_cast<Hop::Cause>(in.number()),
                     in.ranks()});
  }
}

void Trail::pack(Writer& out) const {
  out.number(std::ssize(hops_));
  for (const Hop& hop : hops_) {
    out.number(hop.rank).text(hop.call).number(hop.blocks ? 1 : 0).number(hop.cause);
    out.ranks(hop.awaited);
  }
}

Ranks Trail::deadlock() const {
  Ranks cycle;
  for (auto hop = hops_.rbegin(); hop != hops_.rend(); ++hop) {
    if (!hop->blocks || hop->cause < Hop::kNotCalled) break;
    cycle.insert(cycle.begin(), hop->rank);
    if (awaits(hops_.back(), hop->rank)) return cycle;
  }
  return {};
}

Ranks Trail::ends() const {
  const Ranks cycle = deadlock();
  return cycle.empty() ? hops_.back().awaited : cycle;
}

std::string Trail::describe_awaited() const {
  return name_awaited(first()) + describe_after(first().awaited);
}

std::string Trail::describe_after(const Ranks& named) const {
  std::string words;
  const Ranks* last_named = &named;
  for (auto hop = hops_.begin() + 1; hop != hops_.end(); ++hop) {
    words += concat(*last_named == Ranks{hop->rank} ? ", which" : "; " + name_rank(hop->rank).str(),
                    " waits in ", hop->call, " for ", name_awaited(*hop));
    last_named = &hop->awaited;
  }
  Ranks cycle = deadlock();
  if (cycle.empty()) return words + describe_cause(hops_.back().cause, last_named->size() == 1);
  std::ranges::sort(cycle);
  return concat(words, ": a deadlock of ", name_ranks(cycle).str());
}

}  // namespace ddpffi
