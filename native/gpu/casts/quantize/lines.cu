// Quantization along rows that each have their own tensor scale, in one launch. A CTA takes whole
// rows, and keeps them in registers while it finds their amaxes. What does not fit there is read
// again, from the caches.
#include "gpu/casts/launchers.h"
#include "gpu/casts/quantize/rows.cuh"

namespace bq {
namespace {

constexpr int kThreads = BQ_ROW_THREADS, kRuns = BQ_RUNS_PER_THREAD;

struct LineArguments : RowArguments {
  int64_t padded_runs;  // of a line
};

// Returns the largest of the amaxes of a line's threads.
BQ_DEVICE uint32_t amax_of_line(uint32_t amax) {
  __shared__ uint32_t of_warps[kThreads / 32];
  const unsigned lane = threadIdx.x % 32, warps = blockDim.x / 32;
  uint32_t *const of_line = of_warps + threadIdx.y * warps;
  amax = __reduce_max_sync(kFullMask, amax);
  if (lane == 0) of_line[threadIdx.x / 32] = amax;
  __syncthreads();
  return __reduce_max_sync(kFullMask, of_line[min(lane, warps - 1)]);
}

template <int kDtype, int kPreset, bool kStochastic>
__global__ void __launch_bounds__(kThreads)
    quantize_lines_kernel(const __grid_constant__ LineArguments arguments) {
  const bq_cast_job &job = arguments.job;
  const bq_quantized &q = job.quantized[0];
  const bq_geometry &geometry = arguments.geometry;
  if (bq_is_noop(&job.options)) return;

  const int threads = blockDim.x, thread = threadIdx.x;
  const int64_t line = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  const int64_t length = line < geometry.lines ? geometry.length : 0;
  const auto count_of = [&](int64_t run) {
    return int(bq_max(bq_min(length - run * BQ_RUN, BQ_RUN), 0));
  };
  Fragment<kDtype> runs[kRuns];
  const auto load = [&](int64_t first) {
    const char *source = static_cast<const char *>(job.x.data) + line * job.x.pitch;
#pragma unroll
    for (int i = 0; i < kRuns; i++) {
      const int64_t run = first + i * threads + thread;
      runs[i].load(source + run * sizeof runs[i], count_of(run), arguments.input_aligned);
    }
#pragma unroll
    for (int i = 0; i < kRuns && q.hadamard; i++) runs[i].transform(q.hadamard_signs);
  };

  // The line is read forwards and encoded backwards, so the last runs are read only once.
  const int step = kRuns * threads;
  int64_t first = 0;
  uint32_t line_amax = 0;
#pragma unroll 1
  for (;; first += step) {
    load(first);
#pragma unroll
    for (const Fragment<kDtype> &run : runs) line_amax = max(line_amax, run.template amax<false>());
    if (first + step >= arguments.padded_runs) break;
  }
  line_amax = amax_of_line(line_amax);

  const Encoder<kDtype, kPreset> encoder(arguments);
  const bq_tensor_scale tensor = encoder.tensor_scale_of(__uint_as_float(line_amax));
  if (thread == 0 && line < geometry.lines) q.tensor_scale[line] = tensor.stored;
  uint8_t *const target = static_cast<uint8_t *>(q.data) + line * geometry.data_pitch;
  const int run_shift = bq_block_shift(&encoder.recipe) - 4;
#pragma unroll 1
  for (;;) {
#pragma unroll
    for (int i = 0; i < kRuns; i++) {
      const int64_t run = first + i * threads + thread, block = run >> run_shift;
      if (run - threadIdx.x % 32 >= arguments.padded_runs) break;
      uint32_t words[4];
      if constexpr (kStochastic) {
        const bq_random random = bq_read_random(&job.options, BQ_ROW, 0);
        bq_random_words(&random, line, run, words);
      }
      const uint32_t amax = encoder.block_amax(encoder.amax(runs[i]), BQ_RUN);
      const RunWeights weights = weights_of_run(encoder.recipe, q, run, geometry.length);
      const bq_block_scale scale = scale_of_run(encoder, tensor, runs[i], amax, weights);
      const Codes codes =
          encoder.encode(runs[i], amax, scale.factor, kStochastic ? &words : nullptr);
      store_codes(target + run * 8, codes, 4, count_of(run), arguments.output_aligned);
      if (run == block << run_shift && block < geometry.padded_blocks &&
          line < geometry.padded_lines)
        encoder.store_scale(q.scales, bq_scale_index(&geometry, line, block),
                            count_of(run) ? scale.stored : 0);
    }
    if (first == 0) return;
    load(first -= step);
  }
}

}  // namespace

bq_status quantize_lines(const bq_context &context, const bq_cast_job &job) {
  LineArguments arguments = {row_arguments(job, kRuns), 0};
  const bq_geometry &geometry = arguments.geometry;
  arguments.padded_runs = geometry.padded_blocks * (job.recipe.block / BQ_RUN);
  // A line gets the fewest whole warps that take it in the fewest passes. Idle warps would lower
  // the useful occupancy, and so the loads in flight.
  const int64_t warp_loads = bq_max(bq_ceil_div(arguments.padded_runs, 32 * kRuns), 1);
  const unsigned warps = bq_ceil_div(warp_loads, bq_ceil_div(warp_loads, kThreads / 32));
  const dim3 threads(32 * warps, kThreads / 32 / warps);
  const int64_t ctas = bq_ceil_div(geometry.padded_lines, threads.y);
  BQ_REQUIRE(ctas <= INT32_MAX, "the matrix is too large for one launch");
  if (!ctas) return BQ_OK;
  return with_dtype(job.x.dtype, [&](auto dtype) {
    constexpr int kDtype = decltype(dtype)::value;
    if (job.options.rounding == BQ_STOCHASTIC)
      return launch(quantize_lines_kernel<kDtype, kAnyChoice, true>, context, ctas, threads,
                    arguments);
    return with_first_fitting<kNvfp4Lines, kFourOverSix, kAnyChoice>(job.recipe, [&](auto preset) {
      return launch(quantize_lines_kernel<kDtype, decltype(preset)::value, false>, context, ctas,
                    threads, arguments);
    });
  });
}

}  // namespace bq
