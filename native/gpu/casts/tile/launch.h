// Planning and launching the kernels that work through the ring of tiles.
#pragma once

#include <atomic>

#include "gpu/casts/launchers.h"
#include "gpu/casts/tile/smem_layout.cuh"

namespace bq {

constexpr int kControlBytes = whole_periods(sizeof(TileControl));

// What a kernel allows, and the static shared memory that it has besides its TileControl.
struct TileBudget {
  int stages = TileTuning::kStages;
  int blocks = TileTuning::kBlocksPerMultiprocessor;
  int other_bytes = 0;
};

// The matrices of x's shape and element size that each stage has a tile of.
struct StagedMatrices {
  int count;
  bq_matrix list[BQ_MOST_STAGED];
};

// Fills in the plan and the tensor maps. A kernel that only measures has no codes to write.
void plan_tiles(const Card &card, TileMode mode, bool writes_codes, const StagedMatrices &staged,
                TileArguments &arguments, TileBudget budget = {});

template <void (*kKernel)(TileArguments)>
bq_status launch_tiles(const bq_context &context, const TileArguments &arguments) {
  static std::atomic<bool> may_use_all_shared_memory[kMaxDevices];
  if (!may_use_all_shared_memory[context.device]) {
    const int most = card(context.device).shared_per_block - kControlBytes;
    BQ_TRY(checked(cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, most),
                   "reserving shared memory"));
    may_use_all_shared_memory[context.device] = true;
  }
  const TilePlan &plan = arguments.plan;
  return launch(kKernel, context, strided_grid(plan.blocks), TileTuning::kThreads, arguments,
                plan.shared_bytes, plan.starts_early);
}

template <int kDtype>
bq_status launch_quantize_tiles(const bq_context &context, const TileArguments &arguments);

}  // namespace bq
