// The tensor cores' instructions as data, and the form in which their inputs reach a step.
// docs/matmul-numerics.md defines a step.
#pragma once

#include "core/base.h"

typedef struct bq_unit {
  int32_t length;             // L: the products in a step
  int32_t aligned_bits;       // F: the bits that a term keeps below the step's exponent
  int32_t least_exponent;     // Z: the floor of the step's exponent
  int32_t result_bits;        // the fraction bits of the result
  int32_t products_per_term;  // These neighbours are summed exactly before anything is cut.
} bq_unit;

// clang-format off
//          name              L   F   Z     result bits  products per term
#define BQ_UNITS(ROW) \
        ROW(BQ_SM80_16_BIT,    8,  24, -132, 23,          1) \
        ROW(BQ_SM90_16_BIT,    16, 25, -133, 23,          1) \
        ROW(BQ_SM90_FP8,       32, 13, -133, 13,          1) \
        ROW(BQ_SM100_MXF8F6F4, 32, 25, -133, 23,          1) \
        ROW(BQ_SM100_MXF4,     64, 35, -139, 23,          16)
// clang-format on

#define BQ_UNIT_NAME(name, ...) name,
typedef enum bq_unit_name { BQ_UNITS(BQ_UNIT_NAME) } bq_unit_name;

// An input is a float32 value and a 16-bit exponent, by which its products are aligned. Exponents
// are stored so that the sum of two also tells what kind of product they make:
//
//   0                      a zero, whose products have no exponent
//   e + BQ_EXPONENT_BIAS   any other value. |e| is at most 142
//   that + BQ_OUTSIZED     NaN, Inf, or a value that float32 might not hold, and so is stored
//                          divided by BQ_OUTSIZED_FACTOR
enum {
  BQ_EXPONENT_BIAS = 1024,
  BQ_PRODUCT_BIAS = 2 * BQ_EXPONENT_BIAS,
  BQ_LEAST_NONZERO_PRODUCT = BQ_PRODUCT_BIAS - BQ_EXPONENT_BIAS / 2,
  BQ_OUTSIZED = 8192,
};
#define BQ_OUTSIZED_FACTOR 0x1p64f

// One line's inputs to a step. Neighbours along K are `stride` entries apart, and each two share a
// word of exponents, low half first.
typedef struct bq_step_inputs {
  const float *values;
  const uint32_t *exponent_pairs;
  int32_t stride;
} bq_step_inputs;

// Returns the accumulator after one step, for any inputs at all.
float bq_general_step(const bq_unit *unit, bq_step_inputs a, bq_step_inputs b, float accumulator);
