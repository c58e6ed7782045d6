// The lane vocabulary, one lane wide: for CUDA threads and for portable C.
//
// The other headers here are written in this vocabulary alone, so each rule is stated once for
// every backend. A SIMD instruction set defines the same names over vectors, on which the C
// operators work lane by lane, and includes its own header in place of this one.
//
// Comparisons give a bq_mask, which supports only &, | and the select functions. A scalar may
// stand as one operand of an operator. Builds must not contract a * b + c, nor flush subnormals.
#pragma once

#include <math.h>
#include <string.h>

#include "core/base.h"

#define BQ_LANES 1

typedef float bq_f32;
typedef uint32_t bq_u32;
typedef int bq_mask;

BQ_INLINE bq_f32 f32_splat(float value) { return value; }
BQ_INLINE bq_u32 u32_splat(uint32_t value) { return value; }

BQ_INLINE bq_u32 f32_bits(bq_f32 value) {
  bq_u32 bits;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

BQ_INLINE bq_f32 f32_from_bits(bq_u32 bits) {
  bq_f32 value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

BQ_INLINE bq_f32 f32_select(bq_mask mask, bq_f32 yes, bq_f32 no) { return mask ? yes : no; }
BQ_INLINE bq_u32 u32_select(bq_mask mask, bq_u32 yes, bq_u32 no) { return mask ? yes : no; }

BQ_INLINE bq_u32 u32_min(bq_u32 a, bq_u32 b) { return a < b ? a : b; }
BQ_INLINE bq_u32 u32_max(bq_u32 a, bq_u32 b) { return a > b ? a : b; }

// Both operands are below 2^31.
BQ_INLINE bq_mask u32_above(bq_u32 a, bq_u32 b) { return a > b; }

// `value` is in [0, 2^31).
BQ_INLINE bq_u32 u32_truncate(bq_f32 value) { return (bq_u32)value; }

// `value` is in [0, 2^24].
BQ_INLINE bq_f32 f32_from_u32(bq_u32 value) { return (bq_f32)value; }

BQ_INLINE bq_f32 f32_abs(bq_f32 value) { return fabsf(value); }

// Both halves of the 64-bit product.
BQ_INLINE void u32_multiply_wide(bq_u32 a, uint32_t b, bq_u32 *high, bq_u32 *low) {
  const uint64_t product = (uint64_t)a * b;
  *high = (bq_u32)(product >> 32);
  *low = (bq_u32)product;
}

#ifdef __CUDA_ARCH__

BQ_INLINE bq_f32 f32_min(bq_f32 value, bq_f32 bound) { return fminf(value, bound); }
BQ_INLINE bq_f32 f32_max(bq_f32 value, bq_f32 bound) { return fmaxf(value, bound); }
BQ_INLINE bq_f32 f32_exact_fma(bq_f32 a, bq_f32 b, bq_f32 c) { return __fmaf_rn(a, b, c); }
BQ_INLINE bq_f32 f32_fma(bq_f32 a, bq_f32 b, bq_f32 c) { return __fmaf_rn(a, b, c); }

BQ_INLINE bq_f32 f32_round_to_f16(bq_f32 value) {
  asm("{ .reg .b16 half; cvt.rn.f16.f32 half, %0; cvt.f32.f16 %0, half; }" : "+f"(value));
  return value;
}

#else

// `bound` is not NaN, and is the result if `value` is. Which of two zeros wins is unspecified.
BQ_INLINE bq_f32 f32_min(bq_f32 value, bq_f32 bound) { return value < bound ? value : bound; }
BQ_INLINE bq_f32 f32_max(bq_f32 value, bq_f32 bound) { return value > bound ? value : bound; }

// a * b + c, for callers whose result does not depend on whether it is fused.
BQ_INLINE bq_f32 f32_exact_fma(bq_f32 a, bq_f32 b, bq_f32 c) { return a * b + c; }

// a * b + c, rounded once.
BQ_INLINE bq_f32 f32_fma(bq_f32 a, bq_f32 b, bq_f32 c) { return fmaf(a, b, c); }

// The value of the float16 in the low half. It has no branch, so that loops over it vectorize.
BQ_INLINE bq_f32 f32_from_f16(bq_u32 bits) {
  const bq_u32 sign = (bits & 0x8000u) << 16, rest = (bits & 0x7FFFu) << 13;
  const bq_u32 special = (bits & 0x7C00u) == 0x7C00u ? 0x7F800000u : 0;
  return f32_from_bits(sign | special | f32_bits(f32_from_bits(rest) * 0x1p112f));
}

// The nearest float16, ties to even, as a float32.
BQ_INLINE bq_f32 f32_round_to_f16(bq_f32 value) {
  const float magnitude = fabsf(value);
  if (!(magnitude < 65520.0f)) return value * INFINITY;
  // Adding a number whose last bit is float16's step does the rounding.
  const float bias = f32_from_bits(f32_bits(f32_max(magnitude, 0x1p-14f)) & 0x7F800000) * 0x1p13f;
  return copysignf((magnitude + bias) - bias, value);
}

#endif
