// Drives the membership consensus through generated schedules, on a simulated network and clock.
//
// Usage: membership_schedules COUNT [WORDS]. It prints the first broken promise, of those that have
// the words in them, and exits with 1. Otherwise it prints what the schedules have covered.
#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <random>
#include <stdexcept>
#include <utility>

#include "elastic/consensus.h"

namespace {

using ddpffi::Configuration;
using ddpffi::Consensus;
using ddpffi::MemberId;
using Time = Consensus::Time;
using State = Consensus::State;

constexpr Time kTick{25};
constexpr Consensus::Timing kTiming{Time(1000), Time(300), Time(100), Time(500)};
constexpr Time kNever{1'000'000'000};
constexpr int kMaxNodes = 11;

enum class Family : uint8_t {
  // Faults come only between changes, and last.
  kLastingFaults,
  // Ranks crash at the worst moments, and the network is sound.
  kCrashes,
  // Anything happens, except to one majority.
  kSoundMajority,
  kAnything,
  // The network keeps changing sides, and nobody gives up, so that many leaders compete.
  kRivals
};
constexpr std::array kFamilies{Family::kLastingFaults, Family::kCrashes,  Family::kCrashes,
                               Family::kSoundMajority, Family::kAnything, Family::kRivals,
                               Family::kRivals,        Family::kRivals};
enum class Cut : uint8_t { kNone, kDrop, kReject };

struct Node {
  enum Phase : uint8_t { kInGroup, kChanging, kExited };

  int host = 0;
  Phase phase = kInGroup;
  bool is_spared = false;
  // How soon it notices a refusal.
  int alertness_percent = 100;
  Configuration configuration;
  std::optional<Consensus> consensus;
  // What its witnesses have, and the record with which it left each mesh.
  Consensus::Record recorded;
  std::map<uint64_t, Consensus::Record> left_mesh_with;
  std::set<uint64_t> meshes{0};
  std::map<MemberId, std::shared_ptr<const Consensus::Status>> mailbox;
  Time stalled_until{};
  Time working_until{};
  Time notices_at = kNever;
  Time learner_until = kNever;
};

struct Message {
  Time due;
  MemberId from;
  MemberId to;
  std::shared_ptr<const Consensus::Status> status;
};

struct Coverage {
  int64_t changes = 0;
  int64_t growths = 0;
  int64_t later_ballots = 0;
  int64_t stops = 0;
  int64_t promised = 0;
} coverage;

void check(bool holds, const char* promise) {
  if (!holds) throw std::runtime_error(promise);
}

bool includes(const Configuration& configuration, MemberId id) {
  return std::ranges::count(configuration.members, id) > 0;
}

class World {
 public:
  explicit World(uint64_t seed) : random_(seed), family_(kFamilies[seed % kFamilies.size()]) {
    if (family_ == Family::kRivals) timing_ = {Time(100), Time(25), Time(25), 20 * kTiming.timeout};
    const int size = family_ == Family::kRivals ? 3 + below(3) : 2 + below(6);
    const int hosts = 1 + below(size);
    has_launchers_ = chance(50);
    Configuration first;
    for (MemberId id = 0; id < size; ++id) first.members.push_back(id);
    nodes_.reserve(kMaxNodes);
    for (int id = 0; id < size; ++id) {
      Node& node = nodes_.emplace_back();
      node.host = chance(50) ? id % hosts : below(hosts);
      node.alertness_percent = chance(50) ? 100 : 50;
      node.configuration = first;
    }
    chosen_[0] = first;
  }

  void run() {
    if (family_ == Family::kLastingFaults) {
      for (int round = 0; round < 3 && is_job_running(); ++round) run_lasting_faults();
    } else if (family_ == Family::kCrashes) {
      run_crashes();
    } else if (family_ == Family::kRivals) {
      run_rivals();
    } else {
      run_anything();
    }
  }

 private:
  int below(int limit) { return static_cast<int>(random_() % static_cast<uint64_t>(limit)); }
  bool chance(int percent) { return below(100) < percent; }
  int size() const { return static_cast<int>(nodes_.size()); }
  const Configuration& newest() const { return chosen_.rbegin()->second; }
  MemberId any_member() {
    return newest().members[below(static_cast<int>(newest().members.size()))];
  }
  bool is_live(MemberId id) const {
    return nodes_[id].phase != Node::kExited && nodes_[id].stalled_until != kNever;
  }
  bool has_accepted(MemberId id) const {
    return nodes_[id].consensus && nodes_[id].consensus->status().record.vote.accepted.round > 0;
  }
  bool are_linked(MemberId a, MemberId b) const {
    return cuts_[a][b] == Cut::kNone && cuts_[b][a] == Cut::kNone;
  }
  bool can_learn_of_exit(MemberId observer, MemberId id) const {
    return nodes_[id].phase == Node::kExited && (nodes_[observer].host == nodes_[id].host ||
                                                 (has_launchers_ && are_linked(observer, id)));
  }

  // ---- The schedules, and what each must achieve ----

  void run_lasting_faults() {
    for (int count = below(5); count > 0; --count) {
      const MemberId id = any_member();
      const int kind = below(8);
      if (kind < 2) nodes_[id].phase = Node::kExited;
      if (kind == 2) nodes_[id].stalled_until = kNever;
      if (kind == 3) nodes_[id].working_until = now_ + 2 * kTiming.timeout;
      if (kind > 3) cut_some(id);
    }
    const bool is_promised = has_connected_quorum();
    for (const MemberId id : newest().members) nodes_[id].notices_at = now_ + kTick * below(16);
    run_until_quiet();
    coverage.promised += is_promised ? 1 : 0;
    check(!is_promised || is_job_running(),
          "a majority could reach each other, but the job stopped");
  }

  // By trying every subset.
  bool has_connected_quorum() const {
    const std::vector<MemberId>& members = newest().members;
    for (unsigned subset = 1; subset < 1U << members.size(); ++subset) {
      std::vector<MemberId> part;
      for (size_t index = 0; index < members.size(); ++index) {
        if ((subset >> index & 1) != 0) part.push_back(members[index]);
      }
      const bool is_connected = std::ranges::all_of(part, [&](MemberId a) {
        return is_live(a) &&
               std::ranges::all_of(part, [&](MemberId b) { return are_linked(a, b); });
      });
      const auto unwitnessed = std::ranges::count_if(members, [&](MemberId id) {
        return std::ranges::none_of(part, [&](MemberId a) { return can_learn_of_exit(a, id); });
      });
      if (is_connected && 2 * std::ssize(part) > unwitnessed) return true;
    }
    return false;
  }

  void run_crashes() {
    crash_percent_ = 2 + below(20);
    nodes_[any_member()].is_spared = true;
    start_trouble();
    run_until_quiet();
    std::vector<MemberId> survivors;
    int unwitnessed = 0;
    for (MemberId id = 0; id < size(); ++id) {
      if (!crashed_.contains(id)) survivors.push_back(id);
    }
    for (const MemberId id : crashed_) {
      const auto saw_it = [&](MemberId other) { return can_learn_of_exit(other, id); };
      unwitnessed += std::ranges::any_of(survivors, saw_it) ? 0 : 1;
    }
    if (std::ssize(survivors) <= unwitnessed) return;
    ++coverage.promised;
    check(is_job_running(), "the crashes had witnesses, or were few, but the job stopped");
    check(newest().members == survivors, "a rank that had no fault was left out");
  }

  void run_anything() {
    if (family_ == Family::kSoundMajority) {
      while (2 * std::ranges::count_if(nodes_, &Node::is_spared) <= size()) {
        nodes_[any_member()].is_spared = true;
      }
    }
    crash_percent_ = below(3) * 4;
    upset_percent_ = below(4) * 15;
    loss_percent_ = below(3) * 15;
    late_percent_ = below(3) * 10;
    const int fault_percent = 2 + below(20);
    start_trouble();
    for (const Time end = now_ + kTick * below(200); now_ < end; tick()) {
      if (chance(fault_percent)) strike(any_member());
      if (chance(4)) cuts_ = {};
      if (chance(10)) start_trouble();
    }
    crash_percent_ = upset_percent_ = loss_percent_ = late_percent_ = 0;
    if (chance(70)) cuts_ = {};
    run_until_quiet();
    if (family_ != Family::kSoundMajority) return;
    // The job may have moved, or been about to, to a group in which those ranks are no majority.
    const bool is_promised = std::ranges::all_of(proposals_, [&](const Configuration& proposal) {
      const auto is_spared = [&](MemberId id) { return nodes_[id].is_spared; };
      return 2 * std::ranges::count_if(proposal.members, is_spared) > std::ssize(proposal.members);
    });
    coverage.promised += is_promised ? 1 : 0;
    check(!is_promised || is_job_running(), "a majority had no fault, but the job stopped");
  }

  void run_rivals() {
    crash_percent_ = below(3) * 8;
    loss_percent_ = below(3) * 20;
    late_percent_ = below(2) * 20;
    isolation_percent_ = 10 + below(50);
    has_launchers_ = true;
    aims_at_first_proposal_ = chance(50);
    if (aims_at_first_proposal_)
      crash_percent_ = loss_percent_ = late_percent_ = isolation_percent_ = 0;
    for (int ticks = 0; ticks < 150 && newest().epoch < 4; ++ticks, tick()) {
      if (chance(20)) start_trouble();
      if (aims_at_first_proposal_) continue;
      if (chance(10)) cuts_ = {};
      if (chance(10)) isolate(any_member());
    }
  }

  bool is_job_running() const {
    return std::ranges::all_of(newest().members, [&](MemberId id) {
      return is_live(id) && nodes_[id].phase == Node::kInGroup &&
             nodes_[id].configuration == newest();
    });
  }

  void run_until_quiet() {
    const Time limit = now_ + 30 * kTiming.timeout;
    for (bool is_busy = true; is_busy;) {
      check(now_ < limit, "a change neither ended nor gave up");
      tick();
      is_busy = false;
      for (MemberId id = 0; id < size(); ++id) {
        const Node& node = nodes_[id];
        is_busy |= is_live(id) &&
                   (node.phase == Node::kChanging || node.notices_at != kNever || has_failed(id));
      }
    }
  }

  // ---- Faults ----

  void start_trouble() {
    if (family_ != Family::kCrashes && chance(40) && is_job_running() && size() + 2 <= kMaxNodes) {
      return start_growth();
    }
    Node& node = nodes_[any_member()];
    if (node.phase == Node::kInGroup) node.notices_at = now_;
  }

  void start_growth() {
    const Configuration present = newest();
    Configuration grown{present.epoch + 1, present.members, static_cast<uint64_t>(size())};
    for (int count = 1 + below(2); count > 0; --count) {
      grown.members.push_back(size());
      nodes_.emplace_back();
    }
    for (const MemberId id : grown.members) {
      Node& node = nodes_[id];
      const bool is_member = includes(present, id);
      // This member has seen a failure, and is going to shrink instead.
      if (is_member && chance(10)) continue;
      node.meshes.insert(grown.mesh);
      node.phase = Node::kChanging;
      node.configuration = present;
      node.consensus.emplace(id, present, timing_);
      if (is_member) {
        node.consensus->offer_growth(grown);
      } else {
        node.host = below(size());
        node.learner_until = now_ + kTick * below(100);
      }
    }
  }

  void cut_some(MemberId id) {
    const Cut kind = chance(50) ? Cut::kDrop : Cut::kReject;
    const int ways = below(4);
    const bool is_partition = chance(50);
    const auto side = static_cast<unsigned>(random_()) | 1U << nodes_[id].host;
    for (MemberId a = 0; a < size(); ++a) {
      for (MemberId b = 0; b < size(); ++b) {
        const bool crosses = is_partition
                                 ? (side >> nodes_[a].host & 1) > (side >> nodes_[b].host & 1)
                                 : a == id && nodes_[a].host != nodes_[b].host && chance(50);
        if (!crosses || (nodes_[a].is_spared && nodes_[b].is_spared)) continue;
        if (ways != 0) cuts_[a][b] = kind;
        if (ways != 1) cuts_[b][a] = kind;
      }
    }
  }

  // Leaves `id` with some of the others, whatever their hosts.
  void isolate(MemberId id) {
    const auto side = static_cast<unsigned>(random_()) | 1U << id;
    for (MemberId a = 0; a < size(); ++a) {
      for (MemberId b = 0; b < size(); ++b) {
        cuts_[a][b] = (side >> a & 1) == (side >> b & 1) ? Cut::kNone : Cut::kReject;
      }
    }
  }

  // Hides a decision from the others: the rank that made it stalls, and its voters may crash.
  void hide_decision(MemberId id) {
    nodes_[id].stalled_until = now_ + kTick * 40;
    for (MemberId other = 0; other < size(); ++other) {
      if (other != id && has_accepted(other) && chance(80)) crash(other);
    }
    in_transit_.clear();
    cuts_ = {};
  }

  void crash(MemberId id) {
    nodes_[id].phase = Node::kExited;
    crashed_.insert(id);
  }

  void strike(MemberId id) {
    Node& node = nodes_[id];
    const int kind = below(10);
    if (kind < 5) cut_some(id);
    if (node.is_spared) return;
    if (kind == 5 && crash_percent_ > 0) crash(id);
    if (kind == 6 || kind == 7) node.stalled_until = now_ + kTick * below(100);
    if (kind < 8) return;
    // A reset, which either end may see alone.
    const MemberId other = any_member();
    const auto [observer, peer] = chance(50) ? std::pair(id, other) : std::pair(other, id);
    if (nodes_[observer].phase == Node::kChanging)
      nodes_[observer].consensus->note_link_failure(peer);
  }

  // ---- The ranks ----

  bool has_failed(MemberId id) const {
    const Configuration& own = nodes_[id].configuration;
    return std::ranges::any_of(own.members, [&](MemberId other) {
      const Node& peer = nodes_[other];
      const bool has_moved =
          peer.configuration.epoch > own.epoch ||
          (peer.configuration.epoch == own.epoch && peer.phase == Node::kChanging &&
           peer.consensus->status().wants_change);
      return !is_live(other) || has_moved || !are_linked(id, other);
    });
  }

  void tick() {
    now_ += kTick;
    std::erase_if(in_transit_, [&](const Message& message) {
      if (message.due <= now_) nodes_[message.to].mailbox[message.from] = message.status;
      return message.due <= now_;
    });
    for (MemberId id = 0; id < size(); ++id) {
      Node& node = nodes_[id];
      if (node.phase == Node::kExited || now_ < std::max(node.stalled_until, node.working_until))
        continue;
      if (node.phase == Node::kInGroup) {
        if (node.notices_at == kNever && has_failed(id)) node.notices_at = now_ + kTick * below(12);
        if (now_ < node.notices_at) continue;
        // Forming the group has failed, or else a later call on it.
        if (!node.consensus || chance(50)) node.consensus.emplace(id, node.configuration, timing_);
        node.consensus->request_change();
        node.phase = Node::kChanging;
      }
      node.notices_at = kNever;
      observe(id);
      step(id);
    }
  }

  void observe(MemberId id) {
    Node& node = nodes_[id];
    Consensus& consensus = *node.consensus;
    const Configuration& own = node.configuration;
    for (const MemberId other : includes(own, id) ? own.members : Consensus::Members()) {
      if (other == id || consensus.configuration().epoch != own.epoch) continue;
      const Node& peer = nodes_[other];
      const bool is_refused = cuts_[id][other] == Cut::kReject ||
                              cuts_[other][id] == Cut::kReject ||
                              (peer.phase == Node::kExited && are_linked(id, other));
      if (is_refused ? chance(node.alertness_percent) : !are_linked(id, other) && chance(1))
        consensus.note_link_failure(other);
      if (now_ < peer.working_until && is_live(other) && are_linked(id, other))
        consensus.note_working(other);
      if (peer.host == node.host && peer.left_mesh_with.contains(own.mesh)) {
        consensus.receive_testimony(other, peer.left_mesh_with.at(own.mesh));
      } else if (can_learn_of_exit(id, other) && (chance(40) || now_ / kTick % 8 == 0)) {
        consensus.receive_testimony(other, peer.recorded);
      }
    }
    for (const auto& [from, status] : std::exchange(node.mailbox, {}))
      consensus.receive(from, *status);
  }

  void step(MemberId id) {
    Node& node = nodes_[id];
    Consensus& consensus = *node.consensus;
    const Consensus::Output output = consensus.advance(kTick);
    // Faults do the most harm just as a rank votes or decides.
    const bool is_exposed =
        !node.is_spared && (output.must_record || chance(family_ == Family::kCrashes ? 50 : 10));
    const bool crashes = is_exposed && chance(crash_percent_);
    if (crashes && chance(25)) return crash(id);
    if (output.must_record) record(id);
    const bool decides = consensus.configuration().epoch > newest().epoch;
    if (consensus.configuration().epoch != node.configuration.epoch) note_choice(id);
    if (decides && family_ == Family::kRivals && chance(50)) return hide_decision(id);
    if (is_exposed && chance(upset_percent_)) strike(id);
    const Consensus::Ballot accepted = consensus.status().record.vote.accepted;
    const bool is_target = aims_at_first_proposal_ && accepted == Consensus::Ballot{1, id};
    if (output.must_record && (is_target || chance(isolation_percent_))) isolate(id);
    send(id, output, crashes ? 50 : 0);
    if (crashes) crash(id);
    if (node.phase == Node::kExited) return;

    const bool is_learner = !includes(node.configuration, id);
    if (consensus.state() == State::kAgreed) {
      node.phase = Node::kInGroup;
    } else if (consensus.state() != State::kRunning || (is_learner && now_ >= node.learner_until)) {
      coverage.stops += consensus.state() == State::kNoQuorum ? 1 : 0;
      send(id, consensus.withdraw(), 0);
      node.phase = Node::kExited;
    }
  }

  void record(MemberId id) {
    Node& node = nodes_[id];
    node.recorded = node.consensus->status().record;
    const Consensus::Vote& vote = node.recorded.vote;
    check(vote.promised.round == 0 || includes(node.recorded.configuration, id), "a learner voted");
    coverage.later_ballots += vote.promised.round > 1 ? 1 : 0;
    if (vote.accepted.round > 0 && std::ranges::count(proposals_, vote.proposal) == 0) {
      proposals_.push_back(vote.proposal);
    }
  }

  void note_choice(MemberId id) {
    Node& node = nodes_[id];
    const Configuration& next = node.consensus->configuration();
    const auto [known, is_new] = chosen_.try_emplace(next.epoch, next);
    check(known->second == next, "a group has two successors");
    if (is_new) {
      check(chosen_.contains(next.epoch - 1), "a group has no predecessor");
      ++coverage.changes;
      coverage.growths += next.mesh != chosen_[next.epoch - 1].mesh ? 1 : 0;
    }
    if (includes(next, id) && next.mesh != node.configuration.mesh) {
      check(node.meshes.contains(next.mesh), "a rank is in a grown group that it has no links in");
      node.left_mesh_with[node.configuration.mesh] = node.recorded;
    }
    node.configuration = next;
  }

  void send(MemberId from, const Consensus::Output& output, int unsent_percent) {
    if (output.recipients.empty()) return;
    const auto status = std::make_shared<const Consensus::Status>(nodes_[from].consensus->status());
    std::set<MemberId> recipients = output.recipients;
    if (family_ == Family::kRivals) recipients.insert(size() - 1);
    recipients.erase(from);
    for (const MemberId to : recipients) {
      const bool is_sound = nodes_[from].is_spared && nodes_[to].is_spared;
      if (cuts_[from][to] != Cut::kNone || chance(unsent_percent)) continue;
      if (!is_sound && chance(loss_percent_)) continue;
      Time due = now_ + kTick * below(3);
      // A link keeps its order, but a late message may come by another.
      due = last_due_[from][to] = std::max(due, last_due_[from][to]);
      if (!is_sound && chance(late_percent_)) due += kTick * below(80);
      in_transit_.push_back({due, from, to, status});
    }
  }

  std::mt19937_64 random_;
  const Family family_;
  Consensus::Timing timing_ = kTiming;
  bool has_launchers_ = false;
  bool aims_at_first_proposal_ = false;
  int crash_percent_ = 0;
  int upset_percent_ = 0;
  int isolation_percent_ = 0;
  int loss_percent_ = 0;
  int late_percent_ = 0;

  Time now_{};
  std::vector<Node> nodes_;
  std::array<std::array<Cut, kMaxNodes>, kMaxNodes> cuts_{};
  std::array<std::array<Time, kMaxNodes>, kMaxNodes> last_due_{};
  std::vector<Message> in_transit_;
  std::set<MemberId> crashed_;
  std::map<int64_t, Configuration> chosen_;
  std::vector<Configuration> proposals_;
};

}  // namespace

int main(int count, char** words) {
  if (count < 2) return 2;
  for (uint64_t seed = 0; seed < std::strtoull(words[1], nullptr, 10); ++seed) {
    try {
      World(seed).run();
    } catch (const std::runtime_error& broken) {
      if (count > 2 && std::strstr(broken.what(), words[2]) == nullptr) continue;
      std::printf("seed %lu: %s\n", seed, broken.what());
      return 1;
    }
  }
  std::printf("changes %ld growths %ld later_ballots %ld stops %ld promised %ld\n",
              coverage.changes, coverage.growths, coverage.later_ballots, coverage.stops,
              coverage.promised);
  return 0;
}
