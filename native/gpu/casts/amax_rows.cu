#include "gpu/casts/amax_rows.cuh"
#include "gpu/casts/launchers.h"

namespace bq {
namespace {

template <int kDtype>
__global__ void __launch_bounds__(RowTuning::kThreads)
    measure_rows_kernel(const __grid_constant__ MeasureArguments arguments) {
  measure_runs<kDtype, RowTuning::kAmaxRunsPerThread>(arguments, Stored());
}

}  // namespace

bq_status measure_rows(const bq_context &context, const bq_job &job, float *first, float *second) {
  bq_matrix x = job.x;
  // Adjacent rows are one long row, which has one tail.
  if (x.pitch == x.cols * bq_dtype_bytes(x.dtype)) x.cols *= x.rows, x.rows = 1, x.pitch = 0;
  const MeasureArguments arguments = measure_arguments(x, job.options, first, second);
  const dim3 grid = measure_grid(context, arguments, RowTuning::kAmaxRunsPerThread);
  return with_dtype(x.dtype, [&](auto dtype) {
    return launch(measure_rows_kernel<decltype(dtype)::value>, context, grid, RowTuning::kThreads,
                  arguments);
  });
}

}  // namespace bq
