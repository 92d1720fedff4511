// Ranks that share only a store exchange texts through it, whatever earlier groups left there.
//
// Rank 0 publishes a fresh random name for the rendezvous. The others answer under whichever name
// they see, and again if it changes. Rank 0 publishes the list of all answers. A rank believes only
// a list that holds its own text, so that text must be new each time. The first rank to give up
// publishes why, which ends the rendezvous for all who have answered under that name.
//
// A rank does not answer under the name of another job. That name may be left over, so the rank
// asks whether its rank 0 is still there, and gives up only if it gets a reply. Later, when that
// job has formed its group, only its claim on the server turns the rank away: see Store::claim_for.
#pragma once

#include <string>
#include <vector>

#include "base/poll.h"
#include "bootstrap/liveness.h"
#include "monitor/rendezvous_wait.h"

namespace ddpffi {

class Rendezvous {
 public:
  Rendezvous(const Store& store, int64_t rank, int64_t size, std::string job, Millis timeout);

  // It asks the store only once, since that can take a lookup of a name.
  const Route& route_to_store();
  std::vector<std::string> all_gather(const std::string& mine);

  // Call one of these two to end the rendezvous and remove this rank's keys. finish() requires that
  // all ranks have returned from all_gather. give_up() returns the first error of any rank.
  void finish() { clean_up(true); }
  Error give_up(const Error& error);

 private:
  std::vector<std::string> collect(const std::string& mine);
  std::vector<std::string> answer(const std::string& mine);
  bool has_rank_0() const { return !name_.empty() && !over_before_answer_; }
  void throw_if_given_up() const;
  void reply_to_other_jobs();
  void ask_other_job(const std::string& name);
  void require_own_store() const;
  Error timeout_waiting_for(const Ranks& late) const;
  void require_one_size(const std::vector<int64_t>& sizes) const;
  void require_not_displaced(const std::string& key, const std::string& mine) const;
  Ranks absent_ranks() const;
  RendezvousWait::Status wait_status() const;
  void await_readers(const Error& cause) const;
  std::string key_of_round(int64_t round, const std::string& leaf) const;
  std::string round_key(const std::string& leaf) const { return key_of_round(round_, leaf); }
  std::string failure_key() const { return concat("ddpffi/", name_, "/failure"); }
  void publish(const std::string& key, const std::string& value);
  void pause();
  void clean_up(bool succeeded);

  const Store store_;
  // For cleaning up, which must not wait for a store that has stopped.
  const Store no_wait_store_;
  const int64_t rank_;
  const int64_t size_;
  Deadline deadline_;
  const std::string job_;
  const JobTokens tokens_{job_};
  Liveness liveness_{store_, rank_, size_, tokens_};
  RendezvousWait wait_;
  // Empty while rank 0 is missing. Answers under the empty name show who else has come.
  std::string name_;
  // Whether the rendezvous of this name had ended before we answered, and so is not ours.
  bool over_before_answer_ = false;
  int64_t round_ = 0;
  std::vector<std::string> published_;
  Backoff backoff_;
  Deadline next_look_at_server_{kPollInterval + Millis(size_)};
  std::optional<Route> route_;
};

}  // namespace ddpffi
