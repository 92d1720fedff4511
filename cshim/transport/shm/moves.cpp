// The collectives that only move bytes.
#include "transport/shm/copier.h"
#include "transport/shm/pipeline.h"

namespace ddpffi {

// Below this range the system call costs more than the copy that it saves, and above it, pinning
// the pages does.
bool ShmEngine::is_worth_reading(size_t size) const {
  return peer_memory_ && size >= (16 << 10) && size <= (2 << 20);
}

template <class InputFor, class OutputFrom>
bool ShmEngine::read_peers(Call& call, const InputFor& input_for, const OutputFrom& output_from) {
  for (const int64_t peer : peers_) {
    const auto address = reinterpret_cast<uintptr_t>(input_for(peer).data());
    std::memcpy(board_->outbox(peer), &address, sizeof address);
  }
  board_->next_note().offer = 1;
  board_->first_round(call);
  const auto all_offer = [&] {
    return std::ranges::all_of(peers_, [&](int64_t peer) { return board_->note(peer).offer != 0; });
  };
  if (!all_offer()) return false;

  bool worked = true;
  // Each starts with another peer, since the kernel locks the memory map that it reads.
  for (int64_t turn = 1; turn < size_ && worked; ++turn) {
    const int64_t peer = (rank_ + turn) % size_;
    uintptr_t address = 0;
    std::memcpy(&address, board_->inbox(peer), sizeof address);
    worked = peer_memory_->read(output_from(peer), peer, address);
  }
  copy_bytes(output_from(rank_), input_for(rank_).data());
  // A rank that gave up may have changed its input under us. Staging will meet its failure.
  std::atomic_thread_fence(std::memory_order_acquire);
  worked = worked && !board_->any_failed();
  // Nobody may change an input until all have read it.
  board_->next_note().offer = worked ? 1 : 0;
  board_->round(call.watch);
  if (worked && all_offer()) return true;
  peer_memory_.reset();
  return false;
}

void ShmEngine::broadcast(Call& call, Bytes data, int64_t root) {
  const auto input_for = [&](int64_t /*peer*/) { return data; };
  const auto output_from = [&](int64_t rank) { return rank == root ? data : Bytes(); };
  // The root is idle while it is read, so staging wins sooner. Several readers would queue for the
  // kernel's lock on its memory map.
  const bool offers = size_ == 2 && is_worth_reading(data.size()) && data.size() <= (1 << 20);
  if (offers && read_peers(call, input_for, output_from)) return;

  const Copier copier(data.size() * size_);
  // The others copy one piece out while the root copies the next in, so have several pieces.
  const size_t step =
      board_->crowded() ? chunk_ : std::clamp<size_t>(data.size() / 256 * 64, 32 << 10, chunk_);
  const auto fill = [&](Block block) {
    if (rank_ != root) return;
    if (size_ > 2) return stage_for_many(common_outbox(), block.of(data));
    stage(common_outbox(), block.of(data));
  };
  const auto drain = [&](Block block) {
    if (rank_ == root) return;
    if (size_ > 2) return copier.deliver(block.of(data), common_inbox(root));
    copier.swap(block.of(data), common_inbox(root));
  };
  pipeline(call, data.size(), step, fill, drain, [&](Block last, Block next) {
    drain(last);
    fill(next);
  });
}

// Each rank's part goes to one peer alone, through their box.
template <class InputFor>
bool ShmEngine::exchange(Call& call, BytesList outputs, const InputFor& input_for) {
  size_t longest = 0;
  size_t footprint = total_size(outputs);
  for (int64_t rank = 0; rank < size_; ++rank) {
    longest = std::max(longest, input_for(rank).size());
    footprint += input_for(rank).size();
  }
  const Copier copier(footprint * size_);
  const auto fill = [&](Block block) {
    for (const int64_t peer : peers_) stage(board_->outbox(peer), block.of(input_for(peer)));
  };
  const auto swap = [&](Block last, Block next) {
    for (const int64_t peer : peers_) {
      const Bytes output = last.of(outputs[peer]);
      const Bytes refill = next.of(input_for(peer));
      std::byte* box = board_->inbox(peer);
      // The next call will most likely refill a box that has carried data both ways.
      if (refill.empty() && !last.of(input_for(peer)).empty()) {
        copier.deliver(output, box);
      } else {
        copier.swap(output, box, refill);
      }
    }
    copier.deliver(last.of(outputs[rank_]), last.of(input_for(rank_)).data());
  };
  return pipeline(call, longest, slice_, fill, [&](Block last) { swap(last, Block{}); }, swap);
}

void ShmEngine::all_gather(Call& call, BytesList outputs, Bytes input) {
  const auto input_for = [&](int64_t /*peer*/) { return input; };
  const auto output_from = [&](int64_t rank) { return outputs[rank]; };
  if (is_worth_reading(largest(outputs)) && read_peers(call, input_for, output_from)) return;
  if (size_ == 2) return static_cast<void>(exchange(call, outputs, input_for));

  const Copier copier((total_size(outputs) + input.size()) * size_);
  pipeline(
      call, largest(outputs), chunk_,
      [&](Block block) { stage_for_many(board_->next_buffer() + block.position, block.of(input)); },
      [&](Block block) {
        copier.deliver(block.of(outputs[rank_]), block.of(input).data());
        for (const int64_t peer : peers_) {
          copier.deliver(block.of(outputs[peer]), board_->buffer(peer) + block.position);
        }
      });
}

void ShmEngine::all_to_all(Call& call, BytesList outputs, BytesList inputs) {
  const auto input_for = [&](int64_t rank) { return inputs[rank]; };
  const auto output_from = [&](int64_t rank) { return outputs[rank]; };
  const auto staged = [&] { return exchange(call, outputs, input_for); };
  const bool offers = is_worth_reading(std::max(largest(inputs), largest(outputs)));
  if (!(offers ? read_peers(call, input_for, output_from) : staged())) staged();
}

}  // namespace ddpffi
