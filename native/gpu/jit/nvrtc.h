// NVRTC, which is loaded on first use.
#pragma once

#include <stddef.h>

#include "core/status.h"

// Memory from malloc.
typedef struct bq_bytes {
  char *data;
  size_t size;
} bq_bytes;

// The kernel sources that `make` embeds: a path, a zero, the text and a zero, for each file.
BQ_EXTERN const unsigned char bq_embedded_sources[];
BQ_EXTERN const size_t bq_embedded_size;
BQ_EXTERN const int bq_embedded_count;  // of files

// The options, less the target, that every source is compiled with.
#define BQ_NVRTC_OPTIONS                                           \
  "--std=c++17", "--fmad=false", "--ftz=false", "--prec-div=true", \
      "--device-as-default-execution-space", "--minimal", "--disable-warnings"

// The major versions of CUDA whose NVRTC is looked for. A whole version is 100 * major + minor.
enum { BQ_OLDEST_CUDA = 12, BQ_NEWEST_CUDA = 13 };

// Returns the newest of those whose machine code the driver loads. With no driver, any will do.
BQ_EXTERN int32_t bq_newest_cuda_major(void);

// Returns the version of the NVRTC that BLOCKQUANT_NVRTC names, or 0 if there is none.
BQ_EXTERN int32_t bq_chosen_nvrtc_version(void);

// Compiles a source that may include the embedded ones into machine code for a card, and gives the
// version of the NVRTC that did it.
BQ_EXTERN bq_status bq_nvrtc_compile(const char *source, int32_t capability, bq_bytes *code,
                                     int32_t *version);
