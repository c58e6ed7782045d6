// Element formats as data, and what a recipe's fields imply.
#pragma once

#include "core/base.h"
#include "core/scale_rules.h"

// A run is 16 neighbours along the block axis. It is the unit of the Hadamard transform and of one
// Philox call, and every block is a whole number of runs.
enum { BQ_RUN = 16 };

typedef struct bq_format {
  int32_t bits;
  int32_t mantissa_bits;
  int32_t min_exponent;  // of the least normal value
  int32_t max_exponent;
  float max_value;
  float reciprocal;   // of max_value
  uint32_t max_code;  // larger magnitudes are not finite
  bool has_nan;
  bool has_infinity;
  bool twos_complement;
} bq_format;

// api/check_recipe.c asserts what the kernels assume of a row.
// clang-format off
//          element  bits mantissa min exponent max        max code NaN    Inf    two's complement
#define BQ_FORMATS(ROW) \
        ROW(BQ_E4M3, 8,   3,       -6,          448.0f,    0x7E,    true,  false, false) \
        ROW(BQ_E5M2, 8,   2,       -14,         57344.0f,  0x7B,    true,  true,  false) \
        ROW(BQ_E2M3, 6,   3,       0,           7.5f,      0x1F,    false, false, false) \
        ROW(BQ_E3M2, 6,   2,       -2,          28.0f,     0x1F,    false, false, false) \
        ROW(BQ_E2M1, 4,   1,       0,           6.0f,      0x07,    false, false, false) \
        ROW(BQ_INT8, 8,   6,       0,           1.984375f, 0x7F,    false, false, true)
// clang-format on

// Returns an element's format. The format of an unknown element has `bits` of zero.
BQ_INLINE bq_format bq_format_of(int32_t element) {
#define BQ_FORMAT_CASE(name, bits, mantissa, low, max, max_code, ...)                             \
  if (element == name) {                                                                          \
    const int32_t high = low + (max_code >> mantissa) - 1;                                        \
    const bq_format format = {bits, mantissa, low, high, max, 1.0f / max, max_code, __VA_ARGS__}; \
    return format;                                                                                \
  }
  BQ_FORMATS(BQ_FORMAT_CASE)
#undef BQ_FORMAT_CASE
  const bq_format unknown = {0, 0, 0, 0, 0.0f, 0.0f, 0, false, false, false};
  return unknown;
}

// Returns the format of the scales of a validated recipe, which has a tensor rule exactly if that
// is E4M3.
BQ_INLINE bq_scale_format bq_scale_format_of(const bq_recipe *recipe) {
  if (recipe->tensor_rule != BQ_TENSOR_NONE) return BQ_SCALES_E4M3;
#define BQ_OR_FLOAT32_RULE(rule, format) \
  || (format == BQ_SCALES_FLOAT32 && recipe->scale_rule == rule)
  return (false BQ_SCALE_RULES(BQ_OR_FLOAT32_RULE)) ? BQ_SCALES_FLOAT32 : BQ_SCALES_E8M0;
#undef BQ_OR_FLOAT32_RULE
}

BQ_INLINE int32_t bq_scale_bytes(const bq_recipe *recipe) {
  return bq_scale_format_of(recipe) == BQ_SCALES_FLOAT32 ? 4 : 1;
}

// Returns the number of tensor scales of a matrix with this many lines.
BQ_INLINE int64_t bq_tensor_scale_count(const bq_recipe *recipe, int64_t lines) {
  return recipe->per_line ? lines : recipe->tensor_rule != BQ_TENSOR_NONE;
}

BQ_INLINE int32_t bq_block_shift(const bq_recipe *recipe) {
  return 4 + (recipe->block >= 32) + (recipe->block >= 64) + (recipe->block >= 128);
}

// Whether a block's factor divides its elements rather than multiplies them.
BQ_INLINE bool bq_divides(const bq_recipe *recipe) {
  return recipe->apply == BQ_APPLY_DIVIDE_BY_PRODUCT || recipe->apply == BQ_APPLY_DIVIDE_BY_RATIO;
}

// Whether a block's scale follows from its own amax and at most one number for the whole matrix.
// Any other recipe has E2M1 elements, byte scales, and blocks of at most 32.
BQ_INLINE bool bq_has_plain_scales(const bq_recipe *recipe) {
  return recipe->candidates == BQ_CANDIDATES_ONE && !recipe->per_line;
}

// Whether the recipe's candidates are a window of scales, whose errors importance can weigh.
BQ_INLINE bool bq_searches(const bq_recipe *recipe) {
  return recipe->candidates >= BQ_CANDIDATES_SHORT_WINDOW;
}

// Whether an element needs only one multiply-add before the format's own rounding.
BQ_INLINE bool bq_is_simple_recipe(const bq_recipe *recipe) {
  return !bq_divides(recipe) && recipe->ties == BQ_TIES_EVEN &&
         recipe->work_dtype == BQ_WORK_FLOAT32 &&
         (recipe->zero_sign == BQ_ZERO_SIGN_KEEP ||
          recipe->zero_sign == BQ_ZERO_SIGN_NEGATIVE_INPUT);
}

// Returns the size of an element, or zero for an unknown dtype.
BQ_INLINE int32_t bq_dtype_bytes(int32_t dtype) {
  switch (dtype) {
    case BQ_UINT8: return 1;
    case BQ_BFLOAT16:
    case BQ_FLOAT16: return 2;
    case BQ_FLOAT32:
    case BQ_INT32: return 4;
    case BQ_INT64: return 8;
    default: return 0;
  }
}
