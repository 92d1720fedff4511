// Builds a group's mesh, given some way for its ranks to exchange texts.
#pragma once

#include <functional>

#include "control/mesh.h"

namespace ddpffi {

struct Introduction {
  int64_t rank = 0;
  int64_t size = 0;
  // What all ranks must agree on, in words: "2 ranks, backend auto".
  std::string terms;
  // An address of ours that other hosts can probably reach, or nothing.
  std::string address_hint;
  // Every rank gives a text and gets them all.
  std::function<std::vector<std::string>(const std::string&)> all_gather;
  // Throws if another rank has given up.
  std::function<void()> throw_if_given_up;
  // Tells the others why this rank gives up, and returns the first cause that any rank met. It runs
  // before our sockets close, or the others would blame us for that.
  std::function<Error(const Error&)> give_up;
};

struct JoinedMesh {
  std::shared_ptr<Mesh> mesh;
  // Where a network transport should listen: loopback if all ranks are on one host.
  std::string address;
  // Why the links cannot pass memory between the ranks. Empty if they can.
  std::string why_not_local;
};

// Returns once every rank has all its links.
JoinedMesh connect_ranks(const Introduction& introduction, Deadline& deadline);

// "rank 0 and rank 2 <verb> A; rank 1 <verb> B", blaming those who differ from the most common
// text.
Error disagreement_error(const std::string& opening, const char* verb,
                         const std::vector<std::string>& texts);

}  // namespace ddpffi
