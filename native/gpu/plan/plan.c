// Planning for a described card, without running.
#include "gpu/plan/plan.h"

#include <stdlib.h>

#include "gpu/jit/codegen.h"

static bq_status read_card(const bq_card *given, bq_card *card) {
  BQ_TRY(bq_read_struct("card", given, card, sizeof *card,
                        BQ_SIZE_THROUGH(bq_card, shared_per_block)));
  BQ_TRY(bq_require_range("card.capability", card->capability, 80, 999));
  BQ_TRY(bq_require_range("card.has_tma", card->has_tma, 0, card->capability >= 90));
  BQ_TRY(bq_require_range("card.multiprocessors", card->multiprocessors, 1, 65535));
  return bq_require_range("card.shared_per_block", card->shared_per_block, 48 << 10, 1 << 24);
}

static bq_status compile(const bq_card *card, const bq_variant *variant) {
  bq_bytes code;
  BQ_TRY(bq_compile_variant(variant, card->capability, &code));
  free(code.data);
  return BQ_OK;
}

bq_status bq_plan_call(const bq_context *context, const char *op, const void *pointer) {
  bq_card card;
  bq_resolved_plan resolved;
  bq_variant variant;
  BQ_TRY(read_card(context->card, &card));
  if (!strcmp(op, "quantize")) {
    const bq_cast_job *job = pointer;
    BQ_TRY(bq_plan_quantize(&card, job, job->options.plan, &resolved));
  } else if (!strcmp(op, "quantize_fused")) {
    const bq_fused_job *job = pointer;
    BQ_TRY(bq_plan_quantize_fused(&card, job, job->plan, &resolved));
    for (int is_amax_pass = 0; job->prepares && is_amax_pass < 2; is_amax_pass++) {
      if (bq_quantize_variant(job, &resolved, is_amax_pass, &variant))
        BQ_TRY(compile(&card, &variant));
    }
  } else if (!strcmp(op, "transpose") || !strcmp(op, "transpose_fused")) {
    const bq_transpose_job *job = pointer;
    BQ_TRY(bq_plan_transpose(&card, job, job->plan, &resolved));
    if (job->prepares) {
      bq_transpose_variant(job, &resolved, &variant);
      BQ_TRY(compile(&card, &variant));
    }
  } else {
    return BQ_OK;
  }
  if (!context->planned) return BQ_OK;
  return bq_write_struct("context->planned", context->planned, &resolved.plan, sizeof resolved.plan,
                         BQ_SIZE_THROUGH(bq_plan, tma_store));
}
