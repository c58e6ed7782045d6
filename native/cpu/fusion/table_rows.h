// The rows of the CPU kernel table for transposes and fused calls.
#pragma once

#include "core/ops.h"
#include "cpu/features.h"
#include "cpu/fusion/fusion_functions.h"

// A row's `detail` is the bq_fusion_functions of its instruction set.
bq_status bq_cpu_transpose(const bq_call *call);
bq_status bq_cpu_quantize_fused(const bq_call *call);

// clang-format off
#define BQ_FUSION_ROW(op_, run_, isa) \
  {.name = #op_ "_" #isa, .op = &bq_op_##op_, .needs = BQ_ISA_##isa, .run = run_, \
   .detail = &bq_fusion_##isa},
#define BQ_FUSION_ROWS(isa, base, lanes, ...) \
  BQ_IF(lanes, BQ_FUSION_ROW(transpose, bq_cpu_transpose, isa) \
               BQ_FUSION_ROW(transpose_fused, bq_cpu_transpose, isa) \
               BQ_FUSION_ROW(quantize_fused, bq_cpu_quantize_fused, isa))

#define BQ_FUSION_KERNELS BQ_ISAS(BQ_FUSION_ROWS)
// clang-format on
