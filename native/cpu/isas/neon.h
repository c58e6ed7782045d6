// NEON. portable.h and vector_products.h say what each name means.
#pragma once

#ifndef BQ_FOR_PRODUCTS

#include <arm_neon.h>

#define BQ_LANES 4
#include "cpu/isas/common/vector_lanes.h"

BQ_INLINE bq_u32 u32_min(bq_u32 a, bq_u32 b) { return vminq_u32(a, b); }
BQ_INLINE bq_u32 u32_max(bq_u32 a, bq_u32 b) { return vmaxq_u32(a, b); }

// FMINNM and FMAXNM would not skip a signalling NaN.
BQ_INLINE bq_f32 f32_min(bq_f32 value, bq_f32 bound) {
  return f32_select(value < bound, value, bound);
}
BQ_INLINE bq_f32 f32_max(bq_f32 value, bq_f32 bound) {
  return f32_select(value > bound, value, bound);
}

BQ_INLINE bq_f32 f32_fma(bq_f32 a, bq_f32 b, bq_f32 c) { return vfmaq_f32(c, a, b); }

BQ_INLINE bq_f32 f32_round_to_f16(bq_f32 value) { return vcvt_f32_f16(vcvt_f16_f32(value)); }

BQ_INLINE void u32_multiply_wide(bq_u32 a, uint32_t b, bq_u32 *high, bq_u32 *low) {
  const uint32x4_t first = (uint32x4_t)vmull_n_u32(vget_low_u32(a), b);
  const uint32x4_t second = (uint32x4_t)vmull_high_n_u32(a, b);
  *high = vuzp2q_u32(first, second);
  *low = vuzp1q_u32(first, second);
}

BQ_INLINE bq_u32 u32_swap_lanes(bq_u32 value, int distance) {
  return distance == 1 ? vrev64q_u32(value) : vextq_u32(value, value, 2);
}

BQ_INLINE bq_u32 signed_max(bool halves, bq_u32 a, bq_u32 b) {
  return halves ? (bq_u32)vmaxq_s16((int16x8_t)a, (int16x8_t)b) : u32_max(a, b);
}

BQ_INLINE bq_u32 max_of_twos(bool halves, bq_u32 a, bq_u32 b) {
  return halves ? signed_max(true, vuzp1q_u32(a, b), vuzp2q_u32(a, b)) : (bq_u32)vpmaxq_u32(a, b);
}

BQ_INLINE bq_u32 max_of_eights(bool halves, const bq_u32 values[8]) {
  bq_u32 fours[4];
  BQ_UNROLL
  for (int i = 0; i < 4; i++) fours[i] = signed_max(halves, values[2 * i], values[2 * i + 1]);
  return max_of_twos(halves, max_of_twos(halves, fours[0], fours[1]),
                     max_of_twos(halves, fours[2], fours[3]));
}

BQ_INLINE bq_f32 f32_from_f16(bq_u32 bits) { return vcvt_f32_f16((float16x4_t)vmovn_u32(bits)); }

BQ_INLINE bq_f32 f32_load_halves(int32_t dtype, const void *from) {
  const uint8x8_t bytes = vld1_u8(from);
  if (dtype == BQ_FLOAT16) return vcvt_f32_f16((float16x4_t)bytes);
  return (bq_f32)vshll_n_u16((uint16x4_t)bytes, 16);
}

BQ_INLINE void f32_store_halves(int32_t dtype, void *to, bq_f32 value) {
  vst1_u8(to, dtype == BQ_FLOAT16 ? (uint8x8_t)vcvt_f16_f32(value)
                                  : (uint8x8_t)vshrn_n_u32((uint32x4_t)value, 16));
}

BQ_INLINE bq_u32 u32_load_bytes(const uint8_t *from) {
  uint32_t four;
  memcpy(&four, from, sizeof four);
  return (bq_u32)vqtbl1q_u8((uint8x16_t)vdupq_n_u32(four),
                            (uint8x16_t)(u32_lane_numbers() | 0xFFFFFF00u));
}

BQ_INLINE void u32_store_nontemporal(void *to, bq_u32 value) { memcpy(to, &value, sizeof value); }
BQ_INLINE void store_fence(void) {}

BQ_INLINE void u32_store_interleaved(void *to, const bq_u32 values[4]) {
  uint32_t lanes[16];
  const uint32x4x4_t four = {{values[0], values[1], values[2], values[3]}};
  vst4q_u32(lanes, four);
  memcpy(to, lanes, sizeof lanes);
}

BQ_INLINE bq_u32 bytes_pack(const bq_u32 values[4]) {
  return (bq_u32)vuzp1q_u8((uint8x16_t)vuzp1q_u16((uint16x8_t)values[0], (uint16x8_t)values[1]),
                           (uint8x16_t)vuzp1q_u16((uint16x8_t)values[2], (uint16x8_t)values[3]));
}

BQ_INLINE bq_u32 bytes_pack_signs(const bq_u32 values[4]) {
  return (bq_u32)vuzp2q_u8((uint8x16_t)vuzp2q_u16((uint16x8_t)values[0], (uint16x8_t)values[1]),
                           (uint8x16_t)vuzp2q_u16((uint16x8_t)values[2], (uint16x8_t)values[3]));
}

