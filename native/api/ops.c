// The descriptor of each operation.
#include "core/ops.h"

#include "gpu/jit/codegen.h"
#include "gpu/plan/matmul.h"
#include "gpu/plan/plan.h"

const bq_op bq_op_quantize = {
    .name = "quantize", .plan = bq_plan_quantize, .report = bq_report_plan};
const bq_op bq_op_dequantize = {.name = "dequantize"};
const bq_op bq_op_fake_quantize = {.name = "fake_quantize"};
const bq_op bq_op_amax = {.name = "amax", .plan = bq_plan_amax};
const bq_op bq_op_convert_scales = {.name = "convert_scales"};

const bq_op bq_op_transpose = {
    .name = "transpose", .plan = bq_plan_transpose, .report = bq_report_plan};
const bq_op bq_op_transpose_fused = {.name = "transpose_fused",
                                     .plan = bq_plan_transpose,
                                     .precompile = bq_precompile_transpose,
                                     .report = bq_report_plan};
const bq_op bq_op_quantize_fused = {.name = "quantize_fused",
                                    .plan = bq_plan_quantize_fused,
                                    .precompile = bq_precompile_quantize,
                                    .report = bq_report_plan};

const bq_op bq_op_prepack = {.name = "prepack"};
const bq_op bq_op_unprepack = {.name = "unprepack"};
const bq_op bq_op_matmul = {
    .name = "matmul", .plan = bq_plan_matmul, .report = bq_report_matmul_plan};

const bq_op bq_op_pack = {.name = "pack"};
const bq_op bq_op_unpack = {.name = "unpack"};
const bq_op bq_op_mmt4d = {.name = "mmt4d"};
const bq_op bq_op_quantize_int4 = {.name = "quantize_int4"};
const bq_op bq_op_dequantize_int4 = {.name = "dequantize_int4"};
const bq_op bq_op_matmul_int4 = {.name = "matmul_int4"};
