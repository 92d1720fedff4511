// Routes stock torch.distributed's Gloo calls on CPU tensors as a CUDA build does its NCCL calls.
#include "plugins/torch/cuda/c10d_calls.h"

#include <cstdio>

extern "C" [[gnu::visibility("default")]] void print_stock_calls(const char* backend) {
  ddpffi::route_c10d_calls(c10::kCPU, backend, [](const std::function<void()>& call) {
    std::puts("routed");
    std::fflush(stdout);
    call();
  });
}
