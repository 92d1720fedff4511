#include "transport/shm/engine.h"

#include <map>

#include "transport/shm/copier.h"
#include "transport/shm/fifo.h"
#include "transport/shm/peer_memory.h"
#include "transport/shm/private_pages.h"

namespace ddpffi {
namespace {

// Small enough to stay in a core's own cache between being written and being read.
constexpr size_t kChunk = 128 << 10;
// Up to this size, one round in which every rank reduces everything beats two that share the work.
constexpr size_t kLargestWhole = 8 << 10;
// Below this, staging costs less than the second round that reducing in place needs.
constexpr size_t kSmallestInPlace = 2 << 10;

// Some bytes of a message, and their position in a staging buffer.
struct Block {
  size_t offset;
  size_t size;
  size_t position;

  Bytes of(Bytes message) const { return slice(message, offset, size); }
  Block part(size_t start, size_t longest) const {
    return {offset + start, std::min(longest, size - start), position + start};
  }
};

// The buffers through which a pipeline stages: one for all peers, or one for each.
enum Staging : uint8_t { kCommon, kPairs };

class ShmEngine final : public Transport {
 public:
  // Where ranks share cores, every round costs context switches, so few large ones are better.
  ShmEngine(const Team& team, std::unique_ptr<Segment> segment,
            std::unique_ptr<PeerMemory> peer_memory)
      : Transport(team),
        segment_(std::move(segment)),
        peer_memory_(std::move(peer_memory)),
        peers_(this->team().others()),
        rank_(team.rank()),
        size_(team.size()),
        chunk_(segment_->oversubscribed() ? 4 * kChunk : kChunk),
        slice_(std::min(segment_->pair_buffer_size(),
                        std::max<size_t>(2 * chunk_ / size_ / kAlignment * kAlignment, 16 << 10))),
        sources_(size_) {}

  const char* name() const override { return "shm"; }
  // Above this size, the call takes so long that running it on a waiting thread saves nothing.
  size_t max_size_for_waiter() const override { return 16 << 20; }
  bool peers_are_ready() override { return segment_->peers_are_ready(); }
  void announce_collective() override { segment_->promise_round(); }
  Fifo* fifo() override { return size_ > 1 ? &fifo_ : nullptr; }

  void barrier(Call& call) override { segment_->first_round(call); }

  void broadcast(Call& call, Bytes data, int64_t root) override {
    const auto input_for = [&](int64_t /*peer*/) { return data; };
    const auto output_from = [&](int64_t rank) { return rank == root ? data : Bytes(); };
    // The root is idle while it is read, so staging wins sooner. Several readers would queue for
    // the kernel's lock on its memory map.
    const bool is_direct = size_ == 2 && is_worth_reading(data.size()) && data.size() <= (1 << 20);
    if (is_direct && read_peers(call, input_for, output_from)) return;

    const Copier copier(data.size() * size_);
    // The others copy one piece out while the root copies the next in, so have several pieces.
    const size_t step = segment_->oversubscribed()
                            ? chunk_
                            : std::clamp<size_t>(data.size() / 256 * 64, 32 << 10, chunk_);
    const auto fill = [&](Block block) {
      if (rank_ != root) return;
      if (size_ > 2) return stage_for_many(common_send_buffer(), block.of(data));
      stage_one_way(common_send_buffer(), block.of(data));
    };
    const auto drain = [&](Block block) {
      if (rank_ == root) return;
      if (size_ > 2) return copier.deliver(block.of(data), common_recv_buffer(root));
      copier.swap(block.of(data), common_recv_buffer(root));
    };
    pipeline(call, data.size(), common_staging(), step, fill, drain, [&](Block last, Block next) {
      drain(last);
      fill(next);
    });
  }

  void all_gather(Call& call, BytesList outputs, Bytes input) override {
    const auto input_for = [&](int64_t /*peer*/) { return input; };
    const auto output_from = [&](int64_t rank) { return outputs[rank]; };
    if (is_worth_reading(largest(outputs)) && read_peers(call, input_for, output_from)) return;
    if (size_ == 2) return static_cast<void>(exchange(call, outputs, input_for));

    const Copier copier((total_size(outputs) + input.size()) * size_);
    pipeline(
        call, largest(outputs), kCommon, chunk_,
        [&](Block block) {
          stage_for_many(segment_->next_buffer() + block.position, block.of(input));
        },
        [&](Block block) {
          copier.deliver(block.of(outputs[rank_]), block.of(input).data());
          for (const int64_t peer : peers_) {
            copier.deliver(block.of(outputs[peer]), segment_->buffer(peer) + block.position);
          }
        });
  }

