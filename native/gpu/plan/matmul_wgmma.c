// Chooses the launch shape of the wgmma kernel.
#include "gpu/plan/matmul_problem.h"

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

enum { L2_BYTES_PER_NS = 100 };  // that one SM can load while all do

// Gives the ring all the stages that fit. A kernel that can share an SM keeps to half of it if that
// leaves enough, so that the next product's CTAs can start beside it.
static bool fit_stages(const bq_matmul_problem *p, bq_matmul_shape *shape) {
  shape->stages = 0;
  const bq_matmul_smem smem = bq_matmul_smem_of(&p->layout, shape, true, shape->x_rows);
  const int32_t stage_bytes = shape->teams * (smem.x_bytes + smem.weights_pitch),
                all = p->card->shared_per_block;
  shape->stages = ((all - BQ_RESERVED_SMEM) / 2 - smem.bytes) / stage_bytes;
  if (shape->x_rows > BQ_WGMMA_MAX_SHARING_ROWS || shape->stages < 4)
    shape->stages = (all - smem.bytes) / stage_bytes;
  shape->stages = (int32_t)bq_min(shape->stages, BQ_WGMMA_MAX_STAGES / shape->teams);
  return shape->stages >= 2;
}

static int64_t wgmma_cost(const bq_matmul_problem *p, const bq_matmul_shape *shape,
                          const wgmma_costs *costs) {
  const int32_t ranks = shape->teams << shape->cluster_split;
  const int64_t items = bq_likely_x_tiles(p, shape->x_rows) * bq_panels(p, shape);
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
  // Multicast halves the reads of x from L2. That saves power where the tensor cores are busy, and
  // leaves more of L2's rate to the weights in a long product of 16 rows.
  const bool helps = shape->x_rows >= 128 || (shape->x_rows == 16 && waves > 1 && !p->members);
  return !shape->multicast ? cost : helps ? cost - cost / 50 : cost + cost / 50;
}

// Takes the cheapest shape that the wanted plan allows. Returns false if there is none.
static bool choose_shape(const bq_matmul_problem *p, bq_matmul_launch *launch) {
  static const bq_matmul_shape DIVISIONS[] = {{.teams = 1},
                                              {.teams = 1, .multicast = 1},
                                              {.teams = 2},
                                              {.teams = 1, .cluster_split = 1},
                                              {.teams = 2, .cluster_split = 1}};
  int64_t least = INT64_MAX;
  for (const wgmma_costs *costs = WGMMA_COSTS; costs < WGMMA_COSTS + BQ_COUNT(WGMMA_COSTS);
       costs++) {
    for (int i = 0; i < BQ_COUNT(DIVISIONS) && bq_allows(p->wanted.x_rows, costs->x_rows); i++) {
      bq_matmul_shape shape = DIVISIONS[i];
      shape.x_rows = costs->x_rows;
      shape.panel_tiles = BQ_WGMMA_CONSUMER_WARPS / shape.teams;
      if (!bq_allows(p->wanted.teams, shape.teams) ||
          !bq_allows(p->wanted.cluster, bq_cluster_of(&shape)) ||
          !bq_allows(p->wanted.weight_rows, shape.panel_tiles * BQ_TILE_ROWS) ||
          (shape.teams << shape.cluster_split > 1 && shape.x_rows > BQ_WGMMA_MAX_SPLIT_ROWS) ||
          (bq_cluster_of(&shape) != BQ_CLUSTER_NONE && p->card->multiprocessors < 2)) {
        continue;
      }
      const int64_t cost = wgmma_cost(p, &shape, costs);
      if (cost < least && fit_stages(p, &shape)) {
        least = cost;
        launch->shape = shape;
      }
    }
    // Wider tiles would only add padding.
    if (least < INT64_MAX && costs->x_rows >= bq_likely_member_rows(p)) break;
  }
  return least < INT64_MAX;
}

// The grid is persistent. With codes of under 8 bits the kernel waits for its decoding, so a second
// CTA on each SM helps. With 8 bits it waits for memory, and that room is left to the next product.
bool bq_plan_wgmma(const bq_matmul_problem *p, bq_matmul_launch *launch) {
  const bq_matmul_shape *shape = &launch->shape;
  if (!choose_shape(p, launch)) return false;
  launch->kernel = BQ_MATMUL_WGMMA;
  launch->smem = bq_matmul_smem_of(&p->layout, shape, true, shape->x_rows);
  launch->threads = BQ_WGMMA_THREADS;
  const bool shares_sms = p->layout.bits < 8 && shape->x_rows <= BQ_WGMMA_MAX_SHARING_ROWS &&
                          bq_ctas_that_fit(p, launch->smem.bytes) >= 2;
  const int32_t places = p->card->multiprocessors << shares_sms,
                pairs = shape->cluster_split | shape->multicast;
  launch->ctas = (int32_t)bq_min(bq_most_items(p, shape), places >> pairs) << pairs;
  return true;
}
