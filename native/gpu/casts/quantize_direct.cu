// Quantization with a CTA for each tile, and no pipeline. The CTA copies its tile to shared memory,
// four warps encode each direction, and codes go directly from their registers to global memory.
// Loads overlap with encoding because an SM holds several such CTAs.
#include "gpu/casts/launchers.h"
#include "gpu/casts/tile/loader.cuh"
#include "gpu/casts/tile/writer.cuh"

namespace bq {
namespace {

constexpr int kThreads = BQ_DIRECT_THREADS;  // of one direction; threadIdx.y is the output
constexpr int kWarps = kThreads / 32, kWarpLines = kTile / kWarps;
constexpr int kScaleCodes = 128;  // of E4M3, without a sign

// Tells the compiler that a warp's lanes agree on a value. It can then keep that value, and
// whatever follows from it, in the uniform registers.
BQ_DEVICE uint32_t warp_uniform(uint32_t value) { return __shfl_sync(kFullMask, value, 0); }

// One direction of the CTA's tile.
template <int kDtype, int kPreset, bool kStochastic>
class DirectPass {
  static constexpr int kBits = kPreset == kMxfp8 ? 8 : 4, kBlock = kPreset == kNvfp4 ? 16 : 32;
  static constexpr int kLineBytes = kTile * kBits / 8;

 public:
  struct Scratch {
    TileTarget target;
    float factors[kScaleCodes];
    bq_random random;                                  // counted from the tile's corner
    alignas(16) uint8_t codes[kWarps][8][kLineBytes];  // of each warp's subtile
    uint8_t scales[kTile * (kTile / kBlock + 1)];      // as in an OutputLayout
  };

  BQ_DEVICE DirectPass(const EncoderArguments &arguments, const TileCoord &place, uint32_t stage,
                       Scratch &scratch)
      : encoder_(arguments),
        q_(arguments.job.quantized[warp_uniform(threadIdx.y)]),
        by_column_(q_.direction != BQ_ROW),
        lines_(by_column_ ? place.cols : place.rows),
        length_(by_column_ ? place.rows : place.cols),
        stage_(stage),
        scratch_(scratch),
        layout_(encoder_.recipe, kBits),
        buffer_(ptx::cvta_to_shared(scratch.scales) - layout_.scale_offset(0)) {
    // One warp prepares for the others, while the tile is on its way. The two outputs take
    // different warps, and so different schedulers.
    if (threadIdx.x / 32 == threadIdx.y) prepare(arguments.job, place);
  }

  BQ_DEVICE void run() const {
    if (kBits == 8 && q_.direction == BQ_COL) {
      encode_down_columns();
    } else {
      encode_along_rows();
    }
    threadIdx.y ? ptx::bar_sync<kThreads, 2>() : ptx::bar_sync<kThreads, 1>();
    if (threadIdx.x / 32 == 2 + threadIdx.y)
      copy_scales_out(encoder_, buffer_, scratch_.target, q_.scale_layout, lines_, length_);
  }

 private:
  BQ_DEVICE void prepare(const bq_cast_job &job, const TileCoord &place) const {
    const TileTarget target = describe_target(encoder_, job, threadIdx.y, place, false);
    const int lane = threadIdx.x % 32;
    if (lane == 0) scratch_.target = target;
    if constexpr (kPreset == kNvfp4) {
#pragma unroll
      for (int code = lane; code < lane + kScaleCodes; code += 32)
        scratch_.factors[code] =
            bq_two_level_factor(&encoder_.recipe, target.tensor, BQ_CHOSEN_SCALE_VALUE(code));
    }
    if (!kStochastic || lane) return;
    const bq_options &options = job.options;
    bq_random random = bq_random_of(&options, bq_seed(&options), bq_offset(&options), q_.direction,
                                    place.member_index);
    random.first_line += by_column_ ? place.col : place.row;
    random.first_run += uint32_t(by_column_ ? place.row : place.col) / BQ_RUN;
    scratch_.random = random;
  }

  // NVFP4's factor takes a reciprocal, so it is looked up by the scale's code.
  BQ_DEVICE bq_block_scale scale_of(bq_tensor_scale tensor, uint32_t amax) const {
    bq_block_scale scale = encoder_.scale(tensor, amax);
    if constexpr (kPreset == kNvfp4) scale.factor = scratch_.factors[scale.stored];
    return scale;
  }

