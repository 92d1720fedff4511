#include "abi/boundary.h"
#include "gpu/devices.h"

using namespace ddpffi;
using namespace ddpffi::abi;

DdpError* cuda_is_available(int32_t* available) {
  return guard([&] { required(available, "available") = gpu_count() > 0; });
}

DdpError* cuda_device_count(int64_t* count) {
  return guard([&] { required(count, "count") = gpu_count(); });
}

DdpError* cuda_set_device(int64_t device_id) {
  return guard([&] {
    require_gpu("cuda_set_device", device_id).set_device(static_cast<int32_t>(device_id));
  });
}

DdpError* cuda_empty_cache(void) {
  return guard([] { require_gpu("cuda_empty_cache").empty_cache(); });
}
