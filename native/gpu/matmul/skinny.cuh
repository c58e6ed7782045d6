// The product of a few rows of x on Hopper, by mma.sync and bulk copies.
//
// Such a product takes a few microseconds, so its start counts as much as its loop. A warp takes
// one segment of one tile, whose bytes are contiguous. It fetches them itself, with copies that
// need no tensor map, and meets no other warp until it has its sums. The CTAs are small, so that
// the card shares them out evenly.
//
// The warps that share a segment are a team, and threadIdx.y numbers the teams. In each round, team
// i takes the i-th of the next segments, and the first team then adds their sums in order.
#pragma once

#include "gpu/matmul/decoders.cuh"
#include "gpu/matmul/epilogue.cuh"
#include "gpu/matmul/launchers.h"
#include "gpu/runtime/launch.h"

namespace bq {

#ifdef BQ_HAS_WGMMA

// One warp's stages of weights. A stage holds the codes of its chunks, then their scales.
template <class Decoder>
class SkinnyRing {
 public:
  static constexpr int kStages = BQ_SKINNY_STAGES, kStageChunks = BQ_SKINNY_STAGE_CHUNKS;

  // A tile past the last repeats it, and its results are not stored.
  BQ_DEVICE SkinnyRing(const Product &product, uint32_t smem, uint32_t warp, int32_t tile,
                       int32_t first_chunk)
      : product_(product),
        stages_(smem + product.smem.weights + warp * kStages * product.smem.weights_pitch),
        barriers_(smem + product.smem.barriers + warp * kStages * sizeof(uint64_t)),
        chunk_(first_chunk) {
    const bq_gpu_layout &layout = product.layout;
    const uint32_t index = min(tile, layout.tiles - 1);
    codes_ = product.weights + index * layout.codes_pitch;
    scales_ = product.weights + layout.scales_offset + index * layout.scales_pitch;
    skip(first_chunk);
    if (ptx::elect_sync()) {
#pragma unroll
      for (int stage = 0; stage < kStages; stage++) ptx::mbarrier_init(full(stage), 1);
      ptx::fence_mbarrier_init();
    }
    __syncwarp();
  }

  BQ_DEVICE void fill() {
#pragma unroll
    for (int stage = 0; stage < kStages; stage++) load(stage);
  }

  BQ_DEVICE void await_stage() const {
    ptx::mbarrier_wait(full(used_ % kStages), used_ / kStages % 2);
  }

  // A lane's addresses for a chunk of the current stage, given those for a stage at address zero.
  BQ_DEVICE ChunkAddresses addresses(const ChunkAddresses &lane, uint32_t chunk) const {
    const uint32_t stage = address_of(used_ % kStages);
    return {stage + lane.codes + chunk * chunk_bytes(),
            stage + kStageChunks * chunk_bytes() + lane.scales +
                (chunk >> span_shift()) * product_.layout.span_bytes,
            lane.table};
  }

  BQ_DEVICE void refill_stage() {
    __syncwarp();
    load(used_++ % kStages);
  }

 private:
  BQ_DEVICE uint32_t chunk_bytes() const {
    return Decoder::kBits ? 256 * Decoder::kBits : product_.layout.chunk_bytes;
  }
  BQ_DEVICE uint32_t span_shift() const { return product_.layout.span_shift; }
  BQ_DEVICE uint32_t address_of(uint32_t stage) const {
    return stages_ + stage * product_.smem.weights_pitch;
  }
  BQ_DEVICE uint64_t *full(uint32_t stage) const {
    return &ptx::shared<uint64_t>(barriers_) + stage;
  }

  BQ_DEVICE void skip(uint32_t chunks) {
    codes_ += chunks * chunk_bytes();
    scales_ += (chunks >> span_shift()) * product_.layout.span_bytes;
  }

  BQ_DEVICE void load(uint32_t stage) {
    const int32_t left = product_.layout.chunks - chunk_;
    if (left <= 0) return;
    const uint32_t chunks = left < kStageChunks ? left : kStageChunks;
    const uint32_t codes_bytes = chunks * chunk_bytes();
    const uint32_t scales_bytes =
        ((chunks + span_shift()) >> span_shift()) * product_.layout.span_bytes;
    if (ptx::elect_sync()) {
      ptx::mbarrier_arrive_expect_tx(full(stage), codes_bytes + scales_bytes);
      ptx::cp_async_bulk(address_of(stage), codes_, codes_bytes, full(stage));
      ptx::cp_async_bulk(address_of(stage) + kStageChunks * chunk_bytes(), scales_, scales_bytes,
                         full(stage));
    }
    const bool ends_segment = (chunk_ + kStageChunks) % BQ_SEGMENT_CHUNKS == 0;
    const uint32_t step =
        kStageChunks + (ends_segment ? (product_.shape.teams - 1) * BQ_SEGMENT_CHUNKS : 0);
    chunk_ += step;
    skip(step);
  }

