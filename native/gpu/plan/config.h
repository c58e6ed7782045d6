// The launch shapes and tuning constants of the casts and the fused kernels, and the choices that a
// planner makes and a kernel is compiled for. The planners, nvcc and NVRTC all read this file. The
// tuned values were chosen by measurement on an H100.
#pragma once

#include <assert.h>

// ---- Limits of TMA ----

#define BQ_MAX_BOX_ROWS 256  // the longest side of a box, in elements

// ---- The row kernels, which use no shared memory ----

#define BQ_ROW_THREADS 256
// The runs that a thread loads before it encodes the first. Stochastic rounding takes more, since
// they share Philox's key schedule.
#define BQ_RUNS_PER_THREAD 2
#define BQ_STOCHASTIC_RUNS_PER_THREAD 4
#define BQ_AMAX_RUNS_PER_THREAD 4
// Each CTA of the amax pass ends with an atomic operation on one address, so their number is
// capped.
#define BQ_AMAX_CTAS_PER_SM 32
#define BQ_DEQUANTIZE_CHUNKS_PER_THREAD 4

static_assert(BQ_ROW_THREADS >= 32 && (BQ_ROW_THREADS & (BQ_ROW_THREADS - 1)) == 0,
              "RowGrid splits a CTA by shifts");

// ---- The resident kernel, which keeps all of x in shared memory ----

// A CTA has from the first to the second number of threads, and an SM has at most one CTA.
#define BQ_RESIDENT_MIN_THREADS 128
#define BQ_RESIDENT_THREADS 1024
#define BQ_RESIDENT_STATIC_BYTES 1024  // of shared memory, with the alignment of the dynamic part

// ---- Dequantization down columns ----

// A CTA is a square of this many threads on a side, and each writes a chunk of this many rows.
#define BQ_COLUMN_CTA_SIDE 16
#define BQ_COLUMN_ROWS_PER_THREAD 8
// CTAs go down bands of this many tiles, so that transposed codes are read in long stretches.
#define BQ_COLUMN_BAND 8

// ---- The tile kernel of quantization and amax, grouped or not ----

#define BQ_TILE_SIZE 128  // rows and columns
#define BQ_ENCODER_WARPS 8
#define BQ_ENCODER_THREADS (32 * BQ_ENCODER_WARPS)
#define BQ_TILE_THREADS (BQ_ENCODER_THREADS + 64)  // one more warp stores, and one loads
#define BQ_SUBTILES_PER_WARP (BQ_TILE_SIZE / 8 / BQ_ENCODER_WARPS)  // a subtile is 8 lines
// These two are upper bounds, since shared memory may allow fewer.
#define BQ_TILE_CTAS_PER_SM 2
#define BQ_TILE_STAGES 2
#define BQ_MAX_TILE_STAGES 3  // the stages that a CTA has barriers for

// CTAs that run for long drift apart, which scatters their memory accesses, but starting a CTA
// costs about one tile's time. FP8 encodes fast enough to hide that, so its CTAs take only a few
// tiles.
#define BQ_TILES_PER_SHORT_CTA 3
// Otherwise each wave of CTAs takes 1 / taper of the tiles that are left, down to a minimum.
#define BQ_PAIR_TAPER 4
#define BQ_ONE_DIRECTION_TAPER 2
#define BQ_MIN_TILES_PER_CTA 6

// Tiles are visited down bands of this many, so that transposed codes are written in long
// stretches. A pair's other direction is written fastest across the matrix, so its bands are lower.
#define BQ_TRANSPOSED_CODES_BAND 16
#define BQ_PAIR_BAND 4

static_assert(BQ_TILE_SIZE == 128,
              "a tile is four lanes wide, the largest block, and a 128x4 atom");
static_assert(BQ_SUBTILES_PER_WARP == 2,
              "a warp's lines are the 16 rows that CodeCopy takes at once");
static_assert(BQ_TILE_STAGES >= 1 && BQ_TILE_STAGES <= BQ_MAX_TILE_STAGES,
              "a stage needs barriers");
static_assert(BQ_TILE_THREADS * BQ_TILE_CTAS_PER_SM <= 1536, "an SM of sm_86 holds 1536 threads");

