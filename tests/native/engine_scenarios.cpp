// The transports by themselves.
#include "bootstrap/connect.h"
#include "scenarios.h"
#include "transport/hierarchical/hierarchical.h"
#include "transport/network/network.h"
#include "transport/shm/engine.h"
#include "transport/shm/segment.h"

namespace ddpffi {
namespace {

// Exactly as large as asked, so that AddressSanitizer sees a byte too many.
using Values = std::vector<uint32_t>;

constexpr Signature kSignature{1, 0};
const Reduction kSum{DDP_UINT32, DDP_SUM, 1, {}};
// Floats have kernels of their own. Small whole numbers read as floats are subnormal, and so have
// the same sums.
const Reduction kFloatSum{DDP_FLOAT32, DDP_SUM, 1, {}};
constexpr int kSmallShift = 12;

Bytes bytes_of(Values& values) { return std::as_writable_bytes(std::span(values)); }

std::vector<Bytes> bytes_of(std::vector<Values>& list) {
  std::vector<Bytes> parts;
  parts.reserve(list.size());
  for (Values& values : list) parts.push_back(bytes_of(values));
  return parts;
}

class Rank {
 public:
  explicit Rank(const Seat& seat)
      : rank_(seat.rank),
        size_(seat.size),
        team_(connect_ranks(*seat.store, rank_, size_, "", "", kTestTimeout)) {
    WaitContext waiter(team_, "meeting", kTestTimeout);
    Text why_not;
    const auto hosts = std::ssize(team_.hosts());
    engine_ = hosts == 1      ? create_shm_transport(team_, waiter, why_not)
              : hosts < size_ ? create_hierarchical_transport(team_, waiter)
                              : std::make_unique<NetworkTransport>(team_, waiter, true);
    require(engine_ != nullptr, why_not);
    team_.peer_table().listen(
        {[](int64_t, const Message&) { return false; }, [] {}, [this] { engine_->on_trouble(); }});
    team_.all_gather("", waiter);
  }
  Rank(const Rank&) = delete;
  Rank& operator=(const Rank&) = delete;
  ~Rank() {
    team_.peer_table().leave();
    team_.peer_table().stop();
  }

  // No barrier between the calls: a rank that runs ahead must not harm one that is still reading.
  void collectives() {
    for (const size_t count : {0, 1, 8, 9, 1025, 2049, 33'001, 270'001}) {
      reductions(count);
      moves(count);
    }
  }

  void in_place() {
    constexpr size_t kCount = 20'001;
    WaitContext waiter(team_, "allocating", kTestTimeout);
    const auto memory = engine_->allocate(waiter, (kCount + size_) * sizeof(uint32_t));
    for (int turn = 0; turn < 8; ++turn) {
      Values own = values(rank_, turn, kCount);
      // In some turns, one rank has ordinary memory.
      const Bytes data = turn % 3 == 2 && rank_ == turn % size_
                             ? bytes_of(own)
                             : Bytes(memory.get() + rank_ * sizeof(uint32_t), bytes_of(own).size());
      copy_bytes(data, bytes_of(own).data());
      run([&](Call& call) { engine_->all_reduce(call, data, turn % 2 == 0 ? kSum : kFloatSum); });
      copy_bytes(bytes_of(own), data.data());
      expect(own == sum(turn, kCount), "all_reduce in place", kCount);
    }
  }

