// Carries a mailbox's letters, in order: through the postbox to ranks of this host, and over links
// to the rest. The mailbox's lock guards it.
#pragma once

#include "transport/shm/postbox.h"

namespace ddpffi {

class Courier {
 public:
  Courier(Roster& roster, Postbox* postbox) : roster_(roster), postbox_(postbox) {}

  bool is_near(int64_t peer) const { return postbox_ != nullptr && postbox_->reaches(peer); }

  // `write` is given room for `size` bytes. Returns a mark for has_sent, or 0 if the letter has
  // left.
  template <class Write>
  uint64_t send(int64_t peer, Topic topic, size_t size, const Write& write) {
    const bool goes_first = is_near(peer) && (held_.empty() || !held_.contains(peer));
    if (std::byte* room = goes_first ? postbox_->reserve(peer, size) : nullptr) {
      write(room);
      postbox_->post(peer, topic, size);
      return 0;
    }
    std::string letter(size, '\0');
    write(reinterpret_cast<std::byte*>(letter.data()));
    if (!is_near(peer)) return roster_.send(peer, topic, letter);
    held_[peer].push_back({++marks_, topic, std::move(letter)});
    return marks_;
  }

  // Whether this process could exit without losing that letter.
  bool has_sent(int64_t peer, uint64_t mark) const {
    if (!is_near(peer)) return roster_.has_sent(peer, mark);
    return !held_.contains(peer) || held_.at(peer)[0].mark > mark;
  }

  bool holds_letters() const { return !held_.empty(); }
  // Posts what there is now room for. Returns whether that was anything.
  bool flush() {
    bool posted_any = false;
    for (auto& [peer, letters] : held_) {
      for (; !letters.empty(); letters.pop_front(), posted_any = true) {
        const std::string& body = letters[0].body;
        std::byte* room = postbox_->reserve(peer, body.size());
        if (room == nullptr) break;
        body.copy(reinterpret_cast<char*>(room), body.size());
        postbox_->post(peer, letters[0].topic, body.size());
      }
    }
    std::erase_if(held_, [](const auto& entry) { return entry.second.empty(); });
    return posted_any;
  }

 private:
  struct Held {
    uint64_t mark;
    Topic topic;
    std::string body;
  };

  Roster& roster_;
  Postbox* const postbox_;
  std::map<int64_t, std::deque<Held>> held_;
  uint64_t marks_ = 0;
};

}  // namespace ddpffi
