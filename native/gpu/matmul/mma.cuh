// The product on mma.sync, for any card.
//
// The warps of a CTA form teams. In each round, team i takes the i-th of the next
// segments through its own cp.async ring, and its warps divide the panel's tiles. The teams then
// leave their sums in shared memory, where the first team adds them in order.
#pragma once

#include "gpu/matmul/decoders.cuh"
#include "gpu/matmul/epilogue.cuh"
#include "gpu/matmul/launchers.h"
#include "gpu/runtime/launch.h"

namespace bq {

template <class Decoder, int kXRows>
class MmaWarp {
 public:
  BQ_DEVICE MmaWarp(const Product &product, uint32_t smem)
      : product_(product), smem_(smem), team_warps_(product.shape.panel_tiles / kWarpTiles) {
    const int32_t warp = ptx::shfl_uniform(threadIdx.x / 32);
    team_ = team_warps_ == 1 ? warp : warp / team_warps_;
    warp_in_team_ = warp - team_ * team_warps_;
  }

  BQ_DEVICE void multiply(const WorkItem &item) const {
    Loader loader = loader_for(item);
    const Reader reader = reader_for(item);
    await_previous_launch();
    for (int stage = 0; stage < BQ_MMA_STAGES - 1; stage++) load(item, stage, loader);

    Epilogue epilogues[kWarpTiles];
#pragma unroll
    for (int i = 0; i < kWarpTiles; i++)
      if (team_ == 0) epilogues[i] = Epilogue(product_, item.expert, first_tile(item) + i);

    const bool needs_fallback = read_needs_fallback(product_.layout, product_.weights);
    Sums totals = {};
    for (int32_t round = 0; round < product_.layout.chunks;
         round += product_.shape.teams * BQ_SEGMENT_CHUNKS) {
      const int32_t chunks = product_.layout.chunks - round - team_ * BQ_SEGMENT_CHUNKS;
      Sums sums = {};
      with_decoder<Decoder>(needs_fallback, [&](auto decoder) {
#pragma unroll 1
        for (uint32_t chunk = 0; chunk < BQ_SEGMENT_CHUNKS; chunk++) {
          ptx::cp_async_wait_group<BQ_MMA_STAGES - 2>();
          sync_team();
          load(item, (chunk - 1) % BQ_MMA_STAGES, loader);
          if (int32_t(chunk) < chunks)
            accumulate<decltype(decoder)>(reader, chunk % BQ_MMA_STAGES, sums);
        }
      });
      add_in_order(sums, totals);
    }
#pragma unroll
    for (int i = 0; i < kWarpTiles; i++)
      if (team_ == 0) epilogues[i].template store<kDtype>(product_, item, totals[i]);
    __syncthreads();
  }

 private:
  static_assert(BQ_SEGMENT_CHUNKS % BQ_MMA_STAGES == 0);
  static constexpr int kDtype = Decoder::kOperandDtype, kWarpTiles = BQ_MMA_WARP_TILES;
  using Sums = float[kWarpTiles][kXRows / 2];

  // A lane's part in the copies: its sources in a row's first chunk, and its targets in stage 0.
  struct Loader {
    const char *codes[kWarpTiles], *scales[kWarpTiles], *x;
    uint32_t weights_target, x_target;
    int32_t x_row, x_cols;  // its first row, and the columns of x from its own on
    uint32_t chunk;         // the next to be copied
  };

  // A lane's addresses in stage 0.
  struct Reader {
    uint32_t codes, scales, x[kXRows / 8];
  };

  BQ_DEVICE int32_t first_tile(const WorkItem &item) const {
    return item.panel * product_.shape.panel_tiles + warp_in_team_ * kWarpTiles;
  }

  BQ_DEVICE int32_t team_thread() const { return warp_in_team_ * 32 + threadIdx.x % 32; }

  BQ_DEVICE uint32_t chunk_bytes() const {
    return Decoder::kBits ? 256 * Decoder::kBits : product_.layout.chunk_bytes;
  }

  BQ_DEVICE uint32_t x_ring() const {
    return smem_ + team_ * BQ_MMA_STAGES * product_.smem.x_bytes;
  }

  // A warp's part of a stage holds its tiles' codes, then their scales.
  BQ_DEVICE uint32_t weights_ring() const {
    return smem_ + product_.smem.weights + team_ * BQ_MMA_STAGES * product_.smem.weights_pitch +
           warp_in_team_ * kWarpTiles * (chunk_bytes() + product_.layout.span_bytes);
  }

