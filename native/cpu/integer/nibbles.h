// Products of 4-bit weights on the vector units. Include a vocabulary first.
//
// One group of weights is expanded into registers, and stays there while all of a block's rows
// pass. So one loop serves a single row, which waits for memory, and many, which share the
// decoding.
#pragma once

#include "cpu/caches.h"
#include "cpu/integer/integer.h"
#include "cpu/matmul/int4/load_group.h"

enum {
  PANEL_VECTORS = BQ_PANEL_ROWS / LANES,
  GROUP_WORDS = BQ_X_GROUP / 8,
  GROUP_BYTES = GROUP_WORDS * BQ_PANEL_WORD_BYTES,
  PREFETCH_GROUPS = 16,
};

// It is a constant wherever it is used, so that loops over it unroll.
typedef struct product_form {
  bq_weights_form weights;
  int planes;
} product_form;

// A piece is the part of a group that has one scale.
BQ_INLINE int pieces_of(product_form form) { return form.weights == BQ_FP4_HALVES ? 2 : 1; }

// One panel's part of the weights. The stores of totals cannot alias a copy like this one.
typedef struct panel_view {
  const uint8_t *codes, *scales, *zeros;
  int block_shift;
  bool has_e4m3_scales;
} panel_view;

BQ_INLINE panel_view view_of(const bq_panels *p, int64_t panel) {
  const int64_t at = bq_panel_block(p, panel, 0);
  return (panel_view){bq_panel_words(p, panel, 0), p->scales + at,
                      p->recipe ? NULL : p->extras + at, p->block_shift,
                      p->recipe && p->recipe->tensor_rule != BQ_TENSOR_NONE};
}

BQ_INLINE floats splat(float value) { return value - (floats){0}; }

BQ_INLINE floats to_floats(lanes sums) {
  return __builtin_convertvector((signed_lanes)sums, floats);
}

// Half of each byte scale, which is exact, since the codes are doubled.
BQ_INLINE floats halved_scales(bool is_e4m3, const uint8_t *stored) {
  const lanes bytes = load_signed_bytes(stored);
  if (is_e4m3) {
    const lanes nan = ((~bytes & 0x7F) - 1) & BQ_EXPONENT_FIELD;
    return (floats)((bytes << 20 & 0x87F00000) | nan) * 0x1p119f;
  }
  // Bit 22 is set for the least and the greatest code. It turns zero into 2^-127, and Inf into NaN.
  const lanes extreme = (((bytes + 1) & 0xFE) - 1) & 0x00400000;
  return (floats)((bytes << 23 & BQ_EXPONENT_FIELD) | extreme) * 0.5f;
}

// The scale of each piece of a group of FP4 weights, for a vector of columns.
BQ_INLINE void load_factors(product_form form, const panel_view *w, int64_t group, int vector,
                            floats factors[2]) {
  const int64_t block = pieces_of(form) == 2 ? 2 * group : group >> (w->block_shift - 5);
  BQ_UNROLL for (int piece = 0; piece < pieces_of(form); piece++) {
    const uint8_t *stored = w->scales + (block + piece) * BQ_PANEL_ROWS + vector * LANES;
    factors[piece] =
        form.weights == BQ_INT4_CODES ? splat(1) : halved_scales(w->has_e4m3_scales, stored);
  }
}

// Expands a group's codes, for a vector of columns. An E2M1 code gives twice its value, plus
// `bias`.
BQ_INLINE void load_quads(product_form form, const panel_view *w, int64_t group, int vector,
                          int bias, lanes quads[GROUP_QUADS]) {
  static const int8_t doubled[] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
  uint8_t table[VECTOR_BYTES];
  _Pragma("GCC unroll 64") for (int i = 0; i < VECTOR_BYTES; i++) table[i] = doubled[i % 16] + bias;
  const uint8_t *codes = w->codes + group * GROUP_BYTES + vector * VECTOR_BYTES;
  BQ_UNROLL for (int i = 0; i < GROUP_QUADS; i++) {
    quads[i] = code_quad(load_lanes(codes + i / 2 * BQ_PANEL_WORD_BYTES), i % 2);
    if (form.weights != BQ_INT4_CODES) quads[i] = shuffle_bytes(load_lanes(table), quads[i]);
  }
}

BQ_INLINE void prefetch_group(product_form form, const panel_view *w, int64_t group) {
  BQ_UNROLL for (int line = 0; line < GROUP_BYTES; line += BQ_CACHE_LINE)
      bq_prefetch_to_l2(w->codes, group * GROUP_BYTES + line);
  const int64_t at = (group * BQ_X_GROUP >> w->block_shift) * BQ_PANEL_ROWS;
  if (form.weights != BQ_INT4_CODES) {
    bq_prefetch_at(w->scales, at);
    return;
  }
  BQ_UNROLL for (int line = 0; line < 4 * BQ_PANEL_ROWS; line += BQ_CACHE_LINE) {
    bq_prefetch_at(w->scales, 4 * at + line);
    bq_prefetch_at(w->zeros, 4 * at + line);
  }
}

