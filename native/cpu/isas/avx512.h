// AVX-512. portable.h and vector_products.h say what each name means.
#pragma once

#ifndef BQ_FOR_PRODUCTS

#define BQ_LANES 16
#define X86(name) _mm512_##name
#include "cpu/isas/common/x86_lanes.h"

// Indices from 16 up pick from b.
BQ_INLINE bq_u32 avx512_pick(bq_u32 indices, bq_u32 a, bq_u32 b) {
  return (bq_u32)_mm512_permutex2var_epi32((__m512i)a, (__m512i)indices, (__m512i)b);
}

BQ_INLINE void u32_multiply_wide(bq_u32 a, uint32_t b, bq_u32 *high, bq_u32 *low) {
  const __m512i even = (__m512i)X86_EVEN_PRODUCTS(a, b), odd = (__m512i)X86_ODD_PRODUCTS(a, b);
  *high = (bq_u32)_mm512_mask_shuffle_epi32(odd, 0x5555, even, _MM_PERM_CDAB);
  *low = (bq_u32)_mm512_mask_shuffle_epi32(even, 0xAAAA, odd, _MM_PERM_CDAB);
}

BQ_INLINE bq_u32 u32_swap_lanes(bq_u32 value, int distance) {
  const __m512i lanes = (__m512i)value;
  if (distance == 1) return (bq_u32)_mm512_shuffle_epi32(lanes, _MM_PERM_CDAB);
  if (distance == 2) return (bq_u32)_mm512_shuffle_epi32(lanes, _MM_PERM_BADC);
  if (distance == 4) return (bq_u32)_mm512_shuffle_i32x4(lanes, lanes, 0xB1);
  return (bq_u32)_mm512_shuffle_i32x4(lanes, lanes, 0x4E);
}

BQ_INLINE bq_u32 x86_zip_words(x86_integers words) {
  return X86_PAIR(permutexvar_epi64, _mm512_setr_epi64(0, 4, 1, 5, 2, 6, 3, 7), words);
}

BQ_INLINE bq_u32 max_of_twos(bool halves, bq_u32 a, bq_u32 b) {
  const bq_u32 evens = u32_lane_numbers() * 2u;
  return signed_max(halves, avx512_pick(evens, a, b), avx512_pick(evens + 1u, a, b));
}

BQ_INLINE bq_u32 max_of_eights(bool halves, const bq_u32 values[8]) {
  const bq_u32 first = x86_max_of_parts(halves, values),
               second = x86_max_of_parts(halves, values + 4);
  const bq_u32 lows = {0, 8, 1, 9, 2, 10, 3, 11, 16, 24, 17, 25, 18, 26, 19, 27};
  return signed_max(halves, avx512_pick(lows, first, second),
                    avx512_pick(lows + 4u, first, second));
}

BQ_INLINE bq_f32 f32_from_f16(bq_u32 bits) {
  return _mm512_cvtph_ps(_mm512_cvtepi32_epi16((__m512i)bits));
}

BQ_INLINE bq_f32 f32_load_halves(int32_t dtype, const void *from) {
  const __m256i halves = _mm256_loadu_si256(from);
  if (dtype == BQ_FLOAT16) return _mm512_cvtph_ps(halves);
  return (bq_f32)_mm512_maskz_permutexvar_epi16(0xAAAAAAAA, (__m512i)(u32_lane_numbers() << 16),
                                                _mm512_castsi256_si512(halves));
}

BQ_INLINE void f32_store_halves(int32_t dtype, void *to, bq_f32 value) {
  const bq_u32 odd_halves = u32_lane_numbers() * 0x00040004u + 0x00030001u;
  const __m512i tops = (__m512i)X86_PAIR(permutexvar_epi16, odd_halves, value);
  _mm256_storeu_si256(to, dtype == BQ_FLOAT16 ? X86_TO_F16(value) : _mm512_castsi512_si256(tops));
}

BQ_INLINE bq_u32 u32_load_bytes(const uint8_t *from) {
  return (bq_u32)_mm512_cvtepu8_epi32(_mm_loadu_si128((const void *)from));
}

BQ_INLINE void u32_store_nontemporal(void *to, bq_u32 value) {
  _mm512_stream_si512(to, (__m512i)value);
}

BQ_INLINE void bytes_store_parts(uint8_t *to, int64_t stride, bq_u32 bytes) {
  _mm_storeu_si128((void *)to, _mm512_castsi512_si128((__m512i)bytes));
  _mm_storeu_si128((void *)(to + stride), _mm512_extracti32x4_epi32((__m512i)bytes, 1));
  _mm_storeu_si128((void *)(to + 2 * stride), _mm512_extracti32x4_epi32((__m512i)bytes, 2));
  _mm_storeu_si128((void *)(to + 3 * stride), _mm512_extracti32x4_epi32((__m512i)bytes, 3));
}

BQ_INLINE bq_u32 bytes_in_order(bq_u32 packed) {
  const bq_u32 order = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
  return X86_PAIR(permutexvar_epi32, order, packed);
}

BQ_INLINE void bytes_store_nibbles(uint8_t *to, bq_u32 bytes) {
  _mm256_storeu_si256((void *)to, _mm512_cvtepi16_epi8(x86_join_nibbles(bytes)));
}

BQ_INLINE bq_u32 halves_load_bytes(const uint8_t *from) {
  return (bq_u32)_mm512_cvtepu8_epi16(_mm256_loadu_si256((const void *)from));
}

BQ_INLINE void u32_store_triples(uint8_t *to, bq_u32 value) {
  const bq_u32 parts = X86_PAIR(shuffle_epi8, value, _mm512_broadcast_i32x4(X86_TO_TRIPLES));
  const bq_u32 order = {0, 1, 2, 4, 5, 6, 8, 9, 10, 12, 13, 14};
  const __m512i joined = (__m512i)X86_PAIR(permutexvar_epi32, order, parts);
  _mm256_storeu_si256((void *)to, _mm512_castsi512_si256(joined));
  _mm_storeu_si128((void *)(to + 32), _mm512_extracti32x4_epi32(joined, 2));
}

BQ_INLINE bq_u32 u32_load_triples(const uint8_t *from) {
  const bq_u32 order = {0, 1, 2, 0, 3, 4, 5, 0, 6, 7, 8, 0, 9, 10, 11, 0};
  const bq_u32 parts = X86_PAIR(permutexvar_epi32, order, _mm512_maskz_loadu_epi32(0x0FFF, from));
  return X86_PAIR(shuffle_epi8, parts, _mm512_broadcast_i32x4(X86_FROM_TRIPLES));
}

BQ_INLINE void u32_store_interleaved(void *to, const bq_u32 values[4]) {
  // Reorder the lanes first, so that each transposed vector holds four neighbouring lanes.
  bq_u32 reordered[4];
  BQ_UNROLL
  for (int i = 0; i < 4; i++) reordered[i] = bytes_in_order(values[i]);
  __m512i fours[4];
  x86_transpose_parts(reordered, fours);
  BQ_UNROLL
  for (int i = 0; i < 4; i++) _mm512_storeu_si512((uint8_t *)to + 64 * i, fours[i]);
}

#else

#define LANES 16
#include "cpu/isas/common/x86_products.h"

#endif
