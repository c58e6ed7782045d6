// Blocks that hold NaN or Inf are rare. The tile functions ignore them, and these two steps put
// them right. Both take the maxima of block_maxima.
#pragma once

#include "cpu/casts/tile_functions.h"

// Recomputes each NaN maximum without the NaN, as a recipe that saturates requires.
void bq_skip_nan(const bq_tile *tile, bq_blocking blocking, uint32_t *maxima);

// Corrects codes that have a byte each. It zeroes the codes of a block that the recipe marks as
// NaN, and in other blocks gives each NaN the NaN code.
void bq_fix_nonfinite_codes(const bq_tile *tile, const bq_coding *coding, const uint32_t *maxima);