// The one CTA that turns a group's sizes into its member table.
#define BQ_GROUP_SETUP_THREADS 256

// ---- The direct kernel, which has a CTA for each tile ----

#define BQ_DIRECT_THREADS 128  // for each direction
#define BQ_DIRECT_CTAS_PER_SM 4
// CTAs go down bands of this many tiles, so that transposed codes are written in long stretches.
#define BQ_DIRECT_BAND 4
// Rows, columns and members are limited so that the grid's sides fit, and indices have 32 bits.
#define BQ_DIRECT_MAX_TILES 65535
// FP8, and the rows of a group, encode so fast that the pipeline is ahead once there are more tiles
// than this for each SM.
#define BQ_DIRECT_QUICK_TILES_PER_SM 32

// ---- Fused quantization ----

// The chunks that a thread loads ahead from each input. The planner halves this until the loads in
// flight fit in so many registers.
#define BQ_FUSED_CHUNKS 4
#define BQ_FUSED_LOAD_REGISTERS 32

// The most inputs that TMA loads into a stage. The others come straight from global memory.
#define BQ_MAX_TMA_INPUTS 2
// A bound on one input's tile in shared memory. The gaps between its TMA boxes make 128 rows as
// large as 140 rows of 16-bit elements; InputLayout has the exact size.
#define BQ_INPUT_TILE_BYTES(element_bytes) (BQ_TILE_SIZE * 140 * (element_bytes))
// A bound on the rest of a CTA's shared memory: one output buffer, its TileControl and dbias's
// sums.
#define BQ_BYTES_BESIDE_STAGE (32 << 10)

// The launch that adds up dbias: a CTA's threads, and the band sums that each loads at once.
#define BQ_DBIAS_THREADS 32
#define BQ_DBIAS_BANDS_IN_FLIGHT 32

// ---- Transposes ----

#define BQ_TRANSPOSE_THREADS 256
// Small elements take more registers to transpose, so their CTAs must be smaller.
#define BQ_MAX_TRANSPOSE_THREADS(element_bytes) ((element_bytes) <= 2 ? 256 : 512)
#define BQ_CHUNKS_IN_FLIGHT 4        // that a thread loads before it uses the first
#define BQ_MIN_TILED_AXIS 8          // in elements; the gather kernel takes shorter axes
#define BQ_TRANSPOSE_SIDE_BYTES 256  // of a tile
// Unaligned output rows have ends that are written element by element, so their tiles are tall.
#define BQ_UNALIGNED_TILE_ROWS 256
#define BQ_UNALIGNED_TILE_BYTES (64 << 10)
// Tiles shrink until each SM gets this many, and they fit in its shared memory together.
#define BQ_TRANSPOSE_TILES_PER_SM 3
// Tiles are visited down bands of this many, so that the output is written in long stretches.
#define BQ_TRANSPOSE_BAND 128

// ---- What a fused kernel is compiled for ----

// How a thread reads neighbouring elements of an input.
typedef enum bq_access {
  BQ_ACCESS_ALIGNED,    // whole 16-byte chunks
  BQ_ACCESS_SHIFTED,    // adjacent elements at any address: the chunks around them, shifted
  BQ_ACCESS_BROADCAST,  // one element for all
  BQ_ACCESS_STRIDED,    // element by element
  BQ_ACCESS_TMA,        // from shared memory, where TMA has put it
  BQ_ACCESS_NONE        // stands in for the input of an expression that has none
} bq_access;

// Paths of the quantize kernels that only some calls take, as bits.
typedef enum bq_use {
  BQ_USE_HADAMARD = 1,
  BQ_USE_COL = 2,
  BQ_USE_UNALIGNED_CODES = 4,
  BQ_USE_GROUPS = 8
} bq_use;

// The kernels that take an expression. They are macros because jit_entry.cuh chooses with #if.
#define BQ_QUANTIZE_ROWS 0
#define BQ_QUANTIZE_TILES 1
#define BQ_AMAX_ROWS 2
#define BQ_AMAX_TILES 3
#define BQ_TRANSPOSE_TILES 4
#define BQ_TRANSPOSE_GATHER 5
