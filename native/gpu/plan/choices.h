// The choices that the scheduler makes and that kernels are compiled for.
#pragma once

// How a thread reads neighbouring elements of an input.
typedef enum bq_access {
  BQ_ACCESS_ALIGNED,    // whole 16-byte chunks
  BQ_ACCESS_SHIFTED,    // adjacent elements at any address: the chunks around them, shifted
  BQ_ACCESS_BROADCAST,  // one element, broadcast
  BQ_ACCESS_STRIDED,    // element by element
  BQ_ACCESS_TMA,        // from shared memory, where TMA has put it
  BQ_ACCESS_NONE        // stands in for the input of an expression that has none
} bq_access;

// Paths of the quantize kernels that only some calls take.
typedef enum bq_use {
  BQ_USE_HADAMARD = 1,
  BQ_USE_COL = 2,
  BQ_USE_UNALIGNED_CODES = 4,
  BQ_USE_GROUPS = 8
} bq_use;

// The 16-byte chunks that a thread of a transpose loads before it uses the first.
enum { BQ_CHUNKS_IN_FLIGHT = 4 };

// The inputs of a fused quantization that TMA loads, at most. Then bounds on the shared memory of a
// tile of each, and on what else the kernel cannot do without.
enum { BQ_MAX_TMA_INPUTS = 2, BQ_BYTES_BESIDE_STAGE = 32 << 10 };
#define BQ_INPUT_TILE_BYTES(element_bytes) (128 * 140 * (element_bytes))

// In a transpose's thread block. Small elements take more registers to transpose.
#define BQ_MAX_TRANSPOSE_THREADS(element_bytes) ((element_bytes) <= 2 ? 256 : 512)

// The kernels that take an expression. The preprocessor chooses among them.
#define BQ_QUANTIZE_ROWS 0
#define BQ_QUANTIZE_TILES 1
#define BQ_AMAX_ROWS 2
#define BQ_AMAX_TILES 3
#define BQ_TRANSPOSE_TILES 4
#define BQ_TRANSPOSE_GATHER 5
