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
  // Null removes the name.
  std::shared_ptr<ModelTensor> tensor;
  // See DDP_BUFFER_IS_CACHE.
  bool is_cache = false;
};

class TensorsByName {
 public:
  // Returns the tensor's record, or null if the name was removed.
  std::shared_ptr<ModelTensor> bind(const NamedTensor& named);
  // Null if there is none.
  ModelTensor* find(const std::string& name);
  bool shares_any_with(TensorsByName& other);
  // Each tensor once, in the order in which their names were first bound.
  const ModelTensors& all();
  // Puts the names that are bound so far in alphabetical order.
  void sort();
  // Equal on two ranks if describe() is. It also marks unfrozen parameters as `trained`.
  uint64_t hash();
  // Appends a line for each name, such as "the parameter head.weight (float32[10, 64])".
  void describe(const char* role, std::vector<std::string>& lines);

 private:
  using Entry = std::pair<std::string, std::shared_ptr<ModelTensor>>;

  std::list<Entry> entries_;
  std::unordered_map<std::string, std::list<Entry>::iterator> by_name_;
  std::unordered_map<const void*, std::weak_ptr<ModelTensor>> by_tensor_;
  bool changed_ = false;
  ModelTensors all_;
  // Covers the names, and which of them share a tensor.
  uint64_t names_hash_ = 0;
};

struct Model {
  void bind_buffer(const NamedTensor& buffer);
  // Every rank calls. Throws on all of them, naming the first tensor that differs, if any does.
  void compare_across(Group& group, bool with_buffers, const std::string& settings);
  // Every rank calls. A cache is sent only if all ranks have it with the same shape and dtype.
  void broadcast_buffers(Group& group, int64_t root, const char* label, bool caches_alike = false,
                         Works* on_gpu = nullptr, BufferUpdates* updates = nullptr);

  TensorsByName parameters;
  TensorsByName buffers;
  TensorsByName caches;
};

// Every rank calls. With `on_gpu`, the ranks must have agreed already, and the broadcast of GPU
// tensors is only started and added to it. `updates` chooses where the values are received.
void broadcast_tensors(Group& group, const ModelTensors& tensors, int64_t root, const char* label,
                       Works* on_gpu = nullptr, BufferUpdates* updates = nullptr);

}  // namespace ddpffi
