// The prologue of a fused quantize kernel, which evaluates an expression where the plain kernel
// would load x.
#pragma once

#include "gpu/casts/tile/smem_layout.cuh"
#include "gpu/common/fast_divmod.cuh"
#include "gpu/fusion/input_loader.cuh"

namespace bq {

struct PrologueArguments {
  InputRange ranges[BQ_MAX_INPUTS];
  int64_t strides[BQ_MAX_INPUTS][BQ_MAX_AXES - 1];  // in bytes, of the axes that make up the rows
  FastDivmod by_size[BQ_MAX_AXES - 1];
  FastDivmod by_pitch;  // divides by x's pitch
  float scalars[BQ_MAX_SCALARS];
  float *band_sums;
};

template <class Arguments>
struct Fused {
  Arguments base;
  PrologueArguments prologue;
};

constexpr int kPartialSumBytes = BQ_DBIAS_PARTIALS * kTile * sizeof(float);

// Returns how many CTAs of the tile kernel an SM should hold. Float32 needs twice the registers.
constexpr int tile_ctas_per_sm(int dtype) { return dtype == BQ_FLOAT32 ? 1 : BQ_TILE_CTAS_PER_SM; }

// x.data is where the unquantized result goes, and x's rows are adjacent.
template <class Expression>
class Prologue {
  static constexpr int kBytes = Expression::kElementBytes;

 public:
  static constexpr bool kIsFused = true;
  static constexpr int kTmaInputs = tma_inputs_before<Expression>(Expression::kInputs);
  using Loaded = InputLoader<Expression, BQ_RUN>;

  BQ_DEVICE Prologue(const PrologueArguments &arguments, const bq_matrix &x)
      : arguments_(arguments), x_(x) {}

  // Evaluates the same run of kRuns consecutive rows. Only `rows` of them exist, and the run has
  // `count` elements.
  template <int kRuns>
  BQ_DEVICE void evaluate_runs(Fragment<Expression::kDtype> (&runs)[kRuns], int64_t row,
                               int64_t run, int rows, int count) const {
    Loaded loaders[kRuns];
#pragma unroll
    for (int i = 0; i < kRuns; i++) {
      load(loaders[i], row + i, run * BQ_RUN, i < rows ? count : 0, rows && !i ? count : 0);
      each_input<Expression>([&](auto input) {
        if (Expression::kSameRows >> input.value & 1) loaders[i].share(input, loaders[0]);
      });
    }
    char *result = static_cast<char *>(x_.data) + row * x_.pitch + run * sizeof runs[0];
#pragma unroll
    for (int i = 0; i < kRuns; i++)
      finish(loaders[i], i < rows ? count : 0, runs[i], result + i * x_.pitch);
  }

  // The encoder warps evaluate a tile into its stage. A thread takes 8 columns of every 16th row,
  // so it holds one of dbias's partial sums for each column. It loads some rows ahead of the one
  // that it evaluates.
  BQ_DEVICE void evaluate_tile(const bq_cast_job &job, const Tile &tile, uint32_t stage) const {
    using Layout = InputLayout<Expression::kDtype>;
    constexpr int kCount = 8, kAhead = Expression::kChunks, kStep = BQ_DBIAS_PARTIALS;
    static_assert(BQ_ENCODER_THREADS == kStep * kTile / kCount && kTile == BQ_DBIAS_BAND);
    const int across = threadIdx.x % (kTile / kCount), top = threadIdx.x / (kTile / kCount);
    const int rows = tile.rows, count = min(tile.cols - across * kCount, kCount);
    const int64_t pitch = tile.source_pitch;
    char *result = const_cast<char *>(tile.source) + top * pitch + across * kCount * kBytes;

    // The rows of a packed member lie along x's only row.
    const bool packed = job.groups.arrangement == BQ_PACKED;
    const FastDivmod::Result corner =
        arguments_.by_pitch(tile.source - static_cast<const char *>(x_.data));
    const int64_t cols_down = packed ? uint64_t(pitch) / kBytes : 0;
    int64_t row = corner.quotient + (packed ? 0 : top);
    int64_t col = uint64_t(corner.remainder) / kBytes + across * kCount + top * cols_down;
    const auto chunk = [&](int line, int index) {
      return stage + Layout::chunk_offset(line, across * kBytes / 2 + index);
    };
    const auto load_next = [&](InputLoader<Expression, kCount> &loader, int line, bool is_first) {
      load(loader, row, col, line < rows ? count : 0, is_first ? count : 0);
      row += packed ? 0 : kStep;
      col += kStep * cols_down;
      each_input<Expression>([&](auto input) {
        constexpr int kInput = decltype(input)::value;
        constexpr int kStart = tma_inputs_before<Expression>(kInput) * Layout::kBytes;
        if (Expression::access(kInput) != BQ_ACCESS_TMA || line >= rows || count <= 0) return;
#pragma unroll
        for (int j = 0; j < kBytes / 2; j++) loader.load_shared(input, chunk(line, j) + kStart, j);
      });
    };

    InputLoader<Expression, kCount> loaders[kAhead];
    float sums[kCount] = {};
#pragma unroll
    for (int i = 0; i < kAhead; i++) load_next(loaders[i], top + i * kStep, true);
#pragma unroll 1
    for (int first = top; first < ((rows + kBoxRows - 1) & -kBoxRows); first += kAhead * kStep) {
#pragma unroll
      for (int i = 0; i < kAhead; i++, result += kStep * pitch) {
        const int line = first + i * kStep;
        float values[kCount] = {};
        uint32_t words[2 * kBytes] = {};
        if (line < rows && count > 0) {
          evaluate(loaders[i], count, values);
          loaders[i].round(values, words);
          store<kCount>(words, count, result);
        }
        load_next(loaders[i], line + kAhead * kStep, false);
#pragma unroll
        for (int j = 0; j < kCount; j++) sums[j] += values[j];
#pragma unroll
        for (int j = 0; j < kBytes / 2; j++) {
          ptx::shared<uint4>(chunk(line, j)) = {words[4 * j], words[4 * j + 1], words[4 * j + 2],
                                                words[4 * j + 3]};
        }
      }
    }
    if constexpr (Expression::kWritesDbias) {
      __shared__ __align__(16) float partial_sums[kStep][kTile];
      // Wait until every warp has read the previous tile's sums. Without TMA there is only one
      // stage, and then the ring has seen to that.
      if (kTmaInputs) ptx::bar_sync(BQ_ENCODER_THREADS);
      float4 *mine = reinterpret_cast<float4 *>(partial_sums[top] + across * kCount);
      mine[0] = {sums[0], sums[1], sums[2], sums[3]};
      mine[1] = {sums[4], sums[5], sums[6], sums[7]};
      ptx::bar_sync(BQ_ENCODER_THREADS);
      if (threadIdx.x >= tile.cols) return;
      float sum = 0.0f;
#pragma unroll
      for (int i = 0; i < kStep; i++) sum += partial_sums[i][threadIdx.x];
      const int64_t first_band =
          job.grouped ? bq_first_band(&job, tile.member, bq_member_table(&job) + tile.member) : 0;
      arguments_.band_sums[(first_band + uint64_t(tile.row) / kTile) * bq_dbias_width(&job) +
                           tile.col + threadIdx.x] = sum;
    } else {
      ptx::bar_sync(BQ_ENCODER_THREADS);
    }
  }

