// The outer loops of matmul_int4. One thread computes all of an output element, so the number of
// threads cannot change it.
#include "cpu/matmul/int4/int4.h"

#include <string.h>

#include "cpu/features.h"
#include "cpu/matmul/work.h"

// A block's rows are a multiple of this, which is whole register tiles on every instruction set.
enum { BLOCK_MULTIPLE = 24 };

typedef struct work_split {
  const bq_int4_job *job;
  const bq_product_member *member;
  const bq_int4_kernel *kernel;
  int64_t block_rows;
  int streams;
  int64_t panels_per_task;
  int64_t tasks_per_block;
} work_split;

static bq_activations block_at(const work_split *p, int64_t index) {
  const bq_int4_job *job = p->job;
  const int64_t first_row = index * p->block_rows;
  const int64_t row_bytes = job->groups * job->weights.group_size * 2;
  float *factors = (float *)(job->workspace + p->member->rows * row_bytes);
  return (bq_activations){p->member, p->member->first_row + first_row,
                          bq_min(p->block_rows, p->member->rows - first_row),
                          job->workspace + first_row * row_bytes,
                          factors + first_row * job->groups * 2};
}

static void quantize_row(void *shared, int64_t row) {
  const work_split *p = shared;
  const bq_activations block = block_at(p, row / p->block_rows);
  p->kernel->quantize_row(p->job, &block, row % p->block_rows);
}

static void multiply(void *shared, int64_t index) {
  const work_split *p = shared;
  const bq_activations block = block_at(p, index / p->tasks_per_block);
  const int64_t first = index % p->tasks_per_block * p->panels_per_task;
  const int64_t end = bq_min(first + p->panels_per_task, p->job->panels);
  for (int64_t panel = first; panel < end; panel += p->streams) {
    p->kernel->multiply(p->job, &block, panel, (int)bq_min(p->streams, end - panel));
  }
}

void bq_multiply_int4(const bq_int4_kernel *kernel, const bq_int4_job *job,
                      const bq_product_member *member, int32_t most_threads, bool is_one_stream) {
  const int64_t rows = member->rows;
  const int streams = is_one_stream || rows > BQ_FEW_ROWS ? 1 : 2;
  work_split p = {.job = job, .member = member, .kernel = kernel, .streams = streams};
  const int64_t even_share = bq_ceil_div(rows, bq_ceil_div(rows, BQ_BLOCK_ROWS));
  p.block_rows = bq_ceil_div(even_share, BLOCK_MULTIPLE) * BLOCK_MULTIPLE;
  const double inputs = (double)rows * member->job->x.cols;
  const double work = bq_product_work(rows, member->job->x.cols, member->job->out.cols);
  const int32_t threads = bq_threads_for(most_threads, work, BQ_PRODUCTS_PER_THREAD);
  const int64_t blocks = bq_ceil_div(rows, p.block_rows);
  p.panels_per_task = bq_panels_per_task(job->panels / streams, threads, work) * streams;
  p.tasks_per_block = bq_ceil_div(job->panels, p.panels_per_task);

  bq_parallel_for(bq_threads_for(most_threads, inputs * 4, BQ_BYTES_PER_THREAD), rows, quantize_row,
                  &p);
  bq_parallel_for(threads, blocks * p.tasks_per_block, multiply, &p);
}

// matmul_int4 is a product with a float32 result, no bias and factors of 1.
static bq_status run(const bq_call *call, bool is_one_stream) {
  const bq_int4_job *job = call->job;
  const int64_t rows = job->x.rows, outputs = job->weights.rows;
  if (!rows || !outputs) return BQ_OK;
  if (!job->groups) {
    memset(job->out, 0, (size_t)(rows * outputs * 4));
    return BQ_OK;
  }
  const bq_matmul_job product = {.x = job->x,
                                 .out = {.dtype = BQ_FLOAT32,
                                         .data = job->out,
                                         .rows = rows,
                                         .cols = outputs,
                                         .pitch = outputs * 4}};
  const bq_product_member member = {
      .job = &product, .rows = rows, .weights_factor = 1, .x_factor = 1};
  bq_multiply_int4(call->kernel->detail, job, &member, call->context.threads, is_one_stream);
  return BQ_OK;
}

bq_status bq_run_matmul_int4(const bq_call *call) { return run(call, false); }

bq_status bq_run_one_stream(const bq_call *call) { return run(call, true); }

bool bq_has_few_rows(const void *job) { return ((const bq_int4_job *)job)->x.rows <= BQ_FEW_ROWS; }

bool bq_prefers_one_stream(const bq_call *call) {
  (void)call;
  return bq_is_zen5_or_later();
}
