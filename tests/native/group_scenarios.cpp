// Groups used from several threads at once: turns, work, the mailbox, the lane and the store's
// server.
#include "group/c10d_queue.h"
#include "group/create.h"
#include "scenarios.h"

namespace ddpffi {
namespace {

using Numbers = std::vector<int64_t>;

Tensor tensor_of(Numbers& numbers) {
  return plain_tensor(numbers.data(), DDP_INT64, std::array{std::ssize(numbers)});
}

Request summing(Numbers& numbers) {
  Request request(Op::kAllReduce);
  request.outputs.push_back(tensor_of(numbers));
  return request;
}

Request message(Op op, Numbers& numbers, int64_t peer, int64_t tag) {
  Request request(op);
  (op == Op::kSend ? request.inputs : request.outputs).push_back(tensor_of(numbers));
  request.root = peer;
  request.tag = tag;
  return request;
}

std::shared_ptr<Group> form(const Seat& seat) {
  GroupOptions options;
  options.timeout = kTestTimeout;
  return form_group(seat.store, seat.rank, seat.size, options);
}

void sum_ones(Group& group, size_t count) {
  Numbers numbers(count, 1);
  Request request = summing(numbers);
  group.run(request);
  expect(numbers == Numbers(count, group.size()), "all_reduce", count);
}

// Blocking calls queue behind work, on the group and on a subgroup that shares its links.
void sequencer(const Seat& seat) {
  const auto group = form(seat);
  const auto part = split_group(*group, seat.rank % 2, 0, group->options());
  const std::jthread beside([&] {
    for (int turn = 0; turn < 20; ++turn) sum_ones(*part, 3);
  });
  std::vector<Numbers> all(20, Numbers(700, 1));
  std::vector<std::shared_ptr<Work>> works;
  std::atomic<size_t> ended{0};
  for (Numbers& numbers : all) {
    works.push_back(group->start(summing(numbers)));
    works.back()->on_completion([&](const Error* error) { ended += error == nullptr ? 1 : 0; });
    if (works.size() % 3 == 0) sum_ones(*group, 5);
  }
  for (const auto& work : works) work->wait();
  expect(all == std::vector(all.size(), Numbers(700, seat.size)), "work");
  group->close();
  expect(ended == all.size(), "callbacks");
}

// Small and large messages go around a ring, on a thread for each tag, beside collectives.
void messages(const Seat& seat) {
  const auto group = form(seat);
  const int64_t before = (seat.rank + seat.size - 1) % seat.size;
  const auto ring = [&](int64_t tag) {
    for (const size_t count : {1, 40'000, 9, 2'000, 70'000, 0}) {
      Numbers sent(count, seat.rank + tag);
      Numbers received(count, -1);
      const auto work = group->start(message(Op::kSend, sent, (seat.rank + 1) % seat.size, tag));
      Request receive =
          message(Op::kRecv, received, tag == 0 ? int64_t{DDP_ANY_SOURCE} : before, tag);
      expect(group->run(receive) == before && received == Numbers(count, before + tag), "recv",
             count);
      work->wait();
    }
  };
  const std::jthread first(ring, 0);
  const std::jthread second(ring, 1);
  for (int turn = 0; turn < 20; ++turn) sum_ones(*group, 100);
}

// Callbacks start collectives of their own while the main thread starts more.
void c10d_queue(const Seat& seat) {
  const auto c10d_queue = std::make_shared<C10dQueue>(form(seat), C10dQueue::kOwner);
  std::vector<Numbers> all(20, Numbers(4, 1));
  for (Numbers& numbers : all) {
    c10d_queue->start({summing(numbers)})->on_completion([&](const Error*) {
      Requests again{summing(numbers)};
      c10d_queue->run(again);
    });
  }
  c10d_queue->close();
  expect(all == std::vector(all.size(), Numbers(4, seat.size * seat.size)), "the lane");
}

// One rank aborts from another thread while all have calls of every kind pending.
void failure(const Seat& seat) {
  const auto group = form(seat);
  Numbers unsent(3);
  const auto receive = group->start(message(Op::kRecv, unsent, DDP_ANY_SOURCE, 0));
  seat.everyone.arrive_and_wait();
  const std::jthread aborter([&] {
    std::this_thread::sleep_for(Millis(20));
    if (seat.rank == 1) group->abort();
  });
  for (const auto& call : std::vector<std::function<void()>>{[&] {
                                                               for (;;) sum_ones(*group, 3000);
                                                             },
                                                             [&] { receive->wait(); }}) {
    try {
      call();
      expect(false, "a call on an aborted group");
    } catch (const Error& error) {
      if (error.code() != DDP_ERROR_ABORTED || error.ranks() != Ranks{1}) throw;
    }
  }
}

void store(const Seat& seat) {
  const auto count = [&](const std::string& name) {
    for (int64_t turn = 1; turn <= 20; ++turn) {
      const std::string done = concat(name, turn);
      if (seat.store->add(name, 1) == turn * seat.size) seat.store->set(done, done);
      expect(seat.store->get(done) == done, "the store");
    }
  };
  const std::jthread beside(count, "a");
  count("b");
}

}  // namespace

Scenarios group_scenarios() {
  return {{"sequencer", sequencer},
          {"messages", messages},
          {"c10d_queue", c10d_queue},
          {"failure", failure},
          {"store", store}};
}

}  // namespace ddpffi
