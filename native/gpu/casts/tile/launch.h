// Configuring and launching the kernels that work through the ring of tiles.
#pragma once

#include "gpu/casts/launchers.h"
#include "gpu/casts/tile/smem_layout.cuh"

namespace bq {

constexpr int kControlBytes = align_up_1024(sizeof(TileControl));

// The most stages and CTAs per SM that a kernel allows, and the static shared memory that it has
// besides its TileControl.
struct TileBudget {
  int stages = BQ_TILE_STAGES;
  int ctas = BQ_TILE_CTAS_PER_SM;
  int other_bytes = 0;
};

// The matrices of which each stage holds a tile. They have x's shape and element size.
struct TmaInputs {
  int count;
  bq_matrix list[BQ_MAX_TMA_INPUTS];
};

// Fills in the TileConfig and the tensor maps as the plan says. The amax pass writes no codes.
bq_status configure_tiles(const Card &card, const bq_resolved_plan &resolved, bool writes_codes,
                          const TmaInputs &tma_inputs, TileArguments &arguments,
                          TileBudget budget = {});

template <void (*kKernel)(TileArguments)>
bq_status launch_tiles(const bq_context &context, const TileArguments &arguments) {
  BQ_TRY(allow_all_shared_memory<kKernel>(context.device, kControlBytes));
  const TileConfig &config = arguments.config;
  return launch(kKernel, context, strided_grid(config.ctas), BQ_TILE_THREADS, arguments,
                config.shared_bytes, config.use_pdl);
}

template <int kDtype>
bq_status launch_quantize_tiles(const bq_context &context, const TileArguments &arguments);

}  // namespace bq
