#include "control/roster.h"

#include <algorithm>

#include "base/hash.h"
#include "base/wire.h"
#include "control/fault_report.h"
#include "control/inquiry.h"

namespace ddpffi {
namespace {

// Those in `told` hear of it at first hand, and so after all that the peer sent them.
std::string pack_departure(const GonePeer& peer, const Ranks& told) {
  Writer out;
  out.ranks(told).number(static_cast<int64_t>(peer.how)).number(peer.steps);
  return out.error(peer.cause).bytes();
}

}  // namespace

Roster::Roster(std::shared_ptr<Mesh> mesh, uint64_t id, Ranks members, int64_t rank)
    : mesh_(std::move(mesh)), id_(id), members_(std::move(members)), rank_(rank) {
  report_recovery();
  leader_of_.resize(members_.size());
  if (!mesh_) {
    inquiry_ = std::make_unique<Inquiry>(*this);
    return;
  }
  for (const Ranks& host : topology().hosts_of(members_)) {
    for (const int64_t member : host) leader_of_[member] = host[0];
  }
  Ranks expected;
  for (int64_t peer = 0; peer < size(); ++peer) {
    rank_of_member_[members_[peer]] = peer;
    if (!is_neighbour(peer)) continue;
    neighbours_.push_back(peer);
    expected.push_back(members_[peer]);
  }
  mesh_->expect(expected);
  inquiry_ = std::make_unique<Inquiry>(*this);
  mesh_->attach(id_, *this);
}

Roster::~Roster() { stop(); }

std::shared_ptr<Roster> Roster::make_subgroup(const Ranks& members) {
  return make_part(Hash().add(id_).add(++subgroup_count_).value(), members);
}

std::shared_ptr<Roster> Roster::make_successor(uint64_t key, const Ranks& members) {
  // No subgroup has the number 0.
  auto successor = make_part(Hash().add(id_).add(0).add(key).value(), members);
  for (int64_t rank = 0; rank < size(); ++rank) {
    if (!std::ranges::binary_search(members, rank)) successor->lost_ranks_.push_back(rank);
  }
  return successor;
}

uint64_t Roster::unique_id() const {
  if (!mesh_)
    ddpffi::fail(DDP_ERROR_UNSUPPORTED, "a group of stock torch.distributed ranks has no id");
  return Hash().add(topology().card(members_[0]).secret).add(id_).value();
}

void Roster::tell_fate(Fate fate, const Ranks& ranks) {
  for (const int64_t rank : ranks) {
    const Card& card = topology().card(members_[rank]);
    report_fate(fate, card.launched_rank, card.pid);
  }
}

std::shared_ptr<Roster> Roster::make_part(uint64_t id, const Ranks& members) {
  const auto self = std::ranges::find(members, rank_);
  if (self == members.end()) return nullptr;
  Ranks global = members;
  for (int64_t& member : global) member = members_[member];
  return std::make_shared<Roster>(mesh_, id, std::move(global), self - members.begin());
}

void Roster::listen(Listener listener) {
  listener_ = std::move(listener);
  listening_ = true;
}

void Roster::stop() {
  listening_ = false;
  inquiry_->stop();
  if (mesh_) mesh_->detach(id_);
}

bool Roster::is_neighbour(int64_t peer) const {
  return peer != rank_ && (leader_of(peer) == leader_of(rank_) ||
                           (leader_of(peer) == peer && leader_of(rank_) == rank_));
}

Ranks Roster::unlinked_neighbours() {
  Ranks peers = neighbours_;
  std::erase_if(peers, [&](int64_t peer) { return mesh_->is_linked(members_[peer]); });
  return peers;
}

Ranks Roster::linked_peers() {
  Ranks peers;
  for (int64_t peer = 0; mesh_ && peer < size(); ++peer) {
    if (is_neighbour(peer) || mesh_->is_linked(members_[peer])) peers.push_back(peer);
  }
  return peers;
}

void Roster::relay(int64_t peer, Topic topic, std::string_view body) {
  pass_on(rank_, peer, topic, body);
}

// Takes a message one link nearer to its target.
void Roster::pass_on(int64_t origin, int64_t target, Topic topic, std::string_view body) {
  Writer envelope;
  envelope.number(origin).number(target).number(static_cast<int64_t>(topic)).text(body);
  const int64_t leader = leader_of(rank_);
  if (target != kEveryone) {
    const bool is_near = mesh_->knows(members_[target]);
    send(is_near           ? target
         : leader != rank_ ? leader
                           : leader_of(target),
         Topic::kRelayed, envelope.bytes());
    return;
  }
  // A leader tells its host what comes from outside, and the other leaders what comes from inside.
  for (const int64_t peer : neighbours_) {
    const bool crosses = (leader_of(origin) == leader) != (leader_of(peer) == leader);
    if (origin == rank_ || (leader == rank_ && crosses)) {
      send(peer, Topic::kRelayed, envelope.bytes());
    }
  }
}

void Roster::on_message(int64_t mesh_rank, Message message) {
  const int64_t peer = rank_of_member_.at(mesh_rank);
  if (message.topic != Topic::kRelayed) return deliver(peer, std::move(message), false);
  Reader in(message.body);
  const int64_t origin = in.number();
  const int64_t target = in.number();
  Message inner{static_cast<Topic>(in.number()), in.text()};
  if (target != rank_) pass_on(origin, target, inner.topic, inner.body);
  if (target == rank_ || target == kEveryone) deliver(origin, std::move(inner), origin != peer);
}

void Roster::deliver(int64_t peer, Message message, bool is_second_hand) {
  if (message.topic == Topic::kInquiry || message.topic == Topic::kReport) {
    return inquiry_->on_message(peer, message);
  }
  Reader in(message.body);
  if (message.topic == Topic::kRollCall) {
    relay(peer, Topic::kPresent, Writer().number(in.number()).number(steps()).bytes());
  } else if (message.topic == Topic::kPresent) {
    const Answer heard{in.number(), in.number()};
    const std::lock_guard lock(mutex_);
    Answer& known = answers_[peer];
    known = {std::max(known.question, heard.question), std::max(known.steps, heard.steps)};
  } else if (message.topic == Topic::kDeparture) {
    const Ranks told = in.ranks();
    const GonePeer departure{static_cast<Departure>(in.number()), in.number(), in.error()};
    // News can overtake what the peer sent us itself.
    const bool will_hear = departure.how == Departure::kDied ? mesh_->knows(members_[peer])
                                                             : std::ranges::count(told, rank_) > 0;
    if (!is_second_hand || !will_hear) record_departure(peer, departure);
  } else if (listening_ && listener_.on_message(peer, message)) {
    return;
  } else {
    const std::lock_guard lock(mutex_);
    queues_[{peer, message.topic}].push_back(std::move(message));
  }
  note_change();
}

void Roster::on_link_end(int64_t mesh_rank, const std::string& fate) {
  const auto member = rank_of_member_.find(mesh_rank);
  if (member == rank_of_member_.end()) return;
  const int64_t peer = member->second;
  const GonePeer death{Departure::kDied, answer_of(peer, 0).value_or(0),
                       Error(DDP_ERROR_PEER_LOST, {name_rank(peer), ' ', fate}, {peer})};
  if (!health_.record_departure(peer, death)) return;
  if (is_neighbour(peer)) pass_on(peer, kEveryone, Topic::kDeparture, pack_departure(death, {}));
  announce_trouble();
}

void Roster::on_tick() {
  note_change();
  if (listening_) listener_.on_tick();
}

bool Roster::has_message(int64_t peer, Topic topic) {
  const std::lock_guard lock(mutex_);
  const auto queue = queues_.find({peer, topic});
  return queue != queues_.end() && !queue->second.empty();
}

Message Roster::take_message(int64_t peer, Topic topic) {
  const std::lock_guard lock(mutex_);
  std::deque<Message>& queue = queues_.at({peer, topic});
  Message message = std::move(queue.at(0));
  queue.pop_front();
  return message;
}

void Roster::await_change(uint64_t& seen, Millis longest) {
  std::unique_lock lock(mutex_);
  changed_.wait_for(lock, longest, [&] { return changes_ != seen; });
  seen = changes_;
}

void Roster::note_change() {
  std::unique_lock lock(mutex_);
  ++changes_;
  lock.unlock();
  changed_.notify_all();
}

void Roster::require_everyone() const {
  health_.throw_if_failed();
  const GonePeers gone = health_.gone();
  for (const auto& [rank, peer] : gone) {
    if (peer.steps <= steps()) throw gone.blame();
  }
}

std::map<int64_t, uint64_t> Roster::announce_end_of_call(const Ranks& peers) {
  const std::string answer = Writer().number(0).number(steps() + 1).bytes();
  std::map<int64_t, uint64_t> marks;
  for (const int64_t peer : peers) {
    if (mesh_->is_linked(members_[peer])) marks[peer] = send(peer, Topic::kPresent, answer);
  }
  return marks;
}

int64_t Roster::ask(std::optional<int64_t> peer) {
  const int64_t question = ++questions_;
  pass_on(rank_, peer.value_or(kEveryone), Topic::kRollCall, Writer().number(question).bytes());
  return question;
}

std::optional<int64_t> Roster::answer_of(int64_t peer, int64_t question) {
  const std::lock_guard lock(mutex_);
  const auto known = answers_.find(peer);
  if (known == answers_.end() || known->second.question < question) return std::nullopt;
  return known->second.steps;
}

Ranks Roster::roll_call() {
  const int64_t question = ask();
  const auto is_silent = [&](int64_t peer) { return peer != rank_ && !answer_of(peer, question); };
  Ranks present;
  uint64_t seen = 0;
  for (Deadline patience(Millis(250 + size()));; await_change(seen, patience.next_sleep())) {
    const GonePeers gone = health_.gone();
    present.clear();
    for (int64_t peer = 0; peer < size(); ++peer) {
      if (peer != rank_ && !gone.contains(peer)) present.push_back(peer);
    }
    if (patience.expired() || std::ranges::none_of(present, is_silent)) break;
  }
  std::erase_if(present, [&](int64_t peer) {
    if (const auto answer = answer_of(peer, question)) return *answer >= steps();
    return !is_neighbour(peer) &&
           (is_silent(leader_of(rank_)) || (leader_of(peer) != peer && is_silent(leader_of(peer))));
  });
  return present;
}

Error Roster::as_seen_here(const Error& error) const {
  ErrorFields fields = error.fields();
  Ranks global = fields.ranks;
  for (int64_t& rank : global) rank = rank < size() ? members_[rank] : rank;
  // While a subgroup forms, its errors are retold in its parent's numbers instead.
  if (global != fields.ranks && steps() > 1) fields.global_ranks = global;
  if (fields.code == DDP_ERROR_ABORTED && fields.ranks == Ranks{rank_}) fields.is_bystander = false;
  return Error(std::move(fields));
}

Ranks Roster::launched_ranks(const Ranks& ranks) const {
  Ranks launched;
  for (const int64_t rank : ranks) {
    if (mesh_ && rank < size()) launched.push_back(topology().card(members_[rank]).launched_rank);
  }
  return launched;
}

Error Roster::fail(const Error& failure, const std::optional<Error>& for_peers) {
  Error error = as_seen_here(failure);
  const Error cause = cause_for_peers(error, rank_);
  if (health_.record_failure(error.code() == DDP_ERROR_SYSTEM ? error : as_seen_here(cause))) {
    logbook_.abandon_call();
    report_group_failure(cause.code(), launched_ranks(cause.ranks()));
    say_farewell(Departure::kFailed, for_peers.value_or(cause));
    // The thread that met a local cause reports it as it is, as Ctrl-C must be.
    return error;
  }
  return error.code() == DDP_ERROR_INTERRUPTED ? error : health_.failure().value_or(error);
}

void Roster::repeat_failure() {
  const std::optional<Error> failure = health_.failure();
  if (!failure) return;
  const std::string farewell = pack_departure({Departure::kFailed, steps(), *failure}, {});
  for (int64_t peer = 0; peer < size(); ++peer) {
    if (peer != rank_) send(peer, Topic::kDeparture, farewell);
  }
}

void Roster::leave() {
  if (!health_.record_failure(Error(DDP_ERROR_CLOSED, "the process group is closed"))) return;
  // A peer may hear that we left before it hears of the loss that made us leave.
  const GonePeers gone = health_.gone();
  const Error left(DDP_ERROR_PEER_LOST, {name_rank(rank_), " left the group"}, {rank_});
  say_farewell(Departure::kLeft, gone.any_lost() ? gone.blame() : left);
}

void Roster::say_farewell(Departure how, const Error& cause) {
  if (mesh_) {
    Ranks strangers = linked_peers();
    std::erase_if(strangers, [&](int64_t peer) { return is_neighbour(peer); });
    const std::string farewell = pack_departure({how, steps(), cause}, strangers);
    pass_on(rank_, kEveryone, Topic::kDeparture, farewell);
    for (const int64_t peer : strangers) send(peer, Topic::kDeparture, farewell);
  }
  announce_trouble();
}

void Roster::record_departure(int64_t peer, const GonePeer& departure) {
  if (health_.record_departure(peer, departure)) announce_trouble();
}

void Roster::announce_trouble() {
  if (listening_) listener_.on_trouble();
  if (mesh_) mesh_->wake();
  note_change();
}

}  // namespace ddpffi
