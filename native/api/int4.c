// The entry points of 4-bit weights and their product: validate into a job, then dispatch.
#include <inttypes.h>

#include "api/check_operands.h"
#include "core/matmul_jobs.h"
#include "core/status.h"

enum { WORKSPACE_ALIGNMENT = 64 };

static int64_t data_size(const bq_int4_job *job) {
  return job->panels * job->steps * BQ_STEP_BYTES;
}

static int64_t scales_size(const bq_int4_job *job) {
  return job->panels * job->groups * BQ_INT4_PANEL_ROWS * 4;
}

bq_status bq_check_group_size(const char *name, int32_t size) {
  BQ_REQUIRE(size >= BQ_INT4_MIN_GROUP && size <= BQ_INT4_MAX_GROUP && (size & (size - 1)) == 0,
             "%s is %d; expected 32, 64, 128 or 256", name, size);
  return BQ_OK;
}

static bq_status read_layout(const bq_int4_weights *given, bq_int4_job *job) {
  bq_int4_weights *w = &job->weights;
  BQ_TRY(bq_read_struct("weights", given, w, sizeof *w,
                        BQ_SIZE_THROUGH(bq_int4_weights, scales_bytes)));
  BQ_REQUIRE(w->version == BQ_INT4_LAYOUT_VERSION, "weights->version is %d; expected %d",
             w->version, BQ_INT4_LAYOUT_VERSION);
  BQ_TRY(bq_check_shape(w->rows, w->cols));
  BQ_TRY(bq_check_group_size("weights->group_size", w->group_size));
  job->panels = bq_ceil_div(w->rows, BQ_INT4_PANEL_ROWS);
  job->steps = bq_ceil_div(w->cols, BQ_STEP_CODES);
  job->groups = bq_ceil_div(w->cols, w->group_size);
  return BQ_OK;
}

bq_status bq_read_int4_weights(const bq_int4_weights *given, bool written, bq_int4_job *job,
                               bq_buffers *buffers) {
  const bq_int4_weights *w = &job->weights;
  BQ_TRY(read_layout(given, job));
  BQ_REQUIRE(w->data_bytes >= data_size(job) && w->scales_bytes >= scales_size(job),
             "weights->data_bytes is %" PRId64 " and scales_bytes %" PRId64
             "; this shape needs %" PRId64 " and %" PRId64,
             w->data_bytes, w->scales_bytes, data_size(job), scales_size(job));
  bq_add_buffer(buffers, "weights->data", w->data, data_size(job), 8, written);
  bq_add_buffer(buffers, "weights->scales", w->scales, scales_size(job), 4, written);
  bq_add_buffer(buffers, "weights->zeros", w->zeros, scales_size(job), 4, written);
  return BQ_OK;
}

static bq_status read_x(const bq_matrix *given, bq_int4_job *job, bq_buffers *buffers) {
  BQ_TRY(bq_read_matrix("x", given, &job->x, false, buffers));
  BQ_REQUIRE(job->x.cols == job->weights.cols,
             "x->cols is %" PRId64 "; expected weights->cols, %" PRId64, job->x.cols,
             job->weights.cols);
  return BQ_OK;
}

bq_status bq_int4_size(const bq_int4_weights *weights, int64_t *data_bytes, int64_t *scales_bytes) {
  bq_int4_job job = {0};
  BQ_TRY(read_layout(weights, &job));
  BQ_REQUIRE(data_bytes && scales_bytes, "data_bytes or scales_bytes is null");
  *data_bytes = data_size(&job);
  *scales_bytes = scales_size(&job);
  return BQ_OK;
}

