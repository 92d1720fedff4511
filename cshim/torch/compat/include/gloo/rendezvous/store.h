#include "torch/compat/gloo_declarations.h"
