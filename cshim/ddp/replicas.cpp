#include "ddp/replicas.h"

#include <bit>
#include <cmath>
#include <fstream>
#include <iomanip>

#include "base/hash.h"
#include "ddp/exchange.h"
#include "tensor/floats.h"
#include "tensor/owned.h"

namespace ddpffi {
namespace {

// Each read from a GPU waits for it. Two syncs in a row show how far a step moves an element.
constexpr size_t kSampledOnGpu = 2;
constexpr int64_t kSyncsPerGpuSample = 128;
// Stands for NaN and the infinities.
constexpr double kNotFinite = 1e300;

// Steps of the golden ratio spread the draws over the tensor, and later ones fill the gaps.
int64_t sampled_element(int64_t count, uint64_t draw) {
  const uint64_t fraction = draw * 0x9e3779b97f4a7c15;
  return static_cast<int64_t>(static_cast<__uint128_t>(fraction) * count >> 64);
}

std::byte* address_of(const Tensor& tensor, int64_t element) {
  int64_t offset = tensor.strides.empty() ? element : 0;
  for (size_t axis = tensor.strides.size(); axis-- > 0; element /= tensor.shape[axis]) {
    offset += element % tensor.shape[axis] * tensor.strides[axis];
  }
  return tensor.data + offset * static_cast<int64_t>(dtype_size(tensor.dtype));
}

// Reads the two parts of a complex number in alternate draws, and the first bytes of a non-float.
double read_element(const Tensor& tensor, int64_t element, size_t draw) {
  const Dtype scalar = real_part(tensor.dtype);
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
  // Adding zero turns -0.0 into 0.0.
  return std::isfinite(value) ? value + 0.0 : kNotFinite;
}

// "0.5 on rank 0 and rank 2, and 0.25 on rank 1". Ranks outside the largest cluster are at fault.
std::pair<Text, Ranks> describe_clusters(const std::vector<double>& values, double tolerance) {
  constexpr size_t kMaxShown = 4;
  std::vector<Ranks> clusters;
  for (int64_t rank = 0; rank < std::ssize(values); ++rank) {
    if (std::isinf(values[rank])) continue;
    const auto near = std::ranges::find_if(clusters, [&](const Ranks& cluster) {
      return std::abs(values[cluster[0]] - values[rank]) <= tolerance / 2;
    });
    (near == clusters.end() ? clusters.emplace_back() : *near).push_back(rank);
  }
  std::ranges::sort(clusters, {}, [](const Ranks& cluster) {
    return std::pair(-std::ssize(cluster), cluster[0]);
  });
  Text text;
  Ranks at_fault;
  for (size_t index = 0; index < clusters.size(); ++index) {
    if (index > 0) at_fault.insert(at_fault.end(), clusters[index].begin(), clusters[index].end());
    if (index == kMaxShown) text.add(", and other values elsewhere");
    if (index >= kMaxShown) continue;
    const double value = values[clusters[index][0]];
    text.add(Text(index > 0 ? ", " : "",
                  value == kNotFinite ? "not finite" : concat(std::setprecision(8), value), " on ",
                  name_ranks(clusters[index])));
  }
  return {text, at_fault};
}

// A number that belongs to one element of a parameter.
struct Reading {
  double value = 0;
  int64_t element = 0;
};

// Both are dense, and on the CPU.
Reading widest_difference(const Tensor& mine, const Tensor& other) {
  Reading widest;
  if (std::ranges::equal(bytes_of(mine), bytes_of(other))) return widest;
  for (int64_t element = 0; element < mine.count; ++element) {
    for (size_t part = 0; part < (is_complex(mine.dtype) ? 2 : 1); ++part) {
      const double size =
          std::abs(read_element(mine, element, part) - read_element(other, element, part));
      if (size > widest.value) widest = {size, element};
    }
  }
  return widest;
}

}  // namespace

// Math libraries choose their kernels by the processor's model, or by these variables.
uint64_t arithmetic_hash() {
  static const uint64_t processor = [] {
    Hash hash;
    std::ifstream facts("/proc/cpuinfo");
    for (std::string line; std::getline(facts, line) && !line.empty();) {
      if (line.starts_with("model") || line.starts_with("flags") || line.starts_with("CPU part"))
        hash.add(line);
    }
    for (const char* name : {"MKL_CBWR", "MKL_ENABLE_INSTRUCTIONS", "ONEDNN_MAX_CPU_ISA",
                             "OPENBLAS_CORETYPE", "NPY_DISABLE_CPU_FEATURES"}) {
      if (const char* value = std::getenv(name)) hash.add(name).add(value);
    }
    return hash.value();
  }();
  const TorchPlugin* torch = loaded_torch_plugin;
  return processor + (torch != nullptr ? torch->arithmetic_hash() : 0);
}

uint64_t ReplicaCheck::take_sample(const ModelTensors& parameters, int64_t sync) {
  records_.resize(parameters.size());
  Hash hash;
  for (size_t index = 0; index < parameters.size(); ++index) {
    const ModelTensor::Form form = parameters[index]->form();
    Record& record = records_[index];
    if (parameters[index]->is_new) record = {};
    if (first_inexact_sync_) record.squared_steps += record.squared_step;
    record.recent_squared_steps +=
        record.squared_step - record.recent_squared_steps / kInexactSyncsPerBroadcast;
    const int64_t phase = sync % kSyncsPerGpuSample;
    if (form.count == 0 || (form.gpu && phase != 1 && phase != 2)) continue;

    // Half of the elements were read in the last sync too.
    const size_t count = form.gpu ? kSampledOnGpu : kSampled;
    const size_t repeated = form.gpu ? count : count / 2;
    const auto first_draw =
        static_cast<uint64_t>(form.gpu ? sync / kSyncsPerGpuSample : sync) * repeated;
    const Tensor value = parameters[index]->value(Access::kRead);
    double step = 0;
    for (size_t draw = 0; draw < count; ++draw) {
      const int64_t element = sampled_element(form.count, first_draw + draw);
      const double read = read_element(value, element, draw);
      if (const size_t before = draw + count - repeated;
          before < count && record.sync == sync - 1 && record.sync > 0 &&
          record.elements[before] == element) {
        step = std::max(step, std::abs(read - record.values[before]));
      }
      record.elements[draw] = element;
      record.values[draw] = read;
      if (read != kNotFinite) record.magnitude = std::max(record.magnitude, std::abs(read));
      // On a GPU, the first of the two syncs only prepares the second.
      if (!form.gpu || phase == 2) hash.add(std::bit_cast<uint64_t>(read));
    }
    record.sync = sync;
    if (step < kNotFinite / 2) record.squared_step = step * step;
  }
  return hash.value();
}

// Puts the element in which the ranks differ most into the sample of each new parameter. Returns
// which parameters are new on any rank.
std::vector<uint8_t> ReplicaCheck::sample_widest_differences(Group& group,
                                                             const ModelTensors& parameters,
                                                             const SyncInfo& info) {
  std::vector<uint8_t> is_new(parameters.size());
  if (!info.has_new_parameters) return is_new;
  std::ranges::transform(parameters, is_new.begin(), &ModelTensor::is_new);
  combine(group, is_new, DDP_UINT8, DDP_BOR);
  for (size_t index = 0; index < parameters.size(); ++index) {
    if (is_new[index] == 0 || parameters[index]->form().count == 0) continue;
    const Tensor mine = dense_cpu_copy(parameters[index]->value(Access::kRead));
    Request broadcast(Op::kBroadcast);
    broadcast.outputs.push_back(dense_cpu_copy(mine));
    broadcast.root = info.leader;
    broadcast.label = kSyncLabel;
    group.run(broadcast);
    const Reading own =
        info.took_sample ? widest_difference(mine, broadcast.outputs[0]) : Reading();
    const int64_t element =
        std::ranges::max(all_gather(group, own, kSyncLabel), {}, &Reading::value).element;
    Record& record = records_[index];
    for (size_t draw = 0; draw < 2; ++draw) {
      record.elements[draw] = element;
      record.values[draw] = read_element(mine, element, draw);
    }
    record.sync = info.sync;
  }
  return is_new;
}

// The tolerance scales with the parameter's magnitude, since an element near zero keeps the errors
// that it had while it was larger. `travel` is the root of the sum of the squared steps.
double ReplicaCheck::tolerance(const ModelTensor::Form& form, double magnitude, double travel,
                               const SyncInfo& info) const {
  const Dtype scalar = real_part(form.dtype);
  if (!is_common_float(scalar)) return 0;
  const int64_t unseen = form.gpu ? std::min(info.sync - 1, kSyncsPerGpuSample) : 1;
  const auto syncs =
      static_cast<double>(info.sync - first_inexact_sync_.value_or(info.sync) + unseen);
  const bool differs = info.arithmetic_differs || form.gpu;
  // An optimizer may compute its step in a half type, as Muon does, so its errors scale with the
  // step.
  const double of_steps = differs ? travel / 16 : 0;
  if (dtype_size(scalar) > 2) {
    return of_steps + magnitude * 0x1p-23 * (16 + std::min(2 * syncs, 32 * std::sqrt(syncs)));
  }
  // Half types are computed in float32. Their last bit seldom differs, unless one rank's kernel
  // rounds twice where another's rounds once.
  const double last_bits =
      2 + (differs ? std::min(2 * syncs, 4 * std::sqrt(syncs)) : std::sqrt(syncs) / 4);
  return of_steps + magnitude * (scalar == DDP_FLOAT16 ? 0x1p-10 : 0x1p-7) * last_bits;
}

std::optional<Error> ReplicaCheck::compare(Group& group, const ModelTensors& parameters,
                                           const SyncInfo& info) {
  records_.resize(parameters.size());
  const std::vector<uint8_t> is_new = sample_widest_differences(group, parameters, info);
  // For each parameter, the greatest of each of these over the ranks.
  struct Extremes {
    std::array<double, kSampled> value;
    std::array<double, kSampled> negated;
    double magnitude;
    double squared_steps;
    double recent_squared_steps;
  };
  std::vector<double> numbers(parameters.size() * sizeof(Extremes) / sizeof(double), -HUGE_VAL);
  for (size_t index = 0; index < parameters.size() && info.took_sample; ++index) {
    const Record& record = records_[index];
    const bool is_gpu = parameters[index]->form().gpu.has_value();
    const bool is_due = !is_gpu || is_new[index] != 0 || info.sync % kSyncsPerGpuSample == 2;
    if (record.sync != info.sync || !is_due) continue;
    const int64_t unseen = is_gpu ? std::min(info.sync - 1, kSyncsPerGpuSample) : 1;
    Extremes mine{record.values,
                  {},
                  record.magnitude,
                  record.squared_steps + record.squared_step * static_cast<double>(unseen),
                  record.recent_squared_steps + record.squared_step};
    std::ranges::transform(record.values, mine.negated.begin(), std::negate());
    std::memcpy(&numbers[index * sizeof mine / sizeof(double)], &mine, sizeof mine);
  }
  combine(group, numbers, DDP_FLOAT64, DDP_MAX);

  struct Divergence {
    size_t index;
    size_t draw;
    double allowed;
  };
  std::vector<Divergence> diverged;
  bool is_inexact = false;
  for (size_t index = 0; index < parameters.size(); ++index) {
    Extremes all{};
    std::memcpy(&all, &numbers[index * sizeof all / sizeof(double)], sizeof all);
    if (all.magnitude < 0) continue;
    // Muon can amplify one differing bit to several steps. The broadcast of the parameters keeps
    // such errors from adding up.
    const double amplified = info.arithmetic_differs ? std::sqrt(all.recent_squared_steps) : 0;
    const double allowed = amplified + tolerance(parameters[index]->form(), all.magnitude,
                                                 std::sqrt(all.squared_steps), info);
    for (size_t draw = 0; draw < kSampled; ++draw) {
      const double spread = all.value[draw] + all.negated[draw];
      is_inexact = is_inexact || spread > 0;
      if (spread <= allowed) continue;
      diverged.push_back({index, draw, allowed});
      break;
    }
  }
  if (diverged.empty()) {
    if (is_inexact && !first_inexact_sync_) first_inexact_sync_ = info.sync;
    return std::nullopt;
  }

  const auto [index, draw, allowed] = diverged[0];
  const auto samples =
      all_gather(group,
                 Reading{info.took_sample ? records_[index].values[draw] : HUGE_VAL,
                         records_[index].elements[draw]},
                 kSyncLabel);
  std::vector<double> values(samples.size());
  std::ranges::transform(samples, values.begin(), &Reading::value);
  const auto [described, at_fault] = describe_clusters(values, allowed);
  const Text text(
      "the ranks' parameters differ at sync ", info.sync, ": element ",
      samples[info.leader].element, " of ", parameters[index]->name, " is ", described,
      diverged.size() > 1 ? concat(" (", diverged.size(), " parameters differ in all)") : "",
      is_new[index] != 0
          ? ". It was replaced or added after the model was wrapped: give it the same values on "
            "all ranks, or wrap the model again to copy rank 0's"
          : ". The usual causes are a rank that ran an extra backward, skipped an optimizer step "
            "or loaded a checkpoint, and a learning rate, loss scale or optimizer state that "
            "differs");
  return Error(DDP_ERROR_MISMATCH, text, at_fault);
}

}  // namespace ddpffi
