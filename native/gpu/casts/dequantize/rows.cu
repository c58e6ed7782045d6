// Dequantization along aligned rows.
#include "gpu/casts/dequantize/decoder.cuh"
#include "gpu/common/row_grid.cuh"

namespace bq {
namespace {

struct RowArguments {
  bq_cast_job job;
  bq_geometry geometry;
  int64_t scale_step;
  RowGrid grid;
};

// A thread makes 16 bytes of output at a time, so that a warp's stores are contiguous.
template <int kDtype, int kElement>
__global__ void __launch_bounds__(BQ_ROW_THREADS)
    dequantize_rows_kernel(const __grid_constant__ RowArguments arguments) {
  constexpr int kChunks = BQ_DEQUANTIZE_CHUNKS_PER_THREAD,
                kCount = 16 / Fragment<kDtype>::kElementBytes;
  const bq_cast_job &job = arguments.job;
  const bq_quantized &q = job.quantized[0];
  const bq_geometry &geometry = arguments.geometry;
  const bq_format format = bq_format_of(kElement);
  const int chunk_bytes = kCount * format.bits / 8;

  const int64_t first_row = arguments.grid.first_line(kChunks), chunk = arguments.grid.item();
  const int rows = chunk * kCount < job.x.cols ? bq_min(job.x.rows - first_row, kChunks) : 0;
  const uint8_t *source =
      static_cast<const uint8_t *>(q.data) + first_row * geometry.data_pitch + chunk * chunk_bytes;
  const int64_t first_scale = bq_scale_index(&geometry, first_row >> geometry.scale_line_shift,
                                             chunk * kCount >> bq_block_shift(&job.recipe));
  uint64_t codes[kChunks];
  uint32_t stored[kChunks];
#pragma unroll
  for (int i = 0; i < kChunks; i++) {
    if (i >= rows) break;
    codes[i] = load_bytes(source + i * geometry.data_pitch, chunk_bytes);
    stored[i] = load_scale(job.recipe, q.scales, first_scale + i * arguments.scale_step);
  }
  float tensor_scale = job.recipe.tensor_rule ? __ldg(q.tensor_scale) : 1.0f;
  char *target = static_cast<char *>(job.x.data) + first_row * job.x.pitch + 16 * chunk;
#pragma unroll
  for (int i = 0; i < kChunks; i++) {
    if (i >= rows) return;
    if (kElement == BQ_E2M1 && job.recipe.per_line)
      tensor_scale = __ldg(q.tensor_scale + first_row + i);
    const float scale = bq_decoded_scale(&job.recipe, format, tensor_scale, stored[i]);
    float values[kCount];
#pragma unroll
    for (int j = 0; j < kCount; j++)
      values[j] = bq_decode(format, code_at(codes[i], j, format.bits)) * scale;
    store_values<kDtype>(target + i * job.x.pitch, values);
  }
}

}  // namespace

bool can_dequantize_rows(const void *given) {
  const bq_cast_job &job = cast_job_of(given);
  return job.quantized[0].direction == BQ_ROW && is_vectorizable(job);
}

bq_status run_dequantize_rows(const bq_call *call) {
  const bq_context &context = call->context;
  const bq_cast_job &job = cast_job_of(call->job);
  const int64_t chunks_per_row = job.x.cols * bq_dtype_bytes(job.x.dtype) / 16;
  if (job.x.rows * chunks_per_row == 0) return BQ_OK;
  const bq_geometry geometry =
      bq_geometry_of(&job.recipe, &job.quantized[0], job.x.rows, job.x.cols);
  const RowArguments arguments = {job,
                                  geometry,
                                  scale_step(geometry),
                                  {job.x.rows, chunks_per_row, BQ_DEQUANTIZE_CHUNKS_PER_THREAD}};
  return with_dtype(job.x.dtype, [&](auto dtype) {
    void (*kernel)(RowArguments) = nullptr;
    with_element(job.recipe.element, [&](auto element) {
      kernel = dequantize_rows_kernel<decltype(dtype)::value, decltype(element)::value>;
    });
    return arguments.grid.launch(kernel, context, arguments);
  });
}

}  // namespace bq
