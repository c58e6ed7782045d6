// The product on Hopper's wgmma, fed by TMA.
//
// Only wgmma's left operand can come from registers, so the kernel computes the transpose: the
// weights are A, decoded by the warp that multiplies them, and x is B, read from shared memory.
// One warpgroup fills a ring of stages, each a chunk of x and of the panel. Two warpgroups
// consume them, and each decodes its next steps while the previous ones run.
#pragma once

#include "gpu/matmul/decoders.cuh"
#include "gpu/matmul/epilogue.cuh"
#include "gpu/matmul/launchers.h"
#include "gpu/matmul/split_k.cuh"
#include "gpu/runtime/launch.h"

namespace bq {

BQ_INLINE constexpr int wgmma_resident_ctas(int x_rows) {
  return x_rows <= BQ_WGMMA_MAX_SHARING_ROWS ? 2 : 1;
}

#ifdef BQ_HAS_WGMMA

template <class Decoder, int kXRows>
class WgmmaWarp {
 public:
  BQ_DEVICE WgmmaWarp(const WgmmaProduct &arguments, uint32_t smem)
      : arguments_(arguments),
        product_(arguments.product),
        smem_(smem),
        warp_(ptx::shfl_uniform(threadIdx.x / 32)),
        split_(product_, smem, warp_) {}

  BQ_DEVICE bool is_consumer() const { return warp_ < BQ_WGMMA_CONSUMER_WARPS; }

  // Lanes that initialize barriers do so one after another, at 60 cycles each, so warps share that.
  BQ_DEVICE void initialize() const {
    if (is_consumer() && ptx::elect_sync()) {
#pragma unroll
      for (int first = 0; first < BQ_WGMMA_MAX_STAGES; first += BQ_WGMMA_CONSUMER_WARPS) {
        ptx::mbarrier_init(&barriers().full[first + warp_], 1);
        ptx::mbarrier_init(&barriers().empty[first + warp_], split_.panel_tiles()
                                                                 << product_.shape.multicast);
      }
      split_.initialize_barriers();
      ptx::fence_mbarrier_init();
    }
    if (!is_consumer() && threadIdx.x % 32 == 0) ptx::prefetch_tensormap(copy().map);
    fill_table<Decoder>(product_.layout, smem_ + product_.smem.table);
    __syncthreads();
    if (split_.cluster_split() | product_.shape.multicast) ptx::barrier_cluster();
  }

  // A stage takes four copies, and each producer warp issues one. A warpgroup runs at the pace of
  // its slowest warp, so one producer doing all would slow its scheduler's consumers, and so all.
  BQ_DEVICE void produce() const {
    const Copy copy = this->copy();
    if (copy.is_x && product_.shape.multicast && warp_ % 2 != multicast_rank()) return;
    Cursor cursors[] = {start_of_ring(0), start_of_ring(1)};
    ProductScheduler<kXRows> scheduler(product_);
    WorkItem item;
    for (uint32_t index = first_item(); scheduler.find(product_, index, item);
         index += item_step()) {
      const int32_t row =
          copy.is_x ? item.first_row : item.expert * product_.layout.tiles + first_tile(item);
      await_previous_launch();
      for (int32_t first = split_.cta() * BQ_SEGMENT_CHUNKS; first < product_.layout.chunks;
           first += split_.round_chunks()) {
#pragma unroll 1
        for (int32_t chunk = first; chunk < min(first + BQ_SEGMENT_CHUNKS, product_.layout.chunks);
             chunk++) {
          load(copy, row, chunk, cursors[0]);
          const int32_t second = chunk + (BQ_SEGMENT_CHUNKS << split_.cluster_split());
          if (split_.teams() == 2 && second < product_.layout.chunks)
            load(copy, row, second, cursors[1]);
        }
      }
    }
    // A CTA must not exit while the other can still arrive on its barriers.
    for (int32_t i = 0; product_.shape.multicast && i < product_.shape.stages;
         i++, cursors[0].advance())
      ptx::mbarrier_wait(&barriers().empty[cursors[0].stage], cursors[0].parity ^ 1);
  }

  BQ_DEVICE void consume() {
    ProductScheduler<kXRows> scheduler(product_);
    fill_dead_rows(product_, scheduler, BQ_WGMMA_CONSUMER_WARPS * 32);
    WorkItem item;
    if (!scheduler.find(product_, first_item(), item)) return;
    await_previous_launch();
    with_decoder<Decoder>(read_needs_fallback(product_.layout, product_.weights),
                          [&](auto decoder) {
                            Cursor cursor = start_of_ring(split_.team());
                            uint32_t index = first_item();
                            do {
                              multiply_item(decoder, item, cursor);
                            } while (scheduler.find(product_, index += item_step(), item));
                          });
    // A CTA must not exit while the other can still arrive on its barriers.
    if (split_.cluster_split()) split_.await_free_slot();
  }

