// Fused quantization: the casts' own loops, over tiles that an expression fills.
#include "math/scalar_lanes.h"
// The headers below are written in the lanes that it defines.
#include "core/status.h"
#include "cpu/casts/regions.h"
#include "cpu/fusion/table_rows.h"
#include "cpu/threads.h"
#include "math/expression.h"

_Static_assert((int)BQ_CAST_PANEL_ROWS == BQ_DBIAS_BAND, "a panel's sums are a band's");

// Columns of dbias that one task finishes.
enum { DBIAS_STRIP = 256 };

typedef struct fusion {
  bq_tile_source source;  // first, so that a pointer to it is one to this struct
  const bq_fused_job *job;
  const bq_fusion_functions *functions;
  bq_routine routine;
  bool measuring;  // this pass writes neither the result nor sums
} fusion;

// What a thread holds while it is in a region.
typedef struct thread_state {
  bq_arena arena;
  float tile[BQ_CAST_PANEL_ROWS * BQ_CAST_PANEL_ROWS];
  float sums[BQ_DBIAS_PARTIALS][BQ_SUMS_WIDTH];
} thread_state;

static void enter_region(bq_region *region, bq_visit visit) {
  const fusion *all = (const fusion *)region->split->source;
  thread_state work;
  bq_fill_arena(&all->routine, &work.arena);
  region->source_state = &work;
  visit(region);
}

// Points a window of each input at the walk's tile, from this row of the tile on. Returns how many
// rows follow at a constant stride in every input.
static int64_t locate_rows(const bq_fused_job *job, const bq_walk *walk, int64_t first_row,
                           bq_window *windows) {
  const bq_sources *sources = &job->sources;
  const bq_member *member = &walk->region->split->table[walk->region->member];
  const int32_t arrangement = job->cast.groups.arrangement, last = sources->rank - 1;
  int64_t row = walk->area.top + first_row, col = walk->area.left;
  *(arrangement == BQ_STACKED ? &row : &col) += member->start.input;
  const bool packed = arrangement == BQ_PACKED;
  for (int i = 0; i < sources->input_count; i++) {
    const bq_input *input = &sources->inputs[i];
    const int64_t bytes = bq_dtype_bytes(input->dtype), across = input->strides[last] * bytes;
    const int64_t down = packed ? member->cols * across : input->strides[last - 1] * bytes;
    const int64_t offset = packed ? row * down : bq_row_offset(sources, input, row) * bytes;
    const int64_t ahead =
        (walk->next.top - walk->area.top) * down + (walk->next.left - walk->area.left) * across;
    // An input that is the same for every row stays in the caches.
    windows[i] = (bq_window){(const uint8_t *)input->data + offset + col * across,
                             down,
                             across,
                             down ? ahead : 0,
                             input->dtype,
                             false};
  }
  return packed ? INT64_MAX : sources->shape[last - 1] - row % sources->shape[last - 1];
}

// Sets `totals` to the sums of `count` rows, in ascending order from +0.
static void add_rows(const float *rows, int64_t pitch, int64_t count, int64_t cols,
                     float *restrict totals) {
  memset(totals, 0, (size_t)cols * sizeof(float));
  for (int64_t row = 0; row < count; row++) {
    for (int64_t col = 0; col < cols; col++) totals[col] += rows[row * pitch + col];
  }
}

static float *band_sums_of(const bq_work_split *split, int64_t member) {
  const bq_fused_job *job = ((const fusion *)split->source)->job;
  return job->band_sums +
         bq_first_band(split->job, member, &split->table[member]) * bq_dbias_width(split->job);
}

// Hands the prefetching of one input that is laid out like the tile to the encoder, so that memory
// is busy while a tile is encoded too.
static void share_prefetching(bq_walk *walk, bq_evaluation *part) {
  const int64_t bytes = bq_dtype_bytes(part->dtype);
  for (int i = 0; i < part->input_count && part->rows == walk->tile.rows; i++) {
    bq_window *input = &part->inputs[i];
    if (!input->down || input->across != bytes || bq_dtype_bytes(input->dtype) != bytes) continue;
    walk->ahead = (bq_prefetch){
        (uintptr_t)input->data + (uintptr_t)input->ahead + BQ_CACHE_LINE - 1, input->down};
    // Encoding lasts long enough to fetch two bytes for each element, but not four.
    if (bytes == 2) input->ahead = 0;
    input->shares_ahead = true;
    return;
  }
}

