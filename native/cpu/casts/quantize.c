// Quantization, tile by tile: maxima, scales, codes. Fake quantization decodes those at once.
#include "cpu/importance.h"
#include "math/scalar_lanes.h"
// The headers below are written in the lanes that it defines.
#include "core/status.h"
#include "cpu/casts/non_finite.h"
#include "cpu/casts/stores.h"
#include "cpu/casts/table_rows.h"
#include "cpu/threads.h"
#include "math/philox.h"
#include "math/tensor_scale.h"

// From this many bytes, transposed codes use non-temporal stores. They are written in short pieces,
// and fetching the cache lines that those replace costs more than encoding them. An output this
// large would not stay in the caches anyway.
enum { MIN_NONTEMPORAL_BYTES = 4 << 20 };

// What is fixed for one direction of one member.
typedef struct target {
  bq_store store;
  int output;
  bq_tensor_inputs tensor;
  const float *importance;  // or null
  bq_random random;
  bool nontemporal;
} target;

typedef struct thread_state {
  bq_scratch scratch;
  uint32_t maxima[BQ_TILE_BLOCKS + BQ_BLOCKS_SLACK];
  float factors[BQ_TILE_BLOCKS + BQ_BLOCKS_SLACK];
  uint32_t maxima_with_nan[BQ_TILE_BLOCKS];
  float line_amaxes[BQ_TILE_BLOCKS + BQ_BLOCKS_SLACK];
} thread_state;

static bool wants_nontemporal(const bq_work_split *split, const bq_store *store) {
  return store->q->direction == BQ_TRANSPOSE && store->bits != 6 &&
         split->elements * store->bits / 8 >= MIN_NONTEMPORAL_BYTES &&
         ((uintptr_t)store->data.data | (uintptr_t)store->data.pitch) % BQ_CACHE_LINE == 0;
}

static bool has_one_tensor_scale(const bq_recipe *recipe) {
  return recipe->tensor_rule != BQ_TENSOR_NONE && !recipe->per_line;
}

static bq_tensor_inputs tensor_input_of(const bq_cast_job *job, int output, int64_t member) {
  const float input = has_one_tensor_scale(&job->recipe) ? bq_tensor_input(job, output, member) : 1;
  return (bq_tensor_inputs){job->quantized[output].scale_source, input, NULL};
}

static float stored_tensor_scale(const bq_cast_job *job, bq_tensor_inputs input) {
  return bq_tensor_scale_of(&job->recipe, bq_format_of(job->recipe.element), job->x.dtype,
                            input.source, input.shared)
      .stored;
}

static target target_of(const bq_region *region, int output) {
  const bq_cast_job *job = region->split->job;
  const bq_options *options = &job->options;
  const bq_member *member = &region->split->table[region->member];
  target to = {.store = bq_store_of(job, output, member),
               .output = output,
               .tensor = tensor_input_of(job, output, region->member),
               .importance = bq_member_importance(job, output, region->member, member)};
  to.nontemporal = wants_nontemporal(region->split, &to.store);
  if (options->rounding == BQ_STOCHASTIC) {
    to.random = bq_read_random(options, job->quantized[output].direction, region->member);
  }
  return to;
}

// Writes the tile's scales to `stored` and its factors to `work`. Returns the maxima that
// bq_fix_nonfinite_codes needs, or null if every value is finite.
static const uint32_t *scale_tile(const bq_walk *walk, const target *to, const bq_tile *tile,
                                  thread_state *work, uint8_t *stored) {
  const bq_work_split *split = walk->region->split;
  const bq_recipe *recipe = &split->job->recipe;
  const bq_blocking blocking = to->store.blocking;
  const int32_t count = bq_blocks_down(tile, blocking) * bq_blocks_across(tile, blocking);
  const uint32_t *nonfinite_maxima = NULL;
  if (!split->tiles->block_maxima(tile, blocking, work->maxima)) {
    nonfinite_maxima = work->maxima;
    if (recipe->non_finite == BQ_NON_FINITE_SATURATE) {
      nonfinite_maxima =
          memcpy(work->maxima_with_nan, work->maxima, (size_t)count * sizeof *nonfinite_maxima);
      bq_skip_nan(tile, blocking, work->maxima);
    }
  }
  if (recipe->square) split->tiles->share_maxima(tile, blocking, work->maxima);
  const bq_rectangle *area = &walk->area;
  bq_scaling scaling = {.recipe = recipe,
                        .blocking = blocking,
                        .tensor = to->tensor,
                        .maxima = work->maxima,
                        .lines = (int32_t)(blocking.by_column ? area->cols : area->rows),
                        .positions = (int32_t)(blocking.by_column ? area->rows : area->cols),
                        .stored = stored,
                        .factors = work->factors};
  if (recipe->per_line) scaling.tensor = bq_line_inputs(walk, to->output, work->line_amaxes);
  if (to->importance)
    scaling.importance = to->importance + (blocking.by_column ? area->top : area->left);
  (recipe->candidates ? split->tiles->choose_candidates : split->tiles->choose_scales)(tile,
                                                                                       &scaling);
  return nonfinite_maxima;
}

