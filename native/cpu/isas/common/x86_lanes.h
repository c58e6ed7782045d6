// The part of the lane vocabulary that AVX2 and AVX-512 spell alike. Define BQ_LANES first, and
// X86(name) as the intrinsic of that width.
#pragma once

#include <immintrin.h>

#include "cpu/isas/common/vector_lanes.h"

typedef long long x86_integers __attribute__((vector_size(4 * BQ_LANES)));
typedef uint64_t x86_u64 __attribute__((vector_size(4 * BQ_LANES)));

// An intrinsic on two vectors of integers.
#define X86_PAIR(name, a, b) ((bq_u32)X86(name)((x86_integers)(a), (x86_integers)(b)))

BQ_INLINE bq_u32 u32_min(bq_u32 a, bq_u32 b) { return X86_PAIR(min_epu32, a, b); }
BQ_INLINE bq_u32 u32_max(bq_u32 a, bq_u32 b) { return X86_PAIR(max_epu32, a, b); }

// The instructions return their second operand if either is NaN.
BQ_INLINE bq_f32 f32_min(bq_f32 value, bq_f32 bound) { return X86(min_ps)(value, bound); }
BQ_INLINE bq_f32 f32_max(bq_f32 value, bq_f32 bound) { return X86(max_ps)(value, bound); }

BQ_INLINE bq_f32 f32_fma(bq_f32 a, bq_f32 b, bq_f32 c) { return X86(fmadd_ps)(a, b, c); }

#define X86_TO_F16(value) X86(cvtps_ph)(value, _MM_FROUND_TO_NEAREST_INT)

BQ_INLINE bq_f32 f32_round_to_f16(bq_f32 value) { return X86(cvtph_ps)(X86_TO_F16(value)); }

BQ_INLINE bq_u32 signed_max(bool halves, bq_u32 a, bq_u32 b) {
  return halves ? X86_PAIR(max_epi16, a, b) : X86_PAIR(max_epi32, a, b);
}

BQ_INLINE void store_fence(void) { _mm_sfence(); }

// Packing works within each 128-bit part, which is why the bytes come out of order.
BQ_INLINE bq_u32 bytes_pack(const bq_u32 values[4]) {
  return X86_PAIR(packus_epi16, X86_PAIR(packs_epi32, values[0], values[1]),
                  X86_PAIR(packs_epi32, values[2], values[3]));
}

BQ_INLINE bq_u32 bytes_pack_signs(const bq_u32 values[4]) {
  return X86_PAIR(packs_epi16, X86_PAIR(packs_epi32, values[0], values[1]),
                  X86_PAIR(packs_epi32, values[2], values[3]));
}

BQ_INLINE bq_u32 bytes_pack_fields(const bq_u32 values[4], int32_t shift, uint32_t limit) {
  // The exponent lies 7 bits up in the high half, so one multiply-add gives the sum << (7 - shift).
  const bq_u32 weights = u32_splat(0x10000u | 0x80u >> shift);
  bq_u32 halves[2];
  BQ_UNROLL
  for (int i = 0; i < 2; i++) {
    halves[i] = X86_PAIR(packs_epi32, X86_PAIR(madd_epi16, values[2 * i], weights),
                         X86_PAIR(madd_epi16, values[2 * i + 1], weights));
    halves[i] = X86_PAIR(mulhi_epu16, halves[i], u32_splat(0x02000200u << shift));
  }
  return X86_PAIR(min_epu8, X86_PAIR(packus_epi16, halves[0], halves[1]),
                  u32_splat(limit * 0x01010101u));
}

// Alternates the 64-bit words of a vector's two halves, so that unpacking leaves lanes in order.
BQ_INLINE bq_u32 x86_zip_words(x86_integers words);

