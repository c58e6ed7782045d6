// Chooses a matrix product's kernel and launch shape. No choice changes a bit of the result.
#include "gpu/plan/matmul.h"

#include <inttypes.h>

#include "core/status.h"

// The product, as far as the choice depends on it.
typedef struct problem {
  const bq_card *card;
  bq_gpu_layout layout;
  bq_matmul_plan wanted;
  int64_t rows;  // of x
  int64_t segments;
  int64_t members;  // that can have rows; zero if the call is not grouped
} problem;

static bool allows(int32_t wanted, int32_t value) { return !wanted || wanted == value; }

// The most tiles that x can make. Each member may end in a partial one.
static int64_t most_x_tiles(const problem *p, int32_t x_rows) {
  return p->members ? (p->rows - p->members) / x_rows + p->members : bq_ceil_div(p->rows, x_rows);
}

// Members' rows are on the device. The guess is that they fill x, and that some exceed their mean.
static int64_t likely_member_rows(const problem *p) {
  return p->members ? bq_min(p->rows, 3 * p->rows / (2 * p->members)) : p->rows;
}

static int64_t likely_x_tiles(const problem *p, int32_t x_rows) {
  return bq_min(most_x_tiles(p, x_rows),
                bq_max(p->members, 1) * bq_ceil_div(likely_member_rows(p), x_rows));
}

// ---- wgmma ----

// Nanoseconds on an H100, fitted to benchmarks/gpu_matmul.py. Only their ratios matter.
typedef struct wgmma_costs {
  int32_t x_rows;
  int32_t chunk;     // for both warpgroups to take one each
  int32_t exchange;  // of a round's sums between CTAs
  int32_t item;      // to start and to store one
} wgmma_costs;

static const wgmma_costs WGMMA_COSTS[] = {{8, 360, 400, 300},     {16, 365, 450, 300},
                                          {32, 400, 500, 400},    {64, 440, 700, 600},
                                          {128, 640, 1500, 1000}, {176, 860, 0, 1300}};

enum {
  L2_BYTES_PER_NS = 100,  // that one SM can load while all do
  RESERVED_SMEM = 1024,   // that the driver keeps for each CTA
};

// Gives the ring all the stages that fit. A kernel that can share an SM keeps to half of it if that
// leaves enough, so that the next product's CTAs can start beside it.
static bool fit_stages(const problem *p, bq_matmul_shape *shape) {
  shape->stages = 0;
  const bq_matmul_smem smem = bq_matmul_smem_of(&p->layout, shape, true, shape->x_rows);
  const int32_t stage_bytes = shape->teams * (smem.x_bytes + smem.weights_pitch),
                all = p->card->shared_per_block;
  shape->stages = ((all - RESERVED_SMEM) / 2 - smem.bytes) / stage_bytes;
  if (shape->x_rows > BQ_WGMMA_MAX_SHARING_ROWS || shape->stages < 4)
    shape->stages = (all - smem.bytes) / stage_bytes;
  shape->stages = (int32_t)bq_min(shape->stages, BQ_WGMMA_MAX_STAGES / shape->teams);
  return shape->stages >= 2;
}

static int64_t wgmma_cost(const problem *p, const bq_matmul_shape *shape,
                          const wgmma_costs *costs) {
  const int32_t ranks = shape->teams << shape->cluster_split;
  const int64_t items = likely_x_tiles(p, shape->x_rows) *
                        bq_ceil_div(p->layout.tiles, shape->panel_tiles << shape->multicast);
  const int64_t waves =
      bq_ceil_div(items, p->card->multiprocessors >> (shape->cluster_split | shape->multicast));
  const int64_t rounds = bq_ceil_div(p->segments, ranks);
  const int64_t chunks =
      ranks == 1 ? p->layout.chunks : bq_min(p->layout.chunks, rounds * BQ_SEGMENT_CHUNKS);
  const int32_t chunk_bytes = shape->teams * shape->x_rows * 2 * BQ_CHUNK_COLS +
                              BQ_WGMMA_CONSUMER_WARPS * p->layout.chunk_bytes;
  const int64_t chunk_cost = bq_max(costs->chunk, chunk_bytes / L2_BYTES_PER_NS);
  const int64_t cost =
      waves * (chunks * chunk_cost + (ranks > 1) * rounds * costs->exchange + costs->item);
  // Multicast halves the reads of x from L2, which saves power where the tensor cores are busy.
  return !shape->multicast ? cost : shape->x_rows >= 128 ? cost - cost / 50 : cost + cost / 50;
}

static int32_t cluster_of(const bq_matmul_shape *shape) {
  return shape->cluster_split ? BQ_CLUSTER_SPLIT_K
         : shape->multicast   ? BQ_CLUSTER_MULTICAST
                              : BQ_CLUSTER_NONE;
}

