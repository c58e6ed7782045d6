// Reading and quantizing groups of floats, in loops that compilers vectorize.
#pragma once

#include "cpu/matmul/members.h"

// A short loop is vectorized only if it has not been unrolled first.
#define ROLLED _Pragma("GCC unroll 1")

// Fills `size` values from column `col` of a product's x, with zeros past the end of the row.
BQ_INLINE void load_x(const bq_matmul_job *job, int64_t row, int64_t col, int size,
                      float *restrict values) {
  const int count = (int)bq_min(size, job->x.cols - col);
  if (job->is_x_quantized) {
    bq_load_quantized_x(job, row, col, count, values);
  } else {
    bq_load_floats(&job->x, row, col, count, values);
  }
  for (int i = count; i < size; i++) values[i] = 0;
}

// Returns the largest magnitude. If a value is NaN or Inf, all become zero and the result is NaN.
BQ_INLINE float finite_amax(float *values, int size) {
  int32_t largest = 0;
  for (int i = 0; i < size; i++) {
    const int32_t magnitude = (int32_t)(f32_bits(values[i]) & ~BQ_SIGN_BIT);
    largest = magnitude > largest ? magnitude : largest;
  }
  if (largest < (int32_t)BQ_EXPONENT_FIELD) return f32_from_bits((uint32_t)largest);
  memset(values, 0, (size_t)size * sizeof *values);
  return bq_nan();
}

// Rounds to the nearest integer, ties to even. The magnitude must be below 2^22.
BQ_INLINE float nearest_integer(float value) { return (value + 0x1.8p23f) - 0x1.8p23f; }

BQ_INLINE int32_t clamp(int32_t value, int32_t least, int32_t most) {
  return value < least ? least : value > most ? most : value;
}

// Dividing by Inf gives the zero codes of a group whose scale is zero or NaN.
BQ_INLINE float divisor_for(float scale) { return scale > 0 ? scale : INFINITY; }
