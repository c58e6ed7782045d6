// The two kernels that permute the axes of a copy or of an expression's result.
//
// The tile kernel works on squares, which are 128 bytes across, as many elements down, and in TMA's
// swizzle. 64 threads transpose a square in place. Each transposes in its registers a block that is
// one 16-byte chunk across.
#pragma once

#include <cuda.h>

#include "gpu/common/fast_divmod.cuh"
#include "gpu/common/pipeline.cuh"
#include "gpu/fusion/input_loader.cuh"

namespace bq {

// A thread loads neighbours along axis 0. For the tile kernel, axis 1 is the output's last.
struct TransposeArguments {
  int axes;
  int64_t cols, rows;               // the sizes of axes 0 and 1
  FastDivmod by_size[BQ_MAX_AXES];  // the gather kernel counts axis 0 in chunks
  int64_t strides[BQ_MAX_INPUTS][BQ_MAX_AXES], output_strides[BQ_MAX_AXES];
  InputRange ranges[BQ_MAX_INPUTS];
  float scalars[BQ_MAX_SCALARS];
  char *output;
  int64_t items;  // tiles or chunks

  // Tiles are visited down a band, then across it.
  FastDivmod by_tiles, by_tiles_in_band, by_band, by_last_band;
  int64_t whole_bands;
  int band;
  int down_shift, across_shift;  // log2 of a tile's squares, down and across
  bool tma_store, aligned_store;
  CUtensorMap output_map, input_maps[BQ_MAX_INPUTS];
};

template <class Expression>
struct Origins {
  const char *inputs[Expression::kInputs];
  char *output;

  BQ_DEVICE explicit Origins(const TransposeArguments &arguments) : output(arguments.output) {
#pragma unroll
    for (int i = 0; i < Expression::kInputs; i++) inputs[i] = arguments.ranges[i].begin;
  }

  BQ_DEVICE void advance(const TransposeArguments &arguments, int axis, int64_t steps) {
#pragma unroll
    for (int i = 0; i < Expression::kInputs; i++) inputs[i] += steps * arguments.strides[i][axis];
    output += steps * arguments.output_strides[axis];
  }
};

// Copies chunks straight from global memory. It serves a last axis that stays last, and axes that
// are too short for tiles.
template <class Expression>
BQ_DEVICE void gather(const TransposeArguments &arguments) {
  constexpr int kCount = 16 / Expression::kElementBytes, kChunks = BQ_CHUNKS_IN_FLIGHT;
  for (int64_t first = int64_t{blockIdx.x} * kChunks * blockDim.x; first < arguments.items;
       first += int64_t{gridDim.x} * kChunks * blockDim.x) {
    InputLoader<Expression, kCount> loaders[kChunks];
    char *targets[kChunks];
    int counts[kChunks];
#pragma unroll
    for (int i = 0; i < kChunks; i++) {
      const int64_t item = first + i * blockDim.x + threadIdx.x;
      Origins<Expression> at(arguments);
      FastDivmod::Result index = arguments.by_size[0](item);
      counts[i] =
          item < arguments.items ? bq_min(arguments.cols - index.remainder * kCount, kCount) : 0;
      at.advance(arguments, 0, index.remainder * kCount);
#pragma unroll 1
      for (int axis = 1; axis < arguments.axes; axis++) {
        index = arguments.by_size[axis](index.quotient);
        at.advance(arguments, axis, index.remainder);
      }
      each_input<Expression>([&](auto input) {
        loaders[i].load(input, arguments.ranges[input.value], at.inputs[input.value], counts[i]);
      });
      targets[i] = at.output;
    }
#pragma unroll
    for (int i = 0; i < kChunks; i++) {
      uint32_t words[4];
      loaders[i].results(arguments.scalars, words);
      store_chunk<Expression::kElementBytes>(targets[i], words, counts[i]);
    }
  }
}

// Transposes, in registers, the square block that 16 / kBytes chunks make.
template <int kBytes>
BQ_DEVICE void transpose_block(uint32_t (&chunks)[16 / kBytes][4]) {
  constexpr int kCount = 16 / kBytes;
  // Each step swaps the off-diagonal quarters of every sub-block of 2 * half elements.
#pragma unroll
  for (int half = kCount / 2; half; half /= 2) {
    const int bytes = half * kBytes;
#pragma unroll
    for (int i = 0; i < 4 * kCount; i++) {
      const int row = i / 4, word = i % 4;
      if (row & half || word & bytes / 4) continue;
      uint32_t &upper = chunks[row][word + bytes / 4], &lower = chunks[row + half][word];
      const uint32_t a = upper, b = lower;
      upper = bytes >= 4 ? b : __byte_perm(a, b, bytes == 2 ? 0x5410 : 0x6240);
      lower = bytes >= 4 ? a : __byte_perm(a, b, bytes == 2 ? 0x7632 : 0x7351);
    }
  }
}

template <class Expression>
class TransposedTile {
  static constexpr int kBytes = Expression::kElementBytes, kCount = 16 / kBytes;
  static constexpr int kSide = 8 * kCount, kSquareBytes = kSide * 128;