// Takes the cheapest shape that the wanted plan allows. Returns false if there is none.
static bool plan_wgmma(const problem *p, bq_matmul_launch *launch) {
  static const bq_matmul_shape DIVISIONS[] = {{.teams = 1},
                                              {.teams = 1, .multicast = 1},
                                              {.teams = 2},
                                              {.teams = 1, .cluster_split = 1},
                                              {.teams = 2, .cluster_split = 1}};
  int64_t least = INT64_MAX;
  for (const wgmma_costs *costs = WGMMA_COSTS; costs < WGMMA_COSTS + BQ_COUNT(WGMMA_COSTS);
       costs++) {
    for (int i = 0; i < BQ_COUNT(DIVISIONS) && allows(p->wanted.x_rows, costs->x_rows); i++) {
      bq_matmul_shape shape = DIVISIONS[i];
      shape.x_rows = costs->x_rows;
      shape.panel_tiles = BQ_WGMMA_CONSUMER_WARPS / shape.teams;
      if (!allows(p->wanted.teams, shape.teams) || !allows(p->wanted.cluster, cluster_of(&shape)) ||
          !allows(p->wanted.weight_rows, shape.panel_tiles * BQ_TILE_ROWS) ||
          (shape.teams << shape.cluster_split > 1 && shape.x_rows > BQ_WGMMA_MAX_SPLIT_ROWS) ||
          (cluster_of(&shape) != BQ_CLUSTER_NONE && p->card->multiprocessors < 2)) {
        continue;
      }
      const int64_t cost = wgmma_cost(p, &shape, costs);
      if (cost < least && fit_stages(p, &shape)) {
        least = cost;
        launch->shape = shape;
      }
    }
    // Wider tiles would only add padding.
    if (least < INT64_MAX && costs->x_rows >= likely_member_rows(p)) break;
  }
  return least < INT64_MAX;
}

// ---- mma.sync ----

enum {
  MMA_WARP_ROWS = BQ_MMA_WARP_TILES * BQ_TILE_ROWS,
  // Enough to hide DRAM's latency, and few enough to leave room for the next product's CTAs.
  MMA_WARPS_PER_SM = 8,
  MMA_RESIDENT_WARPS = 16,  // that an SM's registers allow
};

static int32_t mma_x_rows(const problem *p) {
  const int64_t rows = p->wanted.x_rows ? p->wanted.x_rows : likely_member_rows(p);
#define FIRST_THAT_HOLDS(width) \
  if (rows <= width) return width;
  BQ_MMA_X_ROWS(FIRST_THAT_HOLDS)
#undef FIRST_THAT_HOLDS
  return 32;
}

static bq_matmul_smem mma_smem(const problem *p, const bq_matmul_shape *shape) {
  return bq_matmul_smem_of(&p->layout, shape, false, (int32_t)bq_min(shape->x_rows, p->rows));
}

// Splits K until the card has enough warps, then widens the panel while it has enough CTAs, since
// the warps of a team share their loads of x.
static bool plan_mma(const problem *p, bq_matmul_launch *launch) {
  const bq_matmul_plan *wanted = &p->wanted;
  const int32_t x_rows = mma_x_rows(p), sms = p->card->multiprocessors;
  const int64_t columns = bq_ceil_div(p->layout.tiles, BQ_MMA_WARP_TILES);
  const int64_t warps = bq_max(columns * likely_x_tiles(p, x_rows), 1),
                segments = bq_max(p->segments, 1);
  const int64_t most_teams =
      bq_max(bq_min((MMA_WARPS_PER_SM * sms + warps / 2) / warps, BQ_MMA_MAX_WARPS), 1);
  int32_t teams = wanted->teams ? wanted->teams
                                : (int32_t)bq_ceil_div(segments, bq_ceil_div(segments, most_teams));
  int32_t team_warps =
      wanted->weight_rows
          ? wanted->weight_rows / MMA_WARP_ROWS
          : (int32_t)bq_max(bq_min(bq_min(2 * warps / (3 * sms), columns), BQ_MMA_MAX_WARPS), 1);
  if (!allows(wanted->x_rows, x_rows) || wanted->weight_rows % MMA_WARP_ROWS ||
      !allows(wanted->cluster, BQ_CLUSTER_NONE))
    return false;
  for (;;) {
    launch->shape = (bq_matmul_shape){.x_rows = x_rows,
                                      .panel_tiles = team_warps * BQ_MMA_WARP_TILES,
                                      .teams = teams,
                                      .stages = BQ_MMA_STAGES};
    if (teams * team_warps <= BQ_MMA_MAX_WARPS &&
        mma_smem(p, &launch->shape).bytes <= p->card->shared_per_block)
      return true;
    if (!wanted->weight_rows && team_warps > 1) {
      team_warps--;
    } else if (!wanted->teams && teams > 1) {
      teams--;
    } else {
      return false;
    }
  }
}

// ---- The choice between them ----

