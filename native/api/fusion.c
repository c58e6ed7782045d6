// The entry points of transposes and fused calls: validate into a job, then dispatch.
#include <inttypes.h>

#include "api/check_expression.h"
#include "api/check_operands.h"
#include "core/status.h"
#include "gpu/plan/plan.h"

static bq_status add_output_buffer(const char *name, void *start, int64_t has, int64_t count,
                                   int32_t element_bytes, bq_buffers *buffers) {
  const int64_t needs = count * element_bytes;
  BQ_REQUIRE(has >= needs, "%s has %" PRId64 " bytes; expected at least %" PRId64, name, has,
             needs);
  bq_add_buffer(buffers, name, start, needs, element_bytes, true);
  return BQ_OK;
}

static bq_status read_axes(const int32_t *axes, int32_t rank, int32_t *order) {
  uint32_t seen = 0;
  for (int i = 0; i < rank; i++) {
    order[i] = axes ? axes[i] : rank - 1 - i;
    BQ_TRY(bq_require_range("an entry of axes", order[i], 0, rank - 1));
    BQ_REQUIRE(!(seen >> order[i] & 1), "axes names %d twice; expected each axis once", order[i]);
    seen |= 1u << order[i];
  }
  return BQ_OK;
}

// Finishes the job of a plain or a fused transpose, and dispatches it.
static bq_status transpose(const bq_context *context, bq_call call, const bq_expression *x,
                           const int32_t *axes, int64_t out_bytes, bq_transpose_job *job,
                           bq_buffers *buffers) {
  int32_t order[BQ_MAX_AXES];
  BQ_TRY(read_axes(axes, x->rank, order));
  bq_merge_axes(x, order, false, &job->sources);
  BQ_TRY(add_output_buffer("out", job->out, out_bytes, job->sources.elements, job->element_bytes,
                           buffers));
  bq_resolved_plan plan;
  call.job = job;
  call.plan = &plan;
  return bq_dispatch(context, &call, buffers);
}

bq_status bq_transpose(const bq_context *context, const bq_array *given, const int32_t axes[],
                       void *out, int64_t out_bytes, const bq_plan *plan) {
  bq_array array;
  int64_t elements;
  BQ_TRY(bq_read_struct("x", given, &array, sizeof array, BQ_SIZE_THROUGH(bq_array, strides)));
  const int32_t bytes = array.element_bytes;
  BQ_REQUIRE(bytes == 1 || bytes == 2 || bytes == 4 || bytes == 8,
             "x->element_bytes is %d; expected 1, 2, 4 or 8", bytes);
  BQ_TRY(bq_count_elements(array.rank, array.shape, &elements));
  bq_expression x = {.rank = array.rank, .input_count = 1, .inputs = {{.data = array.data}}};
  memcpy(x.shape, array.shape, sizeof x.shape);
  memcpy(x.inputs[0].strides, array.strides, sizeof array.strides);
  bq_buffers buffers;
  buffers.count = 0;
  BQ_TRY(bq_add_input_buffer("x", &x, &x.inputs[0], bytes, &buffers));
  bq_transpose_job job = {.element_bytes = bytes, .out = out};
  const bq_call call = {.op = &bq_op_transpose, .wanted_plan = plan};
  return transpose(context, call, &x, axes, out_bytes, &job, &buffers);
}

static bq_status transpose_fused(const bq_context *context, const bq_expression *given,
                                 const int32_t *axes, void *out, int64_t out_bytes,
                                 const bq_plan *plan, bool prepares) {
  bq_expression x;
  bq_program program;
  int64_t elements;
  bq_buffers buffers;
  buffers.count = 0;
  BQ_TRY(bq_read_expression(given, &x, &elements));
  BQ_TRY(bq_read_program(&x, &program));
  BQ_TRY(bq_add_input_buffers(&x, &buffers));
  bq_transpose_job job = {
      .element_bytes = bq_dtype_bytes(x.dtype), .dtype = x.dtype, .out = out, .program = &program};
  const bq_call call = {.op = &bq_op_transpose_fused, .wanted_plan = plan, .prepares = prepares};
  return transpose(context, call, &x, axes, out_bytes, &job, &buffers);
}

bq_status bq_transpose_fused(const bq_context *context, const bq_expression *x,
                             const int32_t axes[], void *out, int64_t out_bytes,
                             const bq_plan *plan) {
  return transpose_fused(context, x, axes, out, out_bytes, plan, false);
}

bq_status bq_prepare_transpose_fused(const bq_context *context, const bq_expression *x,
                                     const int32_t axes[], void *out, int64_t out_bytes,
                                     const bq_plan *plan) {
  return transpose_fused(context, x, axes, out, out_bytes, plan, true);
}

// Reads the expression as the matrix or group that it stands for.
static bq_status read_shapes(const bq_expression *given, const bq_groups *groups, bool with_dbias,
                             bq_expression *x, bq_cast_job *cast, bq_buffers *buffers) {
  int64_t elements, rows = 1;
  BQ_TRY(bq_read_expression(given, x, &elements));
  BQ_REQUIRE(x->rank, "x has no axes; expected at least one");
  for (int axis = 0; axis < x->rank - 1; axis++) rows *= x->shape[axis];
  const int64_t cols = x->shape[x->rank - 1];
  cast->x =
      (bq_matrix){sizeof cast->x, x->dtype, NULL, rows, cols, cols * bq_dtype_bytes(x->dtype)};
  if (groups) BQ_TRY(bq_read_groups(groups, cast, buffers));
  BQ_REQUIRE(!with_dbias || !cast->groups.col_sizes,
             "dbias needs members of one width, but groups->col_sizes is set");
  return BQ_OK;
}

