// Quantization with a CTA for each tile, and no pipeline. The CTA copies its tile to shared memory,
// four warps encode each direction, and codes go directly from their registers to global memory.
// Loads overlap with encoding because an SM holds several such CTAs.
//
// The grid's x goes down a band of tiles, y across the matrix, and z to the next band. The rows of
// tiles are numbered through all the members of a group, and threadIdx.y is the output. If that
// would leave SMs idle, the grid is spread: x is the output, and a CTA gives it eight warps.
#include "gpu/casts/launchers.h"
#include "gpu/casts/quantize/factor_table.cuh"
#include "gpu/casts/tile/loader.cuh"
#include "gpu/casts/tile/writer.cuh"

namespace bq {
namespace {

constexpr int kThreads = BQ_DIRECT_THREADS;

struct DirectArguments : EncoderArguments {
  float signed_quarters[2][BQ_RUN];  // each output's Hadamard signs, divided by 4
  float reciprocal_of_across;        // of the grid's y
  bool triggers_early;
};

BQ_DEVICE bool is_spread() { return blockDim.x > kThreads; }
BQ_DEVICE uint32_t output_of_thread() { return is_spread() ? blockIdx.x : threadIdx.y; }
BQ_DEVICE uint32_t tile_row_of_cta() {
  return is_spread() ? blockIdx.z : blockIdx.z * gridDim.x + blockIdx.x;
}

// Tells the compiler that a warp's lanes agree on a value. It can then keep that value, and
// whatever follows from it, in the uniform registers.
BQ_DEVICE uint32_t warp_uniform(uint32_t value) { return __shfl_sync(kFullMask, value, 0); }

// One direction of the CTA's tile.
template <int kDtype, int kPreset, bool kStochastic>
class DirectPass {
 public:
  static constexpr bool kIsTwoLevel = kPreset == kNvfp4 || kPreset == kFourOverSix;
  static constexpr int kBits = kPreset == kMxfp8 ? 8 : 4, kBlock = kIsTwoLevel ? 16 : 32;
  static constexpr int kLineBytes = kTile * kBits / 8;
  // The other kernels are bound by instructions, and have no register to spare.
  static constexpr bool kWaitsForMemory = !kStochastic && kPreset != kFourOverSix;

  // What the warps of one direction share.
  struct Scratch {
    TileTarget target;
    FactorTable factors;
    bq_random random;                                         // counted from the tile's corner
    alignas(8) uint8_t scales[kTile * (kTile / kBlock + 1)];  // as in an OutputLayout
  };

  BQ_DEVICE DirectPass(const DirectArguments &arguments, const TileCoord &place, uint32_t stage,
                       Scratch &scratch)
      : encoder_(arguments),
        output_(warp_uniform(output_of_thread())),
        warp_(warp_uniform(threadIdx.x / 32)),
        q_(arguments.job.quantized[output_]),
        signed_quarters_(arguments.signed_quarters[output_]),
        by_column_(q_.direction != BQ_ROW),
        lines_(by_column_ ? place.cols : place.rows),
        length_(by_column_ ? place.rows : place.cols),
        stage_(stage),
        scratch_(scratch),
        layout_(encoder_.recipe, kBits),
        buffer_(ptx::cvta_to_shared(scratch.scales) - layout_.scale_offset(0)) {}

