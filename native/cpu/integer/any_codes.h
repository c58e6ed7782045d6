// Products of weights in any format. Include a vocabulary first.
//
// The widest dot product of a group, that of E5M2 with 16-bit codes, has 52 bits. So it is exact in
// float64 in any order, and NaN and Inf need no cases of their own.
#pragma once

#include "cpu/integer/nibbles.h"

typedef double doubles __attribute__((vector_size(VECTOR_BYTES)));
typedef double group_values[BQ_X_GROUP][BQ_PANEL_ROWS];

enum { PANEL_DOUBLES = sizeof(double) * BQ_PANEL_ROWS / VECTOR_BYTES };

// This is bq_decode without its choices, which gcc vectorizes only with AVX-512. Filling the
// exponent of a code past the largest gives Inf if its mantissa is zero, and otherwise NaN.
BQ_INLINE float code_value(bq_format format, uint32_t code) {
  if (!format.has_nan) return bq_decode(format, code);
  const uint32_t special = -(uint32_t)((code & (bq_sign_code(format) - 1)) > format.max_code);
  format.has_nan = format.has_infinity = false;
  return f32_from_bits(f32_bits(bq_decode(format, code)) | (special & BQ_EXPONENT_FIELD));
}

// Decodes a group of a panel, with its columns in the order of a line of x.
BQ_INLINE void decode_as(bq_format format, const uint8_t *codes, group_values values) {
  uint32_t words[9][BQ_PANEL_ROWS];
  memcpy(words, codes, format.bits * sizeof words[0]);
  memset(words[format.bits], 0, sizeof words[0]);
  ROLLED for (int k = 0; k < BQ_X_GROUP; k++) {
    const int word = k * format.bits / 32, shift = k * format.bits % 32;
    double *to = values[(k & ~7) | (k & 1) << 2 | (k & 7) >> 1];
    ROLLED for (int row = 0; row < BQ_PANEL_ROWS; row++) {
      uint32_t code = words[word][row] >> shift;
      if (32 % format.bits) code |= words[word + 1][row] << 1 << (31 - shift);
      to[row] = code_value(format, code & ((1u << format.bits) - 1));
    }
  }
}

static void decode_group(const bq_panels *p, int64_t panel, int64_t group, group_values values) {
  const uint8_t *codes = bq_panel_words(p, panel, group * p->bits);
  switch (p->recipe->element) {
#define DECODE_CASE(element, ...) \
  case element: decode_as(bq_format_of(element), codes, values); break;
    BQ_FORMATS(DECODE_CASE)
#undef DECODE_CASE
  }
}

static void load_scales(const bq_panels *p, int64_t panel, int64_t block, floats *scales) {
  const bq_scale_format format = bq_scale_format_of(p->recipe);
  const uint8_t *bytes = p->scales + bq_panel_block(p, panel, block);
  float values[BQ_PANEL_ROWS];
  if (format == BQ_SCALES_E8M0) {
    ROLLED for (int row = 0; row < BQ_PANEL_ROWS; row++) values[row] =
        bq_block_scale_value(BQ_SCALES_E8M0, bytes[row]);
  } else {
    for (int row = 0; row < BQ_PANEL_ROWS; row++)
      values[row] = bq_block_scale_value(format, bq_panel_scale(p, panel, row, block));
  }
  memcpy(scales, values, sizeof values);
}

BQ_INLINE void exact_dots(const double *x, const double *values, int count, floats *dots) {
  doubles sums[PANEL_DOUBLES] = {0};
  ROLLED for (int k = 0; k < count; k++) {
    const doubles *w = (const doubles *)(values + k * BQ_PANEL_ROWS);
    BQ_UNROLL for (int v = 0; v < PANEL_DOUBLES; v++) sums[v] += w[v] * x[k];
  }
  double wide[BQ_PANEL_ROWS];
  float rounded[BQ_PANEL_ROWS];
  memcpy(wide, sums, sizeof wide);
  ROLLED for (int row = 0; row < BQ_PANEL_ROWS; row++) rounded[row] = (float)wide[row];
  memcpy(dots, rounded, sizeof rounded);
}

static void multiply_any_codes(const bq_integer_block *b, int64_t panel, floats *totals) {
  memset(totals, 0, b->rows * PANEL_VECTORS * sizeof *totals);
  const bq_panels *p = b->panels;
  const int pieces = p->recipe->block < BQ_X_GROUP ? 2 : 1, length = BQ_X_GROUP / pieces;
  for (int64_t group = 0; group < b->groups; group++) {
    _Alignas(BQ_CACHE_LINE) group_values values;
    floats scales[2][PANEL_VECTORS], dots[2][PANEL_VECTORS];
    decode_group(p, panel, group, values);
    for (int piece = 0; piece < pieces; piece++)
      load_scales(p, panel, (group * BQ_X_GROUP >> p->block_shift) + piece, scales[piece]);
    for (int row = 0; row < b->rows; row++) {
      const int8_t *codes = (const int8_t *)bq_group_codes(b, b->planes, group, row);
      const int8_t *high = codes + (b->planes - 1) * BQ_X_GROUP;
      double x[BQ_X_GROUP];
      ROLLED for (int k = 0; k < BQ_X_GROUP; k++) x[k] = codes[k] + (b->planes - 1) * 256 * high[k];
      for (int piece = 0; piece < pieces; piece++)
        exact_dots(x + piece * length, (double *)values + piece * length * BQ_PANEL_ROWS, length,
                   dots[piece]);
      const floats x_scale = splat(b->terms[group * b->rows + row].scale);
      for (int v = 0; v < PANEL_VECTORS; v++) {
        floats scaled = dots[0][v] * scales[0][v], *total = totals + row * PANEL_VECTORS + v;
        if (pieces == 2) scaled = multiply_add(dots[1][v], scales[1][v], scaled);
        *total = multiply_add(scaled, x_scale, *total);
      }
    }
  }
}