 public:
  static constexpr int kTmaInputs = tma_inputs_before<Expression>(Expression::kInputs);

  BQ_DEVICE TransposedTile(const TransposeArguments &arguments, int64_t item)
      : arguments_(arguments),
        at_(arguments),
        down_(arguments.down_shift),
        across_(arguments.across_shift) {
    FastDivmod::Result outer = arguments.by_tiles(item);
    const auto [band, within] = arguments.by_tiles_in_band(outer.remainder);
    const auto [across, down] =
        (band < arguments.whole_bands ? arguments.by_band : arguments.by_last_band)(within);
    const int64_t row = (band * arguments.band + down) * kSide << down_,
                  col = across * kSide << across_;
    rows_ = bq_min(arguments.rows - row, kSide << down_);
    cols_ = bq_min(arguments.cols - col, kSide << across_);
    at_.advance(arguments, 0, col);
    at_.advance(arguments, 1, row);
    corner_[0] = col;
    corner_[1] = row;
#pragma unroll
    for (int axis = 2; axis < BQ_MAX_AXES; axis++) {
      corner_[axis] = 0;
      if (axis >= arguments.axes) continue;
      outer = arguments.by_size[axis](outer.quotient);
      at_.advance(arguments, axis, outer.remainder);
      corner_[axis] = outer.remainder;
    }
  }

#ifdef BQ_HAS_TMA
  // One thread issues the loads. Each input that TMA loads has a tile of its own, and the result
  // replaces the first.
  BQ_DEVICE void load_with_tma(uint64_t *full) const {
    const int boxes = (cols_ + kSide - 1) / kSide;
    ptx::mbarrier_expect_tx(full, kTmaInputs * boxes * kSquareBytes << down_);
    each_input<Expression>([&](auto input) {
      constexpr int kInput = decltype(input)::value;
      if (Expression::access(kInput) != BQ_ACCESS_TMA) return;
#pragma unroll 1
      for (int box = 0; box < boxes; box++) {
        ptx::cp_async_bulk_tensor_load(square(0, box) + tma_tile_offset<kInput>(),
                                       &arguments_.input_maps[kInput], corner_[0] + box * kSide,
                                       corner_[1], corner_ + 2, full);
      }
    });
    ptx::mbarrier_arrive(full);
  }

  // One thread issues the stores, and waits until they have read the tile.
  BQ_DEVICE void store_with_tma() const {
#pragma unroll 1
    for (int across = 0; across * kSide < cols_; across++) {
#pragma unroll 1
      for (int down = 0; down * kSide < rows_; down++) {
        ptx::cp_async_bulk_tensor_store(&arguments_.output_map, corner_[1] + down * kSide,
                                        corner_[0] + across * kSide, corner_ + 2,
                                        square(down, across));
      }
    }
    ptx::cp_async_bulk_commit_and_wait_read();
  }
#endif

  BQ_DEVICE void evaluate() const {
    constexpr int kAtOnce = kTmaInputs == Expression::kInputs ? 1 : BQ_CHUNKS_IN_FLIGHT;
    const int chunk = threadIdx.x & ((8 << across_) - 1), step = blockDim.x >> (3 + across_);
    const int count = min(cols_ - chunk * kCount, kCount);
    const auto address = [&](int row) {
      return swizzle(square(0, chunk / 8) + row * 128 + chunk % 8 * 16, 128);
    };
    Origins<Expression> at = at_;
    at.advance(arguments_, 0, chunk * kCount);
    at.advance(arguments_, 1, threadIdx.x >> (3 + across_));
#pragma unroll 1
    for (int first = threadIdx.x >> (3 + across_); first < rows_; first += kAtOnce * step) {
      InputLoader<Expression, kCount> loaders[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; i++, at.advance(arguments_, 1, step)) {
        const bool exists = first + i * step < rows_;
        each_input<Expression>([&](auto input) {
          constexpr int kInput = decltype(input)::value;
          if constexpr (Expression::access(kInput) == BQ_ACCESS_TMA) {
            loaders[i].load_shared(
                input, address(exists ? first + i * step : first) + tma_tile_offset<kInput>());
          } else {
            loaders[i].load(input, arguments_.ranges[kInput], at.inputs[kInput],
                            exists ? count : 0);
          }
        });
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; i++) {
        uint32_t words[4];
        loaders[i].results(arguments_.scalars, words);
        if (first + i * step < rows_)
          ptx::shared<uint4>(address(first + i * step)) = {words[0], words[1], words[2], words[3]};
      }
    }
  }

