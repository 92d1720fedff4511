// One stream socket to one peer, carrying whole messages. It never blocks.
#pragma once

#include <deque>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

#include "base/fd.h"

namespace ddpffi {

enum class Topic : uint8_t {
  kCall,       // Steps that all ranks take in the same order.
  kSplit,      // The meeting of a subgroup's members.
  kStore,      // Keys for Gloo's and NCCL's own set-up.
  kOffer,      // A send has been posted.
  kAccept,     // The receive of a large message has been posted.
  kReceived,   // A small or unfitting message has been dealt with.
  kDelivered,  // A large message has arrived.
  kRollCall,
  kPresent,
  kFarewell,
};
inline constexpr size_t kTopicCount = static_cast<size_t>(Topic::kFarewell) + 1;

struct Message {
  Topic topic{};
  std::string body;
  Fd attachment;
};

class Link {
 public:
  // `process` is a pidfd of the peer, if it can be had.
  Link(Fd socket, Fd process) : socket_(std::move(socket)), process_(std::move(process)) {}

  int socket() const { return socket_.get(); }
  int process() const { return process_.get(); }

  // From any thread. Returns whether bytes are left for flush(). A dead peer is no error here:
  // the reading side reports it.
  bool send(Topic topic, std::string_view body, int attachment);
  bool flush();

  // From one thread. Appends the messages that have arrived, and returns false at the stream's end.
  bool receive(std::vector<Message>& messages);
  // The errno that ended the stream, or 0.
  int end_errno() const { return end_errno_; }

 private:
  struct Outgoing {
    std::string bytes;
    Fd attachment;
  };

  bool flush_locked();
  void take_messages(std::vector<Message>& messages);

  Fd socket_;
  Fd process_;
  std::mutex sending_;
  std::deque<Outgoing> outbox_;
  std::string inbox_;
  std::deque<Fd> attachments_;
  int end_errno_ = 0;
};

}  // namespace ddpffi
