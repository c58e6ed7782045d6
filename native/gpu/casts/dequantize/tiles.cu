// The general dequantize kernel, for any direction, alignment and transform, of one matrix or a
// group.
#include "gpu/casts/dequantize/decoder.cuh"
#include "gpu/casts/tile/scheduler.cuh"

namespace bq {
namespace {

constexpr int kThreads = BQ_ROW_THREADS;

// Loads one code from a row of packed codes.
BQ_DEVICE uint32_t load_code(const uint8_t *row, int index, int bits) {
  const int bit = index * bits;
  uint32_t window = __ldg(row + bit / 8);
  if (bits == 6 && bit % 8 > 2) window |= __ldg(row + bit / 8 + 1) << 8;
  return window >> bit % 8 & ((1u << bits) - 1);
}

// Decodes one run of a tile. The values from `count` on are those of code zero.
template <int kElement>
BQ_DEVICE void decode_run(const uint8_t *corner, int64_t pitch, bool down_column, int line,
                          int position, int count, float scale, float (&values)[BQ_RUN]) {
  const bq_format format = bq_format_of(kElement);
  const uint8_t *start = corner + line * pitch + position / 8 * format.bits;
  const int alignment = format.bits == 6 ? 2 : format.bits;
  uint32_t codes[BQ_RUN] = {};
  if (!down_column && count == BQ_RUN && reinterpret_cast<uintptr_t>(start) % alignment == 0) {
    const uint64_t halves[2] = {load_bytes(start, format.bits),
                                load_bytes(start + format.bits, format.bits)};
#pragma unroll
    for (int i = 0; i < BQ_RUN; i++) codes[i] = code_at(halves[i / 8], i % 8, format.bits);
  } else if (down_column) {
#pragma unroll
    for (int i = 0; i < BQ_RUN; i++) {
      if (i < count) codes[i] = load_code(corner + (position + i) * pitch, line, format.bits);
    }
  } else {
#pragma unroll
    for (int i = 0; i < BQ_RUN; i++) {
      if (i < count) codes[i] = load_code(start, i, format.bits);
    }
  }
#pragma unroll
  for (int i = 0; i < BQ_RUN; i++) values[i] = bq_decode(format, codes[i]) * scale;
}

// Stores the first `count` values of a run, `step` bytes apart.
template <int kDtype>
BQ_DEVICE void store_run(char *target, int64_t step, int count, const float (&values)[BQ_RUN]) {
  using Output = Fragment<kDtype>;
  const auto word = [&](int index) { return Output::word_of(values, index); };
  if (step == Output::kElementBytes && count == BQ_RUN &&
      reinterpret_cast<uintptr_t>(target) % 16 == 0) {
#pragma unroll
    for (int i = 0; i < Output::kChunks; i++)
      store_values<kDtype>(target + 16 * i, values + i * BQ_RUN / Output::kChunks);
    return;
  }
#pragma unroll
  for (int i = 0; i < BQ_RUN; i++, target += step) {
    if (i >= count) return;
    if constexpr (Output::kElementBytes == 4) {
      *reinterpret_cast<uint32_t *>(target) = word(i);
    } else {
      *reinterpret_cast<uint16_t *>(target) = word(i / 2) >> i % 2 * 16;
    }
  }
}

// A thread takes a run. Neighbouring lanes lie along x's rows, whichever way the runs go.
template <int kDtype>
__global__ void __launch_bounds__(kThreads)
    dequantize_tiles_kernel(const __grid_constant__ bq_cast_job job) {
  constexpr int kRunsPerLine = kTile / BQ_RUN, kElementBytes = Fragment<kDtype>::kElementBytes;
  const bq_quantized &q = job.quantized[0];
  const bool by_row = q.direction == BQ_ROW, transposed = q.direction == BQ_TRANSPOSE;
  const bq_format format = bq_format_of(job.recipe.element);
  for (int64_t index = blockIdx.x, tiles = tile_count(job); index < tiles; index += gridDim.x) {
    const TileCoord place = locate_tile(job, index, 1);
    const bq_matrix x = bq_member_matrix(&job, &place.member);
    const bq_geometry g = bq_geometry_of(&job.recipe, &q, x.rows, x.cols);
    const uint8_t *codes = static_cast<const uint8_t *>(q.data) + place.member.start.data_bytes[0] +
                           bq_code_offset(&g, &q, format.bits, place.row, place.col);
    const uint8_t *scales =
        static_cast<const uint8_t *>(q.scales) + place.member.start.scales_bytes[0];
    const float *tensor_scales = job.recipe.per_line
                                     ? bq_line_amaxes(&job, 0, place.member_index, &place.member)
                                     : q.tensor_scale + place.member_index;

#pragma unroll 1
    for (int item = threadIdx.x; item < kTile * kRunsPerLine; item += kThreads) {
      const int line = by_row ? item / kRunsPerLine : item % kTile;
      const int position = BQ_RUN * (by_row ? item % kRunsPerLine : item / kTile);
      const int count = min((by_row ? place.cols : place.rows) - position, BQ_RUN);
      if (count <= 0 || line >= (by_row ? place.rows : place.cols)) continue;
      const int64_t row = place.row + (by_row ? line : position),
                    col = place.col + (by_row ? position : line);
      const int64_t scale_index =
          bq_scale_index(&g, (by_row ? row : col) >> g.scale_line_shift,
                         (by_row ? col : row) >> bq_block_shift(&job.recipe));
      const int64_t own = job.recipe.per_line ? (by_row ? row : col) : 0;
      const float tensor_scale = job.recipe.tensor_rule ? __ldg(tensor_scales + own) : 1.0f;
      const float scale = bq_decoded_scale(&job.recipe, format, tensor_scale,
                                           load_scale(job.recipe, scales, scale_index));
      float values[BQ_RUN];
      with_element(job.recipe.element, [&](auto element) {
        decode_run<decltype(element)::value>(codes, g.data_pitch, !by_row && !transposed, line,
                                             position, count, scale, values);
      });
      if (q.hadamard) {
        bq_butterfly(values);
        bq_flip_signs(values, q.hadamard_signs);
#pragma unroll
        for (float &value : values) value = bq_is_nan(value) ? bq_nan() : value;
      }
      char *target = static_cast<char *>(x.data) + row * x.pitch + col * kElementBytes;
      store_run<kDtype>(target, by_row ? kElementBytes : x.pitch, count, values);
    }
  }
}

}  // namespace

bq_status run_dequantize_tiles(const bq_call *call) {
  const bq_context &context = call->context;
  const bq_cast_job &job = cast_job_of(call->job);
  BQ_TRY(check_pitch("x", job.x));
  if (job.grouped) BQ_TRY(set_up_group(context, job));
  const dim3 ctas = strided_grid(estimate_tiles(job));
  return with_dtype(job.x.dtype, [&](auto dtype) {
    return launch(dequantize_tiles_kernel<decltype(dtype)::value>, context, ctas, kThreads, job);
  });
}

}  // namespace bq