 private:
  static constexpr int kDtype = Decoder::kOperandDtype;
  // TMA swizzles rows of 128 bytes, so a chunk of x is two boxes.
  static constexpr int kBoxCols = 64, kBoxBytes = kXRows * 128;
  using Sums = float[kXRows / 2];

  // A place in a team's ring. `stage` counts the stages of all teams.
  struct Cursor {
    int32_t first, end, stage;
    uint32_t parity;

    BQ_DEVICE void advance() {
      if (++stage == end) {
        stage = first;
        parity ^= 1;
      }
    }
  };

  // A producer's part of each stage: the codes, the scales or one box of x.
  struct Copy {
    const CUtensorMap *map;
    uint32_t target, target_pitch;                   // in stage 0, and from stage to stage
    int32_t chunk_shift, chunk_width, first_column;  // give the box's column in the map
    bool is_x;
  };

  BQ_DEVICE WgmmaBarriers &barriers() const {
    return ptx::shared<WgmmaBarriers>(smem_ + product_.smem.barriers);
  }

  BQ_DEVICE int32_t multicast_rank() const { return blockIdx.x & product_.shape.multicast; }
  BQ_DEVICE uint32_t first_item() const { return __clusterIdx().x; }
  BQ_DEVICE uint32_t item_step() const { return __clusterGridDimInClusters().x; }

  BQ_DEVICE int32_t first_tile(const WorkItem &item) const {
    return ((item.panel << product_.shape.multicast) + multicast_rank()) * split_.panel_tiles();
  }

  BQ_DEVICE Cursor start_of_ring(int32_t team) const {
    const int32_t first = ptx::shfl_uniform(team * product_.shape.stages);
    return {first, int32_t(ptx::shfl_uniform(first + product_.shape.stages)), first, 0};
  }

  // A stage of weights holds the panel's codes, then its scales. Their maps count in units of eight
  // bytes. TMA fills what lies past x or past the weights with zeros.
  BQ_DEVICE Copy copy() const {
    const bq_gpu_layout &layout = product_.layout;
    const uint32_t part = warp_ % 4, codes = smem_ + product_.smem.weights,
                   pitch = product_.smem.weights_pitch;
    if (part < 2)
      return {&arguments_.x_map, smem_ + part * kBoxBytes, 2 * kBoxBytes, 0,
              BQ_CHUNK_COLS,     int32_t(part) * kBoxCols, true};
    if (part == 2)
      return {&arguments_.codes_map, codes, pitch, 0, layout.chunk_bytes / 8, 0, false};
    return {&arguments_.scales_map,
            codes + split_.panel_tiles() * layout.chunk_bytes,
            pitch,
            layout.span_shift,
            layout.span_bytes / 8,
            0,
            false};
  }

  BQ_DEVICE void load(const Copy &copy, int32_t row, int32_t chunk, Cursor &cursor) const {
    uint64_t *full = &barriers().full[cursor.stage];
    const uint32_t target = copy.target + cursor.stage * copy.target_pitch;
    const int32_t column = (chunk >> copy.chunk_shift) * copy.chunk_width + copy.first_column;
    ptx::mbarrier_wait(&barriers().empty[cursor.stage], cursor.parity ^ 1);
    if (ptx::elect_sync()) {
      if (warp_ % 4 == 3)
        ptx::mbarrier_arrive_expect_tx(full, 2 * kBoxBytes + product_.smem.weights_bytes);
      if (copy.is_x && product_.shape.multicast) {
        ptx::cp_async_bulk_tensor_multicast(target, copy.map, column, row, full);
      } else {
        ptx::cp_async_bulk_tensor_load(target, copy.map, column, row, full);
      }
    }
    cursor.advance();
  }

  template <class Chosen>
  BQ_DEVICE void multiply_item(Chosen decoder, const WorkItem &item, Cursor &cursor) {
    const Epilogue epilogue(product_, item.expert, first_tile(item) + split_.tile_in_panel());
    Sums totals = {};
    for (int32_t round = 0; round < product_.layout.chunks; round += split_.round_chunks()) {
      const int32_t chunks = product_.layout.chunks - round - split_.rank() * BQ_SEGMENT_CHUNKS;
#if __CUDACC_VER_MAJOR__ >= 13
      Sums sums;
#else
      // The first step ignores these zeros, but without them CUDA 12 serializes every wgmma.
      Sums sums = {};
#endif
      if (!SplitK<kXRows>::kIsPossible || chunks > 0) {
        multiply_segment(decoder, min(chunks, BQ_SEGMENT_CHUNKS), cursor, sums);
      } else {
#pragma unroll
        for (float &sum : sums) sum = 0.0f;
      }
      split_.add(sums, totals);
    }
    split_.add_pending(totals);
    if (split_.is_owner()) epilogue.store<kDtype>(product_, item, totals);
  }

