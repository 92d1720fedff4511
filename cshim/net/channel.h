// A socket that never blocks, with what is still to be sent and what has not been read yet.
#pragma once

#include <string>
#include <string_view>

#include "base/fd.h"

namespace ddpffi::tcp {

class Channel {
 public:
  explicit Channel(Fd socket) : socket_(std::move(socket)) {}

  const Fd& socket() const { return socket_; }
  // Why nothing more will arrive; empty until then.
  const std::string& ending() const { return ending_; }

  // Append to this, and flush.
  std::string& outbox() { return outbox_; }
  size_t unsent() const { return outbox_.size() - sent_; }
  void flush();

  void receive();
  std::string_view unread() const { return std::string_view(inbox_).substr(read_); }
  void consume(size_t size);

 private:
  Fd socket_;
  std::string ending_;
  std::string outbox_;
  size_t sent_ = 0;
  std::string inbox_;
  size_t read_ = 0;
};

}  // namespace ddpffi::tcp
