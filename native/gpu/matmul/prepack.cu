// Rearranges weights into the layout of matmul_layout.h. A warp takes one chunk of one tile.
#include "gpu/matmul/chunk_stage.cuh"
#include "gpu/matmul/launchers.h"
#include "gpu/runtime/launch.h"

namespace bq {
namespace {

struct Prepacking {
  bq_prepack_job job;
  bq_gpu_layout layout;
  ChunkOrder order;
  TileScales scales;
  char *packed;
};

BQ_DEVICE float *row_factors(const Prepacking &call) {
  return reinterpret_cast<float *>(call.packed + call.layout.row_factors_offset);
}

// Writes the last three parts as they are for weights with no NaN and no unusual scale. The next
// kernel starts only after this one has waited, so it can read the source at once.
__global__ void start_prepacking(const __grid_constant__ Prepacking call) {
  await_previous_launch();
  const bq_weights &weights = call.job.weights;
  const int64_t expert_rows = call.layout.tiles * BQ_TILE_ROWS, experts = weights.prepacked.experts;
  const int64_t index = blockIdx.x * int64_t{blockDim.x} + threadIdx.x;
  if (index < experts * expert_rows) {
    const int64_t line = bq_min(index % expert_rows, weights.prepacked.rows - 1);
    row_factors(call)[index] =
        weights.is_int4 ? 1.0f : tensor_factor(call.job.lines, index / expert_rows, line);
  }
  if (index < bq_gpu_tensor_scale_count(&weights)) {
    reinterpret_cast<float *>(call.packed + call.layout.tensor_scales_offset)[index] =
        call.job.lines.q.tensor_scale[index];
  }
  if (index == 0) *reinterpret_cast<uint32_t *>(call.packed + call.layout.fallback_offset) = 0;
}

// One warp's chunk on its way out, and what was noticed in it.
class ChunkWriter {
 public:
  BQ_DEVICE ChunkWriter(const Prepacking &call, const ChunkPlace &place)
      : call_(call), place_(place), tile_(int64_t{place.expert} * call.layout.tiles + place.tile) {}

  // A lane takes one block of a pair of rows, in the order of the span. With eight blocks in a
  // chunk, it also takes that block of the pair eight rows on.
  BQ_DEVICE void load_block_scales(uint32_t (&scales)[4]) const {
    const int32_t block =
        (place_.chunk << blocks_shift()) + (threadIdx.x % 32 & ((1 << blocks_shift()) - 1));
    call_.scales.load(call_.job.lines, place_.expert,
                      place_.tile * BQ_TILE_ROWS + scales_row() % BQ_TILE_ROWS, block, {0, 1, 8, 9},
                      scales, blocks_shift() == 3 ? 4 : 2);
  }

  BQ_DEVICE void write_block_scales(const uint32_t (&scales)[4]) {
    const bq_gpu_layout &layout = call_.layout;
    const uint32_t least_nan = layout.entry_bytes == 4                 ? BQ_EXPONENT_FIELD
                               : layout.scale_format == BQ_SCALES_E8M0 ? 0xFF
                                                                       : 0x7F;
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const uint32_t index = 32 * half + threadIdx.x % 32, first = scales[2 * half],
                     second = scales[2 * half + 1];
      if (index * 2 * layout.entry_bytes >= layout.span_bytes) break;
      if (layout.entry_bytes == 4) {
        reinterpret_cast<uint2 *>(span())[index] = {first, second};
      } else {
        reinterpret_cast<uint16_t *>(span())[index] = first | second << 8;
      }
      // An infinite float32 scale counts as NaN too.
      const uint32_t nans = ((first & least_nan) == least_nan) | ((second & least_nan) == least_nan)
                                                                     << 1;
      nan_rows_ |= layout.row_pair_pitch ? nans << (scales_row() + 8 * half) : nans ? 0xFFFF : 0;
      if (layout.decoder == BQ_DECODER_MXFP4 || layout.decoder == BQ_DECODER_MXFP8)
        needs_fallback_ |=
            mx_needs_fallback(layout.bits, first) || mx_needs_fallback(layout.bits, second);
    }
  }

