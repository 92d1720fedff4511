#include "control/link.h"

#include <fcntl.h>
#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <cstring>

#include "base/error.h"

namespace ddpffi {
namespace {

struct FrameHeader {
  uint32_t size;
  uint16_t topic;
  uint16_t has_attachment;
};

// The arguments of sendmsg and recvmsg, with room for one descriptor.
struct Packet {
  Packet(char* data, size_t size) : bytes{data, size} {
    header.msg_iov = &bytes;
    header.msg_iovlen = 1;
  }

  void use_control() {
    header.msg_control = control.data();
    header.msg_controllen = control.size();
  }

  iovec bytes;
  msghdr header{};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
};

ssize_t send_some(int socket, std::string& bytes, const Fd& attachment) {
  Packet packet(bytes.data(), bytes.size());
  if (attachment) {
    packet.use_control();
    cmsghdr* rights = CMSG_FIRSTHDR(&packet.header);
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type = SCM_RIGHTS;
    rights->cmsg_len = CMSG_LEN(sizeof(int));
    const int descriptor = attachment.get();
    std::memcpy(CMSG_DATA(rights), &descriptor, sizeof descriptor);
  }
  return sendmsg(socket, &packet.header, MSG_DONTWAIT | MSG_NOSIGNAL);
}

}  // namespace

bool Link::send(Topic topic, std::string_view body, int attachment) {
  const FrameHeader header{static_cast<uint32_t>(body.size()), static_cast<uint16_t>(topic),
                           attachment >= 0};
  Outgoing outgoing{std::string(reinterpret_cast<const char*>(&header), sizeof header), {}};
  outgoing.bytes.append(body);
  if (attachment >= 0) {
    outgoing.attachment = Fd(fcntl(attachment, F_DUPFD_CLOEXEC, 0), "copy a file descriptor");
  }
  const std::lock_guard lock(sending_);
  outbox_.push_back(std::move(outgoing));
  return flush_locked();
}

bool Link::flush() {
  const std::lock_guard lock(sending_);
  return flush_locked();
}

bool Link::flush_locked() {
  while (!outbox_.empty()) {
    Outgoing& next = outbox_.front();
    const ssize_t sent = send_some(socket(), next.bytes, next.attachment);
    if (sent >= 0) {
      next.attachment = Fd();
      next.bytes.erase(0, static_cast<size_t>(sent));
      if (next.bytes.empty()) outbox_.pop_front();
    } else if (errno == EAGAIN || errno == EINTR) {
      return true;
    } else if (next.attachment) {
      // Passing descriptors may be forbidden. The peer then sees a message without one.
      next.attachment = Fd();
    } else {
      outbox_.clear();
    }
  }
  return false;
}

bool Link::receive(std::vector<Message>& messages) {
  std::array<char, 32 << 10> buffer;  // Filled by recvmsg.
  for (;;) {
    Packet packet(buffer.data(), buffer.size());
    packet.use_control();
    const ssize_t size = recvmsg(socket(), &packet.header, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
    if (size < 0 && (errno == EAGAIN || errno == EINTR)) return true;
    if (size <= 0) {
      end_errno_ = size < 0 ? errno : 0;
      return false;
    }
    if (const cmsghdr* rights = CMSG_FIRSTHDR(&packet.header)) {
      int descriptor = -1;
      std::memcpy(&descriptor, CMSG_DATA(rights), sizeof descriptor);
      attachments_.emplace_back(descriptor, "receive a file descriptor");
    }
    inbox_.append(buffer.data(), static_cast<size_t>(size));
    take_messages(messages);
  }
}

void Link::take_messages(std::vector<Message>& messages) {
  size_t taken = 0;
  FrameHeader header{};
  while (inbox_.size() - taken >= sizeof header) {
    std::memcpy(&header, inbox_.data() + taken, sizeof header);
    if (header.topic >= kTopicCount) fail(DDP_ERROR_INTERNAL, "a peer sent an unknown message");
    if (inbox_.size() - taken - sizeof header < header.size) break;
    Message message{
        static_cast<Topic>(header.topic), inbox_.substr(taken + sizeof header, header.size), {}};
    if (header.has_attachment != 0 && !attachments_.empty()) {
      message.attachment = std::move(attachments_.front());
      attachments_.pop_front();
    }
    messages.push_back(std::move(message));
    taken += sizeof header + header.size;
  }
  inbox_.erase(0, taken);
}

}  // namespace ddpffi
