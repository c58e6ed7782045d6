// From a tile's values and its blocks' factors to codes.
//
// This gives the codes of math/elements.h for every value but NaN. It is quicker because signs and
// saturation are dealt with on bytes, four times as many to a vector.
#pragma once

#include "cpu/casts/tiles/access.h"
#include "math/elements.h"

#define EACH_BYTE 0x01010101u

typedef enum method {
  SIMPLE,     // one product, then the format's own rounding
  BY_RECIPE,  // any other recipe, to nearest
  STOCHASTIC
} method;

// For an element that is known only at run time.
enum { ANY_ELEMENT = -1 };

// Loads a chunk's magnitudes, and returns bytes whose top bits are its signs.
BQ_INLINE bq_u32 load_magnitudes_and_signs(int32_t dtype, const uint8_t *row, int64_t col,
                                           bq_f32 magnitudes[4]) {
  if (dtype == BQ_BFLOAT16) return load_bf16_magnitudes_and_signs(row + 2 * col, magnitudes);
  bq_u32 values[4];
  EACH(i, 4) values[i] = f32_bits(load_values(dtype, row, col + i * BQ_LANES));
  EACH(i, 4) magnitudes[i] = f32_abs(f32_from_bits(values[i]));
  return bytes_pack_signs(values);
}

// Returns a byte for each magnitude, whose top bit is set if the magnitude's bits are below
// `bound`.
BQ_INLINE bq_u32 mark_below(const bq_f32 magnitudes[4], uint32_t bound) {
  bq_u32 differences[4];
  EACH(i, 4) differences[i] = f32_bits(magnitudes[i]) - bound;
  return bytes_pack_signs(differences);
}

// Scales the magnitudes, and returns the signs of the results. Factors are positive, so only a
// recipe's rule for zeros changes a sign.
BQ_INLINE bq_u32 scale_by_recipe(const bq_recipe *recipe, int32_t dtype, const bq_f32 factors[4],
                                 bq_f32 a[4], bq_u32 signs) {
  if (recipe->zero_sign == BQ_ZERO_SIGN_NEGATIVE_INPUT) signs &= ~mark_below(a, 1);
  if (bq_divides(recipe)) {
    EACH(i, 4) a[i] /= factors[i];
  } else {
    EACH(i, 4) a[i] *= factors[i];
  }
  const bool rounds = bq_rounds_product(recipe);
  if (rounds && dtype == BQ_FLOAT16) EACH(i, 4) a[i] = bq_round_to(dtype, a[i]);
  // A bfloat16 times a power of two is exact unless it is subnormal, and then its code is zero
  // anyway. So rounding only decides whether the product counts as zero.
  const uint32_t least_nonzero = rounds && dtype == BQ_BFLOAT16 ? 0x8001 : 1;
  if (recipe->zero_sign == BQ_ZERO_SIGN_NEGATIVE) return signs & ~mark_below(a, least_nonzero);
  return recipe->zero_sign == BQ_ZERO_SIGN_NOT_POSITIVE ? signs | mark_below(a, least_nonzero)
                                                        : signs;
}

// Returns the largest magnitude code. In two's complement that is the code of -2, and signed_codes
// keeps positive values one below it.
BQ_INLINE uint32_t largest_magnitude(bq_format format) {
  return format.max_code + format.twos_complement;
}

BQ_INLINE bq_u32 clamped_bits(bq_format format, bq_f32 a) {
  return u32_min(f32_bits(a),
                 f32_bits(f32_splat(format.twos_complement ? 2.0f : format.max_value)));
}

// Does what bq_break_ties does, for a magnitude. The lower bound keeps a zero from becoming a
// subnormal, which would be slow.
BQ_INLINE bq_f32 break_ties(int32_t ties, bq_format format, bq_f32 a) {
  const bq_u32 bits = u32_max(clamped_bits(format, a), u32_splat(bq_power_of_two_bits(-64)));
  return f32_from_bits((bits - (uint32_t)(ties == BQ_TIES_TOWARD_ZERO)) | 1u);
}

// Does what bq_nearest_magnitude does, and returns bytes. Adding a bias whose last bit is the
// format's step rounds a magnitude, and leaves its steps in the fraction and its binade in the
// exponent field. The bias's own fraction cancels the exponent field of the lowest binade.
BQ_INLINE bq_u32 round_to_nearest(bq_format format, const bq_f32 a[4]) {
  const int32_t dropped = 23 - format.mantissa_bits;
  const uint32_t lowest = (uint32_t)(127 + format.min_exponent + dropped) << format.mantissa_bits;
  const bq_f32 to_bias =
      f32_from_bits(u32_splat(bq_power_of_two_bits(dropped) + 0x10000u - lowest));
  bq_u32 sums[4];
  EACH(i, 4)
  sums[i] = f32_bits(f32_exact_fma(f32_from_bits(bq_binade(format, a[i])), to_bias, a[i]));
  return bytes_pack_fields(sums, format.mantissa_bits, largest_magnitude(format));
}

