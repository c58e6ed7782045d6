// The choice among a block's candidate scales. A thread scores its own runs, and its kernel adds
// the errors of the runs that share a scale.
#pragma once

#include "gpu/common/fragment.cuh"

namespace bq {

// The importance of a run's positions.
struct RunWeights {
  float values[BQ_RUN];

  // Loads those from `first` on, of a line of this length, and returns the largest. A weight that
  // the host would have refused counts as zero, and so do all if `importance` is null.
  BQ_DEVICE float load(const float *importance, int64_t first, int64_t length) {
    float largest = 0.0f;
#pragma unroll
    for (int i = 0; i < BQ_RUN; i++) {
      const float weight = importance && first + i < length ? importance[first + i] : 0.0f;
      values[i] = weight <= BQ_MAX_FLOAT ? fmaxf(weight, 0.0f) : 0.0f;
      largest = fmaxf(largest, values[i]);
    }
    return largest;
  }

  BQ_DEVICE void make_relative(float largest_of_block) {
#pragma unroll
    for (float &value : values) value = largest_of_block > 0.0f ? value / largest_of_block : 1.0f;
  }
};

// Returns a run's error under one candidate. `weights` is read only in a search.
template <int kDtype>
BQ_DEVICE float run_error(const bq_recipe &recipe, bq_scoring scoring, const Fragment<kDtype> &run,
                          const RunWeights &weights) {
  float values[BQ_RUN];
  run.widen(values);
  float sum = 0.0f;
#pragma unroll
  for (int i = 0; i < BQ_RUN; i++) {
    const float term = bq_error_term(&recipe, scoring, fabsf(values[i]));
    sum += bq_searches(&recipe) ? term * weights.values[i] : term;
  }
  return sum;
}

// Estimates that error from the distances of the scaled elements to their codes. The scaled
// elements must be below 7. The result is in units of the tensor's decode factor, or of its square.
template <bool kSquared, int kDtype>
BQ_DEVICE float estimated_error(bq_scoring scoring, const Fragment<kDtype> &run) {
  float values[BQ_RUN];
  run.widen(values);
  float sum = 0.0f;
#pragma unroll
  for (int i = 0; i < BQ_RUN; i++) {
    const float scaled = fabsf(values[i]) * scoring.factor,
                distance = nearest_e2m1(scaled) - scaled;
    sum = kSquared ? __fmaf_rn(distance, distance, sum) : sum + fabsf(distance);
  }
  return sum * (kSquared ? scoring.scale * scoring.scale : scoring.scale);
}

// Makes four-over-six's choice from estimates, and returns false if any of the warp's is in doubt.
//
// In units of a candidate's scale, a scaled element is below 7 and a distance below 1. The spec's
// term and ours take nine roundings of 2^-24 between them, so the distances differ by under
// 48 * 2^-24. With the roundings of the sums, a run's two errors differ by under 2^-13, in either
// norm. So estimates that are 2^-11 of the larger scale apart are in the spec's order. The bounds
// on the tensor's amax keep the spec's own terms from overflowing or underflowing.
template <bool kSquared, int kDtype, int kRuns, class Score>
BQ_DEVICE bool try_to_estimate(const bq_recipe &recipe, bq_tensor_scale tensor,
                               const uint32_t (&amaxes)[kRuns], bq_block_scale (&scales)[kRuns],
                               Score score) {
  bq_block_scale fours[kRuns];
  bq_scoring of_six[kRuns], of_four[kRuns];
#pragma unroll
  for (int i = 0; i < kRuns; i++) {
    const float amax = __uint_as_float(amaxes[i]);
    fours[i] = bq_later_candidate(&recipe, kDtype, tensor, amax, scales[i], 1);
    of_six[i] = bq_scoring_of(&recipe, tensor, amax, scales[i]);
    of_four[i] = bq_scoring_of(&recipe, tensor, amax, fours[i]);
  }
  const auto estimate = [](bq_scoring scoring, const Fragment<kDtype> &run, const RunWeights &) {
    return estimated_error<kSquared>(scoring, run);
  };
  float six_errors[kRuns], four_errors[kRuns];
  score(of_six, six_errors, estimate);
  score(of_four, four_errors, estimate);

  const bool is_bounded = tensor.stored >= 0x1p-30f && tensor.stored <= 0x1p50f;
  bool is_sure = true;
#pragma unroll
  for (int i = 0; i < kRuns; i++) {
    const float unit = kSquared ? of_four[i].scale * of_four[i].scale : of_four[i].scale;
    const float margin = (recipe.square ? BQ_RUN * 0x1p-11f : 0x1p-11f) * unit;
    const bool is_valid = is_bounded & (of_six[i].scale > 0.0f) &
                          (__uint_as_float(amaxes[i]) * of_six[i].factor < 7.0f);
    // Two candidates with one code are the same candidate.
    is_sure &= (fours[i].stored == scales[i].stored) |
               (is_valid & (fabsf(four_errors[i] - six_errors[i]) > margin));
  }
  if (!__all_sync(kFullMask, is_sure)) return false;
#pragma unroll
  for (int i = 0; i < kRuns; i++) {
    if (four_errors[i] < six_errors[i]) scales[i] = fours[i];
  }
  return true;
}

// Replaces the scale rule's `scales` by the best candidates. `score(scorings, errors, error_of)`
// adds up `error_of` over each run's whole block, and all lanes of a warp call it together. With
// kIsTuned, the recipe is mostly constant, which leaves room for a second, quicker path.
template <bool kIsTuned, int kDtype, int kRuns, class Score>
BQ_DEVICE void choose_candidates(const bq_recipe &recipe, bq_tensor_scale tensor,
                                 const uint32_t (&amaxes)[kRuns], bq_block_scale (&scales)[kRuns],
                                 Score score) {
  const bool can_estimate = recipe.candidates == BQ_CANDIDATES_FOUR_OVER_SIX &&
                            recipe.apply == BQ_APPLY_RECIPROCAL && recipe.block == BQ_RUN &&
                            recipe.zero_scale == BQ_ZERO_SCALE_KEEP;
  if (kIsTuned && can_estimate &&
      (recipe.norm == BQ_NORM_SQUARED
           ? try_to_estimate<true, kDtype>(recipe, tensor, amaxes, scales, score)
           : try_to_estimate<false, kDtype>(recipe, tensor, amaxes, scales, score)))
    return;
  const auto exact = [&](bq_scoring scoring, const Fragment<kDtype> &run,
                         const RunWeights &weights) {
    return run_error(recipe, scoring, run, weights);
  };
  bq_block_scale firsts[kRuns], candidates[kRuns];
  float least[kRuns] = {};
#pragma unroll
  for (int i = 0; i < kRuns; i++) firsts[i] = candidates[i] = scales[i];
#pragma unroll 1
  for (int index = 0; index < bq_candidate_count(&recipe); index++) {
    bq_scoring scorings[kRuns];
#pragma unroll
    for (int i = 0; i < kRuns; i++) {
      const float amax = __uint_as_float(amaxes[i]);
      if (index)
        candidates[i] = bq_later_candidate(&recipe, kDtype, tensor, amax, firsts[i], index);
      scorings[i] = bq_scoring_of(&recipe, tensor, amax, candidates[i]);
    }
    float errors[kRuns];
    score(scorings, errors, exact);
#pragma unroll
    for (int i = 0; i < kRuns; i++) {
      if (index == 0 || errors[i] < least[i]) {
        least[i] = errors[i];
        scales[i] = candidates[i];
      }
    }
  }
}

}  // namespace bq
