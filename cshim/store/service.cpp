#include "store/service.h"

#include <algorithm>

#include "base/error.h"
#include "store/backend.h"

namespace ddpffi::tcp {

using enum wire::Query;

// A request's fields, of which the values still lie in the client's inbox.
struct Service::Arguments {
  Arguments(wire::Query query, wire::Reader& reader) {
    const bool many = query == kCheck || query == kWait || query == kMultiGet ||
                      query == kMultiSet || query == kGetAllOrNone;
    const bool keyless = query == kValidate || query == kPing || query == kNumKeys ||
                         query == kCancelWait || query == kListKeys;
    const bool valued = query == kSet || query == kMultiSet || query == kAppend ||
                        query == kQueuePush || query == kCompareSet;
    const uint64_t count = many ? reader.number<uint64_t>() : keyless ? 0 : 1;
    require(count <= kMaxKeysPerCall, "too many keys");
    for (uint64_t i = 0; i < count && reader.complete(); ++i) {
      keys.emplace_back(bounded(reader, kMaxKeyBytes + 1));
      if (valued) values.push_back(bounded(reader, kMaxValueBytes));
    }
    if (query == kCompareSet) values.push_back(bounded(reader, kMaxValueBytes));
    if (query == kAdd || query == kFetchAdd || query == kBarrier) number = reader.number<int64_t>();
    if (query == kValidate || query == kPing) word = reader.number<uint32_t>();
  }

  static std::string_view bounded(wire::Reader& reader, size_t limit) {
    const auto size = reader.number<uint64_t>();
    require(size <= limit, "a field is too long");
    return reader.take(size);
  }

