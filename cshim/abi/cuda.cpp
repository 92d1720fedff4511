#include "abi/boundary.h"
#include "group/gpu.h"

using namespace ddpffi;
using namespace ddpffi::abi;

DdpError* cuda_is_available(int32_t* available) {
  return guard([&] { required(available, "available") = gpu_count() > 0; });
}

DdpError* cuda_device_count(int64_t* count) {
  return guard([&] { required(count, "count") = gpu_count(); });
}

DdpError* cuda_set_device(int64_t device_id) {
  return guard([&] { set_current_gpu(device_id); });
}

DdpError* cuda_empty_cache(void) { return guard(empty_gpu_cache); }