static bq_status read_wanted_plan(const bq_call *call, bq_matmul_plan *plan) {
  *plan = (bq_matmul_plan){0};
  if (call->wanted_plan) {
    BQ_TRY(bq_read_struct("plan", call->wanted_plan, plan, sizeof *plan,
                          BQ_SIZE_THROUGH(bq_matmul_plan, cluster)));
    BQ_TRY(bq_require_range("plan.kernel", plan->kernel, 0, BQ_MATMUL_WGMMA));
    BQ_TRY(bq_require_range("plan.x_rows", plan->x_rows, 0, 256));
    BQ_TRY(bq_require_range("plan.weight_rows", plan->weight_rows, 0,
                            BQ_MMA_MAX_WARPS * MMA_WARP_ROWS));
    BQ_TRY(bq_require_range("plan.teams", plan->teams, 0, BQ_MMA_MAX_WARPS));
    BQ_TRY(bq_require_range("plan.cluster", plan->cluster, 0, BQ_CLUSTER_MULTICAST));
  }
  if (!call->kernel) return BQ_OK;
  const int32_t forced = *(const bq_matmul_kernel *)call->kernel->detail;
  BQ_REQUIRE(allows(plan->kernel, forced), "the plan's kernel is not %s, which is forced",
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

// mma.sync needs fewer instructions for a few rows of 4-bit weights, which are bound by them. But
// it splits K only into whole segments for each warp, so it needs enough of those to fill the card.
static bool prefers_mma(const problem *p) {
  const int64_t warps = p->layout.tiles / BQ_MMA_WARP_TILES * bq_min(p->segments, BQ_MMA_MAX_WARPS);
  return p->rows <= 4 && !p->members && p->layout.bits == 4 &&
         warps >= 6 * p->card->multiprocessors;
}

// A tensor map cannot describe weights that have no codes.
static bool has_wgmma(const problem *p) {
  return p->card->capability == 90 && p->card->has_tma && p->layout.scales_offset;
}

static bool choose_shape(const problem *p, bq_matmul_launch *launch) {
  const bool may_mma = allows(p->wanted.kernel, BQ_MATMUL_MMA);
  launch->kernel = BQ_MATMUL_MMA;
  if (may_mma && prefers_mma(p) && plan_mma(p, launch)) return true;
  if (has_wgmma(p) && allows(p->wanted.kernel, BQ_MATMUL_WGMMA) && plan_wgmma(p, launch)) {
    launch->kernel = BQ_MATMUL_WGMMA;
    return true;
  }
  return may_mma && plan_mma(p, launch);
}

// Says why choose_shape failed. If a card with ample shared memory would do, that is the cause.
static bq_status refuse_plan(const problem *p, bq_matmul_launch *launch) {
  BQ_REQUIRE(has_wgmma(p) || p->wanted.kernel != BQ_MATMUL_WGMMA,
             "plan.kernel is wgmma, which needs a card and a build for sm_90, and weights that are "
             "not empty");
  bq_card ample_card = *p->card;
  problem ample = *p;
  ample_card.shared_per_block = 1 << 24;
  ample.card = &ample_card;
  BQ_REQUIRE(!choose_shape(&ample, launch),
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
  problem p = {
      .card = card,
      .layout = bq_gpu_layout_of(&job->weights),
      .rows = job->out.rows,
      .segments = bq_ceil_div(job->x.cols, BQ_SEGMENT_COLS),
      .members = job->is_grouped ? bq_min(job->weights.prepacked.experts, job->out.rows) : 0};
  BQ_TRY(check_job(card, job));
  BQ_TRY(read_wanted_plan(call, &p.wanted));
  if (!choose_shape(&p, launch)) return refuse_plan(&p, launch);

  launch->layout = p.layout;
  launch->panels = (int32_t)bq_ceil_div(p.layout.tiles, shape->panel_tiles << shape->multicast);
  const int64_t items = most_x_tiles(&p, shape->x_rows) * launch->panels;
  BQ_REQUIRE(items <= INT32_MAX, "the result has %" PRId64 " tiles; the limit is 2^31 - 1", items);
  if (launch->kernel == BQ_MATMUL_WGMMA) {
    const int32_t pairs = shape->cluster_split | shape->multicast;
    launch->smem = bq_matmul_smem_of(&p.layout, shape, true, shape->x_rows);
    launch->threads = BQ_WGMMA_THREADS;
    launch->ctas = (int32_t)bq_min(items, card->multiprocessors >> pairs) << pairs;
  } else {
    const int32_t warps = shape->teams * shape->panel_tiles / BQ_MMA_WARP_TILES;
    launch->smem = mma_smem(&p, shape);
    launch->threads = 32 * warps;
    // Experts get a persistent grid, since the host does not know how many of the items exist.
    const int64_t resident =
        bq_max(bq_min(card->shared_per_block / (launch->smem.bytes + RESERVED_SMEM),
                      MMA_RESIDENT_WARPS / warps),
               1);
    launch->ctas =
        (int32_t)(job->is_grouped ? bq_min(items, resident * card->multiprocessors) : items);
  }
  return BQ_OK;
}

bq_status bq_report_matmul_plan(const bq_call *call) {
  const bq_matmul_job *job = call->job;
  const bq_matmul_launch *launch = call->plan;
  const bq_matmul_shape *shape = &launch->shape;
  const bq_matmul_plan plan = {sizeof plan,   launch->kernel,
                               shape->x_rows, shape->panel_tiles * BQ_TILE_ROWS,
                               shape->teams,  cluster_of(shape)};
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
