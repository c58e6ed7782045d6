// From a scaled value to its code, and back. Include a lane vocabulary first.
//
// Encoders saturate, keep the sign of a zero, and turn NaN into the positive NaN code, or the
// positive maximum in a format without one. Pass a constant format where speed matters.
#pragma once

#include "math/floats.h"

// Adding this to a number in [0, 2^23) rounds it to an integer, which lands in the low bits.
#define BQ_INTEGER_BIAS 0x1p23f

BQ_INLINE uint32_t bq_sign_code(bq_format format) { return 1u << (format.bits - 1); }

// Returns the E2M1 magnitude code of a in [0, 6], plus the bits of BQ_INTEGER_BIAS. As a function
// of the value, the code is the lowest of three straight lines: 2a, a + 2 and a/2 + 4.
BQ_INLINE bq_u32 bq_biased_e2m1_magnitude(bq_f32 a) {
  const bq_f32 to_2 = f32_exact_fma(a, f32_splat(2.0f), f32_splat(BQ_INTEGER_BIAS));
  const bq_f32 to_4 = a + (BQ_INTEGER_BIAS + 2.0f);
  const bq_f32 to_6 = f32_exact_fma(a, f32_splat(0.5f), f32_splat(BQ_INTEGER_BIAS + 4.0f));
  return u32_min(u32_min(f32_bits(to_2), f32_bits(to_4)), f32_bits(to_6));
}

// Returns the bits of the power of two at or below a. Subnormals get the lowest normal binade,
// whose grid they share.
BQ_INLINE bq_u32 bq_binade(bq_format format, bq_f32 a) {
  const bq_u32 lowest = u32_splat(bq_power_of_two_bits(format.min_exponent));
  return u32_max(f32_bits(a) & BQ_EXPONENT_FIELD, lowest);
}

BQ_INLINE bq_u32 bq_codes_below(bq_format format, bq_u32 binade) {
  return (binade - bq_power_of_two_bits(format.min_exponent)) >> (23 - format.mantissa_bits);
}

// Returns the magnitude code nearest a, ties to even. a must be clamped already.
BQ_INLINE bq_u32 bq_nearest_magnitude(bq_format format, bq_f32 a) {
  const bq_u32 binade = bq_binade(format, a);
  const bq_u32 bias = binade + ((uint32_t)(23 - format.mantissa_bits) << 23);
  return f32_bits(a + f32_from_bits(bias)) - bias + bq_codes_below(format, binade);
}

// Rounds up when the fraction of a step, plus (random + 1/2) / 256, reaches 1. Nine fraction bits
// decide that exactly.
BQ_INLINE bq_u32 bq_stochastic_magnitude(bq_format format, bq_f32 a, bq_u32 random) {
  const bq_u32 binade = bq_binade(format, a);
  const bq_u32 per_step = ((uint32_t)(254 + format.mantissa_bits + 9) << 23) - binade;
  const bq_u32 steps = u32_truncate(a * f32_from_bits(per_step));
  return ((steps + random + random + 1u) >> 9) + bq_codes_below(format, binade);
}

// Clamps |value| to the format's range, and NaN to its maximum. Two's complement reaches down to
// -2.
BQ_INLINE bq_f32 bq_clamped_magnitude(bq_format format, bq_f32 value) {
  const bq_f32 limit = f32_splat(format.max_value);
  if (!format.twos_complement) return f32_min(f32_abs(value), limit);
  return f32_abs(f32_max(f32_min(value, limit), f32_splat(-2.0f)));
}

BQ_INLINE bq_u32 bq_signed_code(bq_format format, bq_u32 magnitude, bq_f32 value) {
  const bq_u32 negative = f32_bits(value) >> 31;
  const bq_u32 code = format.twos_complement ? ((magnitude ^ -negative) + negative) & 0xFFu
                                             : magnitude | negative << (format.bits - 1);
  return u32_select(bq_is_nan(value), u32_splat(bq_sign_code(format) - 1), code);
}

BQ_INLINE bq_u32 bq_encode_nearest(bq_format format, bq_f32 value) {
  const bq_f32 a = bq_clamped_magnitude(format, value);
  return bq_signed_code(format, bq_nearest_magnitude(format, a), value);
}

