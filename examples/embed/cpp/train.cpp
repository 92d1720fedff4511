// One rank of softmax regression on the digits, as a torch::nn model under ddpffi's reducer.
#include <torch/nn/modules/linear.h>
#include <torch/optim/sgd.h>

#include "../c/files.h"
#include "ddpffi.hpp"

namespace {

constexpr int kSteps = 80;
constexpr int kBatch = 25;
constexpr double kLearningRate = 0.25;

struct HookState {
  DdpGroup* group;
  int buckets;
};

// A communication hook in plain C. It starts an all-reduce, and the reducer waits for that.
extern "C" DdpError* average_bucket(void* user_data, DdpGradBucket* bucket, DdpWork** pending) {
  HookState* state = (HookState*)user_data;
  DdpTensorView buffer;
  DdpError* error = GradBucket_buffer(bucket, &buffer);
  if (error != NULL) return error;
  ++state->buckets;
  return PG_allreduce(state->group, &buffer.memory, 1, DDP_AVG, NULL, pending);
}

int train(const at::Tensor& digits, const char* output_folder, const char* backend) {
  const at::Tensor labels = digits.select(1, 0).to(at::kLong);
  const at::Tensor images = digits.slice(1, 1) / 255;

  const ddp::Group group = ddp::group_from_environment(backend);
  int64_t rank = 0;
  int64_t size = 0;
  ddp::check(PG_rank(group.get(), &rank));
  ddp::check(PG_size(group.get(), &size));
  ddp::check(PG_backend(group.get(), &backend));

  torch::nn::Linear model(PIXELS, CLASSES);
  const at::Tensor start = ((at::arange(+WEIGHTS) + rank) % 7 / 1024).view({CLASSES, -1});
  model->weight.detach().copy_(start.slice(1, 0, PIXELS));
  model->bias.detach().copy_(start.select(1, PIXELS));

  HookState state{group.get(), 0};
  const ddp::Reducer reducer = ddp::data_parallel(group, *model);
  ddp::check(DDP_register_comm_hook(reducer.get(), average_bucket, &state, nullptr));

  torch::optim::SGD optimizer(model->parameters(), kLearningRate);
  for (int step = 0; step < kSteps; ++step) {
    const int64_t first = (step * size + rank) * kBatch % TRAINING_DIGITS;
    optimizer.zero_grad();
    const at::Tensor scores = model(images.narrow(0, first, kBatch));
    at::cross_entropy_loss(scores, labels.narrow(0, first, kBatch)).backward();
    optimizer.step();
  }

  const at::Tensor correct = (model(images).argmax(1) == labels).slice(0, TRAINING_DIGITS);
  printf("C++ rank %d of %d on %s: accuracy %.1f%%, %d buckets through the hook\n", int(rank),
         int(size), backend, 100 * correct.to(at::kDouble).mean().item<double>(), state.buckets);
  const at::Tensor weights = at::column_stack({model->weight, model->bias});
  return write_weights(output_folder, rank, weights.const_data_ptr<float>());
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 3 && argc != 4) {
    fprintf(stderr, "usage: %s DIGITS OUTPUT_FOLDER [BACKEND]\n", argv[0]);
    return 2;
  }
  const at::Tensor digits = at::empty({DIGITS, sizeof(Digit)}, at::kByte);
  if (read_digits(argv[1], static_cast<Digit*>(digits.data_ptr())) != 0) return 1;
  return train(digits, argv[2], argc == 4 ? argv[3] : "auto");
} catch (const std::exception& error) {
  fprintf(stderr, "%s\n", error.what());
  return 1;
}
