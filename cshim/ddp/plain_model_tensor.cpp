#include "ddp/plain_model_tensor.h"

#include <algorithm>
#include <cstring>

#include "base/hash.h"
#include "tensor/floats.h"
#include "tensor/layout.h"
#include "tensor/overlap.h"

namespace ddpffi {
namespace {

// Fletcher's sums in several lanes, which compile to vector additions and keep up with memory.
class Checksum {
 public:
  // Also copies the bytes to `copy`, unless that is null, which then costs no second pass.
  static uint64_t of(Bytes bytes, std::byte* copy) {
    Checksum sum;
    const size_t whole = bytes.size() / sizeof(Line) * sizeof(Line);
    for (size_t offset = 0; offset < whole; offset += sizeof(Line)) {
      __builtin_prefetch(bytes.data() + std::min(offset + kPrefetched, whole));
      sum.add(&bytes[offset]);
      if (copy != nullptr) std::memcpy(copy + offset, &bytes[offset], sizeof(Line));
    }
    Line rest{};
    std::ranges::copy(bytes.subspan(whole), reinterpret_cast<std::byte*>(rest.data()));
    if (copy != nullptr) std::ranges::copy(bytes.subspan(whole), copy + whole);
    Hash hash;
    for (size_t lane = 0; lane < kLanes; ++lane) {
      hash.add(sum.sums_[lane]).add(sum.sums_of_sums_[lane]).add(rest[lane]);
    }
    return hash.value();
  }

 private:
  static constexpr size_t kLanes = 8;
  static constexpr size_t kPrefetched = 2048;
  using Line = std::array<uint64_t, kLanes>;

  void add(const std::byte* line) {
#pragma GCC unroll 8
    for (size_t lane = 0; lane < kLanes; ++lane) {
      uint64_t word = 0;
      std::memcpy(&word, line + lane * sizeof word, sizeof word);
      // Otherwise changes of the highest bit, which is a sign, would cancel in pairs.
      sums_[lane] += word ^ word >> 32;
      sums_of_sums_[lane] += sums_[lane];
    }
  }

  Line sums_{};
  Line sums_of_sums_{};
};

}  // namespace

PlainModelTensor::PlainModelTensor(Tensor value) : value_(std::move(value)) {
  if (value_.gpu()) {
    fail(DDP_ERROR_UNSUPPORTED, "a model in plain memory must be on the CPU");
  }
}

ModelTensor::Form PlainModelTensor::form() const {
  return {.has_plain_memory = true,
          .requires_grad = true,
          .dtype = value_.dtype,
          .gradient_dtype = value_.dtype,
          .shape = value_.shape,
          .count = value_.count,
          .is_row_major = value_.strides.empty()};
}

void PlainModelTensor::check_as_parameter(const std::string& given_name) const {
  if (!is_common_float(value_.dtype) && !is_complex(value_.dtype)) {
    fail(DDP_ERROR_UNSUPPORTED, "the parameter ", given_name, " is ", value_.describe(),
         ", which cannot be trained: make it a buffer");
  }
}

void PlainModelTensor::place_gradient(Tensor gradient) {
  require(!gradient.read_only, "the gradient of ", name, " is read-only");
  if (gradient.dtype != value_.dtype || gradient.device_type != value_.device_type ||
      !std::ranges::equal(gradient.shape, value_.shape)) {
    fail(DDP_ERROR_INVALID_ARGUMENT, "the gradient of ", name, " must be ", value_.describe(),
         ", but is ", gradient.describe());
  }
  require(!elements_overlap(std::array{gradient, value_}), "the gradient of ", name,
          " overlaps itself or its parameter");
  gradient_ = std::move(gradient);
  is_ready_ = has_result_ = false;
}

const Tensor& PlainModelTensor::placed_gradient() const {
  if (!gradient_) {
    fail(DDP_ERROR_INVALID_ARGUMENT, "the parameter ", name,
         " has no memory for its gradient: call DDP_set_gradient");
  }
  return *gradient_;
}

void PlainModelTensor::mark_ready() {
  placed_gradient();
  is_ready_ = true;
}

// The runtime can write to its memory without telling us, so the version is a checksum.
ModelTensor::GradientVersion PlainModelTensor::gradient_version() const {
  if (!is_ready_) return {};
  return {this, static_cast<int64_t>(
                    Checksum::of(Dense(placed_gradient(), Dense::kValues).bytes(), nullptr))};
}

ModelTensor::GradientVersion PlainModelTensor::copy_gradient(const Tensor& dense) const {
  if (!is_ready_ || placed_gradient().count != dense.count ||
      placed_gradient().dtype != dense.dtype) {
    return ModelTensor::copy_gradient(dense);
  }
  return {this, static_cast<int64_t>(
                    Checksum::of(Dense(placed_gradient(), Dense::kValues).bytes(), dense.data))};
}

uint8_t PlainModelTensor::prepare_gradient(bool out_of_inputs) {
  placed_gradient();
  return is_ready_ && !out_of_inputs ? kDense : kNone;
}

Tensor PlainModelTensor::make_gradient() {
  mark_ready();
  return placed_gradient();
}

Tensor PlainModelTensor::sparse_gradient(int64_t /*sparse_dimensions*/, double /*factor*/) const {
  fail(DDP_ERROR_UNSUPPORTED, "another rank's gradient of ", name,
       " is sparse, which plain memory cannot hold");
}

}  // namespace ddpffi