// Encodes with stochastic rounding, given one random byte.
BQ_INLINE bq_u32 bq_encode_stochastic(bq_format format, bq_f32 value, bq_u32 random) {
  const bq_f32 a = bq_clamped_magnitude(format, value);
  return bq_signed_code(format, bq_stochastic_magnitude(format, a, random), value);
}

// Returns the zero to add to an input for the recipe's sign rule. Adding -0 changes nothing, and
// adding +0 turns -0 into +0.
BQ_INLINE float bq_input_zero(const bq_recipe *recipe) {
  return recipe->zero_sign == BQ_ZERO_SIGN_NEGATIVE_INPUT ? 0.0f : -0.0f;
}

// The next functions are the steps, in order, that turn x into what an encoder takes when
// bq_is_simple_recipe is false. They are separate so that a caller can branch on the recipe once
// for many values.

BQ_INLINE bq_f32 bq_apply_factor(bool divides, bq_f32 x, float input_zero, bq_f32 factor) {
  return divides ? (x + input_zero) / factor : (x + input_zero) * factor;
}

// Whether the product is next rounded to the input's dtype, by bq_round_to.
BQ_INLINE bool bq_rounds_product(const bq_recipe *recipe) {
  return recipe->work_dtype == BQ_WORK_INPUT && bq_scale_format_of(recipe) == BQ_SCALES_E8M0;
}

BQ_INLINE bq_f32 bq_apply_zero_sign(int32_t zero_sign, bq_f32 value) {
  if (zero_sign == BQ_ZERO_SIGN_NEGATIVE) return value + 0.0f;
  if (zero_sign != BQ_ZERO_SIGN_NOT_POSITIVE) return value;
  return f32_select(value == 0.0f, f32_splat(-0.0f), value);
}

// Nudges a value so that rounding to nearest even breaks ties the recipe's way. A tie has a clear
// last bit, so moving to an odd neighbour decides it and changes no other result.
BQ_INLINE bq_f32 bq_break_ties(int32_t ties, bq_f32 value) {
  if (ties == BQ_TIES_EVEN) return value;
  const bq_u32 bits = f32_bits(value);
  const bq_u32 moved = (ties == BQ_TIES_AWAY ? bits : bits - 1u) | 1u;
  const bq_f32 a = f32_abs(value);
  return f32_select((a >= 0x1p-64f) & bq_is_finite(a), f32_from_bits(moved), value);
}

// Whether a negative zero code loses its sign, which is the last step.
BQ_INLINE bool bq_clears_negative_zero(const bq_recipe *recipe, bq_format format) {
  return recipe->zero_sign == BQ_ZERO_SIGN_NEVER && !format.twos_complement;
}

// Returns the float32 bits of the value of a finite magnitude code.
BQ_INLINE bq_u32 bq_magnitude_bits(bq_format format, bq_u32 magnitude) {
  const bq_f32 as_normal = f32_from_bits((magnitude << (23 - format.mantissa_bits)) +
                                         bq_power_of_two_bits(format.min_exponent - 1));
  // This expression is less than as_normal only for subnormal codes, and for those it is the value.
  const bq_f32 as_subnormal =
      f32_exact_fma(as_normal, f32_splat(2.0f), -bq_power_of_two(format.min_exponent));
  return u32_min(f32_bits(as_normal), f32_bits(as_subnormal));
}

// Returns the value of a code, which must have no bits above the format's.
BQ_INLINE bq_f32 bq_decode(bq_format format, bq_u32 code) {
  if (format.twos_complement) {
    return f32_exact_fma(f32_from_u32(code ^ 0x80u), f32_splat(0x1p-6f), f32_splat(-2.0f));
  }
  const bq_u32 magnitude = code & (bq_sign_code(format) - 1);
  bq_u32 bits = bq_magnitude_bits(format, magnitude);
  if (format.has_infinity) {
    bits = u32_select(magnitude == format.max_code + 1, u32_splat(BQ_EXPONENT_FIELD), bits);
  }
  if (format.has_nan) {
    const bq_u32 last_number = u32_splat(format.max_code + format.has_infinity);
    bits = u32_select(u32_above(magnitude, last_number), u32_splat(BQ_NAN_BITS), bits);
  }
  return f32_from_bits(bits | (code << (32 - format.bits) & BQ_SIGN_BIT));
}
