// One end of a TLS 1.3 session with a pre-shared key. It turns bytes into bytes, and has no socket.
//
// The key's identity and the cipher suite are those of torch 2.16's TCPStore, so that either can be
// the other's peer.
#pragma once

#include <atomic>
#include <cerrno>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>

#include "net/openssl.h"

namespace ddpffi {

// One thread may encrypt while another decrypts.
class Tls {
 public:
  enum class Role : uint8_t { kClient, kServer };

  // The first byte that a client sends.
  static constexpr char kFirstByte = 0x16;
  // The errno of a handshake that has failed: the peer has another key, or does not speak TLS.
  static constexpr int kRejected = EKEYREJECTED;

  // Throws if OpenSSL is missing or cannot be used so.
  static void require_support();

  Tls(std::string key, Role role);
  Tls(const Tls&) = delete;
  Tls& operator=(const Tls&) = delete;
  ~Tls();

  // Whether the peer has shown that it has the key. Until then no plaintext moves either way.
  bool is_established() const { return is_established_; }

  // Appends to `records` what is to be sent: the handshake's messages, and then `plaintext`.
  // Returns how much of that it took, or nothing if the session has ended.
  std::optional<size_t> encrypt(std::string_view plaintext, std::string& records);
  // Appends to `plaintext` what has arrived whole. Returns an errno once the session has ended,
  // which is 0 if the peer closed it.
  std::optional<int> decrypt(std::string_view records, std::string& plaintext);

 private:
  void shake_hands();
  void note_stop(int result);

  const OpenSsl& openssl_;
  std::string key_;
  std::mutex mutex_;
  void* ssl_ = nullptr;
  // `ssl_` owns these two buffers.
  void* incoming_ = nullptr;
  void* outgoing_ = nullptr;
  size_t handshake_bytes_ = 0;
  std::atomic<bool> is_established_{false};
  std::optional<int> ending_;
};

}  // namespace ddpffi
