// Reading one group of a float matrix, in loops that compilers vectorize.
#pragma once

#include "math/scalar_lanes.h"
// The headers below are written in the lanes that it defines.
#include "math/floats.h"

// Fills `size` values, with zeros past the end of the row, and returns their largest magnitude.
// If one is NaN or Inf, all become zero and the result is NaN.
BQ_INLINE float load_group(const bq_matrix *x, int64_t row, int64_t group, int size,
                           float *restrict values) {
  const int count = (int)bq_min(size, x->cols - group * size);
  const uint8_t *from =
      (const uint8_t *)x->data + row * x->pitch + group * size * bq_dtype_bytes(x->dtype);
  uint16_t bits;
  if (x->dtype == BQ_FLOAT32) {
    for (int i = 0; i < count; i++) memcpy(values + i, from + 4 * i, 4);
  } else if (x->dtype == BQ_BFLOAT16) {
    for (int i = 0; i < count; i++) {
      memcpy(&bits, from + 2 * i, 2);
      values[i] = f32_from_bits((uint32_t)bits << 16);
    }
  } else {
    for (int i = 0; i < count; i++) {
      memcpy(&bits, from + 2 * i, 2);
      values[i] = f32_from_f16(bits);
    }
  }
  for (int i = count; i < size; i++) values[i] = 0;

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
