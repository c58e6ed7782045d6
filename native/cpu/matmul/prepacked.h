// The CPU's prepacked weights: one layout for every instruction set and every recipe.
//
// Each expert's N is padded to whole panels of 32 rows, and K to a multiple of 32, with zero bytes.
// Panels are counted through all experts. The buffer has up to three parts, in this order:
//
//   codes   [panel][word][row] of 32 bits. A row's codes are a stream of bits, low bits first, as
//           in a Quantized, which is cut into words. So a vector holds one word of adjacent rows.
//   scales  [panel][block][row], as they were stored. A square float32 scale stands once for all
//           the rows of a panel that share it. int4's blocks are its groups.
//   extras  int4's zero points, laid out like its scales, or each expert's stored tensor scales.
#pragma once

#include "core/dispatch.h"
#include "core/product_jobs.h"
#include "math/scalar_lanes.h"
// The headers below are written in the lanes that it defines.
#include "math/block_scale.h"

enum { BQ_PANEL_ROWS = 32, BQ_PANEL_WORD_BYTES = BQ_PANEL_ROWS * 4, BQ_PADDED_COLS = 32 };

typedef struct bq_panels {
  const bq_recipe *recipe;  // null for int4
  uint8_t *codes, *scales, *extras;
  int32_t bits;
  int32_t block_shift;      // column k is in block k >> this
  int32_t scale_bytes;      // of one scale
  int32_t scale_row_shift;  // row r of a panel has scale r >> this
  int64_t count;            // the panels of one expert
  int64_t words;            // of a row
  int64_t blocks;           // of a row, padding included
  int64_t bytes;
} bq_panels;

// The bytes of a panel's scales for one block.
BQ_INLINE int32_t bq_block_scales_bytes(const bq_panels *p) {
  return (BQ_PANEL_ROWS >> p->scale_row_shift) * p->scale_bytes;
}

BQ_INLINE bq_panels bq_panels_of(const bq_weights *weights) {
  const bq_prepacked *w = &weights->prepacked;
  const bq_recipe *recipe = bq_weights_recipe(weights);
  const int64_t cols = bq_round_up(w->cols, BQ_PADDED_COLS);
  bq_panels p = {.recipe = recipe, .count = bq_ceil_div(w->rows, BQ_PANEL_ROWS)};
  p.bits = recipe ? bq_format_of(recipe->element).bits : 4;
  p.block_shift = __builtin_ctz((unsigned)(recipe ? recipe->block : w->group_size));
  p.scale_bytes = recipe ? bq_scale_bytes(recipe) : 4;
  if (recipe && recipe->square && p.scale_bytes == 4) p.scale_row_shift = bq_min(p.block_shift, 5);
  p.words = cols * p.bits / 32;
  p.blocks = bq_ceil_div(cols, 1 << p.block_shift);
  const int64_t codes_bytes = w->experts * p.count * p.words * BQ_PANEL_WORD_BYTES;
  const int64_t scales_bytes = w->experts * p.count * p.blocks * bq_block_scales_bytes(&p);
  const int64_t extras_offset = codes_bytes + scales_bytes;
  p.bytes = extras_offset +
            (recipe ? 4 * w->experts * bq_tensor_scale_count(recipe, w->rows) : scales_bytes);
  p.codes = w->data;
  p.scales = (uint8_t *)((uintptr_t)w->data + codes_bytes);
  p.extras = (uint8_t *)((uintptr_t)w->data + extras_offset);
  return p;
}

// The functions below take a panel that is counted through all experts, and a row of that panel.
BQ_INLINE int64_t bq_panel_of(const bq_panels *p, int64_t expert, int64_t row) {
  return expert * p->count + row / BQ_PANEL_ROWS;
}

// The start of one word of all of a panel's rows.
BQ_INLINE uint8_t *bq_panel_words(const bq_panels *p, int64_t panel, int64_t word) {
  return p->codes + (panel * p->words + word) * BQ_PANEL_WORD_BYTES;
}

// The offset in `scales` of a panel's scales for one block, and in `extras` of its zero points.
BQ_INLINE int64_t bq_panel_block(const bq_panels *p, int64_t panel, int64_t block) {
  return (panel * p->blocks + block) * bq_block_scales_bytes(p);
}