  const Product &product_;
  const uint32_t stages_, barriers_;
  uint32_t chunk_;               // the next to be copied
  const char *codes_, *scales_;  // of that chunk
  uint32_t used_ = 0;            // stages so far
};

template <class Decoder>
class SkinnyWarp {
 public:
  BQ_DEVICE SkinnyWarp(const Product &product, uint32_t smem)
      : product_(product),
        smem_(smem),
        team_(ptx::shfl_uniform(threadIdx.y)),
        tile_in_panel_(ptx::shfl_uniform(threadIdx.x / 32)),
        first_row_(blockIdx.y * product.shape.x_rows),
        rows_(min(product.shape.x_rows, product.m - first_row_)),
        ring_(product, smem, team_ * product.shape.panel_tiles + tile_in_panel_, tile(),
              team_ * BQ_SEGMENT_CHUNKS) {}

  BQ_DEVICE void multiply() {
    const bq_gpu_layout &layout = product_.layout;
    if (team_ == 0) fill_table<Decoder>(layout, smem_ + product_.smem.table);
    await_previous_launch();
    // Loads are answered in about their order, so the short ones go before the weights.
    const bool needs_fallback = read_needs_fallback(layout, product_.weights);
    load_x(team_ * BQ_SEGMENT_CHUNKS, 0);
    ring_.fill();
    Epilogue epilogue;
    if (team_ == 0) epilogue = Epilogue(product_, 0, tile());

    // Successive rounds use the two buffers of x and of sums in turn.
    const int32_t round_chunks = product_.shape.teams * BQ_SEGMENT_CHUNKS;
    Sums totals = {};
    ptx::cp_async_wait_all();
    __syncthreads();
    for (int32_t round = 0, buffer = 0; round < layout.chunks; round += round_chunks, buffer ^= 1) {
      const int32_t first = round + team_ * BQ_SEGMENT_CHUNKS;
      load_x(first + round_chunks, buffer ^ 1);
      Sums sums = {};
      with_decoder<Decoder>(needs_fallback, [&](auto decoder) {
        multiply_segment(decoder, min(layout.chunks - first, BQ_SEGMENT_CHUNKS), buffer, sums);
      });
      slot(buffer, team_) = {sums[0], sums[1], sums[2], sums[3]};
      ptx::cp_async_wait_all();
      __syncthreads();
      if (team_ == 0) add_in_order(buffer, totals);
    }
    if (team_ == 0) epilogue.store<kDtype>(product_, {0, 0, first_row_, rows_}, totals);
  }

 private:
  using Ring = SkinnyRing<Decoder>;
  using Sums = float[4];
  static constexpr int kDtype = Decoder::kOperandDtype;

  BQ_DEVICE static uint32_t lane() { return threadIdx.x % 32; }
  BQ_DEVICE int32_t tile() const {
    return blockIdx.x * product_.shape.panel_tiles + tile_in_panel_;
  }

  BQ_DEVICE uint32_t x_address(int32_t buffer) const {
    return smem_ + (buffer * product_.shape.teams + team_) * product_.smem.x_bytes;
  }

  BQ_DEVICE float4 &slot(int32_t buffer, int32_t team) const {
    const uint32_t team_slots =
        (buffer * product_.shape.teams + team) * product_.shape.panel_tiles * 32;
    return ptx::shared<float4>(smem_ + product_.smem.partials + (team_slots + threadIdx.x) * 16);
  }

  // The warps of a team divide the rows of its segment. Columns past K are filled with zeros, and
  // their address is not read.
  BQ_DEVICE void load_x(int32_t first_chunk, int32_t buffer) const {
    if (first_chunk >= product_.layout.chunks) return;
    const uint32_t column = first_chunk * BQ_CHUNK_COLS + lane() * 8;
    const int32_t columns_left = product_.k - column;
    const bool is_whole = product_.k - first_chunk * BQ_CHUNK_COLS >= BQ_SEGMENT_COLS;
#pragma unroll 1
    for (int32_t row = tile_in_panel_; row < rows_; row += product_.shape.panel_tiles) {
      const char *source =
          product_.x + uint32_t(first_row_ + row) * product_.x_pitch + 2 * uint64_t{column};
      const uint32_t target = x_address(buffer) + row * BQ_SKINNY_X_PITCH + lane() * 16;
      if (is_whole) {
#pragma unroll
        for (int offset = 0; offset < 2 * BQ_SEGMENT_COLS; offset += 512)
          ptx::cp_async_ca(target + offset, source + offset, 16);
      } else {
#pragma unroll 1
        for (int offset = 0; offset < 2 * BQ_SEGMENT_COLS; offset += 512)
          ptx::cp_async_ca(target + offset, source + offset,
                           2 * max(0, min(8, columns_left - offset / 2)));
      }
    }
  }

