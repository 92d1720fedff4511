// A link from every rank to every other, for control messages. It is how a group learns that a rank
// died, which one is late, and why another gave up. Tensors travel over a Transport instead.
#pragma once

#include <array>
#include <condition_variable>
#include <functional>
#include <thread>

#include "control/health.h"
#include "control/link.h"

namespace ddpffi {

class Watch;

class Mesh {
 public:
  struct Listener {
    // These two run on the mesh's thread. Returns whether it took the message.
    std::function<bool(int64_t peer, const Message&)> on_message;
    // Several times a second, and after every departure or failure.
    std::function<void()> on_tick;
    // On the thread that saw a departure or a failure. Must be quick.
    std::function<void()> on_trouble;
  };

  // `links` is indexed by rank, with none for `rank`. Beside stock ranks it is empty.
  Mesh(int64_t rank, int64_t size, std::vector<std::unique_ptr<Link>> links);
  Mesh(const Mesh&) = delete;
  Mesh& operator=(const Mesh&) = delete;
  ~Mesh() { stop(); }

  int64_t rank() const { return rank_; }
  int64_t size() const { return size_; }
  const Ranks& others() const { return others_; }
  const Health& health() const { return health_; }

  // At most once. What the listener refers to must last until stop().
  void listen(Listener listener);
  // Ends the thread, once what was sent has been written.
  void stop();

  void send(int64_t peer, Topic topic, std::string_view body, int attachment = -1);
  // Waits for the next message on `topic` from each of `peers`.
  std::vector<Message> receive(const Ranks& peers, Topic topic, Watch& watch);
  // Waits for the next message on `topic` from anyone.
  Message receive_any(Topic topic, Watch& watch);
  // Every one of `members` calls, and gets all their texts in that order.
  std::vector<std::string> all_gather(const Ranks& members, Topic topic, const std::string& mine,
                                      Watch& watch);
  std::vector<std::string> all_gather(const std::string& mine, Watch& watch);

  // At the start and at the end of each collective, for the roll call.
  void count_step() { steps_.store(steps_ + 1, std::memory_order_relaxed); }
  // The peers that have started or ended fewer collectives than we have, or that do not answer.
  // Those that have gone are left out.
  Ranks roll_call();

  // For a subgroup, whose failures then give these numbers as well.
  void set_global_ranks(Ranks ranks);
  // Fails the group for good, and tells the peers why. Returns the group's first failure.
  Error fail(const Error& error);
  // Ends the group in good order, and tells the peers so.
  void leave();

 private:
  Error with_global_ranks(const Error& error);
  void serve();
  void read_link(int64_t peer, bool process_ended);
  void deliver(int64_t peer, Message message);
  void record_departure(int64_t peer, Departure how, const Error& cause);
  void say_farewell(Departure how, const Error& cause);
  void announce_trouble();
  void wake_thread();
  std::deque<Message>& queue(int64_t peer, Topic topic);

  const int64_t rank_;
  const int64_t size_;
  Ranks others_;
  Health health_;
  std::atomic<int64_t> steps_{0};

  std::vector<std::unique_ptr<Link>> links_;
  std::vector<bool> link_ended_;
  Fd wakeup_;
  std::atomic<bool> stopping_{false};
  std::thread thread_;

  Listener listener_;
  std::atomic<bool> listening_{false};

  std::mutex mutex_;
  Ranks global_ranks_;
  std::condition_variable changed_;
  std::map<std::pair<int64_t, Topic>, std::deque<Message>> queues_;
};

}  // namespace ddpffi
