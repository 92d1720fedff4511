#include "net/tls.h"

#include <array>

#include "base/error.h"
#include "base/process.h"

namespace ddpffi {
namespace {

constexpr std::string_view kKeyIdentity = "torch.distributed.TCPStore.psk.v1";
constexpr const char* kSuiteName = "TLS_AES_128_GCM_SHA256";
constexpr std::array<unsigned char, 2> kSuiteNumber{0x13, 0x01};
// The first is as strong as the suite. A system may prefer P-384, which costs 12 times as much in
// OpenSSL 3.0. The others are for peers that lack the first.
constexpr const char* kKeyExchanges = "X25519:P-256:P-384:P-521";
constexpr int kTlsVersion = 0x0304;
// A real handshake has under 2 KiB each way, even with a post-quantum key exchange.
constexpr size_t kMaxHandshakeBytes = 16 << 10;

// These are the values in OpenSSL's ssl.h.
constexpr int kSetMinVersion = 123;
constexpr int kSetGroupsList = 92;
constexpr int kSetSessionCacheMode = 44;
constexpr int kVerifyPeer = 1;
constexpr uint64_t kAllowKeyExchangeWithoutDhe = uint64_t{1} << 10;
constexpr int kErrorWantRead = 2;
constexpr int kErrorZeroReturn = 6;

// OpenSSL takes a pre-shared key in the form of a session to resume. Returns null if that fails.
void* session_with_key(void* ssl) {
  const OpenSsl& openssl = OpenSsl::load();
  const auto& key = *static_cast<const std::string*>(openssl.SSL_get_ex_data(ssl, 0));
  const auto* bytes = reinterpret_cast<const unsigned char*>(key.data());
  const void* suite = openssl.SSL_CIPHER_find(ssl, kSuiteNumber.data());
  void* session = suite == nullptr ? nullptr : openssl.SSL_SESSION_new();
  if (session == nullptr) return nullptr;
  const bool is_ready = openssl.SSL_SESSION_set_protocol_version(session, kTlsVersion) == 1 &&
                        openssl.SSL_SESSION_set_cipher(session, suite) == 1 &&
                        openssl.SSL_SESSION_set1_master_key(session, bytes, key.size()) == 1;
  if (!is_ready) openssl.SSL_SESSION_free(std::exchange(session, nullptr));
  return session;
}

int offer_key(void* ssl, const void* /*digest*/, const unsigned char** identity, size_t* size,
              void** session) {
  *identity = reinterpret_cast<const unsigned char*>(kKeyIdentity.data());
  *size = kKeyIdentity.size();
  *session = session_with_key(ssl);
  return *session == nullptr ? 0 : 1;
}

int look_up_key(void* ssl, const unsigned char* identity, size_t size, void** session) {
  const bool is_known =
      kKeyIdentity == std::string_view(reinterpret_cast<const char*>(identity), size);
  *session = is_known ? session_with_key(ssl) : nullptr;
  return *session == nullptr ? 0 : 1;
}

// The SSL_CTX of all sessions. It holds no key, and is never freed.
void* shared_tls_context(const OpenSsl& openssl) {
  // A fork takes the locks of ProcessWide in any order, so OpenSSL is not called under this one.
  struct Shared {
    void* context = nullptr;
  };
  if (void* known = ProcessWide<Shared>::lock()->context) return known;
  void* context = openssl.SSL_CTX_new(openssl.TLS_method());
  if (context == nullptr ||
      openssl.SSL_CTX_ctrl(context, kSetMinVersion, kTlsVersion, nullptr) != 1 ||
      openssl.SSL_CTX_set_ciphersuites(context, kSuiteName) != 1) {
    openssl.ERR_clear_error();
    fail(DDP_ERROR_UNSUPPORTED, "this host's OpenSSL is set up without TLS 1.3 or ", kSuiteName,
         ", which checking the key between hosts needs");
  }
  // An OpenSSL that forbids one of them, as in FIPS mode, keeps its own list.
  if (openssl.SSL_CTX_ctrl(context, kSetGroupsList, 0, const_cast<char*>(kKeyExchanges)) != 1) {
    openssl.ERR_clear_error();
  }
  openssl.SSL_CTX_clear_options(context, kAllowKeyExchangeWithoutDhe);
  openssl.SSL_CTX_ctrl(context, kSetSessionCacheMode, 0, nullptr);
  openssl.SSL_CTX_set_num_tickets(context, 0);
  openssl.SSL_CTX_set_psk_use_session_callback(context, offer_key);
  openssl.SSL_CTX_set_psk_find_session_callback(context, look_up_key);
  void* const first = [&] {
    auto shared = ProcessWide<Shared>::lock();
    return shared->context = shared->context != nullptr ? shared->context : context;
  }();
  if (first != context) openssl.SSL_CTX_free(context);
  return first;
}

}  // namespace

void Tls::require_support() { const Tls trial("", Role::kServer); }

Tls::Tls(std::string key, Role role) : openssl_(OpenSsl::load()), key_(std::move(key)) {
  const OpenSsl::Guard guard;
  if (!guard) fail(DDP_ERROR_CLOSED, "the process is exiting");
  ssl_ = openssl_.SSL_new(shared_tls_context(openssl_));
  if (ssl_ == nullptr) throw std::bad_alloc();
  incoming_ = openssl_.BIO_new(openssl_.BIO_s_mem());
  outgoing_ = openssl_.BIO_new(openssl_.BIO_s_mem());
  openssl_.SSL_set_bio(ssl_, incoming_, outgoing_);
  if (incoming_ == nullptr || outgoing_ == nullptr ||
      openssl_.SSL_set_ex_data(ssl_, 0, &key_) != 1) {
    openssl_.SSL_free(ssl_);
    throw std::bad_alloc();
  }
  if (role == Role::kServer) {
    openssl_.SSL_set_accept_state(ssl_);
  } else {
    // No server's certificate can stand in for the key.
    openssl_.SSL_set_verify(ssl_, kVerifyPeer, [](int, void*) { return 0; });
    openssl_.SSL_set_connect_state(ssl_);
    shake_hands();
  }
}

Tls::~Tls() {
  if (const OpenSsl::Guard guard; guard) openssl_.SSL_free(ssl_);
}

// OpenSSL reports errors through a queue of the thread, which the program may use too. So the queue
// is emptied before each call whose result is examined, and after each failure.
void Tls::note_stop(int result) {
  const int reason = openssl_.SSL_get_error(ssl_, result);
  if (reason == kErrorWantRead) return;
  ending_ = !is_established_ ? kRejected : reason == kErrorZeroReturn ? 0 : EBADMSG;
  openssl_.ERR_clear_error();
}

void Tls::shake_hands() {
  openssl_.ERR_clear_error();
  const int result = openssl_.SSL_do_handshake(ssl_);
  if (result != 1) return note_stop(result);
  // A handshake that resumed no session has not used the key.
  if (openssl_.SSL_session_reused(ssl_) == 1) {
    is_established_ = true;
  } else {
    ending_ = kRejected;
  }
}

std::optional<size_t> Tls::encrypt(std::string_view plaintext, std::string& records) {
  constexpr size_t kMaxAtOnce = 64 << 10;
  const std::lock_guard lock(mutex_);
  const OpenSsl::Guard guard;
  if (!guard) return std::nullopt;
  int taken = 0;
  if (is_established_ && !ending_ && !plaintext.empty()) {
    const auto size = static_cast<int>(std::min(plaintext.size(), kMaxAtOnce));
    taken = openssl_.SSL_write(ssl_, plaintext.data(), size);
    if (taken <= 0) {
      ending_ = EBADMSG;
      openssl_.ERR_clear_error();
    }
  }
  if (const size_t size = openssl_.BIO_ctrl_pending(outgoing_); size > 0) {
    records.resize(records.size() + size);
    openssl_.BIO_read(outgoing_, &records[records.size() - size], static_cast<int>(size));
  }
  return ending_ ? std::nullopt : std::optional<size_t>(taken);
}

std::optional<int> Tls::decrypt(std::string_view records, std::string& plaintext) {
  const std::lock_guard lock(mutex_);
  const OpenSsl::Guard guard;
  if (!guard) return ECONNRESET;
  if (ending_ || records.empty()) return ending_;
  const auto size = static_cast<int>(records.size());
  if (openssl_.BIO_write(incoming_, records.data(), size) != size) return ending_ = ENOMEM;
  if (!is_established_) {
    shake_hands();
    handshake_bytes_ += records.size();
    if (!is_established_ && handshake_bytes_ > kMaxHandshakeBytes) ending_ = kRejected;
  }
  std::array<char, size_t{16} << 10> record;  // Filled by SSL_read.
  while (is_established_ && !ending_ &&
         (openssl_.BIO_ctrl_pending(incoming_) > 0 || openssl_.SSL_has_pending(ssl_) == 1)) {
    if (openssl_.ERR_peek_error() != 0) openssl_.ERR_clear_error();
    const int got = openssl_.SSL_read(ssl_, record.data(), record.size());
    if (got <= 0) {
      note_stop(got);
      break;
    }
    plaintext.append(record.data(), got);
  }
  return ending_;
}

}  // namespace ddpffi
