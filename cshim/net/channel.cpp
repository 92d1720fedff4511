#include "net/channel.h"

#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <cstring>

namespace ddpffi {
namespace {

// The arguments of sendmsg and recvmsg, with room for one descriptor.
struct Packet {
  Packet(char* data, size_t size, bool with_descriptor) : bytes{data, size} {
    header.msg_iov = &bytes;
    header.msg_iovlen = 1;
    if (!with_descriptor) return;
    header.msg_control = control.data();
    header.msg_controllen = control.size();
  }

  iovec bytes;
  msghdr header{};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
};

ssize_t send_some(const Fd& socket, char* data, size_t size, int descriptor, int flags) {
  Packet packet(data, size, descriptor >= 0);
  if (cmsghdr* rights = CMSG_FIRSTHDR(&packet.header)) {
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type = SCM_RIGHTS;
    rights->cmsg_len = CMSG_LEN(sizeof descriptor);
    std::memcpy(CMSG_DATA(rights), &descriptor, sizeof descriptor);
  }
  return sendmsg(socket.get(), &packet.header, MSG_NOSIGNAL | flags);
}

// Drops the `done` bytes at the front once they are the larger part, which keeps the cost linear.
void compact(std::string& buffer, size_t& done) {
  constexpr size_t kMaxKept = 256 << 10;
  if (done < buffer.size() - done) return;
  buffer.erase(0, std::exchange(done, 0));
  if (buffer.capacity() > kMaxKept) buffer.shrink_to_fit();
}

bool is_transient(int error) { return error == EAGAIN || error == EINTR; }

}  // namespace

void Channel::adopt(Channel other) {
  socket_ = std::move(other.socket_);
  tls_ = std::move(other.tls_);
  records_ = std::move(other.records_);
  inbox_ = other.unread();
  attached_ = std::move(other.attached_);
  ending_ = other.ending_;
}

void Channel::use(std::unique_ptr<Tls> tls) {
  tls_ = std::move(tls);
  const std::string records = std::exchange(inbox_, {}).substr(std::exchange(read_, 0));
  if (const auto ending = tls_->decrypt(records, inbox_)) ending_ = ending;
}

void Channel::attach(int descriptor) {
  to_attach_.emplace_back(flushed_ + unsent(),
                          Fd(fcntl(descriptor, F_DUPFD_CLOEXEC, 0), "copy a file descriptor"));
}

void Channel::flush(bool more_follows) {
  if (!socket_) return;
  const int flags = more_follows ? MSG_MORE : 0;
  tls_ ? flush_records(flags) : flush_plaintext(flags);
  compact(outbox_, sent_);
}

// Setting this option sends what is waiting, also if it was set before.
void Channel::push() {
  const int on = 1;
  if (socket_) setsockopt(socket_.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
}

// What the peer sent before it left is still worth reading, so receive() reports the end.
void Channel::end_sending(int error_number) {
  if (send_error_ == 0) send_error_ = error_number;
  // Bytes are being dropped, so later ones must not follow even if the error passes.
  shutdown(socket_.get(), SHUT_WR);
}

void Channel::flush_records(int flags) {
  do {
    std::optional<size_t> taken = encrypted_;
    if (records_.empty()) taken = tls_->encrypt(std::string_view(outbox_).substr(sent_), records_);
    encrypted_ = taken.value_or(unsent());
    if (taken && records_.empty()) return;
    const ssize_t sent = send_some(socket_, records_.data(), records_.size(), -1, flags);
    if (sent < 0 && taken && is_transient(errno)) return;
    // A session that has ended gets this one try to send its alert.
    if (sent < 0 || !taken) end_sending(sent < 0 ? errno : 0);
    records_.erase(0, sent < 0 || !taken ? records_.size() : sent);
    if (!records_.empty()) return;
    sent_ += encrypted_;
    flushed_ += std::exchange(encrypted_, 0);
  } while (unsent() > 0);
}

void Channel::flush_plaintext(int flags) {
  while (unsent() > 0) {
    const bool attaches = !to_attach_.empty() && to_attach_.front().first == flushed_;
    const size_t next = attaches ? 1 : 0;
    const size_t size = next < to_attach_.size() ? to_attach_[next].first - flushed_ : unsent();
    ssize_t sent = send_some(socket_, &outbox_[sent_], size,
                             attaches ? to_attach_.front().second.get() : -1, flags);
    if (sent < 0 && is_transient(errno)) break;
    if (sent < 0 && !attaches) {
      end_sending(errno);
      sent = static_cast<ssize_t>(size);
    }
    // Passing descriptors may be forbidden. The bytes then go without.
    if (attaches) to_attach_.pop_front();
    sent_ += std::max<ssize_t>(sent, 0);
    flushed_ += std::max<ssize_t>(sent, 0);
  }
}

bool Channel::receive() {
  constexpr int kMaxChunksPerCall = 64;
  const size_t before = inbox_.size();
  for (int chunks = 0; chunks < kMaxChunksPerCall && receive_once(); ++chunks) {
  }
  return inbox_.size() > before;
}

bool Channel::receive_once() {
  if (ending_) return false;
  std::array<char, size_t{64} << 10> chunk;  // Filled by recvmsg.
  Packet packet(chunk.data(), chunk.size(), true);
  const ssize_t got = recvmsg(socket_.get(), &packet.header, MSG_CMSG_CLOEXEC);
  if (got == 0 || (got < 0 && !is_transient(errno))) ending_ = got < 0 ? errno : 0;
  if (got <= 0) return false;
  if (tls_) {
    ending_ = tls_->decrypt({chunk.data(), static_cast<size_t>(got)}, inbox_);
  } else {
    inbox_.append(chunk.data(), got);
  }
  if (const cmsghdr* rights = CMSG_FIRSTHDR(&packet.header)) {
    int descriptor = -1;
    std::memcpy(&descriptor, CMSG_DATA(rights), sizeof descriptor);
    attached_.emplace_back(descriptor, "receive a file descriptor");
  }
  return got == std::ssize(chunk);
}

void Channel::consume(size_t size) {
  read_ += size;
  compact(inbox_, read_);
}

Fd Channel::take_attachment() {
  if (attached_.empty()) return {};
  Fd first = std::move(attached_.front());
  attached_.pop_front();
  return first;
}

}  // namespace ddpffi
