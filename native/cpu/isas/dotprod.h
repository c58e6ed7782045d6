// NEON with the dot product. vector_products.h says what each name means.
#pragma once

#define NIBBLE_OPERANDS 2
#define QUAD_BIAS 0

// An int16 is 256 times its signed high byte plus its unsigned low one. A step's words are the low
// bytes of its even and odd elements, then the high bytes, which are summed apart.
#define STEP_ORDER 0, 4, 8, 12, 2, 6, 10, 14, 1, 5, 9, 13, 3, 7, 11, 15
#include "cpu/isas/common/arm_products.h"

BQ_INLINE lanes nibble_operand(lanes codes, int index) { return code_quad(codes, index); }

BQ_INLINE sum add_nibbles(sum s, lanes operand, const uint8_t *step, int word) {
  const uint8x16_t codes = (uint8x16_t)operand, bytes = vld1q_u8(step);
  const int32x4_t high = (int32x4_t)s.high;
  if (word == 0) s.low = vdotq_laneq_u32(s.low, codes, bytes, 0);
  if (word == 1) s.low = vdotq_laneq_u32(s.low, codes, bytes, 1);
  if (word == 2) s.high = (lanes)vdotq_laneq_s32(high, (int8x16_t)codes, (int8x16_t)bytes, 2);
  if (word == 3) s.high = (lanes)vdotq_laneq_s32(high, (int8x16_t)codes, (int8x16_t)bytes, 3);
  return s;
}

BQ_INLINE sum add_quads(sum s, lanes quads, const uint8_t *step, int word) {
  s.low = (lanes)vdotq_s32((int32x4_t)s.low, (int8x16_t)quads, (int8x16_t)splat_word(step, word));
  return s;
}

BQ_INLINE sum add_octets(sum s, lanes even, lanes odd, const uint8_t *step) {
  return add_quads(add_quads(s, even, step, 0), odd, step, 1);
}

// This is wrong for the sums of add_pairs, which gains nothing from the dot product and so is left
// to the NEON kernels.
BQ_INLINE lanes total(sum s) { return s.low + (s.high << 8); }

#ifndef ARRANGES_QUADS
BQ_INLINE void add_byte_dots(BYTE_DOTS_PARAMETERS) {
  BQ_UNROLL for (int i = first; i < first + count; i += 4) {
    BQ_UNROLL for (int line = 0; line < lines; line++) EACH_HELD(v) {
      const int8x16_t words = (int8x16_t)load_lanes(x + line * LINE_BYTES + 4 * i);
      int32x4_t dots = (int32x4_t)sums[line][v];
      dots = vdotq_laneq_s32(dots, (int8x16_t)quads[v][i], words, 0);
      dots = vdotq_laneq_s32(dots, (int8x16_t)quads[v][i + 1], words, 1);
      dots = vdotq_laneq_s32(dots, (int8x16_t)quads[v][i + 2], words, 2);
      sums[line][v] = (lanes)vdotq_laneq_s32(dots, (int8x16_t)quads[v][i + 3], words, 3);
    }
  }
}
#endif
