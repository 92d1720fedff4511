// What the libFuzzer targets share. test_fuzz.py says how to run them.
#pragma once

#include <sys/socket.h>

#include <array>
#include <cstdint>
#include <cstdlib>
#include <string_view>
#include <utility>

#include "base/error.h"
#include "base/fd.h"

// Each target defines this.
void fuzz(std::string_view input);

// NOLINTNEXTLINE(readability-identifier-naming, misc-definitions-in-headers)
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  fuzz({reinterpret_cast<const char*>(data), size});
  return 0;
}

// Bad input may be refused with an Error. Any other exception is a finding.
template <class Body>
bool is_accepted(const Body& body) {
  try {
    body();
    return true;
  } catch (const ddpffi::Error&) {
    return false;
  }
}

// Takes the first byte off `input`, or returns 0.
inline uint8_t take_byte(std::string_view& input) {
  if (input.empty()) return 0;
  const auto byte = static_cast<uint8_t>(input.front());
  input.remove_prefix(1);
  return byte;
}

// The two ends of a connection.
inline std::pair<ddpffi::Fd, ddpffi::Fd> socket_pair() {
  std::array<int, 2> ends{-1, -1};
  socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends.data());
  return {ddpffi::Fd(ends[0], "make a socket"), ddpffi::Fd(ends[1], "make a socket")};
}

inline void send_all(const ddpffi::Fd& socket, std::string_view bytes) {
  if (send(socket.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL) != std::ssize(bytes)) abort();
}
