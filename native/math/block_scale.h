// From a block's amax to its scale, and from a stored scale to its value.
// Include a lane vocabulary first.
#pragma once

#include <assert.h>

#include "math/elements.h"

// A function that branches on the rule lists the rules that it computes. A new row of
// BQ_SCALE_RULES then stops the build there, rather than fall into the last branch.
#define BQ_ASSERT_CASES(format, rules) \
  static_assert(BQ_RULES_OF(format) == (rules), "each " #format " scale rule needs a case here")

// The upper level of a two-level recipe; tensor_scale.h derives it.
typedef struct bq_tensor_scale {
  bq_f32 stored;
  bq_f32 encode;  // g
  bq_f32 decode;  // d
} bq_tensor_scale;

typedef struct bq_block_scale {
  bq_u32 stored;  // a byte, or the bits of a float32
  bq_f32 factor;  // multiplies the elements, or divides them if bq_divides()
} bq_block_scale;

BQ_INLINE float bq_full_range(const bq_recipe *recipe, bq_format format) {
  return (recipe->bound == BQ_BOUND_256 ? 256.0f : 448.0f) * format.max_value;
}

// Each quotient is written out, so that for a constant format neither is computed at run time.
BQ_INLINE float bq_reciprocal_of_range(const bq_recipe *recipe, bq_format format) {
  return recipe->bound == BQ_BOUND_256 ? 1.0f / (256.0f * format.max_value)
                                       : 1.0f / (448.0f * format.max_value);
}

// Returns how far, in ulps, a value can lie below the power of two that ends the binade of `bits`
// and still have a float32 log2 that rounds to that integer. Above the power of two that starts the
// binade, the distance is half of this.
BQ_INLINE bq_u32 bq_log2f_slack(bq_u32 bits) {
  const bq_u32 field = bits >> 23;
  const bq_u32 distance = u32_select(u32_above(field, u32_splat(126)), field - 127u, 126u - field);
  const bq_f32 binade = f32_from_bits(f32_bits(f32_from_u32(distance)) & BQ_EXPONENT_FIELD);
  const bq_u32 slack = u32_truncate(binade * 0.69314718f);
  return u32_select(field == 0u, u32_splat(0), slack);
}

// Returns 127 + ceil(log2) of a float's bits. Up to 2^-127, which is subnormal, the result is 0.
BQ_INLINE bq_u32 bq_biased_ceil_log2(bq_u32 bits) {
  return u32_select(u32_above(bits, u32_splat(0x400000)), (bits + 0x7FFFFFu) >> 23, u32_splat(0));
}

// A backend with a conversion instruction defines this before including this header.
#ifndef BQ_CEIL_TO_E8M0
#define BQ_CEIL_TO_E8M0(value) u32_min(bq_biased_ceil_log2(f32_bits(value)), u32_splat(254))
#endif

BQ_INLINE bq_u32 bq_e8m0_code(const bq_recipe *recipe, bq_format format, bq_f32 a) {
  BQ_ASSERT_CASES(E8M0, BQ_RULE_BIT(BQ_SCALE_FLOOR) | BQ_RULE_BIT(BQ_SCALE_FLOOR_LOG) |
                            BQ_RULE_BIT(BQ_SCALE_CEIL) | BQ_RULE_BIT(BQ_SCALE_EVEN) |
                            BQ_RULE_BIT(BQ_SCALE_EVEN1) | BQ_RULE_BIT(BQ_SCALE_RFLOOR) |
                            BQ_RULE_BIT(BQ_SCALE_RCEIL) | BQ_RULE_BIT(BQ_SCALE_RCEIL_LOG) |
                            BQ_RULE_BIT(BQ_SCALE_RCEIL_RECIPROCAL));
  const bq_u32 bits = f32_bits(a);
  const bq_u32 top = u32_splat(254);
  bq_u32 exponent;
  if (recipe->scale_rule == BQ_SCALE_RCEIL_RECIPROCAL) {
    return BQ_CEIL_TO_E8M0(a * format.reciprocal);
  } else if (recipe->scale_rule == BQ_SCALE_FLOOR) {
    exponent = bits >> 23;
  } else if (recipe->scale_rule == BQ_SCALE_FLOOR_LOG) {
    // The logarithm of Inf is Inf, which only the final clamp brings down.
    exponent = u32_select(a > BQ_MAX_FLOAT, u32_splat(511), (bits + bq_log2f_slack(bits)) >> 23);
  } else if (recipe->scale_rule == BQ_SCALE_CEIL) {
    exponent = bq_biased_ceil_log2(bits);
  } else if (recipe->scale_rule == BQ_SCALE_EVEN || recipe->scale_rule == BQ_SCALE_EVEN1) {
    const int32_t kept = recipe->scale_rule == BQ_SCALE_EVEN ? format.mantissa_bits : 1;
    exponent = (bits + (1u << (22 - kept))) >> 23;
  } else {
    bq_u32 ratio = f32_bits(a / format.max_value);
    if (recipe->scale_rule == BQ_SCALE_RFLOOR) return u32_min(ratio >> 23, top);
    if (recipe->scale_rule == BQ_SCALE_RCEIL_LOG) ratio -= bq_log2f_slack(ratio) >> 1;
    return u32_min(bq_biased_ceil_log2(ratio), top);
  }
  const uint32_t max_exponent = (uint32_t)format.max_exponent;
  return u32_min(u32_max(exponent, u32_splat(max_exponent)) - max_exponent, top);
}

// Corrects the code of an even rule that works in float16. There a subnormal amax rounds up to
// 2^-14 or else to zero, and a scale of zero is replaced by 1.
BQ_INLINE bq_u32 bq_float16_e8m0_code(const bq_recipe *recipe, bq_format format, bq_f32 a,
                                      bq_u32 code) {
  if (recipe->scale_rule != BQ_SCALE_EVEN && recipe->scale_rule != BQ_SCALE_EVEN1) return code;
  const int32_t kept = recipe->scale_rule == BQ_SCALE_EVEN ? format.mantissa_bits : 1;
  const uint32_t threshold = (113u << 23) - (1u << (23 - kept));  // 2^-14 - 2^(-15 - kept)
  const bq_u32 rounded_up = u32_max(code, u32_splat(113u - (uint32_t)format.max_exponent));
  return u32_select(u32_above(u32_splat(threshold), f32_bits(a)), u32_splat(127), rounded_up);
}

// Returns 2^(code - 127), for a code up to 254.
BQ_INLINE bq_f32 bq_e8m0_value(bq_u32 code) {
  return f32_from_bits(u32_max(code << 23, u32_splat(0x400000)));
}

// Returns the E4M3 scale before it is clamped and rounded.
BQ_INLINE bq_f32 bq_wanted_scale(const bq_recipe *recipe, bq_format format, int32_t dtype,
                                 bq_tensor_scale tensor, bq_f32 a) {
  BQ_ASSERT_CASES(E4M3, BQ_RULE_BIT(BQ_SCALE_A_TIMES_GR) | BQ_RULE_BIT(BQ_SCALE_AR_TIMES_G) |
                            BQ_RULE_BIT(BQ_SCALE_RATIO_TIMES_G) |
                            BQ_RULE_BIT(BQ_SCALE_RATIO_OVER_D) |
                            BQ_RULE_BIT(BQ_SCALE_A_OVER_MAX_D));
  if (recipe->scale_rule == BQ_SCALE_A_TIMES_GR) return a * (tensor.encode * format.reciprocal);
  if (recipe->scale_rule == BQ_SCALE_AR_TIMES_G) return (a * format.reciprocal) * tensor.encode;
  if (recipe->scale_rule == BQ_SCALE_A_OVER_MAX_D) return a / (format.max_value * tensor.decode);
  const bq_f32 ratio = bq_round_to_work_dtype(recipe, dtype, a / format.max_value);
  return recipe->scale_rule == BQ_SCALE_RATIO_TIMES_G ? ratio * tensor.encode
                                                      : ratio / tensor.decode;
}

// A backend may define its own, which need be right only below 2^126 and may give NaN for zero.
#ifndef BQ_RECIPROCAL
#define BQ_RECIPROCAL(value) (1.0f / (value))
#endif

BQ_INLINE bq_f32 bq_two_level_factor(const bq_recipe *recipe, bq_tensor_scale tensor, bq_f32 s) {
  bq_f32 factor = s * tensor.decode;
  if (recipe->apply == BQ_APPLY_RECIPROCAL) {
    // A tensor scale that brings a finite amax to the largest scale keeps s * d below 2^126.
    const bool is_bounded = recipe->tensor_rule == BQ_TENSOR_AMAX && recipe->bound == BQ_BOUND_448;
    factor = is_bounded ? BQ_RECIPROCAL(factor) : 1.0f / factor;
  } else if (recipe->apply == BQ_APPLY_GUARDED_RECIPROCAL) {
    factor = 1.0f / f32_select(factor == 0.0f, f32_splat(1e8f), factor);
  } else if (recipe->apply == BQ_APPLY_DIVIDE_BY_RATIO) {
    factor = s / tensor.encode;
  } else if (recipe->apply != BQ_APPLY_DIVIDE_BY_PRODUCT) {
    factor = tensor.encode / s;
    if (recipe->apply == BQ_APPLY_BF16_RATIO) {
      factor = bq_round_number_to_bf16(f32_min(factor, f32_splat(bq_largest_finite(BQ_BFLOAT16))));
    }
  }
  // Clamp the factor to be finite and nonzero, so that it cannot turn a number into NaN.
  return f32_max(f32_min(factor, f32_splat(BQ_MAX_FLOAT)), f32_splat(BQ_MIN_SUBNORMAL));
}

// A backend with a conversion instruction defines these two before including this header.
#ifndef BQ_ROUND_SCALE
// These round a scale to its code, and give the value of a code.
#define BQ_ROUND_SCALE(wanted) bq_nearest_magnitude(bq_format_of(BQ_E4M3), wanted)
#define BQ_SCALE_VALUE(code) bq_decode(bq_format_of(BQ_E4M3), code)
// A scale that was just chosen is never negative or NaN.
#define BQ_CHOSEN_SCALE_VALUE(code) f32_from_bits(bq_magnitude_bits(bq_format_of(BQ_E4M3), code))
#else
#define BQ_CHOSEN_SCALE_VALUE BQ_SCALE_VALUE
#endif

// Clamps and rounds an E4M3 scale, and gives it with its factor.
BQ_INLINE bq_block_scale bq_e4m3_scale(const bq_recipe *recipe, bq_tensor_scale tensor,
                                       bq_f32 wanted) {
  if (recipe->zero_scale == BQ_ZERO_SCALE_ONE) {
    wanted = f32_select(wanted == 0.0f, f32_splat(1.0f), wanted);
  }
  wanted = f32_min(wanted, f32_splat(448.0f));
  if (recipe->min_scale != BQ_MIN_SCALE_ZERO) {
    const float least = recipe->min_scale == BQ_MIN_SCALE_NORMAL ? 0x1p-6f : 0x1p-9f;
    wanted = f32_max(wanted, f32_splat(least));
  }
  bq_block_scale scale;
  scale.stored = BQ_ROUND_SCALE(wanted);
  if (recipe->zero_scale == BQ_ZERO_SCALE_EIGHTH) {
    scale.stored = u32_select(scale.stored == 0u, u32_splat(0x20), scale.stored);
  }
  scale.factor = bq_two_level_factor(recipe, tensor, BQ_CHOSEN_SCALE_VALUE(scale.stored));
  return scale;
}

// Whether the recipe marks a block with this amax as NaN. Its codes are then all zero.
BQ_INLINE bq_mask bq_is_nan_block(const bq_recipe *recipe, bq_f32 amax) {
  const uint32_t last_good =
      recipe->non_finite == BQ_NON_FINITE_NAN_BLOCK ? BQ_EXPONENT_FIELD - 1 : BQ_NAN_BITS;
  return u32_above(f32_bits(amax), u32_splat(last_good));
}

// Chooses a block's stored scale and its factor. `amax` has a clear sign. It skips NaN if the
// recipe saturates, and otherwise is NaN or Inf for a block that holds either. `dtype` is the
// input's.
BQ_INLINE bq_block_scale bq_choose_scale(const bq_recipe *recipe, bq_format format, int32_t dtype,
                                         bq_tensor_scale tensor, bq_f32 amax) {
  bq_block_scale scale;
  uint32_t nan_scale;
  if (bq_scale_format_of(recipe) == BQ_SCALES_E8M0) {
    nan_scale = 0xFF;
    scale.stored = bq_e8m0_code(recipe, format, amax);
    if (recipe->work_dtype == BQ_WORK_INPUT && dtype == BQ_FLOAT16) {
      scale.stored = bq_float16_e8m0_code(recipe, format, amax, scale.stored);
    }
    scale.factor = bq_e8m0_value(254u - scale.stored);
  } else if (bq_scale_format_of(recipe) == BQ_SCALES_E4M3) {
    nan_scale = 0x7F;
    scale = bq_e4m3_scale(recipe, tensor, bq_wanted_scale(recipe, format, dtype, tensor, amax));
  } else {
    BQ_ASSERT_CASES(FLOAT32, BQ_RULE_BIT(BQ_SCALE_POWER_OF_TWO) | BQ_RULE_BIT(BQ_SCALE_FREE));
    nan_scale = BQ_NAN_BITS;
    bq_f32 factor = f32_max(format.max_value / amax, f32_splat(BQ_MIN_NORMAL));
    factor = f32_select(bq_is_finite(factor), factor, f32_splat(bq_largest_finite(dtype)));
    factor = f32_select((amax == 0.0f) | (amax > BQ_MAX_FLOAT), f32_splat(1.0f), factor);
    if (recipe->scale_rule == BQ_SCALE_POWER_OF_TWO) {
      scale.factor = f32_from_bits(f32_bits(factor) & BQ_EXPONENT_FIELD);
      scale.stored = f32_bits(bq_e8m0_value(254u - (f32_bits(factor) >> 23)));
    } else {
      scale.factor = factor;
      scale.stored = f32_bits(1.0f / factor);
    }
  }
  if (recipe->non_finite == BQ_NON_FINITE_NAN_BLOCK) {
    scale.stored = u32_select(bq_is_nan_block(recipe, amax), u32_splat(nan_scale), scale.stored);
  }
  return scale;
}

// Returns the number that multiplies the values of a block's codes when they are dequantized.
BQ_INLINE bq_f32 bq_decoded_scale(const bq_recipe *recipe, bq_format format, bq_f32 tensor_scale,
                                  bq_u32 stored) {
  if (bq_scale_format_of(recipe) == BQ_SCALES_FLOAT32) return f32_from_bits(stored);
  if (bq_scale_format_of(recipe) == BQ_SCALES_E8M0) {
    return f32_select(stored == 0xFFu, bq_nan(), bq_e8m0_value(stored));
  }
  const bq_f32 s = BQ_SCALE_VALUE(stored);
  if (recipe->tensor_rule == BQ_TENSOR_AMAX) {
    return (s * tensor_scale) * bq_reciprocal_of_range(recipe, format);
  }
  return recipe->tensor_rule == BQ_TENSOR_DECODE ? s * tensor_scale : s / tensor_scale;
}
