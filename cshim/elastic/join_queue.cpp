#include "elastic/join_queue.h"

#include <algorithm>
#include <cstdlib>

#include "base/poll.h"
#include "base/process.h"
#include "base/wire.h"
#include "bootstrap/connect.h"

namespace ddpffi {
namespace {

// This key, JoinRequest and the "call" key never change, so that releases can refuse each other.
constexpr const char* kQueueKey = "ddpffi/newcomers";
// The longest that a dead newcomer can delay the group: before it has answered, and after.
constexpr Millis kTimeToAnswer{1000};
constexpr Millis kTimeToForm{10'000};

struct JoinRequest {
  auto fields() { return std::tie(name, terms); }

  std::string name;
  std::string terms;
};

std::string newcomer_key(const std::string& name, const char* leaf) {
  return concat(kQueueKey, '/', name, '/', leaf);
}

std::string with_job_and_release(const std::string& terms) {
  const char* job = std::getenv("TORCHELASTIC_RUN_ID");
  return concat(terms, ", job ", job == nullptr || *job == '\0' ? "none" : job, ", ddpffi ",
                DDPFFI_VERSION, ", protocol ", kProtocolVersion);
}

// Empties the queue, and returns the names of the newcomers that have these terms. Every newcomer
// is sent the group's terms as its call, so that one with other terms can report the mismatch.
Keys call_newcomers(const Store& store, const std::string& terms) {
  const std::string queue = store.try_get(kQueueKey).value_or("");
  if (queue.empty() || !store.compare_set(kQueueKey, queue, "").empty()) return {};
  Keys names;
  for (const JoinRequest& request : decode_all<JoinRequest>(queue)) {
    if (request.terms == terms) names.push_back(request.name);
    store.set(newcomer_key(request.name, "call"), terms);
  }
  return names;
}

// Returns nothing if rank 0 took the request and then sent no invitation, or died.
std::optional<Invitation> queue_once(const Store& store, const std::string& terms,
                                     Deadline& deadline) {
  const std::string name = random_token();
  store.append(kQueueKey, encode(JoinRequest{name, terms}));
  const auto read_key = [&](const char* leaf) {
    poll_interrupt();
    return store.try_get(newcomer_key(name, leaf));
  };
  // Once rank 0 has taken the request, this limit replaces `deadline`.
  Deadline since_taken(3 * kTimeToAnswer);
  std::optional<std::string> call;
  const auto is_called_or_overdue = [&] {
    call = read_key("call");
    if (call) return true;
    const bool is_taken = store.try_get(kQueueKey).value_or("").find(name) == std::string::npos;
    return is_taken ? since_taken.expired() : deadline.expired();
  };
  poll_until(kForever, is_called_or_overdue, Backoff(Millis(20)));
  std::optional<std::string> place;
  if (call == terms) {
    store.set(newcomer_key(name, "answer"), "");
    poll_until(since_taken, [&] { return (place = read_key("place")).has_value(); });
  }
  for (const char* leaf : {"call", "answer", "place"}) store.delete_key(newcomer_key(name, leaf));
  if (call && *call != terms) {
    fail(DDP_ERROR_MISMATCH, "this process cannot join: it has ", terms, ", but the group has ",
         *call);
  }
  return place ? std::optional(decode<Invitation>(*place)) : std::nullopt;
}

}  // namespace

Invitation invite_newcomers(const Store& store, const std::string& terms, int64_t size,
                            Millis group_timeout) try {
  // The other members are waiting under the group's timeout meanwhile.
  Deadline deadline(std::min(kTimeToAnswer, group_timeout / 4));
  const Store bounded = store.with_timeout(deadline.timeout());
  bounded.reconnect();
  Keys names = call_newcomers(bounded, with_job_and_release(terms));
  std::erase_if(names, [&](const std::string& name) {
    const bool has_answered = poll_until(deadline, [&] {
      poll_interrupt();
      return bounded.check({newcomer_key(name, "answer")});
    });
    if (!has_answered) bounded.delete_key(newcomer_key(name, "call"));
    return !has_answered;
  });
  if (names.empty()) return {};
  Invitation invitation{concat("ddpffi/grown/", random_token()), size + std::ssize(names),
                        std::min(kTimeToForm, group_timeout / 2), size};
  for (const std::string& name : names) {
    bounded.set(newcomer_key(name, "place"), encode(invitation));
    ++invitation.rank;
  }
  return invitation;
} catch (const Error& error) {
  if (error.code() == DDP_ERROR_INTERRUPTED) throw;
  return {};
}

Invitation await_invitation(const Store& store, const std::string& terms, Deadline& deadline) {
  while (!deadline.expired()) {
    if (auto invitation = queue_once(store, with_job_and_release(terms), deadline)) {
      return *invitation;
    }
  }
  fail(DDP_ERROR_TIMEOUT, "joining timed out after ", describe(deadline.timeout()),
       ": no group that grows through this store let this process in");
}

}  // namespace ddpffi
