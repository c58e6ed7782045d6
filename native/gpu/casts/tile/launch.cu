#include "gpu/casts/tile/launch.h"

namespace bq {
namespace {

constexpr int kReservedPerBlock = 1024;  // of shared memory, by the system

// Gives up thread blocks, then stages, then the second output buffer, until the rest fits.
// Returns the thread blocks per multiprocessor.
int fit_shared_memory(const Card &card, TileBudget budget, int stage_bytes, int output_bytes,
                      TileConfig &plan) {
  const int most = card.shared_per_block - kControlBytes - budget.other_bytes;
  const auto bytes = [&] { return plan.stages * stage_bytes + plan.output_buffers * output_bytes; };
  while (bytes() > most && plan.stages > 1) plan.stages--;
  if (bytes() > most) plan.output_buffers = 1;
  plan.shared_bytes = bytes();
  const int fitting = card.shared_per_multiprocessor /
                      (bytes() + kControlBytes + budget.other_bytes + kReservedPerBlock);
  return bq_min(fitting, budget.blocks);
}

// With no resident count, each tile gets a block of its own.
void size_grid(int64_t tiles, int resident, int taper, TileConfig &plan) {
  constexpr int64_t kMaxBlocks = 1 << 28;
  tiles = bq_max(bq_min(tiles, kMaxBlocks), 1);
  plan.wave = resident ? bq_min(tiles, resident) : tiles;
  plan.taper = taper;
  plan.min_tiles = taper ? BQ_MIN_TILES_PER_CTA : BQ_TILES_PER_SHORT_CTA;
  for (int64_t left = tiles; left > 0; left -= plan.wave * plan.tiles_per_cta(left))
    plan.blocks += plan.wave;
}

bool describe_codes_for_tma(const bq_cast_job &job, int output, int bits, CUtensorMap *map) {
  const bq_quantized &q = job.quantized[output];
  const bool transposed = q.direction == BQ_TRANSPOSE;
  const int64_t rows = transposed ? job.x.cols : job.x.rows,
                count = transposed ? job.x.rows : job.x.cols;
  // FP6 rows do not fill a box, and TMA cannot clear a last byte's spare bits.
  if (job.grouped || bits == 6 || count * bits % 8) return false;
  const int64_t pitch = count * bits / 8;
  return make_tensor_map(map, q.data, 1, rows, pitch, pitch, kBoxRows,
                         OutputLayout(job.recipe, bits).pitch);
}

}  // namespace

void configure_tiles(const Card &card, TileMode mode, bool writes_codes,
                     const TmaInputs &tma_inputs, TileArguments &arguments, TileBudget budget) {
  const bq_cast_job &job = arguments.job;
  const bq_matrix &x = job.x;
  const int bits = arguments.format.bits;
  TileConfig &plan = arguments.plan;

  const bool persistent = mode != TileMode::kBlockPerTile;
  plan.stages = persistent ? budget.stages : 1;
  plan.output_buffers = 2;
  const int stage_bytes = bq_max(tma_inputs.count, 1) * with_dtype(x.dtype, [](auto dtype) {
                            return InputLayout<decltype(dtype)::value>::kBytes;
                          });
  const int resident = fit_shared_memory(
      card, budget, stage_bytes, writes_codes ? OutputLayout(job.recipe, bits).bytes() : 0, plan);
  const bool is_light = writes_codes && bits == 8 && !job.grouped &&
                        job.options.rounding == BQ_NEAREST && !job.recipe.square && resident > 1;
  const bool is_single = job.quantized_count == 1;
  const int taper = is_light ? 0 : is_single ? BQ_ONE_DIRECTION_TAPER : BQ_PAIR_TAPER;
  size_grid(estimate_tiles(job), persistent ? resident * card.multiprocessors : 0, taper, plan);
  // The launch before is then our own set-up or amax pass.
  plan.use_pdl = job.grouped && card.has_tma;

  const bool uses_tma = card.has_tma && mode != TileMode::kPersistent;
  const bool is_packed = job.grouped && job.groups.arrangement == BQ_PACKED;
  const bq_plan *wanted = job.options.plan;
  plan.tma_loads = uses_tma && !(wanted && wanted->tma_load == BQ_SWITCH_OFF) && !is_packed;
  for (int input = 0; input < tma_inputs.count && plan.tma_loads; input++) {
    const bq_matrix &matrix = tma_inputs.list[input];
    plan.tma_loads =
        make_tensor_map(&arguments.input_maps[input], matrix.data, bq_dtype_bytes(x.dtype), x.rows,
                        x.cols, matrix.pitch, kBoxRows, 128);
  }
  plan.band = 1;
  for (int output = 0; writes_codes && output < job.quantized_count; output++) {
    const bq_quantized &q = job.quantized[output];
    if (q.direction == BQ_TRANSPOSE) plan.band = BQ_TRANSPOSED_CODES_BAND;
    plan.tma_stores[output] =
        uses_tma && !(wanted && wanted->tma_store == BQ_SWITCH_OFF) &&
        describe_codes_for_tma(job, output, bits, &arguments.code_maps[output]);
    plan.prefetches_scales[output] = q.scale_layout == BQ_LAYOUT_LINEAR && q.direction != BQ_COL;
  }
  if (plan.band > 1 && job.quantized_count == 2 && !job.grouped) plan.band = BQ_PAIR_BAND;
}

bq_status quantize_tiles(const bq_context &context, const bq_cast_job &job, TileMode mode) {
  TileArguments arguments(job);
  configure_tiles(card(context.device), mode, true, {1, {job.x}}, arguments);
  return with_dtype(job.x.dtype, [&](auto dtype) {
    return launch_quantize_tiles<decltype(dtype)::value>(context, arguments);
  });
}

}  // namespace bq