  // Fills in the scratch while the tile is on its way. All warps wait for that, so three of them
  // each take a part. If the CTA has two outputs, their odd lanes work on the second.
  static BQ_DEVICE void prepare(const DirectArguments &arguments, TileCoord place, uint32_t part,
                                Scratch (&scratches)[2]) {
    const bq_cast_job &job = arguments.job;
    const Encoder<kDtype, kPreset> encoder(arguments);
    const uint32_t lane = threadIdx.x % 32, extra = blockDim.y - 1, index = lane & extra;
    const uint32_t output = is_spread() ? blockIdx.x : index;
    Scratch &scratch = scratches[index];
    if (part == 0) {
      const bq_tensor_scale tensor = encoder.tensor_scale(job, output, place.member_index);
      if (lane == index) scratch.target.tensor = tensor;
      if (kIsTwoLevel) scratch.factors.fill(encoder.recipe, tensor, lane >> extra, 32 >> extra);
      return;
    }
    if (lane != index) return;
    place.member = member_of(job, place.member_index);
    // The sides are known to fit in these bits, which spares some 64-bit arithmetic.
    place.member.rows &= INT32_MAX / 16;
    place.member.cols &= INT32_MAX / 16;
    if (part == 1) return describe_scales(encoder, job, output, place, scratch.target);
    describe_codes(encoder, job, output, place, false, scratch.target);
    if constexpr (kStochastic) {
      const bq_options &options = job.options;
      const int32_t direction = job.quantized[output].direction;
      bq_random random = bq_read_random(&options, direction, place.member_index);
      random.first_line += direction == BQ_ROW ? place.row : place.col;
      random.first_run += uint32_t(direction == BQ_ROW ? place.col : place.row) / BQ_RUN;
      scratch.random = random;
    }
  }

  // Does what prefetch_scales does, in the warp that has described the scales. The tiles that share
  // a sector start at about the same time, so each fetches it for only some of the lines.
  static BQ_DEVICE void prefetch_shared_sectors(const bq_cast_job &job, const TileCoord &place,
                                                const Scratch (&scratches)[2]) {
    constexpr uint32_t kSharers = 32 * kBlock / kTile, kLines = kTile / kSharers;
    __syncwarp();
#pragma unroll 1
    for (uint32_t index = 0; index < blockDim.y; index++) {
      const bq_quantized &q = job.quantized[is_spread() ? blockIdx.x : index];
      if (!has_line_major_scales(q)) continue;
      const TileTarget &target = scratches[index].target;
      const uint32_t tile = uint32_t(q.direction == BQ_ROW ? place.col : place.row) / kTile;
      const int line = tile % kSharers * kLines + threadIdx.x % kLines;
      if (line < target.scale_lines)
        ptx::prefetch_l2_evict_last(target.scales + line * target.scale_pitch);
    }
  }

  BQ_DEVICE void run() const {
    if (kBits == 8 && q_.direction == BQ_COL) {
      encode_down_columns();
    } else {
      encode_along_rows();
    }
    threadIdx.y ? ptx::bar_sync<2>(blockDim.x) : ptx::bar_sync<1>(blockDim.x);
    if (warp_ == 3)
      copy_scales_out(encoder_, buffer_, scratch_.target, q_.scale_layout, lines_, length_);
  }

 private:
  // Reads and transforms the lane's two runs of a subtile, and finds their amaxes.
  BQ_DEVICE void read(const FragmentReader<kDtype> &reader, int subtile, bool transforms,
                      Fragment<kDtype> (&runs)[2], uint32_t (&amaxes)[2]) const {
    const auto read_with = [&](auto transform) {
      reader.read(stage_, by_column_, subtile, runs);
#pragma unroll
      for (int i = 0; i < 2; i++) transform(runs[i]);
#pragma unroll
      for (int i = 0; i < 2; i++) amaxes[i] = encoder_.amax(runs[i]);
    };
    if (!transforms) return read_with([](Fragment<kDtype> &) {});
    read_with([&](Fragment<kDtype> &run) { run.transform_without_overflow(signed_quarters_); });
    if (__any_sync(kFullMask, max(amaxes[0], amaxes[1]) >= __float_as_uint(0x1p125f)))
      read_with([&](Fragment<kDtype> &run) { run.transform(q_.hadamard_signs); });
  }

  BQ_DEVICE bq_block_scale scale_of(bq_tensor_scale tensor, uint32_t amax) const {
    const bq_block_scale scale = encoder_.scale(tensor, amax);
    return kIsTwoLevel ? scratch_.factors(scale) : scale;
  }

