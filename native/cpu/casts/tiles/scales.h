// The scales of many blocks at once, one to a lane.
#pragma once

#include "core/recipes.h"
#include "cpu/casts/tiles/access.h"
#include "math/tensor_scale.h"

BQ_INLINE bq_f32 tensor_inputs_at(bq_tensor_inputs inputs, int64_t index) {
  return inputs.per_block ? f32_from_bits(u32_load(inputs.per_block + index))
                          : f32_splat(inputs.shared);
}

BQ_INLINE void choose_scales_of(const bq_recipe *recipe, int32_t dtype, int32_t count,
                                bq_scaling scaling) {
  const bq_format format = bq_format_of(recipe->element);
  uint32_t narrow[BQ_TILE_BLOCKS + BQ_BLOCKS_SLACK];
  uint8_t *lanes = bq_scale_bytes(recipe) == 4 ? scaling.stored : (uint8_t *)narrow;
  bq_tensor_scale tensor = bq_tensor_scale_of(recipe, format, dtype, scaling.tensor.source,
                                              f32_splat(scaling.tensor.shared));
  for (int64_t i = 0; i < bq_round_up(count, CHUNK); i += BQ_LANES) {
    if (recipe->per_line) {
      tensor = bq_tensor_scale_of(recipe, format, dtype, BQ_SOURCE_AMAX,
                                  tensor_inputs_at(scaling.tensor, i));
    }
    const bq_f32 amax = f32_from_bits(u32_load(scaling.maxima + i));
    const bq_block_scale scale = bq_choose_scale(recipe, format, dtype, tensor, amax);
    u32_store(lanes + 4 * i, scale.stored);
    u32_store(scaling.factors + i, f32_bits(scale.factor));
  }
  if (bq_scale_bytes(recipe) == 4) return;
  for (int64_t at = 0; at < count; at += CHUNK) {
    bq_u32 codes[4];
    EACH(i, 4) codes[i] = u32_load(narrow + at + i * BQ_LANES);
    u32_store(scaling.stored + at, bytes_in_order(bytes_pack(codes)));
  }
}

static void choose_scales(const bq_tile *tile, const bq_scaling *scaling) {
  static const bq_recipe nvfp4 = BQ_RECIPE_NVFP4, mxfp8 = BQ_RECIPE_MXFP8, mxfp4 = BQ_RECIPE_MXFP4;
  const bq_recipe recipe = *scaling->recipe;  // a copy, which no store can change
  const int32_t count =
      bq_blocks_down(tile, scaling->blocking) * bq_blocks_across(tile, scaling->blocking);
  if (memcmp(scaling->recipe, &nvfp4, sizeof recipe) == 0) {
    choose_scales_of(&nvfp4, tile->dtype, count, *scaling);
  } else if (memcmp(scaling->recipe, &mxfp8, sizeof recipe) == 0) {
    choose_scales_of(&mxfp8, tile->dtype, count, *scaling);
  } else if (memcmp(scaling->recipe, &mxfp4, sizeof recipe) == 0) {
    choose_scales_of(&mxfp4, tile->dtype, count, *scaling);
  } else {
    choose_scales_of(&recipe, tile->dtype, count, *scaling);
  }
}

static void decode_scales(const bq_recipe *recipe, bq_tensor_inputs tensor, const uint8_t *stored,
                          int32_t count, float *factors) {
  const bq_recipe copy = *recipe;
  const bq_format format = bq_format_of(copy.element);
  for (int64_t i = 0; i < count; i += BQ_LANES) {
    const bq_u32 lanes =
        bq_scale_bytes(&copy) == 4 ? u32_load(stored + 4 * i) : u32_load_bytes(stored + i);
    const bq_f32 scales = bq_decoded_scale(&copy, format, tensor_inputs_at(tensor, i), lanes);
    u32_store(factors + i, f32_bits(scales));
  }
}
