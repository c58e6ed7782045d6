// Quantization through tiles in shared memory: any direction, or two from one read, for one
// matrix or a group. Each dtype is compiled in a file of its own, so that they build in parallel.
#pragma once

#include "gpu/casts/tile/loader.cuh"
#include "gpu/casts/tile/writer.cuh"

#ifndef __CUDACC_RTC__
#include "gpu/casts/tile/launch.h"
#endif

namespace bq {

// One direction of one tile, as an encoder warp sees it.
template <int kDtype, int kPreset>
class TilePass {
 public:
  const bool by_column;
  const int lines, length;

  BQ_DEVICE TilePass(const Encoder<kDtype, kPreset> &encoder, const FragmentReader<kDtype> &reader,
                     const bq_cast_job &job, int output, const Tile &tile, uint32_t stage,
                     TileControl &control)
      : by_column(job.quantized[output].direction != BQ_ROW),
        lines(by_column ? tile.cols : tile.rows),
        length(by_column ? tile.rows : tile.cols),
        encoder_(encoder),
        reader_(reader),
        job_(job),
        output_(output),
        q_(job.quantized[output]),
        transforms_(ptx::opaque(q_.hadamard)),
        keeps_orientation_(ptx::opaque(q_.direction == BQ_COL)),
        tile_(tile),
        stage_(stage),
        control_(control) {}

  // Encodes the tile's codes and scales into `buffer`. `random` is used only if kStochastic.
  template <bool kStochastic>
  BQ_DEVICE void encode(const CodeWriter &writer, bq_tensor_scale tensor, const bq_random &random,
                        uint32_t buffer) const {
    if (encoder_.recipe.square) reduce_squares();
    bq_block_scale scales[2] = {};
#pragma unroll 1
    for (int subtile = 0; subtile < BQ_SUBTILES_PER_WARP && has_lines(subtile); subtile++) {
      Fragment<kDtype> runs[2];
      uint32_t amaxes[2];
      read(subtile, runs);
      if (encoder_.recipe.square) {
        square_amaxes(subtile, amaxes);
      } else {
        block_amaxes(runs, amaxes);
      }
      if (encoder_.recipe.per_line) {
        const float *amax = line_amax_of_lane(job_, output_, tile_, subtile);
        tensor = encoder_.tensor_scale_of(amax ? *amax : 0.0f);
      }
      // A square that has candidates is a warp's two subtiles, so one choice serves both.
      if (!(encoder_.recipe.candidates && encoder_.recipe.square && subtile)) {
        scales[0] = encoder_.scale(tensor, amaxes[0]);
        scales[1] = encoder_.recipe.block == BQ_RUN ? encoder_.scale(tensor, amaxes[1]) : scales[0];
        if (encoder_.recipe.candidates) choose_among_candidates(subtile, tensor, amaxes, scales);
      }
      writer.write_scales(buffer, subtile, scales[0].stored, scales[1].stored);

      uint32_t words[2][4];
      if constexpr (kStochastic) {
        const uint32_t line =
            uint32_t(by_column ? tile_.col : tile_.row) + reader_.first_line() + 8 * subtile;
        const uint32_t run =
            uint32_t(by_column ? tile_.row : tile_.col) / BQ_RUN + threadIdx.x % 4 * 2;
#pragma unroll
        for (int i = 0; i < 2; i++) bq_random_words(&random, line, run + i, words[i]);
      }
      Codes codes[2];
#pragma unroll
      for (int i = 0; i < 2; i++)
        codes[i] = encoder_.encode(runs[i], amaxes[i], scales[i].factor,
                                   kStochastic ? &words[i] : nullptr);
      if (may_use(BQ_USE_COL) && keeps_orientation_) {
        writer.write_down_column(buffer, subtile, codes);
      } else {
        writer.write_along_row(buffer, subtile, codes);
      }
    }
  }

 private:
  static BQ_DEVICE int in_tile(int subtile) {
    return threadIdx.x / 32 * BQ_SUBTILES_PER_WARP + subtile;
  }

  BQ_DEVICE bool has_lines(int subtile) const { return 8 * in_tile(subtile) < lines; }

  BQ_DEVICE void read(int subtile, Fragment<kDtype> (&runs)[2]) const {
    reader_.read(stage_, by_column, subtile, runs);
    if (!may_use(BQ_USE_HADAMARD) || !transforms_) return;
#pragma unroll
    for (Fragment<kDtype> &run : runs) run.transform(q_.hadamard_signs);
  }