  Keys keys;
  std::vector<std::string_view> values;
  int64_t number = 0;
  uint32_t word = 0;
};

bool Service::answer_next(Client& client) {
  if (!client.unanswered.empty()) {
    wire::put_sized(client.channel.outbox(), value_or(client.unanswered.back(), ""));
    client.unanswered.pop_back();
    return true;
  }
  wire::Reader reader(client.channel.unread());
  const auto query = reader.number<wire::Query>();
  const bool is_known = query <= kBarrier || query == kFetchAdd || query == kGetAllOrNone;
  require(is_known && (client.validated || query == kValidate), "an unexpected query");
  const Arguments arguments(query, reader);
  if (!reader.complete()) return false;
  require(client.has_all_keys || std::ranges::none_of(arguments.keys, wire::is_protected_key),
          "a protected key");
  answer(query, arguments, client);
  client.channel.consume(reader.used());
  return true;
}

void Service::answer(wire::Query query, const Arguments& arguments, Client& client) {
  const auto& [keys, values, number, word] = arguments;
  std::string& reply = client.channel.outbox();
  switch (query) {
    case kValidate:
      require(word == wire::kMagic, "not a store's client");
      client.validated = true;
      return;
    case kPing:
      return wire::put(reply, word);
    case kSet:
    case kMultiSet:
      for (size_t i = 0; i < keys.size(); ++i) set(keys[i], values[i]);
      return;
    case kGet:
    case kMultiGet:
      return client.unanswered.assign(keys.rbegin(), keys.rend());
    case kGetAllOrNone:
      if (all_exist(keys)) client.unanswered.assign(keys.rbegin(), keys.rend());
      return wire::put<uint64_t>(reply, client.unanswered.size());
    case kFetchAdd:
      wire::put_sized(reply, value_or(keys[0], "0"));
      if (!catch_error([&] { add(arguments.keys[0], arguments.number); })) wake_all(keys[0]);
      return;
    case kCompareSet:
      if (keys[0].starts_with(wire::kUserMark) && keys[0].find(wire::kNotePrefix) == 1) {
        return wire::put_sized(reply, compare_set_note(arguments, client));
      }
      if (value_or(keys[0], "") == values[0]) set(keys[0], values[1]);
      return wire::put_sized(reply, value_or(keys[0], values[0]));
    case kAppend:
      values_[keys[0]] += values[0];
      return wake_all(keys[0]);
    case kAdd:
      wire::put(reply, add(keys[0], number));
      return wake_all(keys[0]);
    case kDelete:
      return wire::put<uint64_t>(reply, values_.erase(keys[0]));
    case kNumKeys:
      return wire::put<uint64_t>(
          reply, client.has_all_keys ? values_.size() : keys_seen_by(client).size());
    case kListKeys: {
      const std::vector<std::string_view> seen = keys_seen_by(client);
      wire::put<uint64_t>(reply, seen.size());
      for (const std::string_view key : seen) wire::put_sized(reply, key);
      return;
    }
    case kCheck:
      return wire::put(reply, all_exist(keys) ? wire::kReady : wire::kNotReady);
    case kWait:
      for (const std::string& key : keys) {
        if (!exists(key)) await(key, client);
      }
      if (client.awaited.empty()) wire::put(reply, wire::kStopWaiting);
      return;
    case kCancelWait:
      cancel_wait(client);
      return wire::put(reply, wire::kWaitCancelled);
    case kBarrier:
      if (add(keys[0], 1) < number) return await(keys[0], client);
      wire::put(reply, wire::kStopWaiting);
      return wake_all(keys[0]);
    case kQueuePush:
      queues_[keys[0]].emplace_back(values[0]);
      if (waiters_.contains(keys[0])) wake_first(keys[0]);
      return;
    case kQueuePop:
    case kQueueLength:
      wire::put<uint64_t>(reply, queues_.contains(keys[0]) ? queues_.at(keys[0]).size() : 0);
      if (query == kQueueLength || !queues_.contains(keys[0])) return;
      wire::put_sized(reply, queues_.at(keys[0]).front());
      queues_.at(keys[0]).pop_front();
      if (queues_.at(keys[0]).empty()) queues_.erase(keys[0]);
      return;
  }
}

std::string Service::compare_set_note(const Arguments& arguments, const Client& client) {
  const std::string key = arguments.keys[0].substr(1);
  const std::string_view expected = arguments.values[0];
  if (key == wire::kClockNote) return concat(wall_time());
  if (key == wire::kJobNote && expected.empty() && client.has_all_keys) {
    notes_.try_emplace(key, arguments.values[1]);
  }
  return notes_.contains(key) ? notes_.at(key) : std::string(expected);
}

bool Service::all_exist(const std::vector<std::string>& keys) const {
  return std::ranges::all_of(keys, [&](const std::string& key) { return exists(key); });
}

std::vector<std::string_view> Service::keys_seen_by(const Client& client) const {
  std::vector<std::string_view> keys;
  for (const auto& [key, value] : values_) {
    if (client.has_all_keys || !wire::is_protected_key(key)) keys.emplace_back(key);
  }
  return keys;
}

std::string_view Service::value_or(const std::string& key, std::string_view fallback) const {
  const auto found = values_.find(key);
  return found == values_.end() ? fallback : found->second;
}

void Service::set(const std::string& key, std::string_view value) {
  values_[key] = std::string(value);
  wake_all(key);
}

int64_t Service::add(const std::string& key, int64_t amount) {
  const int64_t total = counter_plus(key, value_or(key, "0"), amount);
  values_[key] = std::to_string(total);
  return total;
}

void Service::await(const std::string& key, Client& client) {
  if (client.awaited.contains(key)) return;
  std::list<Client*>& waiters = waiters_[key];
  client.awaited.emplace(key, waiters.insert(waiters.end(), &client));
}

void Service::cancel_wait(Client& client) {
  for (const auto& [key, place] : std::exchange(client.awaited, {})) {
    waiters_.at(key).erase(place);
    if (waiters_.at(key).empty()) waiters_.erase(key);
  }
}

void Service::wake_first(const std::string& key) {
  std::list<Client*>& waiters = waiters_.at(key);
  Client& client = *waiters.front();
  waiters.pop_front();
  if (waiters.empty()) waiters_.erase(key);
  client.awaited.erase(key);
  if (!client.awaited.empty()) return;
  wire::put(client.channel.outbox(), wire::kStopWaiting);
  woken_.push_back(&client);
}

void Service::wake_all(const std::string& key) {
  while (waiters_.contains(key)) wake_first(key);
}

}  // namespace ddpffi::tcp