  // One chain of steps, from zero. A row past the last repeats it, so x needs no room for it.
  template <class Chosen>
  BQ_DEVICE void multiply_segment(Chosen decoder, int32_t chunks, int32_t buffer, Sums &sums) {
    const ChunkAddresses own = {ptx::opaque(lane() * 16),
                                ptx::opaque(lane_scales_offset<Decoder>(product_.layout)),
                                smem_ + product_.smem.table};
    uint32_t x =
        x_address(buffer) + min(lane() % 8, rows_ - 1) * BQ_SKINNY_X_PITCH + lane() / 8 * 16;
#pragma unroll 1
    for (; chunks >= Ring::kStageChunks; chunks -= Ring::kStageChunks) {
      ring_.await_stage();
#pragma unroll
      for (int chunk = 0; chunk < Ring::kStageChunks; chunk++, x += 2 * BQ_CHUNK_COLS)
        accumulate(decoder, ring_.addresses(own, chunk), x, sums);
      ring_.refill_stage();
    }
    // Only the last stage of a row can be partial.
    if (chunks > 0) ring_.await_stage();
#pragma unroll 1
    for (int chunk = 0; chunk < chunks; chunk++, x += 2 * BQ_CHUNK_COLS)
      accumulate(decoder, ring_.addresses(own, chunk), x, sums);
  }

  template <class Chosen>
  BQ_DEVICE void accumulate(Chosen decoder, const ChunkAddresses &weights, uint32_t x,
                            Sums &sums) const {
    decoder.load(product_.layout, weights);
#pragma unroll
    for (int first_step = 0; first_step < BQ_CHUNK_STEPS; first_step += kBatchSteps) {
      Batch batch;
      decoder.decode(product_.layout, first_step, batch);
#pragma unroll
      for (int step = 0; step < kBatchSteps; step += 2) {
        uint32_t activations[4];
        ptx::ldmatrix_x4(x + (first_step + step) * 2 * BQ_STEP_COLS, activations);
        ptx::mma_m16n8k16<kDtype>(sums, batch[step], activations);
        ptx::mma_m16n8k16<kDtype>(sums, batch[step + 1], activations + 2);
      }
    }
  }

  // A team that had no segment in the last round left zeros, which change nothing.
  BQ_DEVICE void add_in_order(int32_t buffer, Sums &totals) const {
#pragma unroll 4
    for (int32_t team = 0; team < product_.shape.teams; team++)
      add_quad(slot(buffer, team), totals);
  }

  const Product &product_;
  const uint32_t smem_, team_, tile_in_panel_;
  const int32_t first_row_, rows_;
  Ring ring_;
};

#endif

template <class Decoder>
__global__ void __launch_bounds__(BQ_SKINNY_MAX_WARPS * 32,
                                  BQ_SKINNY_RESIDENT_WARPS / BQ_SKINNY_MAX_WARPS)
    multiply_skinny(const __grid_constant__ Product product) {
#ifdef BQ_HAS_WGMMA
  extern __shared__ uint4 skinny_smem[];
  SkinnyWarp<Decoder>(product, ptx::shfl_uniform(ptx::cvta_to_shared(skinny_smem))).multiply();
#endif
}

template <int kDtype>
bq_status launch_skinny(const bq_context &context, const bq_matmul_launch &plan,
                        const Product &product) {
  const dim3 grid(plan.panels, plan.ctas / plan.panels),
      threads(32 * plan.shape.panel_tiles, plan.shape.teams);
  return with_decoder_class<kDtype>(plan.layout.decoder, [&](auto decoder) {
    constexpr auto kKernel = multiply_skinny<decltype(decoder)>;
    BQ_TRY(allow_all_shared_memory<kKernel>(context.device, 0));
    return launch(kKernel, context, grid, threads, product, plan.smem.bytes, true);
  });
}

}  // namespace bq
