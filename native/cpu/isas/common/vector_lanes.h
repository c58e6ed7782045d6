// The part of the lane vocabulary that the compiler's vector types give on any instruction set.
// Define BQ_LANES first, and BQ_BLEND if an instruction selects.
// isas/portable.h and math/scalar_lanes.h say what each name means.
#pragma once

#include <string.h>

#include "blockquant.h"
#include "core/base.h"

#define BQ_PART_BYTES 16

typedef float bq_f32 __attribute__((vector_size(4 * BQ_LANES)));
typedef uint32_t bq_u32 __attribute__((vector_size(4 * BQ_LANES)));
typedef int32_t bq_mask __attribute__((vector_size(4 * BQ_LANES)));

BQ_INLINE bq_u32 f32_bits(bq_f32 value) { return (bq_u32)value; }
BQ_INLINE bq_f32 f32_from_bits(bq_u32 bits) { return (bq_f32)bits; }

// Subtracting +0 changes nothing, not even -0, so only the broadcast is left.
BQ_INLINE bq_f32 f32_splat(float value) { return value - (bq_f32){0}; }
BQ_INLINE bq_u32 u32_splat(uint32_t value) { return value - (bq_u32){0}; }

BQ_INLINE bq_u32 u32_select(bq_mask mask, bq_u32 yes, bq_u32 no) {
#ifdef BQ_BLEND
  return BQ_BLEND(mask, yes, no);
#else
  return (yes & (bq_u32)mask) | (no & ~(bq_u32)mask);
#endif
}

BQ_INLINE bq_f32 f32_select(bq_mask mask, bq_f32 yes, bq_f32 no) {
  return (bq_f32)u32_select(mask, (bq_u32)yes, (bq_u32)no);
}

BQ_INLINE bq_mask u32_above(bq_u32 a, bq_u32 b) { return (bq_mask)a > (bq_mask)b; }

BQ_INLINE bq_u32 u32_truncate(bq_f32 value) {
  return (bq_u32) __builtin_convertvector(value, bq_mask);
}

BQ_INLINE bq_f32 f32_from_u32(bq_u32 value) {
  return __builtin_convertvector((bq_mask)value, bq_f32);
}

BQ_INLINE bq_f32 f32_abs(bq_f32 value) { return (bq_f32)((bq_u32)value & 0x7FFFFFFFu); }

BQ_INLINE bq_f32 f32_fma(bq_f32 a, bq_f32 b, bq_f32 c);
BQ_INLINE bq_f32 f32_exact_fma(bq_f32 a, bq_f32 b, bq_f32 c) { return f32_fma(a, b, c); }

BQ_INLINE bq_u32 u32_lane_numbers(void) {
  static const uint32_t numbers[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  bq_u32 lanes;
  memcpy(&lanes, numbers, sizeof lanes);
  return lanes;
}
