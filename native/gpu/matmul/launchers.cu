// The sequence of launches behind the table's matmul rows.
#include "gpu/matmul/launchers.h"
#include "gpu/runtime/tensor_map.h"

namespace bq {
namespace {

Product product_of(const bq_matmul_job &job, const bq_matmul_launch &plan) {
  const int64_t pair_bytes = 2 * bq_dtype_bytes(job.out.dtype);
  Product product = {};
  product.layout = plan.layout;
  product.shape = plan.shape;
  product.smem = plan.smem;
  product.weights = static_cast<const char *>(job.weights.prepacked.data);
  product.x = static_cast<const char *>(job.x.data);
  product.x_pitch = job.x.pitch;
  product.out = static_cast<char *>(job.out.data);
  product.out_pitch = job.out.pitch;
  product.bias = job.bias.rows ? static_cast<const char *>(job.bias.data) : nullptr;
  product.bias_pitch = job.bias.rows > 1 ? job.bias.pitch : 0;
  product.group_rows = job.group_rows;
  product.is_grouped = job.is_grouped;
  product.group_rows_dtype = job.group_rows_dtype;
  product.cumulative = job.cumulative;
  product.experts = job.weights.prepacked.experts;
  product.m = job.out.rows;
  product.n = job.out.cols;
  product.k = job.x.cols;
  product.panels = plan.panels;
  product.out_dtype = job.out.dtype;
  product.bias_dtype = job.bias.dtype;
  product.stores_pairs =
      product.n % 2 == 0 && is_aligned(product.out, product.out_pitch, pair_bytes);
  return product;
}

// A box of weights is one chunk or span of each of the panel's tiles.
bq_status make_maps(WgmmaProduct &arguments) {
  const Product &product = arguments.product;
  const bq_gpu_layout &layout = product.layout;
  const auto make_weights_map = [&](CUtensorMap *map, int64_t offset, int64_t pitch,
                                    int box_bytes) {
    return make_unswizzled_tensor_map(map, product.weights + offset,
                                      int64_t{product.experts} * layout.tiles, pitch,
                                      product.shape.panel_tiles, box_bytes);
  };
  BQ_TRY(make_weights_map(&arguments.codes_map, 0, layout.codes_pitch, layout.chunk_bytes));
  BQ_TRY(make_weights_map(&arguments.scales_map, layout.scales_offset, layout.scales_pitch,
                          layout.span_bytes));
  return make_tensor_map(&arguments.x_map, product.x, 2, product.m, product.k, product.x_pitch,
                         product.shape.x_rows, 128);
}

}  // namespace

bool has_weights(const void *job) {
  const bq_prepacked &weights = static_cast<const bq_matmul_job *>(job)->weights.prepacked;
  return weights.experts && weights.rows && weights.cols;
}

bq_status run_matmul(const bq_call *call) {
  const bq_matmul_job &job = *static_cast<const bq_matmul_job *>(call->job);
  const bq_matmul_launch &plan = *static_cast<const bq_matmul_launch *>(call->plan);
  if (!plan.ctas) return BQ_OK;
  WgmmaProduct arguments;
  Product &product = arguments.product = product_of(job, plan);
  const bool is_staged = bq_gpu_stages_x(&job), is_half = bq_operand_dtype(&job) == BQ_FLOAT16;
  const StagedX staged = {reinterpret_cast<float *>(job.workspace),
                          reinterpret_cast<char *>(job.workspace) + bq_staged_factors_bytes(&job),
                          bq_staged_x_pitch(&job)};
  if (is_staged) {
    product.x = staged.values;
    product.x_pitch = staged.pitch;
    if (job.is_x_quantized) product.x_factors = staged.factors;
    product.x_is_per_line = job.x_lines.recipe.per_line;
  }
  if (plan.kernel == BQ_MATMUL_WGMMA) BQ_TRY(make_maps(arguments));
  if (is_staged) BQ_TRY(stage_x(call->context, job, staged));
  if (plan.kernel == BQ_MATMUL_WGMMA)
    return (is_half ? launch_wgmma<BQ_FLOAT16> : launch_wgmma<BQ_BFLOAT16>)(call->context, plan,
                                                                            arguments);
  if (plan.kernel == BQ_MATMUL_SKINNY)
    return (is_half ? launch_skinny<BQ_FLOAT16> : launch_skinny<BQ_BFLOAT16>)(call->context, plan,
                                                                              product);
  return (is_half ? launch_mma<BQ_FLOAT16> : launch_mma<BQ_BFLOAT16>)(call->context, plan, product);
}

}  // namespace bq
