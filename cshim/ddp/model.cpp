#include "ddp/model.h"

#include <ATen/ops/zeros.h>
#include <c10/util/hash.h>

#include <unordered_set>

#include "base/wire.h"
#include "collective/operations.h"
#include "control/connect.h"
#include "torch/aten.h"
#include "torch/compat/gradient_dtype.h"
#include "torch/dtype.h"

namespace ddpffi {
namespace {

using Descriptions = std::vector<std::pair<std::string, std::string>>;

bool has_plain_memory(const at::Tensor& tensor) {
  return tensor.layout() == c10::kStrided && !tensor.is_nested() && !tensor.is_quantized() &&
         !tensor.unsafeGetTensorImpl()->is_python_dispatch() &&
         (tensor.is_cpu() || tensor.is_cuda());
}

uint64_t hash_of(TensorsByName& tensors) {
  uint64_t hash = tensors.names_hash();
  const auto add = [&](auto value) {
    hash = c10::twang_mix64(hash + static_cast<uint64_t>(value));
  };
  for (const auto& each : tensors.all()) {
    if (!has_plain_memory(each->tensor)) continue;
    add(static_cast<int>(each->tensor.scalar_type()) << 2 | int{each->tensor.is_cuda()} << 1 |
        int{each->trained});
    if (each->trained) add(static_cast<int>(each->gradient_type()));
    for (const int64_t extent : each->tensor.sizes()) add(extent);
  }
  return hash;
}

std::string form_of(const ModelTensor& each) {
  const at::Tensor& tensor = each.tensor;
  if (!has_plain_memory(tensor)) return "a tensor without plain memory";
  Tensor form;
  form.dtype = dtype_of(tensor.scalar_type());
  form.shape.assign(tensor.sizes().begin(), tensor.sizes().end());
  form.device_type = tensor.is_cuda() ? DDP_DEVICE_CUDA : DDP_DEVICE_CPU;
  if (each.trained && each.gradient_type() != tensor.scalar_type()) {
    return concat(form.describe(), ", gradient ", dtype_name(dtype_of(each.gradient_type())));
  }
  return form.describe() + (each.hook && !each.trained ? ", frozen" : "");
}

// One element stands for a whole expanded dimension, which could not be written as it is.
void collapse_expanded(Tensor& tensor) {
  if (tensor.count == 0) return;
  for (size_t axis = 0; axis < tensor.strides.size(); ++axis) {
    if (tensor.strides[axis] != 0) continue;
    tensor.count /= tensor.shape[axis];
    tensor.shape[axis] = 1;
  }
}

}  // namespace

c10::ScalarType ModelTensor::gradient_type() const { return gradient_dtype(tensor); }

void ModelTensor::note_arrival(const at::Tensor& incoming) {
  const at::Tensor& gradient = tensor.grad();
  if (gradient.has_storage() && incoming.has_storage() && gradient.is_alias_of(incoming)) {
    taken_over = gradient.storage().getWeakStorageImpl();
  }
}

void ModelTensor::give_gradient_own_memory() {
  at::Tensor& gradient = tensor.mutable_grad();
  const auto taken = std::exchange(taken_over, std::nullopt);
  if (!gradient.has_storage()) return;
  if (gradient._is_zerotensor()) {
    gradient = at::zeros(gradient.sizes(), gradient.options());
  } else if (taken && gradient.storage().use_count() > 1 &&
             gradient.storage().unsafeGetStorageImpl() == taken->_unsafe_get_target()) {
    gradient.set_data(gradient.detach().clone());
  }
}

std::shared_ptr<ModelTensor> TensorsByName::bind(const NamedTensor& named) {
  changed_ = true;
  all_.clear();
  auto place = by_name_.find(named.name);
  if (!named.tensor.defined()) {
    if (place != by_name_.end()) entries_.erase(by_name_.extract(place).mapped());
    return nullptr;
  }
  std::weak_ptr<ModelTensor>& known = by_tensor_[named.tensor.unsafeGetTensorImpl()];
  std::shared_ptr<ModelTensor> record = known.lock();
  if (!record) {
    known = record = std::make_shared<ModelTensor>();
    record->tensor = named.tensor;
  }
  if (place == by_name_.end()) {
    by_name_[named.name] = entries_.emplace(entries_.end(), named.name, record);
  } else {
    place->second->second = record;
  }
  return record;
}

const ModelTensors& TensorsByName::all() {
  if (!std::exchange(changed_, false)) return all_;
  std::erase_if(by_tensor_, [](const auto& entry) { return entry.second.expired(); });
  std::unordered_set<ModelTensor*> seen;
  names_hash_ = 0;
  for (const auto& [name, record] : entries_) {
    if (seen.insert(record.get()).second) {
      record->name = name;
      all_.push_back(record);
    }
    names_hash_ = c10::get_hash(names_hash_, name, record->name);
  }
  return all_;
}

uint64_t TensorsByName::names_hash() {
  all();
  return names_hash_;
}

Descriptions TensorsByName::describe() {
  all();
  Descriptions descriptions;
  for (const auto& [name, record] : entries_) {
    descriptions.emplace_back(name,
                              name == record->name ? form_of(*record) : "tied to " + record->name);
  }
  return descriptions;
}

void Model::check_parameter(const NamedTensor& parameter) {
  if (!parameter.tensor.defined()) return;
  require(parameter.tensor.is_leaf(), "the parameter ", parameter.name, " is not a leaf tensor");
  if (!has_plain_memory(parameter.tensor)) {
    fail(DDP_ERROR_UNSUPPORTED, "the parameter ", parameter.name,
         " is not a plain, dense CPU or CUDA tensor");
  }
}

uint64_t Model::parameters_hash() {
  for (const auto& parameter : parameters.all()) {
    parameter->trained = parameter->trained || parameter->tensor.requires_grad();
  }
  return hash_of(parameters);
}

uint64_t Model::buffers_hash() { return hash_of(buffers); }

void Model::compare_across(Group& group, bool with_buffers, const std::string& settings) {
  parameters_hash();
  Writer mine;
  mine.text(settings);
  for (const auto& [name, form] : parameters.describe()) {
    mine.text(concat("the parameter ", name, " (", form, ')'));
  }
  for (const auto& [name, form] : with_buffers ? buffers.describe() : Descriptions()) {
    mine.text(concat("the buffer ", name, " (", form, ')'));
  }
  std::vector<std::string> all;
  group.run_custom("comparing DDP models", "DistributedDataParallel's comparison of the models",
                   [&](Transport& transport, Call& call) {
                     all = all_gather_bytes(transport, call, mine.bytes());
                   });

  std::vector<Reader> readers(all.begin(), all.end());
  while (!std::ranges::all_of(readers, &Reader::at_end)) {
    std::vector<std::string> lines;
    lines.reserve(readers.size());
    for (Reader& reader : readers)
      lines.push_back(reader.at_end() ? "nothing more" : reader.text());
    if (std::ranges::count(lines, lines[0]) != std::ssize(lines)) {
      throw disagreement_error("the ranks' models differ", "had", lines);
    }
  }
}

void broadcast_tensors(Group& group, const ModelTensors& tensors, int64_t root, const char* label) {
  for (const bool on_gpu : {false, true}) {
    Request request(Op::kBroadcastCoalesced);
    request.root = root;
    request.label = label;
    for (const auto& each : tensors) {
      if (!has_plain_memory(each->tensor) || each->tensor.is_cuda() != on_gpu) continue;
      request.outputs.push_back(borrow_tensor(each->tensor, Access::kWrite));
      if (!on_gpu) collapse_expanded(request.outputs.back());
    }
    if (!request.outputs.empty()) group.run(request);
  }
}

}  // namespace ddpffi
