#include "net/key.h"

#include <fcntl.h>
#include <pwd.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <filesystem>

#include "base/error.h"
#include "base/process.h"
#include "base/scope_exit.h"
#include "base/variables.h"
#include "net/user.h"

namespace ddpffi {
namespace {

// The limits of torch's store. OpenSSL 1.1.1 takes no more than the second.
constexpr size_t kMinKeyLength = 32;
constexpr size_t kMaxKeyLength = 256;
constexpr const char* kHowToMakeKey = "`openssl rand -hex 32` prints a good one";

// Editors on Windows put a byte order mark first.
std::string without_margins(std::string_view text) {
  if (text.starts_with("\xef\xbb\xbf")) text.remove_prefix(3);
  return std::string(trimmed(text));
}

// Empty if the user has no home folder.
std::string default_key_path() {
  // The XDG specification says to ignore a relative path.
  if (const auto folder = variable("XDG_CONFIG_HOME").value_or(""); folder.starts_with('/')) {
    return folder + "/ddpffi/key";
  }
  std::string home = variable("HOME").value_or("");
  if (home.empty()) {
    std::array<char, 4096> strings{};
    passwd entry{};
    passwd* found = nullptr;
    getpwuid_r(geteuid(), &entry, strings.data(), strings.size(), &found);
    if (found != nullptr) home = found->pw_dir;
  }
  return home.empty() ? "" : home + "/.config/ddpffi/key";
}

std::string find_unmet_demand(const std::string& key_variable) {
  const std::string start = "TORCH_TCPSTORE_TLS_";
  for (const char* part : {"CERT", "KEY", "CA"}) {
    if (!variable(start + part)) continue;
    return concat(start, part, " asks for TLS with certificates, but ddpffi's TCP store takes ",
                  "only a pre-shared key: set ", start, "PSK instead, or use torchrun and ",
                  "torch.distributed's store with the ddpffi backend");
  }
  const std::string required = variable(start + "REQUIRE").value_or("0");
  if (required == "0" || key_variable.starts_with(start)) return "";
  return concat(start, "REQUIRE asks for TLS on every connection, but ", start, "PSK is not set");
}

Key::Settings read_key_settings() {
  Key::Settings settings;
  for (const std::string name :
       {"TORCH_TCPSTORE_TLS_PSK", "TORCH_TCPSTORE_TLS_PSK_FILE", "DDPFFI_KEY", "DDPFFI_KEY_FILE"}) {
    // Torch's store uses every byte of its key.
    const std::string value =
        (name.ends_with("_PSK") ? untrimmed_variable(name) : variable(name)).value_or("");
    if (value.empty()) continue;
    settings.variable = name;
    if (name.ends_with("_FILE")) {
      // The program may change its folder before the file is needed.
      std::error_code unresolved;
      settings.path = std::filesystem::absolute(value, unresolved);
      if (unresolved) settings.path = value;
    } else {
      settings.value = value;
    }
    break;
  }
  if (settings.variable.empty()) settings.path = default_key_path();
  settings.unmet_demand = find_unmet_demand(settings.variable);
  return settings;
}

// Many ranks may do this at once, on several hosts. All then read the file of the first.
void make_key_file(const std::string& path) {
  const std::string action =
      concat("make the key's file ", path, " (to use another, set DDPFFI_KEY_FILE or DDPFFI_KEY)");
  make_private_folders(std::filesystem::path(path).parent_path(), action);
  std::string draft = path + ".XXXXXX";
  const Fd file(mkostemp(draft.data(), O_CLOEXEC), action);
  const ScopeExit remove_draft([&] { unlink(draft.c_str()); });
  const std::string line = random_token() + random_token() + '\n';
  if (write(file.get(), line.data(), line.size()) != std::ssize(line) || fsync(file.get()) != 0) {
    fail_errno(action);
  }
  // Neither call replaces a file. NFS has only the first, and some file systems only the second.
  if (link(draft.c_str(), path.c_str()) != 0 && errno != EEXIST &&
      renameat2(AT_FDCWD, draft.c_str(), AT_FDCWD, path.c_str(), RENAME_NOREPLACE) != 0 &&
      errno != EEXIST) {
    fail_errno(action);
  }
}

std::string read_key_file(const std::string& path) {
  const std::string action = "read the key's file " + path;
  const Fd file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY), action);
  struct stat status{};
  if (fstat(file.get(), &status) != 0) fail_errno(action);
  require(S_ISREG(status.st_mode), "the key's file ", path, " is not a regular file");
  require(status.st_uid == 0 || is_own_file(status, path), "the key's file ", path,
          " belongs to another user");
  require((status.st_mode & (S_IRWXG | S_IRWXO)) == 0, "other users may read or change the key's ",
          "file ", path, ": run `chmod 600` on it, or replace it if they may have read it");
  // Whatever fills this is too long.
  std::string text(16 * kMaxKeyLength, '\0');
  const ssize_t got = read(file.get(), text.data(), text.size());
  if (got < 0) fail_errno(action);
  return text.substr(0, got);
}

}  // namespace

std::shared_ptr<Key> Key::from_environment() {
  return std::make_shared<Key>(read_or_recall(Settings(), [] { return read_key_settings(); }));
}

bool Key::is_off() const {
  return settings_.variable == "DDPFFI_KEY" && without_margins(settings_.value) == "none";
}

void Key::check() {
  if (is_off()) return;
  if (is_torchs() || !settings_.value.empty() || access(settings_.path.c_str(), F_OK) == 0) {
    secret();
  }
}

void Key::prepare() {
  secret();
  Tls::require_support();
}

std::unique_ptr<Tls> Key::start_tls(Tls::Role role) {
  return std::make_unique<Tls>(secret(), role);
}

std::string Key::secret() {
  const std::lock_guard lock(mutex_);
  if (!secret_.empty()) return secret_;
  const auto& [source, value, path, unmet_demand] = settings_;
  require(!value.empty() || !path.empty(), "this user has no home folder in which to keep a key: ",
          "set DDPFFI_KEY or DDPFFI_KEY_FILE");
  if (value.empty() && !is_torchs() && access(path.c_str(), F_OK) != 0) make_key_file(path);
  std::string text = value.empty() ? read_key_file(path) : value;
  const std::string name = "the key in " + (value.empty() ? path : source);
  if (!is_torchs()) {
    text = without_margins(text);
    require(std::ranges::none_of(text, [](unsigned char byte) { return byte < ' '; }), name,
            " must be one line of UTF-8 text: ", kHowToMakeKey);
  }
  require(text.size() >= kMinKeyLength && text.size() <= kMaxKeyLength, name, " is too ",
          text.size() < kMinKeyLength ? "short" : "long", ": it must have ", kMinKeyLength, " to ",
          kMaxKeyLength, " characters, and ", kHowToMakeKey);
  return secret_ = text;
}

std::string Key::advice() const {
  if (is_off()) {
    return "DDPFFI_KEY is none here: set it to none on every host, or give every host the same key";
  }
  if (is_torchs()) {
    return concat("The key here comes from ", settings_.variable,
                  ", which overrides DDPFFI_KEY: give every host the same one");
  }
  if (!settings_.value.empty()) {
    return "The key here comes from DDPFFI_KEY: set that to the same value on every host";
  }
  return concat("Copy one host's ", settings_.path,
                " to all the others, or set DDPFFI_KEY to the same value on every host");
}

}  // namespace ddpffi
