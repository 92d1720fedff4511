#include "elastic/join_queue.h"

#include <algorithm>

#include "base/hash.h"
#include "base/poll.h"
#include "base/process.h"
#include "base/wire.h"
#include "bootstrap/connect.h"
#include "store/launchers.h"

namespace ddpffi {
namespace {

// This key, JoinRequest and the "call" key never change, so that releases can refuse each other.
constexpr const char* kQueueKey = "ddpffi/newcomers";
// The longest that a dead newcomer can delay the group: before it has answered, and after.
constexpr Millis kTimeToAnswer{1000};
constexpr Millis kTimeToForm{5000};
// Ends the name of a newcomer that wants an invitation to itself.
constexpr std::string_view kAlone = "-alone";

struct JoinRequest {
  auto fields() { return std::tie(name, terms); }

  std::string name;
  std::string terms;
};

std::string newcomer_key(const std::string& name, const char* leaf) {
  return concat(kQueueKey, '/', name, '/', leaf);
}

std::string with_job_and_release(const std::string& terms) {
  const std::string job = job_identity();
  return concat(terms, ", job ", job.empty() ? "none" : job, ", ddpffi ", DDPFFI_VERSION,
                ", protocol ", kProtocolVersion);
}

std::string refusal_key(const Invitation& invitation, int64_t rank) {
  return concat(invitation.rendezvous, "/refusal/", rank);
}

// Others may be able to write to the store. From the first bytes that are no request, the rest of
// the queue is dropped, and the newcomers in it queue again.
std::vector<JoinRequest> read_requests(std::string_view queue) {
  constexpr size_t kMaxNameSize = 100;
  std::vector<JoinRequest> requests;
  catch_error([&] {
    for (Reader in(queue); !in.at_end();) {
      auto request = in.read<JoinRequest>();
      if (request.name.size() > kMaxNameSize) return;
      requests.push_back(std::move(request));
    }
  });
  return requests;
}

// A group with no member would be formed with no link, and so with no check of the key.
Invitation read_invitation(std::string_view bytes) {
  auto invitation = decode<Invitation>(bytes);
  if (invitation.member_count < 1 || invitation.rank < invitation.member_count ||
      invitation.rank >= invitation.size()) {
    fail(DDP_ERROR_SYSTEM, "the store holds an invitation that no group has written");
  }
  return invitation;
}

// Takes requests off the queue, and returns the names of those that have these terms. Each is sent
// the group's terms as its call, so that one with other terms can report the mismatch.
Keys call_newcomers(const Store& store, const std::string& terms) {
  const std::string queue = store.try_get(kQueueKey).value_or("");
  std::vector<JoinRequest> taken;
  std::string rest;
  for (JoinRequest& request : read_requests(queue)) {
    if (taken.empty() || !(taken[0].name.ends_with(kAlone) || request.name.ends_with(kAlone))) {
      taken.push_back(std::move(request));
    } else {
      rest += encode(request);
    }
  }
  if (queue.empty() || store.compare_set(kQueueKey, queue, rest) != rest) return {};
  Keys names;
  for (const JoinRequest& request : taken) {
    if (request.terms == terms) names.push_back(request.name);
    store.set(newcomer_key(request.name, "call"), terms);
  }
  return names;
}

// Returns nothing if rank 0 took the request and then sent no invitation, or died.
std::optional<Invitation> queue_once(const Store& store, const std::string& terms, bool alone,
                                     Deadline& deadline) {
  const std::string name = concat(random_token(), alone ? kAlone : "");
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
  return place ? std::optional(read_invitation(*place)) : std::nullopt;
}

}  // namespace

bool JoinQueue::has_requests(const Store& store) {
  constexpr Millis kPauseBetweenQueries{50};
  constexpr Millis kLongestWait{250};
  const auto take_answer = [&] {
    bool is_anybody_waiting = false;
    const bool has_failed = catch_error([&] { is_anybody_waiting = query_->get(); }).has_value();
    is_store_quick_ = !has_failed;
    query_.reset();
    return is_anybody_waiting;
  };
  if (query_ && !query_->is_ready()) return false;
  if (query_ && take_answer()) return true;
  const Clock::duration age = Clock::now() - asked_at_;
  if (age < kPauseBetweenQueries) return false;
  asked_at_ = Clock::now();
  query_.emplace().start("ddpffi-join", [bounded = store.with_timeout(kTimeToAnswer)] {
    bounded.reconnect();
    return !bounded.try_get(kQueueKey).value_or("").empty();
  });
  // A caller that comes often will find the answer next time.
  if (age < 2 * kPauseBetweenQueries || !is_store_quick_) return false;
  return query_->wait_for(kLongestWait) && take_answer();
}

Invitation invite_newcomers(const Store& store, const std::string& terms,
                            const Configuration& present, Millis group_timeout) try {
  Deadline deadline(std::min(kTimeToAnswer, group_timeout));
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
  const int64_t size = std::ssize(present.members);
  const std::string token = random_token();
  Configuration grown{present.epoch + 1, present.members, Hash().add(token).value()};
  for (const std::string& name : names) {
    grown.members.push_back(static_cast<MemberId>(Hash().add(name).value() >> 1));
  }
  const Millis time_to_form = kTimeToForm + Millis(20) * grown.members.size();
  Invitation invitation{"ddpffi/grown/" + token, grown, size, std::min(time_to_form, group_timeout),
                        size};
  for (const std::string& name : names) {
    bounded.set(newcomer_key(name, "place"), encode(invitation));
    ++invitation.rank;
  }
  return invitation;
} catch (const Error& error) {
  if (error.code() == DDP_ERROR_INTERRUPTED) throw;
  return {};
}

Invitation await_invitation(const Store& store, const std::string& terms, bool alone,
                            Deadline& deadline) {
  while (!deadline.expired()) {
    if (auto invitation = queue_once(store, with_job_and_release(terms), alone, deadline)) {
      return *invitation;
    }
  }
  fail(DDP_ERROR_TIMEOUT, "joining timed out after ", describe(deadline.timeout()),
       ": no group that grows through this store let this process in");
}

void post_refusal(const Store& store, const Invitation& invitation, const std::string& reason) {
  const auto error = catch_error([&] {
    for (int64_t rank = invitation.member_count; rank < invitation.size(); ++rank) {
      store.with_timeout(Millis(0)).set(refusal_key(invitation, rank), reason);
    }
  });
  if (error && error->code() == DDP_ERROR_INTERRUPTED) throw Error(*error);
}

std::string await_refusal(const Store& store, const Invitation& invitation) {
  const std::string key = refusal_key(invitation, invitation.rank);
  std::optional<std::string> reason;
  const auto has_come = [&] {
    poll_interrupt();
    return (reason = store.try_get(key)).has_value();
  };
  // The members may go on forming the group for that long after this process has given up.
  poll_until(invitation.timeout + 3 * kTimeToAnswer, has_come, Backoff(Millis(20)));
  store.delete_key(key);
  return reason.value_or("");
}

}  // namespace ddpffi
