// Runs the code that serves CUDA tensors with no GPU: on CPU tensors, with c10d's Gloo backend in
// NCCL's place. Each result must equal that of the same request on an ordinary group.
#include <ATen/ATen.h>

#include <iostream>
#include <torch/csrc/distributed/c10d/HashStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

#include "abi/handles.h"
#include "collective/runner.h"
#include "group/formation.h"
#include "torch/aten.h"
#include "torch/gpu_collectives.h"

using namespace ddpffi;

namespace {

enum Layout : uint8_t { kDense, kStrided, kConjugated, kPlainMemory };

struct Case {
  Op op;
  at::ScalarType type;
  int32_t reduce_op;
  Layout layout;
  // Uneven parts, some of them empty; or replicas; or mixed dtypes.
  bool irregular;
};

// A request over tensors of small whole numbers, the same ones whenever it is made.
class Example {
 public:
  Example(const Case& of, int64_t rank, int64_t size) : request(of.op), case_(of), seed_(rank) {
    request.reduce_op = of.reduce_op;
    request.premul_factor = static_cast<double>(rank + 1);
    request.root = request.has_root() ? size - 1 : 0;
    request.timeout = kDefaultTimeout;
    const auto rows = [&](int64_t from, int64_t to) {
      return of.irregular ? (from + 2 * to) % 4 : 2;
    };
    const bool is_root = rank == request.root;
    const auto each = [&](Tensors& list, const auto& rows_of) {
      for (int64_t peer = 0; peer < size; ++peer) add(list, rows_of(peer));
    };
    switch (of.op) {
      case Op::kAllReduceCoalesced:
      case Op::kBroadcastCoalesced:
        request.buffer_size = of.op == Op::kBroadcastCoalesced ? 64 : 0;
        for (const int64_t count : {1, 0, 9, 2}) {
          add(request.outputs, count);
          if (of.irregular) add(request.outputs, 1, request.reduces() ? at::kDouble : at::kByte);
        }
        break;
      case Op::kAllGather:
      case Op::kGather:
        add(request.inputs, rows(rank, 0));
        if (of.op == Op::kAllGather || is_root) {
          each(request.outputs, [&](int64_t peer) { return rows(peer, 0); });
        }
        break;
      case Op::kReduceScatter:
      case Op::kScatter:
        add(request.outputs, rows(rank, 0));
        if (of.op == Op::kReduceScatter || is_root) {
          each(request.inputs, [&](int64_t peer) { return rows(peer, 0); });
        }
        break;
      case Op::kAllGatherIntoTensor:
      case Op::kReduceScatterTensor: {
        const bool gathers = of.op == Op::kAllGatherIntoTensor;
        Tensors& part = gathers ? request.inputs : request.outputs;
        add(gathers ? request.outputs : request.inputs, 2 * size);
        // The part lies inside the whole, and at another rank's place.
        of.irregular ? borrow(part, tensors.back().narrow(0, 0, 2)) : add(part, 2);
        break;
      }
      case Op::kAllToAll:
        each(request.inputs, [&](int64_t peer) { return rows(rank, peer); });
        each(request.outputs, [&](int64_t peer) { return rows(peer, rank); });
        break;
      case Op::kAllToAllSingle:
        for (int64_t peer = 0; peer < size; ++peer) {
          request.input_splits.push_back(rows(rank, peer));
          request.output_splits.push_back(rows(peer, rank));
        }
        add(request.inputs, c10::sum_integers(request.input_splits));
        add(request.outputs, c10::sum_integers(request.output_splits));
        break;
      case Op::kBarrier:
      case Op::kAllReduce:
      case Op::kBroadcast:
      case Op::kReduce:
      case Op::kSend:
      case Op::kRecv:
        add(request.outputs, 4);
        if (of.irregular && of.op != Op::kReduce) add(request.outputs, 4);
    }
  }

  bool equals(const Example& other) const {
    return std::ranges::equal(tensors, other.tensors, [](const at::Tensor& a, const at::Tensor& b) {
      return at::allclose(a.to(at::kComplexDouble), b.to(at::kComplexDouble), 1e-2, 1e-2);
    });
  }

  Request request;
  std::vector<at::Tensor> tensors;