  void all_to_all(Call& call, BytesList outputs, BytesList inputs) override {
    const auto input_for = [&](int64_t rank) { return inputs[rank]; };
    const auto output_from = [&](int64_t rank) { return outputs[rank]; };
    const auto staged = [&] { return exchange(call, outputs, input_for); };
    const bool is_direct = is_worth_reading(std::max(largest(inputs), largest(outputs)));
    if (!(is_direct ? read_peers(call, input_for, output_from) : staged())) staged();
  }

  void reduce_scatter(Call& call, Bytes output, BytesList inputs,
                      const Reduction& reduction) override {
    // The footprint is doubled: a reduction writes so little that streaming pays at half the size.
    const Copier copier(2 * (output.size() + total_size(inputs)) * size_);
    if (pair_kernel_for(reduction) != nullptr) {
      // In place, the lines have just been read, and are best left in the cache.
      const bool streams = copier.exceeds_cache() && output.data() != inputs[rank_].data();
      reduce_pair(call, output, inputs[rank_], inputs[1 - rank_], reduction, streams);
      return;
    }
    const ReduceKernel kernel = find_kernel(reduction.dtype, reduction.op);
    pipeline(
        call, largest(inputs), kPairs, slice_,
        [&](Block block) {
          for (const int64_t peer : peers_) {
            copier.refill(segment_->send_buffer(peer) + block.position, block.of(inputs[peer]));
          }
        },
        [&](Block block) {
          for (const int64_t peer : peers_)
            sources_[peer] = segment_->recv_buffer(peer) + block.position;
          sources_[rank_] = block.of(inputs[rank_]).data();
          kernel(block.of(output).data(), sources_, block.of(output).size(), reduction);
        });
  }

  void reduce(Call& call, Bytes data, int64_t root, const Reduction& reduction) override {
    reduce_staged(call, data, rank_ == root, reduction);
  }

  void all_reduce(Call& call, Bytes data, const Reduction& reduction) override {
    const auto found = data.size() >= kSmallestInPlace ? allocations_.lower_bound(data.data())
                                                       : allocations_.end();
    const auto memory = found != allocations_.end() ? found->second.memory.lock() : nullptr;
    const bool is_shared =
        memory && data.data() + data.size() <= found->first + memory->part_size();
    const bool done = is_shared
                          ? reduce_in_place(call, data, found->second.number, *memory, reduction)
                          : reduce_staged(call, data, true, reduction);
    if (!done) reduce_staged(call, data, true, reduction);
  }

  std::shared_ptr<std::byte> allocate(WaitContext& waiter, size_t size) override {
    Text why_not;
    const auto memory = SharedMemory::share(team(), waiter, size, size, why_not);
    if (!memory) return nullptr;
    std::erase_if(allocations_, [](const auto& entry) { return entry.second.memory.expired(); });
    allocations_[memory->part(rank_)] = {++allocation_count_, memory};
    return copy_on_fork({memory->part(rank_), memory->part_size()}, memory);
  }

  void on_trouble() override {
    const auto failure = team().health().failure();
    if (failure && failure->code() != DDP_ERROR_CLOSED) segment_->mark_failed();
    segment_->event().notify();
  }

 private:
  struct Allocation {
    uint32_t number;
    std::weak_ptr<SharedMemory> memory;
  };

  // A method below that returns false has written no final output, and all ranks must start again.

  bool first_staged_round(Call& call) {
    segment_->next_header().direct = 0;
    segment_->first_round(call);
    return std::ranges::none_of(peers_,
                                [&](int64_t peer) { return segment_->header(peer).direct != 0; });
  }

  void later_round(Call& call, size_t index) {
    // A long call may never sleep, and so would otherwise never check for failures.
    if (index % 64 == 0) call.waiter.poll_failures();
    segment_->round(call.waiter);
  }

  // How much the next round of a call moves: `step`, or on a contended host all that fits.
  size_t next_step(Staging staging, size_t step) {
    if (!segment_->is_contended()) return step;
    return staging == kCommon ? segment_->buffer_size() : segment_->pair_buffer_size();
  }

  void reserve(Staging staging, size_t size) {
    staging == kCommon ? segment_->reserve_buffers(size) : segment_->reserve_pair_buffers(size);
  }

