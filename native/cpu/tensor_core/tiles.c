// The outer loops of the tensor-core recipes. Threads share the result in tiles, and a tile walks
// along K in strips, which are decoded on the stack. So there is no workspace.
#include "core/status.h"
#include "cpu/matmul/members.h"
#include "cpu/matmul/work.h"
#include "cpu/tensor_core/operands.h"
#include "cpu/tensor_core/table_rows.h"

// A tile is one strip of x with up to this many panels, which share the work of decoding it.
enum { TILE_PANELS = 4 };

typedef struct product {
  const bq_tensor_core_functions *functions;
  bq_summation summation;
  bq_panels panels;
  int32_t threads;
  // These are set for each member.
  const bq_product_member *member;
  int64_t bands;  // of BQ_STRIP_LINES rows
  int32_t tile_panels;
} product;

typedef struct tile {
  int64_t row, col;
  int32_t rows, cols;
  bq_sums chains[TILE_PANELS], totals[TILE_PANELS];
} tile;

static int32_t cols_of_panel(const tile *t, int32_t panel) {
  return (int32_t)bq_min(t->cols - panel * BQ_STRIP_LINES, BQ_STRIP_LINES);
}

static void add_strip(const product *p, int64_t k, tile *t) {
  const bq_matmul_job *job = p->member->job;
  const bq_reading reading = p->summation.reading;
  const int32_t length = (int32_t)bq_min(job->x.cols - k, BQ_STRIP_LENGTH);
  const bool ends_chains = k + length == job->x.cols || (k + length) % p->summation.segment == 0;
  const bool scales_chains = reading == BQ_READ_CODES;
  bq_chain_scales scales;
  bq_strip x;
  // The two are never needed at once, and a caller's stack may be small.
  union {
    bq_staged_strip staged_x;
    bq_strip weights;
  } room;

  const bq_coded_strip coded_x = bq_strip_of_x(job, t->row, k, t->rows, length, &room.staged_x);
  p->functions->decode(&coded_x, reading, bq_operand_dtype(job), &x);
  if (scales_chains) {
    bq_read_strip_scales(&coded_x, scales.x);
    scales.meet_first = coded_x.recipe->square || p->panels.recipe->square;
  }
  const int64_t first_panel = bq_panel_of(&p->panels, p->member->expert, t->col);
  for (int32_t i = 0; cols_of_panel(t, i) > 0; i++) {
    const bq_coded_strip coded =
        bq_strip_of_weights(&p->panels, first_panel + i, k, cols_of_panel(t, i), length);
    p->functions->decode(&coded, reading, bq_operand_dtype(job), &room.weights);
    p->functions->extend_chains(p->summation.unit, &x, t->rows, &room.weights, coded.lines, length,
                                &t->chains[i]);
    if (!ends_chains) continue;
    if (scales_chains) bq_read_strip_scales(&coded, scales.weights);
    p->functions->end_chains(scales_chains ? &scales : NULL, t->rows, &t->chains[i], &t->totals[i]);
  }
}

// Consecutive tiles have the same weights, which then come from the cache.
static void multiply_tile(void *shared, int64_t index) {
  const product *p = shared;
  const bq_product_member *member = p->member;
  const int64_t row = index % p->bands * BQ_STRIP_LINES, width = p->tile_panels * BQ_STRIP_LINES;
  tile t = {.row = member->first_row + row, .col = index / p->bands * width};
  t.rows = (int32_t)bq_min(member->rows - row, BQ_STRIP_LINES);
  t.cols = (int32_t)bq_min(member->job->out.cols - t.col, width);
  for (int64_t k = 0; k < member->job->x.cols; k += BQ_STRIP_LENGTH) add_strip(p, k, &t);
  for (int32_t r = 0; r < t.rows; r++) {
    for (int32_t i = 0; cols_of_panel(&t, i) > 0; i++) {
      bq_write_results(member, t.row + r, t.col + i * BQ_STRIP_LINES, cols_of_panel(&t, i),
                       t.totals[i].at[r]);
    }
  }
}

static void multiply_member(void *shared, const bq_product_member *member) {
  product *p = shared;
  const double products = (double)member->rows * member->job->out.cols * member->job->x.cols;
  const int32_t threads = bq_threads_for(p->threads, products, BQ_PRODUCTS_PER_THREAD);
  p->member = member;
  p->bands = bq_ceil_div(member->rows, BQ_STRIP_LINES);
  // Tiles are narrower where a thread would otherwise have none.
  p->tile_panels = (int32_t)bq_min(bq_max(p->bands * p->panels.count / threads, 1), TILE_PANELS);
  bq_parallel_for(threads, p->bands * bq_ceil_div(p->panels.count, p->tile_panels), multiply_tile,
                  p);
}

bq_status bq_run_tensor_core(const bq_call *call) {
  const bq_matmul_job *job = call->job;
  product p = {.functions = call->kernel->detail,
               .panels = bq_panels_of(&job->weights),
               .threads = call->context.threads};
  BQ_TRY(bq_summation_of(job, &p.summation));
  const float divisor = p.summation.reading == BQ_READ_ROUNDED ? BQ_ROUNDED_E4M3_DIVISOR : 1.0f;
  bq_for_each_member(job, divisor, multiply_member, &p);
  return BQ_OK;
}
