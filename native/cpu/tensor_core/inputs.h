// From a strip as it is stored to a step's inputs, with one line in each lane. Include a lane
// vocabulary first.
#pragma once

#include "cpu/tensor_core/strips.h"
#include "math/block_scale.h"

// A bq_strip is a bundle for each BQ_LANES of its lines. units.h describes the inputs.
typedef struct __attribute__((may_alias)) bundle {
  bq_f32 values[BQ_STRIP_LENGTH];
  bq_u32 exponent_pairs[BQ_STRIP_LENGTH / 2];
} bundle;

enum { BUNDLES = BQ_STRIP_LINES / BQ_LANES };
_Static_assert(BUNDLES * sizeof(bundle) == sizeof(bq_strip), "bundles fill a strip");

// One line of a strip, from input k on.
BQ_INLINE bq_step_inputs line_of(const bq_strip *strip, uint32_t line, int32_t k) {
  const bundle *own = (const bundle *)strip + line / BQ_LANES;
  return (bq_step_inputs){(const float *)&own->values[k] + line % BQ_LANES,
                          (const uint32_t *)&own->exponent_pairs[k / 2] + line % BQ_LANES,
                          BQ_LANES};
}

BQ_INLINE bq_u32 load_lanes(const void *from) {
  bq_u32 lanes;
  memcpy(&lanes, from, sizeof lanes);
  return lanes;
}

// ---- Codes to their values, without scales ----

// Returns code k of a run whose first word is at `words`.
BQ_INLINE bq_u32 code_at(const uint8_t *words, int32_t bits, int32_t k) {
  const int32_t word = k * bits / 32, shift = k * bits % 32;
  bq_u32 code = load_lanes(words + word * 4 * BQ_STRIP_LINES) >> shift;
  if (shift + bits > 32)
    code |= load_lanes(words + (word + 1) * 4 * BQ_STRIP_LINES) << (32 - shift);
  return code & ~0u >> (32 - bits);
}

// Sets each input's value to `expression`, which is of its `code`.
#define EXPAND_CODES(bits, expression)                                \
  for (int32_t run = 0; run < from->length; run += BQ_RUN) {          \
    const uint8_t *first = words + run * (bits) / 8 * BQ_STRIP_LINES; \
    BQ_UNROLL                                                         \
    for (int32_t k = 0; k < BQ_RUN; k++) {                            \
      const bq_u32 code = code_at(first, bits, k);                    \
      values[run + k] = expression;                                   \
    }                                                                 \
  }

static void expand_codes(const bq_coded_strip *from, int32_t line, bq_f32 *values) {
  const uint8_t *words = from->words + 4 * line;
  if (from->recipe) {
#define FORMAT_CASE(name, bits, ...) \
  case name: EXPAND_CODES(bits, bq_decode(bq_format_of(name), code)) break;
    switch (from->recipe->element) { BQ_FORMATS(FORMAT_CASE) }
#undef FORMAT_CASE
  } else if (from->zeros) {
    EXPAND_CODES(4, f32_from_u32(code))
  } else if (from->dtype == BQ_BFLOAT16) {
    EXPAND_CODES(16, f32_from_bits(code << 16))
  } else if (from->dtype == BQ_FLOAT16) {
    EXPAND_CODES(16, f32_from_f16(code))
  } else {
    EXPAND_CODES(32, f32_from_bits(code))
  }
}

// ---- Scales ----

BQ_INLINE bq_f32 load_float32_scales(const bq_coded_strip *from, const uint8_t *scales,
                                     int32_t line, int32_t block) {
  const uint8_t *at = scales + 4 * ((block * BQ_STRIP_LINES + line) >> from->scale_line_shift);
  if (!from->scale_line_shift) return f32_from_bits(load_lanes(at));
  uint32_t shared;
  memcpy(&shared, at, sizeof shared);
  return f32_from_bits(u32_splat(shared));
}

// Inf counts as NaN.
BQ_INLINE bq_f32 block_scales(const bq_coded_strip *from, int32_t line, int32_t block) {
  const bq_scale_format format = bq_scale_format_of(from->recipe);
  if (format == BQ_SCALES_FLOAT32) {
    const bq_f32 scales = load_float32_scales(from, from->scales, line, block);
    return f32_select(bq_is_finite(f32_abs(scales)), scales, bq_nan());
  }
  const bq_u32 stored = u32_load_bytes(from->scales + block * BQ_STRIP_LINES + line);
  if (format == BQ_SCALES_E4M3) return bq_decode(bq_format_of(BQ_E4M3), stored);
  return f32_select(stored == 0xFFu, bq_nan(), bq_e8m0_value(stored));
}

// ---- Values and scales to inputs ----

// Returns floor(log2 |value|), or `least` if that is more, with float32's bias.
BQ_INLINE bq_u32 exponent_field(bq_f32 value, int32_t least) {
  return u32_max(f32_bits(f32_abs(value)) >> 23, u32_splat(least + 127));
}

// `exponent` has the bias of units.h.
BQ_INLINE bq_u32 stored_exponent(bq_f32 value, bq_u32 exponent) {
  const bq_u32 marked = u32_select(bq_is_finite(f32_abs(value)), exponent, exponent | BQ_OUTSIZED);
  return u32_select(value == 0.0f, u32_splat(0), marked);
}

