#include "elastic/replica.h"

#include "base/hash.h"
#include "elastic/membership.h"
#include "elastic/transfer.h"
#include "group/small_calls.h"

namespace ddpffi {
namespace {

// The largest state of which a rank keeps a copy before the program has shown that it needs one.
constexpr size_t kMaxSpareCopyBytes = 64 << 20;
// The members' pause for a newcomer lasts at most this long, and as long again as this rate needs.
constexpr Millis kTimeForNewcomer{10'000};
constexpr size_t kNewcomerBytesPerMillisecond = 4 << 10;

// For ranks that the job needs. It ends a transfer only if the network has all but stopped.
Millis generous_limit(const Group& group, size_t bytes) {
  return default_patience(group.options()) + Millis(bytes >> 10);
}

}  // namespace

// The steps for which a rank has the state. -1 means none.
struct Replica::Claim {
  int64_t live;
  int64_t copy;
  int64_t checkpoint;
  int64_t is_shared;
};

struct Replica::Header {
  auto fields() { return std::tie(settings, step, differences, manifest); }

  std::string settings;
  int64_t step = 0;
  Differences differences;
  Manifest manifest;
};

void Replica::align(Group& group) {
  const Millis patience = default_patience(group.options());
  const bool is_live = is_whole_ && is_shared_;
  const Claim mine{is_whole_ ? step_ : -1, copy_step_,
                   folder_ && !is_live ? folder_->newest_step() : -1, is_shared_ ? 1 : 0};
  const std::vector<Claim> claims = all_gather(group, mine, "comparing the ranks' states");
  const bool has_started = std::ranges::any_of(claims, &Claim::is_shared);
  const auto in_memory = [&](const Claim& claim) {
    return has_started && claim.is_shared == 0 ? -1 : std::max(claim.live, claim.copy);
  };
  const auto best = std::ranges::max_element(claims, {}, in_memory);
  const auto saved = std::ranges::max_element(claims, {}, &Claim::checkpoint);
  // A checkpoint is only for a job that is starting, or in which no rank has a whole state.
  const bool is_any_live = std::ranges::any_of(
      claims, [](const Claim& claim) { return claim.is_shared != 0 && claim.live >= 0; });
  const bool resumes = !is_any_live && saved->checkpoint >= 0 &&
                       saved->checkpoint >= in_memory(*best) + (has_started ? 1 : 0);
  if (!resumes && in_memory(*best) < 0) {
    fail(DDP_ERROR_PEER_LOST, "the job's state is lost: a rank was lost while the others were ",
         "changing theirs, and they have neither a copy nor a checkpoint");
  }
  if (resumes) resumed_step_ = std::max(resumed_step_, saved->checkpoint);
  if (!has_started && (resumes ? saved->checkpoint : in_memory(*best)) < resumed_step_) {
    fail(DDP_ERROR_PEER_LOST, "no rank that is left can read the checkpoint of step ",
         resumed_step_);
  }

  const LongWork work(group);
  Ranks holders{(resumes ? saved : best) - claims.begin()};
  std::vector<OwnEntries> by_rank;
  if (resumes) {
    if (group.rank() == holders[0]) by_rank = read_checkpoint(group, saved->checkpoint);
  } else if (!has_started) {
    if (group.rank() == holders[0]) start_from_own_state();
  } else {
    const int64_t step = in_memory(*best);
    holders = all_ranks(group.size());
    std::erase_if(holders, [&](int64_t rank) { return in_memory(claims[rank]) != step; });
    if (mine.live != step && copy_step_ == step) restore_copy();
  }
  spread(group, holders);
  barrier(group, "the transfer of the job's state", patience);
  if (resumes) take_own_entries(group, by_rank, holders[0]);
}

bool Replica::undo_step() {
  if (copy_step_ == step_) restore_copy();
  return copy_step_ == step_;
}

void Replica::restore_copy() {
  is_whole_ = false;
  load_state(runtime_, runtime_.save(), copy_);
  std::tie(step_, is_whole_) = std::pair(copy_step_, true);
}

void Replica::start_from_own_state() {
  const JobState own = runtime_.save();
  for (const JobState::Entry& entry : own.entries()) {
    if ((entry.flags & DDP_STATE_MAY_START_DIFFERENT) == 0) continue;
    differences_.start_hashes[entry.name] = entry.hash();
  }
  is_shared_ = true;
}

std::vector<OwnEntries> Replica::read_checkpoint(const Group& group, int64_t step) {
  if (!folder_) fail(DDP_ERROR_MISMATCH, "only some ranks of the job have a checkpoint folder");
  const std::string path = folder_->path_of(step);
  Checkpoint checkpoint(path);
  const JobState own = runtime_.save();
  require_same_lines(own.description, checkpoint.manifest().description, "this process", path);
  const bool is_new = !is_shared_;
  is_whole_ = false;
  if (is_new) start_from_own_state();
  differences_.names.merge(checkpoint.differing_names());
  load_state(runtime_, own, checkpoint.manifest(), checkpoint,
             [&](const JobState::Entry& entry) { return differences_.keeps(entry, is_new); });
  std::tie(step_, is_whole_) = std::pair(step, true);
  return checkpoint.read_by_rank(group.size());
}

// In each round, every rank that has the state gives it to one that has not.
void Replica::spread(Group& group, Ranks holders) {
  Ranks lacking;
  std::ranges::set_difference(all_ranks(group.size()), holders, std::back_inserter(lacking));
  std::optional<JobState> state;
  for (size_t next = 0; next < lacking.size();) {
    for (const int64_t source : Ranks(holders)) {
      if (next == lacking.size()) break;
      const int64_t receiver = holders.emplace_back(lacking[next++]);
      if (group.rank() == receiver) receive(group, source);
      if (group.rank() != source) continue;
      if (!state) state = runtime_.save();
      Transfer(group, receiver, group.options().timeout,
               generous_limit(group, state->size_in_bytes()))
          .send(header_for(*state), *state);
    }
  }
}

void Replica::take_own_entries(Group& group, const std::vector<OwnEntries>& by_rank,
                               int64_t reader) {
  OwnEntries mine = broadcast_message(group, by_rank, reader).at(group.rank());
  if (!mine.entries.empty()) {
    const JobState own = runtime_.save();
    JobState values = own;
    mine.put_into(values);
    load_state(runtime_, own, values);
  }
  barrier(group, "resuming from a checkpoint", default_patience(group.options()));
}

void Replica::give_to_newcomers(Group& grown, int64_t member_count, bool may_wait) {
  if (grown.rank() >= member_count) return receive(grown, grown.rank() % member_count);
  if (grown.rank() + member_count >= grown.size()) return;
  const JobState state = runtime_.save();
  const size_t bytes = state.size_in_bytes();
  const Millis limit = may_wait ? generous_limit(grown, bytes)
                                : kTimeForNewcomer + Millis(bytes / kNewcomerBytesPerMillisecond);
  const Millis timeout = std::min(kTimeForNewcomer, grown.options().timeout);
  for (int64_t rank = grown.rank() + member_count; rank < grown.size(); rank += member_count) {
    Transfer(grown, rank, timeout, limit).send(header_for(state), state);
  }
}

std::string Replica::header_for(const JobState& state) const {
  return encode(Header{settings_, step_, differences_, state.manifest()});
}

void Replica::receive(Group& group, int64_t source) {
  const JobState own = runtime_.save();
  Transfer transfer(group, source, group.options().timeout,
                    generous_limit(group, own.size_in_bytes()));
  auto header = decode<Header>(transfer.receive_header());
  const Text owner = name_rank(group.rank());
  require_same_lines(own.description, header.manifest.description, owner, "the job");
  require_same_lines(settings_, header.settings, owner, "the job");
  differences_.names.merge(header.differences.names);
  differences_.start_hashes = std::move(header.differences.start_hashes);
  is_whole_ = false;
  load_state(runtime_, own, header.manifest, transfer,
             [&](const JobState::Entry& entry) { return differences_.keeps(entry, !is_shared_); });
  step_ = header.step;
  is_whole_ = is_shared_ = true;
  transfer.confirm();
}

void Replica::copy_state() { copy_state(runtime_.save()); }

void Replica::copy_state(const JobState& state) {
  copy_step_ = -1;
  copy_.copy_from(state);
  copy_step_ = step_;
}

uint64_t Replica::inspect(bool must_copy) {
  const JobState state = runtime_.save();
  if (must_copy || state.size_in_bytes() <= kMaxSpareCopyBytes) {
    copy_state(state);
  } else {
    std::tie(copy_, copy_step_) = std::pair(JobState(), -1);
  }
  hashes_.clear();
  for (const JobState::Entry& entry : state.entries()) {
    if ((entry.flags & (DDP_STATE_MAY_DIFFER | DDP_STATE_MAY_START_DIFFERENT)) == 0) continue;
    if (!differences_.names.contains(entry.name)) hashes_[entry.name] = entry.hash();
  }
  Hash all;
  for (const auto& [name, hash] : hashes_) all.add(hash);
  return all.value();
}

// An entry that a rank lacks, or already knows to differ, differs too.
void Replica::learn_differences(Group& group) {
  const auto all = all_gather_messages(group, hashes_);
  const auto compare = [&](const auto& some, const auto& others) {
    for (const auto& [name, hash] : some) {
      if (!others.contains(name) || others.at(name) != hash) differences_.names.insert(name);
    }
  };
  for (const auto& theirs : all) {
    compare(theirs, hashes_);
    compare(hashes_, theirs);
  }
}

std::optional<Error> Replica::save_checkpoint(Group& group) {
  constexpr const char* kLabel = "saving a checkpoint";
  const Millis patience = default_patience(group.options());
  const LongWork work(group);
  JobState state;
  if (group.rank() == 0 || !differences_.names.empty()) state = runtime_.save();
  barrier(group, kLabel, patience);
  std::vector<OwnEntries> by_rank;
  const std::string mine = encode(OwnEntries::of(state, differences_.names));
  for (const std::string& bytes : ValueCall(group, {}).gather(mine, 0)) {
    by_rank.push_back(decode<OwnEntries>(bytes));
  }
  std::optional<Error> error;
  if (group.rank() == 0) error = catch_error([&] { folder_->save(step_, state, by_rank); });
  if (error && error->code() == DDP_ERROR_INTERRUPTED) throw Error(*error);
  barrier(group, kLabel, patience);
  const auto failure =
      broadcast_message(group, error ? std::optional(PackedError(*error)) : std::nullopt, 0);
  if (!failure || error) return error;
  return Error(DDP_ERROR_SYSTEM,
               {name_rank(0), " could not save the checkpoint: ", failure->unpack().text()}, {0})
      .as_bystander();
}

}  // namespace ddpffi
