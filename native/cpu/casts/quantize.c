// Quantization, tile by tile: maxima, scales, codes.
#include "math/scalar_lanes.h"
// The vocabulary comes first.
#include "core/status.h"
#include "cpu/casts/non_finite.h"
#include "cpu/casts/stores.h"
#include "cpu/casts/table_rows.h"
#include "cpu/threads.h"
#include "math/philox.h"
#include "math/tensor_scale.h"

// Transposed codes are written in short pieces, and fetching the lines that those replace costs
// more than encoding them. From this many bytes, the output would not stay in the caches anyway.
enum { LEAST_STREAMED = 4 << 20 };

// What is fixed for one direction of one member.
typedef struct target {
  bq_store store;
  bq_tensor_scale tensor;
  bq_random random;
  bool streams;
} target;

typedef struct workspace {
  bq_scratch scratch;
  uint32_t maxima[BQ_TILE_BLOCKS + BQ_BLOCKS_SLACK];
  float factors[BQ_TILE_BLOCKS + BQ_BLOCKS_SLACK];
  uint32_t maxima_with_nan[BQ_TILE_BLOCKS];
} workspace;

static bool should_stream(const bq_region_plan *plan, const bq_store *store) {
  return store->q->direction == BQ_TRANSPOSE && store->bits != 6 &&
         plan->elements * store->bits / 8 >= LEAST_STREAMED &&
         ((uintptr_t)store->data.data | (uintptr_t)store->data.pitch) % BQ_CACHE_LINE == 0;
}

static bq_tensor_scale tensor_scale_of(const bq_job *job, int side, int64_t member) {
  if (job->recipe.tensor_rule == BQ_TENSOR_NONE) return (bq_tensor_scale){1.0f, 1.0f, 1.0f};
  return bq_tensor_scale_of(&job->recipe, bq_format_of(job->recipe.element), job->x.dtype,
                            job->sides[side].scale_source, bq_tensor_input(job, side, member));
}

// Leaves the tile's scales in `stored` and its factors in the workspace. Returns the maxima that
// bq_mend_codes needs, or null if all is finite.
static const uint32_t *scale_tile(const bq_region_plan *plan, const target *to, const bq_tile *tile,
                                  workspace *work, uint8_t *stored) {
  const bq_recipe *recipe = &plan->job->recipe;
  const bq_blocking blocking = to->store.blocking;
  const int32_t count = bq_blocks_down(tile, blocking) * bq_blocks_across(tile, blocking);
  const uint32_t *to_mend = NULL;
  if (!plan->tiles->block_maxima(tile, blocking, work->maxima)) {
    to_mend = work->maxima;
    if (recipe->non_finite == BQ_NON_FINITE_SATURATE) {
      to_mend = memcpy(work->maxima_with_nan, work->maxima, (size_t)count * sizeof *to_mend);
      bq_skip_nan(tile, blocking, work->maxima);
    }
  }
  if (recipe->square) plan->tiles->share_maxima(tile, blocking, work->maxima);
  plan->tiles->choose_scales(recipe, tile->dtype, &to->tensor, work->maxima, count, stored,
                             work->factors);
  return to_mend;
}

static void quantize_tile(const bq_walk *walk, const target *to, workspace *work,
                          uint8_t *panel_scales) {
  const bq_region_plan *plan = walk->region->plan;
  const bq_store *store = &to->store;
  const bq_blocking blocking = store->blocking;
  const bq_rectangle *area = &walk->area, *panel = &walk->panel;
  bq_ahead ahead = walk->ahead;
  const bq_tile tile = bq_read_tile(walk, store->q, &work->scratch, &ahead);

  const int64_t blocks_above = (area->top - panel->top) * tile.width >> blocking.shift;

  const uint32_t *to_mend =
      scale_tile(plan, to, &tile, work, panel_scales + blocks_above * store->scale_bytes);

  const bool transposed = store->q->direction == BQ_TRANSPOSE;
  const bool staged = transposed || to_mend || bq_is_ragged(walk);
  const bq_view stage = bq_scratch_codes(walk, &work->scratch);
  bq_coding coding = {
      .recipe = &plan->job->recipe,
      .blocking = blocking,
      .factors = work->factors,
      .codes = staged ? stage : bq_codes_of(store, area),
      .bits = staged ? 8 : store->bits,
      .ahead = ahead,
      .codes_ahead = to->streams ? (bq_pieces){.per_row = 0} : bq_codes_ahead(store, walk)};
  if (plan->job->options.rounding == BQ_STOCHASTIC) {
    plan->tiles->draw_random(&to->random, &tile, blocking.by_column, area->top, area->left,
                             stage.data);
    coding.random = stage.data;
  }
  plan->tiles->encode(&tile, &coding);
  if (to_mend) bq_mend_codes(&tile, &coding, to_mend);
  if (staged && !transposed) {
    plan->tiles->pack(stage, bq_codes_of(store, area), store->bits, tile.rows, (int32_t)area->cols);
  }

  if (!bq_ends_panel(walk)) return;
  bq_write_scales(store, panel, bq_blocks_across(&tile, blocking), panel_scales);
  if (transposed) {
    plan->tiles->pack_columns(bq_view_at(stage, panel->top - area->top, 0),
                              bq_codes_of(store, panel), store->bits, (int32_t)panel->cols,
                              (int32_t)panel->rows, to->streams);
  }
}

