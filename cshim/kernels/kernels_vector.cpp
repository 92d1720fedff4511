// Built once for each instruction set, with DDPFFI_KERNEL_FINDER naming that build's function.
#include "kernels/kernel_loops.h"

namespace ddpffi {

ReduceKernel DDPFFI_KERNEL_FINDER(Dtype dtype,
                                  DdpReduceOp op) {  // NOLINT(misc-use-internal-linkage)
  return find_float_kernel(dtype, op);
}

}  // namespace ddpffi
