// Products of 4-bit weights on a tile unit. Include a vocabulary that has TILE_ROWS first.
//
// Each group has its own scales, so its dot products must leave the tile unit, and that limits the
// speed. While the vector units scale one group's, the next one's are stored, and a third's begun.
#pragma once

#include "cpu/integer/nibbles.h"

// A chunk is a whole number of int4's groups.
enum { CHUNK_GROUPS = 16, LEAD = 2 };

// Some groups of a panel, expanded once for all of a block's rows.
typedef struct chunk {
  lanes quads[PANEL_VECTORS][CHUNK_GROUPS][GROUP_QUADS];
  floats factors[PANEL_VECTORS][CHUNK_GROUPS][2];
  int64_t first_group;
  int groups;
} chunk;

// The next product for the tile unit. It runs through groups, then vectors, then tiles of rows.
typedef struct pipeline {
  int group, vector, row;
  unsigned turn;
} pipeline;

// Dot products wait here, by turn and plane. In more than 4 KiB, a load could seem to depend on a
// store to another slot.
typedef lanes tile_ring[SUM_TILES][TILE_ROWS];

BQ_INLINE void advance(int planes, const bq_integer_block *b, const chunk *c, int rows, pipeline *p,
                       tile_ring ring) {
  if (p->row < rows) {
    const uint8_t *codes = bq_group_codes(b, planes, c->first_group + p->group, p->row);
    BQ_UNROLL for (int plane = 0; plane < planes; plane++) {
      start_tile(p->turn * planes + plane, codes + plane * LINE_BYTES, planes * LINE_BYTES,
                 c->quads[p->vector][p->group]);
    }
  }
  BQ_UNROLL for (int plane = 0; plane < planes; plane++) {
    const unsigned last = (p->turn - 1) * planes + plane;
    store_tile(last, ring[last % SUM_TILES]);
  }
  p->turn++;
  if (++p->group < c->groups) return;
  p->group = 0;
  if (++p->vector < PANEL_VECTORS) return;
  p->vector = 0;
  p->row += TILE_ROWS;
}

BQ_INLINE void add_chunk(product_form form, const bq_integer_block *b, const panel_view *w,
                         const chunk *c, int rows, floats *totals) {
  const bool is_int4 = form.weights == BQ_INT4_CODES;
  tile_ring ring;
  pipeline p = {0};
  for (int i = 0; i < LEAD; i++) advance(form.planes, b, c, rows, &p, ring);
  for (int row = 0; row < rows; row += TILE_ROWS, totals += TILE_ROWS * PANEL_VECTORS) {
    ROLLED for (int v = 0; v < PANEL_VECTORS; v++) {
      floats sums[TILE_ROWS];
      BQ_UNROLL for (int r = 0; r < TILE_ROWS; r++) sums[r] =
          is_int4 ? splat(0) : totals[r * PANEL_VECTORS + v];
      for (int g = 0; g < c->groups; g++) {
        const int64_t group = c->first_group + g;
        const unsigned slot = (p.turn - LEAD) * form.planes % SUM_TILES;
        advance(form.planes, b, c, rows, &p, ring);
        if (!row) {
          prefetch_codes(w, group, v, 1);
          prefetch_scales(form, w, group);
        }
        const bq_group_terms *terms = b->terms + group * b->rows + row;
        BQ_UNROLL for (int r = 0; r < TILE_ROWS; r++) {
          lanes dots[2][2] = {{ring[slot][r], ring[slot + form.planes - 1][r]}};
          add_group(form, dots, c->factors[v][g], terms + r, sums + r);
        }
        if (ends_int4_group(form, w, group, b->groups))
          add_int4_sums(w, group, v, TILE_ROWS, terms, sums, 1, totals);
      }
      if (is_int4) continue;
      BQ_UNROLL for (int r = 0; r < TILE_ROWS; r++) totals[r * PANEL_VECTORS + v] = sums[r];
    }
  }
}

// Adds all of K to the totals of the block's whole tiles of rows, and returns how many rows that
// is. It leaves groups with two scales to the vector units, which are faster for those.
BQ_INLINE int add_tile_rows(product_form form, const bq_integer_block *block, int64_t panel,
                            floats *totals) {
  const bq_integer_block b = *block;
  const int rows = b.rows / TILE_ROWS * TILE_ROWS;
  if (!rows || pieces_of(form) == 2) return 0;
  const panel_view w = view_of(b.panels, panel);
  chunk c;
  tile_config callers;
  configure_tiles(&callers);
  for (c.first_group = 0; c.first_group < b.groups; c.first_group += CHUNK_GROUPS) {
    c.groups = (int)bq_min(CHUNK_GROUPS, b.groups - c.first_group);
    for (int g = 0; g < c.groups; g++) {
      BQ_UNROLL for (int v = 0; v < PANEL_VECTORS; v++) {
        load_quads(form, &w, c.first_group + g, v, 0, c.quads[v][g]);
        load_factors(form, &w, c.first_group + g, v, c.factors[v][g]);
      }
    }
    add_chunk(form, &b, &w, &c, rows, totals);
  }
  load_tile_config(&callers);
  return rows;
}
