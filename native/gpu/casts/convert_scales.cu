// Moves scales from one layout to another. A thread takes four neighbouring blocks of a line.
#include "gpu/casts/launchers.h"
#include "gpu/common/row_grid.cuh"

namespace bq {
namespace {

constexpr int kBlocksPerThread = 4;

struct ConvertArguments {
  const void *source;
  void *target;
  bq_geometry from, to;
  RowGrid grid;
};

template <class Scale>
__global__ void __launch_bounds__(BQ_ROW_THREADS)
    convert_scales_kernel(const __grid_constant__ ConvertArguments arguments) {
  const bq_geometry &from = arguments.from, &to = arguments.to;
  const int64_t line = arguments.grid.first_line(1), thread = arguments.grid.item();
  if (line >= to.padded_lines) return;
  Scale scales[kBlocksPerThread] = {};
#pragma unroll
  for (int i = 0; i < kBlocksPerThread; i++) {
    const int64_t block = thread * kBlocksPerThread + i;
    if (line < from.scale_lines && block < from.blocks) {
      scales[i] = static_cast<const Scale *>(arguments.source)[bq_scale_index(&from, line, block)];
    }
  }
#pragma unroll
  for (int i = 0; i < kBlocksPerThread; i++) {
    const int64_t block = thread * kBlocksPerThread + i;
    if (block < to.padded_blocks)
      static_cast<Scale *>(arguments.target)[bq_scale_index(&to, line, block)] = scales[i];
  }
}

}  // namespace

bq_status run_convert_scales(const bq_call *call) {
  const bq_context &context = call->context;
  const bq_cast_job &job = cast_job_of(call->job);
  const bq_geometry from = bq_geometry_of(&job.recipe, &job.quantized[0], job.x.rows, job.x.cols);
  const bq_geometry to = bq_geometry_of(&job.recipe, &job.quantized[1], job.x.rows, job.x.cols);
  const int64_t threads_per_line = bq_ceil_div(to.padded_blocks, kBlocksPerThread);
  const ConvertArguments arguments = {job.quantized[0].scales,
                                      job.quantized[1].scales,
                                      from,
                                      to,
                                      {to.padded_lines, threads_per_line, 1}};
  const auto kernel = bq_scale_bytes(&job.recipe) == 4 ? convert_scales_kernel<uint32_t>
                                                       : convert_scales_kernel<uint8_t>;
  return arguments.grid.launch(kernel, context, arguments);
}

}  // namespace bq
