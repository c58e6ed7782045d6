// The outer loops of the integer recipes. One thread computes all of an output element, so the
// number of threads cannot change it.
#include "cpu/integer/integer.h"

#include "cpu/features.h"
#include "cpu/matmul/work.h"

// x is quantized in batches of this many rows, which bounds the workspace.
enum { BATCH_ROWS = 8 * BQ_INTEGER_BLOCK_ROWS };

typedef struct batch {
  const bq_integer_kernel *kernel;
  int32_t threads;
  bq_panels panels;
  bq_product_member member;  // the batch's rows of it
  int64_t panels_per_task;
  int64_t tasks_per_block;
} batch;

bool bq_is_integer_product(const void *job) {
  const int32_t recipe = ((const bq_matmul_job *)job)->recipe;
  return recipe == BQ_MATMUL_I16 || recipe == BQ_MATMUL_I8;
}

static int planes_of(const bq_matmul_job *job) { return job->recipe == BQ_MATMUL_I16 ? 2 : 1; }

static bool is_matmul_int4(const bq_matmul_job *job) {
  return job->weights.is_int4 && job->recipe == BQ_MATMUL_I16;
}

static bq_weights_form form_of(const bq_panels *panels) {
  if (!panels->recipe) return BQ_INT4_CODES;
  if (panels->recipe->element != BQ_E2M1) return BQ_ANY_CODES;
  const bq_scale_format scales = bq_scale_format_of(panels->recipe);
  if (panels->recipe->block < BQ_X_GROUP)
    return scales == BQ_SCALES_E4M3 ? BQ_NVFP4_CODES : BQ_ANY_CODES;
  return scales == BQ_SCALES_E8M0 ? BQ_MXFP4_CODES : BQ_ANY_CODES;
}

int64_t bq_integer_workspace_size(const bq_matmul_job *job) {
  const int64_t rows = bq_min(job->x.rows, BATCH_ROWS);
  if (is_matmul_int4(job)) return bq_matmul_int4_workspace_size(rows, job->x.cols);
  const int64_t group_bytes = planes_of(job) * BQ_X_GROUP + sizeof(bq_group_terms);
  return rows * bq_ceil_div(job->x.cols, BQ_X_GROUP) * group_bytes;
}

static bq_integer_block block_at(const batch *b, int64_t index) {
  const bq_matmul_job *job = b->member.job;
  const int64_t groups = bq_ceil_div(job->x.cols, BQ_X_GROUP),
                first = index * BQ_INTEGER_BLOCK_ROWS;
  const int64_t row_bytes = groups * planes_of(job) * BQ_X_GROUP;
  bq_group_terms *terms = (bq_group_terms *)(job->workspace + b->member.rows * row_bytes);
  return (bq_integer_block){.member = &b->member,
                            .panels = &b->panels,
                            .form = form_of(&b->panels),
                            .planes = planes_of(job),
                            .groups = groups,
                            .first_row = b->member.first_row + first,
                            .rows = (int)bq_min(BQ_INTEGER_BLOCK_ROWS, b->member.rows - first),
                            .codes = job->workspace + first * row_bytes,
                            .terms = terms + first * groups};
}

static void quantize_row(void *shared, int64_t row) {
  const batch *b = shared;
  const bq_integer_block block = block_at(b, row / BQ_INTEGER_BLOCK_ROWS);
  b->kernel->quantize_row(&block, row % BQ_INTEGER_BLOCK_ROWS);
}

static void multiply_panels(void *shared, int64_t index) {
  const batch *b = shared;
  const bq_integer_block block = block_at(b, index / b->tasks_per_block);
  const int64_t first = index % b->tasks_per_block * b->panels_per_task;
  const int64_t end = bq_min(first + b->panels_per_task, b->panels.count);
  for (int64_t panel = first; panel < end; panel++) b->kernel->multiply(&block, panel);
}

static void multiply_batch(batch *b) {
  const bq_matmul_job *job = b->member.job;
  const double inputs = (double)b->member.rows * job->x.cols;
  const double work = bq_product_work(b->member.rows, job->x.cols, job->out.cols);
  const int32_t threads = bq_threads_for(b->threads, work, BQ_PRODUCTS_PER_THREAD);
  b->panels_per_task = bq_panels_per_task(b->panels.count, threads, work);
  b->tasks_per_block = bq_ceil_div(b->panels.count, b->panels_per_task);
  bq_parallel_for(bq_threads_for(b->threads, inputs * 4, BQ_BYTES_PER_THREAD), b->member.rows,
                  quantize_row, b);
  bq_parallel_for(threads, bq_ceil_div(b->member.rows, BQ_INTEGER_BLOCK_ROWS) * b->tasks_per_block,
                  multiply_panels, b);
}

// Prepacked int4 weights are Int4Weights, with more padding along K.
static void multiply_batch_by_int4(const batch *b) {
  const bq_matmul_job *job = b->member.job;
  const bq_int4_job int4 = {.weights = {.group_size = job->weights.prepacked.group_size,
                                        .data = b->panels.codes,
                                        .scales = (float *)b->panels.scales,
                                        .zeros = (float *)b->panels.extras},
                            .panels = b->panels.count,
                            .steps = b->panels.words,
                            .groups = b->panels.blocks,
                            .recipe = BQ_I16,
                            .workspace = job->workspace};
  bq_multiply_int4(b->kernel->int4, &int4, &b->member, b->threads, bq_is_zen5_or_later());
}

static void multiply_member(void *shared, const bq_product_member *member) {
  batch *b = shared;
  b->member = *member;
  for (int64_t done = 0; done < member->rows; done += BATCH_ROWS) {
    b->member.first_row = member->first_row + done;
    b->member.rows = bq_min(BATCH_ROWS, member->rows - done);
    if (is_matmul_int4(member->job)) {
      multiply_batch_by_int4(b);
    } else {
      multiply_batch(b);
    }
  }
}

bq_status bq_run_integer_product(const bq_call *call) {
  const bq_matmul_job *job = call->job;
  batch b = {.kernel = call->kernel->detail,
             .threads = call->context.threads,
             .panels = bq_panels_of(&job->weights)};
  bq_for_each_member(job, 1.0f, multiply_member, &b);
  return BQ_OK;
}
