#include "abi/boundary.h"

using namespace ddpffi;
using namespace ddpffi::abi;

namespace {

[[noreturn]] void refuse(const char* function) {
  fail(DDP_ERROR_UNSUPPORTED, function, " needs CUDA, but this libddpffi is a CPU build");
}

}  // namespace

DdpError* cuda_is_available(int32_t* available) {
  return guard([&] { required(available, "available") = 0; });
}

DdpError* cuda_device_count(int64_t* count) {
  return guard([&] { required(count, "count") = 0; });
}

DdpError* cuda_set_device(int64_t /*device_id*/) {
  return guard([] { refuse("cuda_set_device"); });
}

DdpError* cuda_empty_cache(void) {
  return guard([] { refuse("cuda_empty_cache"); });
}
