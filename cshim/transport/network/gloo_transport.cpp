#include "transport/network/gloo_transport.h"

#include <algorithm>

#include "base/wire.h"
#include "tensor/layout.h"

namespace ddpffi {
namespace {

DdpReduceOp gloo_op(const Reduction& reduction) {
  return reduction.op == DDP_AVG ? DDP_SUM : reduction.op;
}

Dtype gloo_dtype(const Reduction& reduction) {
  return is_complex(reduction.dtype) ? real_part(reduction.dtype) : reduction.dtype;
}

// Turns Gloo's sum into the mean, if that was asked for.
void finish_average(Bytes output, const std::byte* sum, const Reduction& reduction) {
  if (reduction.op == DDP_AVG) {
    find_kernel(reduction.dtype, DDP_AVG)(output.data(), {&sum, 1}, output.size(), reduction);
  } else {
    copy_bytes(output, sum);
  }
}

// `data`, cut between elements into a share for each rank.
std::vector<Bytes> shares_of(Bytes data, Dtype dtype, int64_t ranks) {
  const size_t element = dtype_size(dtype);
  const size_t share = (data.size() / element + ranks - 1) / ranks * element;
  std::vector<Bytes> shares;
  shares.reserve(ranks);
  for (int64_t rank = 0; rank < ranks; ++rank) {
    shares.push_back(data.first(std::min(share, data.size())));
    data = data.subspan(shares.back().size());
  }
  return shares;
}

}  // namespace

// Gloo sums halves in half precision, lacks some integers, and lets the order decide about NaN.
bool GlooTransport::gloo_reduces(const Reduction& reduction) const {
  const DdpReduceOp op = reduction.op;
  switch (reduction.dtype) {
    case DDP_FLOAT32:
    case DDP_FLOAT64:
      return op == DDP_SUM || op == DDP_AVG || op == DDP_PRODUCT;
    case DDP_COMPLEX64:
    case DDP_COMPLEX128:
      return op == DDP_SUM || op == DDP_AVG;
    case DDP_INT8:
    case DDP_UINT8:
    case DDP_INT32:
    case DDP_INT64:
      return op != DDP_AVG && op != DDP_PREMUL_SUM;
    default:
      return false;
  }
}

void GlooTransport::compare(Call& call) const {
  Mesh& mesh = call.watch.mesh();
  mesh.health().throw_if_troubled();
  Writer mine;
  mine.number(static_cast<int64_t>(call.signature.hash));
  mine.number(static_cast<int64_t>(call.signature.balance));
  const std::vector<std::string> all = mesh.all_gather(mine.bytes(), call.watch);
  require_agreement(mesh.size(), [&](int64_t rank) {
    Reader theirs(all[rank]);
    return Signature{static_cast<uint64_t>(theirs.number()),
                     static_cast<uint64_t>(theirs.number())};
  });
  call.agreed = true;
}

Gloo& GlooTransport::begin(Call& call) {
  if (check_ && !call.agreed) compare(call);
  moved_data_ = true;
  return *gloo_;
}

// Gloo resets its connections when a rank exits, which would drop what a peer has yet to read.
void GlooTransport::finish(Call& call) {
  if (std::exchange(moved_data_, false) && check_) call.watch.mesh().all_gather("", call.watch);
}

void GlooTransport::barrier(Call& call) {
  if (check_) {
    compare(call);
  } else {
    gloo_->barrier(call.watch);
  }
}

void GlooTransport::broadcast(Call& call, Bytes data, int64_t root) {
  begin(call).broadcast(call.watch, data, root);
}

void GlooTransport::all_reduce(Call& call, Bytes data, const Reduction& reduction) {
  if (gloo_reduces(reduction)) {
    begin(call).all_reduce(call.watch, data, gloo_dtype(reduction), gloo_op(reduction));
    finish_average(data, data.data(), reduction);
    return;
  }
  const Mesh& mesh = call.watch.mesh();
  const std::vector<Bytes> shares = shares_of(data, reduction.dtype, mesh.size());
  reduce_scatter(call, shares[mesh.rank()], shares, reduction);
  all_gather(call, shares, shares[mesh.rank()]);
}

void GlooTransport::reduce(Call& call, Bytes data, int64_t root, const Reduction& reduction) {
  const Mesh& mesh = call.watch.mesh();
  const bool is_root = mesh.rank() == root;
  if (gloo_reduces(reduction)) {
    const Scratch copy(is_root ? 0 : data.size());
    copy_bytes(copy.bytes(), data.data());
    begin(call).reduce(call.watch, is_root ? data : copy.bytes(), root, gloo_dtype(reduction),
                       gloo_op(reduction));
    if (is_root) finish_average(data, data.data(), reduction);
    return;
  }
  const std::vector<Bytes> shares = shares_of(data, reduction.dtype, mesh.size());
  const Scratch mine(shares[mesh.rank()].size());
  reduce_scatter(call, mine.bytes(), shares, reduction);
  gather(call, is_root ? BytesList(shares) : BytesList(), mine.bytes(), root);
}

void GlooTransport::reduce_scatter(Call& call, Bytes output, BytesList inputs,
                                   const Reduction& reduction) {
  const Scratch received(output.size() * inputs.size());
  const std::vector<Bytes> parts = equal_parts(received.bytes(), std::ssize(inputs));
  all_to_all(call, parts, inputs);
  std::vector<const std::byte*> sources(parts.size());
  std::ranges::transform(parts, sources.begin(), &Bytes::data);
  find_kernel(reduction.dtype, reduction.op)(output.data(), sources, output.size(), reduction);
}

void GlooTransport::all_gather(Call& call, BytesList outputs, Bytes input) {
  const auto has_our_size = [&](Bytes output) { return output.size() == input.size(); };
  if (!input.empty() && std::ranges::all_of(outputs, has_our_size)) {
    begin(call).all_gather(call.watch, outputs, input);
  } else {
    all_to_all(call, outputs, std::vector<Bytes>(outputs.size(), input));
  }
}

void GlooTransport::all_to_all(Call& call, BytesList outputs, BytesList inputs) {
  begin(call).all_to_all(call.watch, outputs, inputs);
}

void GlooTransport::send(Watch& watch, int64_t peer, Bytes data) {
  gloo_->await(watch, *gloo_->post(true, peer, 0, data));
}

void GlooTransport::receive(Watch& watch, int64_t peer, Bytes data) {
  gloo_->await(watch, *gloo_->post(false, peer, 0, data));
}

}  // namespace ddpffi
