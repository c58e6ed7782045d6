// Writes x into the workspace as aligned 16-bit values, when it is not that already.
//
// The previous kernel may still be writing x when these start, so they must not read it by __ldg,
// which the compiler may move above the wait.
#include "gpu/matmul/chunk_stage.cuh"
#include "gpu/matmul/launchers.h"
#include "gpu/runtime/launch.h"

namespace bq {
namespace {

struct FloatStaging {
  bq_matrix x;
  StagedX staged;
};

constexpr int kFloatRows = 4;

// A thread takes two neighbours in each of that many rows. The 16-bit types are copied as they are.
// A row's last element is repeated to the end of its 16 bytes, so that those are all written.
__global__ void stage_floats(const __grid_constant__ FloatStaging call) {
  await_previous_launch();
  const bq_matrix &x = call.x;
  const int64_t column = 2 * (blockIdx.x * int64_t{blockDim.x} + threadIdx.x);
  if (column >= bq_round_up(x.cols, 8)) return;
  const int64_t first = bq_min(column, x.cols - 1), second = bq_min(column + 1, x.cols - 1);
  for (int64_t top = int64_t{kFloatRows} * blockIdx.y; top < x.rows;
       top += kFloatRows * gridDim.y) {
    uint32_t pairs[kFloatRows];
#pragma unroll
    for (int i = 0; i < kFloatRows; i++) {
      const char *source =
          static_cast<const char *>(x.data) + bq_min(top + i, x.rows - 1) * x.pitch;
      const float *floats = reinterpret_cast<const float *>(source);
      const uint16_t *halves = reinterpret_cast<const uint16_t *>(source);
      pairs[i] = x.dtype == BQ_FLOAT32
                     ? ptx::cvt_bf16x2(__ldca(floats + first), __ldca(floats + second))
                     : __ldca(halves + first) | uint32_t{__ldca(halves + second)} << 16;
    }
#pragma unroll
    for (int i = 0; i < kFloatRows; i++) {
      if (top + i < x.rows)
        *reinterpret_cast<uint32_t *>(call.staged.values + (top + i) * call.staged.pitch +
                                      2 * column) = pairs[i];
    }
  }
}

struct BlockStaging {
  bq_lines lines;
  StagedX staged;
  ChunkOrder order;
  TileScales scales;
};

// A warp takes one chunk of 16 rows, and a lane eight neighbours in every other row.
template <int kBits, bool kIsColumns>
__global__ void __launch_bounds__(kStagingWarps * 32)
    stage_blocks(const __grid_constant__ BlockStaging call) {
  __shared__ ChunkStage<kBits, kIsColumns> stages[kStagingWarps];
  __shared__ float values[1 << kBits];

  const bq_lines &lines = call.lines;
  if (threadIdx.x < 1 << kBits)
    values[threadIdx.x] = bq_decode(bq_format_of(lines.recipe.element), threadIdx.x);
  await_previous_launch();
  for (int64_t line = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
       line < (lines.recipe.per_line ? lines.geometry.lines : 1);
       line += int64_t{gridDim.x} * blockDim.x)
    call.staged.factors[line] = tensor_factor(lines, 0, line);
  __syncthreads();
  const uint32_t index = blockIdx.x * kStagingWarps + threadIdx.x / 32;
  if (index >= call.order.count) return;

  const ChunkPlace place = call.order.place(index);
  const int32_t first_line = threadIdx.x % 32 / 16, k = threadIdx.x % 16 * 8;
  const int32_t first_row = place.tile * BQ_TILE_ROWS + first_line,
                column = place.chunk * BQ_CHUNK_COLS + k;
  uint32_t scales[BQ_TILE_ROWS / 2];
  call.scales.load(lines, 0, first_row, column >> bq_block_shift(&lines.recipe),
                   {0, 2, 4, 6, 8, 10, 12, 14}, scales);
  auto &stage = stages[threadIdx.x / 32];
  stage.load(lines, place);
  if (column >= lines.geometry.length) return;
#pragma unroll
  for (int i = 0; i < BQ_TILE_ROWS / 2; i++) {
    if (first_row + 2 * i >= lines.geometry.lines) break;
    float scale = block_scale_value(bq_scale_format_of(&lines.recipe), scales[i]);
    if (isinf(scale)) scale = bq_nan();
    const auto word = [&](int nth) {
      const uint32_t pair = stage.pair(first_line + 2 * i, k + 2 * nth);
      return ptx::cvt_bf16x2(values[pair % (1 << kBits)] * scale, values[pair >> kBits] * scale);
    };
    *reinterpret_cast<uint4 *>(call.staged.values + (first_row + 2 * i) * call.staged.pitch +
                               2 * int64_t{column}) = {word(0), word(1), word(2), word(3)};
  }
}

}  // namespace

bq_status stage_x(const bq_context &context, const bq_matmul_job &job, const StagedX &staged) {
  const bool use_pdl = card(context.device).has_tma;
  if (!job.is_x_quantized) {
    const dim3 grid(bq_ceil_div(job.x.cols, 512),
                    bq_min(bq_ceil_div(job.x.rows, kFloatRows), 65535));
    return launch(stage_floats, context, grid, 256, FloatStaging{job.x, staged}, 0, use_pdl);
  }
  const ChunkOrder order(1, bq_ceil_div(job.x.rows, BQ_TILE_ROWS),
                         bq_ceil_div(job.x.cols, BQ_CHUNK_COLS), job.x_lines.q.direction == BQ_COL);
  const BlockStaging arguments = {job.x_lines, staged, order, TileScales(job.x_lines)};
  return with_stage_of(job.x_lines, [&](auto bits, auto is_columns) {
    return launch(stage_blocks<bits.value, is_columns.value>, context, order.grid(),
                  kStagingWarps * 32, arguments, 0, use_pdl);
  });
}

}  // namespace bq
