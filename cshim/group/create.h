// Forms process groups: through a store, or out of another group's ranks.
#pragma once

#include "group/group.h"
#include "store/environment.h"

namespace ddpffi {

// What the ABI's options leave at zero comes from `defaults`.
GroupOptions check_options(const DdpGroupOptions& given, const GroupOptions& defaults = {});

// Describes the options on which all ranks must agree.
std::string terms_of(const GroupOptions& options);
// Every rank of `team` calls. If this throws after setting `group`, the group has failed at the
// last step of forming, which other ranks may have passed.
void form_into(std::shared_ptr<Group>& group, const Team& team, const GroupOptions& options,
               Millis timeout, const Store* c10d_store = nullptr);

// See PG_New, PG_NewFromURL, PG_NewSplit and PG_NewSubgroup. The last two may return null.
// For `job_ranks`, see report_rendezvous_failure.
std::shared_ptr<Group> form_group(const std::shared_ptr<Store>& store, int64_t rank, int64_t size,
                                  const GroupOptions& options, const Ranks& job_ranks = {});
std::shared_ptr<Group> form_group_at(const std::string& url, int64_t rank, int64_t size,
                                     const GroupOptions& options);
std::shared_ptr<Group> split_group(Group& parent, int64_t color, int64_t key,
                                   const GroupOptions& options);
std::shared_ptr<Group> form_subgroup(Group& parent, const Ranks& ranks,
                                     const GroupOptions& options);

// For a rank that cannot form a group: attends the rendezvous briefly, to tell the others why.
void decline_group(const std::function<RendezvousPoint(Millis timeout)>& find_rendezvous,
                   const std::string& reason);

}  // namespace ddpffi
