// Plain C, and the model for the other instruction sets. A file has two parts: lanes, and under
// BQ_FOR_PRODUCTS the vocabulary of vector_products.h.
//
// The lanes are those of math/scalar_lanes.h, and the ways in which they meet memory and each
// other, which this file defines. A bq_u32 also serves as a bag of 2 * BQ_LANES halves or
// 4 * BQ_LANES bytes, in memory order. No address need be aligned, except where it says so.
#pragma once

#ifndef BQ_FOR_PRODUCTS

#include "blockquant.h"
#include "math/scalar_lanes.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "the kernels are little-endian");

// Bytes that elements_zip treats as a vector of their own.
#define BQ_PART_BYTES 4

BQ_INLINE bq_u32 u32_lane_numbers(void) { return 0; }

// Lane i takes lane i ^ distance, for a power of two below BQ_LANES.
BQ_INLINE bq_u32 u32_swap_lanes(bq_u32 value, int distance) {
  (void)distance;
  return value;
}

// Returns the greater of each signed 16-bit half, or of each whole lane, which must not be
// negative.
BQ_INLINE bq_u32 signed_max(bool halves, bq_u32 a, bq_u32 b) {
  if (!halves) return u32_max(a, b);
  return (((int32_t)a > (int32_t)b ? a : b) & 0xFFFF0000u) |
         (((int16_t)a > (int16_t)b ? a : b) & 0xFFFFu);
}

// With the operands' lanes laid end to end, lane i of the result is the signed_max of the i-th
// pair, or of the i-th eight.
BQ_INLINE bq_u32 max_of_twos(bool halves, bq_u32 a, bq_u32 b) { return signed_max(halves, a, b); }

BQ_INLINE bq_u32 max_of_eights(bool halves, const bq_u32 values[8]) {
  bq_u32 largest = values[0];
  for (int i = 1; i < 8; i++) largest = signed_max(halves, largest, values[i]);
  return largest;
}

BQ_INLINE bq_f32 f32_load_halves(int32_t dtype, const void *from) {
  uint16_t bits;
  memcpy(&bits, from, sizeof bits);
  return dtype == BQ_FLOAT16 ? f32_from_f16(bits) : f32_from_bits((bq_u32)bits << 16);
}

// Rounds to float16, or truncates to bfloat16. A NaN keeps its leading bits.
BQ_INLINE void f32_store_halves(int32_t dtype, void *to, bq_f32 value) {
  uint16_t bits = (uint16_t)(f32_bits(value) >> 16);
  if (dtype == BQ_FLOAT16) {
    const float a = fabsf(f32_round_to_f16(value));
    const bq_u32 rebias = a <= 65504.0f ? 112u << 10 : 224u << 10;
    bits = (uint16_t)((bits & 0x8000u) |
                      (a < 0x1p-14f ? (bq_u32)(a * 0x1p24f) : (f32_bits(a) >> 13) - rebias));
  }
  memcpy(to, &bits, sizeof bits);
}

// Loads BQ_LANES bytes, one into each lane.
BQ_INLINE bq_u32 u32_load_bytes(const uint8_t *from) { return *from; }

// Stores past the caches where it can, to an address aligned to the vector. Only store_fence orders
// it with other stores.
BQ_INLINE void u32_store_nontemporal(void *to, bq_u32 value) { memcpy(to, &value, sizeof value); }
BQ_INLINE void store_fence(void) {}

// Stores lane 0 of each of the four, then lane 1 of each, and so on.
BQ_INLINE void u32_store_interleaved(void *to, const bq_u32 values[4]) { memcpy(to, values, 16); }

// These two make a byte of each lane, in an order that bytes_in_order puts right. The first takes
// values up to 255. The second keeps a lane's top bit as the byte's, and leaves the rest undefined.
BQ_INLINE bq_u32 bytes_pack(const bq_u32 values[4]) {
  return values[0] | values[1] << 8 | values[2] << 16 | values[3] << 24;
}

BQ_INLINE bq_u32 bytes_pack_signs(const bq_u32 values[4]) {
  const bq_u32 tops[4] = {values[0] >> 24, values[1] >> 24, values[2] >> 24, values[3] >> 24};
  return bytes_pack(tops);
}

// Each lane is a float32 whose fraction is a signed 16-bit number, or Inf. Its byte is that number
// plus the exponent field << shift, or `limit` if that is less. The shift is from 1 to 6.
BQ_INLINE bq_u32 bytes_pack_fields(const bq_u32 values[4], int32_t shift, uint32_t limit) {
  bq_u32 sums[4];
  for (int i = 0; i < 4; i++)
    sums[i] = u32_min((values[i] + (values[i] >> (23 - shift))) & 0xFFFFu, limit);
  return bytes_pack(sums);
}

// Loads the magnitudes of 4 * BQ_LANES bfloat16 values, and returns their bytes_pack_signs.
BQ_INLINE bq_u32 load_bf16_magnitudes_and_signs(const uint8_t *from, bq_f32 magnitudes[4]) {
  bq_u32 values[4];
  for (int i = 0; i < 4; i++) {
    values[i] = f32_bits(f32_load_halves(BQ_BFLOAT16, from + 2 * i));
    magnitudes[i] = f32_abs(f32_from_bits(values[i]));
  }
  return bytes_pack_signs(values);
}

