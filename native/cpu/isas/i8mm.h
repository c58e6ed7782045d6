// NEON with the 8-bit matrix instructions, for the integer recipes alone. vector_products.h says
// what each name means.
#pragma once

#define INT4_ISA dotprod
#define ARRANGES_QUADS
#include "cpu/isas/dotprod.h"

// The instruction takes eight bytes of each of two columns, so two quads become columns 0 and 1,
// and columns 2 and 3.
BQ_INLINE void arrange_quads(lanes quads[GROUP_QUADS]) {
  BQ_UNROLL for (int i = 0; i < GROUP_QUADS; i += 2) {
    const lanes even = quads[i], odd = quads[i + 1];
    quads[i] = vzip1q_u32(even, odd);
    quads[i + 1] = vzip2q_u32(even, odd);
  }
}

// A single line is taken twice. A corner holds two columns of the first line, then of the second.
BQ_INLINE void add_byte_dots(BYTE_DOTS_PARAMETERS) {
  const int8_t *a = (const int8_t *)x, *b = a + (lines - 1) * LINE_BYTES;
  EACH_HELD(v) {
    int32x4_t corners[2] = {vdupq_n_s32(0), vdupq_n_s32(0)};
    BQ_UNROLL for (int i = first; i < first + count; i++) {
      const int8x16_t both = vcombine_s8(vld1_s8(a + i / 2 * 8), vld1_s8(b + i / 2 * 8));
      corners[i % 2] = vmmlaq_s32(corners[i % 2], both, (int8x16_t)quads[v][i]);
    }
    sums[0][v] += (lanes)vzip1q_s64((int64x2_t)corners[0], (int64x2_t)corners[1]);
    if (lines == 2) sums[1][v] += (lanes)vzip2q_s64((int64x2_t)corners[0], (int64x2_t)corners[1]);
  }
}
