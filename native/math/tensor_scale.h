// The tensor scale of a two-level recipe. Include a lane vocabulary first.
#pragma once

#include "math/block_scale.h"

// A factor that is not a positive normal number is replaced by 1.
BQ_INLINE bq_tensor_scale bq_tensor_scale_from_factor(const bq_recipe *recipe, bq_f32 factor) {
  factor = f32_select((factor >= BQ_MIN_NORMAL) & bq_is_finite(f32_abs(factor)), factor,
                      f32_splat(1.0f));
  const bq_f32 inverse = 1.0f / factor;
  const bool is_decode = recipe->tensor_rule == BQ_TENSOR_DECODE;
  const bq_tensor_scale scale = {factor, is_decode ? inverse : factor,
                                 is_decode ? factor : inverse};
  return scale;
}

BQ_INLINE bq_f32 bq_factor_of_amax(const bq_recipe *recipe, bq_format format, int32_t dtype,
                                   bq_f32 amax) {
  const float range = bq_full_range(recipe, format);
  bq_f32 factor;
  if (recipe->tensor_rule == BQ_TENSOR_DECODE) {
    factor = f32_max(amax / range, f32_splat(BQ_MIN_NORMAL));
  } else if (recipe->tensor_rule == BQ_TENSOR_ENCODE_RECIPROCAL) {
    factor = bq_round_to_work_dtype(recipe, dtype,
                                    bq_round_to_work_dtype(recipe, dtype, 1.0f / amax) * range);
  } else {
    factor = f32_min(range / amax, f32_splat(BQ_MAX_FLOAT));
  }
  return f32_select(amax == 0.0f, f32_splat(1.0f), factor);
}

// `input` is the amax, or the factor if `source` says so.
BQ_INLINE bq_tensor_scale bq_tensor_scale_of(const bq_recipe *recipe, bq_format format,
                                             int32_t dtype, int32_t source, bq_f32 input) {
  const bq_f32 amax = f32_from_bits(f32_bits(input) & ~BQ_SIGN_BIT);
  const bq_f32 factor =
      source == BQ_SOURCE_FACTOR ? input : bq_factor_of_amax(recipe, format, dtype, amax);
  bq_tensor_scale scale = bq_tensor_scale_from_factor(recipe, factor);
  if (recipe->tensor_rule == BQ_TENSOR_AMAX) scale.stored = amax;
  return scale;
}
