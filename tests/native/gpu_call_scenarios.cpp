// Collectives and messages on the stand-in for CUDA.
#include <unistd.h>

#include <csignal>
#include <cstring>
#include <numeric>

#include "gpu/devices.h"
#include "gpu_ranks.h"
#include "tensor/floats.h"

namespace ddpffi {
namespace {

using Shared = std::shared_ptr<Group>;

enum Layout : uint8_t { kDense, kStrided, kOnAnotherGpu };

struct Case {
  Op op;
  Dtype dtype;
  int32_t reduce_op;
  Layout layout;
  // Uneven parts, some of them empty; or replicas; or mixed dtypes.
  bool irregular;
};

// A request over small multiples of 3, the same ones whenever it is made. On a GPU they come late.
class Example {
 public:
  Example(const Case& of, const Group& group, bool on_gpu)
      : request(of.op), case_(of), on_gpu_(on_gpu), seed_(group.rank()) {
    const int64_t rank = group.rank();
    const int64_t size = group.size();
    request.reduce_op = of.reduce_op;
    request.premul_factor = static_cast<double>(rank + 1);
    request.root = request.has_root() ? size - 1 : 0;
    const auto rows = [&](int64_t from, int64_t to) {
      return of.irregular ? (from + 2 * to) % 4 : 2;
    };
    const auto each = [&](Tensors& list, const auto& rows_of) {
      for (int64_t peer = 0; peer < size; ++peer) add(list, rows_of(peer));
    };
    const bool gathers =
        of.op == Op::kAllGather || of.op == Op::kGather || of.op == Op::kAllGatherIntoTensor;
    Tensors& part = gathers ? request.inputs : request.outputs;
    Tensors& whole = gathers ? request.outputs : request.inputs;
    switch (of.op) {
      case Op::kAllReduceCoalesced:
      case Op::kBroadcastCoalesced:
        request.buffer_size = request.reduces() ? 0 : 64;
        for (const int64_t count : {1, 0, 9, 2}) {
          add(request.outputs, count);
          if (of.irregular) add(request.outputs, 1, request.reduces() ? DDP_FLOAT64 : DDP_UINT8);
        }
        break;
      case Op::kAllGather:
      case Op::kGather:
      case Op::kReduceScatter:
      case Op::kScatter:
        add(part, rows(rank, 0));
        if (!request.has_root() || rank == request.root) {
          each(whole, [&](int64_t peer) { return rows(peer, 0); });
        }
        break;
      case Op::kAllGatherIntoTensor:
      case Op::kReduceScatterTensor:
        add(whole, 2 * size);
        add(part, 2);
        // The part lies inside the whole, and at another rank's place.
        if (of.irregular) part[0].data = whole[0].data;
        break;
      case Op::kAllToAll:
        each(request.inputs, [&](int64_t peer) { return rows(rank, peer); });
        each(request.outputs, [&](int64_t peer) { return rows(peer, rank); });
        break;
      case Op::kAllToAllSingle:
        for (int64_t peer = 0; peer < size; ++peer) {
          request.input_splits.push_back(rows(rank, peer));
          request.output_splits.push_back(rows(peer, rank));
        }
        add(request.inputs, std::reduce(request.input_splits.begin(), request.input_splits.end()));
        add(request.outputs,
            std::reduce(request.output_splits.begin(), request.output_splits.end()));
        break;
      default:
        add(request.outputs, 4);
        if (of.irregular && of.op != Op::kReduce) add(request.outputs, 4);
    }
  }

  bool operator==(const Example& other) const {
    return std::ranges::equal(tensors_, other.tensors_, [](const Tensor& a, const Tensor& b) {
      return std::memcmp(a.data, b.data, a.size_in_bytes()) == 0;
    });
  }

  Request request;

