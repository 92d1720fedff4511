// A socket that never blocks, with what is still to be sent and what has not been read yet.
#pragma once

#include <deque>
#include <optional>
#include <string>
#include <string_view>

#include "base/fd.h"

namespace ddpffi {

// One thread may send while another receives.
class Channel {
 public:
  // Until there is a socket, the outbox only fills.
  explicit Channel(Fd socket = {}) : socket_(std::move(socket)) {}

  const Fd& socket() const { return socket_; }
  void set_socket(Fd socket) { socket_ = std::move(socket); }

  // Append to this, and flush.
  std::string& outbox() { return outbox_; }
  // Passes a copy of `descriptor` with the next byte that is appended. For Unix sockets.
  void attach(int descriptor);
  void flush();
  size_t unsent() const { return outbox_.size() - sent_; }
  // The count of all bytes that the kernel has taken, or that can no longer be sent.
  uint64_t flushed() const { return flushed_; }
  // The errno that ended sending, or 0.
  int send_error() const { return send_error_; }

  // Returns whether anything came.
  bool receive();
  std::string_view unread() const { return std::string_view(inbox_).substr(read_); }
  void consume(size_t size);
  // The next descriptor that the peer attached. Empty if the system forbade passing it.
  Fd take_attachment();
  // Set once nothing more will arrive: an errno, or 0 if the peer closed the connection.
  std::optional<int> ending() const { return ending_; }

 private:
  Fd socket_;

  std::string outbox_;
  size_t sent_ = 0;
  uint64_t flushed_ = 0;
  int send_error_ = 0;
  std::deque<std::pair<uint64_t, Fd>> to_attach_;

  std::string inbox_;
  size_t read_ = 0;
  std::deque<Fd> attached_;
  std::optional<int> ending_;
};

}  // namespace ddpffi
