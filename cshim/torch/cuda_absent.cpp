#include "tensor/cuda.h"

namespace ddpffi {

Cuda* cuda() { return nullptr; }

}  // namespace ddpffi
