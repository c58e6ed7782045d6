// Brings one chunk of an unpacked operand, in any direction and at any address, to a warp's shared
// memory. Prepacking and the decoding of x then read it in the order that each needs.
#pragma once

#include "core/product_jobs.h"
#include "gpu/common/fast_divmod.cuh"
#include "gpu/matmul/decoders.cuh"

namespace bq {

constexpr int kStagingWarps = 8;

// Which chunk of which tile a warp takes.
struct ChunkPlace {
  int32_t expert, tile, chunk;
};

// Numbers the chunks so that neighbouring warps read neighbouring bytes.
class ChunkOrder {
 public:
  uint32_t count;

  ChunkOrder(int64_t experts, int64_t tiles, int64_t chunks, bool is_columns)
      : count(experts * tiles * chunks),
        is_columns_(is_columns),
        inner_(is_columns ? tiles : chunks),
        outer_(is_columns ? chunks : tiles) {}

  BQ_DEVICE ChunkPlace place(uint32_t index) const {
    const FastDivmod::Result inner = inner_(index), outer = outer_(inner.quotient);
    const int32_t expert = outer.quotient, fast = inner.remainder, slow = outer.remainder;
    return is_columns_ ? ChunkPlace{expert, fast, slow} : ChunkPlace{expert, slow, fast};
  }

  dim3 grid() const { return bq_max(bq_ceil_div(count, kStagingWarps), 1); }

 private:
  bool is_columns_;
  FastDivmod inner_, outer_;
};

// The codes keep their orientation: 16 rows of 128 codes, or for BQ_COL 128 rows of 16. What lies
// past the operand is zero.
template <int kBits, bool kIsColumns>
class ChunkStage {
 public:
  static constexpr int kRows = kIsColumns ? BQ_CHUNK_COLS : BQ_TILE_ROWS;
  static constexpr int kRowCodes = kIsColumns ? BQ_TILE_ROWS : BQ_CHUNK_COLS;
  static constexpr int kRowBytes = kRowCodes * kBits / 8;
  // Padding spreads the rows over the banks. Short rows get it after every eighth.
  static constexpr int kPaddedRows = kIsColumns ? 8 : 1;
  alignas(16) uint8_t bytes[kRows * kRowBytes + kRows / kPaddedRows * 16];

  BQ_DEVICE void load(const bq_lines &lines, const ChunkPlace &place) {
    const bq_geometry &g = lines.geometry;
    const int32_t first_line = place.tile * BQ_TILE_ROWS, first_k = place.chunk * BQ_CHUNK_COLS;
    const int32_t first_row = kIsColumns ? first_k : first_line,
                  first_code = kIsColumns ? first_line : first_k;
    const int32_t rows = min(kRows, int32_t(kIsColumns ? g.length : g.lines) - first_row);
    const int32_t codes = min(kRowCodes, int32_t(kIsColumns ? g.lines : g.length) - first_code);
    const uint8_t *source = static_cast<const uint8_t *>(lines.q.data) +
                            place.expert * lines.data_stride + first_row * g.data_pitch +
                            first_code / 8 * kBits;
    using Word = std::conditional_t<kRowBytes % 16 == 0, uint4,
                                    std::conditional_t<kRowBytes % 8 == 0, uint2, uint32_t>>;
    if (codes == kRowCodes &&
        (reinterpret_cast<uintptr_t>(source) | g.data_pitch) % sizeof(Word) == 0) {
      constexpr int kRowWords = kRowBytes / sizeof(Word), kLaneWords = kRows * kRowWords / 32;
      Word words[kLaneWords] = {};
#pragma unroll
      for (int i = 0; i < kLaneWords; i++) {
        const uint32_t index = 32 * i + threadIdx.x % 32, row = index / kRowWords;
        if (row < rows)
          words[i] = __ldca(reinterpret_cast<const Word *>(source + row * g.data_pitch) +
                            index % kRowWords);
      }
#pragma unroll
      for (int i = 0; i < kLaneWords; i++) {
        const uint32_t index = 32 * i + threadIdx.x % 32;
        reinterpret_cast<Word *>(bytes + start_of(index / kRowWords))[index % kRowWords] = words[i];
      }
    } else {
#pragma unroll 4
      for (uint32_t index = threadIdx.x % 32; index < kRows * kRowBytes; index += 32) {
        const int32_t row = index / kRowBytes, byte = index % kRowBytes,
                      bits = codes * kBits - 8 * byte;
        bytes[start_of(row) + byte] =
            row < rows && bits > 0
                ? __ldca(source + row * g.data_pitch + byte) & ((1 << min(bits, 8)) - 1)
                : 0;
      }
    }
    __syncwarp();
  }

