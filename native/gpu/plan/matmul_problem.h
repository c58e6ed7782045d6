// What the planners of the product's kernels share.
#pragma once

#include "gpu/plan/matmul.h"

enum { BQ_RESERVED_SMEM = 1024 };  // that the driver keeps for each CTA

// The product, as far as the choice depends on it.
typedef struct bq_matmul_problem {
  const bq_card *card;
  bq_gpu_layout layout;
  bq_matmul_plan wanted;
  int64_t rows;  // of x
  int64_t segments;
  int64_t members;  // that can have rows; zero if the call is not grouped
  bool fits_skinny_kernel;
} bq_matmul_problem;

static inline bool bq_allows(int32_t wanted, int32_t value) { return !wanted || wanted == value; }

// The most tiles that x can make. Each member may end in a partial one.
static inline int64_t bq_most_x_tiles(const bq_matmul_problem *p, int32_t x_rows) {
  return p->members ? (p->rows - p->members) / x_rows + p->members : bq_ceil_div(p->rows, x_rows);
}

// Members' rows are on the device. The guess is that they fill x, and that some exceed their mean.
static inline int64_t bq_likely_member_rows(const bq_matmul_problem *p) {
  return p->members ? bq_min(p->rows, 3 * p->rows / (2 * p->members)) : p->rows;
}

static inline int64_t bq_likely_x_tiles(const bq_matmul_problem *p, int32_t x_rows) {
  return bq_min(bq_most_x_tiles(p, x_rows),
                bq_max(p->members, 1) * bq_ceil_div(bq_likely_member_rows(p), x_rows));
}

// Each of these gives `launch` the best shape that the wanted plan allows, with its shared memory,
// threads and CTAs. It returns false if the kernel has none.
bool bq_plan_mma(const bq_matmul_problem *p, bq_matmul_launch *launch);
bool bq_plan_wgmma(const bq_matmul_problem *p, bq_matmul_launch *launch);
bool bq_plan_skinny(const bq_matmul_problem *p, bq_matmul_launch *launch);

// Whether the skinny kernel is faster than the wgmma one.
bool bq_prefers_skinny(const bq_matmul_problem *p);

static inline int64_t bq_panels(const bq_matmul_problem *p, const bq_matmul_shape *shape) {
  return bq_ceil_div(p->layout.tiles, shape->panel_tiles << shape->multicast);
}

static inline int64_t bq_most_items(const bq_matmul_problem *p, const bq_matmul_shape *shape) {
  return bq_most_x_tiles(p, shape->x_rows) * bq_panels(p, shape);
}

// The CTAs with this much shared memory that an SM can hold.
static inline int32_t bq_ctas_that_fit(const bq_matmul_problem *p, int32_t smem_bytes) {
  return (p->card->shared_per_block + BQ_RESERVED_SMEM) /
         (int32_t)bq_round_up(smem_bytes + BQ_RESERVED_SMEM, 128);
}

static inline int32_t bq_cluster_of(const bq_matmul_shape *shape) {
  return shape->cluster_split ? BQ_CLUSTER_SPLIT_K
         : shape->multicast   ? BQ_CLUSTER_MULTICAST
                              : BQ_CLUSTER_NONE;
}