  // Loads `count` elements of each input at this row and column. An input that is broadcast down
  // the rows takes `same_count` instead, which is zero to keep what was loaded for an earlier row.
  template <int kCount>
  BQ_DEVICE void load(InputLoader<Expression, kCount> &loader, int64_t row, int64_t col, int count,
                      int same_count) const {
    int64_t index[BQ_MAX_AXES - 1];
#pragma unroll
    for (int axis = Expression::kRank - 2; axis > 0; axis--) {
      const FastDivmod::Result split = arguments_.by_size[axis](row);
      index[axis] = split.remainder;
      row = split.quotient;
    }
    index[0] = row;
    each_input<Expression>([&](auto input) {
      constexpr int kInput = decltype(input)::value, kAccess = Expression::access(kInput);
      constexpr bool kSame = Expression::kSameRows >> kInput & 1;
      constexpr bool kAdjacent = kAccess == BQ_ACCESS_ALIGNED || kAccess == BQ_ACCESS_SHIFTED;
      const InputRange &range = arguments_.ranges[kInput];
      const char *source = range.begin + col * (kAdjacent ? Expression::bytes(kInput) : range.step);
#pragma unroll
      for (int axis = 0; axis < Expression::kRank - 1; axis++)
        source += kSame ? 0 : index[axis] * arguments_.strides[kInput][axis];
      loader.load(input, range, source, kSame ? same_count : count);
    });
  }

  BQ_DEVICE void finish(const Loaded &loader, int count, Fragment<Expression::kDtype> &run,
                        char *result) const {
    // Evaluate even if the run is empty. Without a branch here, the compiler shares the work on
    // inputs that several runs have in common.
    float values[BQ_RUN];
    evaluate(loader, count, values);
    loader.round(values, run.words);
    if (count <= 0) run = {};
    store<BQ_RUN>(run.words, count, result);
  }

 private:
  // Evaluates the expression. If `count` is positive, the values from there on become zero.
  template <int kCount>
  BQ_DEVICE void evaluate(const InputLoader<Expression, kCount> &loader, int count,
                          float (&values)[kCount]) const {
    loader.evaluate(arguments_.scalars, values);
#pragma unroll
    for (int i = 1; i < kCount; i++)
      values[i] = Expression::kWholeRuns || i < count ? values[i] : 0.0f;
  }

  template <int kCount>
  static BQ_DEVICE void store(const uint32_t *words, int count, char *result) {
    if (!Expression::kWritesResult) return;
#pragma unroll
    for (int i = 0; i < kCount * kBytes / 16; i++)
      store_chunk<kBytes>(result + 16 * i, words + 4 * i, count - i * 16 / kBytes);
  }

  const PrologueArguments &arguments_;
  const bq_matrix &x_;
};

}  // namespace bq
