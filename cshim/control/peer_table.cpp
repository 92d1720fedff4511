#include "control/peer_table.h"

#include <algorithm>

#include "base/hash.h"
#include "base/wire.h"

namespace ddpffi {
namespace {

struct Relayed {
  auto fields() { return std::tie(origin, target, topic, body); }

  int64_t origin = 0;
  int64_t target = 0;
  Topic topic{};
  std::string body;
};

struct DepartureNotice {
  auto fields() { return std::tie(how, steps, cause, told_directly, abstains); }

  Departure how{};
  int64_t steps = 0;
  PackedError cause;
  // These ranks also get the notice over their own link to the sender, after its other messages.
  Ranks told_directly{};
  // The sender has not voted on the group's successor, and never will.
  bool abstains = false;
};

}  // namespace

PeerTable::PeerTable(std::shared_ptr<Mesh> mesh, uint64_t id, uint64_t lineage, Ranks members,
                     int64_t rank, ObserverFactory make_observers)
    : mesh_(std::move(mesh)),
      id_(id),
      lineage_(lineage),
      members_(std::move(members)),
      rank_(rank),
      make_observers_(make_observers),
      leader_of_(members_.size()) {
  if (!mesh_) {
    observers_ = make_observers(*this);
    return;
  }
  for (const Ranks& host : topology().hosts_of(members_)) {
    for (const int64_t member : host) leader_of_[member] = host[0];
  }
  for (int64_t peer = 0; peer < size(); ++peer) {
    rank_of_member_[members_[peer]] = peer;
    configuration_.members.push_back(peer);
    if (is_neighbour(peer)) neighbours_.push_back(peer);
  }
  mesh_->expect(renumber(neighbours_, members_));
  observers_ = make_observers(*this);
  mesh_->attach(id_, lineage_, *this);
}

std::shared_ptr<PeerTable> PeerTable::make_subgroup(const Ranks& members) {
  const uint64_t id = Hash().add(id_).add(++subgroup_count_).value();
  return make_part(id, id, members);
}

std::shared_ptr<PeerTable> PeerTable::make_successor(const Configuration& next) {
  Ranks members;
  for (int64_t rank = 0; rank < size(); ++rank) {
    if (std::ranges::count(next.members, configuration_.members[rank]) > 0) members.push_back(rank);
  }
  // Subgroups are counted from 1, so the 0 keeps this id apart from theirs.
  auto successor =
      make_part(Hash().add(lineage_).add(0).add(next.epoch).value(), lineage_, members);
  successor->configuration_ = next;
  return successor;
}

std::set<int64_t> PeerTable::abstainers() {
  const std::lock_guard lock(mutex_);
  return abstainers_;
}

uint64_t PeerTable::unique_id() const {
  if (!mesh_)
    ddpffi::fail(DDP_ERROR_UNSUPPORTED, "a group of stock torch.distributed ranks has no id");
  return Hash().add(info(0).secret).add(id_).value();
}

Text PeerTable::explain_timeout(WaitKind kind, const Ranks& late) const {
  Text text;
  for (const auto& observer : observers_) text.add(observer->explain_timeout(kind, late));
  return text;
}

std::shared_ptr<PeerTable> PeerTable::make_part(uint64_t id, uint64_t lineage,
                                                const Ranks& members) {
  const auto self = std::ranges::find(members, rank_);
  if (self == members.end()) return nullptr;
  return std::make_shared<PeerTable>(mesh_, id, lineage, renumber(members, members_),
                                     self - members.begin(), make_observers_);
}

void PeerTable::listen(Listener listener) {
  listener_ = std::move(listener);
  listening_ = true;
}

void PeerTable::stop() {
  listening_ = false;
  for (const auto& observer : observers_) observer->on_stop();
  if (mesh_) mesh_->detach(id_, lineage_);
}

bool PeerTable::is_neighbour(int64_t peer) const {
  return peer != rank_ && (leader_of(peer) == leader_of(rank_) ||
                           (leader_of(peer) == peer && leader_of(rank_) == rank_));
}

Ranks PeerTable::unlinked_neighbours() {
  Ranks peers = neighbours_;
  std::erase_if(peers, [&](int64_t peer) { return mesh_->is_linked(members_[peer]); });
  return peers;
}

// Takes a message one link nearer to its target.
void PeerTable::forward(int64_t origin, int64_t target, Topic topic, std::string_view body) {
  const std::string envelope = encode(Relayed{origin, target, topic, std::string(body)});
  const int64_t leader = leader_of(rank_);
  if (target != kEveryone) {
    const bool is_near = mesh_->knows(members_[target]);
    send(is_near           ? target
         : leader != rank_ ? leader
                           : leader_of(target),
         Topic::kRelayed, envelope);
    return;
  }
  // A leader tells its host what comes from outside, and the other leaders what comes from inside.
  for (const int64_t peer : neighbours_) {
    const bool crosses = (leader_of(origin) == leader) != (leader_of(peer) == leader);
    if (origin == rank_ || (leader == rank_ && crosses)) {
      send(peer, Topic::kRelayed, envelope);
    }
  }
}

void PeerTable::on_message(int64_t mesh_rank, Message message) {
  const int64_t peer = rank_of_member_.at(mesh_rank);
  if (message.topic != Topic::kRelayed) return deliver(peer, std::move(message), false);
  auto [origin, target, topic, body] = decode<Relayed>(message.body);
  if (origin < 0 || origin >= size() || target < kEveryone || target >= size()) {
    ddpffi::fail(DDP_ERROR_INTERNAL, name_rank(peer),
                 " relayed a message of a rank that does not exist");
  }
  if (target != rank_) forward(origin, target, topic, body);
  if (target == rank_ || target == kEveryone)
    deliver(origin, {topic, std::move(body)}, origin != peer);
}

void PeerTable::deliver(int64_t peer, Message message, bool is_relayed) {
  if (message.topic == Topic::kStallQuery || message.topic == Topic::kStallReply) {
    for (const auto& observer : observers_) observer->on_message(peer, message);
    return;
  }
  if (message.topic == Topic::kProgressQuery) {
    const auto query = decode<int64_t>(message.body);
    relay(peer, Topic::kProgressReply, encode(ProgressReply{query, steps(), is_working_}));
  } else if (message.topic == Topic::kProgressReply) {
    const auto heard = decode<ProgressReply>(message.body);
    const std::lock_guard lock(mutex_);
    ProgressReply& known = answers_[peer];
    known = {std::max(known.query, heard.query), std::max(known.steps, heard.steps),
             heard.is_working};
  } else if (message.topic == Topic::kDeparture) {
    const auto notice = decode<DepartureNotice>(message.body);
    if (const std::lock_guard lock(mutex_); notice.abstains) abstainers_.insert(peer);
    // A relayed notice can overtake messages on our own link to the peer. If that link will report
    // the departure too, wait for it.
    const bool will_hear = notice.how == Departure::kDied
                               ? mesh_->knows(members_[peer])
                               : std::ranges::count(notice.told_directly, rank_) > 0;
    const GonePeer departure{notice.how, notice.steps, notice.cause.unpack()};
    if ((!is_relayed || !will_hear) && health_.record_departure(peer, departure)) {
      announce_trouble();
    }
  } else if (listening_ && listener_.on_message(peer, message)) {
    return;
  } else {
    const std::lock_guard lock(mutex_);
    queues_[{peer, message.topic}].push_back(std::move(message));
  }
  note_change();
}

void PeerTable::on_link_end(int64_t mesh_rank, const std::string& end_reason) {
  const auto member = rank_of_member_.find(mesh_rank);
  if (member == rank_of_member_.end()) return;
  const int64_t peer = member->second;
  const GonePeer death{Departure::kDied, answer_of(peer, 0).value_or(0),
                       Error(DDP_ERROR_PEER_LOST, {name_rank(peer), ' ', end_reason}, {peer})};
  if (!health_.record_departure(peer, death)) return;
  const DepartureNotice notice{death.how, death.steps, PackedError(death.cause)};
  if (is_neighbour(peer)) forward(peer, kEveryone, Topic::kDeparture, encode(notice));
  announce_trouble();
}

void PeerTable::on_tick() {
  note_tick();
  if (listening_) listener_.on_tick();
}

bool PeerTable::has_message(int64_t peer, Topic topic) {
  const std::lock_guard lock(mutex_);
  const auto queue = queues_.find({peer, topic});
  return queue != queues_.end() && !queue->second.empty();
}

Message PeerTable::take_message(int64_t peer, Topic topic) {
  const std::lock_guard lock(mutex_);
  std::deque<Message>& queue = queues_.at({peer, topic});
  Message message = std::move(queue.at(0));
  queue.pop_front();
  return message;
}

bool PeerTable::poll_until(const std::function<bool()>& is_done) {
  return mesh_ && mesh_->poll_until(id_, is_done);
}

void PeerTable::await_change(uint64_t& seen, Millis longest) {
  std::optional<Mesh::Sleeper> sleeper;
  if (mesh_) sleeper.emplace(*mesh_);
  std::unique_lock lock(mutex_);
  changed_.wait_for(lock, longest, [&] { return changes_ != seen; });
  seen = changes_;
}

void PeerTable::note_change() {
  std::unique_lock lock(mutex_);
  ++changes_;
  lock.unlock();
  changed_.notify_all();
}

void PeerTable::note_tick() {
  for (const std::lock_guard lock(mutex_); const auto& notify : tick_listeners_) notify();
  note_change();
}

PeerTable::TickListener::TickListener(PeerTable& table, std::function<void()> notify)
    : table_(table) {
  const std::lock_guard lock(table.mutex_);
  place_ = table.tick_listeners_.insert(table.tick_listeners_.end(), std::move(notify));
}

PeerTable::TickListener::~TickListener() {
  const std::lock_guard lock(table_.mutex_);
  table_.tick_listeners_.erase(place_);
}

void PeerTable::require_everyone() const {
  health_.throw_if_failed();
  const GonePeers gone = health_.gone();
  for (const auto& [rank, peer] : gone) {
    if (peer.steps <= steps()) throw gone.blame();
  }
}

std::map<int64_t, uint64_t> PeerTable::announce_next_step(const Ranks& peers) {
  const std::string answer = encode(ProgressReply{0, steps() + 1});
  std::map<int64_t, uint64_t> marks;
  for (const int64_t peer : peers) {
    if (mesh_->is_linked(members_[peer])) marks[peer] = send(peer, Topic::kProgressReply, answer);
  }
  return marks;
}

int64_t PeerTable::ask(std::optional<int64_t> peer) {
  const int64_t query = ++queries_;
  forward(rank_, peer.value_or(kEveryone), Topic::kProgressQuery, encode(query));
  return query;
}

std::optional<int64_t> PeerTable::answer_of(int64_t peer, int64_t query) {
  const std::lock_guard lock(mutex_);
  const auto known = answers_.find(peer);
  if (known == answers_.end() || known->second.query < query) return std::nullopt;
  return known->second.steps;
}

bool PeerTable::is_working(int64_t peer, int64_t query) {
  const std::lock_guard lock(mutex_);
  const auto known = answers_.find(peer);
  return known != answers_.end() && known->second.query >= query && known->second.is_working;
}

Ranks PeerTable::query_progress() {
  const int64_t query = ask();
  const auto is_silent = [&](int64_t peer) { return peer != rank_ && !answer_of(peer, query); };
  Ranks present;
  uint64_t seen = 0;
  for (Deadline deadline(Millis(250 + size()));; await_change(seen, deadline.next_sleep())) {
    const GonePeers gone = health_.gone();
    present.clear();
    for (int64_t peer = 0; peer < size(); ++peer) {
      if (peer != rank_ && !gone.contains(peer)) present.push_back(peer);
    }
    if (deadline.expired() || std::ranges::none_of(present, is_silent)) break;
  }
  std::erase_if(present, [&](int64_t peer) {
    if (const auto answer = answer_of(peer, query)) return *answer >= steps();
    return is_behind_silent_leader(peer, is_silent);
  });
  return present;
}

Ranks PeerTable::silent_since(int64_t query) {
  const auto is_silent = [&](int64_t peer) { return peer != rank_ && !answer_of(peer, query); };
  const GonePeers gone = health_.gone();
  Ranks silent;
  for (int64_t peer = 0; peer < size(); ++peer) {
    if (is_silent(peer) && !gone.contains(peer) && !is_behind_silent_leader(peer, is_silent)) {
      silent.push_back(peer);
    }
  }
  return silent;
}

bool PeerTable::is_behind_silent_leader(int64_t peer,
                                        const std::function<bool(int64_t)>& is_silent) const {
  const int64_t ours = leader_of(rank_);
  const int64_t theirs = leader_of(peer);
  return ours != theirs && (is_silent(ours) || (theirs != peer && is_silent(theirs)));
}

Error PeerTable::as_seen_here(const Error& error) const {
  ErrorFields fields = error.fields();
  Ranks global = fields.ranks;
  for (int64_t& rank : global) rank = rank < size() ? members_[rank] : rank;
  // While a subgroup forms, its errors are renumbered into its parent's ranks instead.
  if (global != fields.ranks && steps() > 1) fields.global_ranks = global;
  if (fields.code == DDP_ERROR_ABORTED && fields.ranks == Ranks{rank_}) fields.is_bystander = false;
  return Error(std::move(fields));
}

Error PeerTable::fail(const Error& failure, const std::optional<Error>& for_peers) {
  Error error = as_seen_here(failure);
  const Error cause = cause_for_peers(error, rank_);
  if (health_.record_failure(error.code() == DDP_ERROR_SYSTEM ? error : as_seen_here(cause))) {
    call_log_.abandon_call();
    for (const auto& observer : observers_) observer->on_failure(cause);
    announce_departure(Departure::kFailed, for_peers.value_or(cause));
    // The thread that hit the error gets it unchanged, so that Ctrl-C stays an interrupt.
    return error;
  }
  return error.code() == DDP_ERROR_INTERRUPTED ? error : health_.failure().value_or(error);
}

void PeerTable::repeat_failure() {
  const std::optional<Error> failure = health_.failure();
  if (!failure) return;
  const std::string notice =
      encode(DepartureNotice{Departure::kFailed, steps(), PackedError(*failure)});
  for (int64_t peer = 0; peer < size(); ++peer) {
    if (peer != rank_) send(peer, Topic::kDeparture, notice);
  }
}

void PeerTable::leave() {
  const bool abstains = claim_succession();
  if (!health_.record_failure(Error(DDP_ERROR_CLOSED, "the process group is closed"))) {
    if (const auto failure = health_.failure(); failure && abstains)
      announce_departure(Departure::kFailed, cause_for_peers(*failure, rank_), true);
    return;
  }
  // Name the loss that made us leave, if any, since a peer may get this notice before that one.
  const GonePeers gone = health_.gone();
  const Error left(DDP_ERROR_PEER_LOST, {name_rank(rank_), " left the group"}, {rank_});
  announce_departure(Departure::kLeft, gone.any_lost() ? gone.blame() : left, abstains);
}

void PeerTable::announce_departure(Departure how, const Error& cause, bool abstains) {
  if (mesh_) {
    Ranks distant;
    for (int64_t peer = 0; peer < size(); ++peer) {
      if (!is_neighbour(peer) && mesh_->is_linked(members_[peer])) distant.push_back(peer);
    }
    const std::string notice =
        encode(DepartureNotice{how, steps(), PackedError(cause), distant, abstains});
    forward(rank_, kEveryone, Topic::kDeparture, notice);
    for (const int64_t peer : distant) send(peer, Topic::kDeparture, notice);
  }
  announce_trouble();
}

void PeerTable::announce_trouble() {
  if (listening_) listener_.on_trouble();
  if (mesh_) mesh_->wake();
  note_tick();
}

}  // namespace ddpffi
