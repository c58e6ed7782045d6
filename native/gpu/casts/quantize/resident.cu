// NVFP4 along rows that also finds the tensor's amax, in one launch and from one read. The CTAs
// keep all of x in their shared memory while they agree on its amax. That takes a cooperative
// launch, which guarantees that they all run at once.
#include <cooperative_groups.h>

#include "gpu/casts/launchers.h"
#include "gpu/casts/quantize/encoder.cuh"
#include "gpu/casts/quantize/factor_table.cuh"
#include "gpu/common/fast_divmod.cuh"
#include "gpu/common/pipeline.cuh"

namespace bq {
namespace {

struct ResidentArguments : EncoderArguments {
  bq_geometry geometry;
  FastDivmod by_pairs_per_line;
  uint32_t pairs_per_line, pairs;  // those of the lines that pad the scale layout included
  uint32_t scale_step;             // from the first scale of a pair to its second
  int passes;                      // the pairs of each thread
  bool interleaves;
};

// A thread takes a pair of runs at a time.
struct Pair {
  uint32_t line, in_line;
};

// Pairs are numbered along the lines, unless the scales are 128x4. Then a warp takes four pairs
// from each of the eight lines that share sectors of scales, since parts of sectors are slow to
// write.
BQ_DEVICE Pair pair_at(const ResidentArguments &arguments, uint32_t index) {
  if (!arguments.interleaves) {
    const auto [line, in_line] = arguments.by_pairs_per_line(index);
    return {uint32_t(line), uint32_t(in_line)};
  }
  const auto [eight, in_line] = arguments.by_pairs_per_line(index / 32 * 4);
  const uint32_t lines = eight, lane = index % 32;
  return {lines / 16 * 128 + lines % 16 * 2 + lane / 4 % 2 + lane / 8 * 32,
          uint32_t(in_line) + lane % 4};
}

// Each CTA has a slot in the workspace. It holds zero, and then that CTA's amax with this bit set.
constexpr uint32_t kPosted = BQ_SIGN_BIT;

// One warp waits until every CTA has posted its amax, and returns the largest.
BQ_DEVICE uint32_t largest_posted(const volatile uint32_t *slots) {
  for (;;) {
    uint32_t least = ~0u, largest = 0;
#pragma unroll
    for (int first = 0; first < BQ_AMAX_SLOTS; first += 32) {
      const uint32_t index = first + threadIdx.x, slot = index < gridDim.x ? slots[index] : kPosted;
      least = min(least, slot);
      largest = max(largest, slot);
    }
    if (__all_sync(kFullMask, least >= kPosted))
      return __reduce_max_sync(kFullMask, largest) - kPosted;
  }
}

template <int kDtype, bool kStochastic>
__global__ void __launch_bounds__(BQ_RESIDENT_THREADS)
    quantize_resident_kernel(const __grid_constant__ ResidentArguments arguments) {
  using Run = Fragment<kDtype>;
  constexpr int kChunks = 2 * Run::kChunks;  // of a pair
  __shared__ uint32_t amax_of_warps[32];
  __shared__ bq_tensor_scale tensor_of_grid;
  __shared__ FactorTable factors;
  const bq_cast_job &job = arguments.job;
  const bq_quantized &q = job.quantized[0];
  ptx::pdl_wait();
  if (bq_is_noop(&job.options)) return;
  volatile uint32_t *const slots = static_cast<uint32_t *>(job.options.workspace);
  if (threadIdx.x == 0) slots[blockIdx.x] = 0;

  // This barrier says that every slot is clear. It passes while x is still on its way.
  const cooperative_groups::grid_group grid = cooperative_groups::this_grid();
  auto slots_are_clear = grid.barrier_arrive();

  // A warp loads the pairs that its own lanes encode, with neighbouring chunks in neighbouring
  // lanes. Padding is loaded as zeros, whose scale is zero.
  const uint32_t lane = threadIdx.x % 32, pairs_of_cta = arguments.passes * blockDim.x;
  const uint32_t first_pair = blockIdx.x * pairs_of_cta, lines = arguments.geometry.lines;
  const auto address = [](uint32_t chunk) {
    return swizzle(dynamic_shared_start() + 16 * chunk, 16 * kChunks);
  };
  const uint4 *const source = static_cast<const uint4 *>(job.x.data);
#pragma unroll 1
  for (uint32_t pair = threadIdx.x; pair < pairs_of_cta; pair += blockDim.x) {
    const auto [line, in_line] = pair_at(arguments, first_pair + pair);
    const int mine = line < lines ? int(line * arguments.pairs_per_line + in_line) * kChunks : -1;
#pragma unroll
    for (int i = 0; i < kChunks; i++) {
      const int first = __shfl_sync(kFullMask, mine, (32 * i + lane) / kChunks);
      ptx::cp_async(address((pair - lane) * kChunks + 32 * i + lane),
                    source + max(first, 0) + lane % kChunks, first < 0 ? 0 : 16);
    }
  }
  const auto read = [&](uint32_t pair, Run(&runs)[2]) {
#pragma unroll
    for (int i = 0; i < kChunks; i++) {
      runs[i / Run::kChunks].set_chunk(i % Run::kChunks,
                                       ptx::shared<uint4>(address(pair * kChunks) ^ 16 * i));
    }
  };

  const Encoder<kDtype, kNvfp4> encoder(arguments);
  ptx::cp_async_wait_all();
  __syncwarp();
  uint32_t amax = 0;
#pragma unroll 1
  for (uint32_t pair = threadIdx.x; pair < pairs_of_cta; pair += blockDim.x) {
    Run runs[2];
    read(pair, runs);
    amax = max(amax, max(encoder.amax(runs[0]), encoder.amax(runs[1])));
  }
  amax = __reduce_max_sync(kFullMask, amax);
  if (lane == 0) amax_of_warps[threadIdx.x / 32] = amax;
  __syncthreads();
  if (threadIdx.x < 32) {
    amax = __reduce_max_sync(kFullMask, lane < blockDim.x / 32 ? amax_of_warps[lane] : 0);
    if (lane == 0) slots[blockIdx.x] = amax | kPosted;
  }
  grid.barrier_wait(std::move(slots_are_clear));
  if (threadIdx.x < 32) {
    const bq_tensor_scale tensor = encoder.tensor_scale_of(__uint_as_float(largest_posted(slots)));
    factors.fill(encoder.recipe, tensor, lane, 32);
    if (lane == 0) tensor_of_grid = tensor;
    if (lane == 0 && blockIdx.x == 0) *q.tensor_scale = tensor.stored;
  }
  __syncthreads();
  ptx::pdl_launch_dependents();

  const bq_tensor_scale tensor = tensor_of_grid;
  const bq_random random = kStochastic ? bq_read_random(&job.options, BQ_ROW, 0) : bq_random{};
#pragma unroll 1
  for (uint32_t pair = threadIdx.x; pair < pairs_of_cta; pair += blockDim.x) {
    if (first_pair + pair >= arguments.pairs) return;
    const auto [line, in_line] = pair_at(arguments, first_pair + pair);
    Run runs[2];
    read(pair, runs);
    Codes codes[2];
    bq_block_scale scales[2];
#pragma unroll
    for (int i = 0; i < 2; i++) {
      uint32_t words[4];
      if constexpr (kStochastic) bq_random_words(&random, line, 2 * in_line + i, words);
      const uint32_t block_amax = encoder.amax(runs[i]);
      scales[i] = factors(encoder.scale(tensor, block_amax));
      codes[i] =
          encoder.encode(runs[i], block_amax, scales[i].factor, kStochastic ? &words : nullptr);
    }
    if (line < lines) {
      static_cast<uint4 *>(q.data)[line * arguments.pairs_per_line + in_line] = {
          codes[0].words[0], codes[0].words[1], codes[1].words[0], codes[1].words[1]};
    }
    uint8_t *const stored = static_cast<uint8_t *>(q.scales) +
                            uint32_t(bq_scale_index(&arguments.geometry, line, 2 * in_line));
    if (arguments.scale_step == 1) {
      *reinterpret_cast<uint16_t *>(stored) = scales[0].stored | scales[1].stored << 8;
    } else {
      stored[0] = scales[0].stored;
      stored[arguments.scale_step] = scales[1].stored;
    }
  }
}

template <int kDtype, bool kStochastic>
bq_status launch_resident(const bq_context &context, const bq_cast_job &job,
                          const bq_resident_shape &shape) {
  constexpr auto kKernel = quantize_resident_kernel<kDtype, kStochastic>;
  BQ_TRY(allow_all_shared_memory<kKernel>(context.device, BQ_RESIDENT_STATIC_BYTES));
  const bq_geometry g = bq_geometry_of(&job.recipe, job.quantized, job.x.rows, job.x.cols);
  const ResidentArguments arguments = {EncoderArguments(job),
                                       g,
                                       FastDivmod(g.blocks / 2),
                                       uint32_t(g.blocks / 2),
                                       uint32_t(bq_scale_count(&g) / 2),
                                       uint32_t(bq_scale_index(&g, 0, 1)),
                                       shape.passes,
                                       g.scale_layout == BQ_LAYOUT_128X4 && g.blocks % 8 == 0};
  return launch(kKernel, context, shape.ctas, shape.threads, arguments, shape.shared_bytes,
                card(context.device).has_tma, 0, true);
}

}  // namespace

bq_status quantize_resident(const bq_context &context, const bq_cast_job &job,
                            const bq_resident_shape &shape) {
  return with_dtype(job.x.dtype, [&](auto dtype) {
    constexpr int kDtype = decltype(dtype)::value;
    return job.options.rounding == BQ_STOCHASTIC
               ? launch_resident<kDtype, true>(context, job, shape)
               : launch_resident<kDtype, false>(context, job, shape);
  });
}

}  // namespace bq
