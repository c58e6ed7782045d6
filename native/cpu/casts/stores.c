#include "cpu/casts/stores.h"

bq_store bq_store_of(const bq_cast_job *job, int output, const bq_member *member) {
  const bq_quantized *q = &job->quantized[output];
  const bq_geometry geometry = bq_geometry_of(&job->recipe, q, member->rows, member->cols);
  // The buffers of an empty matrix may be null.
  const uintptr_t data = (uintptr_t)q->data + (uintptr_t)member->start.data_bytes[output];
  const uintptr_t scales = (uintptr_t)q->scales + (uintptr_t)member->start.scales_bytes[output];
  return (bq_store){.q = q,
                    .geometry = geometry,
                    .blocking = {bq_block_shift(&job->recipe), q->direction != BQ_ROW},
                    .bits = bq_format_of(job->recipe.element).bits,
                    .scale_bytes = bq_scale_bytes(&job->recipe),
                    .data = {(uint8_t *)data, geometry.data_pitch},
                    .scales = (uint8_t *)scales};
}

bq_view bq_codes_of(const bq_store *store, const bq_rectangle *area) {
  return store->q->direction == BQ_TRANSPOSE
             ? bq_view_at(store->data, area->left, area->top * store->bits >> 3)
             : bq_view_at(store->data, area->top, area->left * store->bits >> 3);
}

bq_code_prefetch bq_codes_ahead(const bq_store *store, const bq_walk *walk) {
  const bq_work_split *split = walk->region->split;
  if (split->height == 1)
    return (bq_code_prefetch){.per_row = 0};  // long rows, which the hardware prefetches
  int64_t row = walk->next.top, col = walk->next.left, count = walk->next.cols, per_row = 1;
  if (store->q->direction == BQ_TRANSPOSE) {
    // Prefetch this tile's share of the next panel to be moved. Quantization writes a panel after
    // its tiles, so that is the current one. Dequantization has read it already, so that is the
    // next.
    const bq_rectangle *panel = &walk->panel;
    per_row = walk->panel_cols / BQ_CAST_PANEL_ROWS;
    row = panel->left + (split->job->decodes ? panel->cols : 0) +
          (walk->area.top - panel->top) * per_row;
    col = panel->top;
    count = panel->rows;
  }
  const int64_t offset = row * store->data.pitch + bq_packed_bytes(col, store->bits);
  return (bq_code_prefetch){{(uintptr_t)store->data.data + (uintptr_t)offset, store->data.pitch},
                            (int32_t)bq_packed_bytes(count, store->bits),
                            (int32_t)per_row};
}

// A range of scale lines and blocks, and where an array holds their scales. Strides count scales.
typedef struct patch {
  int64_t first_line, lines, line_stride;
  int64_t first_block, blocks, block_stride;
  uint8_t *array;
} patch;

static patch patch_of(const bq_store *store, const bq_rectangle *area, int64_t across,
                      uint8_t *array) {
  const bool by_column = store->blocking.by_column;
  const int32_t line_shift = store->geometry.scale_line_shift, shift = store->blocking.shift;
  return (patch){.first_line = (by_column ? area->left : area->top) >> line_shift,
                 .lines = (((by_column ? area->cols : area->rows) - 1) >> line_shift) + 1,
                 .line_stride = (by_column ? 1 : across) << line_shift,
                 .first_block = (by_column ? area->top : area->left) >> shift,
                 .blocks = (((by_column ? area->rows : area->cols) - 1) >> shift) + 1,
                 .block_stride = by_column ? across : 1,
                 .array = array};
}

BQ_INLINE void move(bool writes, uint8_t *stored, uint8_t *array, int64_t bytes) {
  memcpy(writes ? stored : array, writes ? array : stored, (size_t)bytes);
}

// Moves scales between four rows of an array by column, and one word of four scales for each line.
BQ_INLINE void interleave(bool writes, uint8_t *restrict words, uint8_t *restrict rows,
                          int64_t pitch, int64_t lines) {
  for (int64_t line = 0; line < lines; line++) {
    BQ_UNROLL
    for (int i = 0; i < 4; i++) move(writes, words + 4 * line + i, rows + i * pitch + line, 1);
  }
}

// Moves `count` sets of four blocks, in a layout that stores the four scales of a set side by side.
BQ_INLINE void move_fours(bool writes, const bq_geometry *g, uint8_t *scales, patch p,
                          int64_t block, int count) {
  uint8_t words[2][4 * BQ_TALL_TILE_WIDTH];
  uint8_t *array = p.array + block * p.block_stride;
  const bool spread = p.block_stride != 1;
  for (int i = 0; writes && spread && i < count; i++) {
    interleave(true, words[i], array + 4 * i * p.block_stride, p.block_stride, p.lines);
  }
  uint8_t *fours = spread ? words[0] : array;
  const int64_t line_step = spread ? 4 : p.line_stride,
                four_step = spread ? (int64_t)sizeof words[0] : 4;
  const int64_t stored_step = bq_scale_index(g, 0, 4);
  scales += bq_scale_index(g, 0, p.first_block + block);
  for (int64_t line = 0; line < p.lines; line++) {
    uint8_t *stored = scales + bq_scale_index(g, p.first_line + line, 0);
    for (int i = 0; i < count; i++)
      move(writes, stored + i * stored_step, fours + line * line_step + i * four_step, 4);
  }
  for (int i = 0; !writes && spread && i < count; i++) {
    interleave(false, words[i], array + 4 * i * p.block_stride, p.block_stride, p.lines);
  }
}

