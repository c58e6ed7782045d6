// The layout of prepacked weights on a GPU. It is a cache, so it may change between versions.
//
// A tile is 16 rows, the height of one warp's tensor-core operand, and a chunk is 128 of their
// columns, which is eight steps of 16. Each step gives a lane eight codes, its A fragment: lane
// 4g + t holds rows 2g and 2g + 1 at columns 2t, 2t + 1, 2t + 8 and 2t + 9. The instruction calls
// those rows g and g + 8. They are neighbours here so that a lane's two results share one store.
//
// The buffer has five parts, of which the first four hold one expert after another:
//
//   codes          [tile][chunk][piece][lane] 16 bytes. Pieces 0 and 1 have the low 32 bits of the
//                  lane's eight fragments. Wider codes put the remaining bits in further pieces.
//   scales         [tile][span][g][block of the span][row 2g or 2g + 1], where a span is a chunk or
//                  a block, whichever is longer. An int4 entry is a scale, then a zero point.
//   row factors    [tile][row] float32: the tensor's decode factor, or NaN if the row holds a NaN.
//                  The decoders then need no instruction for NaN.
//   tensor scales  [expert] or [expert][row] float32, as they were given, for unpacking.
//   fallback       one word, which is not zero if some scale needs the decoder's slower form.
#pragma once

#include "core/product_jobs.h"

enum { BQ_TILE_ROWS = 16, BQ_STEP_COLS = 16, BQ_CHUNK_STEPS = 8, BQ_CHUNK_COLS = 128 };

// E4M3 block scales enter the tensor cores divided by 2 to this power. The tensor's factor repays
// it.
enum { BQ_E4M3_SCALE_SHIFT = 7 };

// Which of decoders.cuh's classes reads the weights.
typedef enum bq_decoder {
  BQ_DECODER_NVFP4,
  BQ_DECODER_MXFP4,
  BQ_DECODER_MXFP8,
  BQ_DECODER_INT4,
  BQ_DECODER_FP8_BLOCK,
  BQ_DECODER_TABLE,  // any other recipe
} bq_decoder;

typedef struct bq_gpu_layout {
  int32_t decoder;       // bq_decoder
  int32_t element;       // bq_element; unused for int4
  int32_t scale_format;  // bq_scale_format
  int32_t bits;          // of a code
  int32_t block_shift;   // a block has 1 << this columns
  int32_t entry_bytes;   // of one row's scale for one block
  // Bytes from one pair of rows to the next in a span. It is zero if the rows share their scales.
  int32_t row_pair_pitch;
  int32_t span_shift;  // chunk >> this is its span
  int32_t span_bytes;
  int32_t chunk_bytes;
  int32_t chunks;       // of a row
  int32_t tiles;        // of an expert
  int64_t codes_pitch;  // bytes from tile to tile
  int64_t scales_pitch;
  int64_t scales_offset;
  int64_t row_factors_offset;
  int64_t tensor_scales_offset;
  int64_t fallback_offset;
  int64_t bytes;
} bq_gpu_layout;

BQ_INLINE bq_decoder bq_decoder_of(const bq_recipe *recipe) {
  const bq_scale_format scales = bq_scale_format_of(recipe);
  const bool is_mx = scales == BQ_SCALES_E8M0 && recipe->block == 32;
  if (recipe->element == BQ_E4M3 && is_mx) return BQ_DECODER_MXFP8;
  if (recipe->element == BQ_E4M3 && scales == BQ_SCALES_FLOAT32 && recipe->block == 128)
    return BQ_DECODER_FP8_BLOCK;
  if (recipe->element != BQ_E2M1) return BQ_DECODER_TABLE;
  if (is_mx) return BQ_DECODER_MXFP4;
  return scales == BQ_SCALES_E4M3 && recipe->block == 16 ? BQ_DECODER_NVFP4 : BQ_DECODER_TABLE;
}

BQ_INLINE int64_t bq_gpu_tensor_scale_count(const bq_weights *weights) {
  const bq_prepacked *w = &weights->prepacked;
  return weights->is_int4 ? 0 : w->experts * bq_tensor_scale_count(&weights->recipe, w->rows);
}

BQ_INLINE bq_gpu_layout bq_gpu_layout_of(const bq_weights *weights) {
  const bq_recipe *recipe = bq_weights_recipe(weights);
  const int64_t experts = weights->prepacked.experts;
  bq_gpu_layout layout;
  const int32_t block = recipe ? recipe->block : weights->prepacked.group_size;
  layout.decoder = recipe ? bq_decoder_of(recipe) : BQ_DECODER_INT4;
  layout.element = recipe ? recipe->element : 0;
  layout.scale_format = recipe ? bq_scale_format_of(recipe) : BQ_SCALES_FLOAT32;
  layout.bits = recipe ? bq_format_of(recipe->element).bits : 4;
  layout.block_shift = 4 + (block >= 32) + (block >= 64) + (block >= 128) + (block >= 256);
  layout.entry_bytes = recipe ? bq_scale_bytes(recipe) : 8;

  const bool rows_share_scales = recipe && recipe->square && layout.entry_bytes == 4;
  const int32_t row_pair_bytes =
      2 * layout.entry_bytes * (int32_t)bq_ceil_div(BQ_CHUNK_COLS, block);
  layout.row_pair_pitch = rows_share_scales ? 0 : row_pair_bytes;
  layout.span_shift = block > BQ_CHUNK_COLS;
  layout.span_bytes = (int32_t)bq_round_up(row_pair_bytes + 7 * layout.row_pair_pitch, 16);
  layout.chunk_bytes = BQ_TILE_ROWS * BQ_CHUNK_COLS / 8 * layout.bits;
  layout.chunks = (int32_t)bq_ceil_div(weights->prepacked.cols, BQ_CHUNK_COLS);
  layout.tiles = (int32_t)bq_ceil_div(weights->prepacked.rows, BQ_TILE_ROWS);

  const int64_t tiles = experts * layout.tiles;
  layout.codes_pitch = (int64_t)layout.chunks * layout.chunk_bytes;
  layout.scales_pitch = bq_ceil_div(layout.chunks, 1 << layout.span_shift) * layout.span_bytes;
  layout.scales_offset = tiles * layout.codes_pitch;
  layout.row_factors_offset = layout.scales_offset + tiles * layout.scales_pitch;
  layout.tensor_scales_offset = layout.row_factors_offset + tiles * BQ_TILE_ROWS * 4;
  layout.fallback_offset = layout.tensor_scales_offset + bq_gpu_tensor_scale_count(weights) * 4;
  layout.bytes = layout.fallback_offset + 4;
  return layout;
}
