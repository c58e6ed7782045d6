// NVFP4 along rows that also finds the tensor's amax, in one launch and from one read. The
// CTAs keep all of x in their shared memory while they agree on its amax. That takes a cooperative
// launch, which guarantees that they all run at once.
#include <cooperative_groups.h>

#include "gpu/casts/launchers.h"
#include "gpu/casts/quantize_rows.cuh"
#include "gpu/common/fast_divmod.cuh"
#include "gpu/common/pipeline.cuh"

namespace bq {
namespace {

// Runs are numbered over the scale layout's padded extent, so that padding gets its zeros too.
struct ResidentArguments : RowArguments {
  FastDivmod by_runs_per_line;
  int passes;  // the runs of each thread
};

// Returns the largest of every thread's amax. `tally` starts as zero; its first word takes the
// maximum, and its second counts the CTAs that have added theirs.
BQ_DEVICE uint32_t amax_of_grid(uint32_t amax, uint32_t *tally) {
  __shared__ uint32_t of_warps[32], of_grid;
  amax = __reduce_max_sync(kFullMask, amax);
  if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = amax;
  __syncthreads();
  if (threadIdx.x < 32)
    amax = __reduce_max_sync(kFullMask, threadIdx.x < blockDim.x / 32 ? of_warps[threadIdx.x] : 0);
  if (threadIdx.x == 0) {
    atomicMax(tally, amax);
    ptx::red_release_add(tally + 1, 1);
    uint64_t both;
    do both = *reinterpret_cast<volatile uint64_t *>(tally);
    while (both >> 32 < gridDim.x);
    of_grid = both;
  }
  __syncthreads();
  return of_grid;
}

template <int kDtype, bool kStochastic>
__global__ void __launch_bounds__(BQ_RESIDENT_THREADS)
    quantize_resident_kernel(const __grid_constant__ ResidentArguments arguments) {
  using Run = Fragment<kDtype>;
  const bq_cast_job &job = arguments.job;
  const bq_quantized &q = job.quantized[0];
  const bq_geometry &geometry = arguments.geometry;
  if (bq_is_noop(&job.options)) return;
  auto *const tally = static_cast<uint32_t *>(job.options.workspace);
  if ((blockIdx.x | threadIdx.x) == 0) tally[0] = tally[1] = 0;
  const cooperative_groups::grid_group grid = cooperative_groups::this_grid();
  auto tally_is_clear = grid.barrier_arrive();

  // A warp loads the runs that its own lanes encode, as chunks that are neighbours in memory.
  const int lane = threadIdx.x % 32, passes = arguments.passes;
  const uint32_t first_run = blockIdx.x * passes * blockDim.x;
  const auto address = [&](uint32_t slot, int chunk) {
    return swizzle(dynamic_shared_start() + slot * sizeof(Run) + 16 * chunk, sizeof(Run));
  };
  for (int pass = 0; pass < passes; pass++) {
#pragma unroll
    for (int i = 0; i < Run::kChunks; i++) {
      const uint32_t slot = pass * blockDim.x + threadIdx.x - lane + (32 * i + lane) / Run::kChunks;
      const auto [line, run] = arguments.by_runs_per_line(first_run + slot);
      const int byte = run * sizeof(Run) + lane % Run::kChunks * 16;
      const int left = line < geometry.lines ? int(geometry.length) * Run::kElementBytes - byte : 0;
      ptx::cp_async(
          address(slot, lane % Run::kChunks),
          static_cast<const char *>(job.x.data) + (left > 0 ? line * job.x.pitch + byte : 0),
          max(min(left, 16), 0));
    }
  }
  const auto run_of = [&](int pass) {
    Run run;
#pragma unroll
    for (int i = 0; i < Run::kChunks; i++)
      run.set_chunk(i, ptx::shared<uint4>(address(pass * blockDim.x + threadIdx.x, i)));
    return run;
  };
  grid.barrier_wait(std::move(tally_is_clear));
  ptx::cp_async_wait_all();
  __syncwarp();
  uint32_t amax = 0;
  for (int pass = 0; pass < passes; pass++) amax = max(amax, run_of(pass).template amax<false>());

  const Encoder<kDtype, kNvfp4> encoder(arguments);
  const bq_tensor_scale tensor = encoder.line_scale(__uint_as_float(amax_of_grid(amax, tally)));
  if ((blockIdx.x | threadIdx.x) == 0) *q.tensor_scale = tensor.stored;
  const bq_random random = kStochastic ? bq_random_of(&job.options, bq_seed(&job.options),
                                                      bq_offset(&job.options), BQ_ROW, 0)
                                       : bq_random{};
#pragma unroll 1
  for (int pass = 0; pass < passes; pass++) {
    const auto [line, index] =
        arguments.by_runs_per_line(first_run + pass * blockDim.x + threadIdx.x);
    if (line >= geometry.padded_lines) return;
    const int count =
        line < geometry.lines ? max(min(int(geometry.length) - int(index) * BQ_RUN, BQ_RUN), 0) : 0;
    const Run run = run_of(pass);
    uint32_t words[4];
    if constexpr (kStochastic) bq_random_words(&random, line, index, words);
    const uint32_t block_amax = encoder.amax(run);
    const bq_block_scale scale = encoder.scale(tensor, block_amax);
    store_codes(static_cast<uint8_t *>(q.data) + line * geometry.data_pitch + index * 8,
                encoder.encode(run, block_amax, scale.factor, kStochastic ? &words : nullptr), 4,
                count, arguments.output_aligned);
    encoder.store_scale(q.scales, bq_scale_index(&geometry, line, index), count ? scale.stored : 0);
  }
}

template <int kDtype, bool kStochastic>
bq_status launch_resident(const bq_context &context, const bq_cast_job &job,
                          const bq_resident_shape &shape) {
  constexpr auto kKernel = quantize_resident_kernel<kDtype, kStochastic>;
  BQ_TRY(allow_all_shared_memory<kKernel>(context.device, BQ_RESIDENT_STATIC_BYTES));
  const RowArguments rows = row_arguments(job, 1);
  const ResidentArguments arguments = {rows, FastDivmod(rows.geometry.padded_blocks), shape.passes};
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
