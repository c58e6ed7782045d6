// The choice of a group's scale and zero point, by the error that each candidate would leave. The
// inner loops run across the candidate scales, so they vectorize and still add in order.
#include "cpu/matmul/int4/int4.h"
#include "cpu/matmul/int4/load_group.h"

// The candidate scales are 20/32 to 35/32 of the plain one.
enum { SCALES = 16, LEAST_NUMERATOR = 20, DENOMINATOR = 32, ZEROS = 3 };

// Fills `weights` with shares of the group's largest importance, or with 1 if that is zero.
static void load_weights(const float *importance, int64_t first, int count, float *weights) {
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

bq_int4_levels bq_search_int4_levels(const bq_int4_job *job, int64_t first, const float *values,
                                     int count, float amax, bq_int4_levels plain) {
  float weights[BQ_INT4_MAX_GROUP], scales[SCALES], steps[BQ_INT4_MAX_GROUP][SCALES];
  load_weights(job->importance, first, count, weights);
  for (int s = 0; s < SCALES; s++)
    scales[s] = plain.scale * ((float)(LEAST_NUMERATOR + s) / DENOMINATOR);
  for (int i = 0; i < count; i++) {
    ROLLED
    for (int s = 0; s < SCALES; s++) steps[i][s] = nearest_integer(values[i] / scales[s]);
  }

  const int32_t zeros[ZEROS] = {plain.zero, clamp(plain.zero - 1, 0, 15),
                                clamp(plain.zero + 1, 0, 15)};
  const float per_unit = per_unit_of(amax);
  bq_int4_levels best = plain;
  float least = 0;
  for (int z = 0; z < (job->symmetric ? 1 : ZEROS); z++) {
    const float lowest = (float)-zeros[z], highest = (float)(15 - zeros[z]);
    float errors[SCALES] = {0};
    for (int i = 0; i < count; i++) {
      ROLLED
      for (int s = 0; s < SCALES; s++) {
        const float level = f32_min(f32_max(steps[i][s], lowest), highest);
        const float difference = (level * scales[s] - values[i]) * per_unit;
        errors[s] += difference * difference * weights[i];
      }
    }
    if (z == 0) least = errors[DENOMINATOR - LEAST_NUMERATOR];
    for (int s = 0; s < SCALES; s++) {
      if (!(errors[s] < least)) continue;
      least = errors[s];
      best = (bq_int4_levels){scales[s], zeros[z]};
    }
  }
  return best;
}
