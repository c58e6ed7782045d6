// The sequences of launches behind quantize and amax.
#include "gpu/casts/launchers.h"

#include "gpu/casts/tile/scheduler.cuh"

namespace bq {
namespace {

bq_status clear_amaxes(const bq_context &context, float *amaxes, int count) {
  return check_cuda(cudaMemsetAsync(amaxes, 0, count * sizeof(float), stream_of(context)),
                    "clearing an amax");
}

// This is no memset, since the amaxes are an output, which a call may have to leave alone.
__global__ void clear_line_amaxes_kernel(const __grid_constant__ bq_cast_job job) {
  if (bq_is_noop(&job.options) || sizes_were_refused(job)) return;
  const bq_quantized &q = job.quantized[blockIdx.y];
  const int64_t count = bq_entry_count(&job, q.direction == BQ_ROW);
  for (int64_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x)
    q.tensor_scale[i] = 0.0f;
}

}  // namespace

bq_status check_pitch(const char *name, const bq_matrix &matrix) {
  const int element_bytes = bq_dtype_bytes(matrix.dtype);
  BQ_REQUIRE(matrix.pitch % element_bytes == 0,
             "%s->pitch is %lld; on a GPU it must be a multiple of %d", name,
             static_cast<long long>(matrix.pitch), element_bytes);
  return BQ_OK;
}

bq_status set_up_cast(const bq_context &context, const bq_cast_job &job, float *(&targets)[2]) {
  for (int output = 0; output < 2; output++)
    targets[output] = bq_needs_amax(&job, output) ? bq_measured_amax(&job, 0, output) : nullptr;
  if (job.grouped) BQ_TRY(set_up_group(context, job));
  if (job.recipe.per_line) {
    for (int output = 0; output < job.quantized_count; output++)
      targets[output] = job.quantized[output].tensor_scale;
    const dim3 grid(card(context.device).multiprocessors, job.quantized_count);
    return launch(clear_line_amaxes_kernel, context, grid, BQ_ROW_THREADS, job);
  }
  if (job.grouped || !(targets[0] || targets[1])) return BQ_OK;
  return clear_amaxes(context, bq_measured_amax(&job, 0, 0), 2);
}

bool fits_row_kernel(const void *job) { return bq_fits_row_kernel(&cast_job_of(job)); }

bq_status run_quantize(const bq_call *call) {
  const bq_context &context = call->context;
  const bq_cast_job &job = cast_job_of(call->job);
  BQ_TRY(check_pitch("x", job.x));
  const bq_resolved_plan &resolved = plan_of(call);
  const int32_t kernel = resolved.plan.kernel;
  if (job.recipe.per_line && kernel == BQ_PLAN_ROWS) return quantize_lines(context, job);
  // A stream that has only some of the SMs refuses this launch, and then gets the row kernel.
  if (kernel == BQ_PLAN_RESIDENT && quantize_resident(context, job, resolved.resident) == BQ_OK)
    return BQ_OK;
  float *targets[2];
  BQ_TRY(set_up_cast(context, job, targets));
  if (targets[0] || targets[1]) {
    BQ_TRY(bq_amax_needs_tiles(&job) ? amax_tiles(context, job, resolved, targets[0], targets[1])
                                     : amax_rows(context, job, targets[0], targets[1]));
  }
  if (kernel == BQ_PLAN_TILES) return quantize_tiles(context, job, resolved);
  return kernel == BQ_PLAN_DIRECT ? quantize_direct(context, job, resolved.direct)
                                  : quantize_rows(context, job);
}

bool is_untransformed(const void *job) { return !cast_job_of(job).quantized[0].hadamard; }

bq_status run_amax_rows(const bq_call *call) {
  const bq_cast_job &job = cast_job_of(call->job);
  BQ_TRY(check_pitch("x", job.x));
  BQ_TRY(clear_amaxes(call->context, job.amax, 1));
  return amax_rows(call->context, job, job.amax, nullptr);
}

bq_status run_amax_tiles(const bq_call *call) {
  const bq_cast_job &job = cast_job_of(call->job);
  BQ_TRY(check_pitch("x", job.x));
  BQ_TRY(clear_amaxes(call->context, job.amax, 1));
  return amax_tiles(call->context, job, plan_of(call), job.amax, nullptr);
}

}  // namespace bq