// Returns the size of the workspace. dbias's band sums follow the workspace of an unfused call,
// from the next multiple of 16 bytes.
static int64_t workspace_bytes(const bq_cast_job *cast, bool with_dbias) {
  const int64_t sums = with_dbias ? bq_band_capacity(cast) * bq_dbias_width(cast) : 0;
  return bq_workspace_bytes(cast->groups.members) + (with_dbias ? 8 + bq_round_up(4 * sums, 8) : 0);
}

bq_status bq_fused_workspace_size(const bq_expression *given, const bq_groups *groups,
                                  int32_t with_dbias, int64_t *bytes) {
  bq_expression x;
  bq_cast_job cast = {0};
  bq_buffers unused;
  unused.count = 0;
  BQ_REQUIRE(bytes, "bytes is null");
  BQ_TRY(bq_require_range("with_dbias", with_dbias, 0, 1));
  BQ_TRY(read_shapes(given, groups, with_dbias, &x, &cast, &unused));
  *bytes = workspace_bytes(&cast, with_dbias);
  return BQ_OK;
}

// Checks the unquantized result, dbias and its workspace. The options must have been read.
static bq_status add_output_buffers(const bq_fused_outputs *outputs, bq_fused_job *job,
                                    bq_buffers *buffers) {
  bq_cast_job *cast = &job->cast;
  cast->x.data = outputs->result;
  job->dbias = outputs->dbias;
  if (outputs->result) {
    BQ_TRY(add_output_buffer("result", outputs->result, outputs->result_bytes,
                             job->sources.elements, bq_dtype_bytes(cast->x.dtype), buffers));
  }
  if (!outputs->dbias) return BQ_OK;
  const int64_t sums = (cast->grouped ? cast->groups.members : 1) * bq_dbias_width(cast);
  BQ_TRY(add_output_buffer("dbias", outputs->dbias, outputs->dbias_bytes, sums, 4, buffers));
  const int64_t plain = workspace_bytes(cast, false), needed = workspace_bytes(cast, true);
  const uintptr_t start = (uintptr_t)cast->options.workspace;
  BQ_REQUIRE(start && start % 8 == 0 && cast->options.workspace_bytes >= needed,
             "workspace has %" PRId64 " bytes at %p; with dbias, expected %" PRId64
             ", aligned to 8",
             cast->options.workspace_bytes, cast->options.workspace, needed);
  bq_add_buffer(buffers, "workspace", (void *)(start + plain), needed - plain, 8, true);
  job->band_sums = (float *)((start + plain + 15) & -(uintptr_t)16);
  return BQ_OK;
}

static bq_status quantize_fused(const bq_context *context, const bq_recipe *recipe,
                                const bq_expression *given, const bq_groups *groups,
                                const bq_options *options, const bq_quantized *first,
                                const bq_quantized *second, const bq_fused_outputs *given_outputs,
                                const bq_plan *wanted, bool prepares) {
  static const int32_t in_order[BQ_MAX_AXES] = {0, 1, 2, 3, 4, 5};
  bq_expression x;
  bq_program program;
  bq_fused_job job = {.program = &program};
  bq_fused_outputs outputs = {0};
  bq_buffers buffers;
  buffers.count = 0;
  if (given_outputs) {
    BQ_TRY(bq_read_struct("outputs", given_outputs, &outputs, sizeof outputs,
                          BQ_SIZE_THROUGH(bq_fused_outputs, dbias_bytes)));
  }
  BQ_TRY(bq_read_recipe(recipe, &job.cast.recipe));
  BQ_TRY(read_shapes(given, groups, outputs.dbias != NULL, &x, &job.cast, &buffers));
  BQ_TRY(bq_read_program(&x, &program));
  BQ_TRY(bq_add_input_buffers(&x, &buffers));
  bq_merge_axes(&x, in_order, true, &job.sources);
  BQ_TRY(bq_read_outputs(first, second, options, &job.cast, &buffers));
  BQ_TRY(add_output_buffers(&outputs, &job, &buffers));
  const bq_plan *in_options = job.cast.options.plan;
  BQ_REQUIRE(!wanted || !in_options || wanted == in_options,
             "plan and options->plan are two plans; expected only one");
  bq_resolved_plan plan;
  bq_call call = {.op = &bq_op_quantize_fused,
                  .job = &job,
                  .wanted_plan = wanted ? wanted : in_options,
                  .plan = &plan,
                  .prepares = prepares};
  return bq_dispatch(context, &call, &buffers);
}

bq_status bq_quantize_fused(const bq_context *context, const bq_recipe *recipe,
                            const bq_expression *x, const bq_groups *groups,
                            const bq_options *options, const bq_quantized *first,
                            const bq_quantized *second, const bq_fused_outputs *outputs,
                            const bq_plan *plan) {
  return quantize_fused(context, recipe, x, groups, options, first, second, outputs, plan, false);
}

bq_status bq_prepare_quantize_fused(const bq_context *context, const bq_recipe *recipe,
                                    const bq_expression *x, const bq_groups *groups,
                                    const bq_options *options, const bq_quantized *first,
                                    const bq_quantized *second, const bq_fused_outputs *outputs,
                                    const bq_plan *plan) {
  return quantize_fused(context, recipe, x, groups, options, first, second, outputs, plan, true);
}
