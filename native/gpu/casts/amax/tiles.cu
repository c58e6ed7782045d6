#include "gpu/casts/amax/tiles.cuh"
#include "gpu/casts/tile/launch.h"

namespace bq {
namespace {

template <int kDtype>
__global__ void __launch_bounds__(BQ_TILE_THREADS, BQ_TILE_CTAS_PER_SM)
    amax_tiles_kernel(const __grid_constant__ TileArguments arguments) {
  amax_each_tile<kDtype>(arguments, NoPrologue());
}

}  // namespace

bq_status amax_tiles(const bq_context &context, const bq_cast_job &job,
                     const bq_resolved_plan &resolved, float *first, float *second) {
  TileArguments arguments(job);
  arguments.amax_targets[0] = first;
  arguments.amax_targets[1] = second;
  BQ_TRY(configure_tiles(card(context.device), resolved, false, {1, {job.x}}, arguments));
  return with_dtype(job.x.dtype, [&](auto dtype) {
    return launch_tiles<amax_tiles_kernel<decltype(dtype)::value>>(context, arguments);
  });
}

}  // namespace bq
