// The job of quantize, dequantize, fake_quantize, amax and convert_scales: their operands after
// validation.
#pragma once

#include <string.h>

#include "core/geometry.h"

// Every struct has this version's full size, and a matrix's pitch is never left as zero.
typedef struct bq_cast_job {
  bq_recipe recipe;
  bq_matrix x;
  bq_options options;
  // These are the one or two outputs of quantize, the input of dequantize, the direction and
  // transform of amax, or the source and target of convert_scales. That of fake_quantize has no
  // buffers, and gives only the tensor scale's source and the importance.
  bq_quantized quantized[2];
  int32_t quantized_count;
  bool grouped;
  bool decodes;  // x is the output
  bq_groups groups;
  float *amax;        // bq_amax's result
  bq_matrix rounded;  // bq_fake_quantize's result, which has x's shape and dtype
} bq_cast_job;

// Whether this output's one tensor scale, or that of each member, needs a pass over x.
BQ_INLINE bool bq_needs_amax(const bq_cast_job *job, int output) {
  return output < job->quantized_count && job->recipe.tensor_rule != BQ_TENSOR_NONE &&
         !job->recipe.per_line && job->quantized[output].scale_source == BQ_SOURCE_MEASURE;
}

// Reads a value from the caller's memory, which on a CPU need not be aligned.
#ifdef __CUDA_ARCH__
#define BQ_READ(value, address) ((value) = *(const decltype(value) *)(address))
#else
#define BQ_READ(value, address) memcpy(&(value), (address), sizeof(value))
#endif

BQ_INLINE int64_t bq_read_integer(const void *array, int32_t dtype, int64_t index) {
  if (dtype == BQ_UINT8) return ((const uint8_t *)array)[index];
  if (dtype == BQ_INT64) {
    int64_t wide;
    BQ_READ(wide, (const char *)array + 8 * index);
    return wide;
  }
  int32_t narrow;
  BQ_READ(narrow, (const char *)array + 4 * index);
  return narrow;
}

BQ_INLINE float bq_read_float(const void *array, int64_t index) {
  float value;
  BQ_READ(value, (const char *)array + 4 * index);
  return value;
}

// These read the caller's device memory, so only kernels call them.

BQ_INLINE bool bq_is_noop(const bq_options *options) {
  if (!options->noop) return false;
  const int64_t bits = bq_read_integer(options->noop, options->noop_dtype, 0);
  return (options->noop_dtype == BQ_FLOAT32 ? bits & 0x7FFFFFFF : bits) != 0;
}

BQ_INLINE float bq_given_scale(const bq_quantized *q, int64_t member) {
  return q->given ? bq_read_float(q->given, q->given_count == 1 ? 0 : member) : q->given_value;
}

BQ_INLINE uint64_t bq_seed(const bq_options *options) {
  return options->seed_at ? (uint64_t)bq_read_integer(options->seed_at, BQ_INT64, 0)
                          : options->seed;
}

BQ_INLINE uint64_t bq_offset(const bq_options *options) {
  return options->offset_at ? (uint64_t)bq_read_integer(options->offset_at, BQ_INT64, 0)
                            : options->offset;
}