 private:
  void add(Tensors& list, int64_t rows, std::optional<Dtype> other_dtype = std::nullopt) {
    const Dtype dtype = other_dtype.value_or(case_.dtype);
    const Tensor values = empty_like(plain_tensor(nullptr, dtype, std::array<int64_t, 2>{rows, 3}));
    const Dtype number = is_complex(dtype) ? real_part(dtype) : dtype;
    for (size_t offset = 0; offset < values.size_in_bytes(); offset += dtype_size(number)) {
      int64_t integer = ++seed_ * 2 % 5 * 3;
      auto real = static_cast<double>(integer);
      const Tensor element = plain_tensor(values.data + offset, number, {});
      copy_values(element, is_common_float(number) ? plain_tensor(&real, DDP_FLOAT64, {})
                                                   : plain_tensor(&integer, number, {}));
    }
    Tensor tensor = values;
    if (on_gpu_) {
      const bool is_elsewhere = case_.layout == kOnAnotherGpu;
      tensor.device_id = is_elsewhere ? stand_in::kGpus - 1 : cuda()->current_device();
      tensor = cuda()->empty_like(tensor);
      stand_in::queue(cuda()->current_stream(tensor.device_id), [values, to = tensor.data] {
        std::memcpy(to, values.data, values.size_in_bytes());
      });
    }
    tensors_.push_back(tensor);
    const std::array<int64_t, 2> by_columns{1, rows};
    if (case_.layout == kStrided) tensor.strides.assign(by_columns.begin(), by_columns.end());
    list.push_back(tensor);
  }