  // Philox's 20 round keys would otherwise take a third of a thread's registers.
  BQ_DEVICE bq_random uniform_random() const {
    bq_random random = {};
    if constexpr (kStochastic) {
      random = scratch_.random;
      for (uint32_t &word : random.key) word = warp_uniform(word);
      for (uint32_t &word : random.counter) word = warp_uniform(word);
    }
    return random;
  }

  BQ_DEVICE Codes encode(const Fragment<kDtype> &run, uint32_t amax, float factor,
                         const bq_random &random, uint32_t line, uint32_t index) const {
    uint32_t words[4];
    if constexpr (kStochastic) bq_random_words(&random, line, index, words);
    return encoder_.encode(run, amax, factor, kStochastic ? &words : nullptr);
  }

  // Encodes BQ_ROW or BQ_TRANSPOSE, whose lines are stored as rows, a subtile at a time.
  BQ_DEVICE void encode_along_rows() const {
    const int top = warp_uniform(threadIdx.x / 32) * kWarpLines, quarter = threadIdx.x % 4;
    const int first_line = top + threadIdx.x % 32 / 4, lane_byte = quarter * kLineBytes / 4;
    const int subtiles = warp_uniform((min(lines_ - top, kWarpLines) + 7) >> 3);
    const FragmentReader<kDtype> reader(first_line);
    const CodeWriter writer(encoder_.recipe, kBits, first_line);
    const bq_tensor_scale tensor = scratch_.target.tensor;
    const bq_random random = uniform_random();
    const uint32_t transforms = ptx::opaque(q_.hadamard), signs = q_.hadamard_signs;
    const bool is_aligned =
        warp_uniform(scratch_.target.route == Route::kAligned && length_ % kLaneElements == 0);
    const int stored_lines = quarter * kLaneElements < length_ ? lines_ : 0;
    const uint32_t pitch = scratch_.target.data_pitch;
    uint8_t *const target = scratch_.target.data + lane_byte;
#pragma unroll 1
    for (int subtile = 0; subtile < subtiles; subtile++) {
      const int line = first_line + 8 * subtile;
      Fragment<kDtype> runs[2];
      reader.read(stage_, by_column_, subtile, runs);
      if (transforms) {
#pragma unroll
        for (Fragment<kDtype> &run : runs) run.transform(signs);
      }
      uint32_t amaxes[2] = {encoder_.amax(runs[0]), encoder_.amax(runs[1])};
      if (kBlock > BQ_RUN) amaxes[0] = amaxes[1] = max(amaxes[0], amaxes[1]);
      const bq_block_scale scales[2] = {scale_of(tensor, amaxes[0]), scale_of(tensor, amaxes[1])};
      writer.write_scales(buffer_, subtile, scales[0].stored, scales[1].stored);
      Codes codes[2];
#pragma unroll
      for (int i = 0; i < 2; i++)
        codes[i] = encode(runs[i], amaxes[i], scales[i].factor, random, line, 2 * quarter + i);
      if (!is_aligned) {
        put_chunks(scratch_.codes[threadIdx.x / 32][line % 8] + lane_byte, codes,
                   [](uint4 *address, uint4 chunk) { *address = chunk; });
        copy_bytes(top + 8 * subtile, pitch);
      } else if (line < stored_lines) {
        put_chunks(target + uint64_t{pitch} * uint32_t(line), codes,
                   [](uint4 *address, uint4 chunk) { __stwb(address, chunk); });
      }
    }
  }

  template <class Put>
  static BQ_DEVICE void put_chunks(uint8_t *target, const Codes (&codes)[2], Put put) {
    const uint32_t *a = codes[0].words, *b = codes[1].words;
    uint4 *chunks = reinterpret_cast<uint4 *>(target);
    if (kBits == 4) return put(chunks, {a[0], a[1], b[0], b[1]});
    put(chunks, {a[0], a[1], a[2], a[3]});
    put(chunks + 1, {b[0], b[1], b[2], b[3]});
  }

  // A warp copies its subtile of codes to rows of any alignment. Its lanes take neighbouring bytes,
  // so that each store touches at most two sectors.
  BQ_DEVICE void copy_bytes(uint32_t top, uint32_t pitch) const {
    const int lane = threadIdx.x % 32, bytes = (length_ * kBits + 7) >> 3, lines = lines_ - top;
    uint8_t *target = scratch_.target.data + uint64_t{pitch} * top + lane;
    const uint8_t *source = scratch_.codes[threadIdx.x / 32][0] + lane;
    __syncwarp();
#pragma unroll
    for (int line = 0; line < 8; line++, target += pitch) {
#pragma unroll
      for (int byte = 0; byte < kLineBytes; byte += 32) {
        if (line < lines && byte + lane < bytes)
          __stwb(target + byte, source[line * kLineBytes + byte]);
      }
    }
    __syncwarp();
  }

