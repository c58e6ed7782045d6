// NVFP4 along rows that also finds the tensor's amax, in one launch and from one read. The CTAs
// keep all of x in their shared memory while they agree on its amax. That takes a cooperative
// launch, which guarantees that they all run at once.
#include <cooperative_groups.h>

#include "gpu/casts/encoder.cuh"
#include "gpu/casts/factor_table.cuh"
#include "gpu/casts/launchers.h"
#include "gpu/common/fast_divmod.cuh"
#include "gpu/common/pipeline.cuh"

namespace bq {
namespace {

// A thread takes two runs at a time. Such pairs are numbered through x, and on through the lines
// that pad the scale layout, so that those get their zeros too.
struct ResidentArguments : EncoderArguments {
  bq_geometry geometry;
  FastDivmod by_pairs_per_line;
  uint32_t pairs, padded_pairs;
  uint32_t scale_step;  // from the first scale of a pair to its second
  int passes;           // the pairs of each thread
};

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

  // A warp loads the pairs that its own lanes encode, as chunks that are neighbours in memory.
  const uint32_t lane = threadIdx.x % 32, pairs_of_cta = arguments.passes * blockDim.x;
  const uint32_t first_pair = blockIdx.x * pairs_of_cta;
  const auto address = [](uint32_t chunk) {
    return swizzle(dynamic_shared_start() + 16 * chunk, 16 * kChunks);
  };
  const uint4 *const source = static_cast<const uint4 *>(job.x.data);
#pragma unroll 1
  for (uint32_t pair = threadIdx.x - lane; pair < pairs_of_cta; pair += blockDim.x) {
#pragma unroll
    for (int i = 0; i < kChunks; i++) {
      const uint32_t chunk = pair * kChunks + 32 * i + lane, index = first_pair * kChunks + chunk;
      const bool exists = index < arguments.pairs * kChunks;
      ptx::cp_async(address(chunk), source + (exists ? index : 0), exists ? 16 : 0);
    }
  }
  const auto read = [&](uint32_t pair, Run(&runs)[2]) {
#pragma unroll
    for (int i = 0; i < kChunks; i++) {
      runs[i / Run::kChunks].set_chunk(i % Run::kChunks,
                                       ptx::shared<uint4>(address(pair * kChunks) ^ 16 * i));
    }
  };
  // This barrier says that every slot is clear. It passes while x is still on its way.
  const cooperative_groups::grid_group grid = cooperative_groups::this_grid();
  auto slots_are_clear = grid.barrier_arrive();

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
    const bq_tensor_scale tensor = encoder.line_scale(__uint_as_float(largest_posted(slots)));
    factors.fill(encoder.recipe, tensor);
    if (lane == 0) tensor_of_grid = tensor;
    if (lane == 0 && blockIdx.x == 0) *q.tensor_scale = tensor.stored;
  }
  __syncthreads();
  ptx::pdl_launch_dependents();

  const bq_tensor_scale tensor = tensor_of_grid;
  const bq_random random = kStochastic ? bq_random_of(&job.options, bq_seed(&job.options),
                                                      bq_offset(&job.options), BQ_ROW, 0)
                                       : bq_random{};
#pragma unroll 1
  for (uint32_t pair = threadIdx.x; pair < pairs_of_cta; pair += blockDim.x) {
    const uint32_t index = first_pair + pair;
    if (index >= arguments.padded_pairs) return;
    const auto [line, in_line] = arguments.by_pairs_per_line(index);
    auto *const scales = static_cast<uint8_t *>(q.scales) +
                         uint32_t(bq_scale_index(&arguments.geometry, line, 2 * in_line));
    if (index >= arguments.pairs) {
      scales[0] = scales[arguments.scale_step] = 0;
      continue;
    }
    Run runs[2];
    read(pair, runs);
    Codes codes[2];
#pragma unroll
    for (int i = 0; i < 2; i++) {
      uint32_t words[4];
      if constexpr (kStochastic) bq_random_words(&random, line, 2 * in_line + i, words);
      const uint32_t block_amax = encoder.amax(runs[i]);
      const bq_block_scale scale = factors(encoder.scale(tensor, block_amax));
      codes[i] = encoder.encode(runs[i], block_amax, scale.factor, kStochastic ? &words : nullptr);
      scales[i * arguments.scale_step] = scale.stored;
    }
    static_cast<uint4 *>(q.data)[index] = {codes[0].words[0], codes[0].words[1], codes[1].words[0],
                                           codes[1].words[1]};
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
                                       uint32_t(g.lines * g.blocks / 2),
                                       uint32_t(bq_scale_count(&g) / 2),
                                       uint32_t(bq_scale_index(&g, 0, 1)),
                                       shape.passes};
  if (getenv("COOPPDL")) {
    cudaLaunchAttribute a[2] = {};
    a[0].id = cudaLaunchAttributeCooperative;
    a[0].val.cooperative = 1;
    a[1].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    a[1].val.programmaticStreamSerializationAllowed = 1;
    bq_status s = launch(kKernel,
                         {dim3(shape.ctas), dim3(shape.threads), size_t(shape.shared_bytes),
                          stream_of(context), a, 2},
                         arguments);
    if (s) puts(bq_last_error());
    return s;
  }
  return launch_cooperatively(kKernel, context, shape.ctas, shape.threads, arguments,
                              shape.shared_bytes);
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
