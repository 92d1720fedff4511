// The all-reduce of a sparse COO tensor.
#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <ATen/ops/empty.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>

#include "base/wire.h"
#include "plugins/torch/tensor/aten.h"

namespace ddpffi {
namespace {

std::string_view bytes_of(const at::Tensor& dense) {
  return {static_cast<const char*>(dense.const_data_ptr()), dense.nbytes()};
}

at::Tensor on_cpu(const at::Tensor& tensor) {
  return tensor.cpu().resolve_conj().resolve_neg().contiguous();
}

struct SparseEntries {
  auto fields() { return std::tie(count, indices, values); }
  int64_t count = 0;
  // One entry's index after another.
  std::string indices;
  std::string values;
};

// One entry for each index, in the order of a coalesced tensor. Torch's coalesce() lacks some
// dtypes, and rounds half types after every term.
SparseEntries merge(std::span<const SparseEntries> lists, const at::Tensor& like,
                    const Reduction& reduction) {
  const int64_t dimensions = like.sparse_dim();
  const size_t index_size = dimensions * sizeof(int64_t);
  const size_t value_size =
      c10::multiply_integers(like.sizes().slice(dimensions)) * like.itemsize();
  struct Term {
    const int64_t* index;
    const std::byte* value;
    size_t number;
  };
  const auto is_before = [&](const Term& a, const Term& b) {
    return std::lexicographical_compare(a.index, a.index + dimensions, b.index,
                                        b.index + dimensions);
  };
  std::vector<Term> terms;
  for (const SparseEntries& entries : lists) {
    for (int64_t entry = 0; entry < entries.count; ++entry) {
      terms.push_back(
          {reinterpret_cast<const int64_t*>(entries.indices.data()) + entry * dimensions,
           reinterpret_cast<const std::byte*>(entries.values.data()) + entry * value_size,
           terms.size()});
    }
  }
  // The terms of one index must stay in the lists' order.
  std::ranges::sort(terms, [&](const Term& a, const Term& b) {
    return is_before(a, b) || (!is_before(b, a) && a.number < b.number);
  });

  SparseEntries merged;
  merged.values.reserve(terms.size() * value_size);
  const ReduceKernel kernel = find_kernel(reduction.dtype, reduction.op);
  std::vector<const std::byte*> sources;
  for (auto first = terms.begin(), next = first; first != terms.end(); first = next) {
    sources.clear();
    for (; next != terms.end() && !is_before(*first, *next); ++next) sources.push_back(next->value);
    merged.indices.append(reinterpret_cast<const char*>(first->index), index_size);
    merged.values.resize(++merged.count * value_size);
    kernel(reinterpret_cast<std::byte*>(merged.values.data()) + merged.values.size() - value_size,
           sources, value_size, reduction);
  }
  return merged;
}

SparseEntries entries_of(const at::Tensor& tensor, Dtype dtype) {
  SparseEntries own{tensor._nnz(), std::string(bytes_of(on_cpu(tensor._indices().t()))),
                    std::string(bytes_of(on_cpu(tensor._values())))};
  if (tensor.is_coalesced()) return own;
  return merge({&own, 1}, tensor, {dtype, DDP_SUM, 1, {}});
}

at::Tensor tensor_of(const std::string& bytes, c10::IntArrayRef shape, c10::ScalarType type) {
  at::Tensor dense = at::empty(shape, type);
  bytes.copy(static_cast<char*>(dense.mutable_data_ptr()), bytes.size());
  return dense;
}

}  // namespace

void all_reduce_sparse(Transport& transport, Call& call, const Request& request) {
  const at::Tensor tensor = aten_tensor(request.outputs[0].impl);
  const c10::InferenceMode mode(tensor.is_inference());
  const c10::AutoGradMode no_grad(false);
  const c10::impl::ExcludeDispatchKeyGuard no_modes(c10::python_ks);
  const Dtype dtype = request.outputs[0].dtype;
  std::vector<SparseEntries> all;
  for (const auto& text : transport.all_gather_bytes(call, encode(entries_of(tensor, dtype)))) {
    all.push_back(decode<SparseEntries>(text));
  }
  const int64_t divisor = request.divisor != 0 ? request.divisor : std::ssize(all);
  const SparseEntries result =
      merge(all, tensor, {dtype, static_cast<DdpReduceOp>(request.reduce_op), divisor, {}});

  const int64_t dimensions = tensor.sparse_dim();
  std::vector<int64_t> value_shape = tensor.sizes().slice(dimensions).vec();
  value_shape.insert(value_shape.begin(), result.count);
  const at::Tensor indices = tensor_of(result.indices, {result.count, dimensions}, at::kLong);
  const at::Tensor values = tensor_of(result.values, value_shape, tensor.scalar_type());
  tensor.copy_(at::_sparse_coo_tensor_unsafe(indices.t().contiguous(), values, tensor.sizes(),
                                             values.options().layout(at::kSparse), true));
}

}  // namespace ddpffi
