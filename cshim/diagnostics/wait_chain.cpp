#include "diagnostics/wait_chain.h"

namespace ddpffi {
namespace {

std::string describe_cause(WaitEdge::Cause cause, bool is_one) {
  const std::string has_not = is_one ? ", which has not " : ", which have not ";
  switch (cause) {
    case WaitEdge::kUnknown:
    case WaitEdge::kAnySender:
      return "";
    case WaitEdge::kUnderWay:
      return is_one ? ", which has called it too" : ", which have called it too";
    case WaitEdge::kSilent:
      return is_one ? ", which does not answer" : ", which do not answer";
    case WaitEdge::kSilentOrLate:
      return has_not + (is_one ? "called it or does not answer" : "called it or do not answer");
    case WaitEdge::kNotCalled:
      return has_not + "called it";
    case WaitEdge::kNotSent:
      return has_not + "sent it";
    case WaitEdge::kNotReceived:
      return has_not + "received it";
  }
  return "";
}

std::string name_awaited(const WaitEdge& edge) {
  if (edge.cause == WaitEdge::kAnySender) return "any rank";
  return edge.awaited.empty() ? "the other ranks" : name_ranks(edge.awaited).str();
}

}  // namespace

WaitChain::WaitChain(WaitEdge first, const WaitChain& rest) : edges_{std::move(first)} {
  for (const WaitEdge& edge : rest.edges_) {
    if (!deadlock().empty() || std::ranges::count(edges_, edge.rank, &WaitEdge::rank) > 0) break;
    edges_.push_back(edge);
  }
}

Ranks WaitChain::deadlock() const {
  Ranks cycle;
  for (auto edge = edges_.rbegin(); edge != edges_.rend(); ++edge) {
    if (!edge->blocks || edge->cause < WaitEdge::kNotCalled) break;
    cycle.insert(cycle.begin(), edge->rank);
    if (edges_.back().awaits(edge->rank)) return cycle;
  }
  return {};
}

Ranks WaitChain::ends() const {
  const Ranks cycle = deadlock();
  return cycle.empty() ? edges_.back().awaited : cycle;
}

std::string WaitChain::describe_awaited() const {
  return name_awaited(first()) + describe_after(first().awaited);
}

std::string WaitChain::describe_after(const Ranks& named) const {
  std::string words;
  const Ranks* last_named = &named;
  for (auto edge = edges_.begin() + 1; edge != edges_.end(); ++edge) {
    words +=
        concat(*last_named == Ranks{edge->rank} ? ", which" : "; " + name_rank(edge->rank).str(),
               " waits in ", edge->call, " for ", name_awaited(*edge));
    last_named = &edge->awaited;
  }
  Ranks cycle = deadlock();
  if (cycle.empty()) return words + describe_cause(edges_.back().cause, last_named->size() == 1);
  std::ranges::sort(cycle);
  return concat(words, ": a deadlock of ", name_ranks(cycle).str());
}

}  // namespace ddpffi
