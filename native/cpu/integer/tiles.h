// Products of 4-bit weights on a tile unit. Include a vocabulary that has TILE_ROWS first.
//
// Each piece of a group has its own scale, so its dot products must leave the tile unit. They pass
// through a ring in memory, and the vector units scale them while later ones are being made.
#pragma once

#include "cpu/integer/nibbles.h"

// A chunk is a whole number of int4's groups.
enum { CHUNK_GROUPS = 16, RING_SLOTS = 4, LEAD = 2 };

// Some groups of a panel, expanded once for all of a block's rows.
typedef struct chunk {
  lanes quads[PANEL_VECTORS][CHUNK_GROUPS][GROUP_QUADS];
  floats factors[PANEL_VECTORS][CHUNK_GROUPS][2];
  int64_t first_group;
  int groups;
} chunk;

// The dot products of one group for a tile of rows and a vector of columns, by piece and plane.
typedef lanes tile_dots[2][2][TILE_ROWS];

// The next group for the tile unit. It runs through groups, then vectors, then tiles of rows.
typedef struct cursor {
  int group, vector, row;
  unsigned count;
} cursor;

BQ_INLINE void issue(product_form form, const bq_integer_block *b, const chunk *c, int rows,
                     cursor *next, tile_dots *ring) {
  if (next->row == rows) return;
  const int pieces = pieces_of(form), length = BQ_X_GROUP / pieces;
  const uint8_t *codes = bq_group_codes(b, form.planes, c->first_group + next->group, next->row);
  BQ_UNROLL for (int piece = 0; piece < pieces; piece++) {
    BQ_UNROLL for (int plane = 0; plane < form.planes; plane++) {
      multiply_tiles((next->count * pieces + piece) * form.planes + plane,
                     codes + plane * BQ_X_GROUP + piece * length, form.planes * BQ_X_GROUP,
                     c->quads[next->vector][next->group] + piece * length / 4,
                     ring[next->count % RING_SLOTS][piece][plane]);
    }
  }
  next->count++;
  if (++next->group < c->groups) return;
  next->group = 0;
  if (++next->vector < PANEL_VECTORS) return;
  next->vector = 0;
  next->row += TILE_ROWS;
}

BQ_INLINE void add_chunk(product_form form, const bq_integer_block *b, const panel_view *w,
                         const chunk *c, int rows, floats *totals) {
  const bool is_int4 = form.weights == BQ_INT4_CODES;
  tile_dots ring[RING_SLOTS];
  cursor next = {0};
  unsigned taken = 0;
  for (int i = 0; i < LEAD; i++) issue(form, b, c, rows, &next, ring);
  for (int row = 0; row < rows; row += TILE_ROWS) {
    ROLLED for (int v = 0; v < PANEL_VECTORS; v++) {
      floats sums[TILE_ROWS];
      BQ_UNROLL for (int r = 0; r < TILE_ROWS; r++) sums[r] =
          is_int4 ? splat(0) : totals[(row + r) * PANEL_VECTORS + v];
      for (int g = 0; g < c->groups; g++, taken++) {
        issue(form, b, c, rows, &next, ring);
        if (!row && g % PANEL_VECTORS == v)
          prefetch_group(form, w, c->first_group + CHUNK_GROUPS + g);
        const bq_group_terms *terms = b->terms + (c->first_group + g) * b->rows + row;
        BQ_UNROLL for (int r = 0; r < TILE_ROWS; r++) {
          lanes dots[2];
          BQ_UNROLL for (int piece = 0; piece < pieces_of(form); piece++) {
            dots[piece] = ring[taken % RING_SLOTS][piece][0][r];
            if (form.planes == 2) dots[piece] += ring[taken % RING_SLOTS][piece][1][r] << 8;
          }
          sums[r] = add_group(form, dots, c->factors[v][g], terms + r, sums[r]);
        }
        if (ends_int4_group(form, w, c->first_group + g, b->groups))
          add_int4_sums(w, c->first_group + g, v, TILE_ROWS, terms, sums, 1,
                        totals + row * PANEL_VECTORS);
      }
      if (is_int4) continue;
      BQ_UNROLL for (int r = 0; r < TILE_ROWS; r++) totals[(row + r) * PANEL_VECTORS + v] = sums[r];
    }
  }
}

// Adds all of K to the totals of the block's whole tiles of rows, and returns the count of those
// rows.
BQ_INLINE int add_tile_rows(product_form form, const bq_integer_block *block, int64_t panel,
                            floats *totals) {
  const bq_integer_block b = *block;
  const int rows = b.rows / TILE_ROWS * TILE_ROWS;
  if (!rows) return 0;
  const panel_view w = view_of(b.panels, panel);
  chunk c;
  configure_tiles(BQ_X_GROUP / pieces_of(form));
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
  release_tiles();
  return rows;
}
