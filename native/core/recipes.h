// The recipes that kernels are also compiled for as constants, which folds away the other steps.
#pragma once

#include "blockquant.h"

// The fields are in bq_recipe's order.
// clang-format off
#define BQ_RECIPE_MXFP8 {sizeof(bq_recipe), BQ_E4M3, 32, BQ_SCALE_RCEIL_RECIPROCAL, 0, \
    BQ_TENSOR_NONE, BQ_APPLY_MULTIPLIER, 0, 0, 0, 0, 0, BQ_NON_FINITE_SATURATE, 0, 0, 0, 0}
#define BQ_RECIPE_MXFP4 {sizeof(bq_recipe), BQ_E2M1, 32, BQ_SCALE_FLOOR, 0, \
    BQ_TENSOR_NONE, BQ_APPLY_MULTIPLIER, 0, 0, 0, 0, 0, BQ_NON_FINITE_NAN_BLOCK, 0, 0, 0, 0}
#define BQ_RECIPE_NVFP4 {sizeof(bq_recipe), BQ_E2M1, 16, BQ_SCALE_A_TIMES_GR, 0, \
    BQ_TENSOR_AMAX, BQ_APPLY_RECIPROCAL, 0, 0, 0, 0, 0, BQ_NON_FINITE_SATURATE, 0, 0, 0, 0}
#define BQ_RECIPE_FP8_1X128 {sizeof(bq_recipe), BQ_E4M3, 128, BQ_SCALE_POWER_OF_TWO, 0, \
    BQ_TENSOR_NONE, BQ_APPLY_MULTIPLIER, 0, 0, 0, 0, 0, BQ_NON_FINITE_SATURATE, 0, 0, 0, 0}
// clang-format on