BQ_INLINE bq_u32 bytes_pack_fields(const bq_u32 values[4], int32_t shift, uint32_t limit) {
  uint16x8_t sums[4];
  BQ_UNROLL
  for (int i = 0; i < 4; i++) sums[i] = (uint16x8_t)(values[i] + (values[i] >> (23 - shift)));
  const uint8x16_t bytes =
      vqmovn_high_u16(vqmovn_u16(vuzp1q_u16(sums[0], sums[1])), vuzp1q_u16(sums[2], sums[3]));
  return (bq_u32)vminq_u8(bytes, vdupq_n_u8((uint8_t)limit));
}

BQ_INLINE bq_u32 load_bf16_magnitudes_and_signs(const uint8_t *from, bq_f32 magnitudes[4]) {
  const uint8x16_t loaded[2] = {vld1q_u8(from), vld1q_u8(from + 16)};
  BQ_UNROLL
  for (int i = 0; i < 2; i++) {
    const uint16x8_t positive = (uint16x8_t)((bq_u32)loaded[i] & 0x7FFF7FFFu);
    magnitudes[2 * i] = (bq_f32)vshll_n_u16(vget_low_u16(positive), 16);
    magnitudes[2 * i + 1] = (bq_f32)vshll_high_n_u16(positive, 16);
  }
  return (bq_u32)vuzp2q_u8(loaded[0], loaded[1]);
}

BQ_INLINE bq_u32 bytes_in_order(bq_u32 packed) { return packed; }

BQ_INLINE void bytes_store_nibbles(uint8_t *to, bq_u32 bytes) {
  vst1_u8(to, vmovn_u16(vsraq_n_u16((uint16x8_t)bytes, (uint16x8_t)bytes, 4)));
}

BQ_INLINE bq_u32 halves_load_bytes(const uint8_t *from) { return (bq_u32)vmovl_u8(vld1_u8(from)); }

BQ_INLINE void u32_store_triples(uint8_t *to, bq_u32 value) {
  const uint8x16_t order = {0, 1, 2, 4, 5, 6, 8, 9, 10, 12, 13, 14};
  const uint8x16_t joined = vqtbl1q_u8((uint8x16_t)value, order);
  const uint32_t last = vgetq_lane_u32((uint32x4_t)joined, 2);
  vst1_u8(to, vget_low_u8(joined));
  memcpy(to + 8, &last, sizeof last);
}

BQ_INLINE bq_u32 u32_load_triples(const uint8_t *from) {
  // The second load starts four bytes early, to end with the last triple.
  const uint8x16_t order = {0, 1, 2, 0, 3, 4, 5, 0, 6, 7, 12, 0, 13, 14, 15, 0};
  return (bq_u32)vqtbl1q_u8(vcombine_u8(vld1_u8(from), vld1_u8(from + 4)), order);
}

BQ_INLINE bq_u32 elements_zip(int bytes, bool high, bq_u32 a, bq_u32 b) {
#define ZIP(suffix, type) \
  (bq_u32)(high ? vzip2q_##suffix((type)a, (type)b) : vzip1q_##suffix((type)a, (type)b))
  if (bytes == 8) return ZIP(u64, uint64x2_t);
  if (bytes == 4) return ZIP(u32, uint32x4_t);
  return bytes == 2 ? ZIP(u16, uint16x8_t) : ZIP(u8, uint8x16_t);
#undef ZIP
}

BQ_INLINE void bytes_store_parts(uint8_t *to, int64_t stride, bq_u32 bytes) {
  (void)stride;
  vst1q_u8(to, (uint8x16_t)bytes);
}

#else

#define NIBBLE_OPERANDS 4
#define STEP_ORDER PAIRED_ORDER
#include "cpu/isas/common/arm_products.h"

BQ_INLINE lanes nibble_operand(lanes codes, int index) { return code_pair(codes, index); }

BQ_INLINE sum add_nibbles(sum s, lanes operand, const uint8_t *step, int word) {
  return add_pairs(s, operand, step, word);
}

BQ_INLINE sum add_octets(sum s, lanes even, lanes odd, const uint8_t *step) {
  const int8x16_t a = (int8x16_t)even, b = (int8x16_t)splat_word(step, 0);
  const int8x16_t c = (int8x16_t)odd, d = (int8x16_t)splat_word(step, 1);
  const int16x8_t low =
      vmlal_s8(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vget_low_s8(c), vget_low_s8(d));
  const int16x8_t high = vmlal_high_s8(vmull_high_s8(a, b), c, d);
  return (sum){(lanes)vpadalq_s16((int32x4_t)s.low, low),
               (lanes)vpadalq_s16((int32x4_t)s.high, high)};
}

BQ_INLINE lanes total(sum s) { return vpaddq_u32(s.low, s.high); }

// Eight products are at most 24576, so each byte of a quad has a sum of 16 bits.
BQ_INLINE void add_byte_dots(BYTE_DOTS_PARAMETERS) {
  BQ_UNROLL for (int line = 0; line < lines; line++) EACH_HELD(v) {
    int16x8_t low = vdupq_n_s16(0), high = low;
    BQ_UNROLL for (int i = first; i < first + count; i++) {
      const int8x16_t a = (int8x16_t)quads[v][i],
                      b = (int8x16_t)splat_word(x + line * LINE_BYTES, i);
      low = vmlal_s8(low, vget_low_s8(a), vget_low_s8(b));
      high = vmlal_high_s8(high, a, b);
    }
    sums[line][v] += (lanes)vpaddq_s32(vpaddlq_s16(low), vpaddlq_s16(high));
  }
}

#endif
