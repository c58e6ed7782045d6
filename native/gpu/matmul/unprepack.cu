// The inverse of prepack.cu. It is rarely called, so a thread simply gathers one output byte or
// scale.
#include "gpu/matmul/decoders.cuh"
#include "gpu/matmul/launchers.h"
#include "gpu/runtime/launch.h"

namespace bq {
namespace {

struct Unprepacking {
  bq_prepack_job job;
  bq_gpu_layout layout;
  const char *packed;
};

BQ_DEVICE uint32_t code_at(const Unprepacking &call, int64_t expert, int64_t row, int64_t k) {
  const bq_gpu_layout &layout = call.layout;
  if (row >= call.job.weights.prepacked.rows || k >= call.job.weights.prepacked.cols) return 0;
  const int step = k / BQ_STEP_COLS % BQ_CHUNK_STEPS, lane = row % BQ_TILE_ROWS / 2 * 4 + k % 8 / 2;
  const int pair = k % BQ_STEP_COLS / 8 * 2 + row % 2, half = k % 2;
  const char *pieces = call.packed +
                       (expert * layout.tiles + row / BQ_TILE_ROWS) * layout.codes_pitch +
                       k / BQ_CHUNK_COLS * layout.chunk_bytes + lane * 16;
  const auto word = [&](int index) {
    return reinterpret_cast<const uint32_t *>(pieces + index / 4 * 512)[index % 4];
  };
  if (layout.decoder == BQ_DECODER_INT4) return word(step) >> (4 * pair + 16 * half) & 15;
  if (layout.decoder == BQ_DECODER_NVFP4 || layout.decoder == BQ_DECODER_MXFP4) {
    Operand pairs;
    spread_e2m1<BQ_BFLOAT16>(word(step), pairs);
    const uint32_t spread = (pair == 0   ? pairs[0]
                             : pair == 1 ? pairs[1]
                             : pair == 2 ? pairs[2]
                                         : pairs[3]) >>
                            16 * half;
    return (spread >> 6 & 7) | (spread >> 12 & 8);
  }
  const uint64_t upper = layout.bits == 8   ? word(8 + step)
                         : layout.bits == 6 ? word(8 + step / 2) >> step % 2 * 16
                                            : 0;
  return (word(step) | upper << 32) >> (2 * pair + half) * layout.bits & ((1 << layout.bits) - 1);
}

BQ_DEVICE const char *scale_entry(const Unprepacking &call, int64_t expert, int64_t row,
                                  int64_t block) {
  const bq_gpu_layout &layout = call.layout;
  const int32_t blocks_shift = max(0, 7 - layout.block_shift);
  return call.packed + layout.scales_offset +
         (expert * layout.tiles + row / BQ_TILE_ROWS) * layout.scales_pitch +
         (block >> blocks_shift) * layout.span_bytes +
         row % BQ_TILE_ROWS / 2 * layout.row_pair_pitch +
         ((block & ((1 << blocks_shift) - 1)) * 2 + row % 2) * layout.entry_bytes;
}

template <class Visit>
BQ_DEVICE void for_each_index(int64_t count, Visit visit) {
  for (int64_t index = blockIdx.x * int64_t{blockDim.x} + threadIdx.x; index < count;
       index += gridDim.x * int64_t{blockDim.x})
    visit(index);
}

__global__ void unprepack_blocks(const __grid_constant__ Unprepacking call) {
  const bq_lines &lines = call.job.lines;
  const bq_geometry &g = lines.geometry;
  const int64_t experts = call.job.weights.prepacked.experts;
  const int bits = call.layout.bits, scale_bytes = call.layout.entry_bytes;
  // Past an expert's last row lies its padding, where code_at gives zeros.
  for_each_index(experts * lines.data_stride, [&](int64_t index) {
    const int64_t expert = index / lines.data_stride, byte = index % lines.data_stride;
    const int64_t row = byte / g.data_pitch, first_bit = byte % g.data_pitch * 8,
                  first_code = first_bit / bits;
    const auto code = [&](int64_t column) {
      return lines.q.direction == BQ_COL ? code_at(call, expert, column, row)
                                         : code_at(call, expert, row, column);
    };
    static_cast<uint8_t *>(lines.q.data)[index] =
        (code(first_code) | code(first_code + 1) << bits) >> first_bit % bits;
  });
  const int64_t slots = lines.scales_stride / scale_bytes;
  for_each_index(experts * slots, [&](int64_t index) {
    const int64_t expert = index / slots, slot = index % slots;
    const int64_t line = slot / g.padded_blocks, block = slot % g.padded_blocks;
    const bool exists = line < g.scale_lines && block < g.blocks;
    const int64_t target =
        expert * slots + (line < g.padded_lines ? bq_scale_index(&g, line, block) : slot);
    const char *entry = scale_entry(call, expert, line << g.scale_line_shift, block);
    if (scale_bytes == 4) {
      static_cast<uint32_t *>(lines.q.scales)[target] =
          exists ? *reinterpret_cast<const uint32_t *>(entry) : 0;
    } else {
      static_cast<char *>(lines.q.scales)[target] = exists ? *entry : 0;
    }
  });
  for_each_index(bq_gpu_tensor_scale_count(&call.job.weights), [&](int64_t index) {
    lines.q.tensor_scale[index] =
        reinterpret_cast<const float *>(call.packed + call.layout.tensor_scales_offset)[index];
  });
}

__global__ void unprepack_int4(const __grid_constant__ Unprepacking call) {
  const bq_int4_weights &weights = call.job.int4;
  const int64_t rows = bq_round_up(weights.rows, 32), octets = bq_ceil_div(weights.cols, 8);
  for_each_index(rows * octets * 4, [&](int64_t index) {
    const int64_t row = index / 128 / octets * 32 + index / 4 % 32,
                  k = index / 128 % octets * 8 + index % 4 * 2;
    static_cast<uint8_t *>(weights.data)[index] =
        code_at(call, 0, row, k) | code_at(call, 0, row, k + 1) << 4;
  });
  const int64_t groups = bq_ceil_div(weights.cols, weights.group_size);
  for_each_index(rows * groups, [&](int64_t index) {
    const int64_t row = index / 32 / groups * 32 + index % 32, group = index / 32 % groups;
    const float2 pair = row < weights.rows
                            ? *reinterpret_cast<const float2 *>(scale_entry(call, 0, row, group))
                            : float2{};
    weights.scales[index] = pair.x;
    weights.zeros[index] = pair.y;
  });
}

}  // namespace

bq_status run_unprepack(const bq_call *call) {
  const bq_prepack_job &job = *static_cast<const bq_prepack_job *>(call->job);
  const Unprepacking arguments = {job, bq_gpu_layout_of(&job.weights),
                                  static_cast<const char *>(job.weights.prepacked.data)};
  return launch(job.weights.is_int4 ? unprepack_int4 : unprepack_blocks, call->context,
                strided_grid(bq_ceil_div(arguments.layout.bytes, 1024)), 256, arguments);
}

}  // namespace bq
