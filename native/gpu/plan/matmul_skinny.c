// Chooses the launch shape of the skinny kernel.
#include "gpu/plan/matmul_problem.h"

// Nanoseconds on an H200, fitted to benchmarks/gpu_matmul.py. Only their ratios matter.
enum {
  START_NS = 1000,       // of a wave of CTAs
  X_ROW_NS = 50,         // for a warp to copy a row of x
  CHUNK_NS = 150,        // for a warp that has a scheduler to itself
  CHUNK_ISSUE_NS = 100,  // that a chunk keeps the scheduler busy
  SCHEDULERS = 4,        // of an SM
};

bool bq_fits_skinny_kernel(const void *job) {
  const bq_matmul_job *product = job;
  return !product->is_grouped && product->out.rows <= 65535;
}

// Each CTA copies its rows of x, so more than a few pay only while every warp has a scheduler.
bool bq_prefers_skinny(const bq_matmul_problem *p) {
  const int64_t warps = bq_ceil_div(p->rows, BQ_SKINNY_MAX_X_ROWS) * p->layout.tiles * p->segments;
  return p->rows <= 4 || (p->rows <= 16 && warps <= SCHEDULERS * p->card->multiprocessors);
}

static int32_t warps_of(const bq_matmul_shape *shape) { return shape->teams * shape->panel_tiles; }

static int64_t ctas_per_sm(const bq_matmul_problem *p, const bq_matmul_shape *shape) {
  return bq_ceil_div(bq_most_items(p, shape), p->card->multiprocessors);
}

static int64_t resident_ctas(const bq_matmul_problem *p, const bq_matmul_shape *shape) {
  return bq_min(bq_ctas_that_fit(p, bq_skinny_smem_of(&p->layout, shape).bytes),
                BQ_SKINNY_RESIDENT_WARPS / warps_of(shape));
}

// The time of this many CTAs that share an SM.
static int64_t wave_cost(const bq_matmul_problem *p, const bq_matmul_shape *shape, int64_t ctas) {
  if (!ctas) return 0;
  const int64_t rounds = bq_ceil_div(p->segments, shape->teams);
  const int64_t chunk_cost =
      bq_max(CHUNK_NS, CHUNK_ISSUE_NS * bq_ceil_div(ctas * warps_of(shape), SCHEDULERS));
  return START_NS + rounds * bq_ceil_div(shape->x_rows, shape->panel_tiles) * X_ROW_NS +
         bq_min(p->layout.chunks, rounds * BQ_SEGMENT_CHUNKS) * chunk_cost;
}

static bool choose_shape(const bq_matmul_problem *p, bq_matmul_launch *launch) {
  const bq_matmul_plan *wanted = &p->wanted;
  bq_matmul_shape shape = {.stages = BQ_SKINNY_STAGES};
  shape.x_rows =
      wanted->x_rows ? wanted->x_rows : (int32_t)bq_max(bq_min(p->rows, BQ_SKINNY_MAX_X_ROWS), 1);
  if (shape.x_rows > BQ_SKINNY_MAX_X_ROWS || !bq_allows(wanted->cluster, BQ_CLUSTER_NONE))
    return false;
  const int64_t most_teams =
      wanted->teams ? wanted->teams : bq_max(bq_min(p->segments, BQ_MAX_TEAMS), 1);
  // One row of x is not worth sharing, and short CTAs keep memory busy until the product ends.
  const bool stays_short = shape.x_rows == 1 && !wanted->teams && !wanted->weight_rows;
  int64_t least = INT64_MAX;
  for (shape.teams = stays_short ? (int32_t)bq_min(most_teams, SCHEDULERS) : 1;
       shape.teams <= most_teams; shape.teams++) {
    for (shape.panel_tiles = 1; warps_of(&shape) <= BQ_SKINNY_MAX_WARPS; shape.panel_tiles++) {
      if (!bq_allows(wanted->teams, shape.teams) ||
          !bq_allows(wanted->weight_rows, shape.panel_tiles * BQ_TILE_ROWS))
        continue;
      const int64_t resident = resident_ctas(p, &shape), ctas = ctas_per_sm(p, &shape);
      if (!resident || (stays_short && shape.panel_tiles > 1)) break;
      const int64_t cost =
          ctas / resident * wave_cost(p, &shape, resident) + wave_cost(p, &shape, ctas % resident);
      if (cost < least) {
        least = cost;
        launch->shape = shape;
      }
    }
  }
  return least < INT64_MAX;
}

bool bq_plan_skinny(const bq_matmul_problem *p, bq_matmul_launch *launch) {
  const bq_matmul_shape *shape = &launch->shape;
  if (!choose_shape(p, launch)) return false;
  launch->kernel = BQ_MATMUL_SKINNY;
  launch->smem = bq_skinny_smem_of(&p->layout, shape);
  launch->threads = 32 * warps_of(shape);
  launch->ctas = (int32_t)bq_min(bq_most_items(p, shape), INT32_MAX);
  // CTAs that start during the previous product take whatever room comes free first. Unless all fit
  // beside that one's, some SMs would get more than their share. Asking for more shared memory than
  // the CTAs need prevents that.
  const int64_t share = ctas_per_sm(p, shape), resident = resident_ctas(p, shape);
  if (share < resident && resident < 2 * share) {
    const int32_t one_too_many =
        (p->card->shared_per_block + BQ_RESERVED_SMEM) / (int32_t)(share + 1);
    launch->smem.bytes = (int32_t)bq_max(launch->smem.bytes, one_too_many + 1 - BQ_RESERVED_SMEM);
  }
  return true;
}
