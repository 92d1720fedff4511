#include "group/sparse.h"

#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <ATen/ops/empty.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>

#include <map>

#include "base/wire.h"
#include "group/aten.h"
#include "group/collectives.h"

namespace ddpffi {
namespace {

std::string_view bytes_of(const at::Tensor& dense) {
  return {static_cast<const char*>(dense.const_data_ptr()), dense.nbytes()};
}

at::Tensor on_host(const at::Tensor& tensor) {
  return tensor.cpu().resolve_conj().resolve_neg().contiguous();
}

struct Entries {
  int64_t count;
  // One entry's index after another.
  std::string indices;
  std::string values;
};

std::vector<Entries> gather_entries(Transport& transport, Call& call, const at::Tensor& tensor) {
  const at::Tensor mine = tensor.detach().coalesce();
  Writer out;
  out.number(mine._nnz());
  out.text(bytes_of(on_host(mine._indices().t()))).text(bytes_of(on_host(mine._values())));
  std::vector<Entries> all;
  for (const std::string& text : all_gather_bytes(transport, call, out.bytes())) {
    Reader in(text);
    all.push_back({in.number(), in.text(), in.text()});
  }
  return all;
}

}  // namespace

void all_reduce_sparse(Transport& transport, Call& call, const Request& request) {
  const at::Tensor tensor = aten_tensor(request.outputs[0].impl);
  const c10::InferenceMode mode(tensor.is_inference());
  const c10::AutoGradMode no_grad(false);
  const c10::impl::ExcludeDispatchKeyGuard no_modes(c10::python_ks);
  const int64_t dimensions = tensor.sparse_dim();
  call.signature.hash ^= static_cast<uint64_t>(dimensions) << 1;
  const std::vector<Entries> all = gather_entries(transport, call, tensor);

  std::vector<int64_t> value_shape = tensor.sizes().slice(dimensions).vec();
  const size_t value_size = c10::multiply_integers(value_shape) * tensor.itemsize();
  const size_t index_size = dimensions * sizeof(int64_t);
  // Sorted by index, as a coalesced tensor is.
  std::map<Extents, c10::SmallVector<const std::byte*, 4>> terms;
  for (const Entries& entries : all) {
    for (int64_t entry = 0; entry < entries.count; ++entry) {
      Extents index(dimensions);
      entries.indices.copy(reinterpret_cast<char*>(index.data()), index_size, entry * index_size);
      terms[index].push_back(reinterpret_cast<const std::byte*>(entries.values.data()) +
                             entry * value_size);
    }
  }

  value_shape.insert(value_shape.begin(), std::ssize(terms));
  const at::Tensor indices = at::empty({std::ssize(terms), dimensions}, at::kLong);
  const at::Tensor values = at::empty(value_shape, tensor.scalar_type());
  const Reduction reduction{request.outputs[0].dtype,
                            static_cast<DdpReduceOp>(request.reduce_op),
                            request.divisor != 0 ? request.divisor : std::ssize(all),
                            {}};
  const ReduceKernel kernel = find_kernel(reduction.dtype, reduction.op);
  auto* next_index = static_cast<int64_t*>(indices.mutable_data_ptr());
  auto* next_value = static_cast<std::byte*>(values.mutable_data_ptr());
  for (const auto& [index, sources] : terms) {
    next_index = std::ranges::copy(index, next_index).out;
    kernel(next_value, sources, value_size, reduction);
    next_value += value_size;
  }
  tensor.copy_(at::_sparse_coo_tensor_unsafe(indices.t().contiguous(), values, tensor.sizes(),
                                             values.options().layout(at::kSparse), true));
}

}  // namespace ddpffi