  // One chain of steps, from zero.
  template <class Chosen>
  BQ_DEVICE void multiply_segment(Chosen decoder, int32_t chunks, Cursor &cursor,
                                  Sums &sums) const {
    const bq_gpu_layout &layout = product_.layout;
    // With multicast both CTAs' producers write a stage, so two lanes tell them that it is free.
    const uint32_t lane = threadIdx.x % 32;
    const bool releases = lane <= product_.shape.multicast;
    const uint32_t empty = ptx::opaque(ptx::mapa(ptx::cvta_to_shared(barriers().empty),
                                                 split_.cta() + (lane & product_.shape.multicast)));
    const uint32_t codes = ptx::opaque(split_.tile_in_panel() * layout.chunk_bytes + lane * 16);
    const uint32_t scales = ptx::opaque(split_.panel_tiles() * layout.chunk_bytes +
                                        split_.tile_in_panel() * layout.span_bytes +
                                        lane_scales_offset<Decoder>(layout));
    const uint32_t x_ring = ptx::shfl_uniform(ptx::wgmma_address(smem_));
    Batch batches[2];
    int32_t previous_stage = 0, chunk = 0;
#pragma unroll 1
    do {
      ptx::mbarrier_wait(&barriers().full[cursor.stage], cursor.parity);
      const uint32_t weights =
          smem_ + product_.smem.weights + cursor.stage * product_.smem.weights_pitch;
      decoder.load(layout, {weights + codes, weights + scales, smem_ + product_.smem.table});
      const uint64_t x = ptx::wgmma_descriptor(x_ring + cursor.stage * (2 * kBoxBytes / 16));
#pragma unroll
      for (int box = 0; box < 2; box++) {
        decoder.decode(layout, box * kBatchSteps, batches[box]);
#pragma unroll
        for (Operand &fragment : batches[box]) ptx::pin(fragment);
        ptx::wgmma_fence();
#pragma unroll
        for (int step = 0; step < kBatchSteps; step++) {
          const int offset = box * kBoxBytes + step * 2 * BQ_STEP_COLS;
          ptx::wgmma<kDtype>(sums, batches[box][step], x + offset / 16, offset > 0 || chunk > 0);
        }
        ptx::wgmma_commit_group();
        // The batch before this one has now finished with its fragments and its stage.
        ptx::wgmma_wait_group<1>();
        if (box == 0)
          ptx::mbarrier_arrive_cluster(empty + 8 * previous_stage, releases && chunk > 0);
      }
      previous_stage = cursor.stage;
      cursor.advance();
    } while (++chunk < chunks);
    ptx::wgmma_wait_group<0>();
    ptx::pin(sums);
    ptx::mbarrier_arrive_cluster(empty + 8 * previous_stage, releases);
  }

  const WgmmaProduct &arguments_;
  const Product &product_;
  const uint32_t smem_;
  const int32_t warp_;
  SplitK<kXRows> split_;
};

#endif

template <class Decoder, int kXRows>
__global__ void __launch_bounds__(BQ_WGMMA_THREADS, wgmma_resident_ctas(kXRows))
    multiply_wgmma(const __grid_constant__ WgmmaProduct arguments) {
#ifdef BQ_HAS_WGMMA
  // Swizzled boxes must start at multiples of 1024 bytes.
  extern __shared__ __align__(1024) uint4 wgmma_smem[];
  WgmmaWarp<Decoder, kXRows> warp(arguments, ptx::shfl_uniform(ptx::cvta_to_shared(wgmma_smem)));
  warp.initialize();
  // The producers hand the consumers the registers that they do not need.
  constexpr bool kSharesSm = wgmma_resident_ctas(kXRows) == 2;
  if (warp.is_consumer()) {
    ptx::setmaxnreg_inc<kSharesSm ? 104 : 232>();
    warp.consume();
  } else {
    ptx::setmaxnreg_dec<kSharesSm ? 32 : 40>();
    warp.produce();
  }
#endif
}

template <int kDtype>
bq_status launch_wgmma(const bq_context &context, const bq_matmul_launch &plan,
                       const WgmmaProduct &arguments) {
  const bq_matmul_shape &shape = plan.shape;
  const int cluster_ctas = shape.cluster_split || shape.multicast ? 2 : 0;
  return with_decoder_class<kDtype>(plan.layout.decoder, [&](auto decoder) {
#define BQ_LAUNCH(rows)                                                                        \
  if (shape.x_rows == rows) {                                                                  \
    constexpr auto kKernel = multiply_wgmma<decltype(decoder), rows>;                          \
    BQ_TRY(allow_all_shared_memory<kKernel>(context.device, 0));                               \
    return launch(kKernel, context, plan.ctas, plan.threads, arguments, plan.smem.bytes, true, \
                  cluster_ctas);                                                               \
  }
    BQ_WGMMA_X_ROWS(BQ_LAUNCH)
#undef BQ_LAUNCH
    return bq_fail(BQ_UNSUPPORTED, "no wgmma kernel takes %d rows of x", shape.x_rows);
  });
}

}  // namespace bq
