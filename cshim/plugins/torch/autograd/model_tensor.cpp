// A torch parameter or buffer, as the reducer sees it.
#include <ATen/Parallel.h>
#include <ATen/Version.h>
#include <ATen/core/ivalue.h>
#include <ATen/ops/_sparse_coo_tensor_with_dims.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/zeros.h>
#include <ATen/record_function.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>

#include "base/hash.h"
#include "base/scope_exit.h"
#include "plugins/torch/autograd/hooks.h"
#include "plugins/torch/compat/releases.h"
#include "plugins/torch/tensor/aten.h"
#include "plugins/torch/tensor/dtype.h"
#include "tensor/cuda.h"

namespace ddpffi {
namespace {

bool is_strided(const at::Tensor& tensor) {
  return tensor.defined() && tensor.layout() == c10::kStrided;
}

class TorchTensor final : public ModelTensor, public std::enable_shared_from_this<TorchTensor> {
 public:
  explicit TorchTensor(at::Tensor tensor) : tensor_(std::move(tensor)) { count_users(); }

  const void* identity() const override { return tensor_.unsafeGetTensorImpl(); }
  Tensor value(Access access) const override { return borrow_tensor(tensor_, access); }

  Form form() const override {
    if (!has_plain_memory()) return {};
    return {true,
            tensor_.requires_grad(),
            dtype_of(tensor_.scalar_type()),
            dtype_of(gradient_dtype(tensor_)),
            tensor_.is_cuda() ? std::optional<int32_t>(tensor_.get_device()) : std::nullopt,
            {tensor_.sizes().data(), tensor_.sizes().size()},
            tensor_.numel(),
            tensor_.is_contiguous()};
  }

  std::vector<Tensor> sparse_parts() const override {
    std::vector<Tensor> parts;
    for (const at::Tensor& part : sparse_components()) parts.push_back(hold_tensor(part));
    return parts;
  }

  std::string describe_layout() const override {
    std::string parts;
    for (const Tensor& part : sparse_parts())
      parts += concat(parts.empty() ? "" : " and ", part.describe());
    if (parts.empty()) return "a tensor without plain memory";
    return concat(tensor_.layout(), tensor_.sizes(),
                  tensor_.is_sparse() && tensor_.is_coalesced() ? ", coalesced" : "",
                  ", stored as ", parts);
  }

  // A subclass's values are in other tensors, which the binding names, and a meta tensor has none.
  void require_copyable(const std::string& given_name) const override {
    if (!has_plain_memory() && !is_subclass() && !tensor_.is_meta() &&
        sparse_components().empty()) {
      fail(DDP_ERROR_UNSUPPORTED, given_name,
           " cannot be copied between ranks, since it is "
           "quantized, nested or on another device than the CPU or a GPU: tell DDP to ignore it");
    }
  }

  Sharing sharing() override {
    const auto [users, storage_users] = count_users();
    const bool has_alias = storage_users > fewest_storage_users_;
    // Any reference beyond the model's and ours may be a graph's that was there at every count.
    const bool may_be_saved = has_alias || users > 2 || storage_users > 1;
    if (users > fewest_users_ || (may_be_saved && backward_keeps_graph())) return Sharing::kGraph;
    return has_alias ? Sharing::kAlias : Sharing::kNobody;
  }

  void note_changed() override {
    if (!tensor_.is_inference()) tensor_.unsafeGetTensorImpl()->bump_version();
  }

  bool is_abandoned() const override {
    return tensor_.requires_grad() && live_use_count(tensor_) <= 1 + hook_->reference_count();
  }

  void check_as_parameter(const std::string& given_name) const override {
    require(tensor_.is_leaf(), "the parameter ", given_name, " is not a leaf tensor");
    require_plain_if_trained(given_name);
  }

  void report_to(const std::weak_ptr<GradientListener>& listener) override {
    listener_ = listener;
    hook_ = std::make_unique<GradientHook>(tensor_, [weak = weak_from_this()](auto* incoming) {
      if (const auto self = weak.lock()) self->on_arrival(incoming);
    });
  }

  bool awaits_gradient() const override {
    const auto listener = listener_.lock();
    return listener && hook_->awaits_gradient(*listener);
  }

  // Any Python function or hook in a graph may start a nested backward.
  bool may_await_gradient() const override {
    const auto listener = listener_.lock();
    return listener && GradientHook::is_in_unseen_backward(*listener);
  }

  uint8_t prepare_gradient(bool out_of_inputs) override {
    require_plain_if_trained(name);
    hook_->renew();
    if (out_of_inputs) return kNone;
    give_gradient_own_memory();
    const at::Tensor& gradient = tensor_.grad();
    if (!gradient.defined()) return kNone;
    if (!gradient.is_sparse()) return kDense;
    return static_cast<uint8_t>(kSparse | gradient.sparse_dim() << 2);
  }

