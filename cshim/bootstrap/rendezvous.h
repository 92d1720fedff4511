// Ranks that share only a store exchange texts through it, whatever earlier groups left there.
//
// Rank 0 publishes a fresh random name for the meeting. The others answer under whichever name they
// see, and again if it changes. Rank 0 publishes all the answers, and a rank believes only a list
// that holds its own, which it has never given before. The first rank to give up publishes why,
// which ends the meeting for all who have answered under that name.
#pragma once

#include <string>
#include <vector>

#include "base/meeting_wait.h"
#include "control/presence.h"

namespace ddpffi {

class StoreMeeting {
 public:
  StoreMeeting(const Store& store, int64_t rank, int64_t size, Deadline& deadline);

  std::vector<std::string> all_gather(const std::string& mine);

  // One of these two ends the meeting, and removes this rank's keys. For the first, all ranks must
  // have left all_gather. The second returns the first cause that any rank met.
  void finish() { tidy_up(true); }
  Error give_up(const Error& error);

 private:
  std::vector<std::string> collect(const std::string& mine);
  std::vector<std::string> answer(const std::string& mine);
  void throw_if_given_up() const;
  void require_one_size(const std::vector<int64_t>& sizes) const;
  void require_not_displaced(const std::string& key, const std::string& mine) const;
  Ranks absent_ranks() const;
  MeetingWait::Sighting look_for_absent() const;
  void let_others_hear(const Error& cause) const;
  std::string round_key(const std::string& leaf) const;
  std::string failure_key() const;
  void publish(const std::string& key, const std::string& value);
  void pause();
  void tidy_up(bool has_met);

  const Store store_;
  // For tidying up, which must not wait for a store that has stopped.
  const Store hasty_store_;
  const int64_t rank_;
  const int64_t size_;
  Deadline& deadline_;
  Presence presence_{store_, rank_, size_};
  MeetingWait wait_;
  // Empty while rank 0 is missing. Answers under the empty name show who else has come.
  std::string name_;
  // Whether the meeting of this name had ended before we answered, and so is not ours.
  bool over_before_answer_ = false;
  int64_t round_ = 0;
  std::vector<std::string> published_;
  std::chrono::microseconds pause_{200};
};

}  // namespace ddpffi