  // Encodes BQ_COL in 8 bits. A warp has 32 rows, which are one block, and each half of it has one
  // run of them. A lane takes two neighbouring columns at a time.
  BQ_DEVICE void encode_down_columns() const {
    const int run = threadIdx.x / 16, top = run * BQ_RUN;
    const uint32_t pitch = scratch_.target.data_pitch;
    const bq_random random = uniform_random();
#pragma unroll 1
    for (int left = 0; left < lines_; left += 32) {
      const int col = left + threadIdx.x % 16 * 2;
      const uint32_t first = stage_ + InputLayout<kDtype>::chunk_offset(top, col / 8) + col % 8 * 2;
      const auto pair_at = [&](int row) {
        return ptx::shared<uint32_t>(rows_below(first, row % 8 * 128, 128) +
                                     row / 8 * kSwizzlePeriod);
      };
      Fragment<kDtype> runs[2];
#pragma unroll
      for (int i = 0; i < BQ_RUN / 2; i++) {
        const uint32_t upper = pair_at(2 * i), lower = pair_at(2 * i + 1);
        runs[0].words[i] = __byte_perm(upper, lower, 0x5410);
        runs[1].words[i] = __byte_perm(upper, lower, 0x7632);
      }
      Codes codes[2];
#pragma unroll
      for (int i = 0; i < 2; i++) {
        if (q_.hadamard) runs[i].transform(q_.hadamard_signs);
        const uint32_t own = encoder_.amax(runs[i]);
        const uint32_t amax = max(own, __shfl_xor_sync(kFullMask, own, 16));
        const bq_block_scale scale = encoder_.scale({}, amax);
        if (run % 2 == 0)
          ptx::shared<uint8_t>(buffer_ + layout_.scale_offset(col + i) + run / 2) = scale.stored;
        codes[i] = encode(runs[i], amax, scale.factor, random, col + i, run);
      }
      const int rows = col < lines_ ? length_ - top : 0;
      uint8_t *target = scratch_.target.data + uint64_t{pitch} * top + col;
#pragma unroll
      for (int row = 0; row < BQ_RUN; row++, target += pitch) {
        const uint16_t pair =
            __byte_perm(codes[0].words[row / 4], codes[1].words[row / 4], 0x40 + row % 4 * 0x11);
        if (row < rows) __stwb(reinterpret_cast<uint16_t *>(target), pair);
      }
    }
  }

