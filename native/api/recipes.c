// The named recipes. The spec's recipes.py has the same rows.
#include "core/recipes.h"

#include <string.h>

#include "api/check_operands.h"

// clang-format off
#define RECIPE(element_, block_, ...) \
  {.size = sizeof(bq_recipe), .element = element_, .block = block_, .scale_rule = __VA_ARGS__}
#define MX(element, ...) RECIPE(element, 32, __VA_ARGS__)
#define FP8_BLOCKS(...) RECIPE(BQ_E4M3, 128, __VA_ARGS__)
#define NVFP4(rule, tensor, ...) \
  RECIPE(BQ_E2M1, 16, rule, .tensor_rule = tensor, .apply = __VA_ARGS__)
#define SATURATE .non_finite = BQ_NON_FINITE_SATURATE
#define ZERO_SIGN(rule) .zero_sign = BQ_ZERO_SIGN_##rule
#define IN_INPUT_DTYPE .work_dtype = BQ_WORK_INPUT
#define TE_NVFP4(...) \
  NVFP4(BQ_SCALE_A_TIMES_GR, BQ_TENSOR_AMAX, BQ_APPLY_RECIPROCAL, SATURATE, __VA_ARGS__)
#define FOUR_OVER_SIX(norm_, bound_, ...)                                               \
  NVFP4(BQ_SCALE_RATIO_TIMES_G, BQ_TENSOR_AMAX, BQ_APPLY_RECIPROCAL, SATURATE,          \
        .candidates = BQ_CANDIDATES_FOUR_OVER_SIX, .norm = BQ_NORM_##norm_,             \
        .bound = BQ_BOUND_##bound_, __VA_ARGS__)
#define OCP_AND_TORCHAO(name, element)                    \
  {name ":ocp", MX(element, BQ_SCALE_FLOOR)},             \
  {name ":torchao-floor", MX(element, BQ_SCALE_FLOOR)},   \
  {name ":torchao-ceil", MX(element, BQ_SCALE_CEIL)},     \
  {name ":torchao-even", MX(element, BQ_SCALE_EVEN)},     \
  {name ":torchao-rceil", MX(element, BQ_SCALE_RCEIL_LOG)}, \
  {name ":torchao-rceil-exact", MX(element, BQ_SCALE_RCEIL)}

static const struct {
  const char *name;
  bq_recipe recipe;
} named[] = {
  {"mxfp8", BQ_RECIPE_MXFP8},
  {"mxfp8_e5m2", MX(BQ_E5M2, BQ_SCALE_RCEIL_RECIPROCAL, SATURATE)},
  {"mxfp8_2d", MX(BQ_E4M3, BQ_SCALE_RCEIL_RECIPROCAL, .square = 1, SATURATE)},
  {"mxfp8:fast", MX(BQ_E4M3, BQ_SCALE_RCEIL_RECIPROCAL, ZERO_SIGN(NEGATIVE_INPUT))},
  {"nvfp4", BQ_RECIPE_NVFP4},
  {"nvfp4_2d", TE_NVFP4(.square = 1)},
  {"nvfp4:fast",
   NVFP4(BQ_SCALE_A_TIMES_GR, BQ_TENSOR_AMAX, BQ_APPLY_BF16_RATIO, ZERO_SIGN(NEGATIVE_INPUT))},
  {"fp8_1x128", BQ_RECIPE_FP8_1X128},
  {"fp8_128x128", FP8_BLOCKS(BQ_SCALE_POWER_OF_TWO, .square = 1, SATURATE)},
  {"fp8_1x128:fp32", FP8_BLOCKS(BQ_SCALE_FREE)},
  {"fp8_128x128:fp32", FP8_BLOCKS(BQ_SCALE_FREE, .square = 1)},
  {"nvfp4:nvfuser", NVFP4(BQ_SCALE_RATIO_TIMES_G, BQ_TENSOR_ENCODE, BQ_APPLY_RECIPROCAL)},

  {"mxfp4", BQ_RECIPE_MXFP4},
  {"mxfp6_e2m3", MX(BQ_E2M3, BQ_SCALE_FLOOR)},
  {"mxfp6_e3m2", MX(BQ_E3M2, BQ_SCALE_FLOOR)},
  {"mxint8", MX(BQ_INT8, BQ_SCALE_FLOOR)},
  {"mxint8:ocp", MX(BQ_INT8, BQ_SCALE_FLOOR)},
  OCP_AND_TORCHAO("mxfp8", BQ_E4M3),
  OCP_AND_TORCHAO("mxfp8_e5m2", BQ_E5M2),
  OCP_AND_TORCHAO("mxfp6_e2m3", BQ_E2M3),
  OCP_AND_TORCHAO("mxfp6_e3m2", BQ_E3M2),
  OCP_AND_TORCHAO("mxfp4", BQ_E2M1),
  {"nvfp4:torchao", NVFP4(BQ_SCALE_RATIO_OVER_D, BQ_TENSOR_DECODE, BQ_APPLY_RATIO,
                          .min_scale = BQ_MIN_SCALE_NORMAL)},

  {"mxfp4:modelopt",
   MX(BQ_E2M1, BQ_SCALE_RCEIL_LOG, .ties = BQ_TIES_TOWARD_ZERO, ZERO_SIGN(NOT_POSITIVE))},
  {"mxfp8:modelopt", MX(BQ_E4M3, BQ_SCALE_RCEIL_LOG)},
  {"nvfp4:modelopt", NVFP4(BQ_SCALE_A_OVER_MAX_D, BQ_TENSOR_DECODE, BQ_APPLY_DIVIDE_BY_PRODUCT,
                           .min_scale = BQ_MIN_SCALE_SUBNORMAL, .zero_scale = BQ_ZERO_SCALE_ONE,
                           ZERO_SIGN(NEGATIVE))},

  {"mxfp4:compressed-tensors", MX(BQ_E2M1, BQ_SCALE_EVEN1, ZERO_SIGN(NEGATIVE), IN_INPUT_DTYPE)},
  {"mxfp8:compressed-tensors", MX(BQ_E4M3, BQ_SCALE_EVEN1, ZERO_SIGN(NEGATIVE), IN_INPUT_DTYPE)},
  {"mxfp6_e2m3:compressed-tensors", MX(BQ_E2M3, BQ_SCALE_EVEN, IN_INPUT_DTYPE)},
  {"nvfp4:compressed-tensors",
   NVFP4(BQ_SCALE_RATIO_TIMES_G, BQ_TENSOR_ENCODE_RECIPROCAL, BQ_APPLY_DIVIDE_BY_RATIO,
         .zero_scale = BQ_ZERO_SCALE_EIGHTH, ZERO_SIGN(NEGATIVE), IN_INPUT_DTYPE)},

  {"mxfp4:gguf", MX(BQ_E2M1, BQ_SCALE_FLOOR_LOG, .ties = BQ_TIES_TOWARD_ZERO, ZERO_SIGN(NEVER))},
  {"mxfp4:triton-ref", MX(BQ_E2M1, BQ_SCALE_RCEIL, .ties = BQ_TIES_AWAY)},
  {"mxfp8:triton-ref", MX(BQ_E4M3, BQ_SCALE_RCEIL)},
  {"nvfp4:vllm-ref", NVFP4(BQ_SCALE_AR_TIMES_G, BQ_TENSOR_ENCODE_RECIPROCAL,
                           BQ_APPLY_GUARDED_RECIPROCAL, ZERO_SIGN(NEGATIVE))},

  {"nvfp4:4over6", FOUR_OVER_SIX(ABSOLUTE, 256, .square = 0)},
  {"nvfp4:4over6-mse", FOUR_OVER_SIX(SQUARED, 256, .square = 0)},
  {"nvfp4:4over6-448", FOUR_OVER_SIX(ABSOLUTE, 448, .square = 0)},
  {"nvfp4:4over6-mse-448", FOUR_OVER_SIX(SQUARED, 448, .square = 0)},
  {"nvfp4_2d:4over6", FOUR_OVER_SIX(ABSOLUTE, 256, .square = 1)},
  {"nvfp4_per_row", TE_NVFP4(.per_line = 1)},
  {"nvfp4_per_row:4over6", FOUR_OVER_SIX(ABSOLUTE, 256, .per_line = 1)},
  {"nvfp4:search", TE_NVFP4(.candidates = BQ_CANDIDATES_LONG_WINDOW)},
  {"mxfp4:search", MX(BQ_E2M1, BQ_SCALE_FLOOR, .candidates = BQ_CANDIDATES_SHORT_WINDOW)},
};
// clang-format on

const char *bq_recipe_name_at(int32_t index) {
  return index >= 0 && index < BQ_COUNT(named) ? named[index].name : NULL;
}

bq_status bq_recipe_named(const char *name, bq_recipe *recipe) {
  BQ_REQUIRE(name, "name is null");
  for (int i = 0; i < BQ_COUNT(named); i++) {
    if (strcmp(name, named[i].name)) continue;
    const bq_recipe *found = &named[i].recipe;
    BQ_REQUIRE(!recipe || recipe->size != BQ_FIRST_RECIPE_SIZE || bq_has_plain_scales(found),
               "\"%s\" needs fields that this bq_recipe lacks; expected a newer blockquant.h",
               name);
    return bq_write_struct("recipe", recipe, found, sizeof *recipe, BQ_FIRST_RECIPE_SIZE);
  }
  return bq_fail(BQ_INVALID_ARGUMENT, "no recipe is named \"%.100s\"; see bq_recipe_name_at", name);
}
