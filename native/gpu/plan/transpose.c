// The planner of a transpose, fused or not.
#include "gpu/plan/fields.h"

enum { BOX_BYTES = 128, TMA_AXES = 5 };
// A kernel's own barrier takes a whole swizzle period, since the tiles are aligned to one.
enum { BARRIER_BYTES = 1024 };

// Counts the bytes of the inputs that are contiguous along an axis.
static int64_t weight_of_axis(const bq_transpose_job *job, int along) {
  const bq_sources *sources = &job->sources;
  int64_t weight = 0;
  for (int input = 0; input < sources->input_count; input++) {
    const int64_t *strides = sources->inputs[input].strides;
    int64_t bytes = strides[along] == 1 ? bq_input_bytes(job, input) : 0;
    for (int axis = 0; axis < sources->rank; axis++)
      bytes *= strides[axis] ? sources->shape[axis] : 1;
    weight += bytes;
  }
  return weight;
}

static const char *tensor_map_unsupported_reason(const bq_sources *sources) {
  if (sources->rank > TMA_AXES) return "TMA takes five axes, and none of these six merge";
  for (int axis = 0; axis < sources->rank; axis++) {
    if (!fits_tma(sources->shape[axis], 0)) return "an axis is empty or too long for TMA";
  }
  return NULL;
}

static bool can_load_with_tma(const bq_transpose_job *job, int input, int along) {
  const bq_sources *sources = &job->sources;
  const int64_t *strides = sources->inputs[input].strides;
  const int32_t bytes = bq_input_bytes(job, input);
  for (int axis = 0; axis < sources->rank; axis++) {
    if ((!strides[axis] && sources->shape[axis] > 1) || !fits_tma(1, strides[axis] * bytes))
      return false;
  }
  return bytes == job->element_bytes && strides[along] == 1 &&
         has_aligned_lines(sources, input, bytes, along);
}

// Picks a tile. It halves the sides, down to one square, while the tile is larger than the array,
// than shared memory allows, or than gives every SM several.
static void choose_tile(const bq_card *card, const bq_transpose_job *job, int along, int tma_inputs,
                        bool aligned, int32_t *rows, int32_t *cols) {
  const bq_sources *sources = &job->sources;
  const int32_t bytes = job->element_bytes, square_side = BOX_BYTES / bytes;
  *rows = *cols = BQ_TRANSPOSE_SIDE_BYTES / bytes;
  if (!aligned) {
    *rows = bytes == 1 && !tma_inputs ? 2 * BQ_UNALIGNED_TILE_ROWS : BQ_UNALIGNED_TILE_ROWS;
    *cols = BQ_UNALIGNED_TILE_BYTES / *rows / bytes;
  }
  while (*rows > square_side && *rows / 2 >= sources->shape[sources->rank - 1]) *rows /= 2;
  while (*cols > square_side && *cols / 2 >= sources->shape[along]) *cols /= 2;
  const int64_t most =
      bq_min(card->shared_per_block / BQ_TRANSPOSE_TILES_PER_SM / bq_max(tma_inputs, 1) / bytes,
             sources->elements / BQ_TRANSPOSE_TILES_PER_SM / card->multiprocessors);
  while (*rows * *cols > bq_max(most, square_side * square_side))
    *(*cols >= *rows ? cols : rows) /= 2;
}

