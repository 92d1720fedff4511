#include "net/openssl.h"

#include <dlfcn.h>

#include <atomic>
#include <cstdlib>

#include "base/error.h"
#include "base/poll.h"

namespace ddpffi {
namespace {

std::atomic<int64_t> openssl_guards{0};
std::atomic<bool> is_openssl_ending{false};

void end_use_of_openssl() {
  is_openssl_ending = true;
  // The limit is for a forked child, which inherits the count but not the threads.
  poll_until(2 * kPollInterval, [] { return openssl_guards == 0; });
}

bool is_openssl_loaded() {
  const auto is_loaded = [](const char* name) {
    return dlopen(name, RTLD_LAZY | RTLD_NOLOAD) != nullptr;
  };
  return is_loaded("libcrypto.so.3") || is_loaded("libcrypto.so.1.1");
}

[[noreturn]] void fail_without_openssl(const std::string& reason) {
  fail(DDP_ERROR_UNSUPPORTED, "checking the key between hosts needs OpenSSL 3 or 1.1.1, but ",
       reason, ". Install it (libssl3 or openssl-libs), or on a network that you trust set ",
       "DDPFFI_KEY=none on every host");
}

OpenSsl open_openssl() {
  constexpr uint64_t kInitNoAtexit = 0x80000;
  const bool is_shared_with_program = is_openssl_loaded();
  void* library = dlopen("libssl.so.3", RTLD_NOW | RTLD_NODELETE);
  if (library == nullptr) {
    const std::string reason = dlerror();
    library = dlopen("libssl.so.1.1", RTLD_NOW | RTLD_NODELETE);
    if (library == nullptr) fail_without_openssl("it cannot be loaded: " + reason);
  }
  OpenSsl loaded{};
  const auto find = [&]<class Function>(Function*& function, const char* name) {
    function = reinterpret_cast<Function*>(dlsym(library, name));
    if (function == nullptr) fail_without_openssl(concat("the one that was found has no ", name));
  };
#define DDPFFI_FIND(Result, name, ...) find(loaded.name, #name);
  DDPFFI_OPENSSL_FUNCTIONS(DDPFFI_FIND)
#undef DDPFFI_FIND
  if (loaded.OPENSSL_init_ssl(kInitNoAtexit, nullptr) != 1) fail_without_openssl("it cannot start");
  // Handlers run in reverse order, so this one comes before OpenSSL's own.
  if (is_shared_with_program) (void)std::atexit(end_use_of_openssl);
  return loaded;
}

}  // namespace

const OpenSsl& OpenSsl::load() {
  auto locked = ProcessWide<std::optional<OpenSsl>>::lock();
  std::optional<OpenSsl>& loaded = *locked;
  return loaded ? *loaded : loaded.emplace(open_openssl());
}

OpenSsl::Guard::Guard() {
  ++openssl_guards;
  is_usable_ = !is_openssl_ending;  // NOLINT(cppcoreguidelines-prefer-member-initializer)
}

OpenSsl::Guard::~Guard() { --openssl_guards; }

}  // namespace ddpffi
