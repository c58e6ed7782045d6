// The tensor scale of a two-level recipe. Include scalar_lanes.h first.
#pragma once

#include "core/groups.h"
#include "math/block_scale.h"

// A factor that is not a positive normal number is replaced by 1.
BQ_INLINE bq_tensor_scale bq_tensor_scale_from_factor(const bq_recipe *recipe, float factor) {
  if (!(factor >= BQ_MIN_NORMAL && bq_is_finite(factor))) factor = 1.0f;
  const float inverse = 1.0f / factor;
  const bool is_decode = recipe->tensor_rule == BQ_TENSOR_DECODE;
  const bq_tensor_scale scale = {factor, is_decode ? inverse : factor,
                                 is_decode ? factor : inverse};
  return scale;
}

BQ_INLINE float bq_factor_of_amax(const bq_recipe *recipe, bq_format format, int32_t dtype,
                                  float amax) {
  const float range = bq_full_range(format);
  if (amax == 0.0f) return 1.0f;
  if (recipe->tensor_rule == BQ_TENSOR_DECODE) return f32_max(amax / range, BQ_MIN_NORMAL);
  if (recipe->tensor_rule == BQ_TENSOR_ENCODE_RECIPROCAL) {
    return bq_round_to_work_dtype(recipe, dtype,
                                  bq_round_to_work_dtype(recipe, dtype, 1.0f / amax) * range);
  }
  return f32_min(range / amax, BQ_MAX_FLOAT);
}

// Returns the number that a member's tensor scale starts from, which was measured or given.
BQ_INLINE float bq_tensor_input(const bq_cast_job *job, int output, int64_t member) {
  const bq_quantized *q = &job->quantized[output];
  return q->scale_source == BQ_SOURCE_MEASURE ? *bq_measured_amax(job, member, output)
                                              : bq_given_scale(q, member);
}

BQ_INLINE bq_tensor_scale bq_tensor_scale_of(const bq_recipe *recipe, bq_format format,
                                             int32_t dtype, int32_t source, float input) {
  const float amax = f32_from_bits(f32_bits(input) & ~BQ_SIGN_BIT);
  const float factor =
      source == BQ_SOURCE_FACTOR ? input : bq_factor_of_amax(recipe, format, dtype, amax);
  bq_tensor_scale scale = bq_tensor_scale_from_factor(recipe, factor);
  if (recipe->tensor_rule == BQ_TENSOR_AMAX) scale.stored = amax;
  return scale;
}
