#include "group/membership.h"

#include "control/connect.h"
#include "control/fault_report.h"
#include "control/survivors.h"
#include "control/waiting_room.h"
#include "group/formation.h"

namespace ddpffi {
namespace {

// The last is what Gloo gives when the network goes while it connects.
bool may_be_a_loss(const Error& error) {
  return error.code() == DDP_ERROR_PEER_LOST || error.code() == DDP_ERROR_TIMEOUT ||
         error.code() == DDP_ERROR_ABORTED || error.code() == DDP_ERROR_INTERNAL;
}

// `in_doubt` is a successor that starts with all of the parent's ranks, or null.
std::shared_ptr<Group> regroup(Group& parent, Millis patience, std::shared_ptr<Group> in_doubt) {
  // With the same ranks, so that losing one after another is no reason to give up.
  constexpr int kMostAttempts = 3;
  Roster& roster = parent.team().roster();
  require(roster.claim_succession(), "a group can shrink only once: use the group that it gave");
  const GonePeers gone = roster.health().gone();
  const Text shrinking(name_rank(parent.rank()), " is shrinking the group");
  parent.unreported()->note_reported(parent.fail(
      gone.empty() ? Error(DDP_ERROR_ABORTED, shrinking, {parent.rank()}) : gone.blame()));

  Survivors survivors(roster, patience);
  std::map<size_t, int> attempts;
  try {
    for (Ranks members = all_ranks(parent.size());;) {
      if (in_doubt) survivors.doubt(in_doubt->team().roster(), members);
      const std::shared_ptr<Roster> agreed = survivors.agree();
      if (!agreed) return in_doubt;
      members = survivors.members();
      in_doubt = nullptr;
      try {
        form_into(in_doubt, Team(agreed), parent.options(), parent.options().timeout);
        report_membership();
        return in_doubt;
      } catch (const Error& error) {
        // Ranks behind a leader that has stopped would wait on, and be taken for silent.
        agreed->repeat_failure();
        const bool may_pass = error.code() != DDP_ERROR_INTERRUPTED &&
                              (may_be_a_loss(error) || agreed->health().gone().any_lost());
        if (!may_pass || ++attempts[members.size()] == kMostAttempts)
          throw error.renumbered(members);
      }
    }
  } catch (...) {
    survivors.withdraw();
    throw current_error().during("shrink");
  }
}

void form_as_invited(std::shared_ptr<Group>& group, const Store& store,
                     const Invitation& invitation, const GroupOptions& options) {
  const Store meeting = store.with_prefix(invitation.meeting).with_timeout(invitation.timeout);
  meeting.reconnect();
  const Team team = connect_ranks(meeting, invitation.rank, invitation.size, terms_of(options),
                                  invitation.timeout);
  form_into(group, team, options, invitation.timeout);
}

// A newcomer stays only once it knows that every member has moved. Else it could outlive a group
// that they all gave up, and go on as a job of its own.
void welcome(Group& grown) {
  grown.run_custom("grow", "welcome()", [](Transport&, Call&) {});
}

}  // namespace

std::shared_ptr<Group> shrink_group(Group& parent, Millis patience) {
  if (parent.options().join_stock) {
    fail(DDP_ERROR_UNSUPPORTED, "shrink is not possible beside stock torch.distributed ranks");
  }
  return regroup(parent, patience, nullptr);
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
        Invitation::unpack(parent.team().combine(invitation.pack(), keep_first, call.watch));
  });
  if (invitation.meeting.empty()) return nullptr;

  invitation.rank = parent.rank();
  std::shared_ptr<Group> grown;
  try {
    form_as_invited(grown, store, invitation, options);
  } catch (const Error& error) {
    if (error.code() == DDP_ERROR_INTERRUPTED) throw parent.fail(error);
    return regroup(parent, default_patience(parent), std::move(grown));
  }
  try {
    welcome(*grown);
  } catch (const Error& error) {
    // Otherwise the group has failed, which its first call reports.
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
      welcome(*group);
      report_membership();
      return group;
    } catch (const Error& error) {
      if (!may_be_a_loss(error)) throw;
    }
  }
}

}  // namespace ddpffi
