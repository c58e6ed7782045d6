// The sequences of launches behind quantize and amax.
#include "gpu/casts/launchers.h"

namespace bq {
namespace {

bq_status clear_amaxes(const bq_context &context, float *amaxes, int count) {
  return check_cuda(cudaMemsetAsync(amaxes, 0, count * sizeof(float), stream_of(context)),
                    "clearing an amax");
}

}  // namespace

bq_status check_pitch(const bq_cast_job &job) {
  const int element_bytes = bq_dtype_bytes(job.x.dtype);
  BQ_REQUIRE(job.x.pitch % element_bytes == 0,
             "x->pitch is %lld; on a GPU it must be a multiple of %d",
             static_cast<long long>(job.x.pitch), element_bytes);
  return BQ_OK;
}

bq_status set_up_cast(const bq_context &context, const bq_cast_job &job, float *(&targets)[2]) {
  for (int output = 0; output < 2; output++)
    targets[output] = bq_needs_amax(&job, output) ? bq_measured_amax(&job, 0, output) : nullptr;
  if (job.grouped) return set_up_group(context, job);
  return targets[0] || targets[1] ? clear_amaxes(context, bq_measured_amax(&job, 0, 0), 2) : BQ_OK;
}

bool fits_row_kernel(const void *job) { return bq_fits_row_kernel(&cast_job_of(job)); }

bool is_planned_for_rows(const bq_call *call) { return plan_of(call).plan.kernel == BQ_PLAN_ROWS; }

bq_status run_quantize(const bq_call *call) {
  const bq_context &context = call->context;
  const bq_cast_job &job = cast_job_of(call->job);
  BQ_TRY(check_pitch(job));
  float *targets[2];
  BQ_TRY(set_up_cast(context, job, targets));
  if (targets[0] || targets[1]) {
    BQ_TRY(bq_amax_needs_tiles(&job)
               ? amax_tiles(context, job, plan_of(call), targets[0], targets[1])
               : amax_rows(context, job, targets[0], targets[1]));
  }
  return is_planned_for_rows(call) ? quantize_rows(context, job)
                                   : quantize_tiles(context, job, plan_of(call));
}

bool is_untransformed(const void *job) { return !cast_job_of(job).quantized[0].hadamard; }

bq_status run_amax_rows(const bq_call *call) {
  const bq_cast_job &job = cast_job_of(call->job);
  BQ_TRY(check_pitch(job));
  BQ_TRY(clear_amaxes(call->context, job.amax, 1));
  return amax_rows(call->context, job, job.amax, nullptr);
}

bq_status run_amax_tiles(const bq_call *call) {
  const bq_cast_job &job = cast_job_of(call->job);
  BQ_TRY(check_pitch(job));
  BQ_TRY(clear_amaxes(call->context, job.amax, 1));
  return amax_tiles(call->context, job, plan_of(call), job.amax, nullptr);
}

}  // namespace bq