static bq_status quantize(const bq_context *context, const bq_matrix *x, int32_t symmetric,
                          int64_t importance_count, const bq_int4_weights *weights,
                          bq_int4_job *job) {
  bq_buffers buffers;
  buffers.count = 0;
  BQ_TRY(bq_require_range("symmetric", symmetric, 0, 1));
  job->symmetric = symmetric;
  BQ_TRY(bq_read_int4_weights(weights, true, job, &buffers));
  BQ_TRY(read_x(x, job, &buffers));
  BQ_REQUIRE(job->x.rows == job->weights.rows,
             "x->rows is %" PRId64 "; expected weights->rows, %" PRId64, job->x.rows,
             job->weights.rows);
  if (job->importance) {
    BQ_REQUIRE(importance_count == job->x.cols,
               "importance_count is %" PRId64 "; expected x->cols, %" PRId64, importance_count,
               job->x.cols);
    bq_add_buffer(&buffers, "importance", job->importance, 4 * importance_count, 4, false);
  }
  return bq_dispatch(context, &(bq_call){.op = &bq_op_quantize_int4, .job = job}, &buffers);
}

bq_status bq_quantize_int4(const bq_context *context, const bq_matrix *x, int32_t symmetric,
                           const bq_int4_weights *weights) {
  return quantize(context, x, symmetric, 0, weights, &(bq_int4_job){0});
}

bq_status bq_quantize_int4_search(const bq_context *context, const bq_matrix *x, int32_t symmetric,
                                  const float *importance, int64_t importance_count,
                                  const bq_int4_weights *weights) {
  bq_int4_job job = {.searches = true, .importance = importance};
  return quantize(context, x, symmetric, importance_count, weights, &job);
}

bq_status bq_dequantize_int4(const bq_context *context, const bq_int4_weights *weights,
                             float *out) {
  bq_int4_job job = {.out = (uint8_t *)out};
  bq_buffers buffers;
  buffers.count = 0;
  BQ_TRY(bq_read_int4_weights(weights, false, &job, &buffers));
  bq_add_buffer(&buffers, "out", out, job.weights.rows * job.weights.cols * 4, 4, true);
  return bq_dispatch(context, &(bq_call){.op = &bq_op_dequantize_int4, .job = &job}, &buffers);
}

// The workspace holds x's rows padded to whole groups, at two bytes for each code and two floats
// for each group.
int64_t bq_matmul_int4_workspace_size(int64_t rows, int64_t cols) {
  if (bq_check_shape(rows, cols) != BQ_OK) return -1;
  const int64_t codes = rows * bq_round_up(cols, BQ_INT4_MAX_GROUP);
  return codes ? codes * 2 + codes / BQ_INT4_MIN_GROUP * 8 + WORKSPACE_ALIGNMENT : 0;
}

bq_status bq_matmul_int4(const bq_context *context, int32_t recipe, const bq_matrix *x,
                         const bq_int4_weights *weights, float *out, void *workspace,
                         int64_t workspace_bytes) {
  bq_int4_job job = {.recipe = recipe, .out = (uint8_t *)out};
  bq_buffers buffers;
  buffers.count = 0;
  BQ_TRY(bq_require_range("recipe", recipe, 0, BQ_I16_IREE));
  BQ_TRY(bq_read_int4_weights(weights, false, &job, &buffers));
  BQ_TRY(read_x(x, &job, &buffers));
  BQ_TRY(bq_check_shape(job.x.rows, job.weights.rows));
  const int64_t needed = bq_matmul_int4_workspace_size(job.x.rows, job.x.cols);
  BQ_REQUIRE(workspace_bytes >= needed, "workspace_bytes is %" PRId64 "; this x needs %" PRId64,
             workspace_bytes, needed);
  bq_add_buffer(&buffers, "out", out, job.x.rows * job.weights.rows * 4, 4, true);
  bq_add_buffer(&buffers, "workspace", workspace, needed, 1, true);
  if (workspace && needed) {
    job.workspace = (uint8_t *)workspace + (-(uintptr_t)workspace & (WORKSPACE_ALIGNMENT - 1));
  }
  return bq_dispatch(context, &(bq_call){.op = &bq_op_matmul_int4, .job = &job}, &buffers);
}
