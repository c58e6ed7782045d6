// Dequantization, tile by tile.
#include "core/status.h"
#include "cpu/casts/stores.h"
#include "cpu/casts/table_rows.h"

typedef struct thread_state {
  bq_scratch scratch;
  uint8_t scales[sizeof(float) * (BQ_TILE_BLOCKS + BQ_BLOCKS_SLACK)];
  float factors[BQ_TILE_BLOCKS + BQ_BLOCKS_SLACK];
  float line_amaxes[BQ_TILE_BLOCKS + BQ_BLOCKS_SLACK];
} thread_state;

static void read_factors(const bq_walk *walk, const bq_store *store, float tensor_scale,
                         thread_state *work) {
  const bq_work_split *split = walk->region->split;
  const int32_t across = bq_blocks_across(&walk->tile, store->blocking);
  const int32_t count = bq_blocks_down(&walk->tile, store->blocking) * across;
  bq_read_scales(store, &walk->area, across, work->scales);
  const bq_tensor_inputs tensor = split->job->recipe.per_line
                                      ? bq_line_inputs(walk, 0, work->line_amaxes)
                                      : (bq_tensor_inputs){.shared = tensor_scale};
  split->tiles->decode_scales(&split->job->recipe, tensor, work->scales, count, work->factors);
  if (!store->geometry.scale_line_shift) return;
  // A square block has one stored scale, which was read for its first line. Copy it to the others.
  const int32_t mask = split->job->recipe.block - 1;
  for (int32_t i = 0; i < count; i++) {
    work->factors[i] =
        work->factors[store->blocking.by_column ? i & ~mask : i - (i / across & mask) * across];
  }
}

// Returns the tile's codes at one byte each, unpacking them into the scratch if need be.
static bq_view read_codes(const bq_walk *walk, const bq_store *store, bq_scratch *scratch) {
  const bq_tile_functions *tiles = walk->region->split->tiles;
  const bq_rectangle *area = &walk->area, *panel = &walk->panel;
  const bq_view stage = bq_scratch_codes(walk, scratch);
  if (store->q->direction != BQ_TRANSPOSE) {
    if (store->bits == 8 && !bq_is_ragged(walk)) return bq_codes_of(store, area);
    tiles->unpack(bq_codes_of(store, area), stage, store->bits, (int32_t)area->rows,
                  (int32_t)area->cols);
  } else if (area->top == panel->top) {
    tiles->unpack_columns(bq_codes_of(store, panel), stage, store->bits, (int32_t)panel->cols,
                          (int32_t)panel->rows);
  }
  return stage;
}

static void dequantize_tile(const bq_walk *walk, const bq_store *store, thread_state *work) {
  const bq_work_split *split = walk->region->split;
  const bq_quantized *q = store->q;
  const bq_coding coding = {.recipe = &split->job->recipe,
                            .blocking = store->blocking,
                            .factors = work->factors,
                            .codes = read_codes(walk, store, &work->scratch),
                            .bits = 8,
                            .ahead = q->hadamard ? (bq_prefetch){(uintptr_t)work, 0} : walk->ahead,
                            .codes_ahead = bq_codes_ahead(store, walk)};
  const bq_tile wide = bq_scratch_tile(walk, &work->scratch, BQ_FLOAT32);
  bq_tile result = walk->tile;
  if (bq_is_ragged(walk)) result.at = wide.at;
  split->tiles->decode(q->hadamard ? &wide : &result, &coding);
  if (q->hadamard) {
    split->tiles->hadamard(&wide, &result, store->blocking.by_column, q->hadamard_signs, true,
                           walk->ahead);
  }
  if (bq_is_ragged(walk)) bq_copy_ragged_tile(walk, result.at, walk->tile.at);
}

static void dequantize_region(const bq_region *region) {
  const bq_cast_job *job = region->split->job;
  const bq_store store = bq_store_of(job, 0, &region->split->table[region->member]);
  const float tensor_scale = job->recipe.tensor_rule == BQ_TENSOR_NONE || job->recipe.per_line
                                 ? 1.0f
                                 : bq_read_float(store.q->tensor_scale, region->member);
  thread_state work;
  // Lanes past x's edge decode stale scales, and their results are dropped. This keeps them from
  // reading uninitialized memory.
  memset(work.scales, 0, sizeof work.scales);
  for (bq_walk walk = bq_start_walk(region); walk.area.rows; bq_advance(&walk)) {
    read_factors(&walk, &store, tensor_scale, &work);
    dequantize_tile(&walk, &store, &work);
  }
}

bq_status bq_cpu_dequantize(const bq_call *call) {
  bq_work_split split;
  BQ_TRY(bq_split_work(&split, call->job, call->kernel->detail, NULL, call->context.threads));
  bq_for_each_region(&split, dequantize_region);
  return BQ_OK;
}
