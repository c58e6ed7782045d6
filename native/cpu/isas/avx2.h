// AVX2. portable.h and vector_products.h say what each name means.
#pragma once

#ifndef BQ_FOR_PRODUCTS

#define BQ_LANES 8
#define X86(name) _mm256_##name
#define BQ_BLEND(mask, yes, no) \
  (bq_u32) _mm256_blendv_ps((bq_f32)(no), (bq_f32)(yes), (bq_f32)(mask))
#include "cpu/isas/common/x86_lanes.h"

BQ_INLINE void u32_multiply_wide(bq_u32 a, uint32_t b, bq_u32 *high, bq_u32 *low) {
  const x86_u64 even = X86_EVEN_PRODUCTS(a, b), odd = X86_ODD_PRODUCTS(a, b);
  *high = (bq_u32)_mm256_blend_epi32((__m256i)(even >> 32), (__m256i)odd, 0xAA);
  *low = (bq_u32)_mm256_blend_epi32((__m256i)even, (__m256i)(odd << 32), 0xAA);
}

BQ_INLINE bq_u32 u32_swap_lanes(bq_u32 value, int distance) {
  if (distance == 1) return (bq_u32)_mm256_shuffle_epi32((__m256i)value, 0xB1);
  if (distance == 2) return (bq_u32)_mm256_shuffle_epi32((__m256i)value, 0x4E);
  return (bq_u32)_mm256_permute4x64_epi64((__m256i)value, 0x4E);
}

BQ_INLINE bq_u32 x86_zip_words(x86_integers words) {
  return (bq_u32)_mm256_permute4x64_epi64(words, 0xD8);
}

BQ_INLINE bq_u32 max_of_twos(bool halves, bq_u32 a, bq_u32 b) {
  return (bq_u32)_mm256_permute4x64_epi64((__m256i)x86_max_of_twos_by_part(halves, a, b), 0xD8);
}

BQ_INLINE bq_u32 max_of_eights(bool halves, const bq_u32 values[8]) {
  const __m256i first = (__m256i)x86_max_of_parts(halves, values);
  const __m256i second = (__m256i)x86_max_of_parts(halves, values + 4);
  return signed_max(halves, (bq_u32)_mm256_blend_epi32(first, second, 0xF0),
                    (bq_u32)_mm256_permute2x128_si256(first, second, 0x21));
}

BQ_INLINE bq_f32 f32_from_f16(bq_u32 bits) {
  const __m256i packed = _mm256_packus_epi32((__m256i)bits, (__m256i)bits);
  return _mm256_cvtph_ps(_mm256_castsi256_si128(_mm256_permute4x64_epi64(packed, 0x08)));
}

BQ_INLINE bq_f32 f32_load_halves(int32_t dtype, const void *from) {
  const __m128i halves = _mm_loadu_si128(from);
  if (dtype == BQ_FLOAT16) return _mm256_cvtph_ps(halves);
  // The load itself broadcasts, which leaves one shuffle.
  const bq_u32 spread = u32_lane_numbers() * 0x02020000u + 0x01008080u;
  return (bq_f32)X86_PAIR(shuffle_epi8, _mm256_broadcastsi128_si256(halves), spread);
}

BQ_INLINE void f32_store_halves(int32_t dtype, void *to, bq_f32 value) {
  if (dtype == BQ_FLOAT16) {
    _mm_storeu_si128(to, X86_TO_F16(value));
    return;
  }
  const __m256i tops = _mm256_shuffle_epi8((__m256i)value, _mm256_set1_epi64x(0x0F0E0B0A07060302));
  _mm_storeu_si128(to, _mm256_castsi256_si128(_mm256_permute4x64_epi64(tops, 0x08)));
}

BQ_INLINE bq_u32 u32_load_bytes(const uint8_t *from) {
  return (bq_u32)_mm256_cvtepu8_epi32(_mm_loadu_si64(from));
}

BQ_INLINE void u32_store_nontemporal(void *to, bq_u32 value) {
  _mm256_stream_si256(to, (__m256i)value);
}

BQ_INLINE void bytes_store_parts(uint8_t *to, int64_t stride, bq_u32 bytes) {
  _mm_storeu_si128((void *)to, _mm256_castsi256_si128((__m256i)bytes));
  _mm_storeu_si128((void *)(to + stride), _mm256_extracti128_si256((__m256i)bytes, 1));
}

BQ_INLINE bq_u32 bytes_in_order(bq_u32 packed) {
  return X86_PAIR(permutevar8x32_epi32, packed, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
}

BQ_INLINE void bytes_store_nibbles(uint8_t *to, bq_u32 bytes) {
  const __m256i joined = x86_join_nibbles(bytes);
  _mm_storeu_si128((void *)to, _mm_packus_epi16(_mm256_castsi256_si128(joined),
                                                _mm256_extracti128_si256(joined, 1)));
}

BQ_INLINE bq_u32 halves_load_bytes(const uint8_t *from) {
  return (bq_u32)_mm256_cvtepu8_epi16(_mm_loadu_si128((const void *)from));
}

BQ_INLINE void u32_store_triples(uint8_t *to, bq_u32 value) {
  const bq_u32 parts = X86_PAIR(shuffle_epi8, value, _mm256_broadcastsi128_si256(X86_TO_TRIPLES));
  const __m256i joined =
      _mm256_permutevar8x32_epi32((__m256i)parts, _mm256_setr_epi32(0, 1, 2, 4, 5, 6, 7, 7));
  _mm_storeu_si128((void *)to, _mm256_castsi256_si128(joined));
  _mm_storeu_si64(to + 16, _mm256_extracti128_si256(joined, 1));
}

BQ_INLINE bq_u32 u32_load_triples(const uint8_t *from) {
  // The second load starts four bytes early, to end with the last triple.
  const __m256i parts = _mm256_loadu2_m128i((const void *)(from + 8), (const void *)from);
  const __m128i later = _mm_add_epi8(X86_FROM_TRIPLES, _mm_set1_epi8(4));
  return X86_PAIR(shuffle_epi8, parts, _mm256_set_m128i(later, X86_FROM_TRIPLES));
}

BQ_INLINE void u32_store_interleaved(void *to, const bq_u32 values[4]) {
  __m256i fours[4];
  x86_transpose_parts(values, fours);
  BQ_UNROLL
  for (int i = 0; i < 4; i++) bytes_store_parts((uint8_t *)to + 16 * i, 64, (bq_u32)fours[i]);
}

#else

#define LANES 8
// Twelve sums, two operands, a word and a product fill the sixteen registers.
#define STAGED_ROWS 6
#include "cpu/isas/common/x86_products.h"

#endif
