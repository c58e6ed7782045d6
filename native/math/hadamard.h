// The 16-point Hadamard transform, on 16 values per lane. Include a lane vocabulary first.
#pragma once

#include "math/floats.h"

BQ_INLINE void bq_flip_signs(bq_f32 run[BQ_RUN], uint32_t signs) {
  BQ_UNROLL
  for (int i = 0; i < BQ_RUN; i++) {
    run[i] = f32_from_bits(f32_bits(run[i]) ^ (signs << (31 - i) & BQ_SIGN_BIT));
  }
}

// Applies the butterflies of strides 2^first_level to 8, in that order.
BQ_INLINE void bq_butterflies_from(int first_level, bq_f32 run[BQ_RUN]) {
  BQ_UNROLL
  for (int level = first_level; level < 4; level++) {
    BQ_UNROLL
    for (int i = 0; i < BQ_RUN; i++) {
      const int partner = i ^ 1 << level;
      if (partner < i) continue;
      const bq_f32 first = run[i], second = run[partner];
      run[i] = first + second;
      run[partner] = first - second;
    }
  }
}

// Applies all the butterflies, and divides by 4. The signs are flipped before it, or after it in
// the inverse.
BQ_INLINE void bq_butterfly(bq_f32 run[BQ_RUN]) {
  bq_butterflies_from(0, run);
  BQ_UNROLL
  for (int i = 0; i < BQ_RUN; i++) run[i] = run[i] * 0.25f;
}
