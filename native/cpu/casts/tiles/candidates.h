// The scales of a recipe that has several candidates. Blocks are taken 16 at a time, one to a lane,
// so that each lane adds its own block's errors in order.
#pragma once

#include "cpu/casts/tiles/scales.h"
#include "math/candidates.h"

enum { BATCH = 16, MAX_SEARCHED_BLOCK = 32 };

// Blocks of a tile whose indices are `step` apart. In a square recipe they are one square's lines.
typedef struct batch {
  int32_t first, step, count;
  float amaxes[BATCH];
  float tensor_inputs[BATCH];
  float magnitudes[MAX_SEARCHED_BLOCK][BATCH];
  float weights[MAX_SEARCHED_BLOCK][BATCH];
} batch;

typedef struct scored_batch {
  uint32_t stored[BATCH];
  float factors[BATCH];
  float errors[BATCH];
} scored_batch;

BQ_INLINE bq_f32 f32_load(const float *from) { return f32_from_bits(u32_load(from)); }

BQ_INLINE void load_magnitudes_of(int32_t dtype, const bq_tile *tile, bq_blocking blocking,
                                  batch *to) {
  const int32_t across = bq_blocks_across(tile, blocking), size = 1 << blocking.shift;
  if (blocking.by_column) {
    const int32_t top = to->first / across * size, left = to->first % across;
    for (int32_t i = 0; i < size; i++) {
      for (int32_t lane = 0; lane < BATCH; lane += BQ_LANES) {
        bq_f32 values = f32_splat(0.0f);
        if (top + i < tile->rows)
          values = load_values(dtype, bq_view_at(tile->at, top + i, 0).data, left + lane);
        u32_store(&to->magnitudes[i][lane], f32_bits(f32_abs(values)));
      }
    }
    return;
  }
  if (to->count < BATCH) memset(to->magnitudes, 0, sizeof to->magnitudes);
  for (int32_t lane = 0, index = to->first; lane < to->count; lane++, index += to->step) {
    const uint8_t *row = bq_view_at(tile->at, index / across, 0).data;
    float block[MAX_SEARCHED_BLOCK];
    for (int32_t i = 0; i < size; i += BQ_LANES)
      u32_store(block + i, f32_bits(f32_abs(load_values(dtype, row, index % across * size + i))));
    for (int32_t i = 0; i < size; i++) to->magnitudes[i][lane] = block[i];
  }
}

static void load_weights(const bq_tile *tile, const bq_scaling *scaling, batch *to) {
  const bq_blocking blocking = scaling->blocking;
  const int32_t across = bq_blocks_across(tile, blocking), size = 1 << blocking.shift;
  for (int32_t lane = 0, index = to->first; lane < BATCH; lane++, index += to->step) {
    const int32_t start = (blocking.by_column ? to->first / across : index % across) * size;
    for (int32_t i = 0; i < size; i++) {
      to->weights[i][lane] =
          start + i < scaling->positions ? bq_read_float(scaling->importance, start + i) : 0.0f;
    }
  }
  for (int32_t lane = 0; lane < BATCH; lane += BQ_LANES) {
    bq_f32 largest = f32_splat(0.0f);
    for (int32_t i = 0; i < size; i++) largest = f32_max(f32_load(&to->weights[i][lane]), largest);
    for (int32_t i = 0; i < size; i++) {
      float *weights = &to->weights[i][lane];
      u32_store(weights, f32_bits(bq_relative_weight(f32_load(weights), largest)));
    }
  }
}

static void load_batch(const bq_tile *tile, const bq_scaling *scaling, batch *to) {
  for (int32_t lane = 0; lane < BATCH; lane++) {
    const int32_t index = to->first + (int32_t)bq_min(lane, to->count - 1) * to->step;
    memcpy(to->amaxes + lane, scaling->maxima + index, sizeof(float));
    to->tensor_inputs[lane] =
        scaling->tensor.per_block ? scaling->tensor.per_block[index] : scaling->tensor.shared;
  }
  FOR_DTYPE(tile->dtype, load_magnitudes_of, tile, scaling->blocking, to);
  if (scaling->importance) load_weights(tile, scaling, to);
}

BQ_INLINE bq_f32 block_errors(const bq_recipe *recipe, bool is_weighted, bq_scoring scoring,
                              const batch *blocks, int32_t lane) {
  bq_f32 total = f32_splat(0.0f);
  for (int32_t run = 0; run < recipe->block; run += BQ_RUN) {
    bq_f32 sum = f32_splat(0.0f);
    for (int32_t i = run; i < run + BQ_RUN; i++) {
      const bq_f32 term = bq_error_term(recipe, scoring, f32_load(&blocks->magnitudes[i][lane]));
      sum += is_weighted ? term * f32_load(&blocks->weights[i][lane]) : term;
    }
    total += sum;
  }
  return total;
}

