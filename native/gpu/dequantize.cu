// Dequantization: a streaming kernel for aligned rows, and a general one for everything else.
#include "launchers.h"
#include "row_grid.cuh"
#include "run.cuh"
#include "tile_schedule.cuh"

namespace bq {
namespace {

constexpr int kThreads = RowTuning::kThreads;

BQ_DEVICE uint32_t load_scale(const bq_recipe &recipe, const void *scales, int64_t index) {
  if (bq_scale_bytes(&recipe) == 4) return __ldg(static_cast<const uint32_t *>(scales) + index);
  return __ldg(static_cast<const uint8_t *>(scales) + index);
}

// `bytes` of them, a constant, in the largest pieces that divide that number.
BQ_DEVICE uint64_t load_bytes(const uint8_t *source, int bytes) {
  if (bytes == 8) return __ldg(reinterpret_cast<const unsigned long long *>(source));
  if (bytes == 4) return __ldg(reinterpret_cast<const uint32_t *>(source));
  const int piece = bytes % 2 ? 1 : 2;
  uint64_t all = 0;
#pragma unroll
  for (int at = 0; at < bytes; at += piece) {
    const uint64_t part =
        piece == 1 ? __ldg(source + at) : __ldg(reinterpret_cast<const uint16_t *>(source + at));
    all |= part << 8 * at;
  }
  return all;
}

struct RowArguments {
  bq_job job;
  bq_geometry geometry;
  int64_t scale_step;
  RowGrid grid;
};

// A thread makes 16 bytes of output at a time, so that a warp's stores are contiguous.
template <int kDtype, int kElement>
__global__ void __launch_bounds__(kThreads)
    dequantize_rows_kernel(const __grid_constant__ RowArguments arguments) {
  constexpr int kChunks = RowTuning::kChunksPerThread, kCount = 16 / Run<kDtype>::kElementBytes;
  const bq_job &job = arguments.job;
  const bq_quantized &q = job.sides[0];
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
  const float tensor_scale = job.recipe.tensor_rule ? __ldg(q.tensor_scale) : 1.0f;
  char *target = static_cast<char *>(job.x.data) + first_row * job.x.pitch + 16 * chunk;
#pragma unroll
  for (int i = 0; i < kChunks; i++) {
    if (i >= rows) return;
    const float scale = bq_decoded_scale(&job.recipe, format, tensor_scale, stored[i]);
    float values[kCount];
#pragma unroll
    for (int j = 0; j < kCount; j++) {
      values[j] =
          bq_decode(format, codes[i] >> j * format.bits & ((1u << format.bits) - 1)) * scale;
    }
    const auto word = [&](int index) { return Run<kDtype>::word_of(values, index); };
    *reinterpret_cast<uint4 *>(target + i * job.x.pitch) = {word(0), word(1), word(2), word(3)};
  }
}

// One code of a row of packed codes.
BQ_DEVICE uint32_t load_code(const uint8_t *row, int index, int bits) {
  const int bit = index * bits;
  uint32_t window = __ldg(row + bit / 8);
  if (bits == 6 && bit % 8 > 2) window |= __ldg(row + bit / 8 + 1) << 8;
  return window >> bit % 8 & ((1u << bits) - 1);
}

// One run of a tile. Elements past `count` are left as they are.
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
    for (int i = 0; i < BQ_RUN; i++)
      codes[i] = halves[i / 8] >> i % 8 * format.bits & ((1u << format.bits) - 1);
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

// `step` is the bytes from one element to the next.
template <int kDtype>
BQ_DEVICE void store_run(char *target, int64_t step, int count, const float (&values)[BQ_RUN]) {
  using Output = Run<kDtype>;
  const auto word = [&](int index) { return Output::word_of(values, index); };
  if (step == Output::kElementBytes && count == BQ_RUN &&
      reinterpret_cast<uintptr_t>(target) % 16 == 0) {
#pragma unroll
    for (int i = 0; i < Output::kChunks; i++) {
      reinterpret_cast<uint4 *>(target)[i] = {word(4 * i), word(4 * i + 1), word(4 * i + 2),
                                              word(4 * i + 3)};
    }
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
    dequantize_tiles_kernel(const __grid_constant__ bq_job job) {
  constexpr int kRunsPerLine = kTile / BQ_RUN, kElementBytes = Run<kDtype>::kElementBytes;
  const bq_quantized &q = job.sides[0];
  const bool by_row = q.direction == BQ_ROW, transposed = q.direction == BQ_TRANSPOSE;
  const bq_format format = bq_format_of(job.recipe.element);
  for (int64_t index = blockIdx.x, tiles = tile_count(job); index < tiles; index += gridDim.x) {
    const TilePlace place = locate_tile(job, index, 1);
    const bq_matrix x = bq_member_matrix(&job, &place.member);
    const bq_geometry g = bq_geometry_of(&job.recipe, &q, x.rows, x.cols);
    const uint8_t *codes = static_cast<const uint8_t *>(q.data) + place.member.start.data_bytes[0] +
                           bq_code_offset(&g, &q, format.bits, place.row, place.col);
    const uint8_t *scales =
        static_cast<const uint8_t *>(q.scales) + place.member.start.scales_bytes[0];
    const float tensor_scale =
        job.recipe.tensor_rule ? __ldg(q.tensor_scale + place.member_index) : 1.0f;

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

bool can_dequantize_rows(const bq_job &job) {
  const bq_quantized &q = job.sides[0];
  return !job.grouped && q.direction == BQ_ROW && !q.hadamard && job.x.cols % 8 == 0 &&
         is_aligned(q.data, 0, 8) && is_aligned(job.x.data, job.x.pitch, 16);
}

bq_status dequantize_rows(const bq_context &context, const bq_job &job) {
  const int64_t chunks_per_row = job.x.cols * bq_dtype_bytes(job.x.dtype) / 16;
  if (job.x.rows * chunks_per_row == 0) return BQ_OK;
  const bq_geometry geometry = bq_geometry_of(&job.recipe, &job.sides[0], job.x.rows, job.x.cols);
  const RowArguments arguments = {job,
                                  geometry,
                                  scale_step(geometry),
                                  {job.x.rows, chunks_per_row, RowTuning::kChunksPerThread}};
  return with_dtype(job.x.dtype, [&](auto dtype) {
    void (*kernel)(RowArguments) = nullptr;
    with_element(job.recipe.element, [&](auto element) {
      kernel = dequantize_rows_kernel<decltype(dtype)::value, decltype(element)::value>;
    });
    return arguments.grid.launch(kernel, context, arguments);
  });
}

bq_status dequantize_tiles(const bq_context &context, const bq_job &job) {
  const dim3 blocks = strided_grid(likely_tiles(job));
  return with_dtype(job.x.dtype, [&](auto dtype) {
    return launch(dequantize_tiles_kernel<decltype(dtype)::value>, context, blocks, kThreads, job);
  });
}

}  // namespace bq
