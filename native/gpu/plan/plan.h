// The planners of the casts and the transposes, which go from a call and a card to a plan. They are
// plain C, so they need neither a GPU nor nvcc.
#pragma once

#include "core/dispatch.h"
#include "core/fusion_jobs.h"
#include "core/groups.h"
#include "core/status.h"
#include "gpu/plan/config.h"

// The launch of the resident kernel. Each thread takes `passes` pairs of runs.
typedef struct bq_resident_shape {
  int32_t ctas, threads, passes, shared_bytes;
} bq_resident_shape;

// The launch of the direct kernel.
typedef struct bq_direct_shape {
  int32_t down, across;  // in tiles
  int32_t band;          // the rows of tiles that neighbouring CTAs go down
  bool spreads;          // whether each direction of a tile has a CTA of its own
  // Whether the next kernel may start as soon as this grid has. After a grid that leaves much room,
  // its CTAs would crowd onto a few SMs.
  bool triggers_early;
} bq_direct_shape;

// A plan with no field left open, and the decisions that follow from it. Launchers obey these, and
// do not work them out again.
typedef struct bq_resolved_plan {
  bq_plan plan;
  int32_t access[BQ_MAX_INPUTS];  // bq_access
  // For a transpose:
  int32_t axes[BQ_MAX_AXES];  // the sources' axes, in the kernel's order
  int32_t shared_bytes;       // of a CTA
  // For a cast:
  bool tma_stores[2];  // whether TMA stores each output's codes
  bool amax_tma_load;  // whether TMA loads the tiles of the amax pass, if that uses tiles
  bool whole_runs;     // if fused, no run of 16 elements is cut short by the end of a row
  bq_resident_shape resident;
  bq_direct_shape direct;
} bq_resolved_plan;

// The `detail` of a CUDA row of quantize: what forcing that row does to the plan.
typedef struct bq_forced_plan {
  bq_plan_kernel kernel;
  bool allows_tma;
} bq_forced_plan;

// These are the `plan` of a bq_op. Each takes a bq_plan and writes a bq_resolved_plan.
BQ_EXTERN bq_status bq_plan_quantize(const bq_card *card, const bq_call *call);
BQ_EXTERN bq_status bq_plan_amax(const bq_card *card, const bq_call *call);
BQ_EXTERN bq_status bq_plan_quantize_fused(const bq_card *card, const bq_call *call);
BQ_EXTERN bq_status bq_plan_transpose(const bq_card *card, const bq_call *call);

// The `report` of those ops, which writes the plan to context.planned unless that is null.
BQ_EXTERN bq_status bq_report_plan(const bq_call *call);

BQ_INLINE bool bq_fits_row_kernel(const bq_cast_job *job) {
  return !job->grouped && job->quantized_count == 1 && job->quantized[0].direction == BQ_ROW &&
         !job->recipe.square;
}

// What the resident and direct kernels take, in words and as tests.
#define BQ_RESIDENT_LIMITS                                                                         \
  "the row direction of one contiguous, aligned matrix in nvfp4, whose amax is to be found, with " \
  "no transform, and rows of a multiple of 32 elements whose scales need no padding"
#define BQ_DIRECT_LIMITS                                                                      \
  "mxfp8, mxfp4, nvfp4 or nvfp4:4over6, from one matrix or a stack, of 16-bit rows that are " \
  "whole aligned chunks, with sides below 8 million, and in the col direction only mxfp8"
BQ_EXTERN bool bq_fits_resident_kernel(const void *job);
BQ_EXTERN bool bq_fits_direct_kernel(const void *job);

// Whether a job's amax pass needs the tile kernel, because the row kernel finds only one amax, and
// takes no transform.
BQ_INLINE bool bq_amax_needs_tiles(const bq_cast_job *job) {
  return job->grouped || job->recipe.per_line ||
         (bq_needs_amax(job, 0) && job->quantized[0].hadamard) ||
         (bq_needs_amax(job, 1) && job->quantized[1].hadamard);
}

// Whether the rows of an ungrouped output's codes are whole, aligned chunks of 16 bytes.
BQ_INLINE bool bq_has_aligned_codes(const bq_cast_job *job, int output) {
  const bq_quantized *q = &job->quantized[output];
  const int64_t codes = q->direction == BQ_TRANSPOSE ? job->x.rows : job->x.cols;
  return codes * bq_format_of(job->recipe.element).bits % 128 == 0 && (uintptr_t)q->data % 16 == 0;
}
