// The amax of a matrix, straight from global memory.
#pragma once

#include "core/cast_job.h"
#include "gpu/common/fast_divmod.cuh"
#include "gpu/common/fragment.cuh"
#include "gpu/plan/config.h"

#ifndef __CUDACC_RTC__
#include "gpu/runtime/launch.h"
#endif

namespace bq {

struct AmaxArguments {
  bq_matrix x;
  bq_options options;
  FastDivmod by_runs_per_row;
  int64_t runs;
  bool aligned;
  float *targets[2];
};

template <int kDtype, int kRuns, class Source>
BQ_DEVICE void amax_runs(const AmaxArguments &arguments, [[maybe_unused]] const Source &from) {
  constexpr int kThreads = BQ_ROW_THREADS;
  const bq_matrix &x = arguments.x;
  if (bq_is_noop(&arguments.options)) return;

  uint32_t amax = 0;
  for (int64_t first = int64_t{blockIdx.x} * kRuns * kThreads; first < arguments.runs;
       first += int64_t{gridDim.x} * kRuns * kThreads) {
    Fragment<kDtype> runs[kRuns];
    [[maybe_unused]] typename Source::Loaded loaded[kRuns];
    int counts[kRuns];
#pragma unroll
    for (int i = 0; i < kRuns; i++) {
      const auto [row, run] = arguments.by_runs_per_row(first + i * kThreads + threadIdx.x);
      counts[i] = row < x.rows ? bq_min(x.cols - run * BQ_RUN, BQ_RUN) : 0;
      if constexpr (Source::kIsFused) {
        from.load(loaded[i], row, run * BQ_RUN, counts[i], counts[i]);
      } else {
        const char *source = static_cast<const char *>(x.data) + row * x.pitch;
        runs[i].load(source + run * sizeof runs[i], counts[i], arguments.aligned);
      }
    }
    if constexpr (Source::kIsFused) {
#pragma unroll
      for (int i = 0; i < kRuns; i++) from.finish(loaded[i], counts[i], runs[i], nullptr);
    }
#pragma unroll
    for (const Fragment<kDtype> &run : runs) amax = max(amax, run.template amax<false>());
  }

  __shared__ uint32_t of_warps[kThreads / 32];
  amax = __reduce_max_sync(kFullMask, amax);
  if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = amax;
  __syncthreads();
  if (threadIdx.x < 2 && arguments.targets[threadIdx.x]) {
    for (const uint32_t other : of_warps) amax = max(amax, other);
    atomicMax(reinterpret_cast<uint32_t *>(arguments.targets[threadIdx.x]), amax);
  }
}

#ifndef __CUDACC_RTC__
inline AmaxArguments amax_arguments(const bq_matrix &x, const bq_options &options, float *first,
                                    float *second) {
  const int64_t runs_per_row = bq_ceil_div(x.cols, BQ_RUN);
  return {x,
          options,
          FastDivmod(runs_per_row),
          x.rows * runs_per_row,
          is_aligned(x.data, x.pitch, 16),
          {first, second}};
}

// Caps the grid, because each CTA ends with an atomic operation on the one result.
inline dim3 amax_grid(const bq_context &context, const AmaxArguments &arguments,
                      int runs_per_thread) {
  return strided_grid(bq_min(bq_ceil_div(arguments.runs, runs_per_thread * BQ_ROW_THREADS),
                             BQ_AMAX_CTAS_PER_SM * card(context.device).multiprocessors));
}
#endif

}  // namespace bq
