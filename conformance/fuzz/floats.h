// Plain conversions between float and the three float types, at any address.
#pragma once

#include <math.h>
#include <string.h>

#include "math/scalar_lanes.h"
// The vocabulary comes first.
#include "math/expression.h"

static inline float load_float(const uint8_t *at, int32_t dtype) {
  uint32_t bits = (uint32_t)(at[0] | at[1] << 8);
  if (dtype == BQ_FLOAT32) return memcpy(&bits, at, 4), f32_from_bits(bits);
  if (dtype == BQ_BFLOAT16) return f32_from_bits(bits << 16);
  const bool is_finite = (bits & 0x7C00) != 0x7C00;
  const uint32_t shifted = (bits & 0x8000) << 16 | (bits & 0x7FFF) << 13;
  return is_finite ? f32_from_bits(shifted) * 0x1p112f : f32_from_bits(shifted | 0x7F800000);
}

// Rounds to nearest. A NaN becomes all ones under a clear sign.
static inline void store_float(uint8_t *at, int32_t dtype, float value) {
  const float rounded = bq_round_to(dtype, value);
  uint32_t bits = isnan(value) ? 0x7FFFFFFF : f32_bits(rounded);
  if (dtype == BQ_FLOAT32) {
    memcpy(at, &bits, 4);
    return;
  }
  bits >>= 16;
  if (dtype == BQ_FLOAT16 && !isnan(value)) {
    bits = (bits & 0x8000) | (f32_bits(rounded * 0x1p-112f) >> 13 & 0x7FFF);
  }
  at[0] = (uint8_t)bits;
  at[1] = (uint8_t)(bits >> 8);
}
