// Chooses a matrix product's kernel and launch shape. No choice changes a bit of the result.
#include "gpu/plan/matmul.h"

#include <inttypes.h>

#include "core/status.h"
#include "gpu/plan/matmul_problem.h"

static bq_status read_wanted_plan(const bq_call *call, bq_matmul_plan *plan) {
  *plan = (bq_matmul_plan){0};
  if (call->wanted_plan) {
    BQ_TRY(bq_read_struct("plan", call->wanted_plan, plan, sizeof *plan,
                          BQ_SIZE_THROUGH(bq_matmul_plan, cluster)));
    BQ_TRY(bq_require_range("plan.kernel", plan->kernel, 0, BQ_MATMUL_SKINNY));
    BQ_TRY(bq_require_range("plan.x_rows", plan->x_rows, 0, 256));
    BQ_TRY(bq_require_range("plan.weight_rows", plan->weight_rows, 0,
                            BQ_SKINNY_MAX_WARPS * BQ_TILE_ROWS));
    BQ_TRY(bq_require_range("plan.teams", plan->teams, 0, BQ_MAX_TEAMS));
    BQ_TRY(bq_require_range("plan.cluster", plan->cluster, 0, BQ_CLUSTER_MULTICAST));
  }
  if (!call->kernel) return BQ_OK;
  const int32_t forced = *(const bq_matmul_kernel *)call->kernel->detail;
  BQ_REQUIRE(bq_allows(plan->kernel, forced), "the plan's kernel is not %s, which is forced",
             call->kernel->name);
  plan->kernel = forced;
  return BQ_OK;
}

static bq_status check_job(const bq_card *card, const bq_matmul_job *job) {
  static const char *const NAMES[] = {
      [BQ_MATMUL_SM90] = "sm90",         [BQ_MATMUL_SM80] = "sm80",
      [BQ_MATMUL_I16] = "i16",           [BQ_MATMUL_I8] = "i8",
      [BQ_MATMUL_SM90_FP8] = "sm90:fp8", [BQ_MATMUL_SM100_MX] = "sm100:mx"};
  const int32_t own = bq_recipe_of_card(card);
  if (job->recipe != own) {
    return bq_fail(
        BQ_UNSUPPORTED,
        "recipe is \"%s\", but the 16-bit tensor cores of this sm_%d card give only \"%s\"; "
        "any other recipe needs a CPU",
        NAMES[job->recipe], card->capability, NAMES[own]);
  }
  const struct {
    const char *name;
    const bq_matrix *matrix;
  } matrices[] = {{"x", &job->x}, {"bias", &job->bias}, {"out", &job->out}};
  for (int i = 0; i < BQ_COUNT(matrices); i++) {
    const int32_t bytes = bq_dtype_bytes(matrices[i].matrix->dtype);
    BQ_REQUIRE(matrices[i].matrix->pitch % bytes == 0,
               "%s->pitch is %" PRId64 "; on a GPU it must be a multiple of %d", matrices[i].name,
               matrices[i].matrix->pitch, bytes);
  }
  return BQ_OK;
}

static bool is_hopper(const bq_card *card) { return card->capability == 90 && card->has_tma; }

// A tensor map cannot describe weights that have no codes.
static bool has_wgmma(const bq_matmul_problem *p) {
  return is_hopper(p->card) && p->layout.scales_offset;
}

static bool choose_kernel(const bq_matmul_problem *p, bq_matmul_launch *launch) {
  const int32_t wanted = p->wanted.kernel;
  const bool may_skinny =
      bq_allows(wanted, BQ_MATMUL_SKINNY) && is_hopper(p->card) && p->fits_skinny_kernel;
  return (may_skinny && bq_prefers_skinny(p) && bq_plan_skinny(p, launch)) ||
         (bq_allows(wanted, BQ_MATMUL_WGMMA) && has_wgmma(p) && bq_plan_wgmma(p, launch)) ||
         (bq_allows(wanted, BQ_MATMUL_MMA) && bq_plan_mma(p, launch)) ||
         (may_skinny && bq_plan_skinny(p, launch));
}