  // Groups of 256 have one span for two chunks, which the first writes.
  BQ_DEVICE void copy_int4_parameters() {
    const bq_gpu_layout &layout = call_.layout;
    const bq_int4_weights &weights = call_.job.int4;
    if (place_.chunk & layout.span_shift) return;
    const uint32_t groups = ((weights.cols - 1) >> layout.block_shift) + 1,
                   groups_shift = blocks_shift();
    for (uint32_t entry = threadIdx.x % 32; entry < layout.span_bytes / 8; entry += 32) {
      const uint32_t row = place_.tile * BQ_TILE_ROWS + (entry / 2 >> groups_shift) * 2 + entry % 2;
      const uint32_t group = (place_.chunk * BQ_CHUNK_COLS >> layout.block_shift) +
                             (entry / 2 & ((1 << groups_shift) - 1));
      const int64_t index = (int64_t{row / 32} * groups + group) * 32 + row % 32;
      const float2 pair = group < groups
                              ? float2{__ldg(weights.scales + index), __ldg(weights.zeros + index)}
                              : float2{};
      reinterpret_cast<float2 *>(span())[entry] = pair;
      needs_fallback_ |= int4_needs_fallback(layout, pair.x, pair.y);
    }
  }

  // `pair(line, k)` gives two codes, and `join` turns a step's four pairs into its fragment's bits.
  template <int kBits, class Pair, class Join>
  BQ_DEVICE void write_codes(Pair pair, Join join) {
    const uint32_t lane = threadIdx.x % 32, line = lane / 4 * 2;
    uint32_t words[2 * kBits] = {}, nan_codes = 0;
#pragma unroll
    for (int step = 0; step < BQ_CHUNK_STEPS; step++) {
      const uint32_t k = step * BQ_STEP_COLS + lane % 4 * 2;
      const uint64_t fragment =
          join({pair(line, k), pair(line + 1, k), pair(line, k + 8), pair(line + 1, k + 8)});
      words[step] = fragment;
      if constexpr (kBits == 6) words[8 + step / 2] |= uint32_t(fragment >> 32) << step % 2 * 16;
      if constexpr (kBits == 8) {
        words[8 + step] = fragment >> 32;
        nan_codes |= magnitudes_all_ones(words[step]) | magnitudes_all_ones(words[8 + step]);
      }
    }
    if (call_.layout.element == BQ_E4M3)
      nan_rows_ |= ((nan_codes & 0xFFFF ? 1 : 0) | (nan_codes >> 16 ? 2 : 0)) << line;
    uint4 *pieces = reinterpret_cast<uint4 *>(call_.packed + tile_ * call_.layout.codes_pitch +
                                              int64_t{place_.chunk} * (256 * kBits));
#pragma unroll
    for (int i = 0; i < kBits / 2; i++)
      pieces[32 * i + lane] = {words[4 * i], words[4 * i + 1], words[4 * i + 2], words[4 * i + 3]};
  }

  // Overrides what start_prepacking wrote, once that has ended. Any two warps write equal values.
  BQ_DEVICE void finish() {
    await_previous_launch();
    if (needs_fallback_)
      *reinterpret_cast<uint32_t *>(call_.packed + call_.layout.fallback_offset) = 1;
    for (; nan_rows_; nan_rows_ &= nan_rows_ - 1)
      row_factors(call_)[tile_ * BQ_TILE_ROWS + __ffs(nan_rows_) - 1] = bq_nan();
  }

 private:
  // The top bit of each byte whose other seven are set.
  BQ_DEVICE static uint32_t magnitudes_all_ones(uint32_t word) {
    return ((word & 0x7F7F7F7F) + 0x01010101) & 0x80808080;
  }

  BQ_DEVICE int32_t blocks_shift() const { return max(0, 7 - call_.layout.block_shift); }
  BQ_DEVICE int32_t scales_row() const { return (threadIdx.x % 32 >> blocks_shift()) * 2; }

  BQ_DEVICE uint32_t *span() const {
    const bq_gpu_layout &layout = call_.layout;
    return reinterpret_cast<uint32_t *>(
        call_.packed + layout.scales_offset + tile_ * layout.scales_pitch +
        int64_t{place_.chunk >> layout.span_shift} * layout.span_bytes);
  }

