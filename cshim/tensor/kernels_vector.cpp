// Built once for each instruction set, with DDPFFI_KERNELS naming that build's table.
#include "tensor/kernel_loops.h"

namespace ddpffi {

constinit const VectorKernels DDPFFI_KERNELS = kThisBuild;

}  // namespace ddpffi
