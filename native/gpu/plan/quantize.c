// The planners of quantization, fused or not, and of amax.
#include "core/recipes.h"
#include "gpu/plan/fields.h"

static const char NO_ONE_PITCH[] = "packed members have no one pitch";

static const char *tma_load_unsupported_reason(const bq_cast_job *job) {
  if (job->grouped && job->groups.arrangement == BQ_PACKED) return NO_ONE_PITCH;
  if (!fits_tma(job->x.rows, job->x.pitch) || !fits_tma(job->x.cols, 0))
    return "x is empty or too large for TMA";
  return is_aligned(job->x.data, job->x.pitch) ? NULL : "x's rows are not at multiples of 16 bytes";
}

// For a pair it is enough that one direction qualifies, since TMA stores whichever it can.
static const char *tma_store_unsupported_reason(const bq_cast_job *job) {
  const int32_t bits = bq_format_of(job->recipe.element).bits;
  if (job->grouped) return "the members of a group have no one pitch";
  if (bits == 6) return "FP6 rows do not fill a TMA box";
  if (!fits_tma(job->x.rows, 0) || !fits_tma(job->x.cols, 0))
    return "x is empty or too large for TMA";
  if (bq_has_aligned_codes(job, 0) || bq_has_aligned_codes(job, job->quantized_count - 1))
    return NULL;
  return "the rows of codes are not at multiples of 16 bytes";
}

// Whether a plan for the resident or the direct kernel is filled in, as a dry run reports it.
// Programs pass those to calls of other sizes and recipes, which the row and tile kernels take.
static bool is_reported(const bq_plan *plan) {
  return plan->kernel >= BQ_PLAN_DIRECT && plan->threads && plan->vector_bytes;
}

static bq_status plan_cast(const bq_card *card, const bq_cast_job *job, bool needs_tiles,
                           const char *load_reason, bq_resolved_plan *resolved) {
  bq_plan *plan = &resolved->plan;
  const bool fits_rows = bq_fits_row_kernel(job) && !needs_tiles;
  if (!plan->kernel)
    plan->kernel = fits_rows && !asks_for_tiles(plan) ? BQ_PLAN_ROWS : BQ_PLAN_TILES;
  BQ_REQUIRE(plan->kernel != BQ_PLAN_GATHER,
             "plan.kernel is gather; for quantization expected rows or tiles");
  BQ_REQUIRE(plan->kernel <= BQ_PLAN_TILES,
             "plan.kernel is %s; for a fused call expected rows or tiles", name_of_kernel(plan));
  if (plan->kernel == BQ_PLAN_ROWS) {
    BQ_REQUIRE(fits_rows,
               "plan.kernel is rows, which takes only the row direction of one matrix, in blocks "
               "that are not square, and if fused, with no dbias and no tensor scale for each "
               "line; expected tiles");
    BQ_TRY(require_field("threads", &plan->threads, BQ_ROW_THREADS));
    return clear_tile_fields(card, plan);
  }
  BQ_TRY(require_tile(plan, BQ_TILE_SIZE));
  BQ_TRY(require_field("threads", &plan->threads, BQ_TILE_THREADS));
  BQ_TRY(resolve_tma("tma_load", &plan->tma_load, true, card, load_reason));
  BQ_TRY(resolve_tma("tma_store", &plan->tma_store, true, card, tma_store_unsupported_reason(job)));
  for (int output = 0; output < job->quantized_count; output++) {
    resolved->tma_stores[output] =
        plan->tma_store == BQ_SWITCH_ON && bq_has_aligned_codes(job, output);
  }
  return BQ_OK;
}

static const bq_recipe MXFP8 = BQ_RECIPE_MXFP8, MXFP4 = BQ_RECIPE_MXFP4, NVFP4 = BQ_RECIPE_NVFP4;

static bool has_recipe(const bq_cast_job *job, const bq_recipe *recipe) {
  return memcmp(&job->recipe, recipe, sizeof *recipe) == 0;
}

// Whether the job rounds to nearest in four-over-six, with any norm and bound.
static bool has_four_over_six(const bq_cast_job *job) {
  bq_recipe recipe = NVFP4;
  recipe.scale_rule = BQ_SCALE_RATIO_TIMES_G;
  recipe.candidates = BQ_CANDIDATES_FOUR_OVER_SIX;
  recipe.norm = job->recipe.norm;
  recipe.bound = job->recipe.bound;
  return has_recipe(job, &recipe) && job->options.rounding == BQ_NEAREST;
}

