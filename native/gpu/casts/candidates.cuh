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

// Gives four-over-six's error with no clamp and no division. The range is 3 or 21 times a power of
// two, so a quotient by it is never near a tie, and two products with parts of its reciprocal round
// as the division would.
template <bool kSquared>
BQ_DEVICE float quick_four_over_six_error(const bq_recipe &recipe, bq_scoring scoring,
                                          const float (&values)[BQ_RUN]) {
  constexpr auto low_part = [](double range) { return float(1 / range - float(1 / range)); };
  constexpr float kLow256 = low_part(256 * 6), kLow448 = low_part(448 * 6);
  const float high = bq_reciprocal_of_range(&recipe, bq_format_of(BQ_E2M1)),
              low = recipe.bound == BQ_BOUND_256 ? kLow256 : kLow448;
  float sum = 0.0f;
#pragma unroll
  for (int i = 0; i < BQ_RUN; i++) {
    const float a = fabsf(values[i]);
    const float product = nearest_e2m1(a * scoring.factor) * scoring.scale * scoring.multiplier;
    const float difference = __fmaf_rn(product, high, product * low) - a;
    const float term = kSquared ? difference * difference : fabsf(difference);
    sum = i ? sum + term : term;
  }
  return sum;
}

BQ_DEVICE bool can_score_quickly(const bq_recipe &recipe, bq_scoring scoring, uint32_t block_amax) {
  return !bq_searches(&recipe) && !bq_divides(&recipe) &&
         __uint_as_float(block_amax) * scoring.factor < 7.0f && scoring.multiplier >= 0x1p-60f &&
         scoring.multiplier <= 0x1p100f;
}

// Returns a run's error under one candidate. `weights` is read only in a search. With kIsTuned, the
// recipe is mostly constant, which leaves room for a second, quicker path.
template <bool kIsTuned, int kDtype>
BQ_DEVICE float run_error(const bq_recipe &recipe, bq_scoring scoring, const Fragment<kDtype> &run,
                          uint32_t block_amax, const RunWeights &weights) {
  float values[BQ_RUN];
  run.widen(values);
  if (kIsTuned && can_score_quickly(recipe, scoring, block_amax)) {
    return recipe.norm == BQ_NORM_SQUARED
               ? quick_four_over_six_error<true>(recipe, scoring, values)
               : quick_four_over_six_error<false>(recipe, scoring, values);
  }
  float sum = 0.0f;
#pragma unroll
  for (int i = 0; i < BQ_RUN; i++) {
    const float term = bq_error_term(&recipe, scoring, fabsf(values[i]));
    sum += bq_searches(&recipe) ? term * weights.values[i] : term;
  }
  return sum;
}

// Makes four-over-six's choice for a block of one run, with both candidates scored side by side.
template <int kDtype>
BQ_DEVICE bool is_four_better(const bq_recipe &recipe, bq_scoring six, bq_scoring four,
                              const Fragment<kDtype> &run, uint32_t block_amax) {
  // Four's scale is no smaller than six's, so its scaled elements are in range too.
  if (can_score_quickly(recipe, six, block_amax)) {
    float values[BQ_RUN];
    run.widen(values);
    const auto compare = [&](auto squared) {
      return quick_four_over_six_error<decltype(squared)::value>(recipe, four, values) <
             quick_four_over_six_error<decltype(squared)::value>(recipe, six, values);
    };
    return recipe.norm == BQ_NORM_SQUARED ? compare(Constant<true>()) : compare(Constant<false>());
  }
  float last = 0.0f, before = 0.0f;
#pragma unroll 1
  for (int index = 0; index < 2; index++) {
    before = last;
    last = run_error<false>(recipe, index ? four : six, run, block_amax, {});
  }
  return last < before;
}

// Replaces the scale rule's `scales` by the best candidates. `score(scorings, errors)` gives the
// error of each run's whole block, and all lanes of a warp call it together.
template <int kDtype, int kRuns, class Score>
BQ_DEVICE void choose_candidates(const bq_recipe &recipe, bq_tensor_scale tensor,
                                 const uint32_t (&amaxes)[kRuns], bq_block_scale (&scales)[kRuns],
                                 Score score) {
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
    score(scorings, errors);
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
