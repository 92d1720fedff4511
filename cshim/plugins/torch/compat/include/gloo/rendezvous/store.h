#include "plugins/torch/compat/gloo_declarations.h"
