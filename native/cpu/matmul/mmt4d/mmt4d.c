// The outer loops of mmt4d over tuned tiles, and the choice of a tile.
#include "cpu/matmul/mmt4d/mmt4d.h"

#include <string.h>

#include "cpu/caches.h"
#include "cpu/features.h"

// A task prepares a block of lhs rows, a chunk of K at a time, and runs it across its columns.
enum { BLOCK_ROWS = 64, PREPARED_BYTES = 1 << 16, TASKS_PER_THREAD = 4 };

typedef struct work_split {
  const bq_mmt4d_job *job;
  const bq_tile_kernel *kernel;
  int64_t row_blocks;
  int64_t column_blocks;
  int64_t block_vectors;
} work_split;

static void select_columns(const work_split *p, int64_t batch, int64_t first_step, int64_t vector,
                           int64_t end, bq_tile_call *call) {
  const bq_mmt4d_shape *s = &p->job->shape;
  for (int v = 0; v < p->kernel->vectors; v++) {
    const int64_t column = bq_min(vector + v, end - 1) * p->kernel->lanes;
    const int64_t tile = column / s->n0, within = column % s->n0;
    const int64_t element =
        (((batch * s->n1 + tile) * s->k1 + first_step) * s->n0 + within) * s->k0;
    call->rhs[v] = p->job->rhs + element * bq_rhs_bits(s->types) / 8;
    call->out_offsets[v] = (tile * s->m0 * s->n0 + within) * 4;
  }
}

static void run_block(void *shared, int64_t index) {
  const work_split *p = shared;
  const bq_mmt4d_job *job = p->job;
  const bq_mmt4d_shape *s = &job->shape;
  const int64_t batch = index / p->column_blocks / p->row_blocks;
  const int64_t first_row = index / p->column_blocks % p->row_blocks * BLOCK_ROWS;
  const int64_t rows = bq_min(BLOCK_ROWS, s->m1 * s->m0 - first_row);
  const int64_t first_vector = index % p->column_blocks * p->block_vectors;
  const int64_t end = bq_min(first_vector + p->block_vectors, s->n1 * s->n0 / p->kernel->lanes);
  const int64_t lhs_step = s->k0 * bq_lhs_bits(s->types) / 8;

  // The extra line in the pitch keeps the rows out of each other's cache sets.
  _Alignas(BQ_CACHE_LINE) uint8_t prepared[PREPARED_BYTES + BLOCK_ROWS * BQ_CACHE_LINE];
  uint32_t row_sums[BLOCK_ROWS];
  int64_t out_rows[BLOCK_ROWS];
  const int64_t row_bytes = PREPARED_BYTES / rows / BQ_CACHE_LINE * BQ_CACHE_LINE;
  const int64_t chunk = row_bytes / (2 * s->k0);
  bq_tile_call call = {.lhs_pitch = row_bytes + BQ_CACHE_LINE,
                       .rhs_step = s->n0 * s->k0 * bq_rhs_bits(s->types) / 8,
                       .out_pitch = s->n0 * 4};

  for (int64_t step = 0; step < s->k1; step += chunk) {
    call.steps = bq_min(chunk, s->k1 - step);
    for (int64_t r = 0; r < rows; r++) {
      const int64_t tile = batch * s->m1 + (first_row + r) / s->m0,
                    within = (first_row + r) % s->m0;
      const uint8_t *from = job->lhs + ((tile * s->k1 + step) * s->m0 + within) * lhs_step;
      row_sums[r] =
          p->kernel->prepare(prepared + r * call.lhs_pitch, from, s->m0 * lhs_step, call.steps);
      out_rows[r] = (tile * s->n1 * s->m0 + within) * call.out_pitch;
    }
    const uint8_t *acc = step ? job->out : job->acc;
    for (int64_t vector = first_vector; vector < end; vector += p->kernel->vectors) {
      select_columns(p, batch, step, vector, end, &call);
      for (int64_t r = 0; r < rows; r += p->kernel->tile.m0) {
        call.lhs = prepared + r * call.lhs_pitch;
        call.row_sums = row_sums + r;
        call.acc = acc ? acc + out_rows[r] : NULL;
        call.out = job->out + out_rows[r];
        p->kernel->multiply(&call);
      }
    }
  }
}

bq_status bq_run_mmt4d_tiles(const bq_call *call) {
  work_split p = {.job = call->job, .kernel = call->kernel->detail};
  const bq_mmt4d_shape *s = &p.job->shape;
  if (bq_mmt4d_is_empty(s) || !s->k1) return bq_run_mmt4d_portable(call);
  const int32_t threads = bq_mmt4d_threads(&call->context, s);
  const int64_t vectors = s->n1 * s->n0 / p.kernel->lanes;
  p.row_blocks = bq_ceil_div(s->m1 * s->m0, BLOCK_ROWS);
  // Each block of columns prepares lhs again, so make only as many blocks as the threads need.
  const int64_t tasks = threads == 1 ? 1 : threads * TASKS_PER_THREAD;
  const int64_t wanted = bq_ceil_div(tasks, s->batch * p.row_blocks);
  p.block_vectors = bq_round_up(bq_ceil_div(vectors, wanted), p.kernel->vectors);
  p.column_blocks = bq_ceil_div(vectors, p.block_vectors);
  bq_parallel_for(threads, s->batch * p.row_blocks * p.column_blocks, run_block, &p);
  return BQ_OK;
}

bool bq_tile_fits(const bq_tile_kernel *kernel, const bq_mmt4d_job *job) {
  const bq_mmt4d_shape *s = &job->shape;
  const bq_tile_sizes tile = kernel->tile;
  return s->types == kernel->types && s->k0 == tile.k0 && s->m0 % tile.m0 == 0 &&
         s->n0 % tile.n0 == 0;
}

// Picks, from the best instruction set, the tallest tile that is less than twice as tall as lhs.
bq_tile_sizes bq_best_tile(int32_t types, int64_t rows) {
  for (int i = 0; i < bq_cpu_table.count; i++) {
    const bq_kernel *row = &bq_cpu_table.rows[i];
    if (row->run != bq_run_mmt4d_tiles || bq_cpu_unsupported_reason(row->needs, 0)) continue;
    const bq_tile_kernel *kernel = row->detail;
    if (kernel->types == types && kernel->tile.m0 < 2 * bq_max(rows, 1)) return kernel->tile;
  }
  return (bq_tile_sizes){1, BQ_INT4_PANEL_ROWS, BQ_STEP_CODES};
}