  // The codes of line `line` at `k` and `k + 1`, the first in the low bits. `k` is even.
  BQ_DEVICE uint32_t pair(uint32_t line, uint32_t k) const {
    if constexpr (kIsColumns) {
      const auto code = [&](uint32_t row) {
        return neighbours(row, line & ~1) >> line % 2 * kBits & ((1 << kBits) - 1);
      };
      return code(k) | code(k + 1) << kBits;
    } else {
      return neighbours(line, k);
    }
  }

 private:
  BQ_DEVICE static uint32_t start_of(uint32_t row) {
    return row * kRowBytes + row / kPaddedRows * 16;
  }

  BQ_DEVICE uint32_t neighbours(uint32_t row, uint32_t even_code) const {
    const uint8_t *at = bytes + start_of(row) + even_code * kBits / 8;
    if constexpr (kBits == 6) return (at[0] | at[1] << 8) >> even_code * kBits % 8 & 0xFFF;
    return kBits == 4 ? *at : *reinterpret_cast<const uint16_t *>(at);
  }
};

// Calls visit(Constant<bits>, Constant<is_columns>) for an operand's ChunkStage.
template <class Visit>
bq_status with_stage_of(const bq_lines &lines, Visit visit) {
  const auto with_direction = [&](auto bits) {
    return lines.q.direction == BQ_COL ? visit(bits, Constant<1>()) : visit(bits, Constant<0>());
  };
  const int bits = bq_format_of(lines.recipe.element).bits;
  return bits == 4   ? with_direction(Constant<4>())
         : bits == 6 ? with_direction(Constant<6>())
                     : with_direction(Constant<8>());
}

// Reads the block scales of a tile. In every layout, a scale's place is the sum of a part for its
// block and a part for each bit of its line, so a lane works out only one index in full.
class TileScales {
 public:
  explicit TileScales(const bq_lines &lines) {
    const bq_geometry &g = lines.geometry;
    for (int bit = 0; bit < 4; bit++)
      line_steps_[bit] =
          bq_scale_index(&g, 1 << bit >> g.scale_line_shift, 0) * bq_scale_bytes(&lines.recipe);
  }

  // Loads the scales of one block at the first `count` of these offsets from `line`, or zero past
  // the operand. An offset must have no bit in common with `line`.
  template <int kCount>
  BQ_DEVICE void load(const bq_lines &lines, int32_t expert, int32_t line, int32_t block,
                      const int (&offsets)[kCount], uint32_t (&scales)[kCount],
                      int count = kCount) const {
    const bq_geometry &g = lines.geometry;
    const int32_t scale_bytes = bq_scale_bytes(&lines.recipe);
    const int32_t lines_left = block < g.blocks ? g.lines - line : 0;
    const char *first = static_cast<const char *>(lines.q.scales) + expert * lines.scales_stride +
                        bq_scale_index(&g, line >> g.scale_line_shift, block) * scale_bytes;
#pragma unroll
    for (int i = 0; i < kCount; i++) {
      const char *scale = first;
#pragma unroll
      for (int bit = 0; bit < 4; bit++)
        if (offsets[i] >> bit & 1) scale += line_steps_[bit];
      scales[i] = 0;
      if (i >= count) continue;
      if (offsets[i] < lines_left && scale_bytes == 4)
        scales[i] = __ldca(reinterpret_cast<const uint32_t *>(scale));
      if (offsets[i] < lines_left && scale_bytes == 1)
        scales[i] = __ldca(reinterpret_cast<const uint8_t *>(scale));
    }
  }

 private:
  int64_t line_steps_[4];  // in bytes
};

// What multiplies a line's sums: its tensor's decode factor, which repays BQ_E4M3_SCALE_SHIFT too.
BQ_DEVICE float tensor_factor(const bq_lines &lines, int64_t expert, int64_t line) {
  const int32_t rule = lines.recipe.tensor_rule;
  if (rule == BQ_TENSOR_NONE) return 1.0f;
  const float stored =
      lines.q.tensor_scale[lines.recipe.per_line ? expert * lines.geometry.lines + line : expert];
  const float decode =
      rule == BQ_TENSOR_AMAX
          ? stored * bq_reciprocal_of_range(&lines.recipe, bq_format_of(lines.recipe.element))
      : rule == BQ_TENSOR_DECODE ? stored
                                 : 1.0f / stored;
  return decode * (1 << BQ_E4M3_SCALE_SHIFT);
}

}  // namespace bq
