// The shapes of one quantized matrix, and where each scale is stored.
#pragma once

#include "core/formats.h"

// A line is a row in direction BQ_ROW and a column otherwise; blocks run along lines.
typedef struct bq_geometry {
  int64_t lines;
  int64_t length;
  int64_t blocks;       // per line
  int64_t scale_lines;  // fewer than `lines` where a square tile stores its scale once
  int64_t padded_lines;
  int64_t padded_blocks;
  int64_t data_pitch;
  int64_t data_bytes;
  int32_t scale_line_shift;  // a line's scale line is line >> this
  int32_t scale_layout;
  bool block_major;  // an unswizzled layout stores [block][line], not [line][block]
} bq_geometry;

BQ_INLINE int64_t bq_packed_bytes(int64_t codes, int32_t bits) { return (codes * bits + 7) >> 3; }

// A layout pads lines and blocks to these multiples.
BQ_INLINE int32_t bq_line_multiple(int32_t layout) {
  switch (layout) {
    case BQ_LAYOUT_128X4: return 128;
    case BQ_LAYOUT_MN_MAJOR: return 4;
    case BQ_LAYOUT_8X4: return 8;
    case BQ_LAYOUT_AMD: return 256;
    default: return 1;
  }
}

BQ_INLINE int32_t bq_block_multiple(int32_t layout) {
  if (layout == BQ_LAYOUT_AMD) return 8;
  return layout == BQ_LAYOUT_128X4 || layout == BQ_LAYOUT_8X4 ? 4 : 1;
}

BQ_INLINE bq_geometry bq_geometry_of(const bq_recipe *recipe, const bq_quantized *q, int64_t rows,
                                     int64_t cols) {
  const int32_t block_shift = bq_block_shift(recipe);
  const bool transposed = q->direction == BQ_TRANSPOSE;
  bq_geometry g;
  g.lines = q->direction == BQ_ROW ? rows : cols;
  g.length = q->direction == BQ_ROW ? cols : rows;
  g.blocks = (g.length + recipe->block - 1) >> block_shift;
  g.scale_line_shift = recipe->square && bq_scale_bytes(recipe) == 4 ? block_shift : 0;
  g.scale_lines = (g.lines + (1 << g.scale_line_shift) - 1) >> g.scale_line_shift;
  g.padded_lines = bq_round_up(g.scale_lines, bq_line_multiple(q->scale_layout));
  g.padded_blocks = bq_round_up(g.blocks, bq_block_multiple(q->scale_layout));
  g.data_pitch = bq_packed_bytes(transposed ? rows : cols, bq_format_of(recipe->element).bits);
  g.data_bytes = g.data_pitch * (transposed ? cols : rows);
  g.scale_layout = q->scale_layout;
  g.block_major = q->scale_layout == BQ_LAYOUT_MN_MAJOR ||
                  (q->scale_layout == BQ_LAYOUT_LINEAR && q->direction == BQ_COL);
  return g;
}

// Counts the stored scales, padding included.
BQ_INLINE int64_t bq_scale_count(const bq_geometry *g) {
  return g->padded_lines * g->padded_blocks;
}

// Returns the index of a scale in its buffer. `line` counts scale lines. In every layout the index
// is a function of the line plus a function of the block. The pattern also repeats from every
// corner at a multiple of 128 lines and of bq_block_multiple, so a tile can index from its corner.
BQ_INLINE int64_t bq_scale_index(const bq_geometry *g, int64_t line, int64_t block) {
  const int32_t l = (int32_t)(line & 127), b = (int32_t)(block & 7);
  if (g->scale_layout == BQ_LAYOUT_128X4) {
    return (line - l) * g->padded_blocks + (block >> 2) * 512 +
           ((l & 31) * 16 + (l >> 5) * 4 + (b & 3));
  }
  if (g->scale_layout == BQ_LAYOUT_LINEAR || g->scale_layout == BQ_LAYOUT_MN_MAJOR) {
    return g->block_major ? block * g->padded_lines + line : line * g->padded_blocks + block;
  }
  if (g->scale_layout == BQ_LAYOUT_8X4) {
    return (line & ~7) * g->padded_blocks + (block >> 2) * 32 + ((l & 7) * 4 + (b & 3));
  }
  return (line & ~31) * g->padded_blocks + (block >> 3) * 256 +
         ((b & 3) * 64 + (l & 15) * 4 + (b >> 2) * 2 + (l >> 4 & 1));
}

// Returns the byte of data at which the code of x[row][col] starts. Both are multiples of 8.
BQ_INLINE int64_t bq_code_offset(const bq_geometry *g, const bq_quantized *q, int32_t bits,
                                 int64_t row, int64_t col) {
  const bool transposed = q->direction == BQ_TRANSPOSE;
  return (transposed ? col : row) * g->data_pitch + ((transposed ? row : col) >> 3) * bits;
}
