// The rows of the CPU kernel table for the integer recipes of the matrix product.
#pragma once

#include "core/ops.h"
#include "cpu/features.h"
#include "cpu/integer/integer.h"

#define BQ_INTEGER_ROW(isa, ...)       \
  {.name = "matmul_integer_" #isa,     \
   .op = &bq_op_matmul,                \
   .needs = BQ_ISA_##isa,              \
   .run = bq_run_integer_product,      \
   .detail = &bq_matmul_integer_##isa, \
   .limits = "the recipes i16 and i8", \
   .accepts = bq_is_integer_product},

#define BQ_INTEGER_KERNELS BQ_ISAS(BQ_INTEGER_ROW)
