// From codes and their blocks' scales to a tile's values.
#pragma once

#include "cpu/casts/tiles/access.h"
#include "math/elements.h"

// Whether the format is float16 with fewer bits and another exponent bias: it has all of float16's
// exponent field and its Inf, or else part of it and at most E4M3's NaN.
BQ_INLINE bool is_part_of_float16(bq_format format) {
  const int32_t exponent_bits = format.bits - 1 - format.mantissa_bits;
  if (format.has_infinity) return exponent_bits == 5 && format.max_code == 0x7B;
  if (format.has_nan) return exponent_bits == 4 && format.max_code == 0x7E;
  return exponent_bits < 5 && !format.twos_complement;
}

// Decodes a chunk as bq_decode does. Where the format allows, it shifts two codes in each lane into
// float16, and leaves the subnormals to the conversion instruction.
BQ_INLINE void decode_chunk(bq_format format, const uint8_t *codes, bq_f32 values[4]) {
  if (BQ_LANES == 1 || !is_part_of_float16(format)) {
    EACH(i, 4) values[i] = bq_decode(format, u32_load_bytes(codes + i * BQ_LANES));
    return;
  }
  uint8_t float16[2 * CHUNK];
  EACH(i, 2) {
    const uint32_t each = 0x00010001u, sign = bq_sign_code(format) * each;
    const bq_u32 pairs = halves_load_bytes(codes + i * 2 * BQ_LANES),
                 magnitudes = pairs & (sign - each);
    bq_u32 halves = magnitudes << (10 - format.mantissa_bits) | (pairs & sign)
                                                                    << (16 - format.bits);
    // E4M3's NaN has all its bits set, and lacks only the top one of float16's exponent.
    if (format.has_nan && !format.has_infinity) halves |= ((magnitudes + each) & sign) << 7;
    u32_store(float16 + i * VECTOR_BYTES, halves);
  }
  EACH(i, 4) {
    values[i] =
        load_values(BQ_FLOAT16, float16, i * BQ_LANES) * bq_power_of_two(14 + format.min_exponent);
  }
}

BQ_INLINE void decode_as(int32_t dtype, int32_t element, bq_tile tile, bq_coding coding) {
  const bq_format format = bq_format_of(element);
  for (int64_t row = 0; row < tile.rows; row++) {
    const float *row_factors = factors_of_row(&tile, &coding, row);
    const uint8_t *codes = bq_view_at(coding.codes, row, 0).data;
    uint8_t *to = bq_view_at(tile.at, row, 0).data;
    prefetch_codes(coding.codes_ahead, row);
    for (int64_t col = 0; col < tile.width; col += CHUNK) {
      bq_f32 factors[4], values[4];
      load_factors(coding.blocking.by_column, coding.blocking.shift, row_factors, col, factors);
      prefetch(coding.ahead, row, col * float_bytes(dtype), CHUNK * float_bytes(dtype));
      decode_chunk(format, codes + col, values);
      EACH(i, 4) store_values(dtype, true, to, col + i * BQ_LANES, values[i] * factors[i]);
    }
  }
}

static void decode(const bq_tile *tile, const bq_coding *coding) {
  switch (coding->recipe->element) {
#define DECODE_CASE(element, ...) \
  case element: FOR_DTYPE(tile->dtype, decode_as, element, *tile, *coding); break;
    BQ_FORMATS(DECODE_CASE)
#undef DECODE_CASE
  }
}
