#include "elastic/membership.h"

#include "base/wire.h"
#include "bootstrap/connect.h"
#include "diagnostics/launcher_report.h"
#include "elastic/join_queue.h"
#include "elastic/shrink_agreement.h"
#include "group/create.h"

namespace ddpffi {
namespace {

// Gloo gives DDP_ERROR_INTERNAL if the network fails while it connects.
bool may_be_a_loss(const Error& error) {
  return error.code() == DDP_ERROR_PEER_LOST || error.code() == DDP_ERROR_TIMEOUT ||
         error.code() == DDP_ERROR_ABORTED || error.code() == DDP_ERROR_INTERNAL;
}

// `in_doubt` is null, or a successor that failed to form here but may have formed on other ranks.
// Its first ranks must be all of the parent's.
std::shared_ptr<Group> regroup(Group& parent, Millis timeout, std::shared_ptr<Group> in_doubt) {
  // Counted for each size of successor, so that losing one rank after another does not use them up.
  constexpr int kMaxAttempts = 3;
  PeerTable& peer_table = parent.team().peer_table();
  require(peer_table.claim_succession(),
          "a group can shrink only once: use the group that it gave");
  const GonePeers gone = peer_table.health().gone();
  const Text shrinking(name_rank(parent.rank()), " is shrinking the group");
  parent.unreported()->note_reported(parent.fail(
      gone.empty() ? Error(DDP_ERROR_ABORTED, shrinking, {parent.rank()}) : gone.blame()));

  ShrinkAgreement agreement(peer_table, timeout);
  std::map<size_t, int> attempts;
  try {
    for (Ranks members = all_ranks(parent.size());;) {
      if (in_doubt) agreement.doubt(in_doubt->team().peer_table(), members);
      const std::shared_ptr<PeerTable> agreed = agreement.agree();
      if (!agreed) return in_doubt;
      members = agreement.members();
      in_doubt = nullptr;
      try {
        form_into(in_doubt, Team(agreed), parent.options(), parent.options().timeout);
        report_membership();
        return in_doubt;
      } catch (const Error& error) {
        // Ranks behind a leader that has stopped would keep waiting, and be left out as silent.
        agreed->repeat_failure();
        const bool may_pass = error.code() != DDP_ERROR_INTERRUPTED &&
                              (may_be_a_loss(error) || agreed->health().gone().any_lost());
        if (!may_pass || ++attempts[members.size()] == kMaxAttempts)
          throw error.renumbered(members);
      }
    }
  } catch (...) {
    agreement.withdraw();
    throw current_error().during("shrink");
  }
}

void form_as_invited(std::shared_ptr<Group>& group, const Store& store,
                     const Invitation& invitation, const GroupOptions& options) {
  const Store rendezvous =
      store.with_prefix(invitation.rendezvous).with_timeout(invitation.timeout);
  rendezvous.reconnect();
  const Team team = connect_ranks(rendezvous, invitation.rank, invitation.size, terms_of(options),
                                  invitation.timeout);
  form_into(group, team, options, invitation.timeout);
}

// A barrier that tells a newcomer that every member has moved to the grown group. Without it, a
// newcomer could stay in a group that all members gave up, and go on as a job of its own.
void confirm_growth(Group& grown) {
  grown.run_custom("grow", "welcome()", [](Transport&, Call&) {});
}

}  // namespace

std::shared_ptr<Group> shrink_group(Group& parent, Millis timeout) {
  if (parent.options().join_stock) {
    fail(DDP_ERROR_UNSUPPORTED, "shrink is not possible beside stock torch.distributed ranks");
  }
  return regroup(parent, timeout, nullptr);
}

std::shared_ptr<Group> grow_group(Group& parent, const Store& store) {
  const GroupOptions& options = parent.options();
  Invitation invitation;
  parent.run_custom("grow", "grow()", [&](Transport&, Call& call) {
    if (parent.rank() == 0) {
      invitation = invite_newcomers(store, terms_of(options), parent.size(), options.timeout);
    }
    const auto keep_first = [](std::string&, std::string_view) {};
    invitation =
        decode<Invitation>(parent.team().combine(encode(invitation), keep_first, call.waiter));
  });
  if (invitation.rendezvous.empty()) return nullptr;

  invitation.rank = parent.rank();
  std::shared_ptr<Group> grown;
  try {
    form_as_invited(grown, store, invitation, options);
  } catch (const Error& error) {
    if (error.code() == DDP_ERROR_INTERRUPTED) throw parent.fail(error);
    return regroup(parent, default_timeout(parent), std::move(grown));
  }
  try {
    confirm_growth(*grown);
  } catch (const Error& error) {
    // Any other error has failed the group, whose first call will report it.
    if (error.code() == DDP_ERROR_INTERRUPTED) throw;
  }
  return grown;
}

std::shared_ptr<Group> join_group(const Store& store, const GroupOptions& options) {
  require(!options.join_stock, "a job of stock torch.distributed ranks cannot grow");
  for (Deadline deadline(options.timeout);;) {
    const Invitation invitation =
        await_invitation(store.with_timeout(options.timeout), terms_of(options), deadline);
    try {
      std::shared_ptr<Group> group;
      form_as_invited(group, store, invitation, options);
      confirm_growth(*group);
      report_membership();
      return group;
    } catch (const Error& error) {
      if (!may_be_a_loss(error)) throw;
    }
  }
}

}  // namespace ddpffi
