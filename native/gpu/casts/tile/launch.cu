#include "gpu/casts/tile/launch.h"

#include "gpu/runtime/tensor_map.h"

namespace bq {
namespace {

constexpr int kReservedPerCta = 1024;  // bytes of shared memory that the system takes

// Drops stages, and then the second output buffer, until a CTA fits in shared memory. Returns how
// many such CTAs an SM runs at once.
int fit_shared_memory(const Card &card, TileBudget budget, int stage_bytes, int output_bytes,
                      TileConfig &config) {
  const int available = card.shared_per_block - kControlBytes - budget.other_bytes;
  const auto bytes = [&] {
    return config.stages * stage_bytes + config.output_buffers * output_bytes;
  };
  config.stages = budget.stages;
  config.output_buffers = 2;
  while (bytes() > available && config.stages > 1) config.stages--;
  if (bytes() > available) config.output_buffers = 1;
  config.shared_bytes = bytes();
  const int fitting = card.shared_per_multiprocessor /
                      (bytes() + kControlBytes + budget.other_bytes + kReservedPerCta);
  return bq_max(bq_min(fitting, budget.ctas), 1);
}

// Adds waves of `resident` CTAs to the grid until they cover the tiles.
void size_grid(int64_t tiles, int resident, int taper, TileConfig &config) {
  constexpr int64_t kMaxTiles = 1 << 28;  // the last wave takes any that are left over
  tiles = bq_max(bq_min(tiles, kMaxTiles), 1);
  config.wave = bq_min(tiles, resident);
  config.taper = taper;
  config.min_tiles = taper ? BQ_MIN_TILES_PER_CTA : BQ_TILES_PER_SHORT_CTA;
  for (int64_t left = tiles; left > 0; left -= config.wave * config.tiles_per_cta(left))
    config.ctas += config.wave;
}

bq_status make_code_map(const bq_cast_job &job, int output, int bits, CUtensorMap *map) {
  const bq_quantized &q = job.quantized[output];
  const bool transposed = q.direction == BQ_TRANSPOSE;
  const int64_t rows = transposed ? job.x.cols : job.x.rows;
  const int64_t pitch = (transposed ? job.x.rows : job.x.cols) * bits / 8;
  return make_tensor_map(map, q.data, 1, rows, pitch, pitch, kBoxRows,
                         OutputLayout(job.recipe, bits).pitch);
}

}  // namespace

bq_status configure_tiles(const Card &card, const bq_resolved_plan &resolved, bool writes_codes,
                          const TmaInputs &tma_inputs, TileArguments &arguments,
                          TileBudget budget) {
  const bq_cast_job &job = arguments.job;
  const bq_matrix &x = job.x;
  const int bits = arguments.format.bits;
  TileConfig &config = arguments.config;

  const int tile_bytes =
      with_dtype(x.dtype, [](auto dtype) { return InputLayout<decltype(dtype)::value>::kBytes; });
  const int output_bytes = writes_codes ? OutputLayout(job.recipe, bits).bytes() : 0;
  const int ctas_per_sm = fit_shared_memory(card, budget, bq_max(tma_inputs.count, 1) * tile_bytes,
                                            output_bytes, config);
  const bool has_short_ctas = writes_codes && bits == 8 && !job.grouped &&
                              job.options.rounding == BQ_NEAREST && !job.recipe.square &&
                              ctas_per_sm > 1;
  const int taper = job.quantized_count == 1 ? BQ_ONE_DIRECTION_TAPER : BQ_PAIR_TAPER;
  size_grid(estimate_tiles(job), ctas_per_sm * card.multiprocessors, has_short_ctas ? 0 : taper,
            config);
  // Only for a group is the previous kernel known to be ours: its set-up or its amax pass.
  config.use_pdl = job.grouped && card.has_tma;

  config.tma_loads = writes_codes ? resolved.plan.tma_load == BQ_SWITCH_ON : resolved.amax_tma_load;
  for (int input = 0; config.tma_loads && input < tma_inputs.count; input++) {
    const bq_matrix &matrix = tma_inputs.list[input];
    BQ_TRY(make_tensor_map(&arguments.input_maps[input], matrix.data, bq_dtype_bytes(x.dtype),
                           x.rows, x.cols, matrix.pitch, kBoxRows, 128));
  }
  config.band = 1;
  for (int output = 0; writes_codes && output < job.quantized_count; output++) {
    const bq_quantized &q = job.quantized[output];
    if (q.direction == BQ_TRANSPOSE) config.band = BQ_TRANSPOSED_CODES_BAND;
    config.tma_stores[output] = resolved.tma_stores[output];
    if (config.tma_stores[output])
      BQ_TRY(make_code_map(job, output, bits, &arguments.code_maps[output]));
    config.prefetches_scales[output] = has_line_major_scales(q);
  }
  if (config.band > 1 && job.quantized_count == 2 && !job.grouped) config.band = BQ_PAIR_BAND;
  return BQ_OK;
}

bq_status quantize_tiles(const bq_context &context, const bq_cast_job &job,
                         const bq_resolved_plan &resolved) {
  TileArguments arguments(job);
  BQ_TRY(configure_tiles(card(context.device), resolved, true, {1, {job.x}}, arguments));
  return with_dtype(job.x.dtype, [&](auto dtype) {
    return launch_quantize_tiles<decltype(dtype)::value>(context, arguments);
  });
}

}  // namespace bq
