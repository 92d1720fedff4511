#include "plugins/torch/cuda/c10d_calls.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

namespace ddpffi {
namespace {

// Every call passes this dispatch key, just before the key of its device.
constexpr auto kLastKey = c10::DispatchKey::BackendSelect;

class C10dCallRouter final : public c10::OperatorKernel {
 public:
  C10dCallRouter(c10::DeviceType device, const char* name, Cuda::Issuer issuer)
      : device_(device), name_(name), issuer_(issuer) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                  torch::jit::Stack* stack) {
    const auto call = [&] {
      op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kLastKey),
                         stack);
    };
    const bool is_routed =
        keys.has(c10::computeDispatchKey(std::nullopt, std::nullopt, device_)) &&
        std::ranges::any_of(torch::jit::last(*stack, op.schema().arguments().size()),
                            [&](const c10::IValue& argument) { return has_backend(argument); });
    is_routed ? issuer_(call) : call();
  }

 private:
  bool has_backend(const c10::IValue& argument) const {
    using Group = c10::intrusive_ptr<c10d::ProcessGroup>;
    if (!argument.isCustomClass() || argument.type() != c10::getCustomClassType<Group>()) {
      return false;
    }
    const Group group = argument.toCustomClass<c10d::ProcessGroup>();
    return std::ranges::count(group->getDeviceTypes(), device_, &c10::Device::type) > 0 &&
           group->getBackend(device_)->getBackendName().find(name_) != std::string::npos;
  }

  const c10::DeviceType device_;
  const char* name_;
  const Cuda::Issuer issuer_;
};

}  // namespace

void route_c10d_calls(c10::DeviceType device, const char* name, Cuda::Issuer issuer) {
  // Never destroyed, since that would unregister the kernels.
  static auto* const library =
      new torch::Library(torch::Library::IMPL, "c10d", kLastKey, __FILE__, __LINE__);
  for (const c10::OperatorName& op : c10::Dispatcher::singleton().getAllOpNames()) {
    if (!op.name.starts_with("c10d::")) continue;
    library->impl(c10::toString(op).c_str(),
                  torch::CppFunction::makeFromBoxedFunctor(
                      std::make_unique<C10dCallRouter>(device, name, issuer)));
  }
}

}  // namespace ddpffi
