// The rows of the CPU kernel table for quantization.
#pragma once

#include "core/ops.h"
#include "cpu/casts/tile_functions.h"
#include "cpu/features.h"

// A row's `detail` is the bq_tile_functions of its instruction set.
bq_status bq_cpu_quantize(const bq_call *call);
bq_status bq_cpu_dequantize(const bq_call *call);
bq_status bq_cpu_fake_quantize(const bq_call *call);
bq_status bq_cpu_amax(const bq_call *call);
bq_status bq_cpu_convert_scales(const bq_call *call);

// clang-format off
#define BQ_CAST_ROW(op_, isa) \
  {.name = #op_ "_" #isa, .op = &bq_op_##op_, .needs = BQ_ISA_##isa, .run = bq_cpu_##op_, \
   .detail = &bq_tiles_##isa},
#define BQ_CAST_ROWS(isa, base, lanes, ...) \
  BQ_IF(lanes, BQ_CAST_ROW(quantize, isa) BQ_CAST_ROW(dequantize, isa) \
               BQ_CAST_ROW(fake_quantize, isa) BQ_CAST_ROW(amax, isa))

#define BQ_CAST_KERNELS BQ_ISAS(BQ_CAST_ROWS) BQ_CAST_ROW(convert_scales, portable)
// clang-format on
