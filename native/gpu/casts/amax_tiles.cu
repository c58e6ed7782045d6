#include "gpu/casts/amax_tiles.cuh"
#include "gpu/casts/tile/launch.h"

namespace bq {
namespace {

template <int kDtype>
__global__ void __launch_bounds__(TileTuning::kThreads, TileTuning::kBlocksPerMultiprocessor)
    measure_tiles_kernel(const __grid_constant__ TileArguments arguments) {
  measure_each_tile<kDtype>(arguments, Stored());
}

}  // namespace

bq_status measure_tiles(const bq_context &context, const bq_job &job, TileMode mode, float *first,
                        float *second) {
  TileArguments arguments(job);
  arguments.amax_targets[0] = first, arguments.amax_targets[1] = second;
  plan_tiles(card(context.device), mode, false, {1, {job.x}}, arguments);
  return with_dtype(job.x.dtype, [&](auto dtype) {
    return launch_tiles<measure_tiles_kernel<decltype(dtype)::value>>(context, arguments);
  });
}

}  // namespace bq