  BQ_DEVICE void sync_team() const {
    if (team_warps_ > 1) {
      __syncthreads();
    } else {
      __syncwarp();
    }
  }

  // A tile past the last repeats it, and its results are not stored. Sixteen threads copy a row of
  // x.
  BQ_DEVICE Loader loader_for(const WorkItem &item) const {
    const bq_gpu_layout &layout = product_.layout;
    const uint32_t lane_offset = threadIdx.x % 32 * 16, x_column = threadIdx.x % 16 * 8;
    Loader loader;
#pragma unroll
    for (int i = 0; i < kWarpTiles; i++) {
      const int64_t tile = item.expert * layout.tiles + min(first_tile(item) + i, layout.tiles - 1);
      loader.codes[i] = ptx::opaque(product_.weights + tile * layout.codes_pitch + lane_offset);
      loader.scales[i] = ptx::opaque(product_.weights + layout.scales_offset +
                                     tile * layout.scales_pitch + lane_offset);
    }
    loader.x_row = ptx::opaque(team_thread() / 16);
    loader.x_cols = ptx::opaque(product_.k - x_column);
    loader.x =
        ptx::opaque(product_.x + (item.first_row + loader.x_row) * product_.x_pitch + 2 * x_column);
    loader.weights_target = ptx::opaque(weights_ring() + lane_offset);
    loader.x_target = ptx::opaque(x_ring() + loader.x_row * BQ_MMA_X_PITCH + 2 * x_column);
    loader.chunk = team_ * BQ_SEGMENT_CHUNKS;
    return loader;
  }

  // A row past the last repeats it, so the ring need not have room for it.
  BQ_DEVICE Reader reader_for(const WorkItem &item) const {
    const uint32_t lane = threadIdx.x % 32;
    Reader reader;
    reader.codes = ptx::opaque(weights_ring() + lane * 16);
    reader.scales = ptx::opaque(weights_ring() + kWarpTiles * chunk_bytes() +
                                lane_scales_offset<Decoder>(product_.layout));
#pragma unroll
    for (int i = 0; i < kXRows / 8; i++)
      reader.x[i] = ptx::opaque(x_ring() + min(8 * i + lane % 8, item.rows - 1) * BQ_MMA_X_PITCH +
                                lane / 8 * 16);
    return reader;
  }

  BQ_DEVICE void load(const WorkItem &item, uint32_t stage, Loader &loader) const {
    const bq_gpu_layout &layout = product_.layout;
    const uint32_t chunk = loader.chunk;
    if (chunk < layout.chunks) {
      const uint32_t target = loader.weights_target + stage * product_.smem.weights_pitch;
#pragma unroll
      for (int i = 0; i < kWarpTiles; i++) {
        const char *codes = loader.codes[i] + uint64_t{chunk} * chunk_bytes();
#pragma unroll
        for (int offset = 0; offset < 2048; offset += 512)
          if (offset < chunk_bytes())
            ptx::cp_async(target + i * chunk_bytes() + offset, codes + offset, 16);
        if (threadIdx.x % 32 * 16 < layout.span_bytes) {
          ptx::cp_async(
              target + kWarpTiles * chunk_bytes() + i * layout.span_bytes,
              loader.scales[i] + uint64_t{chunk >> layout.span_shift} * uint32_t(layout.span_bytes),
              16);
        }
      }
      // Columns past K are filled with zeros, and their address is not read. All warps want the
      // same lines of x at once, which without L1 would queue at one slice of L2.
      const int32_t bytes = 2 * max(0, min(8, loader.x_cols - int32_t(chunk) * BQ_CHUNK_COLS));
      const char *source = loader.x + uint64_t{chunk} * (2 * BQ_CHUNK_COLS);
      uint32_t x_target = loader.x_target + stage * product_.smem.x_bytes;
#pragma unroll 1
      for (int32_t row = loader.x_row; row < item.rows; row += 2 * team_warps_) {
        ptx::cp_async_ca(x_target, source, bytes);
        source += 2 * team_warps_ * product_.x_pitch;
        x_target += 2 * team_warps_ * BQ_MMA_X_PITCH;
      }
    }
    ptx::cp_async_commit_group();
    if (++loader.chunk % BQ_SEGMENT_CHUNKS == 0)
      loader.chunk += (product_.shape.teams - 1) * BQ_SEGMENT_CHUNKS;
  }