bool bq_fits_resident_kernel(const void *given) {
  const bq_cast_job *job = given;
  const bq_matrix *x = &job->x;
  const bq_quantized *q = job->quantized;
  const int32_t blocks_together = bq_max(bq_block_multiple(q->scale_layout), 2);
  return bq_fits_row_kernel(job) && has_recipe(job, &NVFP4) && bq_needs_amax(job, 0) &&
         !q->hadamard && x->rows && x->cols && x->cols % (blocks_together * BQ_RUN) == 0 &&
         (x->rows == 1 || x->pitch == x->cols * bq_dtype_bytes(x->dtype)) &&
         is_aligned(x->data, 0) && is_aligned(q->data, 0) && is_aligned(q->scales, 0) &&
         job->options.workspace_bytes >= BQ_AMAX_SLOTS_BYTES;
}

// Returns the rows of tiles in the direct kernel's grid, which are enough for any sizes of a group.
static int64_t direct_tile_rows(const bq_cast_job *job) {
  const bq_groups *groups = &job->groups;
  if (!job->grouped) return bq_ceil_div(job->x.rows, BQ_TILE_SIZE);
  if (!groups->row_sizes) return groups->members * bq_ceil_div(groups->rows, BQ_TILE_SIZE);
  return job->x.rows / BQ_TILE_SIZE + groups->members;
}

static int64_t direct_tiles(const bq_cast_job *job) {
  return direct_tile_rows(job) * bq_ceil_div(job->x.cols, BQ_TILE_SIZE);
}

bool bq_fits_direct_kernel(const void *given) {
  const bq_cast_job *job = given;
  const bool is_fp8 = has_recipe(job, &MXFP8);
  for (const bq_quantized *q = job->quantized; q < job->quantized + job->quantized_count; q++) {
    if (q->direction == BQ_COL && !(is_fp8 && (uintptr_t)q->data % 2 == 0)) return false;
  }
  const int64_t down = direct_tile_rows(job), across = bq_ceil_div(job->x.cols, BQ_TILE_SIZE);
  return (is_fp8 || has_recipe(job, &MXFP4) || has_recipe(job, &NVFP4) || has_four_over_six(job)) &&
         (!job->grouped || job->groups.arrangement == BQ_STACKED) && job->x.dtype != BQ_FLOAT32 &&
         job->x.cols % 8 == 0 && job->x.pitch <= UINT32_MAX &&
         is_aligned(job->x.data, job->x.pitch) && bq_min(down, across) > 0 &&
         bq_max(down, across) <= BQ_DIRECT_MAX_TILES && (!job->grouped || job->groups.members > 0);
}

// Shares x evenly among the SMs. Returns a shape with no CTAs if it does not fit there.
static bq_resident_shape resident_shape(const bq_card *card, const bq_cast_job *job) {
  const bq_geometry g = bq_geometry_of(&job->recipe, job->quantized, job->x.rows, job->x.cols);
  const int64_t pairs = bq_scale_count(&g) / 2;
  const int64_t of_each_sm = bq_ceil_div(pairs, bq_min(card->multiprocessors, BQ_AMAX_SLOTS));
  const int64_t passes = bq_ceil_div(of_each_sm, BQ_RESIDENT_THREADS);
  const int64_t threads =
      bq_max(bq_round_up(bq_ceil_div(of_each_sm, passes), 32), BQ_RESIDENT_MIN_THREADS);
  const int32_t pair_bytes = 2 * BQ_RUN * bq_dtype_bytes(job->x.dtype);
  if (passes * threads > (card->shared_per_block - BQ_RESIDENT_STATIC_BYTES) / pair_bytes)
    return (bq_resident_shape){0};
  return (bq_resident_shape){bq_ceil_div(pairs, passes * threads), threads, passes,
                             passes * threads * pair_bytes};
}

static bool is_resident(const bq_card *card, const bq_cast_job *job) {
  return bq_fits_resident_kernel(job) && resident_shape(card, job).ctas;
}

static bq_direct_shape direct_shape(const bq_card *card, const bq_cast_job *job) {
  bq_direct_shape shape = {
      .down = (int32_t)direct_tile_rows(job),
      .across = (int32_t)bq_ceil_div(job->x.cols, BQ_TILE_SIZE),
      .band = 1,
      .spreads = direct_tiles(job) * job->quantized_count <= card->multiprocessors,
      .triggers_early = direct_tiles(job) > 2 * card->multiprocessors};
  for (const bq_quantized *q = job->quantized; q < job->quantized + job->quantized_count; q++) {
    if (q->direction == BQ_TRANSPOSE) shape.band = (int32_t)bq_min(BQ_DIRECT_BAND, shape.down);
  }
  return shape;
}

