// Chooses the launch shape of the mma kernel.
#include "gpu/plan/matmul_problem.h"

enum {
  MMA_WARP_ROWS = BQ_MMA_WARP_TILES * BQ_TILE_ROWS,
  // Enough to hide DRAM's latency, and few enough to leave room for the next product's CTAs.
  MMA_WARPS_PER_SM = 8,
  MMA_RESIDENT_WARPS = 16,  // that an SM's registers allow
};

static int32_t mma_x_rows(const bq_matmul_problem *p) {
  const int64_t rows = p->wanted.x_rows ? p->wanted.x_rows : bq_likely_member_rows(p);
#define FIRST_THAT_HOLDS(width) \
  if (rows <= width) return width;
  BQ_MMA_X_ROWS(FIRST_THAT_HOLDS)
#undef FIRST_THAT_HOLDS
  return 32;
}

static bq_matmul_smem mma_smem(const bq_matmul_problem *p, const bq_matmul_shape *shape) {
  return bq_matmul_smem_of(&p->layout, shape, false, (int32_t)bq_min(shape->x_rows, p->rows));
}

// Splits K until the card has enough warps, then widens the panel while it has enough CTAs, since
// the warps of a team share their loads of x.
static bool choose_shape(const bq_matmul_problem *p, bq_matmul_launch *launch) {
  const bq_matmul_plan *wanted = &p->wanted;
  const int32_t x_rows = mma_x_rows(p), sms = p->card->multiprocessors;
  const int64_t columns = bq_ceil_div(p->layout.tiles, BQ_MMA_WARP_TILES);
  const int64_t warps = bq_max(columns * bq_likely_x_tiles(p, x_rows), 1),
                segments = bq_max(p->segments, 1);
  const int64_t most_teams =
      bq_max(bq_min((MMA_WARPS_PER_SM * sms + warps / 2) / warps, BQ_MMA_MAX_WARPS), 1);
  int32_t teams = wanted->teams ? wanted->teams
                                : (int32_t)bq_ceil_div(segments, bq_ceil_div(segments, most_teams));
  int32_t team_warps =
      wanted->weight_rows
          ? wanted->weight_rows / MMA_WARP_ROWS
          : (int32_t)bq_max(bq_min(bq_min(2 * warps / (3 * sms), columns), BQ_MMA_MAX_WARPS), 1);
  if (!bq_allows(wanted->x_rows, x_rows) || wanted->weight_rows % MMA_WARP_ROWS ||
      !bq_allows(wanted->cluster, BQ_CLUSTER_NONE))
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

// Experts get a persistent grid, since the host does not know how many of the items exist.
bool bq_plan_mma(const bq_matmul_problem *p, bq_matmul_launch *launch) {
  const bq_matmul_shape *shape = &launch->shape;
  if (!choose_shape(p, launch)) return false;
  const int32_t warps = shape->teams * shape->panel_tiles / BQ_MMA_WARP_TILES;
  launch->kernel = BQ_MATMUL_MMA;
  launch->smem = mma_smem(p, shape);
  launch->threads = 32 * warps;
  const int64_t resident =
      bq_min(bq_ctas_that_fit(p, launch->smem.bytes), MMA_RESIDENT_WARPS / warps);
  const int64_t places = p->members ? bq_max(resident, 1) * p->card->multiprocessors : INT32_MAX;
  launch->ctas = (int32_t)bq_min(bq_most_items(p, shape), places);
  return true;
}
