// The validated calls that the packing and matrix product kernels take as their `job`.
#pragma once

#include "blockquant.h"
#include "core/base.h"

// For "pack" and "unpack", each of which writes only its own result.
typedef struct bq_pack_job {
  bq_tiling tiling;
  uint8_t *plain;
  uint8_t *packed;
} bq_pack_job;

typedef struct bq_mmt4d_job {
  bq_mmt4d_shape shape;
  const uint8_t *lhs;
  const uint8_t *rhs;
  const uint8_t *acc;  // or null
  uint8_t *out;
} bq_mmt4d_job;

typedef struct bq_tile_sizes {
  int32_t m0, n0, k0;
} bq_tile_sizes;

// Returns the CPU's fastest mmt4d tile for an lhs of this many rows. The CPU backend defines it.
BQ_EXTERN bq_tile_sizes bq_best_tile(int32_t types, int64_t rows);

BQ_INLINE int bq_lhs_bits(int32_t types) { return types == BQ_S8S8 || types == BQ_S8S4 ? 8 : 16; }

BQ_INLINE int bq_rhs_bits(int32_t types) {
  return types == BQ_S16S16 || types == BQ_S8S8 ? bq_lhs_bits(types) : 4;
}

// Packed 4-bit weights are panels of 32 rows. A step is 8 codes of each row of a panel.
enum {
  BQ_INT4_PANEL_ROWS = 32,
  BQ_STEP_CODES = 8,
  BQ_STEP_BYTES = BQ_INT4_PANEL_ROWS * BQ_STEP_CODES / 2,
  BQ_INT4_MIN_GROUP = 32,
  BQ_INT4_MAX_GROUP = 256,
};

// For "quantize_int4", "dequantize_int4" and "matmul_int4".
typedef struct bq_int4_job {
  bq_int4_weights weights;
  int64_t panels;
  int64_t steps;   // in a panel
  int64_t groups;  // in a row
  bq_matrix x;
  bool symmetric;
  bool searches;
  const float *importance;  // one for each column, or null
  int32_t recipe;
  uint8_t *out;
  uint8_t *workspace;  // aligned to 64 bytes
} bq_int4_job;
