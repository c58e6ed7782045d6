// The entry points of prepacking and of the matrix product: validate into a job, then dispatch.
#include <inttypes.h>

#include "api/check_operands.h"
#include "core/groups.h"
#include "core/product_jobs.h"
#include "cpu/integer/integer.h"
#include "cpu/matmul/members.h"
#include "gpu/plan/matmul.h"

static bq_status read_description(const bq_prepacked *given, bq_weights *weights) {
  bq_prepacked *w = &weights->prepacked;
  BQ_TRY(bq_read_struct("weights", given, w, sizeof *w, BQ_SIZE_THROUGH(bq_prepacked, data_bytes)));
  BQ_TRY(bq_require_range("weights->backend", w->backend, BQ_CPU, BQ_CUDA));
  weights->is_int4 = !w->recipe;
  if (weights->is_int4) {
    BQ_TRY(bq_check_group_size("weights->recipe is null, and weights->group_size", w->group_size));
    BQ_REQUIRE(w->experts == 1 && !w->hadamard,
               "int4 weights have one expert and no Hadamard transform");
  } else {
    BQ_TRY(bq_read_recipe(w->recipe, &weights->recipe));
    BQ_REQUIRE(!w->group_size, "weights->group_size is %d; expected 0 beside a recipe",
               w->group_size);
  }
  BQ_TRY(bq_require_range("weights->experts", w->experts, 0, BQ_MAX_MEMBERS));
  BQ_TRY(bq_require_range("weights->rows", w->rows, 0, BQ_MAX_MATMUL_SIZE / bq_max(w->experts, 1)));
  BQ_TRY(bq_require_range("weights->cols", w->cols, 0, BQ_MAX_MATMUL_SIZE));
  BQ_TRY(bq_require_range("weights->hadamard", w->hadamard, 0, 1));
  return bq_check_shape(w->experts * w->rows, w->cols);
}

static bq_status prepacked_size(const bq_weights *weights, int64_t *bytes) {
  if (weights->prepacked.backend != BQ_CPU) return bq_gpu_prepacked_size(weights, bytes);
  *bytes = bq_panels_of(weights).bytes;
  return BQ_OK;
}

static bq_status read_weights(const bq_context *context, const bq_prepacked *given, bool written,
                              bq_weights *weights, bq_buffers *buffers) {
  const bq_prepacked *w = &weights->prepacked;
  int64_t needed;
  BQ_TRY(read_description(given, weights));
  BQ_REQUIRE(w->backend == (context->card ? BQ_CUDA : context->backend),
             "the weights are prepacked for a %s, but the call is on a %s",
             w->backend == BQ_CPU ? "CPU" : "GPU", w->backend == BQ_CPU ? "GPU" : "CPU");
  BQ_TRY(prepacked_size(weights, &needed));
  BQ_REQUIRE(w->data_bytes >= needed,
             "weights->data_bytes is %" PRId64 "; this shape needs %" PRId64, w->data_bytes,
             needed);
  bq_add_buffer(buffers, "weights->data", w->data, needed, 16, written);
  return BQ_OK;
}

// Reads `experts` matrices of `count` lines, whose length and transform must be the weights'.
static bq_status read_lines(const char *name, const bq_recipe *recipe, const bq_quantized *given,
                            int64_t experts, int64_t count, const bq_prepacked *weights,
                            bool written, bq_lines *lines, bq_buffers *buffers) {
  bq_cast_job cast = {.recipe = *recipe};
  BQ_TRY(bq_read_quantized(given, &cast));
  const bq_quantized *q = &cast.quantized[0];
  BQ_REQUIRE(q->hadamard == weights->hadamard &&
                 (!q->hadamard || q->hadamard_signs == weights->hadamard_signs),
             "%s and the weights must have the same Hadamard signs, or neither a transform", name);
  BQ_REQUIRE(!q->hadamard || weights->cols % BQ_RUN == 0,
             "the Hadamard transform needs K to be a multiple of 16; got %" PRId64, weights->cols);

  const bool is_row = q->direction == BQ_ROW;
  const bq_geometry g =
      bq_geometry_of(recipe, q, is_row ? count : weights->cols, is_row ? weights->cols : count);
  const int64_t alignment = experts > 1 ? BQ_MEMBER_ALIGNMENT : 1;
  *lines = (bq_lines){*recipe, *q, g, bq_round_up(g.data_bytes, alignment),
                      bq_round_up(bq_scale_count(&g) * bq_scale_bytes(recipe), alignment)};
  const int64_t data_bytes = experts * lines->data_stride,
                scales_bytes = experts * lines->scales_stride;
  BQ_REQUIRE(q->data_bytes >= data_bytes && q->scales_bytes >= scales_bytes,
             "%s->data_bytes is %" PRId64 " and scales_bytes %" PRId64 "; this shape needs %" PRId64
             " and %" PRId64,
             name, q->data_bytes, q->scales_bytes, data_bytes, scales_bytes);
  bq_add_buffer(buffers, "data", q->data, data_bytes, 1, written);
  bq_add_buffer(buffers, "scales", q->scales, scales_bytes, bq_scale_bytes(recipe), written);
  bq_add_buffer(buffers, "tensor_scale", q->tensor_scale,
                4 * experts * bq_tensor_scale_count(recipe, count), 4, written);
  return BQ_OK;
}

