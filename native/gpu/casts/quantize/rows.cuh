// Quantization along rows, straight from global memory: a thread takes a run of 16 elements.
#pragma once

#include "gpu/casts/quantize/encoder.cuh"
#include "gpu/common/row_grid.cuh"

namespace bq {

// The grid covers the scale layout's padded extent, so that padding gets its zeros too.
struct RowArguments : EncoderArguments {
  bq_geometry geometry;
  int64_t scale_step;
  RowGrid grid;
  bool input_aligned;
  bool output_aligned;
};

BQ_DEVICE void store_codes(uint8_t *target, Codes codes, int bits, int count, bool aligned) {
  const uint32_t *words = codes.words;
  if (aligned && count == BQ_RUN) {
    if (bits == 4) {
      *reinterpret_cast<uint2 *>(target) = {words[0], words[1]};
    } else if (bits == 8) {
      *reinterpret_cast<uint4 *>(target) = {words[0], words[1], words[2], words[3]};
    } else {
      *reinterpret_cast<uint3 *>(target) = {words[0], words[1], words[2]};
    }
    return;
  }
#pragma unroll 1
  for (int left = count * bits; left > 0; left -= 8) {
    *target++ = codes.words[0] & ((1u << min(left, 8)) - 1);
#pragma unroll
    for (int i = 0; i < 4; i++) codes.words[i] = __funnelshift_r(words[i], words[(i + 1) % 4], 8);
  }
}

// In these two functions, the two runs of a block of 32 are in neighbouring lanes.
BQ_DEVICE RunWeights weights_of_run(const bq_recipe &recipe, const bq_quantized &q, int64_t run,
                                    int64_t length) {
  RunWeights weights = {};
  if (!bq_searches(&recipe)) return weights;
  const float largest = weights.load(q.importance, run * BQ_RUN, length);
  weights.make_relative(
      recipe.block == BQ_RUN ? largest : fmaxf(largest, __shfl_xor_sync(kFullMask, largest, 1)));
  return weights;
}

template <int kDtype, int kPreset>
BQ_DEVICE bq_block_scale scale_of_run(const Encoder<kDtype, kPreset> &encoder,
                                      bq_tensor_scale tensor, const Fragment<kDtype> &run,
                                      uint32_t amax, const RunWeights &weights) {
  const bq_recipe &recipe = encoder.recipe;
  bq_block_scale scales[1] = {encoder.scale(tensor, amax)};
  if (recipe.candidates == BQ_CANDIDATES_ONE) return scales[0];
  const uint32_t amaxes[1] = {amax};
  choose_candidates<kDtype>(
      recipe, tensor, amaxes, scales, [&](const bq_scoring *scorings, float *errors) {
        *errors =
            run_error<Encoder<kDtype, kPreset>::kIsTuned>(recipe, *scorings, run, amax, weights);
        if (recipe.block > BQ_RUN) *errors += __shfl_xor_sync(kFullMask, *errors, 1);
      });
  return scales[0];
}

template <int kDtype, int kPreset, bool kStochastic, int kRuns, class Source>
BQ_DEVICE void quantize_runs(const RowArguments &arguments, [[maybe_unused]] const Source &from) {
  const bq_cast_job &job = arguments.job;
  const bq_quantized &q = job.quantized[0];
  const bq_geometry &geometry = arguments.geometry;
  if (bq_is_noop(&job.options)) return;

  const int64_t first_line = arguments.grid.first_line(kRuns), run = arguments.grid.item();
  const int count = bq_max(bq_min(geometry.length - run * BQ_RUN, BQ_RUN), 0);
  const int lines = bq_max(bq_min(geometry.lines - first_line, kRuns), 0);
  Fragment<kDtype> runs[kRuns];
  if constexpr (Source::kIsFused) {
    from.evaluate_runs(runs, first_line, run, lines, count);
  } else {
    const char *source = static_cast<const char *>(job.x.data) + first_line * job.x.pitch +
                         run * sizeof(Fragment<kDtype>);
#pragma unroll
    for (int i = 0; i < kRuns; i++)
      runs[i].load(source + i * job.x.pitch, i < lines ? count : 0, arguments.input_aligned);
  }

  const Encoder<kDtype, kPreset> encoder(arguments);
  const bq_tensor_scale tensor = encoder.tensor_scale(job, 0, 0);
  if (encoder.has_tensor_scale() && (first_line | run) == 0) *q.tensor_scale = tensor.stored;
  uint32_t words[kRuns][4];
  if constexpr (kStochastic) {
    const bq_random random = bq_read_random(&job.options, BQ_ROW, 0);
#pragma unroll
    for (int i = 0; i < kRuns; i++) bq_random_words(&random, first_line + i, run, words[i]);
  }

  const int bits = encoder.format.bits, run_shift = bq_block_shift(&encoder.recipe) - 4;
  uint8_t *target =
      static_cast<uint8_t *>(q.data) + first_line * geometry.data_pitch + run * (2 * bits);
  const int64_t block = run >> run_shift,
                first_scale = bq_scale_index(&geometry, first_line, block);
  const bool stores_scales = run == block << run_shift && block < geometry.padded_blocks;
  const int scale_lines =
      stores_scales ? bq_max(bq_min(geometry.padded_lines - first_line, kRuns), 0) : 0;
  const RunWeights weights = weights_of_run(encoder.recipe, q, run, geometry.length);
#pragma unroll
  for (int i = 0; i < kRuns; i++) {
    if (may_use(BQ_USE_HADAMARD) && q.hadamard) runs[i].transform(q.hadamard_signs);
    const uint32_t amax = encoder.block_amax(encoder.amax(runs[i]), BQ_RUN);
    const bq_block_scale scale = scale_of_run(encoder, tensor, runs[i], amax, weights);
    const Codes codes =
        encoder.encode(runs[i], amax, scale.factor, kStochastic ? &words[i] : nullptr);
    const int real = i < lines ? count : 0;
    store_codes(target + i * geometry.data_pitch, packed(codes, bits), bits, real,
                arguments.output_aligned);
    if (i < scale_lines)
      encoder.store_scale(q.scales, first_scale + i * arguments.scale_step,
                          real ? scale.stored : 0);
  }
}

#ifndef __CUDACC_RTC__
inline RowArguments row_arguments(const bq_cast_job &job, int runs_per_thread) {
  const bq_geometry geometry =
      bq_geometry_of(&job.recipe, &job.quantized[0], job.x.rows, job.x.cols);
  const int runs_per_block = job.recipe.block / BQ_RUN,
            bits = bq_format_of(job.recipe.element).bits;
  return {EncoderArguments(job),
          geometry,
          scale_step(geometry),
          {geometry.padded_lines, geometry.padded_blocks * runs_per_block, runs_per_thread,
           runs_per_block},
          is_aligned(job.x.data, job.x.pitch, 16),
          is_aligned(job.quantized[0].data, geometry.data_pitch, bits == 6 ? 4 : 2 * bits)};
}
#endif

}  // namespace bq
