// Compiled kernels, kept on disk from one process to the next.
#pragma once

#include "gpu/jit/nvrtc.h"

// Gets the machine code of a generated source, from the disk cache or else from NVRTC.
BQ_EXTERN bq_status bq_cached_compile(const char *source, int32_t capability, bq_bytes *code);
