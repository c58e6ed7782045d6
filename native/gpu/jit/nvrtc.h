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
      "--device-as-default-execution-space", "--minimal", "--no-cache", "--disable-warnings"

// Compiles a source that may include the embedded ones into machine code for a card.
BQ_EXTERN bq_status bq_nvrtc_compile(const char *source, int32_t capability, bq_bytes *code);
