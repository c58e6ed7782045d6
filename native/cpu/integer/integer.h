// The recipes i16 and i8 of the matrix product: shared outer loops over each instruction set's
// functions. docs/matmul-numerics.md defines the arithmetic.
#pragma once

#include "cpu/isas/table.h"
#include "cpu/matmul/int4/int4.h"
#include "cpu/matmul/members.h"

enum {
  BQ_X_GROUP = 32,             // neighbours in a row of x that share a scale
  BQ_INTEGER_BLOCK_ROWS = 64,  // rows of x that share the work of expanding the weights
  BQ_FP4_BIAS = 12,            // Twice an E2M1 value, plus this, is an unsigned byte.
};

// How weights meet a group of x. The first three have bytes for the integer units.
typedef enum bq_weights_form {
  BQ_MXFP4_CODES,  // E2M1 codes, with an E8M0 scale for the group
  BQ_NVFP4_CODES,  // E2M1 codes, with an E4M3 scale for each half
  BQ_INT4_CODES,
  BQ_ANY_CODES,
} bq_weights_form;

// What goes with the codes of one group of one row of x.
typedef struct bq_group_terms {
  float scale;
  float sum;              // of the dequantized values so far in a group of int4 weights
  int32_t bias_terms[2];  // what cancels BQ_FP4_BIAS, in each of NVFP4's halves or MXFP4's planes
} bq_group_terms;

// A block of rows of x, quantized. Both arrays are by group, then by row.
//
// A group's codes are `planes` lines of 32 signed bytes. A 16-bit code is its byte in the first
// line plus 256 times its byte in the second, so both recipes run on the same instructions. Each
// eight bytes of a line are four even columns and then four odd ones, which is how nibbles expand.
typedef struct bq_integer_block {
  const bq_product_member *member;
  const bq_panels *panels;
  bq_weights_form form;
  int planes;
  int64_t groups;
  int64_t first_row;
  int rows;
  uint8_t *codes;
  bq_group_terms *terms;
} bq_integer_block;

BQ_INLINE uint8_t *bq_group_codes(const bq_integer_block *b, int planes, int64_t group, int row) {
  return b->codes + (group * b->rows + row) * planes * BQ_X_GROUP;
}

typedef struct bq_integer_kernel {
  void (*quantize_row)(const bq_integer_block *block, int row);
  // Writes the block's results for one panel of its member's expert.
  void (*multiply)(const bq_integer_block *block, int64_t panel);
  const bq_int4_kernel *int4;  // i16 on int4 weights is matmul_int4.
} bq_integer_kernel;

#define BQ_DECLARE_INTEGER(isa, ...) extern const bq_integer_kernel bq_matmul_integer_##isa;
BQ_ISAS(BQ_DECLARE_INTEGER)

bool bq_is_integer_product(const void *job);
int64_t bq_integer_workspace_size(const bq_matmul_job *job);
bq_status bq_run_integer_product(const bq_call *call);