BQ_INLINE bq_u32 bytes_in_order(bq_u32 packed) { return packed; }

// Each byte is below 16 and takes four bits of memory, low bits first.
BQ_INLINE void bytes_store_nibbles(uint8_t *to, bq_u32 bytes) {
  bytes |= bytes >> 4;
  to[0] = (uint8_t)bytes;
  to[1] = (uint8_t)(bytes >> 16);
}

// Loads 2 * BQ_LANES bytes, one into each 16-bit half.
BQ_INLINE bq_u32 halves_load_bytes(const uint8_t *from) { return from[0] | (bq_u32)from[1] << 16; }

// These store and load the low three bytes of each lane. Loading leaves the fourth undefined.
BQ_INLINE void u32_store_triples(uint8_t *to, bq_u32 value) { memcpy(to, &value, 3); }

BQ_INLINE bq_u32 u32_load_triples(const uint8_t *from) {
  return from[0] | (bq_u32)from[1] << 8 | (bq_u32)from[2] << 16;
}

// Within each part, alternates the elements of a and b: from their low halves, or their high ones.
// An element has this many bytes, and is smaller than a part.
BQ_INLINE bq_u32 elements_zip(int bytes, bool high, bq_u32 a, bq_u32 b) {
  if (high) {
    a >>= 16;
    b >>= 16;
  }
  if (bytes == 2) return (a & 0xFFFFu) | b << 16;
  return (a & 0xFFu) | (b & 0xFFu) << 8 | (a & 0xFF00u) << 8 | (b & 0xFF00u) << 16;
}

// Part i goes to `to` + i * stride.
BQ_INLINE void bytes_store_parts(uint8_t *to, int64_t stride, bq_u32 bytes) {
  (void)stride;
  memcpy(to, &bytes, sizeof bytes);
}

#else

// This defines only the part of the vocabulary that matmul_int4 and matmul need.
#include <math.h>

#define LANES 4
#define MAX_SUMS 8
#define HELD_VECTORS 1
#define NIBBLE_OPERANDS 4
#define ONLY_NIBBLES

#include "cpu/isas/common/vector_products.h"

BQ_INLINE lanes nibble_operand(lanes codes, int index) { return code_pair(codes, index); }

BQ_INLINE void arrange_step(uint8_t *to, const void *from) {
  static const uint8_t order[] = {PAIRED_ORDER};
  for (int i = 0; i < 16; i++) to[i] = ((const uint8_t *)from)[order[i]];
}

// Splits each int16 into 256 * high + low, so that each product fits the 16-bit multiply that every
// vector unit has.
BQ_INLINE sum add_nibbles(sum s, lanes operand, const uint8_t *step, int word) {
  const half_lanes codes = (half_lanes)operand, pair = (half_lanes)splat_word(step, word);
  const lanes low = (lanes)(codes * (pair & 255)), high = (lanes)(codes * (pair >> 8 ^ 128));
  const lanes biased = (low & 0xFFFF) + (low >> 16) + (((high & 0xFFFF) + (high >> 16)) << 8);
  s.low += biased - (((operand & 0xFFFF) + (operand >> 16)) << 15);
  return s;
}

BQ_INLINE lanes total(sum s) { return s.low; }

BQ_INLINE floats multiply_add(floats a, floats b, floats c) {
  for (int lane = 0; lane < LANES; lane++) a[lane] = fmaf(a[lane], b[lane], c[lane]);
  return a;
}

BQ_INLINE lanes load_signed_bytes(const void *at) {
  const int8_t *bytes = at;
  return (lanes)(signed_lanes){bytes[0], bytes[1], bytes[2], bytes[3]};
}

static inline lanes shuffle_bytes(lanes table, lanes indices) {
  uint8_t from[VECTOR_BYTES], bytes[VECTOR_BYTES];
  store_lanes(from, table);
  store_lanes(bytes, indices);
  for (int i = 0; i < VECTOR_BYTES; i++) bytes[i] = from[bytes[i]];
  return load_lanes(bytes);
}

// Eight products are at most 24576, so the even bytes of a quad and the odd ones have sums of 16
// bits.
BQ_INLINE void add_byte_dots(BYTE_DOTS_PARAMETERS) {
  typedef int16_t signed_halves __attribute__((vector_size(VECTOR_BYTES)));
  BQ_UNROLL for (int line = 0; line < lines; line++) {
    half_lanes parts[2] = {0};
    BQ_UNROLL for (int i = first; i < first + count; i++) {
      const half_lanes a = (half_lanes)quads[0][i],
                       b = (half_lanes)splat_word(x + line * LINE_BYTES, i);
      parts[0] += (a & 255) * (half_lanes)((signed_halves)(b << 8) >> 8);
      parts[1] += (a >> 8) * (half_lanes)((signed_halves)b >> 8);
    }
    BQ_UNROLL for (int i = 0; i < 2; i++) {
      sums[line][0] +=
          (lanes)(((signed_lanes)((lanes)parts[i] << 16) >> 16) + ((signed_lanes)parts[i] >> 16));
    }
  }
}

#endif
