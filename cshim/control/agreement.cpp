#include "control/agreement.h"

#include <cstring>

#include "base/wire.h"
#include "control/histories.h"

namespace ddpffi {
namespace {

// What each rank tells the others after a Disagreement.
struct MismatchReport {
  auto fields() { return std::tie(claim, history); }

  Claim claim;
  History history;
};

// The tally goes after the payload, so that the payload stays aligned.
void push_tally(std::string& bytes, const Tally& tally) {
  bytes.append(reinterpret_cast<const char*>(&tally), sizeof tally);
}

Tally pop_tally(std::string& bytes) {
  Tally tally;
  std::memcpy(&tally, &bytes.at(bytes.size() - sizeof tally), sizeof tally);
  bytes.resize(bytes.size() - sizeof tally);
  return tally;
}

void merge_tallies(std::string& earlier, std::string_view later) {
  Tally tally = pop_tally(earlier);
  tally.add(pop_tally(earlier += later));
  push_tally(earlier, tally);
}

}  // namespace

std::string agree(const Team& team, WaitContext& waiter, Signature signature, std::string payload) {
  push_tally(payload, Tally(signature));
  std::string all = team.combine(std::move(payload), merge_tallies, waiter);
  waiter.note_arrival();
  pop_tally(all).require_agreement();
  return all;
}

Error disagreement_error(const std::string& opening, const char* verb,
                         const std::vector<std::string>& texts) {
  std::vector<Ranks> factions;
  std::map<std::string_view, size_t> faction_of;
  for (int64_t rank = 0; rank < std::ssize(texts); ++rank) {
    const auto [faction, is_new] = faction_of.try_emplace(texts[rank], factions.size());
    (is_new ? factions.emplace_back() : factions[faction->second]).push_back(rank);
  }
  const Ranks& largest = *std::ranges::max_element(factions, {}, &Ranks::size);
  Text text(opening, ':');
  Ranks at_fault;
  for (const Ranks& ranks : factions) {
    text.add(Text(&ranks == factions.data() ? " " : "; ", name_ranks(ranks), ' ', verb, ' ',
                  texts[ranks[0]]));
    if (&ranks != &largest) at_fault.insert(at_fault.end(), ranks.begin(), ranks.end());
  }
  return {DDP_ERROR_MISMATCH, text, at_fault};
}

Error disagreement_error(const std::string& opening, const char* verb,
                         const std::vector<Claim>& claims, int64_t rank) {
  std::vector<std::string> texts;
  Ranks refusing;
  for (const Claim& claim : claims) {
    if (claim.is_refusal) refusing.push_back(std::ssize(texts));
    texts.push_back(claim.text);
  }
  Error error = disagreement_error(opening, verb, texts);
  if (refusing.empty()) return error;
  return Error(error.code(), error.text(), refusing).as_bystander(!claims[rank].is_refusal);
}

Error explain_disagreement(const Team& team, WaitContext& waiter, const Claim& mine) {
  std::vector<Claim> claims;
  std::vector<History> histories;
  const MismatchReport own{mine, team.peer_table().call_log().history()};
  for (const std::string& bytes : team.all_gather(encode(own), waiter)) {
    auto report = decode<MismatchReport>(bytes);
    claims.push_back(std::move(report.claim));
    histories.push_back(std::move(report.history));
  }
  ErrorFields error =
      disagreement_error("the ranks' calls do not match", "called", claims, team.rank()).fields();
  // A refused call explains the mismatch by itself, so the histories would add nothing.
  if (std::ranges::none_of(claims, &Claim::is_refusal)) {
    error.text.add(explain_mismatched_histories(histories));
  }
  return Error(std::move(error));
}

}  // namespace ddpffi