  const Prepacking &call_;
  const ChunkPlace place_;
  const int64_t tile_;
  uint32_t nan_rows_ = 0;
  bool needs_fallback_ = false;
};

// Moves a pair's second nibble to the upper half.
BQ_DEVICE uint32_t nibbles_apart(uint32_t pair) { return pair * 0x1001 & 0x000F000F; }

template <int kBits, bool kIsColumns>
__global__ void __launch_bounds__(kStagingWarps * 32)
    prepack_blocks(const __grid_constant__ Prepacking call) {
  __shared__ ChunkStage<kBits, kIsColumns> stages[kStagingWarps];
  const uint32_t index = blockIdx.x * kStagingWarps + threadIdx.x / 32;
  if (index >= call.order.count) return;
  const ChunkPlace place = call.order.place(index);
  auto &stage = stages[threadIdx.x / 32];
  ChunkWriter writer(call, place);

  // The scales are on their way while the codes are.
  uint32_t scales[4];
  writer.load_block_scales(scales);
  stage.load(call.job.lines, place);
  writer.write_block_scales(scales);

  const auto pair = [&](uint32_t line, uint32_t k) { return stage.pair(line, k); };
  if (kBits == 4 && call.layout.decoder != BQ_DECODER_TABLE) {
    writer.write_codes<kBits>(pair, [](const Operand &pairs) {
      Operand spread;
#pragma unroll
      for (int i = 0; i < 4; i++)
        spread[i] = nibbles_apart(pairs[i]) * (1 << 6 | 1 << 12) & kE2m1Bits;
      return interleave_e2m1(spread);
    });
  } else {
    writer.write_codes<kBits>(pair, [](const Operand &pairs) {
      return (pairs[0] | pairs[1] << 2 * kBits) | uint64_t{pairs[2] | pairs[3] << 2 * kBits}
                                                      << 4 * kBits;
    });
  }
  writer.finish();
}

// The source has tiles of 32 x 8 codes, so a lane finds eight codes of both its rows in one load.
__global__ void __launch_bounds__(kStagingWarps * 32)
    prepack_int4(const __grid_constant__ Prepacking call) {
  const uint32_t index = blockIdx.x * kStagingWarps + threadIdx.x / 32;
  if (index >= call.order.count) return;
  const ChunkPlace place = call.order.place(index);
  const int32_t octets = (call.job.int4.cols + 7) / 8,
                first_octet = place.chunk * (BQ_CHUNK_COLS / 8);
  const uint2 *source = static_cast<const uint2 *>(call.job.int4.data) +
                        (int64_t{place.tile / 2} * octets + first_octet) * 16 + place.tile % 2 * 8 +
                        threadIdx.x % 32 / 4;
  uint2 rows[BQ_CHUNK_COLS / 8] = {};
#pragma unroll
  for (int octet = 0; octet < BQ_CHUNK_COLS / 8; octet++)
    if (first_octet + octet < octets) rows[octet] = __ldg(source + 16 * octet);

  ChunkWriter writer(call, place);
  writer.copy_int4_parameters();
  int pairs_read =
      0;  // write_codes asks for the pairs in order, so this is a constant at each call
  writer.write_codes<4>(
      [&](uint32_t, uint32_t k) {
        const int nth = pairs_read++;
        return (nth % 2 ? rows[nth / 2].y : rows[nth / 2].x) >> k % 8 * 4 & 0xFF;
      },
      [](const Operand &pairs) {
        return nibbles_apart(pairs[0]) | nibbles_apart(pairs[1]) << 4 |
               nibbles_apart(pairs[2]) << 8 | nibbles_apart(pairs[3]) << 12;
      });
  writer.finish();
}

}  // namespace

bq_status run_prepack(const bq_call *call) {
  const bq_prepack_job &job = *static_cast<const bq_prepack_job *>(call->job);
  const bq_gpu_layout layout = bq_gpu_layout_of(&job.weights);
  const int64_t experts = job.weights.prepacked.experts, tiles = experts * layout.tiles;
  const Prepacking arguments = {
      job, layout,
      ChunkOrder(experts, layout.tiles, layout.chunks, job.lines.q.direction == BQ_COL),
      TileScales(job.lines), static_cast<char *>(job.weights.prepacked.data)};
  const bool use_pdl = card(call->context.device).has_tma;
  BQ_TRY(launch(start_prepacking, call->context,
                bq_ceil_div(bq_max(tiles * BQ_TILE_ROWS, experts + 1), 256), 256, arguments, 0,
                use_pdl));
  if (!arguments.order.count) return BQ_OK;
  const auto run = [&](auto kernel) {
    return launch(kernel, call->context, arguments.order.grid(), kStagingWarps * 32, arguments, 0,
                  use_pdl);
  };
  if (job.weights.is_int4) return run(prepack_int4);
  return with_stage_of(job.lines, [&](auto bits, auto is_columns) {
    return run(prepack_blocks<bits.value, is_columns.value>);
  });
}

}  // namespace bq
