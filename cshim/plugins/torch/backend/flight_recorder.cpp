// Torch exports no function that writes to its recorder. But Gloo records each work that it is
// given, and retires it once it has run. So a Gloo group of one is given works that only wait.
#include "plugins/torch/backend/flight_recorder.h"

#include <cstdlib>
#include <future>
#include <torch/csrc/distributed/c10d/HashStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

#include "base/process.h"
#include "plugins/torch/compat/releases.h"
#include "store/backend.h"

namespace ddpffi {

struct FlightRecorderLog::Gate {
  void open(bool& flag) {
    const std::lock_guard lock(mutex);
    flag = true;
    changed.notify_all();
  }

  std::mutex mutex;
  std::condition_variable changed;
  bool is_closing = false;
};

class FlightRecorderLog::Entry final : public c10d::ProcessGroupGloo::AsyncWork {
 public:
  // Torch's analyser refuses the name of a backend that it does not know.
  Entry(std::shared_ptr<gloo::Context> context, std::shared_ptr<Gate> gate, const char* name,
        c10d::OpType type, uint64_t number, Millis timeout)
      : AsyncWork(std::move(context), {}, type, number, timeout, concat("gloo:", name).c_str()),
        gate_(std::move(gate)) {}

  const std::vector<at::Tensor> getInputTensors() override { return inputs; }
  const std::vector<at::Tensor> getOutputTensors() override { return outputs; }
  void run() override {
    std::unique_lock lock(gate_->mutex);
    gate_->changed.wait(lock, [&] { return has_ended_ || gate_->is_closing; });
  }
  void retire() { gate_->open(has_ended_); }

  std::vector<at::Tensor> inputs;
  std::vector<at::Tensor> outputs;

 private:
  const std::shared_ptr<Gate> gate_;
  bool has_ended_ = false;
};

class FlightRecorderLog::RecordingGroup final : public c10d::ProcessGroupGloo {
 public:
  explicit RecordingGroup(const c10::intrusive_ptr<Options>& options)
      : ProcessGroupGloo(c10::make_intrusive<c10d::HashStore>(), 0, 1, options) {}

  using ProcessGroupGloo::enqueue;
  const std::shared_ptr<gloo::Context>& context() const { return contexts_[0]; }
  uint64_t next_number() { return uint64_t{nextTag()} + 1; }
};

bool FlightRecorderLog::is_wanted() {
  if (DDPFFI_TORCH_RECORDS_EVERY_BACKEND) return false;
  const char* size = std::getenv("TORCH_FR_BUFFER_SIZE");
  if (size == nullptr) size = std::getenv("TORCH_NCCL_TRACE_BUFFER_SIZE");
  return size != nullptr && parse_integer(size).value_or(0) > 0;
}

FlightRecorderLog::FlightRecorderLog(const c10d::Backend& backend, const Ranks& global_ranks)
    : gate_(std::make_shared<Gate>()), generation_(fork_generation()) {
  const auto options = c10d::ProcessGroupGloo::Options::create();
  options->devices = {c10d::ProcessGroupGloo::createDeviceForInterface("lo")};
  options->threads = 1;
  options->group_name = backend.getGroupUid();
  options->global_ranks_in_group.assign(global_ranks.begin(), global_ranks.end());
  group_ = std::make_unique<RecordingGroup>(options);
  group_->setGroupUid(backend.getGroupUid());
  group_->setGroupDesc(backend.getGroupDesc());
}

FlightRecorderLog::~FlightRecorderLog() {
  if (generation_ == fork_generation()) {
    gate_->open(gate_->is_closing);
  } else {
    std::ignore = group_.release();  // Its thread stayed with the parent.
  }
}

std::function<void()> FlightRecorderLog::add(const char* name, c10d::OpType type,
                                             std::vector<at::Tensor> inputs,
                                             std::vector<at::Tensor> outputs, Millis timeout) {
  // Blank thread-local state keeps Python objects off Gloo's thread, and the profiler out of it.
  static const auto* const blank =
      std::async(std::launch::async, [] { return new at::ThreadLocalState; }).get();
  c10::intrusive_ptr<Entry> entry;
  {
    const at::ThreadLocalStateGuard unobserved(*blank);
    entry = c10::make_intrusive<Entry>(group_->context(), gate_, name, type, group_->next_number(),
                                       timeout);
  }
  entry->inputs = std::move(inputs);
  entry->outputs = std::move(outputs);
  group_->enqueue(entry);
  entry->inputs.clear();
  entry->outputs.clear();
  return [entry] { entry->retire(); };
}

}  // namespace ddpffi