  // Moves `step` bytes a round, until the largest `size` of any rank is through. `fill(block)`
  // stages for the next round, and `drain(block)` reads the last one. `swap(last, next)` does both.
  template <class Fill, class Drain, class Swap>
  bool pipeline(Call& call, size_t size, Staging staging, size_t step, const Fill& fill,
                const Drain& drain, const Swap& swap) {
    std::memcpy(segment_->next_header().payload.data(), &size, sizeof size);
    Block last{0, step, 0};
    reserve(staging, std::min(step, size));
    fill(last);
    if (!first_staged_round(call)) return false;
    for (const int64_t peer : peers_) {
      size_t theirs = 0;
      std::memcpy(&theirs, segment_->header(peer).payload.data(), sizeof theirs);
      size = std::max(size, theirs);
    }
    for (size_t index = 1; last.offset + last.size < size; ++index) {
      const size_t start = last.offset + last.size;
      const Block next{start, std::min(next_step(staging, step), align_up(size - start)), 0};
      reserve(staging, next.size);
      swap(last, next);
      later_round(call, index);
      last = next;
    }
    drain(last);
    return true;
  }

  // Alternates `drain` and `fill` on small blocks, so that fetching new input overlaps with
  // fetching the peers' cache lines.
  template <class Fill, class Drain>
  bool pipeline(Call& call, size_t size, Staging staging, size_t step, const Fill& fill,
                const Drain& drain) {
    constexpr size_t kBlock = 8 << 10;
    return pipeline(call, size, staging, step, fill, drain, [&](Block last, Block next) {
      for (size_t position = 0; position < std::max(last.size, next.size); position += kBlock) {
        if (position < last.size) drain(last.part(position, kBlock));
        if (position < next.size) fill(next.part(position, kBlock));
      }
    });
  }

  // These hold what every peer reads. With one peer, they are that pair's buffers.
  Staging common_staging() const { return size_ == 2 ? kPairs : kCommon; }
  std::byte* common_send_buffer() {
    return size_ == 2 ? segment_->send_buffer(1 - rank_) : segment_->next_buffer();
  }
  std::byte* common_recv_buffer(int64_t rank) {
    return size_ == 2 ? segment_->recv_buffer(rank) : segment_->buffer(rank);
  }

  // Below this range the system call costs more than the copy that it saves, and above it, pinning
  // the pages does.
  bool is_worth_reading(size_t size) const {
    return peer_memory_ && size >= (16 << 10) && size <= (2 << 20);
  }

  template <class InputFor, class OutputFrom>
  bool read_peers(Call& call, const InputFor& input_for, const OutputFrom& output_from) {
    for (const int64_t peer : peers_) {
      const auto address = reinterpret_cast<uintptr_t>(input_for(peer).data());
      std::memcpy(segment_->send_buffer(peer), &address, sizeof address);
    }
    segment_->next_header().direct = 1;
    segment_->first_round(call);
    const auto all_are_direct = [&] {
      return std::ranges::all_of(peers_,
                                 [&](int64_t peer) { return segment_->header(peer).direct != 0; });
    };
    if (!all_are_direct()) return false;

    bool worked = true;
    // Each rank starts with a different peer, since the kernel locks the memory map that it reads.
    for (int64_t step = 1; step < size_ && worked; ++step) {
      const int64_t peer = (rank_ + step) % size_;
      uintptr_t address = 0;
      std::memcpy(&address, segment_->recv_buffer(peer), sizeof address);
      worked = peer_memory_->read(output_from(peer), peer, address);
    }
    copy_bytes(output_from(rank_), input_for(rank_).data());
    // A rank that failed may have changed its input as we read. The staged retry will throw.
    std::atomic_thread_fence(std::memory_order_acquire);
    worked = worked && !segment_->any_failed();
    // Nobody may change an input until all have read it.
    segment_->next_header().direct = worked ? 1 : 0;
    segment_->round(call.waiter);
    if (worked && all_are_direct()) return true;
    peer_memory_.reset();
    return false;
  }

  // Each of a rank's parts goes to one peer alone, through that pair's buffer.
  template <class InputFor>
  bool exchange(Call& call, BytesList outputs, const InputFor& input_for) {
    size_t longest = 0;
    size_t footprint = total_size(outputs);
    for (int64_t rank = 0; rank < size_; ++rank) {
      longest = std::max(longest, input_for(rank).size());
      footprint += input_for(rank).size();
    }
    const Copier copier(footprint * size_);
    const auto fill = [&](Block block) {
      for (const int64_t peer : peers_)
        stage(segment_->send_buffer(peer), block.of(input_for(peer)));
    };
    const auto swap = [&](Block last, Block next) {
      for (const int64_t peer : peers_) {
        const Bytes output = last.of(outputs[peer]);
        const Bytes refill = next.of(input_for(peer));
        std::byte* staging = segment_->recv_buffer(peer);
        // The next call will most likely refill a buffer that has carried data both ways.
        if (refill.empty() && !last.of(input_for(peer)).empty()) {
          copier.deliver(output, staging);
        } else {
          copier.swap(output, staging, refill);
        }
      }
      copier.deliver(last.of(outputs[rank_]), last.of(input_for(rank_)).data());
    };
    return pipeline(
        call, longest, kPairs, slice_, fill, [&](Block last) { swap(last, Block{}); }, swap);
  }

