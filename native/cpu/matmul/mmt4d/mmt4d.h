// mmt4d: shared outer loops over the tile functions of each instruction set.
#pragma once

#include "core/dispatch.h"
#include "core/matmul_jobs.h"
#include "cpu/matmul/mmt4d/tile_list.h"
#include "cpu/matmul/work.h"

// One call of a tile function: m0 rows by `vectors` vectors of columns. Each vector has its own
// offsets, so they may lie in different tiles of the operands, and may repeat.
typedef struct bq_tile_call {
  const uint8_t *lhs;  // prepared rows
  int64_t lhs_pitch;
  const uint32_t *row_sums;
  const uint8_t *rhs[4];
  int64_t rhs_step;
  int64_t steps;
  const uint8_t *acc;  // or null
  uint8_t *out;
  int64_t out_offsets[4];
  int64_t out_pitch;
} bq_tile_call;

typedef struct bq_tile_kernel {
  int32_t types;
  bq_tile_sizes tile;
  int32_t lanes;
  int32_t vectors;
  // Gathers a row's steps, `stride` bytes apart, in the form that `multiply` reads, which takes at
  // most two bytes for an element. Returns the elements' sum if `multiply` needs it.
  uint32_t (*prepare)(uint8_t *to, const uint8_t *from, int64_t stride, int64_t steps);
  void (*multiply)(const bq_tile_call *call);
} bq_tile_kernel;

#define BQ_DECLARE_TILE(isa, types, m0, n0, k0, scheme) \
  extern const bq_tile_kernel BQ_TILE_SYMBOL(isa, types, m0, n0, k0);
#define BQ_DECLARE_TILES(isa, base, lanes, products, tiles, ...) \
  BQ_TILES(BQ_DECLARE_TILE, isa, tiles)
BQ_ISAS(BQ_DECLARE_TILES)

BQ_INLINE int32_t bq_mmt4d_threads(const bq_context *context, const bq_mmt4d_shape *s) {
  const double outputs = (double)s->batch * s->m1 * s->m0 * s->n1 * s->n0;
  return bq_threads_for(context->threads, outputs * s->k1 * s->k0, BQ_PRODUCTS_PER_THREAD);
}

BQ_INLINE bool bq_mmt4d_is_empty(const bq_mmt4d_shape *s) { return !s->batch || !s->m1 || !s->n1; }

bool bq_tile_fits(const bq_tile_kernel *kernel, const bq_mmt4d_job *job);

bq_status bq_run_mmt4d_tiles(const bq_call *call);
bq_status bq_run_mmt4d_portable(const bq_call *call);
