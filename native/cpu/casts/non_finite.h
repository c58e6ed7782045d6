// Blocks that hold NaN or Inf are rare. The tile functions ignore them, and these two steps put
// them right. Both take the maxima of block_maxima.
#pragma once

#include "cpu/casts/tile_functions.h"

// For a recipe that saturates, whose amaxes skip NaN.
void bq_skip_nan(const bq_tile *tile, bq_blocking blocking, uint32_t *maxima);

// Corrects codes of 8 bits: those of each NaN, or those of each block that the recipe marks.
void bq_fix_nonfinite_codes(const bq_tile *tile, const bq_coding *coding, const uint32_t *maxima);