  void mismatch() {
    for (const size_t count : {4, 50'001}) {
      Values data = values(rank_, 0, count);
      WaitContext waiter(team_, "a differing call", kTestTimeout);
      Call call{waiter, {rank_ == 0 ? uint64_t{3} : uint64_t{5}, 0}};
      try {
        engine_->all_reduce(call, bytes_of(data), kSum);
        expect(false, "a differing call", count);
      } catch (const Disagreement&) {
        expect(data == values(rank_, 0, count), "a differing call", count);
      }
      reductions(count);
    }
  }

  void abort() {
    try {
      if (rank_ == 0) {
        reductions(5001);
        throw team_.peer_table().fail(Error(DDP_ERROR_ABORTED, "rank 0 gave up", {0}));
      }
      for (;;) reductions(5001);
    } catch (const Error& error) {
      if (error.code() != DDP_ERROR_ABORTED) throw;
    }
  }

 private:
  static Values values(int64_t sender, int64_t part, size_t count) {
    Values all(count);
    auto next = static_cast<uint32_t>(sender * 1'000'003 + part * 1009 + count);
    for (uint32_t& value : all) value = (next += 0x9e3779b9) >> kSmallShift;
    return all;
  }

  Values sum(int64_t part, size_t count) const {
    Values all(count);
    for (int64_t rank = 0; rank < size_; ++rank) {
      std::ranges::transform(all, values(rank, part, count), all.begin(), std::plus());
    }
    return all;
  }

  template <class Make>
  std::vector<Values> for_ranks(const Make& make) const {
    std::vector<Values> list;
    list.reserve(size_);
    for (int64_t rank = 0; rank < size_; ++rank) list.push_back(make(rank));
    return list;
  }

  void run(const std::function<void(Call&)>& body) {
    WaitContext waiter(team_, "a collective", kTestTimeout);
    Call call{waiter, kSignature};
    body(call);
    engine_->finish(call);
  }

  void reductions(size_t count) {
    Values data = values(rank_, 0, count);
    run([&](Call& call) { engine_->all_reduce(call, bytes_of(data), kFloatSum); });
    expect(data == sum(0, count), "all_reduce", count);

    const auto root = static_cast<int64_t>(count % size_);
    data = values(rank_, 1, count);
    run([&](Call& call) { engine_->reduce(call, bytes_of(data), root, kSum); });
    expect(data == (rank_ == root ? sum(1, count) : values(rank_, 1, count)), "reduce", count);

    auto inputs = for_ranks([&](int64_t rank) { return values(rank_, rank, count); });
    run([&](Call& call) { engine_->reduce_scatter(call, bytes_of(data), bytes_of(inputs), kSum); });
    expect(data == sum(rank_, count), "reduce_scatter", count);
  }

  void moves(size_t count) {
    const auto root = static_cast<int64_t>(count % size_);
    Values data = values(rank_, 0, count);
    run([&](Call& call) { engine_->broadcast(call, bytes_of(data), root); });
    expect(data == values(root, 0, count), "broadcast", count);

    // Parts of uneven sizes.
    const auto part = [&](int64_t from, int64_t to) {
      return values(from, to, count / (from + 1));
    };
    auto outputs = for_ranks([&](int64_t rank) { return Values(count / (rank + 1)); });
    data = part(rank_, 0);
    run([&](Call& call) { engine_->all_gather(call, bytes_of(outputs), bytes_of(data)); });
    expect(outputs == for_ranks([&](int64_t rank) { return part(rank, 0); }), "all_gather", count);

    auto inputs = for_ranks([&](int64_t rank) { return part(rank_, rank); });
    run([&](Call& call) { engine_->all_to_all(call, bytes_of(outputs), bytes_of(inputs)); });
    expect(outputs == for_ranks([&](int64_t rank) { return part(rank, rank_); }), "all_to_all",
           count);
    run([&](Call& call) { engine_->barrier(call); });
  }

  const int64_t rank_;
  const int64_t size_;
  const Team team_;
  std::unique_ptr<Transport> engine_;
};

template <void (Rank::*kScenario)()>
void play(const Seat& seat) {
  Rank self(seat);
  (self.*kScenario)();
  seat.everyone.arrive_and_wait();
}

void print_oversubscription(const Seat& seat) {
  const Team team = connect_ranks(*seat.store, seat.rank, seat.size, "", "", kTestTimeout);
  WaitContext waiter(team, "meeting", kTestTimeout);
  Text why_not;
  const auto oversubscription =
      static_cast<size_t>(Segment::create(team, waiter, why_not)->oversubscription());
  if (seat.rank == 0) std::puts(std::array{"none", "cores", "quota"}[oversubscription]);
  seat.everyone.arrive_and_wait();
}

}  // namespace

Scenarios engine_scenarios() {
  return {{"collectives", play<&Rank::collectives>},
          {"in_place", play<&Rank::in_place>},
          {"mismatch", play<&Rank::mismatch>},
          {"oversubscription", print_oversubscription},
          {"abort", play<&Rank::abort>}};
}

}  // namespace ddpffi