// Adds a group to a running sum, given the dot product of each of its pieces. For FP4 that sum is
// the total. For int4 it lacks the weights' scale until add_int4_sums.
BQ_INLINE floats add_group(product_form form, const lanes dots[2], const floats factors[2],
                           const bq_group_terms *terms, floats running) {
  floats scaled = to_floats(dots[0]);
  if (form.weights != BQ_INT4_CODES) scaled *= factors[0];
  if (pieces_of(form) == 2) scaled = multiply_add(to_floats(dots[1]), factors[1], scaled);
  return multiply_add(scaled, splat(terms->scale), running);
}

BQ_INLINE bool ends_int4_group(product_form form, const panel_view *w, int64_t group,
                               int64_t groups) {
  return form.weights == BQ_INT4_CODES &&
         (group + 1 == groups || ((group + 1) & ((1 << (w->block_shift - 5)) - 1)) == 0);
}

// Moves the running sums of some rows, for a vector of columns, into their totals.
BQ_INLINE void add_int4_sums(const panel_view *w, int64_t group, int vector, int rows,
                             const bq_group_terms *terms, floats *running, int running_pitch,
                             floats *totals) {
  const int64_t at = 4 * ((group >> (w->block_shift - 5)) * BQ_PANEL_ROWS + vector * LANES);
  const floats scales = load_floats(w->scales + at);
  const floats offsets = -(load_floats(w->zeros + at) * scales);
  _Pragma("GCC unroll 16") for (int row = 0; row < rows; row++) {
    floats *total = totals + row * PANEL_VECTORS + vector;
    *total = multiply_add(splat(terms[row].sum), offsets,
                          multiply_add(running[row * running_pitch], scales, *total));
    running[row * running_pitch] = splat(0);
  }
}

typedef struct held_group {
  lanes quads[HELD_VECTORS][GROUP_QUADS];
  floats factors[HELD_VECTORS][2];
} held_group;

// Takes one or two lines of x, which are either as many rows or the planes of one row.
BQ_INLINE void add_lines(product_form form, const held_group *w, int lines, const uint8_t *codes,
                         const bq_group_terms *terms, floats *totals) {
  const int pieces = pieces_of(form), rows = lines / form.planes;
  lanes dots[2][HELD_VECTORS][2];
  BQ_UNROLL for (int piece = 0; piece < pieces; piece++) {
    lanes sums[2][HELD_VECTORS];
    BQ_UNROLL for (int line = 0; line < lines; line++) EACH_HELD(v) {
      const bool is_biased = line < rows && form.weights != BQ_INT4_CODES;
      sums[line][v] = (lanes){0} + (is_biased ? (uint32_t)terms[line].bias_terms[piece] : 0);
    }
    add_byte_dots(sums, w->quads, piece * GROUP_QUADS / pieces, GROUP_QUADS / pieces, codes, lines);
    BQ_UNROLL for (int row = 0; row < rows; row++) EACH_HELD(v) {
      dots[row][v][piece] = form.planes == 2 ? sums[0][v] + (sums[1][v] << 8) : sums[row][v];
    }
  }
  BQ_UNROLL for (int row = 0; row < rows; row++) EACH_HELD(v) {
    floats *total = totals + row * PANEL_VECTORS + v;
    *total = add_group(form, dots[row][v], w->factors[v], terms + row, *total);
  }
}

// Adds all of K to the totals of some of the block's rows.
BQ_INLINE void add_nibble_rows(product_form form, const bq_integer_block *block, int64_t panel,
                               int first_row, int rows, floats *totals) {
  const bq_integer_block b = *block;
  const panel_view w = view_of(b.panels, panel);
  const int step = 2 / form.planes;
  floats int4_sums[BQ_INTEGER_BLOCK_ROWS * PANEL_VECTORS];
  totals += first_row * PANEL_VECTORS;
  floats *running = form.weights == BQ_INT4_CODES ? int4_sums : totals;
  if (form.weights == BQ_INT4_CODES) memset(running, 0, rows * PANEL_VECTORS * sizeof *running);
  for (int64_t group = 0; group < b.groups; group++) {
    const uint8_t *codes = bq_group_codes(&b, form.planes, group, first_row);
    const bq_group_terms *terms = b.terms + group * b.rows + first_row;
    prefetch_group(form, &w, group + PREFETCH_GROUPS);
    ROLLED for (int first = 0; first < PANEL_VECTORS; first += HELD_VECTORS) {
      held_group held;
      EACH_HELD(v) {
        load_quads(form, &w, group, first + v, BQ_FP4_BIAS, held.quads[v]);
        arrange_quads(held.quads[v]);
        load_factors(form, &w, group, first + v, held.factors[v]);
      }
      int64_t row = 0;
      for (; row + step <= rows; row += step) {
        add_lines(form, &held, 2, codes + row * form.planes * BQ_X_GROUP, terms + row,
                  running + row * PANEL_VECTORS + first);
      }
      if (form.planes == 1 && row < rows)
        add_lines(form, &held, 1, codes + row * BQ_X_GROUP, terms + row,
                  running + row * PANEL_VECTORS + first);
    }
    if (!ends_int4_group(form, &w, group, b.groups)) continue;
    ROLLED for (int v = 0; v < PANEL_VECTORS; v++)
        add_int4_sums(&w, group, v, rows, terms, running + v, PANEL_VECTORS, totals);
  }
}
