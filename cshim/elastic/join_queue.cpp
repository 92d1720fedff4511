#include "control/waiting_room.h"

#include <algorithm>
#include <cstdlib>
#include <thread>

#include "base/process.h"
#include "base/wire.h"
#include "control/connect.h"

namespace ddpffi {
namespace {

// Every release keeps this key, the list's layout and the call, so that it can turn others away.
constexpr const char* kQueueKey = "ddpffi/newcomers";
// The most that a newcomer's death can cost the group: before it answers, and after.
constexpr Millis kTimeToAnswer{1000};
constexpr Millis kTimeToForm{10'000};

std::string newcomer_key(const std::string& name, const char* leaf) {
  return concat(kQueueKey, '/', name, '/', leaf);
}

std::string with_job_and_release(const std::string& terms) {
  const char* job = std::getenv("TORCHELASTIC_RUN_ID");
  return concat(terms, ", job ", job == nullptr || *job == '\0' ? "none" : job, ", ddpffi ",
                DDPFFI_VERSION, ", protocol ", kProtocolVersion);
}

// The names of those that wait with these terms. All are told the terms, which is the call.
Keys call_newcomers(const Store& store, const std::string& terms) {
  const std::string queue = store.try_get(kQueueKey).value_or("");
  if (queue.empty() || !store.compare_set(kQueueKey, queue, "").empty()) return {};
  Keys names;
  for (Reader in(queue); !in.at_end();) {
    const std::string name = in.text();
    if (in.text() == terms) names.push_back(name);
    store.set(newcomer_key(name, "call"), terms);
  }
  return names;
}

// Returns nothing if rank 0 took the request and then gave no place, or died.
std::optional<Invitation> queue_once(const Store& store, const std::string& terms,
                                     Deadline& deadline) {
  const std::string name = random_token();
  store.append(kQueueKey, Writer().text(name).text(terms).bytes());
  Deadline since_taken(3 * kTimeToAnswer);
  std::optional<std::string> call;
  std::optional<std::string> place;
  while (!(place = store.try_get(newcomer_key(name, "place")))) {
    poll_interrupt();
    if (const auto heard = call ? std::nullopt : store.try_get(newcomer_key(name, "call"))) {
      call = heard;
      if (*heard != terms) break;
      store.set(newcomer_key(name, "answer"), "");
    }
    const bool is_taken =
        call || store.try_get(kQueueKey).value_or("").find(name) == std::string::npos;
    if (is_taken ? since_taken.expired() : deadline.expired()) break;
    std::this_thread::sleep_for(Millis(call ? 1 : 20));
  }
  for (const char* leaf : {"call", "answer", "place"}) store.delete_key(newcomer_key(name, leaf));
  if (call && *call != terms) {
    fail(DDP_ERROR_MISMATCH, "this process cannot join: it has ", terms, ", but the group has ",
         *call);
  }
  return place ? std::optional(Invitation::unpack(*place)) : std::nullopt;
}

}  // namespace

Invitation Invitation::unpack(std::string_view bytes) {
  Reader in(bytes);
  return {in.text(), in.number(), Millis(in.number()), in.number()};
}

std::string Invitation::pack() const {
  return Writer().text(meeting).number(size).number(timeout.count()).number(rank).bytes();
}

Invitation invite_newcomers(const Store& store, const std::string& terms, int64_t size,
                            Millis group_timeout) try {
  // The other members are waiting under the group's timeout meanwhile.
  Deadline deadline(std::min(kTimeToAnswer, group_timeout / 4));
  const Store hasty = store.with_timeout(deadline.timeout());
  hasty.reconnect();
  Keys names = call_newcomers(hasty, with_job_and_release(terms));
  std::erase_if(names, [&](const std::string& name) {
    while (!hasty.check({newcomer_key(name, "answer")})) {
      if (deadline.expired()) return hasty.delete_key(newcomer_key(name, "call")), true;
      poll_interrupt();
      std::this_thread::sleep_for(Millis(1));
    }
    return false;
  });
  if (names.empty()) return {};
  Invitation invitation{concat("ddpffi/grown/", random_token()), size + std::ssize(names),
                        std::min(kTimeToForm, group_timeout / 2), size};
  for (const std::string& name : names) {
    hasty.set(newcomer_key(name, "place"), invitation.pack());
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
