// The functions of OpenSSL that net/tls.cpp calls. They are loaded at first use, so that a build
// needs no headers and a job on one host needs no OpenSSL. Every OpenSSL object is a void* here.
#pragma once

#include <cstddef>
#include <cstdint>

namespace ddpffi {

struct OpenSsl {
  using UseSession = int(void* ssl, const void* digest, const unsigned char** identity,
                         size_t* size, void** session);
  using FindSession = int(void* ssl, const unsigned char* identity, size_t size, void** session);
  using Verify = int(int is_valid, void* store);

  // Throws if neither OpenSSL 3 nor 1.1.1 can be loaded.
  static const OpenSsl& load();

  // Hold one around calls. If the program also uses OpenSSL, that frees its state at exit while our
  // threads still run. The exit waits for the guards that exist, and later ones are false.
  class Guard {
   public:
    Guard();
    Guard(const Guard&) = delete;
    Guard& operator=(const Guard&) = delete;
    ~Guard();

    explicit operator bool() const { return is_usable_; }

   private:
    bool is_usable_;
  };

// NOLINTBEGIN(bugprone-macro-parentheses, google-runtime-int, readability-identifier-naming)
#define DDPFFI_OPENSSL_FUNCTIONS(F)                                        \
  F(int, OPENSSL_init_ssl, uint64_t, const void*)                          \
  F(unsigned long, ERR_peek_error, void)                                   \
  F(void, ERR_clear_error, void)                                           \
  F(const void*, TLS_method, void)                                         \
  F(void*, SSL_CTX_new, const void*)                                       \
  F(void, SSL_CTX_free, void*)                                             \
  F(long, SSL_CTX_ctrl, void*, int, long, void*)                           \
  F(uint64_t, SSL_CTX_clear_options, void*, uint64_t)                      \
  F(int, SSL_CTX_set_ciphersuites, void*, const char*)                     \
  F(int, SSL_CTX_set_num_tickets, void*, size_t)                           \
  F(void, SSL_set_verify, void*, int, Verify*)                             \
  F(void, SSL_CTX_set_psk_use_session_callback, void*, UseSession*)        \
  F(void, SSL_CTX_set_psk_find_session_callback, void*, FindSession*)      \
  F(void*, SSL_new, void*)                                                 \
  F(void, SSL_free, void*)                                                 \
  F(int, SSL_set_ex_data, void*, int, void*)                               \
  F(void*, SSL_get_ex_data, const void*, int)                              \
  F(void, SSL_set_bio, void*, void*, void*)                                \
  F(void, SSL_set_accept_state, void*)                                     \
  F(void, SSL_set_connect_state, void*)                                    \
  F(int, SSL_do_handshake, void*)                                          \
  F(int, SSL_session_reused, const void*)                                  \
  F(int, SSL_read, void*, void*, int)                                      \
  F(int, SSL_write, void*, const void*, int)                               \
  F(int, SSL_has_pending, const void*)                                     \
  F(int, SSL_get_error, const void*, int)                                  \
  F(const void*, SSL_CIPHER_find, void*, const unsigned char*)             \
  F(void*, SSL_SESSION_new, void)                                          \
  F(void, SSL_SESSION_free, void*)                                         \
  F(int, SSL_SESSION_set1_master_key, void*, const unsigned char*, size_t) \
  F(int, SSL_SESSION_set_cipher, void*, const void*)                       \
  F(int, SSL_SESSION_set_protocol_version, void*, int)                     \
  F(const void*, BIO_s_mem, void)                                          \
  F(void*, BIO_new, const void*)                                           \
  F(int, BIO_read, void*, void*, int)                                      \
  F(int, BIO_write, void*, const void*, int)                               \
  F(size_t, BIO_ctrl_pending, void*)

#define DDPFFI_DECLARE(Result, name, ...) Result (*name)(__VA_ARGS__);
  DDPFFI_OPENSSL_FUNCTIONS(DDPFFI_DECLARE)
#undef DDPFFI_DECLARE
  // NOLINTEND(bugprone-macro-parentheses, google-runtime-int, readability-identifier-naming)
};

}  // namespace ddpffi