  Case case_;
  bool on_gpu_;
  int64_t seed_;
  std::vector<Tensor> tensors_;
};

// The CPU's results are the expected ones: other tests hold those to plain torch's.
void collectives(const Shared& group) {
  for (auto op = Op::kAllReduce; op != Op::kSend; op = static_cast<Op>(static_cast<int>(op) + 1)) {
    for (const auto& [dtype, reduce_op] : {std::pair{DDP_FLOAT32, DDP_SUM},
                                           {DDP_FLOAT32, DDP_PREMUL_SUM},
                                           {DDP_FLOAT64, DDP_PRODUCT},
                                           {DDP_FLOAT16, DDP_AVG},
                                           {DDP_BFLOAT16, DDP_AVG},
                                           {DDP_COMPLEX64, DDP_AVG},
                                           {DDP_INT64, DDP_MAX},
                                           {DDP_INT32, DDP_AVG}}) {
      if (!operation(op).reduces && reduce_op != DDP_SUM) continue;
      for (const Layout layout : {kDense, kStrided, kOnAnotherGpu}) {
        for (const bool irregular : {false, true}) {
          const Case each{op, dtype, reduce_op, layout, irregular};
          Example expected(each, *group, false);
          Example got(each, *group, true);
          group->run(expected.request);
          irregular ? group->start(Request(got.request))->wait() : void(group->run(got.request));
          require(got == expected, describe(got.request), " in layout ", int{layout}, " is wrong");
        }
      }
    }
  }
  const bool used_nccl = stand_in::counts().nccl_calls > 100;
  require(used_nccl == group->options().uses_nccl(), "the calls went the wrong way");
}

void streams(const Shared& group) {
  const auto size = static_cast<double>(group->size());
  const Stream side = cuda()->side_stream(cuda()->current_device());
  // The last two are cudaStreamLegacy and cudaStreamPerThread.
  for (const auto& [stream, handle] : {std::pair(side, stand_in::handle_of(side)),
                                       {own_stream(), reinterpret_cast<void*>(1)},
                                       {own_stream(), reinterpret_cast<void*>(2)}}) {
    const Tensor values = gpu_floats(5);
    fill_late(values, 2, stream, Millis(30));
    Request sum = all_reduce_of(values);
    sum.stream = handle;
    group->run(sum);
    expect_all(values, 2 * size, "a sum after a given stream");
  }

  const Tensor message = gpu_floats(3);
  fill_late(message, static_cast<double>(group->rank()), own_stream(), Millis(30));
  Request transfer(group->rank() == 0 ? Op::kRecv : Op::kSend);
  (group->rank() == 0 ? transfer.outputs : transfer.inputs).push_back(message);
  transfer.root = group->rank() == 0 ? 1 : 0;
  if (group->rank() < 2) group->run(transfer);
  if (group->rank() == 0) expect_all(message, 1, "a message");

  // Nobody else holds this work's tensor.
  Request dropped = all_reduce_of(gpu_floats(100));
  fill_late(dropped.outputs[0], 1);
  group->start(std::move(dropped));

  fill_late(message, 7, own_stream(), Millis(50));
  Request barrier(Op::kBarrier);
  barrier.awaits_gpus = true;
  group->run(barrier);
  if (group->options().uses_nccl()) expect_all(message, 7, "what was queued before a barrier");

  Request refused = all_reduce_of(message);
  if (group->rank() == 1) refused.stream = reinterpret_cast<void*>(3);
  const Error error =
      error_of([&] { group->run(refused); },
               group->rank() == 1 ? DDP_ERROR_INVALID_ARGUMENT : DDP_ERROR_MISMATCH);
  require(std::string(error.what()).find("real stream") != std::string::npos, error.what());
  Request after = all_reduce_of(message);
  group->run(after);
  expect_all(message, 7 * size, "a sum after a refusal");
}

// The second group's call is ready to go before the first's, and so is stock's.
void two_groups(const Shared& group) {
  const Shared other = split_group(*group, 0, 0, group->options());
  const Stream slow = cuda()->side_stream(cuda()->current_device());
  for (int64_t round = 0; round < 6; ++round) {
    const std::array values{gpu_floats(4), gpu_floats(4), gpu_floats(4)};
    Request first = all_reduce_of(values[0]);
    first.stream = stand_in::handle_of(slow);
    cuda()->record(own_stream())->precede(slow);
    fill_late(values[0], 1, slow, Millis(round % group->size() == group->rank() ? 20 : 0));
    fill_late(values[1], 1);
    fill_late(values[2], 1);
    const std::array works{group->start(Request(first)), other->start(all_reduce_of(values[1]))};
    stand_in::stock_all_reduce(values[2]);
    for (const auto& work : works) work->wait();
    stand_in::synchronize_device();
    for (int call = 0; call < 3; ++call) {
      require(stand_in::communicator_of(3 * static_cast<int>(round) + call) == (call + 1) % 3,
              "a call overtook another");
    }
    for (const Tensor& each : values) expect_all(each, static_cast<double>(group->size()), "a sum");
  }
}

void stalled_connection(const Shared& group) {
  stand_in::stall_connections();
  Request sum = all_reduce_of(gpu_floats(1));
  sum.timeout = group->rank() == 0 ? Millis(500) : Millis(0);
  error_of([&] { group->run(sum); }, DDP_ERROR_TIMEOUT);
}

void blocking_connection(const Shared& group) {
  setenv("NCCL_COMM_BLOCKING", "1", 1);
  stalled_connection(group);
}

// The smallest and the largest float16 are each their own mean.
void mean_of_float16(const Shared& group) {
  for (const float value : {0x1p-24F, 65504.F}) {
    const Tensor floats = gpu_floats(2);
    const Tensor halves =
        empty_like(plain_tensor(nullptr, DDP_FLOAT16, floats.shape, floats.gpu()));
    fill_late(floats, value);
    copy_values(halves, floats);
    Request mean = all_reduce_of(halves);
    mean.reduce_op = DDP_AVG;
    group->run(mean);
    copy_values(floats, halves);
    expect_all(cuda()->to_cpu(floats, true), value, "a mean");
  }
}

// NCCL fails on rank 0. If `dies`, the news of rank 1's death comes later, as it can on a GPU.
void failing_nccl(const Shared& group, bool dies) {
  Request first = all_reduce_of(gpu_floats(1));
  group->run(first);
  Request sum = all_reduce_of(gpu_floats(1));
  if (group->rank() == 0) stand_in::fail_nccl();
  if (group->rank() == 1 && dies) {
    group->start(Request(sum));
    while (stand_in::counts().nccl_calls < 2) std::this_thread::sleep_for(Millis(1));
    std::this_thread::sleep_for(Millis(100));
    raise(SIGKILL);
  }
  const DdpErrorCode alone = group->rank() == 0 ? DDP_ERROR_SYSTEM : DDP_ERROR_ABORTED;
  const Error error = error_of([&] { group->run(sum); }, dies ? DDP_ERROR_PEER_LOST : alone);
  require(dies ? error.ranks() == Ranks{1} : std::strstr(error.what(), "NCCL failed") != nullptr,
          error.what());
}

// Two threads of this process form a group, each with a GPU of its own.
void threads_as_ranks(const Shared& group) {
  const std::shared_ptr<Store> store = open_hash_store(group->options().timeout);
  const auto run_rank = [&](int32_t rank) {
    cuda()->set_device(rank);
    const Shared pair = form_group(store, rank, 2, group->options());
    const Tensor ones = gpu_floats(3);
    fill_late(ones, 1);
    Request sum = all_reduce_of(ones);
    if (pair->options().uses_nccl()) {
      const Error error = error_of([&] { pair->run(sum); }, DDP_ERROR_UNSUPPORTED);
      require(error.ranks() == Ranks{0, 1} && std::strstr(error.what(), "threads") != nullptr,
              error.what());
    } else {
      pair->run(sum);
      expect_all(ones, 2, "the threads' sum");
    }
    pair->close();
  };
  const std::jthread other(run_rank, 1);
  run_rank(0);
}

// Abort must not wait for a kernel that is stock torch.distributed's to end.
void behind_a_stuck_kernel(const Shared& group) {
  const Tensor values = gpu_floats(1);
  fill_late(values, 1);
  Request sum = all_reduce_of(values);
  group->run(sum);
  if (group->rank() > 0) {
    wait_for_lost_rank(*group);
    return;
  }
  stand_in::stock_all_reduce(values);
  const auto work = group->start(all_reduce_of(values));
  group->abort();
  error_of([&] { work->wait(); }, DDP_ERROR_ABORTED);
  group->close();
  _exit(0);
}

// Rank 0's kernel waits for rank 1, which lives but never makes the call. Rank 0 waits for that
// kernel inside the driver, and meanwhile gets a message for its GPU.
void blocked_driver(const Shared& group) {
  Request sum = all_reduce_of(gpu_floats(1));
  group->run(sum);
  if (group->rank() == 1) {
    Request send(Op::kSend);
    send.inputs.push_back(gpu_floats(3));
    fill_late(send.inputs[0], 9, own_stream(), Millis(200));
    group->start(std::move(send));
    wait_for_lost_rank(*group);
    return;
  }
  const Tensor message = gpu_floats(3);
  Request receive(Op::kRecv);
  receive.outputs.push_back(message);
  receive.root = 1;
  const auto receiving = group->start(std::move(receive));
  receiving->is_completed();
  Request unmatched = all_reduce_of(gpu_floats(1));
  unmatched.agreed = true;
  unmatched.timeout = Millis(1000);
  const auto work = group->start(std::move(unmatched));
  cuda()->empty_cache();
  error_of([&] { work->wait(); }, DDP_ERROR_TIMEOUT);
  receiving->wait();
  expect_all(message, 9, "a message");
}

// A kernel that no abort can end keeps a message from being copied to the GPU.
void blocked_receive(const Shared& group) {
  const Tensor message = gpu_floats(3);
  Request transfer(group->rank() == 0 ? Op::kRecv : Op::kSend);
  (group->rank() == 0 ? transfer.outputs : transfer.inputs).push_back(message);
  transfer.root = 1 - group->rank();
  transfer.timeout = Millis(1000);
  if (group->rank() == 1) {
    fill_late(message, 9, own_stream(), Millis(200));
    group->start(std::move(transfer));
    wait_for_lost_rank(*group);
    return;
  }
  const auto work = group->start(std::move(transfer));
  stand_in::start_stock_call(Millis(0));
  std::thread([] { cuda()->empty_cache(); }).detach();
  const Error error = error_of([&] { work->wait(); }, DDP_ERROR_TIMEOUT);
  require(std::strstr(error.what(), "a CUDA call on this rank") != nullptr, error.what());
  group->close();
  _exit(0);
}

void sharing_allowed(const Shared& group) {
  setenv("NCCL_MULTI_RANK_GPU_ENABLE", " 1\n", 1);
  cuda()->set_device(0);
  Request sum = all_reduce_of(gpu_floats(2));
  fill_late(sum.outputs[0], 1);
  group->run(sum);
  expect_all(sum.outputs[0], 2, "a sum on one GPU");
}

// Rank 3 is on that GPU too, but NCCL takes it for another host's.
void shared_gpu(const Shared& group) {
  if (group->rank() == 3) setenv("NCCL_HOSTID", "a name as long as the UUID of a GPU", 1);
  Tensor form = plain_tensor(nullptr, DDP_FLOAT32, {});
  form.device_id = group->rank() == 1 ? 1 : 0;
  Request sum = all_reduce_of(cuda()->empty_like(form));
  const Error error = error_of([&] { group->run(sum); }, DDP_ERROR_UNSUPPORTED);
  require(error.ranks() == Ranks{0, 2}, error.what());
}

}  // namespace

GpuScenarios gpu_call_scenarios() {
  return {{"collectives", collectives},
          {"streams", streams},
          {"two_groups", two_groups},
          {"stalled_connection", stalled_connection},
          {"blocking_connection", blocking_connection},
          {"mean_of_float16", mean_of_float16},
          {"nccl_fails", [](const Shared& group) { failing_nccl(group, false); }},
          {"nccl_fails_before_a_death", [](const Shared& group) { failing_nccl(group, true); }},
          {"threads_as_ranks", threads_as_ranks},
          {"behind_a_stuck_kernel", behind_a_stuck_kernel},
          {"blocked_driver", blocked_driver},
          {"blocked_receive", blocked_receive},
          {"sharing_allowed", sharing_allowed},
          {"shared_gpu", shared_gpu}};
}

}  // namespace ddpffi
