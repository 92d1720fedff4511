#include "ddp/replicas.h"

#include <bit>
#include <cmath>
#include <iomanip>

#include "base/hash.h"
#include "ddp/exchange.h"
#include "tensor/floats.h"
#include "tensor/owned.h"

namespace ddpffi {
namespace {

// Elements of each parameter in each sync.
constexpr size_t kSampled = 8;
// Each read from a GPU waits for it.
constexpr size_t kSampledOnGpu = 2;
constexpr int64_t kSyncsPerGpuSample = 128;
// Stands for NaN and the infinities.
constexpr double kNotFinite = 1e300;

// Steps of the golden ratio spread a sample over the tensor, and fill its gaps in later syncs.
int64_t sampled_element(int64_t count, int64_t sync, size_t draw) {
  const uint64_t fraction = (sync * kSampled + draw) * 0x9e3779b97f4a7c15;
  return static_cast<int64_t>(static_cast<__uint128_t>(fraction) * count >> 64);
}

std::byte* address_of(const Tensor& tensor, int64_t element) {
  int64_t offset = tensor.strides.empty() ? element : 0;
  for (size_t axis = tensor.strides.size(); axis-- > 0; element /= tensor.shape[axis]) {
    offset += element % tensor.shape[axis] * tensor.strides[axis];
  }
  return tensor.data + offset * static_cast<int64_t>(dtype_size(tensor.dtype));
}

Dtype scalar_of(Dtype dtype) { return is_complex(dtype) ? real_part(dtype) : dtype; }

// Of a complex number, one part by turns. Of other types than floats, the first bytes.
double read_element(const Tensor& tensor, int64_t element, size_t draw) {
  const Dtype scalar = scalar_of(tensor.dtype);
  std::byte* address = address_of(tensor, element);
  if (is_complex(tensor.dtype)) address += draw % 2 * dtype_size(scalar);
  uint64_t fetched = 0;
  if (tensor.gpu()) {
    const auto size = static_cast<int64_t>(std::min(dtype_size(scalar), sizeof fetched));
    copy_values(plain_tensor(&fetched, DDP_UINT8, {&size, 1}),
                plain_tensor(address, DDP_UINT8, {&size, 1}, tensor.gpu()));
    address = reinterpret_cast<std::byte*>(&fetched);
  }
  if (!is_common_float(scalar)) {
    uint32_t bits = 0;
    std::memcpy(&bits, address, std::min(dtype_size(scalar), sizeof bits));
    return bits;
  }
  const double value = load_float(address, scalar);
  // Adding zero makes the two zeros one.
  return std::isfinite(value) ? value + 0.0 : kNotFinite;
}

// "0.5 on rank 0 and rank 2, and 0.25 on rank 1". Those outside the largest camp are at fault.
std::pair<Text, Ranks> describe_camps(const std::vector<double>& values, double tolerance) {
  constexpr size_t kMostShown = 4;
  std::vector<Ranks> camps;
  for (int64_t rank = 0; rank < std::ssize(values); ++rank) {
    if (std::isinf(values[rank])) continue;
    const auto near = std::ranges::find_if(camps, [&](const Ranks& camp) {
      return std::abs(values[camp[0]] - values[rank]) <= tolerance / 2;
    });
    (near == camps.end() ? camps.emplace_back() : *near).push_back(rank);
  }
  std::ranges::sort(camps, {},
                    [](const Ranks& camp) { return std::pair(-std::ssize(camp), camp[0]); });
  Text text;
  Ranks at_fault;
  for (size_t index = 0; index < camps.size(); ++index) {
    if (index > 0) at_fault.insert(at_fault.end(), camps[index].begin(), camps[index].end());
    if (index == kMostShown) text.add(", and other values elsewhere");
    if (index >= kMostShown) continue;
    const double value = values[camps[index][0]];
    text.add(Text(index > 0 ? ", " : "",
                  value == kNotFinite ? "not finite" : concat(std::setprecision(8), value), " on ",
                  name_ranks(camps[index])));
  }
  return {text, at_fault};
}

}  // namespace

uint64_t ReplicaCheck::take_sample(const ModelTensors& parameters, int64_t sync) {
  sample_.assign(parameters.size() * kSampled, 0);
  Hash hash;
  for (size_t index = 0; index < parameters.size(); ++index) {
    ModelTensor& parameter = *parameters[index];
    const ModelTensor::Form form = parameter.form();
    if (form.count == 0 || (form.gpu && sync % kSyncsPerGpuSample != 2)) continue;
    const Tensor value = parameter.value(Access::kRead);
    for (size_t draw = 0; draw < (form.gpu ? kSampledOnGpu : kSampled); ++draw) {
      const double read = read_element(value, sampled_element(form.count, sync, draw), draw);
      sample_[index * kSampled + draw] = read;
      if (read != kNotFinite) parameter.magnitude = std::max(parameter.magnitude, std::abs(read));
      hash.add(std::bit_cast<uint64_t>(read));
    }
  }
  return hash.value();
}

// Against the parameter's magnitude, since an element near zero keeps the errors of larger days.
double ReplicaCheck::tolerance(Dtype dtype, double magnitude) const {
  const auto syncs = static_cast<double>(inexact_syncs_);
  const Dtype scalar = scalar_of(dtype);
  if (!is_common_float(scalar)) return 0;
  if (dtype_size(scalar) > 2) {
    return magnitude * 0x1p-23 * (16 + std::min(2 * syncs, 32 * std::sqrt(syncs)));
  }
  // Half types are computed in float32, so their last bit seldom differs.
  return magnitude * (scalar == DDP_FLOAT16 ? 0x1p-10 : 0x1p-7) * (2 + std::sqrt(syncs) / 4);
}

std::optional<Error> ReplicaCheck::compare(Group& group, const ModelTensors& parameters,
                                           int64_t sync, bool took_sample) {
  ++inexact_syncs_;
  const size_t count = parameters.size() * kSampled;
  // The greatest values, the least ones negated, and the parameters' magnitudes.
  std::vector<double> extremes(2 * count + parameters.size(), -HUGE_VAL);
  for (size_t place = 0; place < count && took_sample; ++place) {
    extremes[place] = sample_[place];
    extremes[count + place] = -sample_[place];
    extremes[2 * count + place / kSampled] = parameters[place / kSampled]->magnitude;
  }
  combine(group, extremes, DDP_FLOAT64, DDP_MAX);

  const auto allowed_for = [&](size_t index) {
    return tolerance(parameters[index]->form().dtype, extremes[2 * count + index]);
  };
  // One place in each parameter that differs.
  std::vector<size_t> parted;
  for (size_t index = 0; index < parameters.size(); ++index) {
    const double allowed = allowed_for(index);
    for (size_t place = index * kSampled; place < (index + 1) * kSampled; ++place) {
      if (extremes[place] + extremes[count + place] <= allowed) continue;
      parted.push_back(place);
      break;
    }
  }
  if (parted.empty()) return std::nullopt;

  const size_t first = parted[0];
  const ModelTensor& parameter = *parameters[first / kSampled];
  const auto [values, at_fault] =
      describe_camps(all_gather(group, took_sample ? sample_[first] : HUGE_VAL, kSyncLabel),
                     allowed_for(first / kSampled));
  const Text text(
      "the ranks' parameters differ at sync ", sync, ": element ",
      sampled_element(parameter.form().count, sync, first % kSampled), " of ", parameter.name,
      " is ", values,
      parted.size() > 1 ? concat(" (", parted.size(), " parameters differ in all)") : "",
      ". The usual causes are a rank that ran an extra backward, skipped an optimizer step or "
      "loaded a checkpoint, and a learning rate, loss scale or optimizer state that differs, as "
      "after a join");
  return Error(DDP_ERROR_MISMATCH, text, at_fault);
}

}  // namespace ddpffi
