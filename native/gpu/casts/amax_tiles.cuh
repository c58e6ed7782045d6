// The amax pass through tiles: for each member of a group, and of Hadamard-transformed values.
#pragma once

#include "gpu/casts/tile/loader.cuh"

namespace bq {

template <int kDtype>
BQ_DEVICE uint32_t amax_of_warp(const SpanReader<kDtype> &reader, const bq_quantized &q,
                                const Tile &tile, uint32_t stage) {
  const bool by_column = q.hadamard && q.direction != BQ_ROW;
  const int lines = by_column ? tile.cols : tile.rows, length = by_column ? tile.rows : tile.cols;
  uint32_t amax = 0;
  for (int group = 0;
       group < TileTuning::kGroupsPerWarp && (reader.first_line() & ~7) + 8 * group < lines;
       group++) {
    Run<kDtype> runs[2];
    reader.read(stage, by_column, group, runs);
#pragma unroll
    for (Run<kDtype> &run : runs) {
      if (q.hadamard) run.transform(q.hadamard_signs);
      amax = max(amax, run.template amax<false>());
    }
  }
  const bool is_stale = int(threadIdx.x % 4) * kSpan >= length;
  return __reduce_max_sync(kWholeWarp, is_stale ? 0 : amax);
}

template <int kDtype, class Source>
BQ_DEVICE void measure_each_tile(const TileArguments &arguments, const Source &from) {
  __shared__ TileControl control;
  const bq_job &job = arguments.job;
  TileRing<kDtype, Source> ring(arguments, control);
  if (bq_is_noop(&job.options)) return;
  if (ring.is_loading_warp())
    return ring.load_all([](const TilePlace &, Tile &) {}, [](const Tile &) {});
  if (threadIdx.x >= TileTuning::kEncoderThreads) return;

  // Lane s of each warp keeps side s's amax, until the member changes.
  const int lane = threadIdx.x % 32;
  float *const target = lane < 2 ? arguments.amax_targets[lane] : nullptr;
  const SpanReader<kDtype> reader;
  int member = 0;
  uint32_t kept = 0;
  const auto flush = [&] {
    if (target && kept) atomicMax(reinterpret_cast<uint32_t *>(target + 2 * member), kept);
    kept = 0;
  };
  const bool sides_agree =
      arguments.amax_targets[0] && !job.sides[0].hadamard && !job.sides[1].hadamard;
  ring.use_all(from, [&](const Tile &tile, uint32_t stage) {
    if (tile.member != member) flush();
    member = tile.member;
    uint32_t amax = 0;
#pragma unroll 1
    for (int side = 0; side < 2; side++) {
      if (!arguments.amax_targets[side]) continue;
      if (side == 0 || !sides_agree) amax = amax_of_warp(reader, job.sides[side], tile, stage);
      if (lane == side) kept = max(kept, amax);
    }
    ring.release();
  });
  flush();
}

}  // namespace bq