  PairKernel pair_kernel_for(const Reduction& reduction) const {
    return size_ == 2 ? find_pair_kernel(reduction) : nullptr;
  }

  bool reduce_staged(Call& call, Bytes data, bool keeps_result, const Reduction& reduction) {
    if (data.size() <= sizeof(Segment::SlotHeader::payload)) {
      return reduce_in_headers(call, data, keeps_result, reduction);
    }
    if (keeps_result && pair_kernel_for(reduction) != nullptr)
      return reduce_pair(call, data, data, data, reduction);
    return size_ <= 2 || data.size() <= kLargestWhole
               ? reduce_whole(call, data, keeps_result, reduction)
               : reduce_in_slices(call, data, keeps_result, reduction);
  }

  bool reduce_in_headers(Call& call, Bytes data, bool keeps_result, const Reduction& reduction) {
    stage(segment_->next_header().payload.data(), data);
    if (!first_staged_round(call)) return false;
    if (!keeps_result) return true;
    for (const int64_t peer : peers_) sources_[peer] = segment_->header(peer).payload.data();
    sources_[rank_] = data.data();
    find_kernel(reduction.dtype, reduction.op)(data.data(), sources_, data.size(), reduction);
    return true;
  }

  bool reduce_whole(Call& call, Bytes data, bool keeps_result, const Reduction& reduction) {
    const ReduceKernel kernel = find_kernel(reduction.dtype, reduction.op);
    return pipeline(
        call, data.size(), common_staging(), chunk_,
        [&](Block block) { stage(common_send_buffer() + block.position, block.of(data)); },
        [&](Block block) {
          if (!keeps_result) return;
          const Bytes mine = block.of(data);
          for (const int64_t peer : peers_)
            sources_[peer] = common_recv_buffer(peer) + block.position;
          sources_[rank_] = mine.data();
          kernel(mine.data(), sources_, mine.size(), reduction);
        });
  }

  // One pass reduces the peer's values from the pair's buffer, and refills that from `sent`.
  bool reduce_pair(Call& call, Bytes output, Bytes own, Bytes sent, const Reduction& reduction,
                   bool streams_output = false) {
    const int64_t peer = 1 - rank_;
    const auto set_sources = [&](Block block) {
      sources_[rank_] = block.of(own).data();
      sources_[peer] = segment_->recv_buffer(peer) + block.position;
    };
    const auto fill = [&](Block block) {
      stage(segment_->send_buffer(peer) + block.position, block.of(sent));
    };
    const auto drain = [&](Block block) {
      set_sources(block);
      const Bytes result = block.of(output);
      find_kernel(reduction.dtype, reduction.op)(result.data(), sources_, result.size(), reduction);
    };
    return pipeline(call, sent.size(), kPairs, chunk_, fill, drain, [&](Block last, Block next) {
      const size_t both = std::min(last.of(output).size(), next.of(sent).size());
      set_sources(last);
      find_pair_kernel(reduction)(
          {last.of(output).data(), sources_[0], sources_[1], segment_->send_buffer(peer),
           next.of(sent).data(), streams_output},
          both);
      drain(Block{last.offset + both, last.size - both, both});
      fill(Block{next.offset + both, next.size - both, both});
    });
  }

