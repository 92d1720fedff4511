// A model as the reducer knows it: named parameters and buffers.
#pragma once

#include <list>
#include <unordered_map>

#include "group/group.h"
#include "torch/autograd.h"

namespace ddpffi {

class Bucket;

// A parameter or a buffer, however many names it has.
struct ModelTensor {
  c10::ScalarType gradient_type() const;
  // After autograd has added `incoming` to the gradient.
  void note_arrival(const at::Tensor& incoming);
  // Autograd may give several gradients, or an input's, one memory, and a gradient of zeros none.
  // Call this before writing to it, once backward's own temporaries have gone.
  void give_gradient_own_memory();

  at::Tensor tensor;
  // The first of its names.
  std::string name;

  // The rest is for parameters.
  std::unique_ptr<GradientHook> hook;
  // Stays true once it has required grad, so that freezing it by turns moves no buckets.
  bool trained = false;
  Bucket* bucket = nullptr;
  size_t slot = 0;
  // Memory that autograd made the gradient's without copying it.
  std::optional<c10::weak_intrusive_ptr<c10::StorageImpl>> taken_over;
};

using ModelTensors = std::vector<std::shared_ptr<ModelTensor>>;

struct NamedTensor {
  std::string name;
  // Undefined to forget the name.
  at::Tensor tensor;
};

class TensorsByName {
 public:
  // Returns the tensor's record, or null if the name was forgotten.
  std::shared_ptr<ModelTensor> bind(const NamedTensor& named);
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
  std::unordered_map<c10::TensorImpl*, std::weak_ptr<ModelTensor>> by_tensor_;
  bool changed_ = false;
  ModelTensors all_;
  uint64_t names_hash_ = 0;
};

struct Model {
  // Throws for a tensor that cannot be a parameter.
  static void check_parameter(const NamedTensor& parameter);

  // Equal on two ranks if describe() is. Also notes which parameters have been unfrozen.
  uint64_t parameters_hash();
  uint64_t buffers_hash();
  // Every rank calls. Throws on all of them, naming the first tensor that differs, if any does.
  void compare_across(Group& group, bool with_buffers, const std::string& settings);

  TensorsByName parameters;
  TensorsByName buffers;
};

// Every rank calls. Does not count as a change for autograd, which may have saved a buffer for a
// second backward.
void broadcast_tensors(Group& group, const ModelTensors& tensors, int64_t root, const char* label);

}  // namespace ddpffi
