// What every product kernel is given.
#pragma once

#include <cuda.h>

#include "gpu/plan/matmul_config.h"

namespace bq {

struct Product {
  bq_gpu_layout layout;
  bq_matmul_shape shape;
  bq_matmul_smem smem;
  const char *weights;
  const char *x;  // 16-bit values, with an address and a pitch that are multiples of 16 bytes
  int64_t x_pitch;
  const float *x_factors;  // the decode factor of a quantized x, or of each of its rows; or null
  char *out;
  int64_t out_pitch;
  const char *bias;    // or null
  int64_t bias_pitch;  // from expert to expert; zero if they share one row
  const void *group_rows;
  int32_t is_grouped;
  int32_t x_is_per_line;
  int32_t group_rows_dtype;
  int32_t cumulative;
  int32_t experts;
  int32_t m, n, k;
  int32_t panels;  // of an expert; with multicast, pairs of them
  int32_t out_dtype;
  int32_t bias_dtype;
  int32_t stores_pairs;  // 1 if N is even and two neighbouring results can share an aligned store
};

struct WgmmaProduct {
  CUtensorMap x_map, codes_map, scales_map;
  Product product;
};

}  // namespace bq