  BQ_DEVICE void block_amaxes(const Fragment<kDtype> (&runs)[2], uint32_t (&amaxes)[2]) const {
    amaxes[0] = encoder_.amax(runs[0]);
    amaxes[1] = encoder_.amax(runs[1]);
    if (encoder_.recipe.block == BQ_RUN) return;
    const bool is_stale =
        encoder_.recipe.block > kLaneElements && int(threadIdx.x % 4) * kLaneElements >= length;
    amaxes[0] = amaxes[1] =
        encoder_.block_amax(is_stale ? 0 : max(amaxes[0], amaxes[1]), kLaneElements);
  }

  BQ_DEVICE void load_weights(RunWeights (&weights)[2]) const {
    const bq_member member = member_of(job_, tile_.member);
    const float *importance = bq_member_importance(&job_, output_, tile_.member, &member);
    const int64_t corner = by_column ? tile_.row : tile_.col;
    float largest[2];
#pragma unroll
    for (int i = 0; i < 2; i++)
      largest[i] = weights[i].load(
          importance, corner + threadIdx.x % 4 * kLaneElements + i * BQ_RUN, corner + length);
#pragma unroll
    for (int i = 0; i < 2; i++)
      weights[i].make_relative(encoder_.recipe.block == BQ_RUN ? largest[i]
                                                               : fmaxf(largest[0], largest[1]));
  }

  BQ_DEVICE void choose_among_candidates(int first_subtile, bq_tensor_scale tensor,
                                         const uint32_t (&amaxes)[2],
                                         bq_block_scale (&scales)[2]) const {
    const bq_recipe &recipe = encoder_.recipe;
    RunWeights weights[2] = {};
    if (bq_searches(&recipe)) load_weights(weights);
    choose_candidates<kDtype>(
        recipe, tensor, amaxes, scales, [&](const bq_scoring *scorings, float *errors) {
          errors[0] = errors[1] = 0.0f;
#pragma unroll 1
          for (int subtile = first_subtile; subtile <= first_subtile + recipe.square; subtile++) {
            Fragment<kDtype> runs[2];
            read(subtile, runs);
#pragma unroll
            for (int i = 0; i < 2; i++) {
              const float error = run_error<Encoder<kDtype, kPreset>::kIsTuned>(
                  recipe, scorings[i], runs[i], amaxes[i], weights[i]);
              if (reader_.first_line() + 8 * subtile < lines) errors[i] += error;
            }
          }
          if (recipe.block > BQ_RUN) errors[0] = errors[1] = errors[0] + errors[1];
          for (int lanes = 16; recipe.square && lanes >= 4; lanes /= 2) {
#pragma unroll
            for (int i = 0; i < 2; i++) errors[i] += __shfl_xor_sync(kFullMask, errors[i], lanes);
          }
        });
  }

  // Reads the tile a first time, and leaves each subtile's amaxes in a table. That is needed
  // because a square block spans the lines of several warps.
  BQ_DEVICE void reduce_squares() const {
    const int lane = threadIdx.x % 32;
    // Wait until the previous pass has read the table.
    ptx::bar_sync(BQ_ENCODER_THREADS);
#pragma unroll 1
    for (int subtile = 0; subtile < BQ_SUBTILES_PER_WARP; subtile++) {
      uint32_t amaxes[2] = {};
      if (has_lines(subtile)) {
        Fragment<kDtype> runs[2];
        read(subtile, runs);
        block_amaxes(runs, amaxes);
      }
#pragma unroll
      for (int i = 0; i < 2; i++) {
        for (int lanes = 4; lanes < 32; lanes *= 2)
          amaxes[i] = max(amaxes[i], __shfl_xor_sync(kFullMask, amaxes[i], lanes));
        if (lane < 4) control_.square_amaxes[in_tile(subtile)][2 * lane + i] = amaxes[i];
      }
    }
    ptx::bar_sync(BQ_ENCODER_THREADS);
  }

  BQ_DEVICE void square_amaxes(int subtile, uint32_t (&amaxes)[2]) const {
    const int subtiles = encoder_.recipe.block / 8;
    amaxes[0] = amaxes[1] = 0;
#pragma unroll 2
    for (int other = 0; other < subtiles; other++) {
      const uint32_t *of_lane =
          control_.square_amaxes[in_tile(subtile) ^ other] + threadIdx.x % 4 * 2;
      amaxes[0] = max(amaxes[0], of_lane[0]);
      amaxes[1] = max(amaxes[1], of_lane[1]);
    }
  }