BQ_INLINE bq_u32 load_bf16_magnitudes_and_signs(const uint8_t *from, bq_f32 magnitudes[4]) {
  bq_u32 halves[2];
  BQ_UNROLL
  for (int i = 0; i < 2; i++) {
    x86_integers loaded;
    memcpy(&loaded, from + i * sizeof loaded, sizeof loaded);
    halves[i] = x86_zip_words(loaded);
    const bq_u32 positive = halves[i] & 0x7FFF7FFFu;
    magnitudes[2 * i] = (bq_f32)X86_PAIR(unpacklo_epi16, u32_splat(0), positive);
    magnitudes[2 * i + 1] = (bq_f32)X86_PAIR(unpackhi_epi16, u32_splat(0), positive);
  }
  return X86_PAIR(packs_epi16, halves[0], halves[1]);
}

BQ_INLINE bq_u32 elements_zip(int bytes, bool high, bq_u32 a, bq_u32 b) {
  if (bytes == 8) return high ? X86_PAIR(unpackhi_epi64, a, b) : X86_PAIR(unpacklo_epi64, a, b);
  if (bytes == 4) return high ? X86_PAIR(unpackhi_epi32, a, b) : X86_PAIR(unpacklo_epi32, a, b);
  if (bytes == 2) return high ? X86_PAIR(unpackhi_epi16, a, b) : X86_PAIR(unpacklo_epi16, a, b);
  return high ? X86_PAIR(unpackhi_epi8, a, b) : X86_PAIR(unpacklo_epi8, a, b);
}

// Each half becomes its low byte plus 16 times its high byte.
BQ_INLINE x86_integers x86_join_nibbles(bq_u32 bytes) {
  return (x86_integers)X86_PAIR(maddubs_epi16, bytes, u32_splat(0x10011001));
}

// Part p of result i is lane 4 * p + i of each of the four values.
BQ_INLINE void x86_transpose_parts(const bq_u32 values[4], x86_integers results[4]) {
  const bq_u32 pairs[4] = {X86_PAIR(unpacklo_epi32, values[0], values[1]),
                           X86_PAIR(unpacklo_epi32, values[2], values[3]),
                           X86_PAIR(unpackhi_epi32, values[0], values[1]),
                           X86_PAIR(unpackhi_epi32, values[2], values[3])};
  BQ_UNROLL
  for (int i = 0; i < 4; i += 2) {
    results[i] = (x86_integers)X86_PAIR(unpacklo_epi64, pairs[i], pairs[i + 1]);
    results[i + 1] = (x86_integers)X86_PAIR(unpackhi_epi64, pairs[i], pairs[i + 1]);
  }
}

// Within each part: the greater of each two neighbouring lanes of a, then of b.
BQ_INLINE bq_u32 x86_max_of_twos_by_part(bool halves, bq_u32 a, bq_u32 b) {
  return signed_max(halves, (bq_u32)X86(shuffle_ps)((bq_f32)a, (bq_f32)b, 0x88),
                    (bq_u32)X86(shuffle_ps)((bq_f32)a, (bq_f32)b, 0xDD));
}

// Lane i of each part is the greatest lane in that part of values[i].
BQ_INLINE bq_u32 x86_max_of_parts(bool halves, const bq_u32 values[4]) {
  return x86_max_of_twos_by_part(halves, x86_max_of_twos_by_part(halves, values[0], values[1]),
                                 x86_max_of_twos_by_part(halves, values[2], values[3]));
}

// The 64-bit products of the even lanes, and of the odd ones.
#define X86_EVEN_PRODUCTS(a, b) ((x86_u64)X86_PAIR(mul_epu32, a, u32_splat(b)))
#define X86_ODD_PRODUCTS(a, b) X86_EVEN_PRODUCTS((x86_u64)(a) >> 32, b)

// Byte shuffles for one part: lanes to 12 bytes, and back.
#define X86_TO_TRIPLES _mm_setr_epi8(0, 1, 2, 4, 5, 6, 8, 9, 10, 12, 13, 14, -1, -1, -1, -1)
#define X86_FROM_TRIPLES _mm_setr_epi8(0, 1, 2, -1, 3, 4, 5, -1, 6, 7, 8, -1, 9, 10, 11, -1)
