// The choice of a group's scale and zero point, by the error that each candidate would leave. The
// inner loops run across the candidate scales, so they vectorize and still add in order.
#pragma once

#include "cpu/matmul/int4/int4.h"
#include "cpu/matmul/int4/load_group.h"

// The candidate scales are 20/32 to 35/32 of the plain one.
enum { SCALES = 16, LEAST_NUMERATOR = 20, DENOMINATOR = 32, ZEROS = 3 };

// Too few to unroll a loop over the scales before it is vectorized, and enough to do so after,
// which keeps its sums in registers.
#define UNROLLED_AS_VECTORS _Pragma("GCC unroll 4")

// Fills `weights` with shares of the group's largest importance, or with 1 if that is zero.
static void load_importance(const float *importance, int64_t first, int count, float *weights) {
  float largest = 0;
  if (importance) {
    memcpy(weights, (const uint8_t *)importance + 4 * first, 4 * (size_t)count);
    largest = finite_amax(weights, count);
  }
  if (largest > 0) {
    for (int i = 0; i < count; i++) weights[i] /= largest;
  } else {
    for (int i = 0; i < count; i++) weights[i] = 1.0f;
  }
}

// Returns the power of two that brings amax near 1, so that squared errors stay in range.
static float per_unit_of(float amax) {
  return f32_from_bits((uint32_t)(254 - clamp((int32_t)(f32_bits(amax) >> 23), 1, 253)) << 23);
}

typedef struct searched_group {
  const float *values;
  int count;
  float per_unit;
  float weights[BQ_INT4_MAX_GROUP];
  float scales[SCALES];
  float steps[BQ_INT4_MAX_GROUP][SCALES];  // each value over each scale, rounded
} searched_group;

// Gives each scale's error under one zero point. The first call also fills the group's steps, so
// that the divisions overlap other work.
BQ_INLINE void score_scales(bool is_first, searched_group *restrict group, int32_t zero,
                            float *restrict errors) {
  const float lowest = (float)-zero, highest = (float)(15 - zero);
  float sums[SCALES] = {0};
  for (int i = 0; i < group->count; i++) {
    const float value = group->values[i];
    UNROLLED_AS_VECTORS
    for (int s = 0; s < SCALES; s++) {
      if (is_first) group->steps[i][s] = nearest_integer(value / group->scales[s]);
      const float level = f32_min(f32_max(group->steps[i][s], lowest), highest);
      const float difference = (level * group->scales[s] - value) * group->per_unit;
      sums[s] += difference * difference * group->weights[i];
    }
  }
  UNROLLED_AS_VECTORS
  for (int s = 0; s < SCALES; s++) errors[s] = sums[s];
}

static bq_int4_levels search_levels(const bq_int4_job *job, int64_t first, const float *values,
                                    int count, float amax, bq_int4_levels plain) {
  searched_group group;
  group.values = values, group.count = count, group.per_unit = per_unit_of(amax);
  load_importance(job->importance, first, count, group.weights);
  for (int s = 0; s < SCALES; s++)
    group.scales[s] = plain.scale * ((float)(LEAST_NUMERATOR + s) / DENOMINATOR);

  const int32_t zeros[ZEROS] = {plain.zero, clamp(plain.zero - 1, 0, 15),
                                clamp(plain.zero + 1, 0, 15)};
  float errors[SCALES];
  score_scales(true, &group, plain.zero, errors);
  bq_int4_levels best = plain;
  float least = errors[DENOMINATOR - LEAST_NUMERATOR];
  for (int z = 0; z < (job->symmetric ? 1 : ZEROS); z++) {
    if (z) score_scales(false, &group, zeros[z], errors);
    for (int s = 0; s < SCALES; s++) {
      if (!(errors[s] < least)) continue;
      least = errors[s];
      best = (bq_int4_levels){group.scales[s], zeros[z]};
    }
  }
  return best;
}
