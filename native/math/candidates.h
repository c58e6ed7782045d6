// The choice of a block's scale among candidates, by the error that each would leave. The elements
// are E2M1. Include a lane vocabulary first.
#pragma once

#include "math/block_scale.h"

// Candidate 0 is the scale rule's own. Of candidates with equal errors, the first wins.
enum { BQ_MAX_CANDIDATES = 16 };

// A window's offsets from the code that the scale rule gives.
typedef struct bq_window {
  int32_t lowest;
  int32_t highest;
} bq_window;

BQ_INLINE bq_window bq_window_of(const bq_recipe *recipe) {
  const bq_window short_window = {-4, 1}, long_window = {-9, 6};
  return recipe->candidates == BQ_CANDIDATES_SHORT_WINDOW ? short_window : long_window;
}

BQ_INLINE int32_t bq_candidate_count(const bq_recipe *recipe) {
  const bq_window window = bq_window_of(recipe);
  if (bq_searches(recipe)) return window.highest - window.lowest + 1;
  return recipe->candidates == BQ_CANDIDATES_FOUR_OVER_SIX ? 2 : 1;
}

// Returns a candidate after the first, which is `first`.
BQ_INLINE bq_block_scale bq_later_candidate(const bq_recipe *recipe, int32_t dtype,
                                            bq_tensor_scale tensor, bq_f32 amax,
                                            bq_block_scale first, int32_t index) {
  if (!bq_searches(recipe)) {
    const bq_f32 wanted = bq_wanted_scale(recipe, bq_format_of(BQ_E2M1), dtype, tensor, amax);
    return bq_e4m3_scale(recipe, tensor, wanted * 1.5f);
  }
  const int32_t step = bq_window_of(recipe).lowest + index - 1;
  const int32_t offset = step < 0 ? step : step + 1;
  const bool is_e8m0 = bq_scale_format_of(recipe) == BQ_SCALES_E8M0;
  const uint32_t least = is_e8m0 ? 0 : recipe->min_scale == BQ_MIN_SCALE_NORMAL ? 8 : 1;
  // The codes are raised meanwhile, so that none is negative.
  const bq_u32 raised = first.stored + (uint32_t)(BQ_MAX_CANDIDATES + offset);
  const bq_u32 code = u32_max(raised, u32_splat(BQ_MAX_CANDIDATES + least)) - BQ_MAX_CANDIDATES;
  bq_block_scale scale;
  scale.stored = u32_min(code, u32_splat(is_e8m0 ? 254 : 126));
  scale.factor = is_e8m0 ? bq_e8m0_value(254u - scale.stored)
                         : bq_two_level_factor(recipe, tensor, BQ_CHOSEN_SCALE_VALUE(scale.stored));
  return scale;
}

// A backend with a quicker way defines this before including this header.
#ifndef BQ_NEAREST_E2M1
#define BQ_NEAREST_E2M1 bq_nearest_e2m1
// Returns the E2M1 value nearest to a magnitude of at most 6, ties to even. Adding 2^22 times its
// binade rounds it.
BQ_INLINE bq_f32 bq_nearest_e2m1(bq_f32 a) {
  const bq_f32 binade = f32_from_bits(bq_binade(bq_format_of(BQ_E2M1), a));
  return f32_exact_fma(binade, f32_splat(-0x1p22f), f32_exact_fma(binade, f32_splat(0x1p22f), a));
}
#endif

// Returns a weight as a share of its block's largest, or 1 if that is zero.
BQ_INLINE bq_f32 bq_relative_weight(bq_f32 weight, bq_f32 largest) {
  return f32_select(largest > 0.0f, weight / largest, f32_splat(1.0f));
}

// What turns the elements of a block into the terms of one candidate's error.
typedef struct bq_scoring {
  bq_f32 factor;
  bq_f32 scale;  // as dequantized in a search, and the E4M3 value in four-over-six
  // In a search, the power of two that brings the block's amax near 1. In four-over-six, the
  // tensor's amax.
  bq_f32 multiplier;
} bq_scoring;

BQ_INLINE bq_scoring bq_scoring_of(const bq_recipe *recipe, bq_tensor_scale tensor, bq_f32 amax,
                                   bq_block_scale candidate) {
  bq_scoring scoring;
  scoring.factor = candidate.factor;
  if (bq_searches(recipe)) {
    const bq_u32 field = u32_min(u32_max(f32_bits(amax) >> 23, u32_splat(1)), u32_splat(253));
    scoring.scale =
        bq_decoded_scale(recipe, bq_format_of(BQ_E2M1), tensor.stored, candidate.stored);
    scoring.multiplier = f32_from_bits((254u - field) << 23);
  } else {
    scoring.scale = BQ_SCALE_VALUE(candidate.stored);
    scoring.multiplier = tensor.stored;
  }
  return scoring;
}

// Returns what an element of this magnitude adds to its run's error, before any weight.
BQ_INLINE bq_f32 bq_error_term(const bq_recipe *recipe, bq_scoring scoring, bq_f32 magnitude) {
  const bq_f32 scaled =
      bq_divides(recipe) ? magnitude / scoring.factor : magnitude * scoring.factor;
  const bq_f32 value = BQ_NEAREST_E2M1(f32_min(scaled, f32_splat(6.0f))) * scoring.scale;
  const float range = bq_full_range(recipe, bq_format_of(BQ_E2M1));
  const bq_f32 difference = bq_searches(recipe) ? (value - magnitude) * scoring.multiplier
                                                : value * scoring.multiplier / range - magnitude;
  return recipe->norm == BQ_NORM_ABSOLUTE ? f32_abs(difference) : difference * difference;
}
