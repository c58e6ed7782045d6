// Dequantization of blocks that run down aligned columns, whether or not the codes are transposed.
#include "gpu/casts/dequantize/decoder.cuh"
#include "gpu/common/row_grid.cuh"

namespace bq {
namespace {

constexpr int kRows = BQ_COLUMN_ROWS_PER_THREAD, kSide = BQ_COLUMN_CTA_SIDE;
constexpr int kTileRows = kRows * kSide, kThreads = kSide * kSide;
constexpr int kMaxAcross = 65535, kMaxBands = 65535;  // the grid's y and z

struct ColumnArguments {
  bq_cast_job job;
  bq_geometry geometry;
  int64_t scale_step;
};

template <int kDtype, int kElement, bool kTransposed>
__global__ void __launch_bounds__(kThreads)
    dequantize_columns_kernel(const __grid_constant__ ColumnArguments arguments) {
  constexpr int kCols = 16 / Fragment<kDtype>::kElementBytes;
  constexpr int kLines = kTransposed ? kCols : kRows, kCodes = kTransposed ? kRows : kCols;
  const bq_cast_job &job = arguments.job;
  const bq_quantized &q = job.quantized[0];
  const bq_geometry &geometry = arguments.geometry;
  const bq_format format = bq_format_of(kElement);

  // For transposed codes a warp is 8 threads across and 4 down, so that it touches few cache lines
  // both when it reads and when it writes.
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const int across = kTransposed ? warp % 2 * 8 + lane % 8 : threadIdx.x % kSide;
  const int down = kTransposed ? warp / 2 * 4 + lane / 8 : threadIdx.x / kSide;
  const int64_t row = (int64_t{blockIdx.z} * gridDim.x + blockIdx.x) * kTileRows + down * kRows;
  const int64_t col = (blockIdx.y * kSide + across) * kCols;
  if (row >= job.x.rows || col >= job.x.cols) return;

  const uint8_t *source = static_cast<const uint8_t *>(q.data) +
                          (kTransposed ? col : row) * geometry.data_pitch +
                          (kTransposed ? row : col) * format.bits / 8;
  uint64_t codes[kLines];
#pragma unroll
  for (int i = 0; i < kLines; i++)
    codes[i] = load_bytes(source + i * geometry.data_pitch, kCodes * format.bits / 8);
  const int64_t first_scale = bq_scale_index(&geometry, col >> geometry.scale_line_shift,
                                             row >> bq_block_shift(&job.recipe));
  uint32_t stored[kCols];
#pragma unroll
  for (int j = 0; j < kCols; j++)
    stored[j] = load_scale(job.recipe, q.scales, first_scale + j * arguments.scale_step);
  const float tensor_scale = job.recipe.tensor_rule ? __ldg(q.tensor_scale) : 1.0f;
  float scales[kCols];
#pragma unroll
  for (int j = 0; j < kCols; j++)
    scales[j] = bq_decoded_scale(&job.recipe, format, tensor_scale, stored[j]);

  char *target =
      static_cast<char *>(job.x.data) + row * job.x.pitch + col * Fragment<kDtype>::kElementBytes;
#pragma unroll
  for (int i = 0; i < kRows; i++) {
    float values[kCols];
#pragma unroll
    for (int j = 0; j < kCols; j++) {
      const uint32_t code = code_at(codes[kTransposed ? j : i], kTransposed ? i : j, format.bits);
      values[j] = bq_decode(format, code) * scales[j];
    }
    store_values<kDtype>(target + i * job.x.pitch, values);
  }
}

struct Grid {
  int64_t band, across, bands;

  explicit Grid(const bq_cast_job &job)
      : band(job.quantized[0].direction == BQ_TRANSPOSE ? BQ_COLUMN_BAND : 1),
        across(bq_ceil_div(job.x.cols * bq_dtype_bytes(job.x.dtype), 16 * kSide)),
        bands(bq_ceil_div(job.x.rows, kTileRows * band)) {}
};

}  // namespace

bool can_dequantize_columns(const void *given) {
  const bq_cast_job &job = cast_job_of(given);
  const Grid grid(job);
  return job.quantized[0].direction != BQ_ROW && !job.recipe.per_line && is_vectorizable(job) &&
         job.x.rows % kRows == 0 && grid.across <= kMaxAcross && grid.bands <= kMaxBands;
}

bq_status run_dequantize_columns(const bq_call *call) {
  const bq_context &context = call->context;
  const bq_cast_job &job = cast_job_of(call->job);
  if (job.x.rows * job.x.cols == 0) return BQ_OK;
  const bq_geometry geometry =
      bq_geometry_of(&job.recipe, &job.quantized[0], job.x.rows, job.x.cols);
  void (*kernel)(ColumnArguments) = nullptr;
  with_dtype(job.x.dtype, [&](auto dtype) {
    with_element(job.recipe.element, [&](auto element) {
      constexpr int kDtype = decltype(dtype)::value, kElement = decltype(element)::value;
      kernel = job.quantized[0].direction == BQ_TRANSPOSE
                   ? dequantize_columns_kernel<kDtype, kElement, true>
                   : dequantize_columns_kernel<kDtype, kElement, false>;
    });
  });
  const Grid grid(job);
  return launch(kernel, context, dim3(grid.band, grid.across, grid.bands), kThreads,
                ColumnArguments{job, geometry, scale_step(geometry)});
}

}  // namespace bq
