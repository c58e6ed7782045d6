// The host side of the casts. Everything here enqueues on the context's stream, whose device is
// current.
#pragma once

#include "gpu/plan/plan.h"
#include "gpu/runtime/launch.h"

namespace bq {

inline const bq_cast_job &cast_job_of(const void *job) {
  return *static_cast<const bq_cast_job *>(job);
}
inline const bq_resolved_plan &plan_of(const bq_call *call) {
  return *static_cast<const bq_resolved_plan *>(call->plan);
}

// ---- The functions of the kernel table's rows ----

bq_status run_quantize(const bq_call *call);
template <bq_plan_kernel kKernel>
bool is_planned(const bq_call *call) {
  return plan_of(call).plan.kernel == kKernel;
}
bool fits_row_kernel(const void *job);

bq_status run_amax_rows(const bq_call *call);
bq_status run_amax_tiles(const bq_call *call);
bool is_untransformed(const void *job);

bq_status run_dequantize_rows(const bq_call *call);
bool can_dequantize_rows(const void *job);
bq_status run_dequantize_columns(const bq_call *call);
bool can_dequantize_columns(const void *job);
bq_status run_dequantize_tiles(const bq_call *call);

bq_status run_fake_quantize(const bq_call *call);
bq_status run_convert_scales(const bq_call *call);

// ---- The steps that those are made of ----

// Refuses a matrix whose rows are not aligned to its elements.
bq_status check_pitch(const char *name, const bq_matrix &matrix);

// Fills a group's member table, zeroes its amaxes, and writes its offsets, sizes and status.
bq_status set_up_group(const bq_context &context, const bq_cast_job &job);

// Enqueues what a quantization needs before its amax pass: a group's set-up, and zeroed amaxes.
// Sets where each output's amax goes, or null for an output that needs none.
bq_status set_up_cast(const bq_context &context, const bq_cast_job &job, float *(&targets)[2]);

// These take the maximum of x's amax and each target, which starts as zero. They skip a null
// target. Member i of a group has target + 2 * i, unless each line has its own. The first takes
// none of that, and no transform.
bq_status amax_rows(const bq_context &context, const bq_cast_job &job, float *first, float *second);
bq_status amax_tiles(const bq_context &context, const bq_cast_job &job,
                     const bq_resolved_plan &resolved, float *first, float *second);

bq_status quantize_rows(const bq_context &context, const bq_cast_job &job);
bq_status quantize_lines(const bq_context &context, const bq_cast_job &job);
bq_status quantize_resident(const bq_context &context, const bq_cast_job &job,
                            const bq_resident_shape &shape);
bq_status quantize_direct(const bq_context &context, const bq_cast_job &job,
                          const bq_direct_shape &shape);
bq_status quantize_tiles(const bq_context &context, const bq_cast_job &job,
                         const bq_resolved_plan &resolved);

}  // namespace bq
