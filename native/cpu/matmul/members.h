// What every CPU product shares: walking the members of x, reading x, and the epilogue.
#pragma once

#include "cpu/matmul/prepacked.h"

// The rows of x that meet one expert. Without experts, that is all of x.
typedef struct bq_product_member {
  const bq_matmul_job *job;
  int64_t expert;
  int64_t first_row;
  int64_t rows;
  float weights_factor;
  float x_factor;
  // An operand with a tensor scale for each line has those here, in place of its factor.
  const uint8_t *weights_amaxes, *x_amaxes;
  float divisor;
} bq_product_member;

// Refuses counts that are negative or exceed x.
bq_status bq_check_group_rows(const bq_matmul_job *job);

// Calls `multiply` for each member that has outputs, in order, and writes the rest of the result:
// the rows past the last member, and all rows if K is 0. The recipe divides E4M3 scales by
// `divisor`, which the members' factors repay.
void bq_for_each_member(const bq_matmul_job *job, float divisor,
                        void (*multiply)(void *shared, const bq_product_member *member),
                        void *shared);

BQ_INLINE void bq_load_floats(const bq_matrix *m, int64_t row, int64_t col, int count,
                              float *restrict values) {
  const uint8_t *from = (const uint8_t *)m->data + row * m->pitch + col * bq_dtype_bytes(m->dtype);
  uint16_t bits;
  if (m->dtype == BQ_FLOAT32) {
    for (int i = 0; i < count; i++) memcpy(values + i, from + 4 * i, 4);
  } else if (m->dtype == BQ_BFLOAT16) {
    for (int i = 0; i < count; i++) {
      memcpy(&bits, from + 2 * i, 2);
      values[i] = f32_from_bits((uint32_t)bits << 16);
    }
  } else {
    for (int i = 0; i < count; i++) {
      memcpy(&bits, from + 2 * i, 2);
      values[i] = f32_from_f16(bits);
    }
  }
}

// Reads part of a line of a quantized x, as each code times its block's scale.
void bq_load_quantized_x(const bq_matmul_job *job, int64_t row, int64_t col, int count,
                         float *values);

// The bits of the nearest float16. It has no branch, so that loops over it vectorize.
BQ_INLINE uint32_t bq_float16_bits(float value) {
  const uint32_t magnitude = f32_bits(value) & ~BQ_SIGN_BIT;
  const uint32_t clamped = u32_min(magnitude, f32_bits(0x1p16f));
  const bq_format half = {.mantissa_bits = 10, .min_exponent = -14};
  const uint32_t bits = bq_nearest_magnitude(half, f32_from_bits(clamped));
  const uint32_t nan = -(uint32_t)(magnitude > BQ_EXPONENT_FIELD);
  return ((bits | (f32_bits(value) >> 16 & 0x8000)) & ~nan) | (0x7FFF & nan);
}

// Turns up to BQ_PANEL_ROWS totals into the results of one row, which is counted in all of x, from
// column `col` on.
BQ_INLINE void bq_write_results(const bq_product_member *member, int64_t row, int64_t col,
                                int count, const float *totals) {
  const bq_matrix *bias = &member->job->bias, *out = &member->job->out;
  float y[BQ_PANEL_ROWS], biases[BQ_PANEL_ROWS];
  const float x_factor = member->x_amaxes
                             ? bq_tensor_factor(&member->job->x_lines.recipe,
                                                member->x_amaxes + 4 * row, member->divisor)
                             : member->x_factor;
  for (int i = 0; i < count; i++) y[i] = totals[i] * member->weights_factor * x_factor;
  for (int i = 0; member->weights_amaxes && i < count; i++) {
    const uint8_t *amax = member->weights_amaxes + 4 * (col + i);
    y[i] = totals[i] * bq_tensor_factor(&member->job->weights.recipe, amax, member->divisor) *
           x_factor;
  }
  if (bias->rows) {
    bq_load_floats(bias, bias->rows > 1 ? member->expert : 0, col, count, biases);
    for (int i = 0; i < count; i++) y[i] += biases[i];
  }
  uint8_t *to = (uint8_t *)out->data + row * out->pitch + col * bq_dtype_bytes(out->dtype);
  if (out->dtype == BQ_FLOAT32) {
    for (int i = 0; i < count; i++) {
      const float result = bq_with_canonical_nan(y[i]);
      memcpy(to + 4 * i, &result, 4);
    }
  } else if (out->dtype == BQ_BFLOAT16) {
    for (int i = 0; i < count; i++) {
      const uint16_t result = (uint16_t)(f32_bits(bq_round_to(BQ_BFLOAT16, y[i])) >> 16);
      memcpy(to + 2 * i, &result, 2);
    }
  } else {
    for (int i = 0; i < count; i++) {
      const uint16_t result = (uint16_t)bq_float16_bits(y[i]);
      memcpy(to + 2 * i, &result, 2);
    }
  }
}

// Does that for several rows of one panel, whose totals are BQ_PANEL_ROWS apart.
BQ_INLINE void bq_write_panel(const bq_product_member *member, int64_t first_row, int64_t rows,
                              int64_t col, const float *totals) {
  const int count = (int)bq_min(BQ_PANEL_ROWS, member->job->out.cols - col);
  // A constant count leaves the loops no tails, and a copy of the member is not read again after
  // each store.
  const bq_product_member copy = *member;
  for (int64_t row = first_row; row < first_row + rows; row++, totals += BQ_PANEL_ROWS) {
    if (count == BQ_PANEL_ROWS) {
      bq_write_results(&copy, row, col, BQ_PANEL_ROWS, totals);
    } else {
      bq_write_results(&copy, row, col, count, totals);
    }
  }
}
