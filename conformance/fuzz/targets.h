// Each target draws one call, and checks its result.
#pragma once

#include "operands.h"

// casts.c
void fuzz_quantize(void);
void fuzz_dequantize(void);
void fuzz_fake_quantize(void);
void fuzz_amax(void);
void fuzz_convert_scales(void);

// fusion.c
void fuzz_transpose(void);
void fuzz_transpose_fused(void);
void fuzz_quantize_fused(void);

// integer_products.c
void fuzz_pack(void);
void fuzz_unpack(void);
void fuzz_mmt4d(void);
void fuzz_quantize_int4(void);
void fuzz_dequantize_int4(void);
void fuzz_matmul_int4(void);

// products.c
void fuzz_prepack(void);
void fuzz_unprepack(void);
void fuzz_matmul(void);

// Each member and direction of the call's outputs must be what the plainest call makes of that part
// of `x` alone, and the rest of their buffers untouched.
void check_quantized(const cast *call, const bq_matrix *x);