static bq_status plan_tiles(const bq_card *card, const bq_transpose_job *job, int along,
                            bq_resolved_plan *resolved) {
  const bq_sources *sources = &job->sources;
  bq_plan *plan = &resolved->plan;
  const int32_t bytes = job->element_bytes, square_side = BOX_BYTES / bytes;
  int tma_inputs = 0;
  for (int input = 0; input < sources->input_count; input++)
    tma_inputs += can_load_with_tma(job, input, along);

  const char *reason = plan->vector_bytes != CHUNK ? "vector_bytes is not 16"
                                                   : tensor_map_unsupported_reason(sources);
  const char *load_reason =
      tma_inputs
          ? NULL
          : "no input is of the result's size and lies in rows whose addresses are multiples of 16";
  const bool can_store = is_aligned(job->out, sources->shape[sources->rank - 1] * bytes) &&
                         fits_tma(1, sources->elements * bytes);
  const char *store_reason =
      can_store ? NULL : "the output's rows are not at multiples of 16 bytes";
  BQ_TRY(resolve_tma("tma_load", &plan->tma_load, true, card, reason ? reason : load_reason));
  // TMA stores are off by default, because vector stores are a little faster.
  BQ_TRY(resolve_tma("tma_store", &plan->tma_store, false, card, reason ? reason : store_reason));
  if (plan->tma_load == BQ_SWITCH_OFF) tma_inputs = 0;

  int32_t rows, cols;
  choose_tile(card, job, along, tma_inputs, can_store, &rows, &cols);
  BQ_TRY(resolve_field("tile_rows", &plan->tile_rows, rows, square_side,
                       plan->tma_load == BQ_SWITCH_ON ? BQ_MAX_BOX_ROWS : 2 * BQ_MAX_BOX_ROWS));
  BQ_TRY(resolve_field("tile_cols", &plan->tile_cols, cols, square_side, BQ_MAX_BOX_ROWS));
  const int32_t chunks = plan->tile_rows * plan->tile_cols * bytes / CHUNK;
  resolved->shared_bytes = chunks * CHUNK * (int32_t)bq_max(tma_inputs, 1);
  BQ_REQUIRE(resolved->shared_bytes + BARRIER_BYTES <= card->shared_per_block,
             "plan's tiles of %d x %d need %d bytes of shared memory; the card has %d",
             plan->tile_rows, plan->tile_cols, resolved->shared_bytes + BARRIER_BYTES,
             card->shared_per_block);

  // 64 threads transpose a square, and a CTA spans at least one row of the tile.
  const int32_t least = bq_max(64, bq_max(plan->tile_rows, plan->tile_cols) * bytes / CHUNK);
  const int32_t most = bq_min(BQ_MAX_TRANSPOSE_THREADS(bytes), chunks * bytes / CHUNK);
  if (!plan->threads) {
    const int32_t threads = bq_max(bq_min(BQ_TRANSPOSE_THREADS, most), least);
    BQ_TRY(resolve_field("chunks_per_thread", &plan->chunks_per_thread, chunks / threads,
                         chunks / most, chunks / least));
    plan->threads = chunks / plan->chunks_per_thread;
  }
  BQ_TRY(resolve_field("threads", &plan->threads, 0, least, most));
  return require_field("chunks_per_thread", &plan->chunks_per_thread, chunks / plan->threads);
}

bq_status bq_plan_transpose(const bq_card *card, const bq_call *call) {
  const bq_transpose_job *job = call->job;
  bq_resolved_plan *resolved = call->plan;
  const bq_sources *sources = &job->sources;
  bq_plan *plan = &resolved->plan;
  BQ_TRY(bq_read_plan(call));
  BQ_REQUIRE(!plan->kernel || plan->kernel == BQ_PLAN_TILES || plan->kernel == BQ_PLAN_GATHER,
             "plan.kernel is %s; for a transpose expected tiles or gather", name_of_kernel(plan));
  BQ_TRY(resolve_vector_bytes(plan, job->element_bytes));

  const int last = sources->rank - 1;
  int along = last - 1;
  for (int axis = 0; axis < last; axis++) {
    if (weight_of_axis(job, axis) > weight_of_axis(job, along)) along = axis;
  }
  const bool changes_last_axis =
      weight_of_axis(job, along) >= bq_max(weight_of_axis(job, last), 1) &&
      bq_min(sources->shape[along], sources->shape[last]) >= BQ_MIN_TILED_AXIS;
  if (!plan->kernel)
    plan->kernel = changes_last_axis || asks_for_tiles(plan) ? BQ_PLAN_TILES : BQ_PLAN_GATHER;
  if (plan->kernel == BQ_PLAN_TILES) {
    BQ_TRY(plan_tiles(card, job, along, resolved));
  } else {
    along = last;
    BQ_TRY(clear_tile_fields(card, plan));
    BQ_TRY(resolve_field("threads", &plan->threads, BQ_TRANSPOSE_THREADS, 32,
                         BQ_MAX_TRANSPOSE_THREADS(job->element_bytes)));
    BQ_TRY(require_field("chunks_per_thread", &plan->chunks_per_thread, BQ_CHUNKS_IN_FLIGHT));
  }

  int32_t *next = resolved->axes;
  *next++ = along;
  for (int axis = last; axis >= 0; axis--) {
    if (axis != along) *next++ = axis;
  }
  const bool whole = sources->shape[along] * job->element_bytes % CHUNK == 0;
  for (int input = 0; input < sources->input_count; input++) {
    resolved->access[input] =
        plan->tma_load == BQ_SWITCH_ON && can_load_with_tma(job, input, along)
            ? BQ_ACCESS_TMA
            : access_of(sources, input, bq_input_bytes(job, input), along, whole, plan);
  }
  return BQ_OK;
}