BQ_INLINE bq_u32 round_stochastically(bq_format format, const bq_f32 a[4], const uint8_t *random) {
  bq_u32 lanes[4];
  EACH(i, 4) {
    lanes[i] = bq_stochastic_magnitude(format, f32_from_bits(clamped_bits(format, a[i])),
                                       u32_load_bytes(random + i * BQ_LANES));
  }
  return bytes_pack(lanes);
}

// Joins bytes of magnitude codes with bytes whose top bits are their signs.
BQ_INLINE bq_u32 signed_codes(bq_format format, bq_u32 magnitudes, bq_u32 signs) {
  const uint32_t tops = 0x80u * EACH_BYTE;
  if (!format.twos_complement) return magnitudes | (signs & tops) >> (8 - format.bits);
  const bq_u32 negative = (signs & tops) | ((signs & tops) - (signs >> 7 & EACH_BYTE));
  return (((tops - magnitudes) ^ tops) & negative) |
         ((magnitudes - (magnitudes >> 7 & EACH_BYTE)) & ~negative);
}

// Returns the codes of a chunk, at one byte each.
BQ_INLINE bq_u32 encode_chunk(int32_t dtype, method how, const bq_recipe *recipe, bq_format format,
                              bq_f32 a[4], bq_u32 signs, const bq_f32 factors[4],
                              const uint8_t *random) {
  if (how == SIMPLE) {
    EACH(i, 4) a[i] *= factors[i];
  } else {
    signs = scale_by_recipe(recipe, dtype, factors, a, signs);
  }
  if (how == BY_RECIPE && recipe->ties != BQ_TIES_EVEN) {
    EACH(i, 4) a[i] = break_ties(recipe->ties, format, a[i]);
  }
  const bq_u32 magnitudes =
      how == STOCHASTIC ? round_stochastically(format, a, random) : round_to_nearest(format, a);
  if (how != SIMPLE && bq_clears_negative_zero(recipe, format))
    signs &= magnitudes + 0x7Fu * EACH_BYTE;
  return bytes_in_order(signed_codes(format, magnitudes, signs));
}

BQ_INLINE void encode_as(int32_t dtype, method how, int32_t element, bool by_column, bq_tile tile,
                         bq_coding coding) {
  const bq_recipe recipe = *coding.recipe;  // a copy, which no store can change
  const bq_format format = bq_format_of(element == ANY_ELEMENT ? recipe.element : element);
  const int32_t bits = format.bits == 8 || coding.bits == 8 ? 8 : format.bits;
  for (int64_t row = 0; row < tile.rows; row++) {
    const float *row_factors = factors_of_row(&tile, &coding, row);
    const uint8_t *from = bq_view_at(tile.at, row, 0).data;
    uint8_t *to = bq_view_at(coding.codes, row, 0).data;
    prefetch_codes(coding.codes_ahead, row);
    for (int64_t col = 0; col < tile.width; col += CHUNK) {
      bq_f32 a[4], factors[4];
      prefetch(coding.ahead, row, col * float_bytes(dtype), CHUNK * float_bytes(dtype));
      load_factors(by_column, coding.blocking.shift, row_factors, col, factors);
      const bq_u32 signs = load_magnitudes_and_signs(dtype, from, col, a);
      const uint8_t *random = how == STOCHASTIC ? coding.random + row * tile.width + col : NULL;
      store_codes(bits, to, col,
                  encode_chunk(dtype, how, &recipe, format, a, signs, factors, random));
    }
  }
}

BQ_INLINE void encode_to_nearest(int32_t dtype, int32_t element, const bq_tile *tile,
                                 const bq_coding *coding) {
  const bool by_column = coding->blocking.by_column;
  if (!bq_is_simple_recipe(coding->recipe) || coding->recipe->zero_sign != BQ_ZERO_SIGN_KEEP) {
    encode_as(dtype, BY_RECIPE, element, by_column, *tile, *coding);
  } else if (by_column) {
    encode_as(dtype, SIMPLE, element, true, *tile, *coding);
  } else {
    encode_as(dtype, SIMPLE, element, false, *tile, *coding);
  }
}

static void encode(const bq_tile *tile, const bq_coding *coding) {
  if (coding->random) {
    FOR_DTYPE(tile->dtype, encode_as, STOCHASTIC, ANY_ELEMENT, coding->blocking.by_column, *tile,
              *coding);
  } else if (coding->recipe->element == BQ_E2M1) {
    FOR_DTYPE(tile->dtype, encode_to_nearest, BQ_E2M1, tile, coding);
  } else if (coding->recipe->element == BQ_E4M3) {
    FOR_DTYPE(tile->dtype, encode_to_nearest, BQ_E4M3, tile, coding);
  } else {
    FOR_DTYPE(tile->dtype, encode_to_nearest, ANY_ELEMENT, tile, coding);
  }
}
