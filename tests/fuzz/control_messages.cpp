// What one rank reads from another. The input's first byte says which reader gets the rest.
#include "base/wire.h"
#include "diagnostics/stall_detector.h"
#include "elastic/consensus.h"
#include "elastic/join_queue.h"
#include "fuzz.h"
#include "links/frame.h"

using namespace ddpffi;

namespace {

struct NoUser final : Mesh::User {
  void on_message(int64_t /*peer*/, Message /*message*/) override {}
  void on_link_end(int64_t /*peer*/, const std::string& /*end_reason*/) override {}
  void on_tick() override {}
  void on_mesh_error(const Error& /*error*/) override {}
};

// Rank 0 of two hosts with two ranks each. Its thread has ended, so it connects to nobody.
std::shared_ptr<Mesh> closed_mesh() {
  std::vector<PeerInfo> infos;
  for (const char* host : {"a", "a", "b", "b"}) {
    PeerInfo& info = infos.emplace_back();
    info.network = host;
    info.socket_name = "socket";
  }
  auto mesh = std::make_shared<Mesh>(0, Topology(infos), Fd(), Fd(), nullptr, VoteLog(""));
  NoUser user;
  mesh->attach(0, 0, user);
  mesh->detach(0, 0);
  return mesh;
}

// Frames from a link, as a group's peer table and its stall detector take them.
void fuzz_link(std::string_view input) {
  PeerTable table(closed_mesh(), 0, 0, {0, 1, 2, 3}, 0, [](PeerTable& owner) {
    GroupObservers observers;
    observers.push_back(std::make_unique<StallDetector>(owner));
    return observers;
  });
  // Only this kind of cast reaches a private base.
  auto& user = (Mesh::User&)table;  // NOLINT
  auto [near_end, far_end] = socket_pair();
  send_all(far_end, input);
  Channel link(std::move(near_end));
  link.receive();
  while (std::optional<Frame> frame = take_frame(link)) {
    const auto sender = static_cast<int64_t>(1 + frame->id % 3);
    is_accepted([&] { user.on_message(sender, std::move(frame->message)); });
  }
  const GonePeers gone = table.health().gone();
  if (!gone.empty()) is_accepted([&] { table.fail(gone.blame()); });
}

void fuzz_membership(std::string_view input) {
  using Time = Consensus::Time;
  Consensus consensus(0, {0, {0, 1, 2}, 0}, {Time(1000), Time(100), Time(10), Time(100)});
  consensus.request_change();
  is_accepted([&] {
    for (Reader in(input); !in.at_end(); consensus.advance(Time(10))) {
      const auto sender = in.read<MemberId>();
      consensus.receive(sender, in.read<Consensus::Status>());
    }
  });
}

void fuzz_vote_log(std::string_view input) {
  is_accepted([&] {
    if (const auto record = VoteLog::last_record(concat("\n1 0 .\n", input), "1", 0)) {
      decode<Consensus::Record>(*record);
    }
  });
}

// These pass through the store.
void fuzz_rendezvous(std::string_view input) {
  is_accepted([&] { decode<PackedError>(input).unpack(); });
  is_accepted([&] { decode<Invitation>(input); });
  is_accepted([&] {
    const Topology topology(decode_all<PeerInfo>(input));
    for (int64_t rank = 0; rank < topology.size(); ++rank) topology.address_of(rank, 0).text();
  });
}

}  // namespace

void fuzz(std::string_view input) {
  constexpr std::array kReaders{fuzz_link, fuzz_membership, fuzz_vote_log, fuzz_rendezvous};
  const uint8_t choice = take_byte(input);
  kReaders[choice % kReaders.size()](input);
}