BQ_INLINE void set_pair(bundle *to, int32_t k, const bq_f32 values[2], const bq_u32 exponents[2]) {
  to->values[k] = values[0];
  to->values[k + 1] = values[1];
  to->exponent_pairs[k / 2] =
      stored_exponent(values[0], exponents[0]) | stored_exponent(values[1], exponents[1]) << 16;
}

BQ_INLINE void round_products(int32_t dtype, bq_f32 scale, int32_t first, int32_t end, bundle *to) {
  const int32_t least = dtype == BQ_FLOAT16 ? -14 : -126;
  for (int32_t k = first; k < end; k += 2) {
    bq_f32 values[2];
    bq_u32 exponents[2];
    BQ_UNROLL
    for (int i = 0; i < 2; i++) {
      values[i] = bq_round_to(dtype, to->values[k + i] * scale);
      exponents[i] = exponent_field(values[i], least) + (BQ_EXPONENT_BIAS - 127);
    }
    set_pair(to, k, values, exponents);
  }
}

// Subtracts the zero points from a group's codes, and returns its scales. Float32 has over twice
// the bits of `dtype`, so that a result which is rounded to it first still rounds as it should.
BQ_INLINE bq_f32 center_int4(const bq_coded_strip *from, int32_t dtype, int32_t line, int32_t first,
                             int32_t end, bundle *to) {
  const int32_t group = first >> from->block_shift;
  const bq_f32 zero = bq_round_to(dtype, load_float32_scales(from, from->zeros, line, group));
  const bq_f32 scale = bq_round_to(dtype, load_float32_scales(from, from->scales, line, group));
  for (int32_t k = first; k < end; k++) to->values[k] = bq_round_to(dtype, to->values[k] - zero);
  const bq_f32 lowest = bq_round_to(dtype, zero * scale);
  const bq_f32 highest = bq_round_to(dtype, bq_round_to(dtype, 15.0f - zero) * scale);
  return f32_select(bq_is_finite(f32_abs(lowest)) & bq_is_finite(f32_abs(highest)), scale,
                    bq_nan());
}

BQ_INLINE void round_block(const bq_coded_strip *from, int32_t dtype, int32_t line, int32_t first,
                           int32_t end, bundle *to) {
  bq_f32 scale = f32_splat(1.0f);
  if (from->zeros) scale = center_int4(from, dtype, line, first, end, to);
  if (from->recipe) {
    scale = block_scales(from, line, first >> from->block_shift);
    if (bq_scale_format_of(from->recipe) == BQ_SCALES_E4M3) scale *= 1 / BQ_ROUNDED_E4M3_DIVISOR;
  }
  round_products(dtype, scale, first, end, to);
}

// A scale's sign is ignored. No product is rounded, even the least: 2^-16 times 2^-127.
BQ_INLINE void scale_block(const bq_coded_strip *from, bq_reading reading, int32_t line,
                           int32_t first, int32_t end, bundle *to) {
  bq_f32 scale = reading == BQ_READ_CODES
                     ? f32_splat(1.0f)
                     : f32_abs(block_scales(from, line, first >> from->block_shift));
  const int32_t least_code = bq_format_of(from->recipe->element).min_exponent;
  const int32_t least_scale = bq_scale_format_of(from->recipe) == BQ_SCALES_E4M3
                                  ? bq_format_of(BQ_E4M3).min_exponent
                                  : -127;
  bq_u32 exponent = exponent_field(scale, least_scale) + (BQ_EXPONENT_BIAS - 127);
  const bq_mask is_outsized = scale > 0x1p111f;  // No code reaches 2^16.
  exponent = u32_select(is_outsized, exponent | BQ_OUTSIZED, exponent);
  scale = f32_select(is_outsized, scale * (1 / BQ_OUTSIZED_FACTOR), scale);
  for (int32_t k = first; k < end; k += 2) {
    bq_f32 values[2];
    bq_u32 exponents[2] = {exponent, exponent};
    BQ_UNROLL
    for (int i = 0; i < 2; i++) {
      values[i] = to->values[k + i] * scale;
      if (reading != BQ_READ_SCALED_BLOCKS)
        exponents[i] += exponent_field(to->values[k + i], least_code) - 127;
    }
    set_pair(to, k, values, exponents);
  }
}

BQ_INLINE void clear_tail(int32_t length, bundle *to) {
  for (int32_t k = length; k < BQ_STRIP_LENGTH; k++) {
    to->values[k] = f32_splat(0.0f);
    to->exponent_pairs[k / 2] = k % 2 ? to->exponent_pairs[k / 2] & 0xFFFFu : u32_splat(0);
  }
}

static void decode(const bq_coded_strip *from, bq_reading reading, int32_t dtype, bq_strip *strip) {
  const int32_t block = 1 << from->block_shift, length = (int32_t)bq_round_up(from->length, 2);
  bundle *to = (bundle *)strip;
  for (int32_t line = 0; line < from->lines; line += BQ_LANES, to++) {
    expand_codes(from, line, to->values);
    for (int32_t first = 0; first < length; first += block) {
      const int32_t end = (int32_t)bq_min(first + block, length);
      if (reading != BQ_READ_ROUNDED) {
        scale_block(from, reading, line, first, end, to);
      } else if (dtype == BQ_FLOAT16) {
        round_block(from, BQ_FLOAT16, line, first, end, to);
      } else {
        round_block(from, BQ_BFLOAT16, line, first, end, to);
      }
    }
    clear_tail(from->length, to);
  }
}
