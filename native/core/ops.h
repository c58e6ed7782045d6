// The operations, each with the type of its job. api/ops.c defines them, and a row of a kernel
// table names its op by address.
#pragma once

#include "core/dispatch.h"

// bq_cast_job
BQ_EXTERN const bq_op bq_op_quantize, bq_op_dequantize, bq_op_fake_quantize, bq_op_amax,
    bq_op_convert_scales;
// bq_transpose_job
BQ_EXTERN const bq_op bq_op_transpose, bq_op_transpose_fused;
// bq_fused_job
BQ_EXTERN const bq_op bq_op_quantize_fused;
// bq_prepack_job
BQ_EXTERN const bq_op bq_op_prepack, bq_op_unprepack;
// bq_matmul_job
BQ_EXTERN const bq_op bq_op_matmul;
// bq_pack_job
BQ_EXTERN const bq_op bq_op_pack, bq_op_unpack;
// bq_mmt4d_job
BQ_EXTERN const bq_op bq_op_mmt4d;
// bq_int4_job
BQ_EXTERN const bq_op bq_op_quantize_int4, bq_op_dequantize_int4, bq_op_matmul_int4;