  // Transposes each square in place. Eight neighbouring lanes take a diagonal of blocks, so that
  // neither their reads nor their writes have bank conflicts.
  BQ_DEVICE void transpose_squares() const {
    const int across = threadIdx.x % 8, down = across ^ threadIdx.x / 8 % 8;
#pragma unroll 1
    for (int first = 0; first < 1 << (down_ + across_); first += blockDim.x / 64) {
      const uint32_t start = dynamic_shared_start() + (first + threadIdx.x / 64) * kSquareBytes;
      const auto chunk = [&](int row, int col) -> uint4 & {
        return ptx::shared<uint4>(start + row * 128 + (col ^ row % 8) * 16);
      };
      uint32_t block[kCount][4];
#pragma unroll
      for (int i = 0; i < kCount; i++) unpack_chunk(chunk(down * kCount + i, across), block[i]);
      transpose_block<kBytes>(block);
      __syncthreads();
#pragma unroll
      for (int i = 0; i < kCount; i++)
        chunk(across * kCount + i, down) = {block[i][0], block[i][1], block[i][2], block[i][3]};
    }
  }

  // Stores the tile without TMA. An output row is a head up to the first aligned address, then
  // whole aligned chunks, then a tail.
  template <bool kAligned>
  BQ_DEVICE void store_with_vectors() const {
    const int bytes = rows_ * kBytes, byte = (threadIdx.x & ((8 << down_) - 1)) * 16;
    const int64_t pitch = arguments_.output_strides[0];
    const auto address = [&](uint32_t line, uint32_t at) {
      return swizzle(square(at / 128, line / kSide) + line % kSide * 128 + at % 128, 128);
    };
    const auto head_of = [&](const char *line) {
      return kAligned ? 0 : min(int(-reinterpret_cast<uintptr_t>(line) % 16), bytes);
    };
#pragma unroll 2
    for (int line = threadIdx.x >> (3 + down_); line < cols_; line += blockDim.x >> (3 + down_)) {
      char *start = at_.output + line * pitch;
      const int head = head_of(start);
      if (head + byte + 16 > bytes) continue;
      uint32_t words[8];
      unpack_chunk(ptx::shared<uint4>(address(line, byte)), words);
      if constexpr (!kAligned) {
        unpack_chunk(ptx::shared<uint4>(address(line, head ? byte + 16 : byte)), words + 4);
        shift_down<4>(words, head);
      }
      __stwb(reinterpret_cast<uint4 *>(start + head + byte),
             {words[0], words[1], words[2], words[3]});
    }
    if constexpr (!kAligned) {
      // Copy the heads and tails by element. Lines that are kCount apart have the same alignment,
      // so a thread copies the same position in each of them.
      const int line_sets = max(blockDim.x / (kCount * kCount), 1u);
#pragma unroll 1
      for (int first = threadIdx.x / kCount; first < min(line_sets * kCount, cols_);
           first += blockDim.x / kCount) {
        const int head = head_of(at_.output + first * pitch), chunked = (bytes - head) & -16;
#pragma unroll 1
        for (int edge = threadIdx.x % kCount * kBytes; edge < bytes - chunked; edge += 16) {
          const int at = edge < head ? edge : edge + chunked;
          char *target = at_.output + first * pitch + at;
#pragma unroll 4
          for (int line = first; line < cols_;
               line += line_sets * kCount, target += line_sets * kCount * pitch) {
            *reinterpret_cast<Element *>(target) = ptx::shared<Element>(address(line, at));
          }
        }
      }
    }
  }

 private:
  struct alignas(kBytes) Element {
    char bytes[kBytes];
  };

  BQ_DEVICE uint32_t square(int down, int across) const {
    return dynamic_shared_start() + ((across << down_) + down) * kSquareBytes;
  }

  template <int kInput>
  BQ_DEVICE uint32_t tma_tile_offset() const {
    return Constant<tma_inputs_before<Expression>(kInput)>::value * kSquareBytes
           << (down_ + across_);
  }

  const TransposeArguments &arguments_;
  Origins<Expression> at_;
  const int down_, across_;
  int rows_, cols_;
  int32_t corner_[BQ_MAX_AXES];  // for TMA, whose coordinates fit
};

// Each CTA takes one tile, with no pipeline. The CTAs that share an SM hide each other's latency.
template <class Expression>
BQ_DEVICE void transpose_tile(const TransposeArguments &arguments) {
  using Tile = TransposedTile<Expression>;
  const int64_t item = int64_t{blockIdx.y} * gridDim.x + blockIdx.x;
  if (item >= arguments.items) return;
  const Tile tile(arguments, item);
#ifdef BQ_HAS_TMA
  if constexpr (Tile::kTmaInputs > 0) {
    __shared__ uint64_t full;
    if (threadIdx.x == 0) {
      ptx::mbarrier_init(&full, 1);
      ptx::fence_proxy_async();
      tile.load_with_tma(&full);
    }
    __syncthreads();
    ptx::mbarrier_wait(&full, 0);
  }
#endif
  if constexpr (!Expression::kIsCopy || Tile::kTmaInputs == 0) {
    tile.evaluate();
    __syncthreads();
  }
  tile.transpose_squares();
#ifdef BQ_HAS_TMA
  if (arguments.tma_store) {
    ptx::fence_proxy_async();
    __syncthreads();
    if (threadIdx.x == 0) tile.store_with_tma();
    return;
  }
#endif
  __syncthreads();
  if (arguments.aligned_store) return tile.template store_with_vectors<true>();
  tile.template store_with_vectors<false>();
}

}  // namespace bq
