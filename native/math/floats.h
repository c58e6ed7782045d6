// Float32 bit patterns, and rounding to the input types. Include a lane vocabulary first.
#pragma once

#include "core/formats.h"

#define BQ_SIGN_BIT 0x80000000u
#define BQ_EXPONENT_FIELD 0x7F800000u  // also the bits of Inf
#define BQ_NAN_BITS 0x7FFFFFFFu        // the only NaN that is ever output
#define BQ_MAX_FLOAT 0x1.FFFFFEp127f
#define BQ_MIN_NORMAL 0x1p-126f
#define BQ_MIN_SUBNORMAL 0x1p-149f

BQ_INLINE uint32_t bq_power_of_two_bits(int32_t exponent) {
  return (uint32_t)(127 + exponent) << 23;
}

BQ_INLINE bq_f32 bq_power_of_two(int32_t exponent) {
  return f32_from_bits(u32_splat(bq_power_of_two_bits(exponent)));
}

BQ_INLINE bq_f32 bq_nan(void) { return f32_from_bits(u32_splat(BQ_NAN_BITS)); }

BQ_INLINE bq_mask bq_is_nan(bq_f32 value) { return value != value; }

// Whether a value with a clear sign is finite. It compares bits because gcc 13, once it has seen
// that a product or a quotient is Inf, takes an operand to be Inf or zero, and forgets overflow.
BQ_INLINE bq_mask bq_is_finite(bq_f32 magnitude) {
  return u32_above(u32_splat(BQ_EXPONENT_FIELD), f32_bits(magnitude));
}

BQ_INLINE bq_f32 bq_with_canonical_nan(bq_f32 value) {
  return f32_select(bq_is_nan(value), bq_nan(), value);
}

// Adds the rounding bias, after which the high half is the nearest bfloat16, ties to even. `bits`
// must not be a NaN's.
BQ_INLINE bq_u32 bq_carry_into_bf16(bq_u32 bits) { return bits + (0x7FFFu + (bits >> 16 & 1u)); }

// Rounds a value that is not NaN to bfloat16.
BQ_INLINE bq_f32 bq_round_number_to_bf16(bq_f32 value) {
  return f32_from_bits(bq_carry_into_bf16(f32_bits(value)) & 0xFFFF0000u);
}

// The nearest value of `dtype`, ties to even, as a float32.
BQ_INLINE bq_f32 bq_round_to(int32_t dtype, bq_f32 value) {
  if (dtype == BQ_FLOAT16) return f32_round_to_f16(value);
  if (dtype == BQ_FLOAT32) return value;
  return f32_select(bq_is_nan(value), bq_nan(), bq_round_number_to_bf16(value));
}

// Rounds to the input's dtype if the recipe says so, as some libraries do with intermediate
// results.
BQ_INLINE bq_f32 bq_round_to_work_dtype(const bq_recipe *recipe, int32_t dtype, bq_f32 value) {
  return recipe->work_dtype == BQ_WORK_INPUT ? bq_round_to(dtype, value) : value;
}

BQ_INLINE float bq_largest_finite(int32_t dtype) {
  if (dtype == BQ_FLOAT16) return 65504.0f;
  return dtype == BQ_BFLOAT16 ? 0x1.FEp127f : BQ_MAX_FLOAT;
}