  // Each round, a rank sends every peer that peer's share of one piece, and shows all of them the
  // result of its own share of the piece before. Its work does not grow with the number of ranks.
  bool reduce_in_slices(Call& call, Bytes data, bool keeps_result, const Reduction& reduction) {
    const ReduceKernel kernel = find_kernel(reduction.dtype, reduction.op);
    const Copier copier(data.size() * size_);
    Bytes previous;
    Bytes rest = data;
    for (size_t index = 0; index == 0 || !previous.empty(); ++index) {
      const Bytes piece = slice(rest, 0, (index == 0 ? slice_ : next_step(kPairs, slice_)) * size_);
      rest = rest.subspan(piece.size());
      reserve(kPairs, share_of(piece, 0, size_).size());
      reserve(kCommon, share_of(piece, 0, size_).size());
      for (const int64_t peer : peers_) {
        copier.refill(segment_->send_buffer(peer), share_of(piece, peer, size_));
      }
      if (index > 0) {
        later_round(call, index);
      } else if (!first_staged_round(call)) {
        return false;
      }
      for (const int64_t peer : peers_) {
        if (keeps_result) copy_bytes(share_of(previous, peer, size_), segment_->buffer(peer));
        sources_[peer] = segment_->recv_buffer(peer);
      }
      const Bytes mine = share_of(piece, rank_, size_);
      sources_[rank_] = mine.data();
      if (keeps_result && are_shared_lines_slow()) {
        kernel(mine.data(), sources_, mine.size(), reduction);
        stage_for_many(segment_->next_buffer(), mine);
      } else {
        kernel(segment_->next_buffer(), sources_, mine.size(), reduction);
        if (keeps_result) copy_bytes(mine, segment_->next_buffer());
      }
      previous = piece;
    }
    return true;
  }

  // Each rank reduces its share of all the tensors, and writes the result into all of them.
  bool reduce_in_place(Call& call, Bytes data, uint32_t number, const SharedMemory& memory,
                       const Reduction& reduction) try {
    const size_t own_offset = data.data() - memory.part(rank_);
    segment_->next_header().direct = number;
    std::memcpy(segment_->next_header().payload.data(), &own_offset, sizeof own_offset);
    segment_->first_round(call);
    std::array<std::byte*, Segment::kMaxRanks> tensors;  // Filled just below.
    for (int64_t rank = 0; rank < size_; ++rank) {
      if (segment_->header(rank).direct != number) return false;
      size_t offset = 0;
      std::memcpy(&offset, segment_->header(rank).payload.data(), sizeof offset);
      tensors[rank] = memory.part(rank) + offset;
    }

    // Small enough that the result is still in the L1 cache when it is copied to the peers.
    constexpr size_t kBlock = 4 << 10;
    const ReduceKernel kernel = find_kernel(reduction.dtype, reduction.op);
    const PairKernel pair_kernel = pair_kernel_for(reduction);
    const Bytes mine = share_of(data, rank_, size_);
    for (size_t done = 0;; done += kBlock) {
      // A rank that failed owns its tensor again, and may have changed the block that we last read.
      // Its departure notice will end the wait below.
      std::atomic_thread_fence(std::memory_order_acquire);
      if (segment_->any_failed()) {
        segment_->event().wait(
            Oversubscription::kQuota, call.waiter, [] { return false; },
            [&] { call.waiter.check(team(), WaitContext::kWholeTeam, [&] { return peers_; }); });
      }
      if (done >= mine.size()) break;
      const Bytes block = slice(mine, done, kBlock);
      const size_t offset = block.data() - data.data();
      for (int64_t rank = 0; rank < size_; ++rank) sources_[rank] = tensors[rank] + offset;
      if (pair_kernel != nullptr) {
        pair_kernel({block.data(), sources_[0], sources_[1], tensors[1 - rank_] + offset},
                    block.size());
      } else {
        kernel(block.data(), sources_, block.size(), reduction);
        for (const int64_t peer : peers_) stage(tensors[peer] + offset, block);
      }
    }
    segment_->round(call.waiter);
    return true;
  } catch (const Error&) {
    // A peer may be stopped in the middle of a block, and write it at any later time.
    make_private(data);
    throw;
  }

  std::unique_ptr<Segment> segment_;
  Fifo fifo_{*segment_, team()};
  std::unique_ptr<PeerMemory> peer_memory_;
  const Ranks& peers_;
  const int64_t rank_;
  const int64_t size_;
  // Bytes that a rank stages in a round for all peers together, and for each one alone.
  const size_t chunk_;
  const size_t slice_;
  std::vector<const std::byte*> sources_;
  // By the address of this rank's part.
  std::map<const std::byte*, Allocation, std::greater<>> allocations_;
  uint32_t allocation_count_ = 0;
};

}  // namespace

std::unique_ptr<Transport> create_shm_transport(const Team& team, WaitContext& waiter,
                                                Text& why_not) {
  auto segment = Segment::create(team, waiter, why_not);
  if (!segment) return nullptr;
  // Where ranks share cores, the kernel's copy only adds a round.
  auto peer_memory =
      segment->oversubscribed() || team.size() == 1 ? nullptr : PeerMemory::probe(team, waiter);
  return std::make_unique<ShmEngine>(team, std::move(segment), std::move(peer_memory));
}

}  // namespace ddpffi
