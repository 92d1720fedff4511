#include "net/channel.h"

#include <fcntl.h>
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

ssize_t send_some(const Fd& socket, char* data, size_t size, int descriptor) {
  Packet packet(data, size, descriptor >= 0);
  if (cmsghdr* rights = CMSG_FIRSTHDR(&packet.header)) {
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type = SCM_RIGHTS;
    rights->cmsg_len = CMSG_LEN(sizeof descriptor);
    std::memcpy(CMSG_DATA(rights), &descriptor, sizeof descriptor);
  }
  return sendmsg(socket.get(), &packet.header, MSG_NOSIGNAL);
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

void Channel::attach(int descriptor) {
  to_attach_.emplace_back(flushed_ + unsent(),
                          Fd(fcntl(descriptor, F_DUPFD_CLOEXEC, 0), "copy a file descriptor"));
}

void Channel::flush() {
  while (socket_ && unsent() > 0) {
    const bool attaches = !to_attach_.empty() && to_attach_.front().first == flushed_;
    const size_t next = attaches ? 1 : 0;
    const size_t size = next < to_attach_.size() ? to_attach_[next].first - flushed_ : unsent();
    ssize_t sent =
        send_some(socket_, &outbox_[sent_], size, attaches ? to_attach_.front().second.get() : -1);
    if (sent < 0 && is_transient(errno)) break;
    if (sent < 0 && !attaches) {
      // What the peer sent before it left is still worth reading, so receive() reports the end.
      if (send_error_ == 0) send_error_ = errno;
      // The bytes are dropped, so later ones must not follow even if the error passes.
      shutdown(socket_.get(), SHUT_WR);
      sent = static_cast<ssize_t>(size);
    }
    // Passing descriptors may be forbidden. The bytes then go without.
    if (attaches) to_attach_.pop_front();
    sent_ += std::max<ssize_t>(sent, 0);
    flushed_ += std::max<ssize_t>(sent, 0);
  }
  compact(outbox_, sent_);
}

bool Channel::receive() {
  constexpr int kMaxChunksPerCall = 64;
  std::array<char, size_t{64} << 10> chunk;  // Filled by recvmsg.
  const size_t before = inbox_.size();
  for (int chunks = 0; chunks < kMaxChunksPerCall && !ending_; ++chunks) {
    Packet packet(chunk.data(), chunk.size(), true);
    const ssize_t got = recvmsg(socket_.get(), &packet.header, MSG_CMSG_CLOEXEC);
    if (got == 0 || (got < 0 && !is_transient(errno))) ending_ = got < 0 ? errno : 0;
    if (got <= 0) break;
    inbox_.append(chunk.data(), got);
    if (const cmsghdr* rights = CMSG_FIRSTHDR(&packet.header)) {
      int descriptor = -1;
      std::memcpy(&descriptor, CMSG_DATA(rights), sizeof descriptor);
      attached_.emplace_back(descriptor, "receive a file descriptor");
    }
    if (got < std::ssize(chunk)) break;
  }
  return inbox_.size() > before;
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