// Writes the tile's codes where `coding` says. Any random bytes pass through `stage`.
static void encode_tile(const bq_walk *walk, const target *to, const bq_tile *tile,
                        bq_coding *coding, bq_view stage, const uint32_t *nonfinite_maxima) {
  const bq_work_split *split = walk->region->split;
  if (split->job->options.rounding == BQ_STOCHASTIC) {
    split->tiles->draw_random(&to->random, tile, coding->blocking.by_column, walk->area.top,
                              walk->area.left, stage.data);
    coding->random = stage.data;
  }
  split->tiles->encode(tile, coding);
  if (nonfinite_maxima) bq_fix_nonfinite_codes(tile, coding, nonfinite_maxima);
}

static void quantize_tile(const bq_walk *walk, const target *to, thread_state *work,
                          uint8_t *panel_scales) {
  const bq_work_split *split = walk->region->split;
  const bq_store *store = &to->store;
  const bq_blocking blocking = store->blocking;
  const bq_rectangle *area = &walk->area, *panel = &walk->panel;
  bq_prefetch ahead = walk->ahead;
  const bq_tile tile = bq_read_tile(walk, store->q, &work->scratch, &ahead);

  const int64_t blocks_above = (area->top - panel->top) * tile.width >> blocking.shift;

  const uint32_t *nonfinite_maxima =
      scale_tile(walk, to, &tile, work, panel_scales + blocks_above * store->scale_bytes);

  const bool transposed = store->q->direction == BQ_TRANSPOSE;
  const bool staged = transposed || nonfinite_maxima || bq_is_ragged(walk);
  const bq_view stage = bq_scratch_codes(walk, &work->scratch);
  bq_coding coding = {.recipe = &split->job->recipe,
                      .blocking = blocking,
                      .factors = work->factors,
                      .codes = staged ? stage : bq_codes_of(store, area),
                      .bits = staged ? 8 : store->bits,
                      .ahead = ahead,
                      .codes_ahead = to->nontemporal ? (bq_code_prefetch){.per_row = 0}
                                                     : bq_codes_ahead(store, walk)};
  encode_tile(walk, to, &tile, &coding, stage, nonfinite_maxima);
  if (staged && !transposed) {
    split->tiles->pack(stage, bq_codes_of(store, area), store->bits, tile.rows,
                       (int32_t)area->cols);
  }

  if (!bq_ends_panel(walk)) return;
  bq_write_scales(store, panel, bq_blocks_across(&tile, blocking), panel_scales);
  if (transposed) {
    split->tiles->pack_columns(bq_view_at(stage, panel->top - area->top, 0),
                               bq_codes_of(store, panel), store->bits, (int32_t)panel->cols,
                               (int32_t)panel->rows, to->nontemporal);
  }
}

// Replaces the walk's tile by a dense copy. A pair of directions reads its tile four times, and at
// the usual pitches x's own rows evict each other from the L1 cache.
static void copy_tile_to_scratch(bq_walk *walk, bq_scratch *scratch) {
  const bq_tile copy = bq_scratch_tile(walk, scratch, walk->tile.dtype);
  for (int64_t row = 0; row < copy.rows; row++) {
    memcpy(bq_view_at(copy.at, row, 0).data, bq_view_at(walk->tile.at, row, 0).data,
           (size_t)copy.at.pitch);
  }
  walk->tile = copy;
}

static void quantize_region(const bq_region *region) {
  const bq_cast_job *job = region->split->job;
  target targets[2];
  for (int output = 0; output < job->quantized_count; output++) {
    // A transposed output goes last, because its codes wait in the scratch for the panel's end.
    const bool swaps = job->quantized[0].direction == BQ_TRANSPOSE;
    targets[swaps ? job->quantized_count - 1 - output : output] = target_of(region, output);
  }
  // There is no copy of float32, which would fill the cache, nor if the first output's transform
  // would overwrite it.
  const bool copies = job->quantized_count == 2 && job->x.dtype != BQ_FLOAT32 &&
                      !region->split->source && !targets[0].store.q->hadamard;
  thread_state work;
  for (bq_walk walk = bq_start_walk(region); walk.area.rows; bq_advance(&walk)) {
    if (copies && !bq_is_ragged(&walk)) copy_tile_to_scratch(&walk, &work.scratch);
    for (int i = 0; i < job->quantized_count; i++) {
      quantize_tile(&walk, &targets[i], &work, bq_scratch_scales(&walk, &work.scratch, i));
    }
  }
  if (targets[job->quantized_count - 1].nontemporal) region->split->tiles->fence_nontemporal();
}

