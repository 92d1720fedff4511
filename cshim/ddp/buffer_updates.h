// Delays writing broadcast values to buffers whose old values an autograd graph may still need.
#pragma once

#include <map>
#include <memory>

#include "ddp/runtime.h"

namespace ddpffi {

// The tensor to write to in order to set all values of `tensor`, which has plain memory.
Tensor writable_values(const ModelTensor& tensor);

class BufferUpdates {
 public:
  // Where to receive a buffer's values: in the buffer, unless a graph or an alias uses its memory.
  Tensor target_for(const std::shared_ptr<ModelTensor>& buffer);
  // Call this once every target has received its values.
  void confirm();
  // Writes what was received to the buffers that no graph needs, or with `is_forced` to all.
  void apply(bool is_forced);
  void clear() { updates_.clear(); }
  bool empty() const { return updates_.empty(); }
  // Whether any of these objects in the process is not empty.
  static bool any_in_process();

 private:
  struct Update {
    Update();
    Update(const Update&) = delete;
    Update& operator=(const Update&) = delete;
    ~Update();

    Tensor values;
    bool is_received = false;
    int syncs_waited = 0;
  };

  std::map<std::weak_ptr<ModelTensor>, Update, std::owner_less<>> updates_;
};

}  // namespace ddpffi
