// Products of 4-bit weights on the vector units. Include a vocabulary first.
#pragma once

#include "cpu/integer/nibbles.h"

typedef struct held_group {
  lanes quads[HELD_VECTORS][GROUP_QUADS];
  floats factors[HELD_VECTORS][2];
} held_group;

// Takes one or two lines of x, which are either as many rows or the planes of one row.
BQ_INLINE void add_lines(product_form form, const held_group *w, int lines, const uint8_t *codes,
                         const bq_group_terms *terms, floats *running) {
  const int pieces = pieces_of(form), rows = lines / form.planes;
  lanes dots[2][HELD_VECTORS][2][2];
  BQ_UNROLL for (int piece = 0; piece < pieces; piece++) {
    lanes sums[2][HELD_VECTORS];
    BQ_UNROLL for (int line = 0; line < lines; line++) EACH_HELD(v) {
      sums[line][v] = bias_term(form, terms + line / form.planes, piece, line % form.planes);
    }
    add_byte_dots(sums, w->quads, piece * GROUP_QUADS / pieces, GROUP_QUADS / pieces, codes, lines);
    BQ_UNROLL for (int line = 0; line < lines; line++) EACH_HELD(v) {
      dots[line / form.planes][v][piece][line % form.planes] = sums[line][v];
    }
  }
  BQ_UNROLL for (int row = 0; row < rows; row++) EACH_HELD(v) {
    add_group(form, dots[row][v], w->factors[v], terms + row, running + row * PANEL_VECTORS + v);
  }
}

// Adds a group to the running sums of some rows. Its weights are expanded into registers, a few
// vectors of columns at a time, and stay there while the rows pass.
BQ_INLINE void add_held_group(product_form form, const panel_view *w, int64_t group, int rows,
                              const uint8_t *codes, const bq_group_terms *terms, floats *running) {
  const int step = 2 / form.planes;
  ROLLED for (int first = 0; first < PANEL_VECTORS; first += HELD_VECTORS) {
    prefetch_codes(w, group, first, HELD_VECTORS);
    held_group held;
    EACH_HELD(v) {
      load_quads(form, w, group, first + v, BQ_FP4_BIAS, held.quads[v]);
      arrange_quads(held.quads[v]);
      load_factors(form, w, group, first + v, held.factors[v]);
    }
    int64_t row = 0;
    for (; row + step <= rows; row += step) {
      add_lines(form, &held, 2, codes + row * form.planes * BQ_X_GROUP, terms + row,
                running + row * PANEL_VECTORS + first);
    }
    if (form.planes == 1 && row < rows) {
      add_lines(form, &held, 1, codes + row * BQ_X_GROUP, terms + row,
                running + row * PANEL_VECTORS + first);
    }
  }
}

#ifdef HAS_SHORT_SUMS

#define EACH_PLANE_AND_VECTOR(form, plane, v)       \
  BQ_UNROLL for (int v = 0; v < PANEL_VECTORS; v++) \
      BQ_UNROLL for (int plane = 0; plane < (form).planes; plane++)

// A single row has no use for held weights. The registers hold the sums of the whole panel
// instead, so that each word of x is loaded once.
BQ_INLINE void add_group_of_one_row(product_form form, const panel_view *w, int64_t group,
                                    const uint8_t *codes, const bq_group_terms *terms,
                                    floats *running) {
  lanes dots[PANEL_VECTORS][2][2];
  BQ_UNROLL for (int half = 0; half < 2; half++) {
    prefetch_codes(w, group, half * PANEL_VECTORS / 2, PANEL_VECTORS / 2);
    half_lanes sums[PANEL_VECTORS][2] = {0};
    BQ_UNROLL for (int i = half * SHORT_QUADS; i < (half + 1) * SHORT_QUADS; i++) {
      EACH_PLANE_AND_VECTOR(form, plane, v) {
        const lanes quad = load_quad(form, w, group, v, BQ_FP4_BIAS, i);
        sums[v][plane] = add_short_products(sums[v][plane], quad, codes + plane * LINE_BYTES, i);
      }
    }
    const int piece = half % pieces_of(form);
    EACH_PLANE_AND_VECTOR(form, plane, v) {
      lanes *dot = &dots[v][piece][plane];
      if (piece == half) *dot = bias_term(form, terms, piece, plane);
      *dot += short_total(sums[v][plane]);
    }
  }
  BQ_UNROLL for (int v = 0; v < PANEL_VECTORS; v++) {
    floats factors[2];
    load_factors(form, w, group, v, factors);
    add_group(form, dots[v], factors, terms, running + v);
  }
}

#else

BQ_INLINE void add_group_of_one_row(product_form form, const panel_view *w, int64_t group,
                                    const uint8_t *codes, const bq_group_terms *terms,
                                    floats *running) {
  add_held_group(form, w, group, 1, codes, terms, running);
}

#endif

// Adds all of K to the totals of the block's rows from `first_row` on. `is_one_row` is a constant.
BQ_INLINE void add_vector_rows(product_form form, const bq_integer_block *block, int64_t panel,
                               int first_row, bool is_one_row, floats *totals) {
  const bq_integer_block b = *block;
  const panel_view w = view_of(b.panels, panel);
  const int rows = is_one_row ? 1 : b.rows - first_row;
  floats int4_sums[BQ_INTEGER_BLOCK_ROWS * PANEL_VECTORS];
  totals += first_row * PANEL_VECTORS;
  floats *running = form.weights == BQ_INT4_CODES ? int4_sums : totals;
  if (form.weights == BQ_INT4_CODES) memset(running, 0, rows * PANEL_VECTORS * sizeof *running);
  for (int64_t group = 0; group < b.groups; group++) {
    const uint8_t *codes = bq_group_codes(&b, form.planes, group, first_row);
    const bq_group_terms *terms = b.terms + group * b.rows + first_row;
    prefetch_scales(form, &w, group);
    if (is_one_row) {
      add_group_of_one_row(form, &w, group, codes, terms, running);
    } else {
      add_held_group(form, &w, group, rows, codes, terms, running);
    }
    if (!ends_int4_group(form, &w, group, b.groups)) continue;
    ROLLED for (int v = 0; v < PANEL_VECTORS; v++)
        add_int4_sums(&w, group, v, rows, terms, running + v, PANEL_VECTORS, totals);
  }
}
