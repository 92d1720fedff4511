// What a store's server knows, and how it answers each query.
#pragma once

#include <deque>
#include <list>
#include <unordered_map>
#include <vector>

#include "net/channel.h"
#include "store/wire.h"

namespace ddpffi::tcp {

struct Client {
  Channel channel;
  // If this is false, the keys of wire::is_protected_key are hidden, and using one ends the client.
  bool has_all_keys = false;
  bool validated = false;
  bool backed_up = false;
  // The keys whose values it has yet to be sent, last first. They are sent as the socket drains,
  // since a few keys can hold very many bytes.
  std::vector<std::string> unanswered{};
  // The keys that it waits for, each with its position among that key's waiters.
  std::unordered_map<std::string, std::list<Client*>::iterator> awaited{};
};

class Service {
 public:
  // False if no whole request has arrived. Throws if the client breaks the protocol.
  bool answer_next(Client& client);
  void cancel_wait(Client& client);
  // The clients whose waits have ended since the last call. Their answers are not flushed yet.
  std::vector<Client*> take_woken() { return std::exchange(woken_, {}); }
  void set_note(std::string_view key, std::string text) {
    notes_[std::string(key)] = std::move(text);
  }

 private:
  struct Arguments;

  void answer(wire::Query query, const Arguments& arguments, Client& client);
  std::string compare_set_note(const Arguments& arguments, const Client& client);
  bool all_exist(const std::vector<std::string>& keys) const;
  bool exists(const std::string& key) const {
    return values_.contains(key) || queues_.contains(key);
  }
  std::vector<std::string_view> keys_seen_by(const Client& client) const;
  std::string_view value_or(const std::string& key, std::string_view fallback) const;
  void set(const std::string& key, std::string_view value);
  int64_t add(const std::string& key, int64_t amount);
  void await(const std::string& key, Client& client);
  void wake_first(const std::string& key);
  void wake_all(const std::string& key);

  std::unordered_map<std::string, std::string> values_;
  std::unordered_map<std::string, std::string> notes_;
  // Only stock clients use queues. Neither map holds an empty entry.
  std::unordered_map<std::string, std::deque<std::string>> queues_;
  std::unordered_map<std::string, std::list<Client*>> waiters_;
  std::vector<Client*> woken_;
};

}  // namespace ddpffi::tcp
