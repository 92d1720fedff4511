#include "bootstrap/rendezvous.h"

#include <algorithm>

#include "base/process.h"
#include "base/wire.h"
#include "control/agreement.h"
#include "store/launchers.h"

namespace ddpffi {
namespace {

// Every release uses the same keys and layouts here, so that different releases find each other
// and can report the mismatch.
constexpr const char* kNameKey = "ddpffi/meeting";

struct RendezvousAnswer {
  auto fields() { return std::tie(size, text); }

  int64_t size = 0;
  std::string text;
};

// A rank of another job sets the first, and rank 0 replies with its own job in the second.
std::string question_key(const std::string& name) { return concat("ddpffi/", name, "/which-job"); }
std::string job_key(const std::string& name) { return concat("ddpffi/", name, "/job"); }

Error other_job_error(const std::string& ours, const std::string& theirs) {
  const auto describe_job = [](const std::string& job) {
    return job.empty() ? "a job with no name" : "the job " + quote(job);
  };
  return {DDP_ERROR_MISMATCH,
          {"this process belongs to ", describe_job(ours), ", but the store is in use by ",
           describe_job(theirs),
           ". Give each job its own port or file. If they are meant to be one job, set "
           "TORCHELASTIC_RUN_ID to the same value for all ranks"}};
}

// Any other server may be meant for one job after another.
bool ends_with_this_job(const Store& store) {
  return is_launchers_own_store(store.port().value_or(0)) || store.is_served_here();
}

// A poll has about five queries. Once a wait has lasted, all ranks together make about 10,000 a
// second, which leaves the server time for those that are still connecting.
Backoff rendezvous_backoff(int64_t rank, int64_t size) {
  const Micros shortest(rank == 0 ? 200 : 100 * size);
  // The upper limit is well within the time for which rank 0 waits until a failure has been read.
  const auto longest = std::clamp<Micros>(5 * shortest, Millis(25), Millis(500));
  return {shortest, std::max(shortest, longest)};
}

}  // namespace

Rendezvous::Rendezvous(const Store& store, int64_t rank, int64_t size, std::string job,
                       Millis timeout)
    : store_(store.until_closed()),
      no_wait_store_(store.with_timeout(Millis(0))),
      rank_(rank),
      size_(size),
      deadline_(timeout),
      job_(std::move(job)),
      // wait_status() queries the store once for each rank. Later ranks call it less often, to
      // spare the store.
      wait_(kForming, rank, size, Micros(50 * size * (1 + rank))),
      backoff_(rendezvous_backoff(rank, size)) {
  deadline_.expired();  // Starts its clock.
}

std::string Rendezvous::key_of_round(int64_t round, const std::string& leaf) const {
  // Jobs that wait for their rank 0 on one store must not overwrite each other's answers.
  return concat("ddpffi/", name_.empty() ? tokens_.suffix() : name_, '/', round, '/', leaf);
}

void Rendezvous::publish(const std::string& key, const std::string& value) {
  published_.push_back(key);
  store_.set(key, value);
}

void Rendezvous::pause() {
  poll_interrupt();
  liveness_.poll_failures();
  if (next_look_at_server_.expired()) {
    next_look_at_server_ = Deadline(next_look_at_server_.timeout());
    if (!has_rank_0()) require_own_store();
    liveness_.poll_server();
  }
  wait_.update([&] { return wait_status(); });
  store_.release_connection();
  backoff_.sleep();
}

const Route& Rendezvous::route_to_store() {
  if (!route_) route_ = store_.route();
  return *route_;
}

std::vector<std::string> Rendezvous::all_gather(const std::string& mine) {
  if (++round_ == 1) {
    if (rank_ == 0 && size_ > 1 && ends_with_this_job(store_)) store_.claim_for(job_);
    require_own_store();
    liveness_.arrive(route_to_store());
  }
  std::vector<std::string> texts = rank_ == 0 ? collect(mine) : answer(mine);
  wait_.end();
  store_.release_connection();
  return texts;
}

void Rendezvous::throw_if_given_up() const {
  if (!has_rank_0()) return;
  if (const auto cause = store_.try_get(failure_key())) throw decode<PackedError>(*cause).unpack();
}

std::vector<std::string> Rendezvous::collect(const std::string& mine) {
  if (round_ == 1) {
    name_ = tokens_.make();
    publish(kNameKey, name_);
  }
  std::vector<std::string> texts{mine};
  std::vector<int64_t> sizes{size_};
  for (int64_t batch = size_; std::ssize(texts) < size_;) {
    Keys keys;
    for (int64_t rank = std::ssize(texts); rank < size_ && std::ssize(keys) < batch; ++rank) {
      keys.push_back(round_key(concat(rank)));
    }
    const std::optional<Values> answers = store_.try_multi_get(keys);
    for (const std::string& bytes : answers.value_or(Values())) {
      auto answer = decode<RendezvousAnswer>(bytes);
      sizes.push_back(answer.size);
      texts.push_back(std::move(answer.text));
    }
    require_one_size(sizes);
    batch = answers ? 2 * batch : std::max<int64_t>(1, batch / 4);
    if (answers || keys.size() > 1) continue;
    throw_if_given_up();
    require_not_displaced(kNameKey, name_);
    reply_to_other_jobs();
    if (deadline_.expired()) throw timeout_waiting_for(absent_ranks());
    pause();
  }
  std::string list;
  for (const std::string& text : texts) list += encode(text);
  publish(round_key("all"), list);
  return texts;
}

void Rendezvous::reply_to_other_jobs() {
  if (std::ranges::count(published_, job_key(name_)) == 0 && store_.check({question_key(name_)})) {
    publish(job_key(name_), job_);
  }
}

void Rendezvous::ask_other_job(const std::string& name) {
  if (std::ranges::count(published_, question_key(name)) == 0) publish(question_key(name), "");
  if (const auto theirs = store_.try_get(job_key(name))) throw other_job_error(job_, *theirs);
}

void Rendezvous::require_own_store() const {
  if (size_ == 1) return;
  if (const auto theirs = store_.claimant(); theirs && theirs != job_) {
    throw other_job_error(job_, *theirs);
  }
}

Error Rendezvous::timeout_waiting_for(const Ranks& late) const {
  return timeout_error(kForming, deadline_.timeout(), late, no_wait_store_.explain_timeout());
}

// Only the ranks that every size includes are sure to come, so the others are not waited for.
void Rendezvous::require_one_size(const std::vector<int64_t>& sizes) const {
  const auto [least, most] = std::ranges::minmax(sizes);
  if (least == most || std::ssize(sizes) < least) return;
  std::vector<std::string> texts;
  texts.reserve(sizes.size());
  for (const int64_t size : sizes) texts.push_back(concat(size, " ranks"));
  throw disagreement_error("the ranks disagree about the group", "asked for", texts);
}

// Stale values were written before ours. So if ours has been overwritten, another live process has
// the same rank.
void Rendezvous::require_not_displaced(const std::string& key, const std::string& mine) const {
  if (store_.try_get(key).value_or(mine) == mine) return;
  throw Error(DDP_ERROR_MISMATCH, {"two processes came to the group as ", name_rank(rank_)},
              {rank_});
}

std::vector<std::string> Rendezvous::answer(const std::string& mine) {
  const std::string answer = encode(RendezvousAnswer{size_, mine});
  for (bool answered = false;; pause()) {
    // Read the name before the outcome, because rank 0 removes the name after writing the outcome.
    std::string name = round_ == 1 ? store_.try_get(kNameKey).value_or("") : name_;
    if (tokens_.is_foreign(name)) ask_other_job(std::exchange(name, name_));
    if (answered) {
      auto texts = decode_all<std::string>(store_.try_get(round_key("all")).value_or(""));
      if (rank_ < std::ssize(texts) && texts[rank_] == mine) return texts;
      throw_if_given_up();
      require_not_displaced(round_key(concat(rank_)), answer);
    }
    if (!answered || name != name_) {
      name_ = name;
      over_before_answer_ =
          round_ == 1 && (store_.check({round_key("all")}) || store_.check({failure_key()}));
      publish(round_key(concat(rank_)), answer);
      answered = true;
    }
    if (deadline_.expired()) {
      Ranks late = absent_ranks();
      if (late.empty() || !has_rank_0()) late.insert(late.begin(), 0);
      // Without rank 0 we cannot publish the cause. Leave our answer, so that nobody blames us.
      if (!has_rank_0()) published_.clear();
      throw timeout_waiting_for(late);
    }
  }
}

Ranks Rendezvous::absent_ranks() const {
  Ranks absent;
  for (int64_t rank = 1; rank < size_; ++rank) {
    if (!store_.check({round_key(concat(rank))})) absent.push_back(rank);
  }
  return absent;
}

RendezvousWait::Status Rendezvous::wait_status() const {
  // In a large group, only the rank that warns may query the store about every other rank.
  constexpr int64_t kFewRanks = 64;
  bool reports = rank_ == 0 || !has_rank_0();
  for (int64_t rank = 1; reports && rank < rank_; ++rank) {
    reports = !store_.check({round_key(concat(rank))});
  }
  Ranks absent = reports || size_ <= kFewRanks ? absent_ranks() : Ranks();
  if (!has_rank_0()) absent.insert(absent.begin(), 0);
  if (absent.empty()) return {name_, {}, "the other ranks", false};
  return {name_, absent,
          concat(name_ranks(absent).str(), absent.size() == 1 ? ", which has" : ", which have",
                 " not come"),
          reports};
}

void Rendezvous::clean_up(bool succeeded) {
  try {
    liveness_.leave(no_wait_store_, succeeded);
    for (const std::string& key : std::exchange(published_, {})) no_wait_store_.delete_key(key);
  } catch (const Error& error) {
    // Any other error means that the store has gone, and its keys with it.
    if (error.code() == DDP_ERROR_INTERRUPTED) throw;
  }
}

Error Rendezvous::give_up(const Error& error) {
  const bool interrupted = error.code() == DDP_ERROR_INTERRUPTED;
  Error first = error;
  // Rank 0 gave up before this rank came, and has now taken the store's server with it.
  const std::optional<Error>& earlier = liveness_.earlier_failure();
  if (earlier && error.code() == DDP_ERROR_PEER_LOST && !has_rank_0() &&
      catch_error([&] { no_wait_store_.check({kNameKey}); })) {
    first = *earlier;
  }
  try {
    // Trying again would not help, so even ranks that have yet to come should hear.
    if (error.code() == DDP_ERROR_SYSTEM) {
      liveness_.post_notice(no_wait_store_, cause_for_peers(error, rank_), tokens_.make());
    }
    if (has_rank_0()) {
      // This key stays, so that the rendezvous is known to be over.
      const Error cause =
          error.code() == DDP_ERROR_MISMATCH ? error : cause_for_peers(error, rank_);
      const std::string ours = encode(PackedError(cause));
      const Store store = no_wait_store_.with_timeout(interrupted ? Millis(0) : kPollInterval);
      const std::string earliest = store.compare_set(failure_key(), "", ours);
      if (earliest != ours && !interrupted) first = decode<PackedError>(earliest).unpack();
      if (rank_ == 0 && first.code() == DDP_ERROR_PEER_LOST && store_.is_served_here()) {
        liveness_.await_arrivals(store);
      }
      if (rank_ == 0) await_readers(first);
    }
    // If another process with rank 0 has overwritten the name, the key is not ours to remove.
    if (rank_ == 0 && no_wait_store_.try_get(kNameKey) != name_) std::erase(published_, kNameKey);
    clean_up(false);
  } catch (const Error& later) {
    if (later.code() == DDP_ERROR_INTERRUPTED) return later;
    // Rank 0 died and took the store's server with it, so ranks that left for that reason could not
    // publish it. Blame rank 0 alone.
    if (later.code() == DDP_ERROR_PEER_LOST && later.ranks() == Ranks{0} &&
        first.code() == DDP_ERROR_PEER_LOST && std::ranges::count(first.ranks(), 0) > 0) {
      return later;
    }
  }
  return first;
}

// The store's server may end with rank 0, so rank 0 waits until the others have read the failure. A
// rank that has read it removes its answers. It may not have given this round's yet.
void Rendezvous::await_readers(const Error& cause) const {
  const bool interrupted = cause.code() == DDP_ERROR_INTERRUPTED;
  Deadline deadline(interrupted ? 2 * kPollInterval : Millis(2000));
  // The ranks at fault may never read it.
  Deadline for_the_blamed(2 * kPollInterval);
  const Store store = no_wait_store_.with_timeout(interrupted ? Millis(0) : kPollInterval);
  for (int64_t rank = 1; rank < size_ && !deadline.expired(); ++rank) {
    const bool is_blamed = std::ranges::count(cause.ranks(), rank) > 0;
    const auto is_done = [&] {
      return (is_blamed && for_the_blamed.expired()) ||
             !store.check({key_of_round(1, concat(rank))});
    };
    poll_until(deadline, is_done, Backoff(Millis(2)));
  }
}

}  // namespace ddpffi
