// Generates the source of a fused kernel. It is made from validated numbers alone, never from a
// caller's text.
#pragma once

#include "gpu/jit/nvrtc.h"
#include "gpu/plan/plan.h"

// Everything that a compiled kernel depends on except the card, which makes it the key of the
// caches. It has no padding, and a field that does not apply is zero.
typedef struct bq_variant {
  int32_t traversal;
  bq_plan plan;
  int32_t dtype;
  int32_t input_count;
  int32_t dtypes[BQ_MAX_INPUTS];
  int32_t access[BQ_MAX_INPUTS];
  // The rest is for quantization, except for the program.
  bq_recipe recipe;
  int32_t stochastic;
  int32_t uses;  // bq_use bits
  int32_t rank;
  int32_t same_rows;  // a bit for each input that is broadcast down the rows
  int32_t whole_runs;
  int32_t writes_result;
  int32_t writes_dbias;
  bq_program program;  // last, so that its unused instructions can be left out of a key
} bq_variant;

BQ_INLINE size_t bq_variant_bytes(const bq_variant *variant) {
  return sizeof *variant - (BQ_MAX_INSTRUCTIONS - variant->program.length) * sizeof(bq_instruction);
}

BQ_EXTERN void bq_transpose_variant(const bq_transpose_job *job, const bq_resolved_plan *resolved,
                                    bq_variant *variant);

// Describes the kernel that quantizes, or that of the amax pass. Returns false if the job has no
// such pass.
BQ_EXTERN bool bq_quantize_variant(const bq_fused_job *job, const bq_resolved_plan *resolved,
                                   bool is_amax_pass, bq_variant *variant);

// Gets the machine code of a variant, which holds one kernel named "fused".
BQ_EXTERN bq_status bq_compile_variant(const bq_variant *variant, int32_t capability,
                                       bq_bytes *code);

// These are the `precompile` of the fused ops.
BQ_EXTERN bq_status bq_precompile_transpose(const bq_card *card, const bq_call *call);
BQ_EXTERN bq_status bq_precompile_quantize(const bq_card *card, const bq_call *call);
