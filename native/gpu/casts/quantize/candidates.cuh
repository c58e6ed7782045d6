// The choice among a block's candidate scales. A thread scores its own runs, and its kernel adds
// the errors of the runs that share a scale.
#pragma once

#include "gpu/common/convert.cuh"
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
// as the division would. `rounded` gets the magnitudes of the codes, times kE2m1Shrink.
template <bool kSquared>
BQ_DEVICE float quick_four_over_six_error(const bq_recipe &recipe, bq_scoring scoring,
                                          const float (&values)[BQ_RUN], float (&rounded)[BQ_RUN]) {
  constexpr auto low_part = [](double range) { return float(1 / range - float(1 / range)); };
  constexpr float kLow256 = low_part(256 * 6), kLow448 = low_part(448 * 6);
  const float high = bq_reciprocal_of_range(&recipe, bq_format_of(BQ_E2M1)),
              low = recipe.bound == BQ_BOUND_256 ? kLow256 : kLow448;
  const float factor = scoring.factor * kE2m1Shrink, scale = scoring.scale * (1 / kE2m1Shrink);
  float sum = 0.0f;
#pragma unroll
  for (int i = 0; i < BQ_RUN; i++) {
    const float a = fabsf(values[i]);
    rounded[i] = nearest_e2m1(a * factor, kE2m1Shrink);
    const float product = rounded[i] * scale * scoring.multiplier;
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
    float rounded[BQ_RUN];
    return recipe.norm == BQ_NORM_SQUARED
               ? quick_four_over_six_error<true>(recipe, scoring, values, rounded)
               : quick_four_over_six_error<false>(recipe, scoring, values, rounded);
  }
  float sum = 0.0f;
#pragma unroll
  for (int i = 0; i < BQ_RUN; i++) {
    const float term = bq_error_term(&recipe, scoring, fabsf(values[i]));
    sum += bq_searches(&recipe) ? term * weights.values[i] : term;
  }
  return sum;
}

// Makes four-over-six's choice for a block of one 16-bit run, and gives the codes that were found
// in scoring it. Returns false if the block needs the general steps.
template <int kDtype>
BQ_DEVICE bool try_quick_four_over_six([[maybe_unused]] const bq_recipe &recipe,
                                       [[maybe_unused]] const bq_scoring (&scorings)[2],
                                       [[maybe_unused]] const Fragment<kDtype> &run,
                                       [[maybe_unused]] uint32_t block_amax,
                                       [[maybe_unused]] bool &takes_four,
                                       [[maybe_unused]] Codes &codes) {
#ifdef BQ_HAS_QUICK_E2M1
  // Four's scale is no smaller than six's, so its scaled elements are in range too.
  if (!can_score_quickly(recipe, scorings[0], block_amax)) return false;
  float values[BQ_RUN], errors[2];
  uint32_t magnitudes[2][4];
  run.widen(values);
  const auto score = [&](auto squared) {
#pragma unroll
    for (int index = 0; index < 2; index++) {
      float rounded[BQ_RUN];
      errors[index] = quick_four_over_six_error<decltype(squared)::value>(recipe, scorings[index],
                                                                          values, rounded);
#pragma unroll
      for (int i = 0; i < 4; i++) magnitudes[index][i] = ptx::cvt_e5m2x4(rounded + 4 * i);
    }
  };
  recipe.norm == BQ_NORM_SQUARED ? score(Constant<true>()) : score(Constant<false>());
  takes_four = errors[1] < errors[0];
#pragma unroll
  for (int i = 0; i < 4; i++) magnitudes[0][i] = takes_four ? magnitudes[1][i] : magnitudes[0][i];
  return sign_e2m1(magnitudes[0], run.words, codes);
#else
  return false;
#endif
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
