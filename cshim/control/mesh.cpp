#include "control/mesh.h"

#include <poll.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <numeric>
#include <system_error>

#include "base/process.h"
#include "base/wire.h"
#include "control/watch.h"

namespace ddpffi {

Mesh::Mesh(int64_t rank, int64_t size, std::vector<std::unique_ptr<Link>> links)
    : rank_(rank),
      size_(size),
      links_(std::move(links)),
      link_ended_(links_.size()),
      wakeup_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "make an eventfd") {
  for (int64_t peer = 0; peer < size; ++peer) {
    if (peer != rank) others_.push_back(peer);
  }
  if (links_.size() > 1) thread_ = start_library_thread("ddpffi-mesh", [this] { serve(); });
}

void Mesh::listen(Listener listener) {
  listener_ = std::move(listener);
  listening_ = true;
}

void Mesh::stop() {
  if (stopping_.exchange(true)) return;
  wake_thread();
  finish_thread(thread_);
  Deadline deadline(Millis(200));
  for (const auto& link : links_) {
    while (link && link->flush() && !deadline.expired()) std::this_thread::sleep_for(Millis(1));
  }
}

void Mesh::wake_thread() { eventfd_write(wakeup_.get(), 1); }

void Mesh::serve() {
  std::vector<pollfd> watched;
  while (!stopping_) {
    try {
      watched.assign(1, {wakeup_.get(), POLLIN, 0});
      for (const int64_t peer : others_) {
        Link& link = *links_[peer];
        const bool open = !link_ended_[peer];
        const auto events = static_cast<int16_t>(open && link.flush() ? POLLIN | POLLOUT : POLLIN);
        watched.push_back({open ? link.socket() : -1, events, 0});
        watched.push_back({open ? link.process() : -1, POLLIN, 0});
      }
      poll(watched.data(), watched.size(), kPollInterval.count());
      eventfd_t wakeups = 0;
      if (watched[0].revents != 0) eventfd_read(wakeup_.get(), &wakeups);
      for (size_t i = 0; i < others_.size(); ++i) {
        const bool process_ended = watched[2 * i + 2].revents != 0;
        if (watched[2 * i + 1].revents != 0 || process_ended) read_link(others_[i], process_ended);
      }
      if (listening_) listener_.on_tick();
    } catch (...) {
      fail(current_error());
      std::this_thread::sleep_for(kPollInterval);
    }
  }
}

void Mesh::read_link(int64_t peer, bool process_ended) {
  std::vector<Message> messages;
  const bool open = links_[peer]->receive(messages);
  for (Message& message : messages) deliver(peer, std::move(message));
  if (open && !process_ended) return;
  link_ended_[peer] = true;
  const int reason = links_[peer]->end_errno();
  const std::string fate =
      reason == 0 || reason == ECONNRESET
          ? "died, or exited without closing the group"
          : concat("cannot be reached (", std::generic_category().message(reason), ")");
  record_departure(peer, Departure::kDied,
                   Error(DDP_ERROR_PEER_LOST, concat("rank ", peer, " ", fate), {peer}));
}

void Mesh::deliver(int64_t peer, Message message) {
  if (message.topic == Topic::kRollCall) {
    send(peer, Topic::kPresent, Writer().number(steps_).bytes());
  } else if (message.topic == Topic::kFarewell) {
    Reader reader(message.body);
    const auto how = static_cast<Departure>(reader.number());
    record_departure(peer, how, reader.error());
  } else if (!listening_ || !listener_.on_message(peer, message)) {
    const std::lock_guard lock(mutex_);
    queue(peer, message.topic).push_back(std::move(message));
    changed_.notify_all();
  }
}

std::deque<Message>& Mesh::queue(int64_t peer, Topic topic) { return queues_[{peer, topic}]; }

void Mesh::send(int64_t peer, Topic topic, std::string_view body, int attachment) {
  if (links_.at(peer)->send(topic, body, attachment)) wake_thread();
}

std::vector<Message> Mesh::receive(const Ranks& peers, Topic topic, Watch& watch) {
  const auto has_message = [&](int64_t peer) { return !queue(peer, topic).empty(); };
  std::unique_lock lock(mutex_);
  while (!std::ranges::all_of(peers, has_message)) {
    lock.unlock();
    watch.check(Watch::kNeedsMissing, [&] {
      const std::lock_guard inner(mutex_);
      Ranks missing = peers;
      std::erase_if(missing, has_message);
      return missing;
    });
    lock.lock();
    if (!std::ranges::all_of(peers, has_message)) changed_.wait_for(lock, watch.next_sleep());
  }
  std::vector<Message> messages;
  for (const int64_t peer : peers) {
    messages.push_back(std::move(queue(peer, topic).front()));
    queue(peer, topic).pop_front();
  }
  return messages;
}

