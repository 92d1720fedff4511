#include "ddp/buffer_updates.h"

#include <algorithm>

namespace ddpffi {
namespace {

// A graph that is retained at every sync must not keep the ranks' buffers apart for ever.
constexpr int kMaxSyncsWaited = 32;

std::atomic<int64_t> updates_in_process{0};

}  // namespace

BufferUpdates::Update::Update() { ++updates_in_process; }

BufferUpdates::Update::~Update() { --updates_in_process; }

bool BufferUpdates::any_in_process() { return updates_in_process > 0; }

// An expanded dimension cannot be written, so it is cut down to the one element that it repeats.
Tensor writable_values(const ModelTensor& tensor) {
  Tensor values = tensor.value(Access::kWrite);
  for (size_t axis = 0; axis < values.strides.size() && values.count > 0; ++axis) {
    if (values.strides[axis] != 0 || values.shape[axis] == 1) continue;
    values.count /= values.shape[axis];
    values.shape[axis] = 1;
    // From here on it is plain memory, since the torch tensor has the old shape.
    keep_alive(values);
    values.impl = nullptr;
  }
  return values;
}

Tensor BufferUpdates::target_for(const std::shared_ptr<ModelTensor>& buffer) {
  if (buffer->sharing() == ModelTensor::Sharing::kNobody) {
    if (!empty()) updates_.erase(buffer);
    return writable_values(*buffer);
  }
  Update& update = updates_[buffer];
  update.values = empty_like(writable_values(*buffer));
  update.is_received = false;
  ++update.syncs_waited;
  return update.values;
}

void BufferUpdates::confirm() {
  for (auto& [buffer, update] : updates_) update.is_received = true;
}

void BufferUpdates::apply(bool is_forced) {
  std::erase_if(updates_, [&](const auto& entry) {
    const auto buffer = entry.first.lock();
    const Update& update = entry.second;
    if (!buffer || !update.is_received || !buffer->form().has_plain_memory) return true;
    if (!is_forced && update.syncs_waited < kMaxSyncsWaited &&
        buffer->sharing() == ModelTensor::Sharing::kGraph) {
      return false;
    }
    const Tensor target = writable_values(*buffer);
    // A forward may have resized or converted it since.
    if (target.describe() != update.values.describe()) return true;
    if (!std::ranges::equal(bytes_of(dense_cpu_copy(target)),
                            bytes_of(dense_cpu_copy(update.values)))) {
      copy_values(target, update.values);
      buffer->note_changed();
    }
    return true;
  });
}

}  // namespace ddpffi
