#include "ddp/model.h"

#include <map>
#include <unordered_set>

#include "base/hash.h"
#include "base/wire.h"

namespace ddpffi {
namespace {

std::string form_of(const ModelTensor& each) {
  const ModelTensor::Form form = each.form();
  if (!form.has_plain_memory) return each.describe_layout();
  const Tensor shown = plain_tensor(nullptr, form.dtype, form.shape, form.gpu);
  if (each.trained && form.gradient_dtype != form.dtype) {
    return concat(shown.describe(), ", gradient ", dtype_name(form.gradient_dtype));
  }
  return shown.describe() + (each.is_parameter && !each.trained ? ", frozen" : "");
}

using Lines = std::vector<std::string>;

std::vector<Lines> gather_lines(Group& group, const char* description, const Lines& mine) {
  std::vector<Lines> all;
  group.run_custom("comparing DDP models", description, [&](Transport& transport, Call& call) {
    for (const auto& text : transport.all_gather_bytes(call, encode(mine))) {
      all.push_back(decode<Lines>(text));
    }
  });
  return all;
}

// Returns the tensors that all ranks have, sorted by name, since ranks may make them in any order.
ModelTensors common_tensors(Group& group, const ModelTensors& tensors) {
  std::map<std::string, std::pair<std::shared_ptr<ModelTensor>, int64_t>> holders;
  Lines mine;
  for (const auto& each : tensors) {
    holders[mine.emplace_back(concat(each->name, ' ', form_of(*each)))] = {each, 0};
  }
  for (const Lines& theirs :
       gather_lines(group, "DistributedDataParallel's comparison of caches", mine)) {
    for (const std::string& description : theirs) ++holders[description].second;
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

void TensorsByName::sort() {
  entries_.sort([](const Entry& a, const Entry& b) { return a.first < b.first; });
  changed_ = true;
  all_.clear();
}

uint64_t TensorsByName::hash() {
  all();
  Hash hash = Hash().add(names_hash_);
  for (const auto& each : all_) {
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

void TensorsByName::describe(const char* role, std::vector<std::string>& lines) {
  all();
  for (const auto& [name, record] : entries_) {
    const std::string form = name == record->name ? form_of(*record) : "tied to " + record->name;
    lines.push_back(concat("the ", role, ' ', name, " (", form, ')'));
  }
}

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
  // This brings `trained` up to date.
  parameters.hash();
  Lines mine{settings};
  parameters.describe("parameter", mine);
  if (with_buffers) buffers.describe("buffer", mine);
  const auto all = gather_lines(group, "DistributedDataParallel's comparison of the models", mine);

  const size_t longest = std::ranges::max(all, {}, &Lines::size).size();
  for (size_t index = 0; index < longest; ++index) {
    Lines lines(all.size());
    std::ranges::transform(all, lines.begin(), [&](const Lines& theirs) {
      return index < theirs.size() ? theirs[index] : "nothing more";
    });
    if (std::ranges::count(lines, lines[0]) != std::ssize(lines)) {
      throw disagreement_error("the ranks' models differ", "had", lines);
    }
  }
}

void broadcast_tensors(Group& group, const ModelTensors& tensors, int64_t root, const char* label,
                       Works* on_gpu, BufferUpdates* updates) {
  if (tensors.empty()) return;
  // The first is for CPU tensors, and the second for GPU tensors.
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
