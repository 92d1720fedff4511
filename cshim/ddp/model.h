// A model as the reducer knows it: named parameters and buffers.
#pragma once

#include <list>
#include <unordered_map>

#include "ddp/buffer_updates.h"
#include "group/group.h"

namespace ddpffi {

using ModelTensors = std::vector<std::shared_ptr<ModelTensor>>;
using Works = std::vector<std::shared_ptr<Work>>;

struct NamedTensor {
  std::string name;
  // Null to forget the name.
  std::shared_ptr<ModelTensor> tensor;
  // See DDP_BUFFER_IS_CACHE.
  bool is_cache = false;
};

class TensorsByName {
 public:
  // Returns the tensor's record, or null if the name was forgotten.
  std::shared_ptr<ModelTensor> bind(const NamedTensor& named);
  // Null if there is none.
  ModelTensor* find(const std::string& name);
  bool shares_any_with(TensorsByName& other);
  // Each tensor once, in the order in which their names were first bound.
  const ModelTensors& all();
  // Of the names, and of which of them share a tensor.
  uint64_t names_hash();
  // For each name: "head.weight" and "float32[10, 64]".
  std::vector<std::pair<std::string, std::string>> describe();

 private:
  using Entry = std::pair<std::string, std::shared_ptr<ModelTensor>>;

  std::list<Entry> entries_;
  std::unordered_map<std::string, std::list<Entry>::iterator> by_name_;
  std::unordered_map<const void*, std::weak_ptr<ModelTensor>> by_tensor_;
  bool changed_ = false;
  ModelTensors all_;
  uint64_t names_hash_ = 0;
};

struct Model {
  // Equal on two ranks if describe() is. Also notes which parameters have been unfrozen.
  uint64_t parameters_hash();
  uint64_t buffers_hash();
  uint64_t caches_hash();
  void bind_buffer(const NamedTensor& buffer);
  // Every rank calls. Throws on all of them, naming the first tensor that differs, if any does.
  void compare_across(Group& group, bool with_buffers, const std::string& settings);
  // Every rank calls. Of the caches, only those that all ranks have in one form are sent.
  void broadcast_buffers(Group& group, int64_t root, const char* label, bool caches_alike = false,
                         Works* on_gpu = nullptr, BufferUpdates* updates = nullptr);

  TensorsByName parameters;
  TensorsByName buffers;
  TensorsByName caches;
};

// Every rank calls. With `on_gpu`, the ranks have agreed already, and a GPU's part is only started.
// With `updates`, that chooses where the values are received.
void broadcast_tensors(Group& group, const ModelTensors& tensors, int64_t root, const char* label,
                       Works* on_gpu = nullptr, BufferUpdates* updates = nullptr);

}  // namespace ddpffi