  const Encoder<kDtype, kPreset> encoder_;
  const bq_quantized &q_;
  const bool by_column_;
  const int lines_, length_;
  const uint32_t stage_;
  Scratch &scratch_;
  const OutputLayout layout_;
  const uint32_t buffer_;  // where an output buffer would start that had its scales in `scratch_`
};

// The grid's x goes down a band of tiles, y across the matrix, and z to the next band. The rows of
// tiles are numbered through all the members of a group.
BQ_DEVICE uint32_t tile_row_of_cta() { return blockIdx.z * gridDim.x + blockIdx.x; }

// Returns the CTA's tile, whose rows are not positive if it is past the last.
BQ_DEVICE TileCoord tile_of_cta(const bq_cast_job &job) {
  TileCoord place = {0, bq_whole_member(&job), 0, 0, 0, 0};
  uint32_t tile_row = tile_row_of_cta();
  if (job.grouped) {
    const uint32_t index = tile_row * gridDim.y;
    place.member_index = owner_of_tile(job, index);
    place.member = bq_member_table(&job)[place.member_index];
    tile_row = (index - uint32_t(place.member.start.work)) / gridDim.y;
  }
  place.row = tile_row * kTile;
  place.col = blockIdx.y * kTile;
  // These sizes are known to fit in 32 bits, which spares the 64-bit arithmetic that would follow.
  place.member.rows = uint32_t(place.member.rows) & INT32_MAX / 16;
  place.member.cols = uint32_t(place.member.cols) & INT32_MAX / 16;
  place.rows = min(int(place.member.rows - place.row), kTile);
  place.cols = min(int(place.member.cols - place.col), kTile);
  return place;
}

// Starts the copy of a tile into a stage, with zeros around it as the ring's stages have.
template <int kDtype>
BQ_DEVICE void load_tile(const bq_cast_job &job, const TileCoord &place, uint32_t stage) {
  using Layout = InputLayout<kDtype>;
  const uint32_t chunk = threadIdx.x % Layout::kChunksPerRow,
                 first_row = threadIdx.x / Layout::kChunksPerRow;
  const int64_t pitch = job.x.pitch;
  const char *const corner = static_cast<const char *>(job.x.data) +
                             (place.member.start.input + place.row) * pitch + 2 * place.col;
#pragma unroll 1
  for (int top = threadIdx.y * kBoxRows; top < place.rows; top += blockDim.y * kBoxRows) {
    const uint32_t row = top + first_row, address = stage + Layout::chunk_offset(row, chunk);
    const char *source = corner + row * pitch + 16 * chunk;
    if (top + kBoxRows <= place.rows && place.cols == kTile) {
#pragma unroll
      for (int i = 0; i < kBoxRows / 8; i++, source += 8 * pitch)
        ptx::cp_async(address + i * kSwizzlePeriod, source, 16);
      continue;
    }
#pragma unroll 1
    for (int i = 0; i < kBoxRows / 8; i++, source += 8 * pitch) {
      const bool exists = row + 8 * i < place.rows && 8 * chunk < place.cols;
      ptx::cp_async(address + i * kSwizzlePeriod, exists ? source : corner, exists ? 16 : 0);
    }
  }
}

#ifndef DIRECT_CTAS
#define DIRECT_CTAS BQ_DIRECT_CTAS_PER_SM
#endif
template <int kDtype, int kPreset, bool kStochastic>
__global__ void __launch_bounds__(2 * kThreads, DIRECT_CTAS)
    quantize_direct_kernel(const __grid_constant__ EncoderArguments arguments) {
  using Pass = DirectPass<kDtype, kPreset, kStochastic>;
  __shared__ alignas(kSwizzlePeriod) uint8_t tile[InputLayout<kDtype>::kBytes];
  __shared__ typename Pass::Scratch scratch[2];
  const bq_cast_job &job = arguments.job;
  ptx::pdl_launch_dependents();
  ptx::pdl_wait();
  if (bq_is_noop(&job.options)) return;

  const TileCoord place = tile_of_cta(job);
  const uint32_t stage = ptx::cvta_to_shared(tile);
  load_tile<kDtype>(job, place, stage);
  // The grid has a row of tiles for each member at least, though an empty member has none itself.
  const uint32_t member = tile_row_of_cta();
  if (kPreset == kNvfp4 && blockIdx.y == 0 && threadIdx.x == kThreads - 1 &&
      member < (job.grouped ? job.groups.members : 1) && !sizes_were_refused(job)) {
    job.quantized[threadIdx.y].tensor_scale[member] =
        Encoder<kDtype, kPreset>(arguments).tensor_scale(job, threadIdx.y, member).stored;
  }
  if (place.rows <= 0) return;

  const Pass pass(arguments, place, stage, scratch[threadIdx.y]);
  ptx::cp_async_wait_all();
  __syncthreads();
  pass.run();
}

}  // namespace

bq_status quantize_direct(const bq_context &context, const bq_cast_job &job) {
  const bool transposes = job.quantized[0].direction == BQ_TRANSPOSE ||
                          job.quantized[job.quantized_count - 1].direction == BQ_TRANSPOSE;
  const int64_t down = bq_direct_tile_rows(&job);
  int band = transposes ? bq_min(BQ_DIRECT_BAND, down) : 1;
  if (getenv("BAND")) band = bq_min(atoi(getenv("BAND")), down);
  const dim3 grid(band, bq_ceil_div(job.x.cols, kTile), bq_ceil_div(down, band));
  const auto launch_for = [&](auto dtype) {
    return with_first_fitting<kMxfp8, kMxfp4, kNvfp4>(job.recipe, [&](auto preset) {
      constexpr int kDtype = decltype(dtype)::value, kPreset = decltype(preset)::value;
      return launch(job.options.rounding == BQ_STOCHASTIC
                        ? quantize_direct_kernel<kDtype, kPreset, true>
                        : quantize_direct_kernel<kDtype, kPreset, false>,
                    context, grid, dim3(kThreads, job.quantized_count), EncoderArguments(job), 0,
                    card(context.device).has_tma && !getenv("NOPDL"));
    });
  };
  return job.x.dtype == BQ_BFLOAT16 ? launch_for(Constant<BQ_BFLOAT16>())
                                    : launch_for(Constant<BQ_FLOAT16>());
}

}  // namespace bq