// Reads a code from a stream of bits whose words are `word_pitch` bytes apart.
BQ_INLINE uint32_t bq_stream_code(const uint8_t *stream, int64_t word_pitch, int bits, int64_t k) {
  const int64_t bit = k * bits, byte = bit >> 3;
  uint32_t window = stream[(byte >> 2) * word_pitch + (byte & 3)];
  if ((bit & 7) + bits > 8)
    window |= stream[((byte + 1) >> 2) * word_pitch + ((byte + 1) & 3)] << 8;
  return window >> (bit & 7) & ((1u << bits) - 1);
}

BQ_INLINE uint32_t bq_panel_code(const bq_panels *p, int64_t panel, int row, int64_t k) {
  return bq_stream_code(bq_panel_words(p, panel, 0) + 4 * row, BQ_PANEL_WORD_BYTES, p->bits, k);
}

BQ_INLINE uint32_t bq_load_stored(const uint8_t *at, int32_t bytes) {
  uint32_t bits = *at;
  if (bytes == 4) memcpy(&bits, at, 4);
  return bits;
}

// A block's scale as it was stored: a byte, or the bits of a float32, as int4's are.
BQ_INLINE uint32_t bq_panel_scale(const bq_panels *p, int64_t panel, int row, int64_t block) {
  const int64_t at = bq_panel_block(p, panel, block) + (row >> p->scale_row_shift) * p->scale_bytes;
  return bq_load_stored(p->scales + at, p->scale_bytes);
}

BQ_INLINE float bq_panel_zero(const bq_panels *p, int64_t panel, int row, int64_t group) {
  return f32_from_bits(bq_load_stored(p->extras + bq_panel_block(p, panel, group) + 4 * row, 4));
}

// The value of a stored block scale, without the tensor's. Inf counts as NaN.
BQ_INLINE float bq_block_scale_value(bq_scale_format format, uint32_t stored) {
  if (format == BQ_SCALES_E4M3) return bq_decode(bq_format_of(BQ_E4M3), stored);
  if (format == BQ_SCALES_E8M0) return stored == 0xFF ? bq_nan() : bq_e8m0_value(stored);
  return (stored & ~BQ_SIGN_BIT) < BQ_EXPONENT_FIELD ? f32_from_bits(stored) : bq_nan();
}

// An operand's factor in the epilogue, from the address of its stored tensor scale. The recipe of
// the product divided its E4M3 scales by `divisor`.
BQ_INLINE float bq_tensor_factor(const bq_recipe *recipe, const void *stored, float divisor) {
  if (!recipe || recipe->tensor_rule == BQ_TENSOR_NONE) return 1.0f;
  const uint32_t e4m3_one = 0x38;
  const float scale = f32_from_bits(bq_load_stored(stored, 4));
  return bq_decoded_scale(recipe, bq_format_of(recipe->element), scale, e4m3_one) * divisor;
}

// The same two readers for an operand that is not prepacked, such as a quantized x.
BQ_INLINE uint32_t bq_line_code(const bq_lines *l, int64_t expert, int64_t line, int64_t k) {
  const bool by_column = l->q.direction == BQ_COL;
  const uint8_t *data = (const uint8_t *)l->q.data + expert * l->data_stride;
  return bq_stream_code(data + (by_column ? k : line) * l->geometry.data_pitch, 4,
                        bq_format_of(l->recipe.element).bits, by_column ? line : k);
}

BQ_INLINE uint8_t *bq_line_scale_at(const bq_lines *l, int64_t expert, int64_t line,
                                    int64_t block) {
  const int64_t index = bq_scale_index(&l->geometry, line >> l->geometry.scale_line_shift, block);
  return (uint8_t *)l->q.scales + expert * l->scales_stride + index * bq_scale_bytes(&l->recipe);
}

BQ_INLINE uint32_t bq_line_scale(const bq_lines *l, int64_t expert, int64_t line, int64_t block) {
  return bq_load_stored(bq_line_scale_at(l, expert, line, block), bq_scale_bytes(&l->recipe));
}

bq_status bq_run_prepack(const bq_call *call);
bq_status bq_run_unprepack(const bq_call *call);
