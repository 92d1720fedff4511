// The secret with which processes of different hosts show that they belong to the same user.
//
// It comes from the first of these that is set: TORCH_TCPSTORE_TLS_PSK,
// TORCH_TCPSTORE_TLS_PSK_FILE, DDPFFI_KEY, DDPFFI_KEY_FILE, and the file ddpffi/key in the user's
// configuration folder.
#pragma once

#include <memory>

#include "net/tls.h"

namespace ddpffi {

// Any thread may use it. No message holds the secret.
class Key {
 public:
  // What the environment says. A variable that is unset or blank is empty here.
  struct Settings {
    // The variable that gives the secret or its file. Empty for the default file.
    std::string variable;
    std::string value;
    std::string path;
    // Why a TCP store cannot do as torch's variables ask.
    std::string unmet_demand;
  };

  // Reads no file. On a library thread, it uses what a thread of the runtime read last.
  static std::shared_ptr<Key> from_environment();

  explicit Key(Settings settings) : settings_(std::move(settings)) {}

  // DDPFFI_KEY=none
  bool is_off() const;
  // Whether a variable gives the key, so that the user may have shared it with other users.
  bool is_chosen() const { return !settings_.variable.empty() && !is_off(); }
  // Torch's variables ask for TLS on every connection to a TCP store, even within a host.
  bool is_torchs() const { return settings_.variable.starts_with("TORCH_"); }
  const std::string& unmet_demand() const { return settings_.unmet_demand; }

  // Throws if the key exists and cannot be used. It makes no file and loads no library.
  void check();
  // These two make the key's file if it is missing, and load OpenSSL.
  void prepare();
  std::unique_ptr<Tls> start_tls(Tls::Role role);

  // A sentence that says where this host's key is, and how to give all hosts the same one.
  std::string advice() const;

 private:
  std::string secret();

  const Settings settings_;
  std::mutex mutex_;
  std::string secret_;
};

}  // namespace ddpffi
