#include "net/channel.h"

#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <system_error>

namespace ddpffi::tcp {
namespace {

// Drops the `done` bytes at the front once they are the larger part, which keeps the cost linear.
void compact(std::string& buffer, size_t& done) {
  if (done < buffer.size() - done) return;
  buffer.substr(done).swap(buffer);
  done = 0;
}

bool is_passing(int error) { return error == EAGAIN || error == EINTR; }

}  // namespace

void Channel::flush() {
  while (unsent() > 0) {
    const ssize_t sent = send(socket_.get(), &outbox_[sent_], unsent(), MSG_NOSIGNAL);
    if (sent < 0 && is_passing(errno)) break;
    // What the peer sent before it left is still worth reading, so receive() reports the end.
    sent_ += sent < 0 ? unsent() : sent;
  }
  compact(outbox_, sent_);
}

void Channel::receive() {
  constexpr int kMostChunksPerTurn = 256;
  std::array<char, size_t{16} << 10> chunk;
  for (int turn = 0; turn < kMostChunksPerTurn; ++turn) {
    const ssize_t got = recv(socket_.get(), chunk.data(), chunk.size(), 0);
    if (got == 0) ending_ = "it closed the connection";
    if (got < 0 && !is_passing(errno)) ending_ = std::generic_category().message(errno);
    if (got > 0) inbox_.append(chunk.data(), got);
    if (got < std::ssize(chunk)) return;
  }
}

void Channel::consume(size_t size) {
  read_ += size;
  compact(inbox_, read_);
}

}  // namespace ddpffi::tcp