BQ_INLINE void score_batch_as(const bq_recipe *recipe, bool is_weighted, int32_t dtype,
                              int32_t source, const batch *blocks, scored_batch *scores) {
  const bq_format format = bq_format_of(BQ_E2M1);
  for (int32_t lane = 0; lane < BATCH; lane += BQ_LANES) {
    const bq_f32 amax = f32_load(blocks->amaxes + lane);
    const bq_tensor_scale tensor =
        bq_tensor_scale_of(recipe, format, dtype, source, f32_load(blocks->tensor_inputs + lane));
    const bq_block_scale first = bq_choose_scale(recipe, format, dtype, tensor, amax);
    for (int32_t index = 0; index < bq_candidate_count(recipe); index++) {
      const bq_block_scale scale =
          index ? bq_later_candidate(recipe, dtype, tensor, amax, first, index) : first;
      const bq_scoring scoring = bq_scoring_of(recipe, tensor, amax, scale);
      u32_store(scores[index].stored + lane, scale.stored);
      u32_store(scores[index].factors + lane, f32_bits(scale.factor));
      u32_store(scores[index].errors + lane,
                f32_bits(block_errors(recipe, is_weighted, scoring, blocks, lane)));
    }
  }
}

// The usual search is compiled apart, so that its inner loop has no branch.
static void score_batch(const bq_scaling *scaling, int32_t dtype, const batch *blocks,
                        scored_batch *scores) {
  bq_recipe recipe = *scaling->recipe;
  const int32_t source = scaling->tensor.source;
  if (!bq_searches(&recipe) || bq_divides(&recipe) || recipe.norm != BQ_NORM_SQUARED) {
    score_batch_as(&recipe, scaling->importance, dtype, source, blocks, scores);
  } else if (scaling->importance) {
    score_batch_as(&recipe, true, dtype, source, blocks, scores);
  } else {
    score_batch_as(&recipe, false, dtype, source, blocks, scores);
  }
}

// Gives each of a square's `lines` the sum of all their errors.
static void share_errors(int32_t lines, float errors[BATCH]) {
  for (int32_t line = lines; line < BATCH; line++) errors[line] = 0.0f;
  for (int32_t half = BATCH / 2; half; half /= 2) {
    for (int32_t line = 0; line < half; line++) errors[line] += errors[line + half];
  }
  for (int32_t line = 1; line < BATCH; line++) errors[line] = errors[0];
}

// Leaves the winners in scores[0].
static void keep_least(int32_t candidates, scored_batch *scores) {
  for (int32_t lane = 0; lane < BATCH; lane += BQ_LANES) {
    bq_f32 least = f32_load(scores->errors + lane);
    bq_u32 stored = u32_load(scores->stored + lane), factors = u32_load(scores->factors + lane);
    for (const scored_batch *other = scores + 1; other < scores + candidates; other++) {
      const bq_mask wins = f32_load(other->errors + lane) < least;
      least = f32_select(wins, f32_load(other->errors + lane), least);
      stored = u32_select(wins, u32_load(other->stored + lane), stored);
      factors = u32_select(wins, u32_load(other->factors + lane), factors);
    }
    u32_store(scores->stored + lane, stored);
    u32_store(scores->factors + lane, factors);
  }
}

static void choose_candidates(const bq_tile *tile, const bq_scaling *scaling) {
  const bq_recipe *recipe = scaling->recipe;
  const int32_t across = bq_blocks_across(tile, scaling->blocking);
  const int32_t count = bq_blocks_down(tile, scaling->blocking) * across;
  const int32_t candidates = bq_candidate_count(recipe);
  batch blocks;
  blocks.step = recipe->square && !scaling->blocking.by_column ? across : 1;
  for (int32_t start = 0; start < count; start += BATCH * blocks.step) {
    for (blocks.first = start; blocks.first < start + blocks.step; blocks.first++) {
      blocks.count = (int32_t)bq_min((count - start) / blocks.step, BATCH);
      load_batch(tile, scaling, &blocks);
      scored_batch scores[BQ_MAX_CANDIDATES];
      score_batch(scaling, tile->dtype, &blocks, scores);
      const int64_t lines =
          scaling->blocking.by_column ? scaling->lines - blocks.first % across : blocks.count;
      for (int32_t index = 0; recipe->square && index < candidates; index++)
        share_errors((int32_t)bq_max(bq_min(lines, BATCH), 0), scores[index].errors);
      keep_least(candidates, scores);
      for (int32_t lane = 0; lane < blocks.count; lane++) {
        scaling->stored[blocks.first + lane * blocks.step] = (uint8_t)scores->stored[lane];
        scaling->factors[blocks.first + lane * blocks.step] = scores->factors[lane];
      }
    }
  }
}
