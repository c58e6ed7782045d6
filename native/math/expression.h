// The operations of an expression, as the spec's fusion package defines them. Include a lane
// vocabulary first.
//
// A NaN may have any sign and payload here, since no operation reads them. Whoever stores a value
// makes it canonical.
#pragma once

#include "math/floats.h"

#ifdef __CUDA_ARCH__

BQ_INLINE bq_f32 bq_minimum(bq_f32 a, bq_f32 b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

BQ_INLINE bq_f32 bq_maximum(bq_f32 a, bq_f32 b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

BQ_INLINE bq_f32 bq_clamp(bq_f32 value, float low, float high) {
  return bq_minimum(bq_maximum(value, low), high);
}

// Returns 1 / value for a value in [2^-100, 2^100]. One Newton step makes the hardware's estimate
// correctly rounded there, and a full division only adds cases for the ends of the range.
BQ_INLINE bq_f32 bq_moderate_reciprocal(bq_f32 value) {
  bq_f32 estimate;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(estimate) : "f"(value));
  return f32_fma(estimate, f32_fma(-value, estimate, 1.0f), estimate);
}

#else

// Returns NaN if either operand is, and orders -0 below +0. With the operands in both orders,
// f32_min gives one result twice, or else each operand once. They are then two zeros or include a
// NaN, and the OR of their bits is -0 or NaN.
BQ_INLINE bq_f32 bq_minimum(bq_f32 a, bq_f32 b) {
  return f32_from_bits(f32_bits(f32_min(a, b)) | f32_bits(f32_min(b, a)));
}

BQ_INLINE bq_f32 bq_maximum(bq_f32 a, bq_f32 b) { return -bq_minimum(-a, -b); }

// Clamps to bounds that are not zero. NaN stays NaN, because on a CPU the second operand wins if
// either is NaN.
BQ_INLINE bq_f32 bq_clamp(bq_f32 value, float low, float high) {
  return f32_min(f32_splat(high), f32_max(f32_splat(low), value));
}

// `value` is in [2^-100, 2^100], or is NaN.
BQ_INLINE bq_f32 bq_moderate_reciprocal(bq_f32 value) { return 1.0f / value; }

#endif

#define BQ_LOG2_E 0x1.715476p0f
#define BQ_LN2 0x1.62E43p-1f
#define BQ_LN2_REST -0x1.05C61p-29f
// Adding this rounds to an integer n, and leaves n + 127 in the low bits.
#define BQ_EXPONENT_ROUNDER (0x1.8p23f + 127.0f)

BQ_INLINE bq_f32 bq_horner(bq_f32 sum, bq_f32 x, float coefficient) {
  return f32_fma(sum, x, f32_splat(coefficient));
}

// Computes e^x as 2^n * e^r, where x = n ln 2 + r.
BQ_INLINE bq_f32 bq_exp(bq_f32 x) {
  x = bq_clamp(x, -104.0f, 89.0f);
  const bq_f32 rounded = bq_horner(x, f32_splat(BQ_LOG2_E), BQ_EXPONENT_ROUNDER);
  const bq_f32 n = rounded - BQ_EXPONENT_ROUNDER;
  const bq_f32 r = f32_fma(n, f32_splat(-BQ_LN2_REST), f32_fma(n, f32_splat(-BQ_LN2), x));
  bq_f32 sum = bq_horner(f32_splat(0x1.6A4F48p-10f), r, 0x1.123986p-7f);
  sum = bq_horner(sum, r, 0x1.5558AEp-5f);
  sum = bq_horner(sum, r, 0x1.555492p-3f);
  sum = bq_horner(sum, r, 0x1.FFFFFCp-2f);
  sum = bq_horner(bq_horner(sum, r, 1.0f), r, 1.0f);
  // 2^n may not be a float, but its two halves are, and only the second product rounds.
  const bq_u32 exponents = f32_bits(rounded) + 127u, half = exponents >> 1;
  return sum * f32_from_bits(half << 23) * f32_from_bits((exponents - half) << 23);
}

// Computes the sigmoid as 2^n / (2^n + e^r), where x = n ln 2 - r. At the lower bound n is -127,
// whose power is taken as 0.
BQ_INLINE bq_f32 bq_sigmoid(bq_f32 x) {
  x = bq_clamp(x, -88.0f, 20.0f);
  const bq_f32 rounded = bq_horner(x, f32_splat(BQ_LOG2_E), BQ_EXPONENT_ROUNDER);
  const bq_f32 r = f32_fma(rounded - BQ_EXPONENT_ROUNDER, f32_splat(BQ_LN2), -x);
  bq_f32 sum = bq_horner(f32_splat(0x1.0F9B8Cp-7f), r, 0x1.573ADEp-5f);
  sum = bq_horner(sum, r, 0x1.555A86p-3f);
  sum = bq_horner(sum, r, 0x1.FFFDC4p-2f);
  sum = bq_horner(bq_horner(sum, r, 0x1.FFFFF6p-1f), r, 1.0f);
  const bq_f32 power = f32_from_bits(f32_bits(rounded) << 23);
  return power * bq_moderate_reciprocal(power + sum);
}

BQ_INLINE bq_f32 bq_tanh(bq_f32 x) {
  const bq_f32 a = f32_abs(x), square = a * a;
  bq_f32 sum = bq_horner(f32_splat(-0x1.77CA4Cp-12f), square, 0x1.2D9F4Ep-9f);
  sum = bq_horner(sum, square, -0x1.045FDp-7f);
  sum = bq_horner(sum, square, 0x1.6009A2p-6f);
  sum = bq_horner(sum, square, -0x1.B9623Ap-5f);
  sum = bq_horner(sum, square, 0x1.110BE4p-3f);
  sum = bq_horner(sum, square, -0x1.55553Cp-2f);
  const bq_f32 near_zero = f32_fma(sum * square, a, a);
  const bq_f32 far = bq_horner(bq_sigmoid(a * -2.0f), f32_splat(-2.0f), 1.0f);
  const bq_f32 magnitude = f32_select(a < 1.0f, near_zero, far);
  return f32_from_bits(f32_bits(magnitude) | (f32_bits(x) & BQ_SIGN_BIT));
}

BQ_INLINE bq_f32 bq_truth(bq_mask mask) {
  return f32_select(mask, f32_splat(1.0f), f32_splat(0.0f));
}

// Applies an opcode that has operands. The opcode should be a constant, so that the switch folds.
BQ_INLINE bq_f32 bq_operate(uint32_t opcode, bq_f32 a, bq_f32 b, bq_f32 c) {
  switch (opcode) {
    case BQ_OP_ADD: return a + b;
    case BQ_OP_SUBTRACT: return a - b;
    case BQ_OP_MULTIPLY: return a * b;
    case BQ_OP_DIVIDE: return a / b;
    case BQ_OP_MINIMUM: return bq_minimum(a, b);
    case BQ_OP_MAXIMUM: return bq_maximum(a, b);
    case BQ_OP_LESS: return bq_truth(a < b);
    case BQ_OP_LESS_EQUAL: return bq_truth(a <= b);
    case BQ_OP_EQUAL: return bq_truth(a == b);
    case BQ_OP_NOT_EQUAL: return bq_truth(a != b);
    case BQ_OP_FMA: return f32_fma(a, b, c);
    case BQ_OP_WHERE: return f32_select(a == 0.0f, c, b);
    case BQ_OP_NEGATE: return -a;
    case BQ_OP_ABS: return f32_abs(a);
    case BQ_OP_TO_BFLOAT16: return bq_round_to(BQ_BFLOAT16, a);
    case BQ_OP_TO_FLOAT16: return bq_round_to(BQ_FLOAT16, a);
    case BQ_OP_EXP: return bq_exp(a);
    case BQ_OP_TANH: return bq_tanh(a);
    default: return bq_sigmoid(a);
  }
}
