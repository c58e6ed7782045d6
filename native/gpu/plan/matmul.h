// The planner of the matrix product, and the sizes that its GPU kernels need.
#pragma once

#include "core/dispatch.h"
#include "gpu/plan/matmul_config.h"

// The planner's result.
typedef struct bq_matmul_launch {
  int32_t kernel;  // bq_matmul_kernel
  bq_gpu_layout layout;
  bq_matmul_shape shape;
  bq_matmul_smem smem;
  int32_t panels;  // of an expert; with multicast, pairs of them
  int32_t ctas;    // zero if the result is empty
  int32_t threads;
} bq_matmul_launch;

// The functions of bq_op_matmul. A row's `detail` points to its bq_matmul_kernel.
BQ_EXTERN bq_status bq_plan_matmul(const bq_card *card, const bq_call *call);
BQ_EXTERN bq_status bq_report_matmul_plan(const bq_call *call);

#define BQ_SKINNY_LIMITS "one matrix of weights, and at most 65535 rows of x"
BQ_EXTERN bool bq_fits_skinny_kernel(const void *job);

BQ_EXTERN bq_status bq_gpu_prepacked_size(const bq_weights *weights, int64_t *bytes);

BQ_INLINE bq_matmul_recipe bq_recipe_of_card(const bq_card *card) {
  return card->capability >= 90 ? BQ_MATMUL_SM90 : BQ_MATMUL_SM80;
}

// Whether x must first be written to the workspace, as 16-bit values that TMA and cp.async can
// read.
BQ_INLINE bool bq_gpu_stages_x(const bq_matmul_job *job) {
  const bq_matrix *x = &job->x;
  if (!job->out.rows || !job->out.cols) return false;
  return job->is_x_quantized ||
         (x->cols && (x->dtype == BQ_FLOAT32 || ((uintptr_t)x->data | (uintptr_t)x->pitch) % 16 ||
                      x->pitch >> 40));
}

BQ_INLINE int64_t bq_staged_x_pitch(const bq_matmul_job *job) {
  return 2 * bq_round_up(job->x.cols, 8);
}

// The workspace holds x's factors, and from the next aligned address its values.
BQ_INLINE int64_t bq_staged_factors_bytes(const bq_matmul_job *job) {
  return bq_round_up(4 * (job->x_lines.recipe.per_line ? job->x.rows : 1), BQ_PRODUCT_ALIGNMENT);
}

BQ_INLINE int64_t bq_gpu_matmul_workspace_size(const bq_matmul_job *job) {
  return bq_gpu_stages_x(job) ? bq_staged_factors_bytes(job) + job->x.rows * bq_staged_x_pitch(job)
                              : 0;
}