// Returns the resident or the direct kernel if it is the fastest for a job, and else leaves the
// choice open.
static bq_plan_kernel special_kernel(const bq_card *card, const bq_cast_job *job) {
  if (is_resident(card, job)) return BQ_PLAN_RESIDENT;
  if (!bq_fits_direct_kernel(job)) return BQ_PLAN_AUTO;
  const bool is_small = direct_tiles(job) <= BQ_DIRECT_QUICK_TILES_PER_SM * card->multiprocessors;
  if (bq_fits_row_kernel(job)) {
    const bool fills_the_card = direct_tiles(job) >= card->multiprocessors;
    return job->recipe.candidates && fills_the_card ? BQ_PLAN_DIRECT : BQ_PLAN_AUTO;
  }
  const bool is_rows = job->quantized_count == 1 && job->quantized[0].direction == BQ_ROW;
  const bool is_quick = job->recipe.element != BQ_E2M1 || (is_rows && !job->recipe.candidates);
  return is_small || !is_quick ? BQ_PLAN_DIRECT : BQ_PLAN_AUTO;
}

static bq_status plan_resident(const bq_card *card, const bq_call *call) {
  bq_resolved_plan *resolved = call->plan;
  BQ_REQUIRE(bq_fits_resident_kernel(call->job),
             "plan.kernel is resident, which takes only " BQ_RESIDENT_LIMITS);
  resolved->resident = resident_shape(card, call->job);
  if (!resolved->resident.ctas) {
    return bq_fail(BQ_UNSUPPORTED, "the resident kernel takes only " BQ_RESIDENT_LIMITS
                                   ", and only if the card's shared memory holds it");
  }
  BQ_TRY(require_field("threads", &resolved->plan.threads, resolved->resident.threads));
  return clear_tile_fields(card, &resolved->plan);
}

static bq_status plan_direct(const bq_card *card, const bq_cast_job *job,
                             bq_resolved_plan *resolved) {
  bq_plan *plan = &resolved->plan;
  BQ_REQUIRE(bq_fits_direct_kernel(job),
             "plan.kernel is direct, which takes only " BQ_DIRECT_LIMITS);
  BQ_TRY(require_tile(plan, BQ_TILE_SIZE));
  resolved->direct = direct_shape(card, job);
  const bool is_wide = job->quantized_count == 2 || resolved->direct.spreads;
  BQ_TRY(require_field("threads", &plan->threads, BQ_DIRECT_THREADS * (1 + is_wide)));
  return refuse_tma(card, plan);
}

// Leaves a reported plan's threads open, and its kernel too if that does not take this job.
static void reopen(const bq_card *card, const bq_cast_job *job, bq_plan *plan) {
  const bool fits =
      plan->kernel == BQ_PLAN_DIRECT ? bq_fits_direct_kernel(job) : is_resident(card, job);
  if (!fits || plan->tma_load == BQ_SWITCH_ON || plan->tma_store == BQ_SWITCH_ON) plan->kernel = 0;
  plan->threads = 0;
}

// A forced row decides the kernel, and the row without TMA turns it off whatever the plan says.
static bq_status apply_forced_row(const bq_kernel *row, bq_plan *plan) {
  const bq_forced_plan *forced = row->detail;
  if (!plan->kernel) plan->kernel = asks_for_tiles(plan) ? BQ_PLAN_TILES : forced->kernel;
  BQ_REQUIRE(plan->kernel == (int32_t)forced->kernel,
             "the plan's kernel is not %s, which is forced", row->name);
  if (!forced->allows_tma) plan->tma_load = plan->tma_store = BQ_SWITCH_OFF;
  return BQ_OK;
}

bq_status bq_plan_quantize(const bq_card *card, const bq_call *call) {
  const bq_cast_job *job = call->job;
  bq_resolved_plan *resolved = call->plan;
  bq_plan *plan = &resolved->plan;
  BQ_TRY(bq_read_plan(call));
  if (is_reported(plan)) reopen(card, job, plan);
  if (call->kernel) BQ_TRY(apply_forced_row(call->kernel, plan));
  // The amax pass may use TMA even where the row kernel, which has none, quantizes.
  const char *load_reason = tma_load_unsupported_reason(job);
  resolved->amax_tma_load = card->has_tma && !load_reason && plan->tma_load != BQ_SWITCH_OFF;
  // A plan that sets a field and names no kernel is for the row or the tile kernel.
  const bq_plan open = {.size = sizeof open};
  if (memcmp(plan, &open, sizeof open) == 0) plan->kernel = special_kernel(card, job);
  BQ_TRY(plan->kernel == BQ_PLAN_RESIDENT ? plan_resident(card, call)
         : plan->kernel == BQ_PLAN_DIRECT ? plan_direct(card, job, resolved)
                                          : plan_cast(card, job, false, load_reason, resolved));
  BQ_TRY(require_field("chunks_per_thread", &plan->chunks_per_thread, 0));
  const bool aligned = is_aligned(job->x.data, job->x.pitch);
  return require_field("vector_bytes", &plan->vector_bytes,
                       aligned ? CHUNK : bq_dtype_bytes(job->x.dtype));
}