// A pair reads its tile four times, and at the usual pitches x's rows evict each other from the
// nearest cache. Those of a copy do not.
static void gather_tile(bq_walk *walk, bq_scratch *scratch) {
  const bq_tile copy = bq_scratch_tile(walk, scratch, walk->tile.dtype);
  for (int64_t row = 0; row < copy.rows; row++) {
    memcpy(bq_view_at(copy.at, row, 0).data, bq_view_at(walk->tile.at, row, 0).data,
           (size_t)copy.at.pitch);
  }
  walk->tile = copy;
}

static void quantize_region(const bq_region *region) {
  const bq_job *job = region->plan->job;
  const bq_options *options = &job->options;
  target targets[2];
  for (int side = 0; side < job->side_count; side++) {
    // A transposed side goes last, because its codes wait in the scratch for the panel's end.
    target *to =
        &targets[job->sides[0].direction == BQ_TRANSPOSE ? job->side_count - 1 - side : side];
    to->store = bq_store_of(job, side, &region->plan->table[region->member]);
    to->tensor = tensor_scale_of(job, side, region->member);
    to->streams = should_stream(region->plan, &to->store);
    if (options->rounding != BQ_STOCHASTIC) continue;
    to->random = bq_random_of(options, bq_seed(options), bq_offset(options),
                              job->sides[side].direction, region->member);
  }
  // A float32 copy would fill the cache, and a transform of the first side would overwrite it.
  const bool gathers = job->side_count == 2 && job->x.dtype != BQ_FLOAT32 &&
                       !region->plan->source && !targets[0].store.q->hadamard;
  workspace work;
  for (bq_walk walk = bq_start_walk(region); walk.area.rows; bq_advance(&walk)) {
    if (gathers && !bq_is_ragged(&walk)) gather_tile(&walk, &work.scratch);
    for (int i = 0; i < job->side_count; i++) {
      quantize_tile(&walk, &targets[i], &work, bq_scratch_scales(&walk, &work.scratch, i));
    }
  }
  if (targets[job->side_count - 1].streams) region->plan->tiles->end_streaming();
}

static void clear_padding(void *shared, int64_t member) {
  const bq_region_plan *plan = shared;
  for (int side = 0; side < plan->job->side_count; side++) {
    const bq_store store = bq_store_of(plan->job, side, &plan->table[member]);
    bq_clear_padding(&store);
  }
}

void bq_quantize_members(const bq_region_plan *plan) {
  const bq_job *job = plan->job;
  if (job->sides[0].scale_layout != BQ_LAYOUT_LINEAR ||
      job->sides[1].scale_layout != BQ_LAYOUT_LINEAR) {
    bq_parallel_for(plan->threads, plan->members, clear_padding, (void *)plan);
  }
  bq_for_each_region(plan, quantize_region);
  if (job->recipe.tensor_rule == BQ_TENSOR_NONE) return;
  for (int side = 0; side < job->side_count; side++) {
    for (int64_t member = 0; member < plan->members; member++) {
      const float stored = tensor_scale_of(job, side, member).stored;
      BQ_WRITE(job->sides[side].tensor_scale + member, stored);
    }
  }
}

bq_status bq_cpu_quantize(const bq_kernel *kernel, const bq_context *context, const void *given) {
  const bq_job *job = given;
  if (bq_is_noop(&job->options)) return BQ_OK;
  bq_region_plan plan;
  BQ_TRY(bq_make_plan(&plan, job, kernel->detail, NULL, context->threads));
  bq_measure_if_needed(&plan);
  bq_quantize_members(&plan);
  return BQ_OK;
}