// Says why choose_kernel failed. If a card with ample shared memory would do, that is the cause.
static bq_status refuse_plan(const bq_matmul_problem *p, bq_matmul_launch *launch) {
  BQ_REQUIRE(has_wgmma(p) || p->wanted.kernel != BQ_MATMUL_WGMMA,
             "plan.kernel is wgmma, which needs a card and a build for sm_90, and weights that are "
             "not empty");
  if (p->wanted.kernel == BQ_MATMUL_SKINNY) {
    BQ_REQUIRE(is_hopper(p->card),
               "plan.kernel is skinny, which needs a card and a build for sm_90");
    BQ_REQUIRE(p->fits_skinny_kernel, "plan.kernel is skinny, which takes only " BQ_SKINNY_LIMITS);
  }
  bq_card ample_card = *p->card;
  bq_matmul_problem ample = *p;
  ample_card.shared_per_block = 1 << 24;
  ample.card = &ample_card;
  BQ_REQUIRE(!choose_kernel(&ample, launch),
             "the plan needs more than the card's %d bytes of shared memory",
             p->card->shared_per_block);
  return bq_fail(BQ_INVALID_ARGUMENT,
                 "no kernel for this card has the plan's x_rows, weight_rows, teams and cluster "
                 "together; docs/matmul.md lists those that exist");
}

bq_status bq_plan_matmul(const bq_card *card, const bq_call *call) {
  const bq_matmul_job *job = call->job;
  bq_matmul_launch *launch = call->plan;
  const bq_matmul_shape *shape = &launch->shape;
  bq_matmul_problem p = {
      .card = card,
      .layout = bq_gpu_layout_of(&job->weights),
      .rows = job->out.rows,
      .segments = bq_ceil_div(job->x.cols, BQ_SEGMENT_COLS),
      .members = job->is_grouped ? bq_min(job->weights.prepacked.experts, job->out.rows) : 0,
      .fits_skinny_kernel = bq_fits_skinny_kernel(job)};
  BQ_TRY(check_job(card, job));
  BQ_TRY(read_wanted_plan(call, &p.wanted));
  if (!choose_kernel(&p, launch)) return refuse_plan(&p, launch);

  launch->layout = p.layout;
  launch->panels = (int32_t)bq_panels(&p, shape);
  const int64_t items = bq_most_items(&p, shape);
  BQ_REQUIRE(items <= INT32_MAX, "the result has %" PRId64 " tiles; the limit is 2^31 - 1", items);
  return BQ_OK;
}

bq_status bq_report_matmul_plan(const bq_call *call) {
  const bq_matmul_job *job = call->job;
  const bq_matmul_launch *launch = call->plan;
  const bq_matmul_shape *shape = &launch->shape;
  const bq_matmul_plan plan = {sizeof plan,   launch->kernel,
                               shape->x_rows, shape->panel_tiles * BQ_TILE_ROWS,
                               shape->teams,  bq_cluster_of(shape)};
  if (!job->planned) return BQ_OK;
  return bq_write_struct("planned", job->planned, &plan, sizeof plan,
                         BQ_SIZE_THROUGH(bq_matmul_plan, cluster));
}

// Padding can make the layout far larger than thin weights, and the kernels number its chunks in
// 32 bits.
bq_status bq_gpu_prepacked_size(const bq_weights *weights, int64_t *bytes) {
  const bq_gpu_layout layout = bq_gpu_layout_of(weights);
  BQ_REQUIRE((int64_t)weights->prepacked.experts * layout.tiles * layout.chunks <= INT32_MAX,
             "the prepacked weights would take %" PRId64
             " bytes; the limit is 2^42 padded elements",
             layout.bytes);
  *bytes = layout.bytes;
  return BQ_OK;
}