static void clear_padding(void *shared, int64_t member) {
  const bq_work_split *split = shared;
  for (int output = 0; output < split->job->quantized_count; output++) {
    const bq_store store = bq_store_of(split->job, output, &split->table[member]);
    bq_clear_padding(&store);
  }
}

void bq_quantize_members(const bq_work_split *split) {
  const bq_cast_job *job = split->job;
  if (job->quantized[0].scale_layout != BQ_LAYOUT_LINEAR ||
      job->quantized[1].scale_layout != BQ_LAYOUT_LINEAR) {
    bq_parallel_for(split->threads, split->members, clear_padding, (void *)split);
  }
  bq_for_each_region(split, quantize_region);
  if (!has_one_tensor_scale(&job->recipe)) return;
  for (int output = 0; output < job->quantized_count; output++) {
    for (int64_t member = 0; member < split->members; member++) {
      const float stored = stored_tensor_scale(job, tensor_input_of(job, output, member));
      BQ_WRITE(job->quantized[output].tensor_scale + member, stored);
    }
  }
}

bq_status bq_check_importance(const bq_cast_job *job) {
  for (const bq_quantized *q = job->quantized; q < job->quantized + job->quantized_count; q++) {
    BQ_TRY(bq_check_importance_values(q->importance, q->importance_count));
  }
  return BQ_OK;
}

bq_status bq_cpu_quantize(const bq_call *call) {
  const bq_cast_job *job = call->job;
  BQ_TRY(bq_check_importance(job));
  if (bq_is_noop(&job->options)) return BQ_OK;
  bq_work_split split;
  BQ_TRY(bq_split_work(&split, job, call->kernel->detail, NULL, call->context.threads));
  bq_measure_if_needed(&split);
  bq_quantize_members(&split);
  return BQ_OK;
}

// The codes and scales never leave the thread's scratch.
static void fake_quantize_tile(const bq_walk *walk, const target *to, float tensor_scale,
                               thread_state *work) {
  const bq_work_split *split = walk->region->split;
  const bq_cast_job *job = split->job;
  bq_coding coding = {.recipe = &job->recipe,
                      .blocking = to->store.blocking,
                      .factors = work->factors,
                      .codes = bq_scratch_codes(walk, &work->scratch),
                      .bits = 8,
                      .ahead = walk->ahead};
  const bq_tile tile = bq_read_tile(walk, to->store.q, &work->scratch, &coding.ahead);
  uint8_t *scales = bq_scratch_scales(walk, &work->scratch, 0);
  encode_tile(walk, to, &tile, &coding, coding.codes, scale_tile(walk, to, &tile, work, scales));

  split->tiles->decode_scales(&job->recipe, (bq_tensor_inputs){.shared = tensor_scale}, scales,
                              tile.rows * bq_blocks_across(&tile, coding.blocking), work->factors);
  bq_tile result = tile;  // which is a copy in the scratch if it is ragged
  const bq_view rounded = bq_view_of(&job->rounded, &walk->area);
  if (!bq_is_ragged(walk)) result.at = rounded;
  coding.ahead = bq_prefetch_of(&job->rounded, &walk->next);
  split->tiles->decode(&result, &coding);
  if (bq_is_ragged(walk)) bq_copy_ragged_tile(walk, result.at, rounded);
}

static void fake_quantize_region(const bq_region *region) {
  const bq_cast_job *job = region->split->job;
  const target to = target_of(region, 0);
  const float tensor_scale =
      has_one_tensor_scale(&job->recipe) ? stored_tensor_scale(job, to.tensor) : 1.0f;
  thread_state work;
  for (bq_walk walk = bq_start_walk(region); walk.area.rows; bq_advance(&walk))
    fake_quantize_tile(&walk, &to, tensor_scale, &work);
}

bq_status bq_cpu_fake_quantize(const bq_call *call) {
  BQ_TRY(bq_check_importance(call->job));
  bq_work_split split;
  BQ_TRY(bq_split_work(&split, call->job, call->kernel->detail, NULL, call->context.threads));
  bq_measure_if_needed(&split);
  bq_for_each_region(&split, fake_quantize_region);
  return BQ_OK;
}
