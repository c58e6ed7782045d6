// The validated calls of bq_prepack, bq_unprepack and bq_matmul, as kernels receive them.
#pragma once

#include "core/geometry.h"

// The tensor-core recipes cut K into segments of this length.
enum { BQ_SEGMENT_COLS = 1024 };

// A block-scaled operand of a product: one matrix of lines for each expert, with K along the lines.
typedef struct bq_lines {
  bq_recipe recipe;
  bq_quantized q;
  bq_geometry geometry;  // of one expert
  int64_t data_stride;   // bytes from expert to expert
  int64_t scales_stride;
} bq_lines;

// A bq_prepacked that holds its own recipe.
typedef struct bq_weights {
  bq_prepacked prepacked;  // Its `recipe` is not used.
  bq_recipe recipe;
  bool is_int4;
} bq_weights;

BQ_INLINE const bq_recipe *bq_weights_recipe(const bq_weights *weights) {
  return weights->is_int4 ? 0 : &weights->recipe;
}

// For "prepack" and "unprepack". The unpacked side is `int4` for int4 weights, and else `lines`.
typedef struct bq_prepack_job {
  bq_weights weights;
  bq_lines lines;
  bq_int4_weights int4;
} bq_prepack_job;

typedef struct bq_matmul_job {
  int32_t recipe;  // bq_matmul_recipe, and never BQ_MATMUL_DEFAULT
  bq_weights weights;
  bool is_x_quantized;
  bq_matrix x;  // A quantized x has only its shape here, and the dtype BQ_BFLOAT16.
  bq_lines x_lines;
  bq_matrix bias;  // It has no rows if there is no bias.
  bq_matrix out;
  bool is_grouped;
  const void *group_rows;  // It may be null if there are no experts.
  int32_t group_rows_dtype;
  bool cumulative;
  uint8_t *workspace;  // aligned to BQ_PRODUCT_ALIGNMENT
  bq_matmul_plan *planned;
} bq_matmul_job;

enum { BQ_PRODUCT_ALIGNMENT = 128 };

// The type in which the tensor-core recipes multiply.
BQ_INLINE int32_t bq_operand_dtype(const bq_matmul_job *job) {
  return job->x.dtype == BQ_FLOAT16 ? BQ_FLOAT16 : BQ_BFLOAT16;
}
