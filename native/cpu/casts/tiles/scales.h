// The scales of many blocks at once, one to a lane.
#pragma once

#include "core/recipes.h"
#include "cpu/casts/tiles/access.h"
#include "math/block_scale.h"

BQ_INLINE void choose_scales_of(const bq_recipe *recipe, int32_t dtype, bq_tensor_scale tensor,
                                const uint32_t *maxima, int32_t count, uint8_t *stored,
                                float *factors) {
  const bq_format format = bq_format_of(recipe->element);
  uint32_t narrow[BQ_TILE_BLOCKS + BQ_BLOCKS_SLACK];
  uint8_t *lanes = bq_scale_bytes(recipe) == 4 ? stored : (uint8_t *)narrow;
  for (int64_t i = 0; i < bq_round_up(count, CHUNK); i += BQ_LANES) {
    const bq_f32 amax = f32_from_bits(u32_load(maxima + i));
    const bq_block_scale scale = bq_choose_scale(recipe, format, dtype, tensor, amax);
    u32_store(lanes + 4 * i, scale.stored);
    u32_store(factors + i, f32_bits(scale.factor));
  }
  if (bq_scale_bytes(recipe) == 4) return;
  for (int64_t at = 0; at < count; at += CHUNK) {
    bq_u32 codes[4];
    EACH(i, 4) codes[i] = u32_load(narrow + at + i * BQ_LANES);
    u32_store(stored + at, bytes_in_order(bytes_pack(codes)));
  }
}

static void choose_scales(const bq_recipe *recipe, int32_t dtype, const bq_tensor_scale *tensor,
                          const uint32_t *maxima, int32_t count, uint8_t *stored, float *factors) {
  static const bq_recipe nvfp4 = BQ_RECIPE_NVFP4, mxfp8 = BQ_RECIPE_MXFP8, mxfp4 = BQ_RECIPE_MXFP4;
  const bq_recipe copy = *recipe;  // a copy, which no store can change
  if (memcmp(recipe, &nvfp4, sizeof *recipe) == 0) {
    choose_scales_of(&nvfp4, dtype, *tensor, maxima, count, stored, factors);
  } else if (memcmp(recipe, &mxfp8, sizeof *recipe) == 0) {
    choose_scales_of(&mxfp8, dtype, *tensor, maxima, count, stored, factors);
  } else if (memcmp(recipe, &mxfp4, sizeof *recipe) == 0) {
    choose_scales_of(&mxfp4, dtype, *tensor, maxima, count, stored, factors);
  } else {
    choose_scales_of(&copy, dtype, *tensor, maxima, count, stored, factors);
  }
}

static void decode_scales(const bq_recipe *recipe, float tensor_scale, const uint8_t *stored,
                          int32_t count, float *factors) {
  const bq_recipe copy = *recipe;
  const bq_format format = bq_format_of(copy.element);
  for (int64_t i = 0; i < count; i += BQ_LANES) {
    const bq_u32 lanes =
        bq_scale_bytes(&copy) == 4 ? u32_load(stored + 4 * i) : u32_load_bytes(stored + i);
    u32_store(factors + i, f32_bits(bq_decoded_scale(&copy, format, tensor_scale, lanes)));
  }
}
