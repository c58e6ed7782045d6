// Every tile, stage and thread count, chosen by measurement on an H100.
#pragma once

namespace bq {

// The kernels that stream along rows, without shared memory.
struct RowTuning {
  static constexpr int kThreads = 256;
  static constexpr int kRunsPerThread = 2;            // loaded before the first is encoded
  static constexpr int kStochasticRunsPerThread = 4;  // which share Philox's key resolved
  static constexpr int kAmaxRunsPerThread = 4;
  static constexpr int kAmaxBlocksPerMultiprocessor = 32;
  static constexpr int kChunksPerThread = 4;  // of 16 bytes, that dequantization writes

  static_assert(kThreads >= 32 && (kThreads & (kThreads - 1)) == 0, "RowGrid splits it by shifts");
};

// The tile kernel, grouped or not.
struct TileTuning {
  static constexpr int kTile = 128;  // rows and columns
  static constexpr int kEncoderWarps = 8;
  static constexpr int kBlocksPerMultiprocessor = 2;  // at most: shared memory may allow fewer
  static constexpr int kStages = 2;                   // likewise
  static constexpr int kMaxStages = 3;
  // Blocks that run long drift apart, which scatters their memory accesses, but starting a block
  // costs about a tile's time. FP8 has that time to spare, so its blocks take only a few tiles.
  static constexpr int kTilesPerLightBlock = 3;
  // Otherwise each wave takes this fraction of the tiles that are left, down to the least.
  static constexpr int kTaper = 4;
  static constexpr int kOneDirectionTaper = 2;
  static constexpr int kLeastTilesPerBlock = 6;
  // Tiles are visited down bands of this many, so that transposed output is written in long runs.
  static constexpr int kTransposeBand = 16;
  static constexpr int kPairBand = 4;  // with rows as well, which want the opposite

  static constexpr int kEncoderThreads = 32 * kEncoderWarps;
  static constexpr int kSubtilesPerWarp = kTile / 8 / kEncoderWarps;  // of 8 lines
  static constexpr int kThreads = kEncoderThreads + 64;  // one more warp stores, and one loads

  static_assert(kTile == 128, "a tile is four lanes' spans, the largest block, and a 128x4 atom");
  static_assert(kSubtilesPerWarp == 2,
                "a warp's lines are the 16 rows that CodeCopy takes at once");
  static_assert(kStages >= 1 && kStages <= kMaxStages);
  static_assert(kThreads * kBlocksPerMultiprocessor <= 1536, "sm_86 must hold them");
};

// What a plan holds is chosen in schedule_transpose.c.
struct TransposeTuning {
  // Tiles are visited down bands of this many, so that the output is written in long runs.
  static constexpr int kBand = 128;
};

}  // namespace bq
