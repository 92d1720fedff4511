// The all-reduce of a sparse COO tensor.
#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <ATen/ops/empty.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>

#include "plugins/torch/tensor/aten.h"

namespace ddpffi {
namespace {

std::string_view bytes_of(const at::Tensor& dense) {
  return {static_cast<const char*>(dense.const_data_ptr()), dense.nbytes()};
}

at::Tensor on_cpu(const at::Tensor& tensor) {
  return tensor.cpu().resolve_conj().resolve_neg().contiguous();
}

// The entries of one tensor, which lie in memory that belongs to someone else.
struct SparseEntries {
  int64_t count;
  // One entry's index after another.
  const int64_t* indices;
  const std::byte* values;
};

// Dense CPU tensors, with a row for each entry.
struct SparseRows {
  SparseEntries entries() const {
    return {indices.size(0), indices.const_data_ptr<int64_t>(),
            static_cast<const std::byte*>(values.const_data_ptr())};
  }

  at::Tensor indices;
  at::Tensor values;
};

// One entry for each index, in the order of a coalesced tensor. Torch's coalesce() lacks some
// dtypes, and rounds half types after every term.
SparseRows merge(std::span<const SparseEntries> lists, const at::Tensor& like,
                 const Reduction& reduction) {
  const int64_t dimensions = like.sparse_dim();
  std::vector<int64_t> value_shape = like.sizes().slice(dimensions).vec();
  const size_t value_size = c10::multiply_integers(value_shape) * like.itemsize();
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
      terms.push_back({entries.indices + entry * dimensions, entries.values + entry * value_size,
                       terms.size()});
    }
  }
  // The terms of one index must stay in the lists' order.
  std::ranges::sort(terms, [&](const Term& a, const Term& b) {
    return is_before(a, b) || (!is_before(b, a) && a.number < b.number);
  });
  int64_t count = 0;
  for (size_t term = 0; term < terms.size(); ++term) {
    if (term == 0 || is_before(terms[term - 1], terms[term])) ++count;
  }

  value_shape.insert(value_shape.begin(), count);
  SparseRows merged{at::empty({count, dimensions}, at::kLong),
                    at::empty(value_shape, like.scalar_type())};
  auto* index = merged.indices.mutable_data_ptr<int64_t>();
  auto* value = static_cast<std::byte*>(merged.values.mutable_data_ptr());
  const ReduceKernel kernel = find_kernel(reduction.dtype, reduction.op);
  std::vector<const std::byte*> sources;
  for (auto first = terms.begin(), next = first; first != terms.end(); first = next) {
    sources.clear();
    for (; next != terms.end() && !is_before(*first, *next); ++next) sources.push_back(next->value);
    index = std::copy_n(first->index, dimensions, index);
    kernel(value, sources, value_size, reduction);
    value += value_size;
  }
  return merged;
}

// The number of entries, their indices, and their values. Each of the three stays aligned.
std::string encode_entries(const at::Tensor& tensor, Dtype dtype) {
  SparseRows own{on_cpu(tensor._indices().t()), on_cpu(tensor._values())};
  if (!tensor.is_coalesced())
    own = merge(std::array{own.entries()}, tensor, {dtype, DDP_SUM, 1, {}});
  const int64_t count = own.indices.size(0);
  std::string bytes(reinterpret_cast<const char*>(&count), sizeof count);
  bytes.reserve(sizeof count + own.indices.nbytes() + own.values.nbytes());
  bytes.append(bytes_of(own.indices)).append(bytes_of(own.values));
  return bytes;
}

SparseEntries decode_entries(const std::string& bytes, int64_t dimensions) {
  const auto* words = reinterpret_cast<const int64_t*>(bytes.data());
  return {words[0], words + 1,
          reinterpret_cast<const std::byte*>(words + 1 + words[0] * dimensions)};
}

}  // namespace

void all_reduce_sparse(Transport& transport, Call& call, const Request& request) {
  const at::Tensor tensor = aten_tensor(request.outputs[0].impl);
  const c10::InferenceMode mode(tensor.is_inference());
  const c10::AutoGradMode no_grad(false);
  const c10::impl::ExcludeDispatchKeyGuard no_modes(c10::python_ks);
  const Dtype dtype = request.outputs[0].dtype;
  const std::vector<std::string> gathered =
      transport.all_gather_bytes(call, encode_entries(tensor, dtype));
  std::vector<SparseEntries> all;
  all.reserve(gathered.size());
  for (const std::string& bytes : gathered)
    all.push_back(decode_entries(bytes, tensor.sparse_dim()));
  const int64_t divisor = request.divisor != 0 ? request.divisor : std::ssize(all);
  const auto [indices, values] =
      merge(all, tensor, {dtype, static_cast<DdpReduceOp>(request.reduce_op), divisor, {}});
  tensor.copy_(at::_sparse_coo_tensor_unsafe(indices.t().contiguous(), values, tensor.sizes(),
                                             values.options().layout(at::kSparse), true));
}

}  // namespace ddpffi
