// Ranks that share only a store exchange texts through it, whatever earlier groups left there.
//
// Rank 0 publishes a fresh random name for the meeting. The others answer under whichever name they
// see, and again if it changes. Rank 0 publishes all the answers, and a rank believes only a list
// that holds its own, which it has never given before.
#pragma once

#include <string>
#include <vector>

#include "base/error.h"
#include "store/store.h"

namespace ddpffi {

class StoreMeeting {
 public:
  StoreMeeting(std::shared_ptr<Store> store, int64_t rank, int64_t size, Deadline& deadline);
  StoreMeeting(const StoreMeeting&) = delete;
  StoreMeeting& operator=(const StoreMeeting&) = delete;
  // Removes this rank's keys. Unless the meeting failed, all ranks must have left all_gather.
  ~StoreMeeting();

  std::vector<std::string> all_gather(const std::string& mine);

 private:
  std::vector<std::string> collect(const std::string& mine);
  std::vector<std::string> answer(const std::string& mine);
  Ranks absent_ranks();
  std::string round_key(const std::string& leaf) const;
  void publish(const std::string& key, const std::string& value);
  void pause();

  std::shared_ptr<Store> store_;
  const int64_t rank_;
  const int64_t size_;
  Deadline& deadline_;
  std::string name_;
  int64_t round_ = 0;
  std::vector<std::string> published_;
  std::chrono::microseconds pause_{200};
};

}  // namespace ddpffi
