#include "plugins/torch/gloo/context.h"

#include <ATen/ops/from_blob.h>

#include <torch/csrc/distributed/c10d/HashStore.hpp>

#include "plugins/torch/functions.h"

namespace ddpffi {
namespace {

// Gloo only sets keys and waits for them.
class GlooStoreForC10d final : public c10d::HashStore {
 public:
  using Value = std::vector<uint8_t>;
  using Keys = std::vector<std::string>;

  explicit GlooStoreForC10d(std::shared_ptr<GlooStore> store) : store_(std::move(store)) {}

  void set(const std::string& key, const Value& value) override {
    store_->set(key, {value.begin(), value.end()});
  }
  Value get(const std::string& key) override {
    const std::string value = store_->get(key);
    return {value.begin(), value.end()};
  }
  void wait(const Keys& keys) override { multiGet(keys); }
  void wait(const Keys& keys, const Millis& /*timeout*/) override { multiGet(keys); }
  std::vector<Value> multiGet(const Keys& keys) override {
    std::vector<Value> values;
    values.reserve(keys.size());
    for (const std::string& key : keys) values.push_back(get(key));
    return values;
  }
  // This makes Gloo use only the methods above.
  bool hasExtendedApi() const override { return false; }

 private:
  const std::shared_ptr<GlooStore> store_;
};

class TorchGlooTransfer final : public GlooTransfer {
 public:
  explicit TorchGlooTransfer(c10::intrusive_ptr<c10d::Work> work) : work_(std::move(work)) {}

  bool wait(Millis timeout) override { return work_->wait(timeout); }
  void wake() override { work_->abort(); }

 private:
  const c10::intrusive_ptr<c10d::Work> work_;
};

}  // namespace

at::Tensor wrap_for_gloo(Bytes bytes, at::ScalarType type) {
  // Gloo takes a null pointer for a missing buffer.
  static std::max_align_t nothing;
  return at::from_blob(bytes.empty() ? static_cast<void*>(&nothing) : bytes.data(),
                       {static_cast<int64_t>(bytes.size() / c10::elementSize(type))},
                       at::TensorOptions(type));
}

TorchGlooContext::TorchGlooContext(const GlooSetup& setup, Devices devices, int threads) {
  auto options = c10d::ProcessGroupGloo::Options::create(setup.timeout);
  options->devices = std::move(devices);
  options->threads = threads;
  backend_ = c10::make_intrusive<c10d::ProcessGroupGloo>(
      c10::make_intrusive<GlooStoreForC10d>(setup.store), setup.rank, setup.size, options);
}

std::unique_ptr<GlooTransfer> TorchGlooContext::post(bool is_send, int64_t peer, int32_t slot,
                                                     Bytes data) {
  // Hide these internal calls from Python's dispatch modes and from the profiler.
  const c10::impl::ExcludeDispatchKeyGuard no_modes(c10::python_ks);
  const at::DisableRecordFunctionGuard no_events;
  return std::make_unique<TorchGlooTransfer>(post_work(is_send, peer, slot, data));
}

c10::intrusive_ptr<c10d::Work> TorchGlooContext::post_work(bool is_send, int64_t peer, int32_t slot,
                                                           Bytes data) {
  std::vector tensors{wrap_for_gloo(data)};
  if (is_send) return backend_->send(tensors, static_cast<int>(peer), slot);
  if (peer == DDP_ANY_SOURCE) return backend_->recvAnysource(tensors, slot);
  return backend_->recv(tensors, static_cast<int>(peer), slot);
}

std::unique_ptr<GlooContext> connect_gloo(const GlooSetup& setup) {
  return std::make_unique<TorchGlooContext>(
      setup,
      TorchGlooContext::Devices{c10d::ProcessGroupGloo::createDeviceForHostname(setup.address)}, 0);
}

}  // namespace ddpffi
