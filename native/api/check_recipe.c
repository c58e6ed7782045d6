// Checks that the kernels can take a caller's recipe, and at compile time each row of formats.h.
#include "api/check_operands.h"
#include "core/formats.h"
#include "core/status.h"

#define CHECK_FORMAT(name, bits, mantissa, low, max, max_code, has_nan, has_infinity,          \
                     twos_complement)                                                          \
  _Static_assert(bits == 4 || bits == 6 || bits == 8, #name ": codes have 4, 6 or 8 bits");    \
  _Static_assert(mantissa >= 1 && mantissa <= bits - 2, #name ": a field has no bits");        \
  _Static_assert(low >= -14 && low <= 0, #name ": the least exponent is from -14 to 0");       \
  _Static_assert(                                                                              \
      has_nan == (max_code + has_infinity < (1 << (bits - 1)) - 1) && (bits == 8 || !has_nan), \
      #name ": the codes after the largest and Inf are NaN, in 8-bit formats only");           \
  _Static_assert(!twos_complement || name == BQ_INT8, #name ": only INT8 is two's complement");
BQ_FORMATS(CHECK_FORMAT)

static bq_status check_choice_of_scales(const bq_recipe *recipe) {
  BQ_REQUIRE(recipe->candidates || !recipe->norm,
             "recipe->norm is set, but one candidate needs no error");
  if (bq_has_plain_scales(recipe)) return BQ_OK;
  BQ_REQUIRE(recipe->element == BQ_E2M1 && bq_scale_bytes(recipe) == 1 &&
                 recipe->block <= (recipe->square ? 16 : 32),
             "recipe->candidates and per_line need E2M1 elements, byte scales, and blocks of 16 or "
             "32, or squares of 16");
  const bool needs_amax = recipe->per_line || recipe->candidates == BQ_CANDIDATES_FOUR_OVER_SIX;
  BQ_REQUIRE(!needs_amax || recipe->tensor_rule == BQ_TENSOR_AMAX,
             "four-over-six and recipe->per_line need BQ_TENSOR_AMAX");
  BQ_REQUIRE(!recipe->per_line || !recipe->square, "recipe->per_line excludes square blocks");
  return BQ_OK;
}

bq_status bq_read_recipe(const bq_recipe *given, bq_recipe *recipe) {
  BQ_TRY(bq_read_struct("recipe", given, recipe, sizeof *recipe, BQ_FIRST_RECIPE_SIZE));
  recipe->size = sizeof *recipe;
  BQ_REQUIRE(bq_format_of(recipe->element).bits, "recipe->element is %d; expected a bq_element",
             recipe->element);
  BQ_REQUIRE(recipe->block == 1 << bq_block_shift(recipe),
             "recipe->block is %d; expected 16, 32, 64 or 128", recipe->block);
  bool two_level;
  switch (recipe->scale_rule) {
#define RULE_CASE(rule, format) \
  case rule: two_level = format == BQ_SCALES_E4M3; break;
    BQ_SCALE_RULES(RULE_CASE)
    default:
      return bq_fail(BQ_INVALID_ARGUMENT, "recipe->scale_rule is %d; expected a bq_scale_rule",
                     recipe->scale_rule);
  }
#define REQUIRE_UP_TO(field, last) \
  BQ_TRY(bq_require_range("recipe->" #field, recipe->field, 0, last))

  REQUIRE_UP_TO(square, 1);
  REQUIRE_UP_TO(tensor_rule, BQ_TENSOR_DECODE);
  REQUIRE_UP_TO(apply, BQ_APPLY_DIVIDE_BY_RATIO);
  REQUIRE_UP_TO(min_scale, BQ_MIN_SCALE_NORMAL);
  REQUIRE_UP_TO(zero_scale, BQ_ZERO_SCALE_EIGHTH);
  REQUIRE_UP_TO(ties, BQ_TIES_TOWARD_ZERO);
  REQUIRE_UP_TO(zero_sign, BQ_ZERO_SIGN_NEVER);
  REQUIRE_UP_TO(work_dtype, BQ_WORK_INPUT);
  REQUIRE_UP_TO(non_finite, BQ_NON_FINITE_SATURATE);
  REQUIRE_UP_TO(candidates, BQ_CANDIDATES_LONG_WINDOW);
  REQUIRE_UP_TO(norm, BQ_NORM_ABSOLUTE);
  REQUIRE_UP_TO(bound, BQ_BOUND_256);
  REQUIRE_UP_TO(per_line, 1);
  BQ_REQUIRE(two_level == (recipe->tensor_rule != BQ_TENSOR_NONE) &&
                 two_level == (recipe->apply != BQ_APPLY_MULTIPLIER),
             "recipe->tensor_rule and apply must be nonzero exactly when the scales are E4M3");
  BQ_REQUIRE(two_level || (!recipe->bound && !recipe->min_scale && !recipe->zero_scale),
             "recipe->bound, min_scale and zero_scale are for E4M3 scales");
  return check_choice_of_scales(recipe);
}
