// What the outer loops of tiles.c hand to the functions of each instruction set.
#pragma once

#include "core/formats.h"
#include "cpu/isas/table.h"
#include "cpu/tensor_core/units.h"

// A strip is this many lines of one operand, over this much of K. Its length is a multiple of every
// step's, and one block of "sm90:fp8".
enum { BQ_STRIP_LINES = 32, BQ_STRIP_LENGTH = 128 };

// How a recipe makes a step's inputs from an operand.
typedef enum bq_reading {
  BQ_READ_ROUNDED,        // each value, rounded to 16 bits
  BQ_READ_CODES,          // each code, without its scale
  BQ_READ_SCALED_CODES,   // each code times its scale, with the sum of their exponents
  BQ_READ_SCALED_BLOCKS,  // the same, with the scale's exponent alone
} bq_reading;

// BQ_READ_ROUNDED divides E4M3 scales by this, and the epilogue repays it.
#define BQ_ROUNDED_E4M3_DIVISOR 128.0f

// A strip as it is stored, in the layout of a panel of prepacked.h. Floats count as wide codes.
typedef struct bq_coded_strip {
  const bq_recipe *recipe;  // null for int4, which has zero points, and for floats
  int32_t dtype;            // of floats
  int32_t lines;
  int32_t length;
  int32_t block_shift;
  int32_t scale_line_shift;  // line i has scale i >> this, which is 0 or at least 4
  const uint8_t *words;      // [word][line], in whole runs
  const uint8_t *scales;     // [block][line]
  const uint8_t *zeros;      // [block][line]
} bq_coded_strip;

// A strip as a step's inputs, in an order that is the instruction set's own.
typedef struct bq_strip {
  _Alignas(64) uint8_t bytes[BQ_STRIP_LINES * BQ_STRIP_LENGTH * 6];
} bq_strip;

// A float32 for each line of a strip of x with each line of a strip of weights.
typedef struct bq_sums {
  _Alignas(64) float at[BQ_STRIP_LINES][BQ_STRIP_LINES];
} bq_sums;

// The scales that a finished chain meets.
typedef struct bq_chain_scales {
  _Alignas(64) float weights[BQ_STRIP_LINES];
  float x[BQ_STRIP_LINES];
  bool meet_first;  // They are multiplied together, and not into the chain one after the other.
} bq_chain_scales;

typedef struct bq_tensor_core_functions {
  // `dtype` is the type to which BQ_READ_ROUNDED rounds. Inputs past the length are zeros.
  void (*decode)(const bq_coded_strip *from, bq_reading reading, int32_t dtype, bq_strip *to);
  // Continues the chains of `rows` lines of x with `cols` lines of weights, over `length` inputs.
  void (*extend_chains)(bq_unit_name unit, const bq_strip *x, int32_t rows, const bq_strip *weights,
                        int32_t cols, int32_t length, bq_sums *chains);
  // Adds each chain to its total, times `scales` unless that is null, and clears it.
  void (*end_chains)(const bq_chain_scales *scales, int32_t rows, bq_sums *chains, bq_sums *totals);
} bq_tensor_core_functions;

#define BQ_DECLARE_TENSOR_CORE(isa, ...) extern const bq_tensor_core_functions bq_tensor_core_##isa;
BQ_ISAS(BQ_DECLARE_TENSOR_CORE)
