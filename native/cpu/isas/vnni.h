// AVX-512 VNNI. vector_products.h says what each name means.
#pragma once

#define LANES 16
#define HAS_DOT_PRODUCTS
#include "cpu/isas/common/x86_products.h"

#define QUAD_BIAS 128

// This is assembly because gcc copies the sum to another register and back around the intrinsic.
#define DOT_PRODUCT(instruction, sum, a, b) \
  __asm__ volatile(instruction " %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b))

BQ_INLINE sum add_pairs(sum s, lanes pairs, const uint8_t *step, int word) {
  DOT_PRODUCT("vpdpwssd", s.low, pairs, splat_word(step, word));
  return s;
}

BQ_INLINE sum add_quads(sum s, lanes quads, const uint8_t *step, int word) {
  DOT_PRODUCT("vpdpbusd", s.low, quads, splat_word(step, word));
  return s;
}

BQ_INLINE sum add_octets(sum s, lanes even, lanes odd, const uint8_t *step) {
  return add_quads(add_quads(s, even, step, 0), odd, step, 1);
}

BQ_INLINE void add_byte_dots(BYTE_DOTS_PARAMETERS) {
  BQ_UNROLL for (int i = first; i < first + count; i++) {
    BQ_UNROLL for (int line = 0; line < lines; line++) EACH_HELD(v) {
      sums[line][v] =
          add_quads((sum){.low = sums[line][v]}, quads[v][i], x + line * LINE_BYTES, i).low;
    }
  }
}
