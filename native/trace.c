// The tracer.
#include "ggml_layout.h"