bq_status bq_prepacked_size(const bq_prepacked *given, int64_t *data_bytes) {
  bq_weights weights = {0};
  BQ_TRY(read_description(given, &weights));
  BQ_REQUIRE(data_bytes, "data_bytes is null");
  return prepacked_size(&weights, data_bytes);
}

// Either direction of prepacking. The unpacked side is `int4` if `is_int4`, and else `q`.
static bq_status rearrange(const bq_context *given_context, const bq_op *op,
                           const bq_prepacked *given, bool is_int4, const bq_quantized *q,
                           const bq_int4_weights *int4) {
  const bool unpacks = op == &bq_op_unprepack;
  bq_prepack_job job = {0};
  const bq_prepacked *w = &job.weights.prepacked;
  bq_context context;
  bq_buffers buffers;
  buffers.count = 0;
  BQ_TRY(bq_read_context(given_context, &context));
  BQ_TRY(read_weights(&context, given, !unpacks, &job.weights, &buffers));
  BQ_REQUIRE(job.weights.is_int4 == is_int4,
             "weights->recipe must be null exactly for int4 weights");
  if (is_int4) {
    bq_int4_job source;
    BQ_TRY(bq_read_int4_weights(int4, unpacks, &source, &buffers));
    job.int4 = source.weights;
    BQ_REQUIRE(job.int4.rows == w->rows && job.int4.cols == w->cols &&
                   job.int4.group_size == w->group_size,
               "int4 and weights must have the same rows, cols and group_size");
  } else {
    BQ_TRY(read_lines("q", &job.weights.recipe, q, w->experts, w->rows, w, unpacks, &job.lines,
                      &buffers));
  }
  return bq_dispatch(&context, &(bq_call){.op = op, .job = &job}, &buffers);
}

bq_status bq_prepack(const bq_context *context, const bq_quantized *q,
                     const bq_prepacked *weights) {
  return rearrange(context, &bq_op_prepack, weights, false, q, NULL);
}

bq_status bq_unprepack(const bq_context *context, const bq_prepacked *weights,
                       const bq_quantized *q) {
  return rearrange(context, &bq_op_unprepack, weights, false, q, NULL);
}

bq_status bq_prepack_int4(const bq_context *context, const bq_int4_weights *int4,
                          const bq_prepacked *weights) {
  return rearrange(context, &bq_op_prepack, weights, true, NULL, int4);
}

bq_status bq_unprepack_int4(const bq_context *context, const bq_prepacked *weights,
                            const bq_int4_weights *int4) {
  return rearrange(context, &bq_op_unprepack, weights, true, NULL, int4);
}

static bq_status default_recipe(const bq_context *context, int32_t *recipe) {
  *recipe = BQ_MATMUL_I16;
  if (context->backend == BQ_CPU && !context->card) return BQ_OK;
  bq_card card;
  BQ_TRY(bq_card_of(context, &card));
  *recipe = bq_recipe_of_card(&card);
  return BQ_OK;
}

int32_t bq_default_matmul_recipe(const bq_context *given) {
  bq_context context;
  int32_t recipe;
  return bq_read_context(given, &context) || default_recipe(&context, &recipe) ? -1 : recipe;
}

static bq_status read_x(const bq_matmul_args *args, bq_matmul_job *job, bq_buffers *buffers) {
  const bq_prepacked *w = &job->weights.prepacked;
  job->is_x_quantized = args->x_quantized;
  BQ_REQUIRE(!args->x == job->is_x_quantized && !args->x_recipe == !job->is_x_quantized,
             "expected either x, or both x_recipe and x_quantized");
  if (job->is_x_quantized) {
    bq_recipe recipe;
    BQ_TRY(bq_check_shape(job->out.rows, w->cols));
    BQ_TRY(bq_read_recipe(args->x_recipe, &recipe));
    job->x = (bq_matrix){.dtype = BQ_BFLOAT16, .rows = job->out.rows, .cols = w->cols};
    return read_lines("x_quantized", &recipe, args->x_quantized, 1, job->out.rows, w, false,
                      &job->x_lines, buffers);
  }
  BQ_TRY(bq_read_matrix("x", args->x, &job->x, false, buffers));
  BQ_REQUIRE(job->x.rows == job->out.rows && job->x.cols == w->cols,
             "x is %" PRId64 " x %" PRId64 "; expected out->rows x weights->cols, %" PRId64
             " x %" PRId64,
             job->x.rows, job->x.cols, job->out.rows, w->cols);
  BQ_REQUIRE(!w->hadamard,
             "the weights have a Hadamard transform, so x must be quantized with the same signs");
  return BQ_OK;
}

