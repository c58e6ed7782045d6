// The part of the vocabulary of vector_products.h that is the same with the NEON dot product and
// without. Define STEP_ORDER first: the bytes that arrange_step takes, in its order.
#pragma once

#include <arm_neon.h>

#define LANES 4
#define MAX_SUMS 8
#define HELD_VECTORS 2

#include "cpu/isas/common/vector_products.h"

// Lanes 0 and 1 are summed in `low` and lanes 2 and 3 in `high`, each in two halves.
BQ_INLINE sum add_pairs(sum s, lanes pairs, const uint8_t *step, int word) {
  const int16x8_t a = (int16x8_t)pairs, b = (int16x8_t)splat_word(step, word);
  return (sum){(lanes)vmlal_s16((int32x4_t)s.low, vget_low_s16(a), vget_low_s16(b)),
               (lanes)vmlal_high_s16((int32x4_t)s.high, a, b)};
}

BQ_INLINE lanes load_widened(const void *at) { return (lanes)vmovl_s8(vld1_s8(at)); }

BQ_INLINE void arrange_step(uint8_t *to, const void *from) {
  vst1q_u8(to, vqtbl1q_u8(vld1q_u8(from), (uint8x16_t){STEP_ORDER}));
}

BQ_INLINE floats multiply_add(floats a, floats b, floats c) { return vfmaq_f32(c, a, b); }

BQ_INLINE lanes load_signed_bytes(const void *at) {
  return (lanes)vmovl_s16(vget_low_s16(vmovl_s8(vget_low_s8((int8x16_t)splat_word(at, 0)))));
}

BQ_INLINE lanes shuffle_bytes(lanes table, lanes indices) {
  return (lanes)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)indices);
}
