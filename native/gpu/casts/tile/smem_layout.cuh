// What the tile kernel keeps in shared memory, and where.
//
// A warp encodes a subtile of 8 lines at a time, whether lines are rows or columns. Lane l has line
// l / 4, and of it quarter l % 4, which is 32 elements. A tile lies in TMA boxes of 32 rows, whose
// swizzle XORs the index of a 16-byte chunk with that of its 128-byte row. Each box starts a little
// past the end of the one before. That shifts the pattern, so the four quarters of a column fall in
// different banks.
#pragma once

#include <cuda.h>

#include "gpu/casts/quantize/encoder.cuh"
#include "gpu/casts/tile/scheduler.cuh"
#include "gpu/common/pipeline.cuh"

namespace bq {

constexpr int kLaneElements = 32;
constexpr int kBoxRows = 32;
constexpr int kBoxesDown = kTile / kBoxRows;

// Returns the swizzled address that lies `bytes` further into a box than another swizzled address.
BQ_DEVICE uint32_t rows_below(uint32_t address, uint32_t bytes, uint32_t pitch) {
  return swizzle(swizzle(address, pitch) + bytes, pitch);
}

// The layout of an input tile in a stage, in boxes that are 128 bytes wide.
template <int kDtype>
struct InputLayout {
  static constexpr int kElementBytes = Fragment<kDtype>::kElementBytes;
  static constexpr int kChunksPerRow = kTile * kElementBytes / 16;
  static constexpr int kBoxesAcross = kChunksPerRow / 8;
  static constexpr int kBoxCols = kTile / kBoxesAcross;
  static constexpr int kBoxBytes = kBoxRows * 128;

  // Returns a box's offset. The gaps shift the swizzle by two rows for each box down or across.
  static constexpr __host__ __device__ uint32_t box_start(int down, int across) {
    return (across * kBoxesDown + down) * (kBoxBytes + 256) + across * 256;
  }

  static constexpr int kBytes =
      align_up_1024(box_start(kBoxesDown - 1, kBoxesAcross - 1) + kBoxBytes);

  static BQ_DEVICE uint32_t chunk_offset(uint32_t row, uint32_t chunk) {
    const uint32_t plain =
        box_start(row / kBoxRows, chunk / 8) + row % kBoxRows * 128 + chunk % 8 * 16;
    return swizzle(plain, 128);
  }
};

// The layout of an output buffer, which holds one direction of a tile. First come its packed codes,
// oriented as they are stored and one box of 64 or 128 bytes across. Its scales follow, line by
// line.
struct OutputLayout {
  uint32_t pitch;
  uint32_t scale_pitch;

  __host__ __device__ __forceinline__ OutputLayout(const bq_recipe &recipe, int bits)
      : pitch(bits == 4 ? 64 : 128),
        scale_pitch((kTile >> bq_block_shift(&recipe)) * bq_scale_bytes(&recipe)) {}

  __host__ __device__ uint32_t box_start(int down) const { return down * (kBoxRows + 2) * pitch; }

  BQ_DEVICE uint32_t code_offset(uint32_t row, uint32_t byte) const {
    const uint32_t plain = box_start(row / kBoxRows) + row % kBoxRows * pitch + byte;
    return swizzle(plain, pitch);
  }

  // Returns the offset of a line's scales. A gap of 32 bytes after every 32 lines avoids bank
  // conflicts when the 128x4 layout reads lines 32 apart at once.
  __host__ __device__ uint32_t scale_offset(uint32_t line) const {
    return box_start(kBoxesDown) + line * scale_pitch + (line & ~31);
  }

  __host__ __device__ int bytes() const { return align_up_1024(scale_offset(kTile)); }
};

// How codes get from an output buffer to global memory. Unaligned rows are more work than the
// storing warp keeps up with, so where an encoder warp has whole rows it copies them itself.
enum class Route : uint8_t { kTma, kAligned, kUnalignedByEncoders, kUnalignedByStoreWarp };

// Where one direction of a tile goes.
struct TileTarget {
  uint8_t *data;  // the tile's first byte
  int64_t data_pitch;
  uint8_t *scales;                    // the tile's first scale, or the first of its layout's atom
  int64_t scale_pitch;                // the padded lines if block_major, else the padded blocks
  int16_t data_rows, data_bits;       // the tile's rows of codes, and the bits in each
  int16_t scale_lines, scale_blocks;  // to write, padding included
  uint8_t block_in_atom;
  Route route;
  bool block_major;
  bool whole_words;  // a line's scales are whole, aligned words of four bytes
  bq_tensor_scale tensor;
};

BQ_INLINE bool has_line_major_scales(const bq_quantized &q) {
  return q.scale_layout == BQ_LAYOUT_LINEAR && q.direction != BQ_COL;
}

// What the loading warp tells the others about the tile in a stage.
struct Tile {
  int64_t row, col;  // within the member
  int rows, cols;    // no rows means that no tiles are left
  int member;
  bool loaded;  // false if the encoder warps must load the tile themselves
  const char *source;
  int64_t source_pitch;
  TileTarget targets[2];
};

// Descriptions have more slots than there are stages, because one is still read just after its
// stage is released.
constexpr int kTileSlots = 4;
static_assert(kTileSlots > BQ_MAX_TILE_STAGES && 32 % kTileSlots == 0);

struct TileControl {
  RingBarriers<BQ_MAX_TILE_STAGES> stages;
  RingBarriers<2> outputs;
  Tile tiles[kTileSlots];
  Tile outgoing[2];                                   // the tile in each output buffer
  uint32_t square_amaxes[kTile / 8][kTile / BQ_RUN];  // by subtile and run
};

struct TileConfig {
  int64_t ctas;
  int wave;   // the CTAs that run at once
  int taper;  // see tiles_per_cta; 0 for waves that are all alike
  int min_tiles;
  int stages;
  int output_buffers;  // with two, a tile is encoded while the last one is being stored
  int band;
  int shared_bytes;  // the stages, then the output buffers
  bool use_pdl;
  bool tma_loads;
  bool tma_stores[2];
  bool prefetches_scales[2];

  // Returns how many tiles each CTA of a wave takes, when this many are left. Waves get shorter, so
  // that faster SMs take more of them and all finish together.
  __host__ __device__ int64_t tiles_per_cta(int64_t left) const {
    if (!taper) return min_tiles;
    return bq_max(uint32_t(bq_min(bq_max(left, 0), INT32_MAX)) / uint32_t(wave * taper), min_tiles);
  }
};

struct TileArguments : EncoderArguments {
  TileConfig config;
  float *amax_targets[2];  // for the amax pass
  CUtensorMap input_maps[BQ_MAX_TMA_INPUTS];
  CUtensorMap code_maps[2];

  explicit TileArguments(const bq_cast_job &job)
      : EncoderArguments(job), config(), amax_targets() {}
};

}  // namespace bq
