// A socket that never blocks, with what is still to be sent and what has not been read yet.
#pragma once

#include <deque>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "base/fd.h"
#include "net/tls.h"

namespace ddpffi {

// One thread may send while another receives. With TLS, all bytes and counts here are plaintext.
class Channel {
 public:
  // Until there is a socket, the outbox only fills.
  explicit Channel(Fd socket = {}) : socket_(std::move(socket)) {}

  const Fd& socket() const { return socket_; }
  // Takes over the connection of `other`, with its TLS session and all that it has received. This
  // channel must have no socket yet, and keeps its own outbox.
  void adopt(Channel other);

  // Encrypts from here on, and takes the unread bytes for the start of the handshake. That advances
  // only as the owner calls both receive() and flush().
  void use(std::unique_ptr<Tls> tls);
  bool has_tls() const { return tls_ != nullptr; }
  bool is_shaking_hands() const { return tls_ && !tls_->is_established(); }

  // Append to this, and flush.
  std::string& outbox() { return outbox_; }
  // Passes a copy of `descriptor` with the next byte that is appended. For Unix sockets.
  void attach(int descriptor);
  // With `more_follows`, TCP may keep the bytes until the next flush or push(), or until the
  // process exits.
  void flush(bool more_follows = false);
  void push();
  size_t unsent() const { return outbox_.size() - sent_; }
  // Whether flush() has more to do once the socket can take more.
  bool is_backed_up() const { return tls_ ? !records_.empty() : unsent() > 0; }
  // The count of all bytes that the kernel has taken, or that can no longer be sent.
  uint64_t flushed() const { return flushed_; }
  // The errno that ended sending, or 0.
  int send_error() const { return send_error_; }

  // Returns whether anything came.
  bool receive();
  // Reads at most 64 KiB. Returns whether more may be waiting.
  bool receive_once();
  std::string_view unread() const { return std::string_view(inbox_).substr(read_); }
  void consume(size_t size);
  // The next descriptor that the peer attached. Empty if the system forbade passing it.
  Fd take_attachment();
  // Set once nothing more will arrive: an errno, or 0 if the peer closed the connection.
  std::optional<int> ending() const { return ending_; }

 private:
  void flush_plaintext(int flags);
  void flush_records(int flags);
  void end_sending(int error_number);

  Fd socket_;
  std::unique_ptr<Tls> tls_;

  std::string outbox_;
  size_t sent_ = 0;
  uint64_t flushed_ = 0;
  int send_error_ = 0;
  std::deque<std::pair<uint64_t, Fd>> to_attach_;
  // TLS records that the kernel has yet to take, and how much of the outbox they hold.
  std::string records_;
  size_t encrypted_ = 0;

  std::string inbox_;
  size_t read_ = 0;
  std::deque<Fd> attached_;
  std::optional<int> ending_;
};

}  // namespace ddpffi
