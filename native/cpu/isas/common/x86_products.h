// The vocabulary of vector_products.h on x86. Define LANES first, and HAS_DOT_PRODUCTS if the
// instruction set brings its own add_pairs, add_octets and add_byte_dots.
#pragma once

#include <immintrin.h>

#include "cpu/isas/common/vector_products.h"

#if LANES == 8
#define MAX_SUMS 8
#define HELD_VECTORS 1
#define INTRINSIC(name) _mm256_##name
typedef __m256i integers;
#else
#define MAX_SUMS 16
#define HELD_VECTORS 2
#define INTRINSIC(name) _mm512_##name
typedef __m512i integers;
#endif

#define NIBBLE_OPERANDS 4
#define HIGH_IS_SPARE

// Hides a sum from the optimizer. Otherwise it regroups a loop's additions, and spills the sums to
// make room.
BQ_INLINE sum opaque_sum(lanes value) {
  __asm__ volatile("" : "+v"(value));
  return (sum){.low = value};
}

BQ_INLINE lanes pair_products(lanes a, lanes b) {
  return (lanes)INTRINSIC(madd_epi16)((integers)a, (integers)b);
}

#ifdef HAS_DOT_PRODUCTS

BQ_INLINE sum add_pairs(sum s, lanes pairs, const uint8_t *step, int word);

#else

BQ_INLINE sum add_pairs(sum s, lanes pairs, const uint8_t *step, int word) {
  return opaque_sum(s.low + pair_products(pairs, splat_word(step, word)));
}

BQ_INLINE half_lanes byte_products(lanes codes, const uint8_t *step, int word) {
  return (half_lanes)INTRINSIC(maddubs_epi16)((integers)codes, (integers)splat_word(step, word));
}

// Four products of a code and an int8 are at most 7680, so 16 bits hold them.
BQ_INLINE sum add_octets(sum s, lanes even, lanes odd, const uint8_t *step) {
  const half_lanes products = byte_products(even, step, 0) + byte_products(odd, step, 1);
  return opaque_sum(s.low + pair_products((lanes)products, (lanes){0} + 0x00010001));
}

#define HAS_SHORT_SUMS

// Eight products are at most 24576, so this many quads can be summed in 16 bits.
enum { SHORT_QUADS = 4 };

BQ_INLINE half_lanes add_short_products(half_lanes s, lanes quads, const uint8_t *line, int word) {
  return (half_lanes)opaque_sum((lanes)(s + byte_products(quads, line, word))).low;
}

BQ_INLINE lanes short_total(half_lanes s) {
  return pair_products((lanes)s, (lanes){0} + 0x00010001);
}

BQ_INLINE void add_byte_dots(BYTE_DOTS_PARAMETERS) {
  BQ_UNROLL for (int line = 0; line < lines; line++) {
    BQ_UNROLL for (int start = first; start < first + count; start += SHORT_QUADS) {
      half_lanes products[HELD_VECTORS] = {0};
      BQ_UNROLL for (int i = start; i < start + SHORT_QUADS; i++) EACH_HELD(v) {
        products[v] = add_short_products(products[v], quads[v][i], x + line * LINE_BYTES, i);
      }
      EACH_HELD(v) sums[line][v] += short_total(products[v]);
    }
  }
}

#endif

BQ_INLINE lanes nibble_operand(lanes codes, int index) { return code_pair(codes, index); }

BQ_INLINE void arrange_step(uint8_t *to, const void *from) {
  const __m128i order = _mm_setr_epi8(PAIRED_ORDER);
  _mm_storeu_si128((void *)to, _mm_shuffle_epi8(_mm_loadu_si128(from), order));
}

BQ_INLINE sum add_nibbles(sum s, lanes operand, const uint8_t *step, int word) {
  return add_pairs(s, operand, step, word);
}

BQ_INLINE lanes load_widened(const void *at) {
#if LANES == 8
  return (lanes)_mm256_cvtepi8_epi16(_mm_loadu_si128(at));
#else
  return (lanes)_mm512_cvtepi8_epi16(_mm256_loadu_si256(at));
#endif
}

BQ_INLINE lanes total(sum s) { return s.low; }

BQ_INLINE floats multiply_add(floats a, floats b, floats c) { return INTRINSIC(fmadd_ps)(a, b, c); }

BQ_INLINE lanes load_signed_bytes(const void *at) {
#if LANES == 8
  return (lanes)_mm256_cvtepi8_epi32(_mm_loadl_epi64(at));
#else
  return (lanes)_mm512_cvtepi8_epi32(_mm_loadu_si128(at));
#endif
}

BQ_INLINE lanes shuffle_bytes(lanes table, lanes indices) {
  return (lanes)INTRINSIC(shuffle_epi8)((integers)table, (integers)indices);
}