// Replaces the tile by the smallest one that holds only the rounded amax. Rounding keeps values in
// order, so that is the amax of the rounded values.
static void shrink_to_amax(bq_tile *tile, float *values, float amax) {
  const float rounded = bq_round_to(tile->dtype, amax);
  for (int i = 0; i < BQ_TILE_WIDTH_MULTIPLE; i++) values[i] = rounded;
  *tile = (bq_tile){{(uint8_t *)values, 0}, BQ_FLOAT32, 1, BQ_TILE_WIDTH_MULTIPLE};
}

static void fill_tile(bq_walk *walk) {
  const bq_region *region = walk->region;
  const fusion *all = (const fusion *)region->split->source;
  const bq_fused_job *job = all->job;
  thread_state *work = region->source_state;
  bq_tile *tile = &walk->tile;
  const bool is_result = !all->measuring && job->cast.x.data;
  if (!is_result) {
    tile->at = (bq_view){(uint8_t *)work->tile, tile->width * bq_dtype_bytes(tile->dtype)};
    walk->ahead = (bq_prefetch){(uintptr_t)work->tile, 0};
  }
  const bool sums = job->dbias && !all->measuring;
  if (sums && walk->area.top == walk->panel.top) memset(work->sums, 0, sizeof work->sums);
  // Without a transform, the amax pass needs only the largest value and no tile.
  const bool only_amax = all->measuring && !job->cast.recipe.per_line &&
                         !job->cast.quantized[0].hadamard && !job->cast.quantized[1].hadamard;
  float amax = 0.0f;
  bq_evaluation part = {.routine = &all->routine,
                        .arena = &work->arena,
                        .input_count = job->sources.input_count,
                        .dtype = tile->dtype,
                        .cols = walk->area.cols,
                        .allows_any_nan = !is_result,
                        .sums = sums ? (float *)work->sums : NULL,
                        .amax = only_amax ? &amax : NULL};
  for (int64_t row = 0; row < tile->rows; row += part.rows) {
    part.rows = bq_min(locate_rows(job, walk, row, part.inputs), tile->rows - row);
    part.to = bq_view_at(tile->at, row, 0);
    part.first_sum = walk->area.top + row;
    if (!only_amax) share_prefetching(walk, &part);
    all->functions->evaluate(&part);
  }
  if (only_amax) shrink_to_amax(tile, work->tile, amax);
  if (!sums || !bq_ends_panel(walk)) return;
  float *band = band_sums_of(region->split, region->member) +
                walk->panel.top / BQ_DBIAS_BAND * region->x.cols;
  add_rows((const float *)work->sums, BQ_SUMS_WIDTH, BQ_DBIAS_PARTIALS, walk->area.cols,
           band + walk->area.left);
}

static void finish_dbias(void *shared, int64_t task) {
  const bq_work_split *split = shared;
  const int64_t width = bq_dbias_width(split->job), strips = bq_ceil_div(width, DBIAS_STRIP);
  const int64_t member = task / strips, left = task % strips * DBIAS_STRIP;
  const int64_t cols = bq_min(DBIAS_STRIP, width - left);
  float totals[DBIAS_STRIP];
  add_rows(band_sums_of(split, member) + left, width,
           bq_ceil_div(split->table[member].rows, BQ_DBIAS_BAND), cols, totals);
  for (int64_t col = 0; col < cols; col++) totals[col] = bq_with_canonical_nan(totals[col]);
  uint8_t *dbias = (uint8_t *)((const fusion *)split->source)->job->dbias;
  memcpy(dbias + 4 * (member * width + left), totals, (size_t)cols * sizeof(float));
}

bq_status bq_cpu_quantize_fused(const bq_call *call) {
  const bq_fused_job *job = call->job;
  BQ_TRY(bq_check_importance(&job->cast));
  if (bq_is_noop(&job->cast.options)) return BQ_OK;
  fusion all = {.source = {enter_region, fill_tile, job->dbias != NULL},
                .job = job,
                .functions = call->kernel->detail,
                .measuring = true};
  bq_make_routine(job->program, &job->sources, &all.routine);
  bq_work_split split;
  BQ_TRY(
      bq_split_work(&split, &job->cast, all.functions->casts, &all.source, call->context.threads));
  bq_measure_if_needed(&split);
  all.measuring = false;
  bq_quantize_members(&split);
  if (job->dbias) {
    const int64_t strips = bq_ceil_div(bq_dbias_width(&job->cast), DBIAS_STRIP);
    bq_parallel_for(split.threads, split.members * strips, finish_dbias, &split);
  }
  return BQ_OK;
}