  void end_sync(bool is_mean) override {
    is_gradient_new_ = false;
    if (const at::Tensor& gradient = tensor_.grad();
        is_mean && gradient.defined() && gradient.requires_grad()) {
      refuse_backward_through(
          gradient,
          "this gradient came from backward(create_graph=True) and was then averaged over the "
          "ranks, which autograd cannot differentiate. For this rank's own gradient with a graph, "
          "use torch.autograd.grad(loss, parameters, create_graph=True)");
    }
  }

  void remove_gradient() override { tensor_.mutable_grad().reset(); }

  GradientVersion gradient_version() const override {
    const at::Tensor& gradient = tensor_.grad();
    return {gradient.unsafeGetTensorImpl(), gradient.defined() ? gradient._version() : 0};
  }

  std::optional<Tensor> gradient(Access access) const override {
    const at::Tensor& gradient = tensor_.grad();
    if (!is_strided(gradient) || gradient._is_zerotensor()) return std::nullopt;
    return borrow_tensor(gradient, access);
  }

  Tensor make_gradient() override {
    tensor_.mutable_grad() = at::empty_like(tensor_, gradient_dtype(tensor_));
    is_gradient_new_ = true;
    return borrow_tensor(tensor_.grad(), Access::kWrite);
  }

  bool gradient_may_move() const override {
    const at::Tensor& gradient = tensor_.grad();
    if (!is_strided(gradient)) return true;
    return gradient.use_count() == 1 && !gradient.requires_grad() &&
           (gradient.storage().use_count() == 1 ||
            (incoming_ != nullptr && is_strided(*incoming_) && gradient.is_alias_of(*incoming_)));
  }

  void set_gradient(const Tensor& owning) override { tensor_.mutable_grad() = shared_aten(owning); }

  // An older gradient stays even if nothing refers to it, since a CUDA graph may hold its address.
  bool gradient_may_become_view() const override {
    return !tensor_.grad().defined() || (is_gradient_new_ && gradient_may_move());
  }

  // The view shares the storage of `flat`, because record_stream() works on no other.
  void move_gradient_to(const Tensor& flat, int64_t offset) override {
    tensor_.mutable_grad() =
        shared_aten(flat).as_strided(tensor_.sizes(), tensor_.strides(), offset).variable_data();
  }

  std::optional<Tensor> take_gradient() override {
    const at::Tensor gradient = std::exchange(tensor_.mutable_grad(), {});
    if (is_gradient_new_ && !gradient.requires_grad()) return std::nullopt;
    return hold_tensor(gradient);
  }

  void add_to_gradient(const Tensor& values) override {
    tensor_.grad().variable_data().add_(as_aten(values).to(tensor_.device()));
  }

  void make_gradient_dense() override {
    at::Tensor& gradient = tensor_.mutable_grad();
    if (gradient.defined() && gradient.is_sparse()) gradient = gradient.to_dense();
  }

  Tensor sparse_gradient(int64_t sparse_dimensions, double factor) const override {
    if (factor != 0 && tensor_.grad().defined()) {
      return hold_tensor(factor == 1 ? tensor_.grad() : tensor_.grad().mul(factor));
    }
    return hold_tensor(at::_sparse_coo_tensor_with_dims(
        sparse_dimensions, tensor_.dim() - sparse_dimensions, tensor_.sizes(),
        tensor_.options().layout(at::kSparse).dtype(gradient_dtype(tensor_))));
  }

 private:
  bool has_plain_memory() const {
    return is_strided(tensor_) && !tensor_.is_nested() && !tensor_.is_quantized() &&
           !is_subclass() && (tensor_.is_cpu() || tensor_.is_cuda());
  }

  bool is_subclass() const { return tensor_.unsafeGetTensorImpl()->is_python_dispatch(); }

  std::vector<at::Tensor> sparse_components() const {
    if (is_subclass() || !(tensor_.is_cpu() || tensor_.is_cuda())) return {};
    const c10::Layout layout = tensor_.layout();
    if (layout == c10::kSparse) return {tensor_._indices(), tensor_._values()};
    if (layout == c10::kSparseCsr || layout == c10::kSparseBsr) {
      return {tensor_.crow_indices(), tensor_.col_indices(), tensor_.values()};
    }
    if (layout == c10::kSparseCsc || layout == c10::kSparseBsc) {
      return {tensor_.ccol_indices(), tensor_.row_indices(), tensor_.values()};
    }
    return {};
  }