 private:
  void add(Tensors& list, int64_t rows, std::optional<at::ScalarType> other_type = std::nullopt) {
    const at::ScalarType type = other_type.value_or(case_.type);
    seed_ += 3;
    at::Tensor values = ((at::arange(rows * 3) * 2 + seed_) % 5).view({rows, 3}).to(type);
    if (values.is_complex()) values = values * c10::complex<double>(1, 2);
    if (case_.layout == kStrided) values = values.t().contiguous().t();
    if (case_.layout == kConjugated) values = values.conj();
    // As a model's parameters do.
    if (values.is_floating_point()) values.set_requires_grad(true);
    borrow(list, values);
  }

  void borrow(Tensors& list, const at::Tensor& values) {
    list.push_back(borrow_tensor(tensors.emplace_back(values), Access::kWrite));
    if (case_.layout == kPlainMemory) list.back().impl = nullptr;
  }

  Case case_;
  int64_t seed_;
};

std::vector<Case> all_cases() {
  std::vector<Case> cases;
  for (auto op = Op::kAllReduce; op != Op::kSend; op = static_cast<Op>(static_cast<int>(op) + 1)) {
    for (const auto& [type, reduce_op] : {std::pair{at::kFloat, DDP_SUM},
                                          {at::kFloat, DDP_PREMUL_SUM},
                                          {at::kDouble, DDP_PRODUCT},
                                          {at::kBFloat16, DDP_AVG},
                                          {at::kComplexFloat, DDP_AVG},
                                          {at::kLong, DDP_MAX},
                                          {at::kInt, DDP_AVG},
                                          {at::kBool, DDP_SUM}}) {
      for (const Layout layout : {kDense, kStrided, kConjugated, kPlainMemory}) {
        for (const bool irregular : {false, true}) {
          cases.push_back({op, type, reduce_op, layout, irregular});
        }
      }
    }
  }
  return cases;
}

std::atomic<int> through_host{0};
std::atomic<int> through_backend{0};

void check_case(const Case& each, Group& group, c10d::Backend& backend) {
  const auto make = [&] { return Example(each, group.rank(), group.size()); };
  Example expected = make();
  group.run(expected.request);
  const auto compare = [&](const Example& got, const char* way) {
    require(got.equals(expected), describe(got.request), " in layout ", int{each.layout},
            " through ", way, " is wrong on rank ", group.rank(), " of ", group.size());
  };

  const Example staged = make();
  group.run_custom("staging", "", [&](Transport& transport, Call& call) {
    const HostCopy copy(staged.request, group.rank());
    run_collective(transport, call, copy.request());
    require(staged.equals(make()), "the host's copy is no copy");
    copy.write_back();
  });
  compare(staged, "the host");
  ++through_host;

  const Example direct = make();
  if (!suits_nccl(direct.request)) return;
  run_on_backend(backend, at::kCPU, [](c10d::Work& work) { work.wait(); }, direct.request);
  compare(direct, "the backend");
  ++through_backend;
}

void check_collectives(int size) {
  DdpStore* store = nullptr;
  require(Store_NewHash(nullptr, &store) == nullptr, "no store");
  const auto gloo_store = c10::make_intrusive<c10d::HashStore>();
  std::vector<std::jthread> ranks(size);
  for (int rank = 0; rank < size; ++rank) {
    ranks[rank] = std::jthread([&, rank] {
      const auto group = form_group(abi::lookup(store), rank, size, {});
      const auto options = c10d::ProcessGroupGloo::Options::create();
      options->devices = {c10d::ProcessGroupGloo::createDeviceForHostname("127.0.0.1")};
      const auto gloo =
          c10::make_intrusive<c10d::ProcessGroupGloo>(gloo_store, rank, size, options);
      for (const Case& each : all_cases()) check_case(each, *group, *gloo);
      group->run_custom("the end", "", [](Transport&, Call&) {});
    });
  }
}

// A letter stands for a GPU.
std::string refusal_of(std::vector<std::string> choices) {
  for (std::string& gpus : choices) {
    for (const char letter : std::exchange(gpus, "")) gpus.append(kGpuUuidSize, letter);
  }
  try {
    require_enough_gpus(choices);
    return "accepted";
  } catch (const Error& error) {
    return error.what();
  }
}

}  // namespace

int main() {  // NOLINT(bugprone-exception-escape): ending the process is how it fails.
  for (const int size : {1, 3}) check_collectives(size);
  std::cout << through_host << ' ' << through_backend << '\n'
            << refusal_of({"ab", "ab", "c", "", ""}) << '\n'
            << refusal_of({"ab", "c", "ab", "ab"}) << '\n';
}