  const Encoder<kDtype, kPreset> &encoder_;
  const FragmentReader<kDtype> &reader_;
  const bq_cast_job &job_;
  const int output_;
  const bq_quantized &q_;
  const uint32_t transforms_, keeps_orientation_;
  const Tile &tile_;
  const uint32_t stage_;
  TileControl &control_;
};

// Writes each member's tensor scale. This is done apart from the tiles, since an empty member has
// none.
template <class Encoder>
BQ_DEVICE void write_tensor_scales(const Encoder &encoder, const bq_cast_job &job) {
  if (!encoder.has_tensor_scale() || sizes_were_refused(job)) return;
  const int count = (job.grouped ? job.groups.members : 1) * 2;
#pragma unroll 1
  for (int64_t i = int64_t{blockIdx.x} * BQ_ENCODER_THREADS + threadIdx.x; i < count;
       i += int64_t{gridDim.x} * BQ_ENCODER_THREADS) {
    const int output = i % 2;
    if (output < job.quantized_count)
      job.quantized[output].tensor_scale[i / 2] = encoder.tensor_scale(job, output, i / 2).stored;
  }
}

// The storing warp copies one output of a tile to global memory. It returns once it has read all of
// `buffer`.
template <class Encoder>
BQ_DEVICE void store_output(const Encoder &encoder, const TileArguments &arguments, int output,
                            const Tile &tile, uint32_t buffer) {
  const bq_quantized &q = arguments.job.quantized[output];
  const TileTarget target = tile.targets[output];
  const int bits = encoder.format.bits, lane = threadIdx.x % 32;
  const OutputLayout layout(encoder.recipe, bits);
  const CodeCopy copy(layout, bits, target, buffer);
  const bool by_row = q.direction == BQ_ROW;
  if (target.route == Route::kAligned) {
    copy.copy_aligned();
  } else if (may_use(BQ_USE_UNALIGNED_CODES) && target.route == Route::kUnalignedByStoreWarp) {
#pragma unroll 1
    for (int top = 0; top < target.data_rows; top += copy.kWarpRows) copy.copy_unaligned(top);
  } else if (target.route == Route::kTma && lane * kBoxRows < target.data_rows) {
#ifdef BQ_HAS_TMA
    const bool transposed = q.direction == BQ_TRANSPOSE;
    const int x = int(transposed ? tile.row : tile.col) / 8 * bits,
              y = transposed ? tile.col : tile.row;
    ptx::cp_async_bulk_tensor_store(&arguments.code_maps[output], x, y + lane * kBoxRows,
                                    buffer + layout.box_start(lane));
#endif
  }
  const int lines = by_row ? tile.rows : tile.cols, length = by_row ? tile.cols : tile.rows;
  copy_scales_out(encoder, buffer, target, q.scale_layout, lines, length);
#ifdef BQ_HAS_TMA
  if (target.route == Route::kTma) ptx::cp_async_bulk_commit_and_wait_read();
#endif
}

template <int kDtype, int kPreset, bool kStochastic, class Source>
BQ_DEVICE void quantize_each_tile(const TileArguments &arguments, const Source &from) {
  __shared__ TileControl control;
  const bq_cast_job &job = arguments.job;
  const TileConfig &config = arguments.config;
  const Encoder<kDtype, kPreset> encoder(arguments);
  TileRing<kDtype, Source> ring(arguments, control);
  if (bq_is_noop(&job.options)) return;

  if (ring.is_loading_warp()) {
    ring.load_all(
        [&](const TileCoord &place, Tile &tile) {
          tile.targets[0] = describe_target(encoder, job, 0, place, config.tma_stores[0]);
          if (job.quantized_count == 2)
            tile.targets[1] = describe_target(encoder, job, 1, place, config.tma_stores[1]);
        },
        [&](const Tile &tile) {
          for (int output = 0; output < job.quantized_count; output++) {
            if (config.prefetches_scales[output])
              prefetch_scales(tile.targets[output], bq_scale_bytes(&encoder.recipe));
          }
        });
    return;
  }

  // Each direction of each tile passes through the next output buffer.
  RingCursor buffer_cursor;
  const auto buffer = [&] {
    return dynamic_shared_start() + config.stages * ring.kStageBytes +
           buffer_cursor.index * OutputLayout(encoder.recipe, encoder.format.bits).bytes();
  };

  if (threadIdx.x >= BQ_ENCODER_THREADS) {
    for (int output = 0;;
         output ^= job.quantized_count - 1, buffer_cursor.advance(config.output_buffers)) {
      ptx::mbarrier_wait(&control.outputs.full[buffer_cursor.index], buffer_cursor.parity);
      const Tile &tile = control.outgoing[buffer_cursor.index];
      if (tile.rows == 0) return;
      store_output(encoder, arguments, output, tile, buffer());
      ptx::mbarrier_arrive(&control.outputs.empty[buffer_cursor.index]);
    }
  }

  write_tensor_scales(encoder, job);
  const FragmentReader<kDtype> reader;
  const CodeWriter writer(encoder.recipe, encoder.format.bits, reader.first_line());
  const uint64_t seed = kStochastic ? bq_seed(&job.options) : 0,
                 offset = kStochastic ? bq_offset(&job.options) : 0;
  ring.use_all(from, [&](const Tile &tile, uint32_t stage) {
#pragma unroll 1
    for (int output = 0; output < job.quantized_count;
         output++, buffer_cursor.advance(config.output_buffers)) {
      const bq_quantized &q = job.quantized[output];
      const TilePass<kDtype, kPreset> pass(encoder, reader, job, output, tile, stage, control);
      const bq_random random = bq_random_of(&job.options, seed, offset, q.direction, tile.member);
      const bq_tensor_scale tensor = tile.targets[output].tensor;
      ptx::mbarrier_wait(&control.outputs.empty[buffer_cursor.index], buffer_cursor.parity ^ 1);
      if (const uint32_t word = BQ_ENCODER_THREADS - 1 - threadIdx.x; word < sizeof tile / 8) {
        reinterpret_cast<uint64_t *>(&control.outgoing[buffer_cursor.index])[word] =
            reinterpret_cast<const uint64_t *>(&tile)[word];
      }
      pass.template encode<kStochastic>(writer, tensor, random, buffer());
      if (output == job.quantized_count - 1) ring.release();
      if (may_use(BQ_USE_UNALIGNED_CODES) &&
          tile.targets[output].route == Route::kUnalignedByEncoders) {
        __syncwarp();
        const int bits = encoder.format.bits;
        CodeCopy(OutputLayout(encoder.recipe, bits), bits, tile.targets[output], buffer())
            .copy_unaligned(threadIdx.x / 32 * CodeCopy::kWarpRows);
      }
#ifdef BQ_HAS_TMA
      if (config.tma_stores[output]) ptx::fence_proxy_async();
#endif
      ptx::mbarrier_arrive(&control.outputs.full[buffer_cursor.index]);
    }
  });
  ptx::mbarrier_wait(&control.outputs.empty[buffer_cursor.index], buffer_cursor.parity ^ 1);
  if (threadIdx.x == 0) control.outgoing[buffer_cursor.index].rows = 0;
  ptx::mbarrier_arrive(&control.outputs.full[buffer_cursor.index]);
}

#ifndef __CUDACC_RTC__
template <int kDtype, int kPreset, bool kStochastic>
__global__ void __launch_bounds__(BQ_TILE_THREADS, kDtype == BQ_FLOAT32 ? 1 : BQ_TILE_CTAS_PER_SM)
    quantize_tiles_kernel(const __grid_constant__ TileArguments arguments) {
  quantize_each_tile<kDtype, kPreset, kStochastic>(arguments, NoPrologue());
}

template <int kDtype>
bq_status launch_quantize_tiles(const bq_context &context, const TileArguments &arguments) {
  const bq_recipe &recipe = arguments.job.recipe;
  const auto stochastic = [&](auto preset) {
    return launch_tiles<quantize_tiles_kernel<kDtype, decltype(preset)::value, true>>(context,
                                                                                      arguments);
  };
  const auto nearest = [&](auto preset) {
    return launch_tiles<quantize_tiles_kernel<kDtype, decltype(preset)::value, false>>(context,
                                                                                       arguments);
  };
  const bool is_plain = bq_has_plain_scales(&recipe);
  if (arguments.job.options.rounding == BQ_STOCHASTIC)
    return is_plain ? with_preset(recipe, stochastic) : stochastic(Constant<kAnyChoice>());
  if (is_plain)
    return with_preset<kMxfp8Squares, kNvfp4Squares, kFp8Squares, kAnyMxfp4, kAnyNvfp4>(recipe,
                                                                                        nearest);
  // Only bfloat16, which training uses, is worth the time that more kernels take to compile.
  if constexpr (kDtype == BQ_BFLOAT16)
    return with_first_fitting<kNvfp4Lines, kFourOverSix, kAnyChoice>(recipe, nearest);
  else
    return nearest(Constant<kAnyChoice>());
}
#endif

}  // namespace bq
