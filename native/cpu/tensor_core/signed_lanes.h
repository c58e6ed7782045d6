// What the steps need beyond the lane vocabulary, which must be included first.
#pragma once

#if BQ_LANES == 1
typedef int32_t bq_i32;
#define BQ_CONVERT(value, type) ((type)(value))
#else
typedef bq_mask bq_i32;
#define BQ_CONVERT __builtin_convertvector
#endif

// Cuts toward zero. The magnitude is below 2^31.
BQ_INLINE bq_i32 i32_truncate(bq_f32 value) { return BQ_CONVERT(value, bq_i32); }

// The magnitude is at most 2^24.
BQ_INLINE bq_f32 f32_from_i32(bq_i32 value) { return BQ_CONVERT(value, bq_f32); }

BQ_INLINE bool any_lane(bq_mask mask) {
  bq_u32 bits = (bq_u32)mask;
  BQ_UNROLL
  for (int distance = BQ_LANES / 2; distance > 1; distance /= 2)
    bits |= u32_swap_lanes(bits, distance);
  uint64_t first_two = 0;
  memcpy(&first_two, &bits, BQ_LANES == 1 ? 4 : 8);
  return first_two;
}