bq_status bq_plan_amax(const bq_card *card, const bq_call *call) {
  bq_resolved_plan *resolved = call->plan;
  *resolved =
      (bq_resolved_plan){.amax_tma_load = card->has_tma && !tma_load_unsupported_reason(call->job)};
  return BQ_OK;
}

// Whether TMA can load an input. Its tile lies where the result's will, so that a thread overwrites
// only what it has read. The two must therefore have the same element size.
static bool can_load_with_tma(const bq_fused_job *job, int input, bq_access access) {
  const bq_sources *sources = &job->sources;
  const bq_input *given = &sources->inputs[input];
  const int32_t bytes = bq_dtype_bytes(given->dtype);
  return access == BQ_ACCESS_ALIGNED && bytes == bq_dtype_bytes(job->cast.x.dtype) &&
         sources->rank == 2 && given->strides[0] >= sources->shape[1] &&
         fits_tma(sources->shape[0], given->strides[0] * bytes) && fits_tma(sources->shape[1], 0);
}

bq_status bq_plan_quantize_fused(const bq_card *card, const bq_call *call) {
  const bq_fused_job *job = call->job;
  bq_resolved_plan *resolved = call->plan;
  const bq_cast_job *cast = &job->cast;
  const bq_sources *sources = &job->sources;
  const int32_t result_bytes = bq_dtype_bytes(cast->x.dtype);
  bq_plan *plan = &resolved->plan;
  BQ_TRY(bq_read_plan(call));
  if (is_reported(plan)) plan->kernel = plan->threads = 0;
  BQ_TRY(resolve_vector_bytes(plan, result_bytes));

  const int64_t width = cast->grouped ? cast->groups.cols : cast->x.cols;
  resolved->whole_runs = width % BQ_RUN == 0 && !cast->groups.col_sizes;
  int tma_candidates = 0;
  for (int input = 0; input < sources->input_count; input++) {
    resolved->access[input] =
        access_of(sources, input, bq_dtype_bytes(sources->inputs[input].dtype), sources->rank - 1,
                  resolved->whole_runs, plan);
    tma_candidates += can_load_with_tma(job, input, resolved->access[input]);
  }
  int room =
      bq_min((card->shared_per_block - BQ_BYTES_BESIDE_STAGE) / BQ_INPUT_TILE_BYTES(result_bytes),
             BQ_MAX_TMA_INPUTS);
  const char *load_reason = NULL;
  if (!room) load_reason = "the card's shared memory does not hold a tile";
  if (!tma_candidates) {
    load_reason =
        "no input is of the result's size and lies in rows of a multiple of 16 elements, one "
        "pitch apart, whose addresses are multiples of 16";
  }
  if (cast->grouped && cast->groups.arrangement == BQ_PACKED) load_reason = NO_ONE_PITCH;
  BQ_TRY(plan_cast(card, cast, job->dbias || cast->recipe.per_line, load_reason, resolved));
  resolved->amax_tma_load = plan->tma_load == BQ_SWITCH_ON;
  // dbias with float32 scales and blocks under 64 needs all of BQ_BYTES_BESIDE_STAGE beside the
  // input tile. Any other call fits with less.
  if (!room && job->dbias && bq_scale_bytes(&cast->recipe) == 4 && cast->recipe.block < 64) {
    return bq_fail(BQ_UNSUPPORTED,
                   "the card's shared memory does not hold a tile of this dtype with dbias and "
                   "float32 scales for blocks of %d",
                   cast->recipe.block);
  }

  // Count the registers that loads in flight fill, for each 8 elements of every input.
  int registers = 0;
  // Whether some matrix comes straight from global memory.
  bool has_global_loads = plan->tma_load == BQ_SWITCH_OFF;
  for (int input = 0; input < sources->input_count; input++) {
    const int32_t bytes = bq_dtype_bytes(sources->inputs[input].dtype);
    const bq_access access = resolved->access[input];
    registers +=
        access == BQ_ACCESS_BROADCAST ? 1 : 2 * bytes + (access == BQ_ACCESS_ALIGNED ? 0 : 5);
    if (plan->tma_load == BQ_SWITCH_ON && can_load_with_tma(job, input, access) && room-- > 0) {
      resolved->access[input] = BQ_ACCESS_TMA;
    } else if (access != BQ_ACCESS_BROADCAST && sources->inputs[input].strides[0]) {
      has_global_loads = true;
    }
  }
  const int32_t least = plan->kernel == BQ_PLAN_ROWS ? 2 : 1;
  int32_t chunks = has_global_loads ? BQ_FUSED_CHUNKS : 1;
  while (chunks > least && chunks * registers > BQ_FUSED_LOAD_REGISTERS) chunks /= 2;
  return resolve_field("chunks_per_thread", &plan->chunks_per_thread, chunks, least, 8);
}
