// Fake quantization: the row kernel's reads and encoder, with each run decoded again in registers.
#include "gpu/casts/launchers.h"
#include "gpu/casts/quantize/rows.cuh"

namespace bq {
namespace {

constexpr int kRuns = BQ_RUNS_PER_THREAD;

template <int kDtype>
BQ_DEVICE Fragment<kDtype> decode_run(int32_t element, Codes codes, float scale) {
  float values[BQ_RUN];
  with_element(element, [&](auto constant) {
    const bq_format format = bq_format_of(decltype(constant)::value);
    const int bits = format.bits == 4 ? 4 : 8;
#pragma unroll
    for (int i = 0; i < BQ_RUN; i++) {
      const uint32_t code = codes.words[i * bits / 32] >> i * bits % 32 & ((1u << bits) - 1);
      values[i] = bq_decode(format, code) * scale;
    }
  });
  Fragment<kDtype> run;
#pragma unroll
  for (int i = 0; i < run.kWords; i++) run.words[i] = run.word_of(values, i);
  return run;
}

// Stores the runs of two neighbouring lanes. They trade chunks first, so that each instruction
// writes whole 32-byte sectors. The whole warp must call this.
template <int kDtype>
BQ_DEVICE void store_pair_of_runs(char *target, const Fragment<kDtype> &run, bool is_wanted) {
  const bool is_odd = threadIdx.x % 2;
  auto *const chunks = reinterpret_cast<uint4 *>(target) + (is_odd ? 1 - run.kChunks : 0);
#pragma unroll
  for (int chunk = 0; chunk < run.kChunks; chunk += 2) {
    uint32_t of_even[4], of_odd[4];
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const uint32_t low = run.words[4 * chunk + i], high = run.words[4 * chunk + 4 + i];
      const uint32_t traded = __shfl_xor_sync(kFullMask, is_odd ? low : high, 1);
      of_even[i] = is_odd ? traded : low;
      of_odd[i] = is_odd ? high : traded;
    }
    if (!is_wanted) continue;
    chunks[chunk] = {of_even[0], of_even[1], of_even[2], of_even[3]};
    chunks[run.kChunks + chunk] = {of_odd[0], of_odd[1], of_odd[2], of_odd[3]};
  }
}

template <int kDtype>
BQ_DEVICE void store_elements(char *target, const Fragment<kDtype> &run, int count) {
#pragma unroll
  for (int i = 0; i < BQ_RUN && i < count; i++) {
    if constexpr (kDtype == BQ_FLOAT32) {
      reinterpret_cast<uint32_t *>(target)[i] = run.words[i];
    } else {
      reinterpret_cast<uint16_t *>(target)[i] = run.words[i / 2] >> i % 2 * 16;
    }
  }
}

template <int kDtype, int kPreset, bool kStochastic>
__global__ void __launch_bounds__(BQ_ROW_THREADS)
    fake_quantize_kernel(const __grid_constant__ RowArguments arguments) {
  using Run = Fragment<kDtype>;
  const bq_cast_job &job = arguments.job;
  const bq_matrix &x = job.x, &y = job.rounded;
  const int64_t first_line = arguments.grid.first_line(kRuns), index = arguments.grid.item();
  const int lines = bq_max(bq_min(x.rows - first_line, kRuns), 0);
  const int count = bq_max(bq_min(x.cols - index * BQ_RUN, BQ_RUN), 0);
  const char *source =
      static_cast<const char *>(x.data) + first_line * x.pitch + index * sizeof(Run);
  Run runs[kRuns];
#pragma unroll
  for (int i = 0; i < kRuns; i++)
    runs[i].load(source + i * x.pitch, i < lines ? count : 0, arguments.input_aligned);

  const Encoder<kDtype, kPreset> encoder(arguments);
  const bq_recipe &recipe = encoder.recipe;
  const bq_tensor_scale tensor = encoder.tensor_scale(job, 0, 0);
  const RunWeights weights = weights_of_run(recipe, job.quantized[0], index, x.cols);
  const bool is_paired = arguments.output_aligned && ((index | 1) + 1) * BQ_RUN <= x.cols;
  char *target = static_cast<char *>(y.data) + first_line * y.pitch + index * sizeof(Run);
#pragma unroll
  for (int i = 0; i < kRuns; i++, target += y.pitch) {
    uint32_t words[4];
    if constexpr (kStochastic) {
      const bq_random random = bq_read_random(&job.options, BQ_ROW, 0);
      bq_random_words(&random, first_line + i, index, words);
    }
    const uint32_t amax = encoder.block_amax(encoder.amax(runs[i]), BQ_RUN);
    const bq_block_scale scale = scale_of_run(encoder, tensor, runs[i], amax, weights);
    const Run rounded = decode_run<kDtype>(
        recipe.element, encoder.encode(runs[i], amax, scale.factor, kStochastic ? &words : nullptr),
        bq_decoded_scale(&recipe, encoder.format, tensor.stored, scale.stored));
    store_pair_of_runs(target, rounded, is_paired && i < lines);
    if (!is_paired && i < lines) store_elements(target, rounded, count);
  }
}

}  // namespace

bq_status run_fake_quantize(const bq_call *call) {
  const bq_context &context = call->context;
  const bq_cast_job &job = cast_job_of(call->job);
  BQ_TRY(check_pitch("x", job.x));
  BQ_TRY(check_pitch("y", job.rounded));
  if (!job.x.rows || !job.x.cols) return BQ_OK;
  float *targets[2];
  BQ_TRY(set_up_cast(context, job, targets));
  if (targets[0]) BQ_TRY(amax_rows(context, job, targets[0], nullptr));

  RowArguments arguments = row_arguments(job, kRuns);
  const int runs_per_block = job.recipe.block / BQ_RUN;
  arguments.grid = {job.x.rows, arguments.geometry.blocks * runs_per_block, kRuns,
                    int(bq_max(runs_per_block, 2))};
  arguments.output_aligned = is_aligned(job.rounded.data, job.rounded.pitch, 16);
  return with_dtype(job.x.dtype, [&](auto dtype) {
    constexpr int kDtype = decltype(dtype)::value;
    const auto run = [&](auto kernel) { return arguments.grid.launch(kernel, context, arguments); };
    const bool is_plain = bq_has_plain_scales(&job.recipe);
    if (job.options.rounding == BQ_STOCHASTIC) {
      return run(is_plain ? fake_quantize_kernel<kDtype, kAnyRecipe, true>
                          : fake_quantize_kernel<kDtype, kAnyChoice, true>);
    }
    if (!is_plain) return run(fake_quantize_kernel<kDtype, kAnyChoice, false>);
    return with_first_fitting<kMxfp8, kMxfp4, kNvfp4, kAnyRecipe>(job.recipe, [&](auto preset) {
      return run(fake_quantize_kernel<kDtype, decltype(preset)::value, false>);
    });
  });
}

}  // namespace bq
