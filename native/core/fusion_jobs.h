// The jobs of the transposes and the fused calls: their operands after validation.
#pragma once

#include "core/groups.h"

// Returns how many of a, b and c are positions of earlier instructions.
BQ_INLINE int bq_operand_count(uint32_t opcode) {
  switch (opcode) {
    case BQ_OP_NEGATE:
    case BQ_OP_ABS:
    case BQ_OP_TO_BFLOAT16:
    case BQ_OP_TO_FLOAT16:
    case BQ_OP_EXP:
    case BQ_OP_TANH:
    case BQ_OP_SIGMOID: return 1;
    case BQ_OP_ADD:
    case BQ_OP_SUBTRACT:
    case BQ_OP_MULTIPLY:
    case BQ_OP_DIVIDE:
    case BQ_OP_MINIMUM:
    case BQ_OP_MAXIMUM:
    case BQ_OP_LESS:
    case BQ_OP_LESS_EQUAL:
    case BQ_OP_EQUAL:
    case BQ_OP_NOT_EQUAL: return 2;
    case BQ_OP_FMA:
    case BQ_OP_WHERE: return 3;
    default: return 0;
  }
}

typedef struct bq_program {
  int32_t length;
  bq_instruction instructions[BQ_MAX_INSTRUCTIONS];
} bq_program;

// Where a job's elements come from. The axes are the output's, outermost first. Those of size 1 are
// gone, and neighbours that every input steps through as one are merged. Then axes of size 1 and
// stride 0 are put in front, to leave at least two. An empty job has exactly two.
typedef struct bq_sources {
  int32_t rank;
  int32_t input_count;
  int64_t shape[BQ_MAX_AXES];
  int64_t elements;
  bq_input inputs[BQ_MAX_INPUTS];
  float scalars[BQ_MAX_SCALARS];
} bq_sources;

// For the ops "transpose" and "transpose_fused". The first has no program and one input, and its
// dtypes mean nothing.
typedef struct bq_transpose_job {
  bq_sources sources;
  int32_t element_bytes;  // of the output
  int32_t dtype;          // of the output
  void *out;
  const bq_program *program;
} bq_transpose_job;

// For the op "quantize_fused".
typedef struct bq_fused_job {
  // x has the expression's dtype and matrix shape, and adjacent rows. Its data is where the
  // unquantized result goes, or is null.
  bq_cast_job cast;
  // The last axis is x's columns, even if it has size 1; the others are its rows.
  bq_sources sources;
  float *dbias;      // or null
  float *band_sums;  // in the workspace, aligned to 16: bq_band_capacity rows of bq_dbias_width
  const bq_program *program;
} bq_fused_job;

BQ_INLINE int32_t bq_input_bytes(const bq_transpose_job *job, int input) {
  return job->program ? bq_dtype_bytes(job->sources.inputs[input].dtype) : job->element_bytes;
}

// Returns where a row of an input starts, in elements. `row` is an index over all axes but the
// last.
BQ_INLINE int64_t bq_row_offset(const bq_sources *sources, const bq_input *input, int64_t row) {
  int64_t offset = 0;
  for (int axis = sources->rank - 2; axis > 0; axis--) {
    offset += row % sources->shape[axis] * input->strides[axis];
    row /= sources->shape[axis];
  }
  return offset + row * input->strides[0];
}

// The functions below are for dbias, whose members all have one width.

BQ_INLINE int64_t bq_dbias_width(const bq_cast_job *job) {
  return job->grouped ? job->groups.cols : job->x.cols;
}

// Returns the first row of band_sums that belongs to a member. Its other bands follow.
BQ_INLINE int64_t bq_first_band(const bq_cast_job *job, int64_t index, const bq_member *member) {
  const bool stacked = job->groups.arrangement == BQ_STACKED;
  const int64_t start = member->start.input;
  const int64_t height = job->groups.arrangement == BQ_PACKED ? 1 : job->x.rows;
  const int64_t rows_before = stacked ? start : start / bq_max(job->groups.cols, 1) * height;
  return rows_before / BQ_DBIAS_BAND + index;
}

BQ_INLINE int64_t bq_band_capacity(const bq_cast_job *job) {
  const int64_t rows = job->x.rows * job->x.cols / bq_max(bq_dbias_width(job), 1);
  return rows / BQ_DBIAS_BAND + (job->grouped ? job->groups.members : 1);
}
