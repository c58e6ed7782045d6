#include "gpu/casts/amax/rows.cuh"
#include "gpu/casts/launchers.h"

namespace bq {
namespace {

template <int kDtype>
__global__ void __launch_bounds__(BQ_ROW_THREADS)
    amax_rows_kernel(const __grid_constant__ AmaxArguments arguments) {
  amax_runs<kDtype, BQ_AMAX_RUNS_PER_THREAD>(arguments, NoPrologue());
}

}  // namespace

bq_status amax_rows(const bq_context &context, const bq_cast_job &job, float *first,
                    float *second) {
  bq_matrix x = job.x;
  // Treat adjacent rows as one long row, so that only its last run is partial.
  if (x.pitch == x.cols * bq_dtype_bytes(x.dtype)) {
    x.cols *= x.rows;
    x.rows = 1;
    x.pitch = 0;
  }
  const AmaxArguments arguments = amax_arguments(x, job.options, first, second);
  const dim3 grid = amax_grid(context, arguments, BQ_AMAX_RUNS_PER_THREAD);
  return with_dtype(x.dtype, [&](auto dtype) {
    return launch(amax_rows_kernel<decltype(dtype)::value>, context, grid, BQ_ROW_THREADS,
                  arguments);
  });
}

}  // namespace bq
