// The amax pass through tiles: for each member of a group, for each line, and of
// Hadamard-transformed values.
#pragma once

#include "gpu/casts/tile/loader.cuh"

namespace bq {

template <int kDtype>
BQ_DEVICE uint32_t amax_of_lane(const FragmentReader<kDtype> &reader, const bq_quantized &q,
                                bool by_column, uint32_t stage, int subtile) {
  Fragment<kDtype> runs[2];
  reader.read(stage, by_column, subtile, runs);
  uint32_t amax = 0;
#pragma unroll
  for (Fragment<kDtype> &run : runs) {
    if (q.hadamard) run.transform(q.hadamard_signs);
    amax = max(amax, run.template amax<false>());
  }
  return amax;
}

template <int kDtype>
BQ_DEVICE uint32_t amax_of_warp(const FragmentReader<kDtype> &reader, const bq_quantized &q,
                                const Tile &tile, uint32_t stage) {
  const bool by_column = q.hadamard && q.direction != BQ_ROW;
  const int lines = by_column ? tile.cols : tile.rows, length = by_column ? tile.rows : tile.cols;
  uint32_t amax = 0;
  for (int subtile = 0;
       subtile < BQ_SUBTILES_PER_WARP && (reader.first_line() & ~7) + 8 * subtile < lines;
       subtile++) {
    amax = max(amax, amax_of_lane(reader, q, by_column, stage, subtile));
  }
  const bool is_stale = int(threadIdx.x % 4) * kLaneElements >= length;
  return __reduce_max_sync(kFullMask, is_stale ? 0 : amax);
}

template <int kDtype>
BQ_DEVICE void raise_line_amaxes(const FragmentReader<kDtype> &reader, const bq_cast_job &job,
                                 int output, const Tile &tile, uint32_t stage) {
  const bq_quantized &q = job.quantized[output];
  const bool by_column = q.direction != BQ_ROW;
  const bool is_stale = int(threadIdx.x % 4) * kLaneElements >= (by_column ? tile.rows : tile.cols);
  const int lines = by_column ? tile.cols : tile.rows;
#pragma unroll 1
  for (int subtile = 0;
       subtile < BQ_SUBTILES_PER_WARP && (reader.first_line() & ~7) + 8 * subtile < lines;
       subtile++) {
    uint32_t amax = amax_of_lane(reader, q, by_column, stage, subtile);
    if (is_stale) amax = 0;
    for (int lanes = 1; lanes < 4; lanes *= 2)
      amax = max(amax, __shfl_xor_sync(kFullMask, amax, lanes));
    float *target = line_amax_of_lane(job, output, tile, subtile);
    if (target && threadIdx.x % 4 == 0) atomicMax(reinterpret_cast<uint32_t *>(target), amax);
  }
}

template <int kDtype, class Source>
BQ_DEVICE void amax_each_tile(const TileArguments &arguments, const Source &from) {
  __shared__ TileControl control;
  const bq_cast_job &job = arguments.job;
  TileRing<kDtype, Source> ring(arguments, control);
  if (bq_is_noop(&job.options)) return;
  if (ring.is_loading_warp())
    return ring.load_all([](const TileCoord &, Tile &) {}, [](const Tile &) {});
  if (threadIdx.x >= BQ_ENCODER_THREADS) return;

  // Lane i of each warp holds the running amax of output i, and flushes it when the member changes.
  const int lane = threadIdx.x % 32;
  float *const target = lane < 2 ? arguments.amax_targets[lane] : nullptr;
  const FragmentReader<kDtype> reader;
  int member = 0;
  uint32_t running_amax = 0;
  const auto flush = [&] {
    if (target && running_amax)
      atomicMax(reinterpret_cast<uint32_t *>(target + 2 * member), running_amax);
    running_amax = 0;
  };
  const bool amaxes_agree =
      arguments.amax_targets[0] && !job.quantized[0].hadamard && !job.quantized[1].hadamard;
  ring.use_all(from, [&](const Tile &tile, uint32_t stage) {
    if (tile.member != member) flush();
    member = tile.member;
    uint32_t amax = 0;
#pragma unroll 1
    for (int output = 0; output < 2; output++) {
      if (!arguments.amax_targets[output]) continue;
      if (job.recipe.per_line) {
        raise_line_amaxes(reader, job, output, tile, stage);
        continue;
      }
      if (output == 0 || !amaxes_agree)
        amax = amax_of_warp(reader, job.quantized[output], tile, stage);
      if (lane == output) running_amax = max(running_amax, amax);
    }
    ring.release();
  });
  flush();
}

}  // namespace bq
