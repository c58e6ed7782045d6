#include "gpu/casts/launchers.h"
#include "gpu/casts/quantize/rows.cuh"

namespace bq {
namespace {

// Only a kernel for 16-bit input and a constant recipe has the registers for more runs.
template <int kDtype, int kPreset, bool kStochastic>
constexpr int kRunsPerThread =
    kStochastic && kDtype != BQ_FLOAT32 && Encoder<kDtype, kPreset>::kIsTuned
        ? BQ_STOCHASTIC_RUNS_PER_THREAD
        : BQ_RUNS_PER_THREAD;

template <int kDtype, int kPreset, bool kStochastic>
__global__ void __launch_bounds__(BQ_ROW_THREADS)
    quantize_rows_kernel(const __grid_constant__ RowArguments arguments) {
  quantize_runs<kDtype, kPreset, kStochastic, kRunsPerThread<kDtype, kPreset, kStochastic>>(
      arguments, NoPrologue());
}

template <int kDtype, int kPreset, bool kStochastic>
bq_status launch_rows(const bq_context &context, const bq_cast_job &job) {
  const RowArguments arguments = row_arguments(job, kRunsPerThread<kDtype, kPreset, kStochastic>);
  return arguments.grid.launch(quantize_rows_kernel<kDtype, kPreset, kStochastic>, context,
                               arguments);
}

}  // namespace

bq_status quantize_rows(const bq_context &context, const bq_cast_job &job) {
  return with_dtype(job.x.dtype, [&](auto dtype) {
    constexpr int kDtype = decltype(dtype)::value;
    const auto stochastic = [&](auto preset) {
      return launch_rows<kDtype, decltype(preset)::value, true>(context, job);
    };
    const auto nearest = [&](auto preset) {
      return launch_rows<kDtype, decltype(preset)::value, false>(context, job);
    };
    const bool is_plain = bq_has_plain_scales(&job.recipe);
    if (job.options.rounding == BQ_STOCHASTIC)
      return is_plain ? with_preset(job.recipe, stochastic) : stochastic(Constant<kAnyChoice>());
    return is_plain ? with_preset<kAnyMxfp4, kAnyNvfp4, kAnyOcp>(job.recipe, nearest)
                    : with_first_fitting<kFourOverSix, kNvfp4Search, kMxfp4Search, kAnyChoice>(
                          job.recipe, nearest);
  });
}

}  // namespace bq
