// Vectors of LANES 32-bit lanes, one output column in each. Define LANES first.
//
// An instruction set's file includes this and adds the rest of the vocabulary:
//
//   MAX_SUMS          how many running sums a register tile may hold
//   HIGH_IS_SPARE      defined if a sum uses only its `low`
//   NIBBLE_OPERANDS    how many vectors a vector of codes expands to
//   nibble_operand     one of those. Word i of a step multiplies operand i % NIBBLE_OPERANDS
//   arrange_step       eight int16 in the order in which add_nibbles wants their four words
//   add_nibbles        sum + operand * word
//   add_pairs          sum + two int16 of each lane * a word's two
//   load_widened       two int8 for each lane, as int16
//   add_quads          sum + four bytes of each lane * a word's four int8, where there is one
//                      instruction for it. The lane's bytes are int8 + QUAD_BIAS
//   add_octets         sum + the even and odd codes of each lane, as bytes, * two words of int8
//   total              a sum's value
//   multiply_add       a * b + c, rounded once
//
// The integer recipes of matmul also need these. A quad is four bytes in each lane.
//
//   HELD_VECTORS       how many vectors of columns keep a group's quads in registers
//   load_signed_bytes  an int8 for each lane
//   shuffle_bytes      bytes from the same 16 of a table, by indices below 16
//   add_byte_dots      sums[line][v] += `count` of quads[v], from `first` on, * the same words of
//                      one or two lines of int8. The quads' bytes are at most 24, and `count` is 4
//                      or 8
//   HAS_SHORT_SUMS     defined if add_byte_dots sums half a group in 16 bits, with
//                      add_short_products, before it takes their short_total
//   ARRANGES_QUADS     defined if add_byte_dots wants them as the set's arrange_quads leaves them
//   INT4_ISA           defined as another set, if this one has no matmul_int4 of its own
//
// Sums wrap modulo 2^32, and nothing on the way to them saturates.
#pragma once

#include <string.h>

#include "core/base.h"

#define VECTOR_BYTES (LANES * 4)

typedef uint32_t lanes __attribute__((vector_size(VECTOR_BYTES)));
typedef int32_t signed_lanes __attribute__((vector_size(VECTOR_BYTES)));
typedef uint16_t half_lanes __attribute__((vector_size(VECTOR_BYTES)));
typedef float floats __attribute__((vector_size(VECTOR_BYTES)));

// An instruction set that needs only `low` pays nothing for `high`.
typedef struct sum {
  lanes low, high;
} sum;

BQ_INLINE lanes load_lanes(const void *at) {
  lanes value;
  memcpy(&value, at, sizeof value);
  return value;
}

BQ_INLINE floats load_floats(const void *at) { return (floats)load_lanes(at); }

BQ_INLINE void store_lanes(void *at, lanes value) { memcpy(at, &value, sizeof value); }

BQ_INLINE lanes splat_word(const uint8_t *step, int word) {
  uint32_t value;
  memcpy(&value, step + 4 * word, sizeof value);
  return (lanes){0} + value;
}

// A lane's codes i and i + 4, as two int16.
BQ_INLINE lanes code_pair(lanes codes, int i) {
  const half_lanes shifted = (half_lanes)codes >> 4 * i;
  return (lanes)(i == 3 ? shifted : shifted & 15);
}

// A lane's even codes, or its odd ones, as four bytes.
BQ_INLINE lanes code_quad(lanes codes, int odd) { return (codes >> 4 * odd) & 0x0F0F0F0F; }

// The order that goes with code_pair, as indices of bytes.
#define PAIRED_ORDER 0, 1, 8, 9, 2, 3, 10, 11, 4, 5, 12, 13, 6, 7, 14, 15

enum { LINE_BYTES = 32, GROUP_QUADS = LINE_BYTES / 4 };

#define EACH_HELD(v) BQ_UNROLL for (int v = 0; v < HELD_VECTORS; v++)
#define BYTE_DOTS_PARAMETERS                                                                       \
  lanes sums[2][HELD_VECTORS], const lanes quads[HELD_VECTORS][GROUP_QUADS], int first, int count, \
      const uint8_t *x, int lines

#ifndef ARRANGES_QUADS
BQ_INLINE void arrange_quads(lanes quads[GROUP_QUADS]) { (void)quads; }
#endif