Message Mesh::receive_any(Topic topic, Watch& watch) {
  const auto has_message = [&](int64_t peer) { return !queue(peer, topic).empty(); };
  for (;;) {
    std::unique_lock lock(mutex_);
    if (changed_.wait_for(lock, watch.next_sleep(),
                          [&] { return std::ranges::any_of(others_, has_message); })) {
      const int64_t peer = *std::ranges::find_if(others_, has_message);
      lock.unlock();
      return std::move(receive({peer}, topic, watch)[0]);
    }
    lock.unlock();
    watch.check(Watch::kKnowsNothing, [&] { return others_; });
  }
}

std::vector<std::string> Mesh::all_gather(const Ranks& members, Topic topic,
                                          const std::string& mine, Watch& watch) {
  Ranks peers = members;
  std::erase(peers, rank_);
  for (const int64_t peer : peers) send(peer, topic, mine);
  std::vector<Message> messages = receive(peers, topic, watch);
  std::vector<std::string> texts;
  texts.reserve(members.size());
  auto next = messages.begin();
  for (const int64_t member : members) texts.push_back(member == rank_ ? mine : (next++)->body);
  return texts;
}

std::vector<std::string> Mesh::all_gather(const std::string& mine, Watch& watch) {
  Ranks everyone(size_);
  std::iota(everyone.begin(), everyone.end(), 0);
  return all_gather(everyone, Topic::kCall, mine, watch);
}

Ranks Mesh::roll_call() {
  if (links_.empty()) return {};
  std::unique_lock lock(mutex_);
  std::vector<size_t> earlier_answers(size_);
  for (const int64_t peer : others_) {
    earlier_answers[peer] = queue(peer, Topic::kPresent).size();
    send(peer, Topic::kRollCall, {});
  }
  const auto is_silent = [&](int64_t peer) {
    return queue(peer, Topic::kPresent).size() == earlier_answers[peer];
  };
  const auto present = [&] {
    Ranks peers = others_;
    std::erase_if(peers, [gone = health_.gone()](int64_t peer) { return gone.contains(peer); });
    return peers;
  };
  changed_.wait_for(lock, Millis(250), [&] { return std::ranges::none_of(present(), is_silent); });
  Ranks late = present();
  std::erase_if(late, [&](int64_t peer) {
    return !is_silent(peer) && Reader(queue(peer, Topic::kPresent).back().body).number() >= steps_;
  });
  return late;
}

void Mesh::set_global_ranks(Ranks ranks) {
  const std::lock_guard lock(mutex_);
  global_ranks_ = std::move(ranks);
}

Error Mesh::with_global_ranks(const Error& error) {
  constexpr std::string_view kOpening = " (in the whole job: ";
  Ranks global = error.ranks();
  const std::lock_guard lock(mutex_);
  for (int64_t& rank : global) {
    if (rank < std::ssize(global_ranks_)) rank = global_ranks_[rank];
  }
  // A peer may have added them already.
  if (global == error.ranks() || std::string_view(error.what()).find(kOpening) != kOpening.npos) {
    return error;
  }
  return {error.code(), concat(error.what(), kOpening, name_ranks(global).str(), ')'),
          error.ranks()};
}

Error Mesh::fail(const Error& failure) {
  const Error error = with_global_ranks(failure);
  const Error cause = cause_for_peers(error, rank_);
  if (health_.record_failure(cause)) {
    say_farewell(Departure::kFailed, cause);
    // The thread that met a local cause reports it as it is, as Ctrl-C must be.
    return error;
  }
  return error.code() == DDP_ERROR_INTERRUPTED ? error : health_.failure().value_or(error);
}

void Mesh::leave() {
  if (!health_.record_failure(Error(DDP_ERROR_CLOSED, "the process group is closed"))) return;
  // A peer may hear that we left before it hears of the loss that made us leave.
  const GonePeers gone = health_.gone();
  say_farewell(Departure::kLeft, gone.any_lost()
                                     ? gone.blame()
                                     : Error(DDP_ERROR_PEER_LOST,
                                             concat("rank ", rank_, " left the group"), {rank_}));
}

void Mesh::say_farewell(Departure how, const Error& cause) {
  const Writer farewell = Writer().number(static_cast<int64_t>(how)).error(cause);
  if (!links_.empty()) {
    for (const int64_t peer : others_) send(peer, Topic::kFarewell, farewell.bytes());
  }
  announce_trouble();
}

void Mesh::record_departure(int64_t peer, Departure how, const Error& cause) {
  health_.record_departure(peer, how, cause);
  announce_trouble();
}

void Mesh::announce_trouble() {
  if (listening_ && !stopping_) listener_.on_trouble();
  wake_thread();
  const std::lock_guard lock(mutex_);
  changed_.notify_all();
}

}  // namespace ddpffi