static bq_status read_bias(const bq_matrix *given, bq_matmul_job *job, bq_buffers *buffers) {
  const bq_prepacked *w = &job->weights.prepacked;
  BQ_TRY(bq_read_matrix("bias", given, &job->bias, false, buffers));
  BQ_REQUIRE(job->bias.cols == w->rows && (job->bias.rows == 1 || job->bias.rows == w->experts),
             "bias is %" PRId64 " x %" PRId64 "; expected %" PRId64
             " columns, and one row or one for each expert",
             job->bias.rows, job->bias.cols, w->rows);
  return BQ_OK;
}

static bq_status read_group_rows(const bq_matmul_args *args, bq_matmul_job *job,
                                 bq_buffers *buffers) {
  const int32_t experts = job->weights.prepacked.experts, dtype = args->group_rows_dtype;
  BQ_TRY(bq_require_range("cumulative", args->cumulative, 0, 1));
  BQ_REQUIRE(args->group_rows || experts <= 1, "group_rows is null, but there are %d experts",
             experts);
  job->is_grouped = args->group_rows || !experts;
  if (!args->group_rows) return BQ_OK;
  BQ_REQUIRE(dtype == BQ_INT32 || dtype == BQ_INT64,
             "group_rows_dtype is %d; expected BQ_INT32 or BQ_INT64", dtype);
  job->group_rows = args->group_rows;
  job->group_rows_dtype = dtype;
  job->cumulative = args->cumulative;
  bq_add_buffer(buffers, "group_rows", args->group_rows, (int64_t)experts * bq_dtype_bytes(dtype),
                bq_dtype_bytes(dtype), false);
  return job->weights.prepacked.backend == BQ_CPU ? bq_check_group_rows(job) : BQ_OK;
}

// Reads all but the workspace.
static bq_status read_product(const bq_context *given_context, const bq_matmul_args *given,
                              bq_context *context, bq_matmul_args *args, bq_matmul_job *job,
                              bq_buffers *buffers) {
  buffers->count = 0;
  BQ_TRY(bq_read_context(given_context, context));
  BQ_TRY(
      bq_read_struct("args", given, args, sizeof *args, BQ_SIZE_THROUGH(bq_matmul_args, planned)));
  BQ_TRY(bq_require_range("recipe", args->recipe, 0, BQ_MATMUL_SM100_MX));
  BQ_TRY(read_weights(context, args->weights, false, &job->weights, buffers));
  BQ_TRY(bq_read_matrix("out", args->out, &job->out, true, buffers));
  BQ_TRY(bq_require_range("out->rows", job->out.rows, 0, BQ_MAX_MATMUL_SIZE));
  BQ_REQUIRE(job->out.cols == job->weights.prepacked.rows,
             "out->cols is %" PRId64 "; expected weights->rows, %" PRId64, job->out.cols,
             job->weights.prepacked.rows);
  BQ_TRY(read_x(args, job, buffers));
  if (args->bias) BQ_TRY(read_bias(args->bias, job, buffers));
  BQ_TRY(read_group_rows(args, job, buffers));
  job->planned = args->planned;
  job->recipe = args->recipe;
  return job->recipe ? BQ_OK : default_recipe(context, &job->recipe);
}

// The size includes room to align the workspace's start.
static int64_t workspace_size(const bq_matmul_job *job) {
  int64_t bytes = 0;
  if (job->weights.prepacked.backend != BQ_CPU) {
    bytes = bq_gpu_matmul_workspace_size(job);
  } else if (bq_is_integer_product(job)) {
    bytes = bq_integer_workspace_size(job);
  }
  return bytes ? bytes + BQ_PRODUCT_ALIGNMENT : 0;
}

int64_t bq_matmul_workspace_size(const bq_context *given_context, const bq_matmul_args *given) {
  bq_context context;
  bq_matmul_args args;
  bq_matmul_job job = {0};
  bq_buffers buffers;
  return read_product(given_context, given, &context, &args, &job, &buffers) ? -1
                                                                             : workspace_size(&job);
}

bq_status bq_matmul(const bq_context *given_context, const bq_matmul_args *given) {
  bq_context context;
  bq_matmul_args args;
  bq_matmul_job job = {0};
  bq_matmul_launch launch;
  bq_buffers buffers;
  BQ_TRY(read_product(given_context, given, &context, &args, &job, &buffers));
  const int64_t needed = workspace_size(&job);
  BQ_REQUIRE(args.workspace_bytes >= needed,
             "workspace_bytes is %" PRId64 "; bq_matmul_workspace_size gives %" PRId64,
             args.workspace_bytes, needed);
  bq_add_buffer(&buffers, "workspace", args.workspace, needed, 1, true);
  if (args.workspace && needed)
    job.workspace =
        (uint8_t *)args.workspace + (-(uintptr_t)args.workspace & (BQ_PRODUCT_ALIGNMENT - 1));
  return bq_dispatch(
      &context,
      &(bq_call){.op = &bq_op_matmul, .job = &job, .wanted_plan = args.plan, .plan = &launch},
      &buffers);
}
