#include "cpu/tensor_core/recipes.h"

#include "core/status.h"

bool bq_has_tensor_core_recipe(const void *job) {
  const int32_t recipe = ((const bq_matmul_job *)job)->recipe;
  return recipe == BQ_MATMUL_SM90 || recipe == BQ_MATMUL_SM80 || recipe == BQ_MATMUL_SM90_FP8 ||
         recipe == BQ_MATMUL_SM100_MX;
}

static bool has_blocks(const bq_recipe *recipe, int32_t block, bq_scale_format scales) {
  return recipe && recipe->block == block && bq_scale_format_of(recipe) == scales;
}

static bool is_fp8_blocks(const bq_recipe *recipe) {
  return has_blocks(recipe, 128, BQ_SCALES_FLOAT32) &&
         (recipe->element == BQ_E4M3 || recipe->element == BQ_E5M2);
}

static bool is_mx_float(const bq_recipe *recipe) {
  return has_blocks(recipe, 32, BQ_SCALES_E8M0) && recipe->element != BQ_INT8;
}

static bool is_short_fp4(const bq_recipe *recipe, bq_scale_format scales) {
  return has_blocks(recipe, 16, scales) && recipe->element == BQ_E2M1;
}

bq_status bq_summation_of(const bq_matmul_job *job, bq_summation *summation) {
  const bq_recipe *x = job->is_x_quantized ? &job->x_lines.recipe : NULL;
  const bq_recipe *w = bq_weights_recipe(&job->weights);
  if (job->recipe == BQ_MATMUL_SM90_FP8) {
    BQ_REQUIRE(is_fp8_blocks(x) && is_fp8_blocks(w),
               "recipe 'sm90:fp8' cannot take these operands; expected FP8 in blocks of 128 with "
               "float32 scales on both sides, such as fp8_1x128");
    *summation = (bq_summation){BQ_SM90_FP8, BQ_READ_CODES, BQ_STRIP_LENGTH};
  } else if (job->recipe == BQ_MATMUL_SM100_MX) {
    BQ_REQUIRE((is_mx_float(x) && is_mx_float(w)) ||
                   (is_short_fp4(x, BQ_SCALES_E4M3) && is_short_fp4(w, BQ_SCALES_E4M3)) ||
                   (is_short_fp4(x, BQ_SCALES_E8M0) && is_short_fp4(w, BQ_SCALES_E8M0)),
               "recipe 'sm100:mx' cannot take these operands; expected MXFP8, MXFP6 or MXFP4 on "
               "both sides, or NVFP4 on both sides");
    *summation = x->element == BQ_E2M1 && w->element == BQ_E2M1
                     ? (bq_summation){BQ_SM100_MXF4, BQ_READ_SCALED_BLOCKS, BQ_MAX_MATMUL_SIZE}
                     : (bq_summation){BQ_SM100_MXF8F6F4, BQ_READ_SCALED_CODES, BQ_MAX_MATMUL_SIZE};
  } else {
    const bq_unit_name unit = job->recipe == BQ_MATMUL_SM90 ? BQ_SM90_16_BIT : BQ_SM80_16_BIT;
    *summation = (bq_summation){unit, BQ_READ_ROUNDED, BQ_SEGMENT_COLS};
  }
  return BQ_OK;
}