// Moves a patch in any layout, using that an index is a line's part plus a block's part. `layout`
// and `bytes` are constants where speed matters.
BQ_INLINE void move_patch_as(bool writes, int32_t layout, int64_t bytes, const bq_store *store,
                             patch p) {
  bq_geometry g = store->geometry;
  g.scale_layout = layout;
  uint8_t *const scales = store->scales;
  int64_t block = 0;
  if (bytes == 1 && !g.block_major && layout != BQ_LAYOUT_AMD && p.first_block % 4 == 0) {
    for (; block + 8 <= p.blocks; block += 8) move_fours(writes, &g, scales, p, block, 2);
    for (; block + 4 <= p.blocks; block += 4) move_fours(writes, &g, scales, p, block, 1);
  }
  for (; block < p.blocks; block++) {
    uint8_t *stored = scales + bq_scale_index(&g, 0, p.first_block + block) * bytes;
    for (int64_t line = 0; line < p.lines; line++) {
      move(writes, stored + bq_scale_index(&g, p.first_line + line, 0) * bytes,
           p.array + (line * p.line_stride + block * p.block_stride) * bytes, bytes);
    }
  }
}

BQ_INLINE void move_patch(bool writes, const bq_store *store, patch p) {
  const bq_geometry *g = &store->geometry;
  const int64_t bytes = store->scale_bytes;
  const bool linear = g->scale_layout == BQ_LAYOUT_LINEAR || g->scale_layout == BQ_LAYOUT_MN_MAJOR;
  // Short rows are quicker through move_fours than through memcpy.
  const bool long_rows = g->block_major || bytes == 4 || p.blocks > 16;
  if (linear && long_rows && (g->block_major ? p.line_stride : p.block_stride) == 1) {
    uint8_t *stored = store->scales + bq_scale_index(g, p.first_line, p.first_block) * bytes;
    const int64_t rows = g->block_major ? p.blocks : p.lines;
    const int64_t length = (g->block_major ? p.lines : p.blocks) * bytes;
    const int64_t stored_pitch = (g->block_major ? g->padded_lines : g->padded_blocks) * bytes;
    const int64_t array_pitch = (g->block_major ? p.block_stride : p.line_stride) * bytes;
    for (int64_t row = 0; row < rows; row++) {
      move(writes, stored + row * stored_pitch, p.array + row * array_pitch, length);
    }
  } else if (bytes == 4) {
    move_patch_as(writes, BQ_LAYOUT_LINEAR, 4, store, p);
  } else if (linear) {
    move_patch_as(writes, BQ_LAYOUT_LINEAR, 1, store, p);
  } else if (g->scale_layout == BQ_LAYOUT_128X4) {
    move_patch_as(writes, BQ_LAYOUT_128X4, 1, store, p);
  } else {
    move_patch_as(writes, g->scale_layout, 1, store, p);
  }
}

void bq_write_scales(const bq_store *store, const bq_rectangle *area, int64_t across,
                     const uint8_t *from) {
  move_patch(true, store, patch_of(store, area, across, (uint8_t *)from));
}

void bq_read_scales(const bq_store *store, const bq_rectangle *area, int64_t across, uint8_t *to) {
  move_patch(false, store, patch_of(store, area, across, to));
}

void bq_clear_padding(const bq_store *store) {
  const bq_geometry *g = &store->geometry;
  if (bq_scale_count(g) == g->scale_lines * g->blocks) return;
  if (g->scale_layout == BQ_LAYOUT_MN_MAJOR) {
    for (int64_t block = 0; block < g->blocks; block++) {
      memset(store->scales + 4 * bq_scale_index(g, g->scale_lines, block), 0,
             4 * (size_t)(g->padded_lines - g->scale_lines));
    }
    return;
  }
  // The swizzled layouts are bands of lines, each a row of atoms. Padding lies in the last atom of
  // a band, and in the last bands.
  const int64_t band = g->scale_layout == BQ_LAYOUT_AMD ? 32 : bq_line_multiple(g->scale_layout);
  const int64_t atom = band * bq_block_multiple(g->scale_layout);
  const int64_t full_lines = g->scale_lines & -band;
  for (int64_t end = band; g->blocks < g->padded_blocks && end <= full_lines; end += band) {
    memset(store->scales + end * g->padded_blocks - atom, 0, (size_t)atom);
  }
  memset(store->scales + full_lines * g->padded_blocks, 0,
         (size_t)((g->padded_lines - full_lines) * g->padded_blocks));
}
