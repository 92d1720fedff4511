#include "ddp/model.h"

#include <map>
#include <unordered_set>

#include "base/hash.h"
#include "base/wire.h"
#include "collective/runner.h"
#include "control/agreement.h"

namespace ddpffi {
namespace {

using Descriptions = std::vector<std::pair<std::string, std::string>>;

uint64_t hash_of(TensorsByName& tensors) {
  Hash hash;
  hash.add(tensors.names_hash());
  for (const auto& each : tensors.all()) {
    const ModelTensor::Form form = each->form();
    if (!form.has_plain_memory) {
      hash.add(each->describe_layout());
      continue;
    }
    each->trained = each->trained || (each->is_parameter && form.requires_grad);
    hash.add(form.dtype << 1 | int{form.gpu.has_value()});
    hash.add(each->trained ? form.gradient_dtype : 0);
    for (const int64_t extent : form.shape) hash.add(extent);
  }
  return hash.value();
}

std::string form_of(const ModelTensor& each) {
  const ModelTensor::Form form = each.form();
  if (!form.has_plain_memory) return each.describe_layout();
  const Tensor shown = plain_tensor(nullptr, form.dtype, form.shape, form.gpu);
  if (each.trained && form.gradient_dtype != form.dtype) {
    return concat(shown.describe(), ", gradient ", dtype_name(form.gradient_dtype));
  }
  return shown.describe() + (each.is_parameter && !each.trained ? ", frozen" : "");
}

std::vector<std::string> gather_descriptions(Group& group, const char* description,
                                             const Writer& mine) {
  std::vector<std::string> all;
  group.run_custom("comparing DDP models", description, [&](Transport& transport, Call& call) {
    all = all_gather_bytes(transport, call, mine.bytes());
  });
  return all;
}

// In the order of their names, since ranks may have made them in any order.
ModelTensors common_tensors(Group& group, const ModelTensors& tensors) {
  std::map<std::string, std::pair<std::shared_ptr<ModelTensor>, int64_t>> holders;
  Writer mine;
  for (const auto& each : tensors) {
    const std::string description = concat(each->name, ' ', form_of(*each));
    holders[description] = {each, 0};
    mine.text(description);
  }
  for (const std::string& theirs :
       gather_descriptions(group, "DistributedDataParallel's comparison of caches", mine)) {
    for (Reader reader(theirs); !reader.at_end();) ++holders[reader.text()].second;
  }
  ModelTensors common;
  for (const auto& [description, held] : holders) {
    if (held.second == group.size()) common.push_back(held.first);
  }
  return common;
}

}  // namespace

std::shared_ptr<ModelTensor> TensorsByName::bind(const NamedTensor& named) {
  auto place = by_name_.find(named.name);
  if (!named.tensor && place == by_name_.end()) return nullptr;
  changed_ = true;
  all_.clear();
  if (!named.tensor) {
    entries_.erase(by_name_.extract(place).mapped());
    return nullptr;
  }
  std::weak_ptr<ModelTensor>& known = by_tensor_[named.tensor->identity()];
  std::shared_ptr<ModelTensor> record = known.lock();
  if (!record) known = record = named.tensor;
  if (place == by_name_.end()) {
    by_name_[named.name] = entries_.emplace(entries_.end(), named.name, record);
  } else {
    place->second->second = record;
  }
  return record;
}

ModelTensor* TensorsByName::find(const std::string& name) {
  const auto place = by_name_.find(name);
  if (place == by_name_.end()) return nullptr;
  ModelTensor& record = *place->second->second;
  if (record.name.empty()) record.name = name;
  return &record;
}

bool TensorsByName::shares_any_with(TensorsByName& other) {
  all();
  return std::ranges::any_of(
      other.all(), [&](const auto& each) { return by_tensor_.contains(each->identity()); });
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
    names_hash_ = Hash().add(names_hash_).add(name).add(record->name).value();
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

uint64_t Model::parameters_hash() { return hash_of(parameters); }

uint64_t Model::buffers_hash() { return hash_of(buffers); }

uint64_t Model::caches_hash() { return hash_of(caches); }

void Model::bind_buffer(const NamedTensor& buffer) {
  (buffer.is_cache ? buffers : caches).bind({buffer.name, nullptr});
  (buffer.is_cache ? caches : buffers).bind(buffer);
}

void Model::broadcast_buffers(Group& group, int64_t root, const char* label, bool caches_alike,
                              Works* on_gpu, BufferUpdates* updates) {
  broadcast_tensors(group, buffers.all(), root, label, on_gpu, updates);
  broadcast_tensors(group, caches_alike ? caches.all() : common_tensors(group, caches.all()), root,
                    label, on_gpu, updates);
}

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
  const std::vector<std::string> all =
      gather_descriptions(group, "DistributedDataParallel's comparison of the models", mine);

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

void broadcast_tensors(Group& group, const ModelTensors& tensors, int64_t root, const char* label,
                       Works* on_gpu, BufferUpdates* updates) {
  if (tensors.empty()) return;
  // For the CPU, and for GPUs.
  std::array requests{Request(Op::kBroadcastCoalesced), Request(Op::kBroadcastCoalesced)};
  const auto add = [&](Tensor values) {
    requests[values.gpu() ? 1 : 0].outputs.push_back(std::move(values));
  };
  for (const auto& each : tensors) {
    if (!each->form().has_plain_memory) {
      std::ranges::for_each(each->sparse_parts(), add);
    } else {
      add(updates != nullptr && group.rank() != root ? updates->target_for(each)
                                                     : writable_values(*each));
    }
  }
  for (Request& request : requests) {
    request.root = root;
    request.label = label;
    if (request.outputs.empty()) continue;
    if (request.outputs[0].gpu() && on_gpu != nullptr) {
      request.agreed = true;
      on_gpu->push_back(group.start(std::move(request)));
    } else {
      group.run(request);
    }
  }
}

}  // namespace ddpffi