  // Counts references to the tensor and to its storage. The lowest counts seen are the model's own.
  std::pair<size_t, size_t> count_users() {
    const size_t users = tensor_.use_count();
    const size_t storage_users = tensor_.has_storage() ? tensor_.storage().use_count() : 0;
    fewest_users_ = std::min(fewest_users_, users);
    fewest_storage_users_ = std::min(fewest_storage_users_, storage_users);
    return {users, storage_users};
  }

  void require_plain_if_trained(const std::string& given_name) const {
    if (tensor_.requires_grad() && !has_plain_memory()) {
      fail(DDP_ERROR_UNSUPPORTED, "the parameter ", given_name,
           " is not a plain, dense CPU or CUDA tensor, so it must be frozen");
    }
  }

  // Autograd has added `incoming` to the gradient. If that is null, compiled autograd is about to.
  void on_arrival(const at::Tensor* incoming) {
    const auto listener = listener_.lock();
    if (!listener) return;
    const auto lock = listener->lock();
    if (!lock) return;
    const at::Tensor& gradient = tensor_.grad();
    Arrival arrival = Arrival::kAnnounced;
    if (incoming == nullptr) {
      made_unseen_ = made_unseen_ || !gradient.defined();
    } else {
      arrival = incoming->defined() && tensor_.requires_grad() ? Arrival::kGradient
                                                               : Arrival::kPerhapsGradient;
      if (gradient.has_storage() && incoming->has_storage() && gradient.is_alias_of(*incoming)) {
        taken_over_ = gradient.storage().getWeakStorageImpl();
        is_gradient_new_ = true;
      }
    }
    if (is_gradient_new_ && is_being_captured()) is_gradient_new_ = false;
    incoming_ = incoming;
    const ScopeExit arrived([&] { incoming_ = nullptr; });
    if (listener->on_gradient(*this, arrival)) {
      finish_at_end_of_backward(listener, incoming == nullptr);
    }
  }

  bool is_being_captured() const {
    return tensor_.is_cuda() && cuda() != nullptr && cuda()->may_be_capturing(tensor_.get_device());
  }

  // Autograd may let a gradient share memory with another gradient or an input, and gives a zero
  // gradient no memory. Sharing can be detected only once backward's own temporaries are freed.
  void give_gradient_own_memory() {
    at::Tensor& gradient = tensor_.mutable_grad();
    const auto taken = std::exchange(taken_over_, std::nullopt);
    const bool made_unseen = std::exchange(made_unseen_, false);
    if (!gradient.has_storage()) return;
    const bool is_taken = made_unseen || (taken && gradient.storage().unsafeGetStorageImpl() ==
                                                       taken->_unsafe_get_target());
    if (!is_taken) is_gradient_new_ = false;
    if (gradient._is_zerotensor()) {
      gradient = at::zeros(gradient.sizes(), gradient.options());
    } else if (is_taken && gradient.storage().use_count() > 1) {
      gradient.set_data(gradient.detach().clone());
    }
  }

  const at::Tensor tensor_;
  size_t fewest_users_ = SIZE_MAX;
  size_t fewest_storage_users_ = SIZE_MAX;
  std::weak_ptr<GradientListener> listener_;
  std::unique_ptr<GradientHook> hook_;
  const at::Tensor* incoming_ = nullptr;
  // The storage that autograd took for the gradient without copying it.
  std::optional<c10::weak_intrusive_ptr<c10::StorageImpl>> taken_over_;
  // Compiled autograd made the gradient, so it may have taken storage without our seeing it.
  bool made_unseen_ = false;
  // The gradient has got its memory since the last sync, and no CUDA graph has captured a write to
  // it.
  bool is_gradient_new_ = false;
};

}  // namespace

std::shared_ptr<ModelTensor> make_model_tensor(c10::TensorImpl* impl) {
  return std::make_shared<TorchTensor>(aten_tensor(impl));
}

uint64_t arithmetic_hash() {
  static const uint64_t instructions = Hash().add(at::get_cpu_capability()).value();
  return Hash().add(instructions).add(at::get_num_threads()).value();
}

void run_without_autograd(const std::function<void()>& body) {
  const c10::InferenceMode ordinary_tensors(false);
  const c10::AutoGradMode no_grad(false);
  body();
}

std::shared_ptr<void> start_profiler_event(const char* name,
                                           std::initializer_list<int64_t> inputs) {
  auto callbacks = at::getStepCallbacksUnlessEmpty(at::RecordScope::USER_SCOPE);
  if (!callbacks) return nullptr;
  auto event = std::make_shared<at::RecordFunction>(std::move(*callbacks));
  const std::vector<c10::IValue> values(inputs.begin(), inputs.end());
  event->before(name, c10::ArrayRef<const c10::IValue>(values.data(), values.size()));
  return event;
}

}  // namespace ddpffi
