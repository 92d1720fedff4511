// The store through which Gloo sets itself up. It sends every key to all peers over the links, so
// the group no longer needs the store of its rendezvous. With each key goes a nonce for that peer,
// by which the peer can know this rank on Gloo's connections.
#pragma once

#include "control/team.h"
#include "loader/gloo_engine.h"
#include "net/foreign_sockets.h"

namespace ddpffi {

class LinkedStore final : public GlooStore {
 public:
  LinkedStore(Team team, const WaitContext& waiter, Millis timeout)
      : team_(std::move(team)), group_(waiter.group()), scope_(waiter.scope()), timeout_(timeout) {
    for (const int64_t peer : team_.others()) nonces_to_[peer] = random_token();
  }

  void set(const std::string& key, const std::string& value) override {
    values_[key] = value;
    ports.note_own(value);
    for (const auto& [peer, nonce] : nonces_to_) {
      team_.peer_table().relay(team_.in_group(peer), topic(),
                               encode(Entry{key, value, team_.rank(), nonce}));
    }
  }
  std::string get(const std::string& key) override {
    WaitContext waiter(group_, "connecting the backend", timeout_, scope_);
    while (!values_.contains(key)) fetch(waiter);
    return values_.at(key);
  }

  // Call these two once Gloo is set up.
  const std::string& nonce_to(int64_t peer) const { return nonces_to_.at(peer); }
  const std::string& nonce_from(int64_t peer, WaitContext& waiter) {
    while (!nonces_from_.contains(peer)) fetch(waiter);
    return nonces_from_.at(peer);
  }

  GlooPorts ports;

 private:
  struct Entry {
    auto fields() { return std::tie(key, value, sender, nonce); }
    std::string key;
    std::string value;
    int64_t sender = 0;
    std::string nonce;
  };

  Topic topic() const {
    return scope_ == WaitContext::kCollective ? Topic::kStore : Topic::kPairStore;
  }
  void fetch(WaitContext& waiter) {
    const auto entry = decode<Entry>(team_.receive_any(topic(), waiter).body);
    values_[entry.key] = entry.value;
    ports.note_peers(entry.value, team_.in_group(entry.sender));
    nonces_from_[entry.sender] = entry.nonce;
  }

  const Team team_;
  const RankSet group_;
  const WaitContext::Scope scope_;
  const Millis timeout_;
  std::map<std::string, std::string> values_;
  std::map<int64_t, std::string> nonces_to_;
  std::map<int64_t, std::string> nonces_from_;
};

}  // namespace ddpffi
