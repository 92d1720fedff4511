#include "compat/gloo_declarations.h"
