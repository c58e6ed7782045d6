// The rows of the CPU kernel table for transposes and fused calls.
#pragma once

#include "core/dispatch.h"
#include "core/status.h"
#include "cpu/features.h"
#include "cpu/fusion/fusion_functions.h"

// A row's `detail` is the bq_fusion_functions of its instruction set.
bq_status bq_cpu_transpose(const bq_kernel *kernel, const bq_context *context, const void *job);
bq_status bq_cpu_quantize_fused(const bq_kernel *kernel, const bq_context *context,
                                const void *job);

BQ_INLINE bq_status bq_refuse_plan(const struct bq_plan *plan) {
  BQ_REQUIRE(!plan, "a plan was given, but plans are for GPUs and this call is on the CPU");
  return BQ_OK;
}

// clang-format off
#define BQ_FUSION_ROW(op_, run_, isa) \
  {.name = #op_ "_" #isa, .op = #op_, .needs = BQ_ISA_##isa, .run = run_, \
   .detail = &bq_fusion_##isa},
#define BQ_FUSION_ROWS(isa, base, lanes, ...) \
  BQ_IF(lanes, BQ_FUSION_ROW(transpose, bq_cpu_transpose, isa) \
               BQ_FUSION_ROW(transpose_fused, bq_cpu_transpose, isa) \
               BQ_FUSION_ROW(quantize_fused, bq_cpu_quantize_fused, isa))

#define BQ_FUSION_KERNELS BQ_ISAS(BQ_FUSION_ROWS)
// clang-format on
