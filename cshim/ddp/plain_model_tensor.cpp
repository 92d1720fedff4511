#include "ddp/plain_model_tensor.h"

#include <algorithm>
#include <cstring>

#include "base/hash.h"
#include "tensor/floats.h"
#include "tensor/layout.h"

namespace ddpffi {
namespace {

// Fletcher's sums in several lanes, which compile to vector additions and keep up with memory.
uint64_t checksum(Bytes bytes) {
  constexpr size_t kLanes = 8;
  std::array<uint64_t, kLanes> sums{};
  std::array<uint64_t, kLanes> sums_of_sums{};
  for (; bytes.size() >= sizeof sums; bytes = bytes.subspan(sizeof sums)) {
#pragma GCC unroll 8
    for (size_t lane = 0; lane < kLanes; ++lane) {
      uint64_t word = 0;
      std::memcpy(&word, &bytes[lane * sizeof word], sizeof word);
      // Otherwise changes of the highest bit, which is a sign, would cancel in pairs.
      sums[lane] += word ^ word >> 32;
      sums_of_sums[lane] += sums[lane];
    }
  }
  Hash hash;
  for (size_t lane = 0; lane < kLanes; ++lane) hash.add(sums[lane]).add(sums_of_sums[lane]);
  return hash.add({reinterpret_cast<const char*>(bytes.data()), bytes.size()}).value();
}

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

// The runtime can write to its memory without a word, so only the values can tell.
ModelTensor::GradientVersion PlainModelTensor::gradient_version() const {
  if (!is_ready_) return {};
  return {this, static_cast<int64_t>(checksum(Dense(placed_gradient(), Dense::kValues).bytes()))};
}

uint8_t PlainModelTensor::prepare_gradient(bool joined) {
  placed_gradient();
  return is_ready_ && !joined ? kDense : kNone;
}

Tensor PlainModelTensor::make_gradient() {
  mark_ready();
  return placed_gradient();
}

Tensor PlainModelTensor::sparse_gradient(int64_t /*sparse_dimensions*/, bool /*joined*/) const {
  fail(DDP_ERROR_UNSUPPORTED, "another rank's gradient of ", name,
       " is sparse, which plain memory cannot hold");
}

}  // namespace ddpffi
