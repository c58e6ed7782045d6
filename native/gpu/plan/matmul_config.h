// What the matrix product's planner and its kernels agree on: shapes, and shared memory.
#pragma once

#include "core/product_jobs.h"
#include "gpu/plan/matmul_layout.h"

enum { BQ_SEGMENT_CHUNKS = BQ_SEGMENT_COLS / BQ_CHUNK_COLS };

enum {
  BQ_DECODE_TABLE_BYTES = 2048,
  BQ_MAX_TEAMS = 8,

  BQ_MMA_STAGES = 4,
  BQ_MMA_MAX_WARPS = 8,
  BQ_MMA_WARP_TILES = 2,  // They share each load of x.
  // A row of x's chunk. The padding keeps the eight rows of an ldmatrix in different banks.
  BQ_MMA_X_PITCH = 2 * BQ_CHUNK_COLS + 16,

  BQ_SKINNY_MAX_WARPS = 16,
  BQ_SKINNY_RESIDENT_WARPS = 32,  // for which an SM has registers
  BQ_SKINNY_MAX_X_ROWS = 8,
  BQ_SKINNY_STAGES = 2,  // of each warp
  BQ_SKINNY_STAGE_CHUNKS = 2,
  BQ_SKINNY_X_PITCH = 2 * BQ_SEGMENT_COLS + 16,  // a row of x's segment, padded likewise

  BQ_WGMMA_CONSUMER_WARPS = 8,
  BQ_WGMMA_THREADS = 384,          // two consumer warpgroups and one of producers
  BQ_WGMMA_MAX_STAGES = 16,        // of all teams together
  BQ_WGMMA_MAX_SPLIT_ROWS = 128,   // the most rows of x with which K can be split
  BQ_WGMMA_MAX_SHARING_ROWS = 32,  // the most with which an SM holds two CTAs
  BQ_WGMMA_BARRIER_BYTES = 8 * 2 * (BQ_WGMMA_MAX_STAGES + BQ_WGMMA_CONSUMER_WARPS),
};

// The rows of x that each kernel is compiled for.
#define BQ_MMA_X_ROWS(ROW) ROW(8) ROW(16) ROW(32)
#define BQ_WGMMA_X_ROWS(ROW) ROW(8) ROW(16) ROW(32) ROW(64) ROW(128) ROW(176)

// How one product is divided. Results never depend on it.
typedef struct bq_matmul_shape {
  int32_t x_rows;         // of a CTA
  int32_t panel_tiles;    // A panel is the tiles of one CTA.
  int32_t teams;          // groups of warps in a CTA, each of which takes other segments
  int32_t cluster_split;  // 1 if pairs of CTAs take other segments of one panel
  int32_t multicast;      // 1 if pairs of CTAs take neighbouring panels and share x's loads
  int32_t stages;         // of a team
} bq_matmul_shape;

// Offsets into a CTA's shared memory.
typedef struct bq_matmul_smem {
  int32_t x_bytes;        // of one stage
  int32_t weights_bytes;  // likewise: the panel's codes, then its scales
  int32_t weights_pitch;  // from stage to stage; TMA writes at multiples of 128 bytes
  int32_t weights;        // the stages of x come first
  int32_t partials;
  int32_t table;
  int32_t barriers;
  int32_t bytes;
} bq_matmul_smem;

// `x_rows` may be fewer than the shape's, since the mma kernel keeps only the rows that exist.
BQ_INLINE bq_matmul_smem bq_matmul_smem_of(const bq_gpu_layout *layout,
                                           const bq_matmul_shape *shape, bool is_wgmma,
                                           int32_t x_rows) {
  bq_matmul_smem smem;
  const int32_t rings = shape->teams;
  const int32_t sums_bytes = shape->panel_tiles * BQ_TILE_ROWS * shape->x_rows * 4;
  smem.x_bytes = is_wgmma ? shape->x_rows * 2 * BQ_CHUNK_COLS : x_rows * BQ_MMA_X_PITCH;
  smem.weights_bytes = shape->panel_tiles * (layout->chunk_bytes + layout->span_bytes);
  smem.weights_pitch = (int32_t)bq_round_up(smem.weights_bytes, is_wgmma ? 128 : 16);
  smem.weights = rings * shape->stages * smem.x_bytes;
  smem.partials = smem.weights + rings * shape->stages * smem.weights_pitch;
  smem.table = smem.partials + (rings > 1 || shape->cluster_split ? rings * sums_bytes : 0);
  smem.barriers = smem.table + (layout->decoder == BQ_DECODER_TABLE ? BQ_DECODE_TABLE_BYTES : 0);
  smem.bytes = smem.barriers + (is_wgmma ? BQ_WGMMA_BARRIER_BYTES : 0);
  return smem;
}

// The skinny kernel has a ring of weights for each warp. x and the sums have one buffer for each
// team, and a second if there is more than one round. `x_bytes` are those of one such buffer.
BQ_INLINE bq_matmul_smem bq_skinny_smem_of(const bq_gpu_layout *layout,
                                           const bq_matmul_shape *shape) {
  bq_matmul_smem smem;
  const int32_t buffers =
      shape->teams * (layout->chunks > shape->teams * BQ_SEGMENT_CHUNKS ? 2 : 1);
  const int32_t stages = shape->teams * shape->panel_tiles * BQ_SKINNY_STAGES;
  smem.x_bytes = shape->x_rows * BQ_SKINNY_X_PITCH;
  smem.weights_bytes = BQ_SKINNY_STAGE_CHUNKS * (layout->chunk_bytes + layout->span_bytes);
  smem.weights_pitch = smem.weights_bytes;
  smem.weights = (int32_t)bq_round_up(buffers * smem.x_bytes, 128);
  smem.partials = smem.weights + stages * smem.weights_pitch;
  smem.table =
      smem.partials + buffers * shape->panel_tiles * BQ_TILE_ROWS * BQ_SKINNY_MAX_X_ROWS * 4;
  smem.barriers = smem.table + (layout->decoder == BQ_DECODER_TABLE ? BQ_DECODE_TABLE_BYTES : 0);
  smem.bytes = smem.barriers + 8 * stages;
  return smem;
}
