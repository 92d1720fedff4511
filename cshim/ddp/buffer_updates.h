// Rank 0's values for buffers that an autograd graph may still need as they are.
#pragma once

#include <map>
#include <memory>

#include "ddp/host.h"

namespace ddpffi {

// The tensor to write to in order to set all values of `tensor`, which has plain memory.
Tensor writable_values(const ModelTensor& tensor);

class BufferUpdates {
 public:
  // Where this rank should receive a buffer's values: in place, unless someone else uses it.
  Tensor target_for(const std::shared_ptr<ModelTensor>& buffer);
  // Once all of those have been received.
  void confirm();
  // Writes what was received to the buffers that no graph needs, or with `is_forced` to all.
  void apply(bool is_forced);
  void clear() { updates_.clear(); }
  bool empty() const { return updates_.empty(); }

 private:
  struct Update {
    Tensor values;
    bool is_received = false;
    int syncs_waited = 0;
  };

  std::map<std::weak_ptr<ModelTensor>, Update, std::owner_less<>> updates_;
};

}  // namespace ddpffi
