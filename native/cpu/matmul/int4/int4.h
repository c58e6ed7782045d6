// quantize_int4 and matmul_int4: shared outer loops over the functions of each instruction set.
#pragma once

#include "core/dispatch.h"
#include "core/matmul_jobs.h"
#include "cpu/isas/table.h"
#include "cpu/matmul/members.h"

// Up to BQ_FEW_ROWS rows of x meet the weights as they stream from memory. More are taken in
// blocks, which share the work of expanding the codes.
enum { BQ_FEW_ROWS = 4, BQ_BLOCK_ROWS = 96 };

// A block of rows of x, quantized. Codes are in the order in which they are read: by group, by
// register tile of rows, by step, then by row. Factors are by group, then by row.
typedef struct bq_activations {
  const bq_product_member *member;
  int64_t first_row;
  int64_t rows;
  uint8_t *codes;  // int16, in the instruction set's own order within each step
  float *factors;  // a scale, then a sum
} bq_activations;

// The 16 levels of a group of weights are (code - zero) * scale.
typedef struct bq_int4_levels {
  float scale;
  int32_t zero;
} bq_int4_levels;

typedef struct bq_int4_kernel {
  void (*quantize_row)(const bq_int4_job *job, const bq_activations *block, int64_t row);
  // Writes the block's outputs for `count` panels: one, or two if x has few rows.
  void (*multiply)(const bq_int4_job *job, const bq_activations *block, int64_t panel, int count);
  // Returns the levels, around the `plain` ones, that leave the least error in `count` finite
  // weights from column `first` on. The plain scale is positive.
  bq_int4_levels (*search_levels)(const bq_int4_job *job, int64_t first, const float *values,
                                  int count, float amax, bq_int4_levels plain);
} bq_int4_kernel;

#define BQ_DECLARE_INT4(isa, ...) extern const bq_int4_kernel bq_matmul_int4_##isa;
BQ_ISAS(BQ_DECLARE_INT4)

// Most cores get more bandwidth from reading two panels at once than from one. AMD's from Zen 5 on
// get less, so they have table rows of their own.
bool bq_has_few_rows(const void *job);
bool bq_prefers_one_stream(const bq_call *call);
bq_status bq_run_one_stream(const bq_call *call);

// Multiplies a member's rows by the job's weights. x and the result are the member's, not the
// job's.
void bq_multiply_int4(const bq_int4_kernel *kernel, const bq_int4_job *job,
                      const bq_product_member *member, int32_t threads, bool is_one_stream);

bq_status bq_run_matmul_int4(const bq_call *call);
bq_status bq_run_quantize_int4(const bq_call *call);
bq_status bq_run_dequantize_int4(const bq_call *call);
