// The rows of the CPU kernel table for the tensor-core recipes of the matrix product.
#pragma once

#include "core/ops.h"
#include "cpu/features.h"
#include "cpu/tensor_core/recipes.h"
#include "cpu/tensor_core/strips.h"

// A row's `detail` is the bq_tensor_core_functions of its instruction set.
bq_status bq_run_tensor_core(const bq_call *call);

#define BQ_TENSOR_CORE_ROW(isa)                               \
  {.name = "matmul_tensor_core_" #isa,                        \
   .op = &bq_op_matmul,                                       \
   .needs = BQ_ISA_##isa,                                     \
   .run = bq_run_tensor_core,                                 \
   .detail = &bq_tensor_core_##isa,                           \
   .limits = "the recipes sm90, sm80, sm90:fp8 and sm100:mx", \
   .accepts = bq_has_tensor_core_recipe},
#define BQ_TENSOR_CORE_ROWS(isa, base, lanes, ...) BQ_IF(lanes, BQ_TENSOR_CORE_ROW(isa))

#define BQ_TENSOR_CORE_KERNELS BQ_ISAS(BQ_TENSOR_CORE_ROWS)
