#include "elastic/membership.h"

#include "bootstrap/connect.h"
#include "diagnostics/launcher_report.h"
#include "elastic/join_queue.h"
#include "elastic/succession.h"
#include "group/create.h"
#include "group/small_calls.h"
#include "store/launchers.h"

namespace ddpffi {
namespace {

// Gloo gives DDP_ERROR_INTERNAL if the network fails while it connects.
bool may_be_a_loss(const Error& error) {
  return is_loss(error) || error.code() == DDP_ERROR_INTERNAL;
}

std::shared_ptr<PeerTable> table_of(const std::shared_ptr<Group>& group) {
  return group ? group->team().shared_peer_table() : nullptr;
}

// Returns `grown` if that is agreed on, and otherwise forms the group that is.
std::shared_ptr<Group> form_successor(Succession& succession, const std::shared_ptr<Group>& grown,
                                      const GroupOptions& options) {
  // Counted for each size of successor, so that losing one rank after another does not use them up.
  constexpr int kMaxAttempts = 3;
  std::map<int64_t, int> attempts;
  std::shared_ptr<Group> group;
  try {
    while (true) {
      const std::shared_ptr<PeerTable> agreed = succession.agree();
      if (agreed == table_of(grown)) return grown;
      try {
        // Closing the group before takes its table off the mesh, which `agreed` now keeps open.
        group = nullptr;
        form_into(group, Team(agreed), options, options.timeout);
        return group;
      } catch (const Error& error) {
        const bool may_pass = error.code() != DDP_ERROR_INTERRUPTED &&
                              (may_be_a_loss(error) || agreed->health().gone().any_lost());
        if (!may_pass || ++attempts[agreed->size()] == kMaxAttempts) {
          const Ranks ranks = succession.first_ranks_of(agreed->configuration().members);
          throw std::ssize(ranks) == agreed->size() ? error.renumbered(ranks) : error;
        }
      }
    }
  } catch (...) {
    succession.withdraw();
    throw current_error().during("shrink");
  }
}

void require_no_successor(bool has_none) {
  require(has_none, "a group can shrink or grow only once: use the group that it gave");
}

// With `grown` null, this shrinks.
std::shared_ptr<Group> replace_group(Group& parent, Millis timeout,
                                     const std::shared_ptr<Group>& grown) {
  PeerTable& table = parent.team().peer_table();
  require_no_successor(table.claim_succession());
  if (!grown) {
    const GonePeers gone = table.health().gone();
    const Text shrinking(name_rank(parent.rank()), " is shrinking the group");
    parent.fail(gone.empty() ? Error(DDP_ERROR_ABORTED, shrinking, {parent.rank()}) : gone.blame());
  }
  const auto note_failure_as_reported = [&] {
    if (const auto failure = table.health().failure()) parent.unreported()->note_reported(*failure);
  };
  note_failure_as_reported();
  Succession succession(parent.team().shared_peer_table(), table_of(grown), timeout);
  std::shared_ptr<Group> successor = form_successor(succession, grown, parent.options());
  note_failure_as_reported();

  PeerTable& new_table = successor->team().peer_table();
  const Ranks kept = succession.first_ranks_of(new_table.configuration().members);
  Ranks lost;
  std::ranges::set_difference(all_ranks(parent.size()), kept, std::back_inserter(lost));
  new_table.set_lost_ranks(std::move(lost));
  successor->join_queue() = parent.join_queue();
  report_membership();
  return successor;
}

// If this throws, `group` is null or has failed.
void form_as_invited(std::shared_ptr<Group>& group, const Store& store,
                     const Invitation& invitation, const GroupOptions& options,
                     const PrepareNewcomers& prepare) {
  const Store rendezvous =
      store.with_prefix(invitation.rendezvous).with_timeout(invitation.timeout);
  rendezvous.reconnect();
  const Team team = connect_ranks(rendezvous, invitation.rank, invitation.size(), terms_of(options),
                                  job_identity(), invitation.timeout);
  team.peer_table().set_configuration(invitation.configuration);
  form_into(group, team, options, invitation.timeout);
  try {
    if (prepare) prepare(*group, invitation.member_count);
  } catch (...) {
    group->unreported()->note_reported(group->fail(current_error()));
    throw;
  }
}

// Returns the members' reason to turn the newcomers away, which is empty if there is none. They
// talk in their own group, which no newcomer can fail.
std::string try_newcomers(Group& parent, std::shared_ptr<Group>& grown, const Store& store,
                          const Invitation& invitation, const PrepareNewcomers& prepare) {
  const std::optional<Error> error =
      catch_error([&] { form_as_invited(grown, store, invitation, parent.options(), prepare); });
  if (error && error->code() == DDP_ERROR_INTERRUPTED) throw Error(*error);
  // A newcomer that hangs cannot act on a refusal, so its launcher must end it.
  for (const int64_t rank :
       error && error->code() == DDP_ERROR_TIMEOUT ? error->ranks() : Ranks()) {
    if (!grown || rank < invitation.member_count || rank >= grown->size()) continue;
    const PeerInfo& info = grown->team().peer_table().info(rank);
    report_end_reason(EndReason::kDropped, info.launched_rank, info.pid);
  }
  barrier(parent, "admitting newcomers", default_patience(parent.options()));
  return std::ranges::max(all_gather_messages(parent, std::string(error ? error->what() : "")));
}

bool have_all_died(const Group& grown, int64_t member_count) {
  const GonePeers gone = grown.team().health().gone();
  return std::ranges::all_of(all_ranks(member_count), [&](int64_t rank) {
    return gone.contains(rank) && gone.at(rank).how == Departure::kDied;
  });
}

}  // namespace

std::shared_ptr<Group> shrink_group(Group& parent, Millis timeout) {
  if (parent.options().join_stock) {
    fail(DDP_ERROR_UNSUPPORTED, "shrink is not possible beside stock torch.distributed ranks");
  }
  return replace_group(parent, timeout, nullptr);
}

bool has_newcomers(Group& group, const Store& store) {
  if (!group.join_queue()) group.join_queue() = std::make_shared<JoinQueue>();
  return group.join_queue()->has_requests(store);
}

std::shared_ptr<Group> grow_group(Group& parent, const Store& store) {
  if (parent.options().join_stock) {
    fail(DDP_ERROR_UNSUPPORTED, "grow is not possible beside stock torch.distributed ranks");
  }
  const uint8_t is_anybody_waiting = parent.or_refuse([&] {
    const PeerTable& table = parent.team().peer_table();
    // A group that has failed gives its failure instead.
    require_no_successor(!table.has_successor() || table.health().failure());
    return parent.rank() == 0 && has_newcomers(parent, store) ? 1 : 0;
  });
  if (all_gather(parent, is_anybody_waiting, "grow")[0] == 0) return nullptr;
  return admit_newcomers(parent, store);
}

std::shared_ptr<Group> admit_newcomers(Group& parent, const Store& store,
                                       const PrepareNewcomers& prepare) {
  const GroupOptions& options = parent.options();
  Invitation invitation;
  std::shared_ptr<Group> grown;
  const auto turn_away = [&](const std::string& reason, bool posts) {
    if (grown) std::exchange(grown, nullptr)->abort();
    if (posts && !invitation.rendezvous.empty()) post_refusal(store, invitation, reason);
  };
  try {
    if (parent.rank() == 0) {
      invitation = invite_newcomers(store, terms_of(options),
                                    parent.team().peer_table().configuration(), options.timeout);
    }
    barrier(parent, "calling newcomers", default_patience(options));
    invitation = broadcast_message(parent, invitation, 0);
    if (invitation.rendezvous.empty()) return nullptr;
    invitation.rank = parent.rank();
    const std::string refusal = try_newcomers(parent, grown, store, invitation, prepare);
    if (!refusal.empty()) {
      turn_away(refusal, parent.rank() == 0);
      report_membership();
      return nullptr;
    }
  } catch (const Error& error) {
    // The peers would otherwise wait for this rank.
    parent.fail(error);
    turn_away("", error.code() != DDP_ERROR_INTERRUPTED);
    if (!is_loss(error)) throw;
  }
  std::shared_ptr<Group> successor = replace_group(parent, default_timeout(options), grown);
  if (grown &&
      successor->team().peer_table().configuration().mesh != invitation.configuration.mesh) {
    turn_away("", successor->rank() == 0);
  }
  return successor;
}

std::shared_ptr<Group> join_group(const Store& store, const GroupOptions& options,
                                  const PrepareNewcomers& prepare) {
  require(!options.join_stock, "a job of stock torch.distributed ranks cannot grow");
  const Store bounded = store.with_timeout(options.timeout);
  bool alone = false;
  for (Deadline deadline(options.timeout);;) {
    const Invitation invitation = await_invitation(bounded, terms_of(options), alone, deadline);
    std::shared_ptr<Group> grown;
    try {
      form_as_invited(grown, store, invitation, options, prepare);
      Succession succession(table_of(grown), invitation.member_count, default_timeout(options));
      std::shared_ptr<Group> group = form_successor(succession, grown, options);
      report_membership();
      return group;
    } catch (const Error& error) {
      if (!may_be_a_loss(error)) throw;
    }
    if (grown && have_all_died(*grown, invitation.member_count)) {
      fail(DDP_ERROR_PEER_LOST, "every rank of the group was lost while this process was joining");
    }
    grown = nullptr;
    // Each failure costs the members a pause, so a newcomer that has caused one does not try again.
    // Of several that were invited together, any may have been the cause.
    const std::string reason = await_refusal(bounded, invitation);
    if (reason.empty()) continue;
    if (invitation.size() == invitation.member_count + 1) {
      fail(DDP_ERROR_ABORTED, "the group has turned this process away, which would have been its ",
           name_rank(invitation.rank), ": ", reason);
    }
    alone = true;
  }
}

}  // namespace ddpffi