  template <class Chosen>
  BQ_DEVICE void accumulate(const Reader &reader, uint32_t stage, Sums &sums) const {
    const bq_gpu_layout &layout = product_.layout;
    const uint32_t weights_offset = stage * product_.smem.weights_pitch,
                   x_offset = stage * product_.smem.x_bytes;
    Chosen decoders[kWarpTiles];
#pragma unroll
    for (int i = 0; i < kWarpTiles; i++) {
      decoders[i].load(layout, {reader.codes + weights_offset + i * chunk_bytes(),
                                reader.scales + weights_offset + i * layout.span_bytes,
                                smem_ + product_.smem.table});
    }
#pragma unroll
    for (int first_step = 0; first_step < BQ_CHUNK_STEPS; first_step += kBatchSteps) {
      Batch batches[kWarpTiles];
#pragma unroll
      for (int i = 0; i < kWarpTiles; i++) decoders[i].decode(layout, first_step, batches[i]);
#pragma unroll
      for (int step = 0; step < kBatchSteps; step += 2) {
#pragma unroll
        for (int rows = 0; rows < kXRows / 8; rows++) {
          uint32_t activations[4];
          ptx::ldmatrix_x4(reader.x[rows] + x_offset + (first_step + step) * 2 * BQ_STEP_COLS,
                           activations);
#pragma unroll
          for (int i = 0; i < 2 * kWarpTiles; i++) {
            const int tile = i % kWarpTiles, second = i / kWarpTiles;
            ptx::mma_m16n8k16<kDtype>(sums[tile] + 4 * rows, batches[tile][step + second],
                                      activations + 2 * second);
          }
        }
      }
    }
  }

  // A team that had no segment in the last round adds zeros, which change nothing.
  BQ_DEVICE void add_in_order(const Sums &sums, Sums &totals) const {
    constexpr int kQuads = kWarpTiles * kXRows / 8;
    const float *own = sums[0];
    float *total = totals[0];
#pragma unroll
    for (int i = 0; i < 4 * kQuads; i++) total[i] += own[i];
    if (product_.shape.teams == 1) return;

    const auto slot = [&](int team, int quad) -> float4 & {
      return ptx::shared<float4>(smem_ + product_.smem.partials +
                                 ((team * kQuads + quad) * team_warps_ * 32 + team_thread()) * 16);
    };
    __syncthreads();
#pragma unroll
    for (int quad = 0; quad < kQuads; quad++)
      slot(team_, quad) = {own[4 * quad], own[4 * quad + 1], own[4 * quad + 2], own[4 * quad + 3]};
    __syncthreads();
    if (team_ != 0) return;
#pragma unroll 2
    for (int team = 1; team < product_.shape.teams; team++) {
#pragma unroll
      for (int quad = 0; quad < kQuads; quad++) add_quad(slot(team, quad), total + 4 * quad);
    }
  }

  const Product &product_;
  const uint32_t smem_;
  const int32_t team_warps_;
  int32_t team_, warp_in_team_;
};

template <class Decoder, int kXRows>
__global__ void __launch_bounds__(BQ_MMA_MAX_WARPS * 32, kXRows <= 16 ? 2 : 1)
    multiply_mma(const __grid_constant__ Product product) {
  extern __shared__ uint4 mma_smem[];
  const uint32_t smem = ptx::shfl_uniform(ptx::cvta_to_shared(mma_smem));
  const MmaWarp<Decoder, kXRows> warp(product, smem);
  fill_table<Decoder>(product.layout, smem + product.smem.table);
  __syncthreads();

  WorkItem item;
  ProductScheduler<kXRows> scheduler(product);
  fill_dead_rows(product, scheduler, blockDim.x);
  for (uint32_t index = blockIdx.x; scheduler.find(product, index, item); index += gridDim.x)
    warp.multiply(item);
}

template <int kDtype>
bq_status launch_mma(const bq_context &context, const bq_matmul_launch &plan,
                     const Product &product) {
  return with_decoder_class<kDtype>(plan.layout.decoder, [&](auto decoder) {
#define BQ_LAUNCH(rows)                                                                \
  if (plan.shape.x_rows == rows) {                                                     \
    constexpr auto kKernel = multiply_mma<decltype(decoder), rows>;                    \
    BQ_TRY(allow_all_shared_memory<kKernel>(context.device, 0));                       \
    return launch(kKernel, context, plan.ctas, plan.threads, product, plan.smem.bytes, \
                  card(context.device).has_tma);                                       \
  }
    BQ_MMA_X_ROWS(BQ_LAUNCH)
#undef BQ_LAUNCH
    return bq_fail(BQ_UNSUPPORTED, "no mma kernel takes %d rows of x", plan.shape.x_rows);
  });
}

}  // namespace bq