  // Encodes a run in four-over-six. `scale` starts as six's, and ends as the better one.
  BQ_DEVICE Codes encode_with_better(bq_tensor_scale tensor, const Fragment<kDtype> &run,
                                     uint32_t amax, bq_block_scale &scale) const {
    const bq_recipe &recipe = encoder_.recipe;
    const float largest = __uint_as_float(amax);
    const bq_block_scale four =
        scratch_.factors(bq_later_candidate(&recipe, kDtype, tensor, largest, scale, 1));
    const bq_scoring scorings[2] = {bq_scoring_of(&recipe, tensor, largest, scale),
                                    bq_scoring_of(&recipe, tensor, largest, four)};
    bool takes_four;
    Codes codes;
    if (try_quick_four_over_six(recipe, scorings, run, amax, takes_four, codes)) {
      if (takes_four) scale = four;
      return codes;
    }
    const uint32_t amaxes[1] = {amax};
    bq_block_scale scales[1] = {scale};
    choose_candidates<kDtype>(recipe, tensor, amaxes, scales,
                              [&](const bq_scoring *scoring, float *error) {
                                *error = run_error<true>(recipe, *scoring, run, amax, {});
                              });
    scale = scales[0];
    return encoder_.encode(run, amax, scale.factor, nullptr);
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
    const int warp_lines = kTile * 32 / (is_spread() ? 2 * kThreads : kThreads);
    const int top = warp_ * warp_lines, quarter = threadIdx.x % 4;
    const int first_line = top + threadIdx.x % 32 / 4, lane_byte = quarter * kLineBytes / 4;
    const int subtiles = warp_uniform((min(lines_ - top, warp_lines) + 7) >> 3);
    const FragmentReader<kDtype> reader(first_line);
    const CodeWriter writer(encoder_.recipe, kBits, first_line);
    const bq_tensor_scale tensor = scratch_.target.tensor;
    const bq_random random = uniform_random();
    const uint32_t transforms = ptx::opaque(q_.hadamard);
    const bool is_aligned =
        warp_uniform(scratch_.target.route == Route::kAligned && length_ % kLaneElements == 0);
    const int stored_lines = quarter * kLaneElements < length_ ? lines_ : 0;
    const uint32_t pitch = scratch_.target.data_pitch;
    uint8_t *const target = scratch_.target.data + lane_byte;
#pragma unroll 1
    for (int subtile = 0; subtile < subtiles; subtile++) {
      const int line = first_line + 8 * subtile;
      Fragment<kDtype> runs[2];
      uint32_t amaxes[2];
      read(reader, subtile, transforms, runs, amaxes);
      if (kBlock > BQ_RUN) amaxes[0] = amaxes[1] = max(amaxes[0], amaxes[1]);
      bq_block_scale scales[2] = {scale_of(tensor, amaxes[0]), scale_of(tensor, amaxes[1])};
      Codes codes[2];
#pragma unroll
      for (int i = 0; i < 2; i++) {
        if constexpr (kPreset == kFourOverSix) {
          codes[i] = encode_with_better(tensor, runs[i], amaxes[i], scales[i]);
        } else {
          codes[i] = encode(runs[i], amaxes[i], scales[i].factor, random, line, 2 * quarter + i);
        }
      }
      writer.write_scales(buffer_, subtile, scales[0].stored, scales[1].stored);
      if (!is_aligned) {
        put_chunks(subtile_codes() + threadIdx.x % 32 * (kLineBytes / 4), codes,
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

  // Where the warp gathers a subtile whose rows it cannot store as aligned chunks.
  BQ_DEVICE uint8_t *subtile_codes() const {
    __shared__ alignas(16) uint8_t of_warps[2 * kThreads / 32][8 * kLineBytes];
    return of_warps[threadIdx.y * kThreads / 32 + warp_];
  }

  // A warp copies its subtile of codes to rows of any alignment. Its lanes take neighbouring bytes,
  // so that each store touches at most two sectors.
  BQ_DEVICE void copy_bytes(uint32_t top, uint32_t pitch) const {
    const int lane = threadIdx.x % 32, bytes = (length_ * kBits + 7) >> 3, lines = lines_ - top;
    uint8_t *target = scratch_.target.data + uint64_t{pitch} * top + lane;
    const uint8_t *const source = subtile_codes() + lane;
    const auto copy_line = [&](uint32_t line) {
      target = ptx::opaque(target);
#pragma unroll
      for (int byte = 0; byte < kLineBytes; byte += 32) {
        const uint8_t value = source[line * kLineBytes + byte];
        if (byte + lane < bytes) __stwb(target + byte, value);
      }
      target += pitch;
    };
    __syncwarp();
    if (lines >= 8) {
#pragma unroll
      for (int line = 0; line < 8; line++) copy_line(line);
    } else {
#pragma unroll 1
      for (int line = 0; line < lines; line++) copy_line(line);
    }
    __syncwarp();
  }

  // Encodes BQ_COL in 8 bits. A warp has 32 rows, which are one block, and each half of it has one
  // run of them. A lane takes two neighbouring columns at a time.
  BQ_DEVICE void encode_down_columns() const {
    const int run = threadIdx.x % kThreads / 16, top = run * BQ_RUN;
    const uint32_t pitch = scratch_.target.data_pitch;
    const bq_random random = uniform_random();
#pragma unroll 1
    for (int left = threadIdx.x / kThreads * 32; left < lines_;
         left += blockDim.x / kThreads * 32) {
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
  const uint32_t output_, warp_;
  const bq_quantized &q_;
  const float (&signed_quarters_)[BQ_RUN];
  const bool by_column_;
  const int lines_, length_;
  const uint32_t stage_;
  Scratch &scratch_;
  const OutputLayout layout_;
  const uint32_t buffer_;  // where an output buffer would start that had its scales in `scratch_`
};

// Returns the CTA's tile, whose rows are not positive if it is past the last. Of its member, only
// the start in x is filled in.
BQ_DEVICE TileCoord tile_of_cta(const DirectArguments &arguments) {
  const bq_cast_job &job = arguments.job;
  TileCoord place = {};
  uint32_t tile_row = tile_row_of_cta();
  int rows = job.x.rows;
  if (job.grouped) {
    const uint32_t index = tile_row * gridDim.y;
    if (index >= uint32_t(tile_count(job))) return place;
    place.member_index = owner_of_tile_by_warp(job, index);
    const bq_member &member = bq_member_table(&job)[place.member_index];
    place.member.start.input = member.start.input;
    rows = member.rows;
    // The quotient is a whole number below 2^16, so rounding gives it exactly.
    tile_row =
        __float2uint_rn((index - uint32_t(member.start.work)) * arguments.reciprocal_of_across);
  }
  place.row = tile_row * kTile;
  place.col = blockIdx.y * kTile;
  place.rows = min(rows - int(place.row), kTile);
  place.cols = min(int(job.x.cols - place.col), kTile);
  return place;
}

// Starts the copy of a tile into a stage, with zeros around it as the ring's stages have. A warp
// copies a box at a time, of which each of its instructions takes four rows.
template <int kDtype>
BQ_DEVICE void load_tile(const bq_cast_job &job, const TileCoord &place, uint32_t stage) {
  using Layout = InputLayout<kDtype>;
  const uint32_t lane = threadIdx.x % 32, top = threadIdx.x / 32 % kBoxesDown * kBoxRows;
  if (int(top) >= place.rows) return;
  const uint32_t row = top + lane / 8;
  const uint32_t pitch = job.x.pitch;
  const char *const first = static_cast<const char *>(job.x.data) + 2 * place.col +
                            uint64_t{uint32_t(place.member.start.input + place.row + row)} * pitch;
  const uint32_t boxes_at_once = blockDim.x * blockDim.y / kThreads;
  uint32_t chunk = (threadIdx.y + threadIdx.x / kThreads) * 8 + lane % 8;
#pragma unroll 1
  do {
    const uint32_t upper = stage + Layout::chunk_offset(row, chunk),
                   lower = stage + Layout::chunk_offset(row + 4, chunk);
    const auto address = [&](int i) { return (i % 2 ? lower : upper) + i / 2 * kSwizzlePeriod; };
    const int rows = 8 * chunk < place.cols ? place.rows - row : 0;
    const char *source = first + 16 * chunk;
    // A copy of no bytes does not read its address.
#pragma unroll
    for (int i = 0; i < kBoxRows / 4; i++)
      ptx::cp_async(address(i), source + uint64_t{pitch} * (4 * i), 4 * i < rows ? 16 : 0);
    chunk += 8 * boxes_at_once;
  } while (chunk < Layout::kChunksPerRow);
}

// Scoring four-over-six's candidates takes more registers than four CTAs would leave.
template <int kDtype, int kPreset, bool kStochastic>
__global__ void __launch_bounds__(2 * kThreads, BQ_DIRECT_CTAS_PER_SM - (kPreset == kFourOverSix))
    quantize_direct_kernel(const __grid_constant__ DirectArguments arguments) {
  using Pass = DirectPass<kDtype, kPreset, kStochastic>;
  __shared__ alignas(kSwizzlePeriod) uint8_t tile[InputLayout<kDtype>::kBytes];
  __shared__ typename Pass::Scratch scratch[2];
  const bq_cast_job &job = arguments.job;
  // The wait comes first, since the next kernel may at once read what the previous one wrote.
  ptx::pdl_wait();
  if (arguments.triggers_early) ptx::pdl_launch_dependents();
  if (bq_is_noop(&job.options)) return;

  const TileCoord place = tile_of_cta(arguments);
  const uint32_t stage = ptx::cvta_to_shared(tile);
  load_tile<kDtype>(job, place, stage);
  // The grid has a row of tiles for each member at least, though an empty member has none itself.
  if (Pass::kIsTwoLevel && blockIdx.y == 0 && threadIdx.x == kThreads - 1) {
    const uint32_t member = tile_row_of_cta(), output = output_of_thread();
    if (member < (job.grouped ? job.groups.members : 1) && !sizes_were_refused(job)) {
      job.quantized[output].tensor_scale[member] =
          Encoder<kDtype, kPreset>(arguments).tensor_scale(job, output, member).stored;
    }
  }
  if (place.rows <= 0) return;

  if (threadIdx.y == 0 && threadIdx.x / 32 < 3)
    Pass::prepare(arguments, place, threadIdx.x / 32, scratch);
  if constexpr (Pass::kWaitsForMemory) {
    if (threadIdx.y == 0 && threadIdx.x / 32 == 1)
      Pass::prefetch_shared_sectors(job, place, scratch);
  }
  const Pass pass(arguments, place, stage, scratch[threadIdx.y]);
  ptx::cp_async_wait_all();
  __syncthreads();
  pass.run();
}

}  // namespace

bq_status quantize_direct(const bq_context &context, const bq_cast_job &job,
                          const bq_direct_shape &shape) {
  DirectArguments arguments = {
      EncoderArguments(job), {}, 1.0f / shape.across, shape.triggers_early};
  for (int output = 0; output < job.quantized_count; output++) {
    for (int i = 0; i < BQ_RUN; i++)
      arguments.signed_quarters[output][i] =
          job.quantized[output].hadamard_signs >> i & 1 ? -0.25f : 0.25f;
  }
  const dim3 grid = shape.spreads
                        ? dim3(job.quantized_count, shape.across, shape.down)
                        : dim3(shape.band, shape.across, bq_ceil_div(shape.down, shape.band));
  const dim3 cta = shape.spreads ? dim3(2 * kThreads) : dim3(kThreads, job.quantized_count);
  const auto run = [&](auto kernel) {
    return launch(kernel, context, grid, cta, arguments, 0, card(context.device).has_tma);
  };
  const auto run_for = [&](auto dtype) {
    constexpr int kDtype = decltype(dtype)::value;
    if (job.recipe.candidates) return run(quantize_direct_kernel<kDtype, kFourOverSix, false>);
    return with_first_fitting<kMxfp8, kMxfp4, kNvfp4>(job.recipe, [&](auto preset) {
      constexpr int kPreset = decltype(preset)::value;
      return run(job.options.rounding == BQ_STOCHASTIC
                     ? quantize_direct_kernel<kDtype, kPreset, true>
                     : quantize_direct_kernel<kDtype, kPreset, false>);
    });
  };
  return job.x.dtype == BQ_BFLOAT16 ? run_for(Constant<BQ_BFLOAT16>())
                                    : run_for(Constant<BQ_FLOAT16>());
}

}  // namespace bq
