// The entry points of quantization: validate into a job, then dispatch.
#include <inttypes.h>

#include "api/check_operands.h"
#include "core/status.h"
#include "gpu/plan/plan.h"

static bq_status quantize(const bq_context *context, const bq_recipe *recipe, const bq_matrix *x,
                          const bq_groups *groups, const bq_options *options,
                          const bq_quantized *first, const bq_quantized *second) {
  bq_cast_job job = {0};
  bq_buffers buffers;
  buffers.count = 0;
  BQ_TRY(bq_read_recipe(recipe, &job.recipe));
  BQ_TRY(bq_read_matrix("x", x, &job.x, job.decodes, &buffers));
  if (groups) BQ_TRY(bq_read_groups(groups, &job, &buffers));
  BQ_TRY(bq_read_outputs(first, second, options, &job, &buffers));
  // The resident kernel writes more of the workspace than has been listed.
  if (bq_fits_resident_kernel(&job)) {
    const int64_t listed = bq_workspace_bytes(0);
    bq_add_buffer(&buffers, "workspace", (void *)((uintptr_t)job.options.workspace + listed),
                  BQ_AMAX_SLOTS_BYTES - listed, 4, true);
  }
  bq_resolved_plan plan;
  bq_call call = {
      .op = &bq_op_quantize, .job = &job, .wanted_plan = job.options.plan, .plan = &plan};
  return bq_dispatch(context, &call, &buffers);
}

bq_status bq_quantize(const bq_context *context, const bq_recipe *recipe, const bq_matrix *x,
                      const bq_options *options, const bq_quantized *first,
                      const bq_quantized *second) {
  return quantize(context, recipe, x, NULL, options, first, second);
}

bq_status bq_quantize_grouped(const bq_context *context, const bq_recipe *recipe,
                              const bq_matrix *x, const bq_groups *groups,
                              const bq_options *options, const bq_quantized *first,
                              const bq_quantized *second) {
  BQ_REQUIRE(groups, "groups is null");
  return quantize(context, recipe, x, groups, options, first, second);
}

static bq_status dequantize(const bq_context *context, const bq_recipe *recipe,
                            const bq_quantized *q, const bq_groups *groups,
                            const bq_options *options, const bq_matrix *x) {
  bq_cast_job job = {.decodes = true};
  bq_buffers buffers;
  buffers.count = 0;
  BQ_TRY(bq_read_recipe(recipe, &job.recipe));
  BQ_TRY(bq_read_matrix("x", x, &job.x, job.decodes, &buffers));
  if (groups) BQ_TRY(bq_read_groups(groups, &job, &buffers));
  BQ_TRY(bq_read_quantized(q, &job));
  BQ_TRY(bq_add_quantized_buffers(&job, 0, &buffers));
  if (groups) BQ_TRY(bq_read_options(options, &job, &buffers));
  return bq_dispatch(context, &(bq_call){.op = &bq_op_dequantize, .job = &job}, &buffers);
}

bq_status bq_dequantize(const bq_context *context, const bq_recipe *recipe, const bq_quantized *q,
                        const bq_matrix *x) {
  return dequantize(context, recipe, q, NULL, NULL, x);
}

bq_status bq_dequantize_grouped(const bq_context *context, const bq_recipe *recipe,
                                const bq_quantized *q, const bq_groups *groups,
                                const bq_options *options, const bq_matrix *x) {
  BQ_REQUIRE(groups, "groups is null");
  return dequantize(context, recipe, q, groups, options, x);
}

// Names what the job has that bq_fake_quantize does not take, or returns null.
static const char *beyond_fake_quantize(const bq_cast_job *job) {
  if (job->quantized[0].direction != BQ_ROW) return "a direction other than BQ_ROW";
  if (job->quantized[0].hadamard) return "a Hadamard transform";
  if (job->recipe.square) return "square blocks";
  if (job->recipe.per_line) return "a tensor scale for each line";
  if (job->options.noop) return "a noop flag";
  return job->options.plan ? "a plan" : NULL;
}

bq_status bq_fake_quantize(const bq_context *context, const bq_recipe *recipe, const bq_matrix *x,
                           const bq_options *options, const bq_quantized *q, const bq_matrix *y) {
  bq_cast_job job = {0};
  bq_buffers buffers;
  buffers.count = 0;
  BQ_TRY(bq_read_recipe(recipe, &job.recipe));
  BQ_TRY(bq_read_matrix("x", x, &job.x, false, &buffers));
  BQ_TRY(bq_read_matrix("y", y, &job.rounded, true, &buffers));
  BQ_REQUIRE(job.rounded.rows == job.x.rows && job.rounded.cols == job.x.cols,
             "y is %" PRId64 " x %" PRId64 "; expected x's shape, %" PRId64 " x %" PRId64,
             job.rounded.rows, job.rounded.cols, job.x.rows, job.x.cols);
  BQ_REQUIRE(job.rounded.dtype == job.x.dtype, "y->dtype is %d; expected x's, which is %d",
             job.rounded.dtype, job.x.dtype);
  BQ_TRY(bq_read_quantized(q, &job));
  BQ_TRY(bq_check_scale_inputs(&job, 0, &buffers));
  BQ_TRY(bq_read_options(options, &job, &buffers));
  const char *beyond = beyond_fake_quantize(&job);
  BQ_REQUIRE(!beyond, "bq_fake_quantize does not take %s; call bq_quantize and bq_dequantize",
             beyond);
  // No check has seen these, so no kernel may.
  job.quantized[0].data = job.quantized[0].scales = job.quantized[0].tensor_scale = NULL;
  return bq_dispatch(context, &(bq_call){.op = &bq_op_fake_quantize, .job = &job}, &buffers);
}

bq_status bq_amax(const bq_context *context, const bq_matrix *x, const bq_quantized *q,
                  float *amax) {
  static const bq_quantized untransformed = {.size = sizeof untransformed};
  bq_cast_job job = {.amax = amax};
  bq_buffers buffers;
  buffers.count = 0;
  BQ_TRY(bq_read_matrix("x", x, &job.x, job.decodes, &buffers));
  BQ_TRY(bq_read_quantized(q ? q : &untransformed, &job));
  bq_add_buffer(&buffers, "amax", amax, 4, 4, true);
  bq_resolved_plan plan;
  return bq_dispatch(context, &(bq_call){.op = &bq_op_amax, .job = &job, .plan = &plan}, &buffers);
}

bq_status bq_convert_scales(const bq_context *context, const bq_recipe *recipe, int64_t rows,
                            int64_t cols, const bq_quantized *from, const bq_quantized *to) {
  bq_cast_job job = {.x = {.rows = rows, .cols = cols}};
  bq_buffers buffers;
  buffers.count = 0;
  BQ_TRY(bq_read_recipe(recipe, &job.recipe));
  BQ_TRY(bq_check_shape(rows, cols));
  BQ_TRY(bq_read_quantized(from, &job));
  BQ_TRY(bq_read_quantized(to, &job));
  BQ_REQUIRE(job.quantized[0].direction == job.quantized[1].direction,
             "the directions are %d and %d; converting scales keeps the direction",
             job.quantized[0].direction, job.quantized[1].direction);
  BQ_TRY(bq_add_scales_buffer(&job, 0, false, &buffers));
  BQ_TRY(bq_add_scales_buffer(&job, 1, true, &buffers));
  return bq_dispatch(context, &(bq_call){.op = &bq_op_convert_scales, .job = &job}, &buffers);
}
