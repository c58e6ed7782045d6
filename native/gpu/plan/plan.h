// The scheduler: from a call and a card to a plan. It needs neither a GPU nor nvcc.
#pragma once

#include "core/fusion_jobs.h"
#include "core/status.h"
#include "gpu/plan/choices.h"

// The shapes that the quantize kernels are compiled with.
enum { BQ_ROW_THREADS = 256, BQ_TILE_THREADS = 320, BQ_TILE_SIZE = 128 };

// A plan, and what follows from it.
typedef struct bq_resolved_plan {
  bq_plan plan;
  int32_t access[BQ_MAX_INPUTS];  // bq_access
  // For a transpose: the sources' axes in the kernel's order, and a thread block's shared memory.
  int32_t axes[BQ_MAX_AXES];
  int32_t shared_bytes;
  // For fused quantization: no run of 16 elements is cut short by the end of a row.
  bool whole_runs;
} bq_resolved_plan;

// `wanted` is the caller's, and may be null.
BQ_EXTERN bq_status bq_plan_transpose(const bq_card *card, const bq_transpose_job *job,
                                      const bq_plan *wanted, bq_resolved_plan *resolved);
BQ_EXTERN bq_status bq_plan_quantize(const bq_card *card, const bq_cast_job *job,
                                     const bq_plan *wanted, bq_resolved_plan *resolved);
BQ_EXTERN bq_status bq_plan_quantize_fused(const bq_card *card, const bq_fused_job *job,
                                           const bq_plan *wanted, bq_resolved_plan *resolved);

// Whether a caller's plan, which may be null or invalid, calls for the tile kernel.
BQ_EXTERN bool bq_asks_for_tiles(const bq_plan *plan);

// Does a call whose context has a card: plans it, compiles it if it prepares, and runs nothing.
BQ_EXTERN bq_status bq_plan_call(const bq_context *context, const char *op, const void *job);

// The call that the row kernel takes.
BQ_INLINE bool bq_fits_row_kernel(const bq_cast_job *job) {
  return !job->grouped && job->quantized_count == 1 && job->quantized[0].direction == BQ_ROW &&
         !job->recipe.square;
}

// Whether a job's amax pass needs tiles.
BQ_INLINE bool bq_amax_needs_tiles(const bq_cast_job *job) {
  return job->grouped || (bq_needs_amax(job, 0) && job->quantized[0].hadamard) ||
         (bq_needs_amax(job, 1) && job->quantized[1].hadamard);
}

// Whether the rows of an ungrouped output's codes are whole, aligned chunks of 16 bytes.
BQ_INLINE bool bq_has_aligned_codes(const bq_cast_job *job, int output) {
  const bq_quantized *q = &job->quantized[output];
  const int64_t codes = q->direction == BQ_TRANSPOSE ? job->x.rows : job->x.cols;
  return codes * bq_format_of(job->recipe.element).bits % 128 == 0 && (uintptr_t)q->data % 16 == 0;
}

BQ_INLINE int32_t bq_input_bytes(const bq_transpose_job *job, int input) {
  return job->program ? bq_dtype_bytes(job->sources.inputs[input].dtype) : job->element_bytes;
}
