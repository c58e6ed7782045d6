// The root of every fused kernel, which turns the macros of jit/codegen.c into a kernel. Only NVRTC
// compiles this file, and the library embeds what it includes.
#pragma once

#include "gpu/common/math.cuh"
#include "gpu/plan/config.h"

// This header is written in the lanes that math.cuh defines.
#include "math/expression.h"

namespace bq {

constexpr bq_plan kPlan = BQ_PLAN;

struct Expression {
  static constexpr bool kIsCopy = false, kWholeRuns = BQ_WHOLE_RUNS;
  static constexpr bool kWritesResult = BQ_WRITES_RESULT, kWritesDbias = BQ_WRITES_DBIAS;
  static constexpr int kInputs = BQ_INPUT_COUNT, kRank = BQ_RANK, kSameRows = BQ_SAME_ROWS;
  static constexpr int kDtype = BQ_DTYPE, kElementBytes = kDtype == BQ_FLOAT32 ? 4 : 2;
  static constexpr int kChunks = kPlan.chunks_per_thread;

  static constexpr int dtype(int input) {
    constexpr int kDtypes[] = BQ_DTYPES;
    return kDtypes[input];
  }
  static constexpr int bytes(int input) { return dtype(input) == BQ_FLOAT32 ? 4 : 2; }
  static constexpr int access(int input) {
    constexpr int kAccesses[] = BQ_ACCESSES;
    return kAccesses[input];
  }
  static BQ_DEVICE float evaluate(const float *inputs, const float *scalars) { BQ_PROGRAM }
};

}  // namespace bq

#define BQ_KERNEL(Arguments, ...)                           \
  extern "C" __global__ void __launch_bounds__(__VA_ARGS__) \
      fused(const __grid_constant__ Arguments arguments)

using namespace bq;

#if BQ_TRAVERSAL == BQ_TRANSPOSE_TILES

#include "gpu/fusion/transpose.cuh"
BQ_KERNEL(TransposeArguments, kPlan.threads) { transpose_tile<Expression>(arguments); }

#elif BQ_TRAVERSAL == BQ_TRANSPOSE_GATHER

#include "gpu/fusion/transpose.cuh"
BQ_KERNEL(TransposeArguments, kPlan.threads) { gather<Expression>(arguments); }

#else

#include "gpu/fusion/prologue.cuh"

constexpr int kDtype = Expression::kDtype;

constexpr bool is_jit_recipe(const bq_recipe &a) {
  constexpr bq_recipe b = BQ_JIT_RECIPE;
  return a.element == b.element && a.block == b.block && a.scale_rule == b.scale_rule &&
         a.square == b.square && a.tensor_rule == b.tensor_rule && a.apply == b.apply &&
         a.min_scale == b.min_scale && a.zero_scale == b.zero_scale && a.ties == b.ties &&
         a.zero_sign == b.zero_sign && a.work_dtype == b.work_dtype &&
         a.non_finite == b.non_finite && a.candidates == b.candidates && a.norm == b.norm &&
         a.bound == b.bound && a.per_line == b.per_line;
}
static_assert(sizeof(bq_recipe) == 17 * 4, "is_jit_recipe compares every field");

// The encoder has shortcuts for its presets.
#define BQ_MATCH(name, fields) is_jit_recipe(fields) ? name:
constexpr int kPreset = BQ_PRESETS(BQ_MATCH) kAnyRecipe;

#if BQ_TRAVERSAL == BQ_QUANTIZE_ROWS

#include "gpu/casts/quantize/rows.cuh"
BQ_KERNEL(Fused<RowArguments>, BQ_ROW_THREADS) {
  const Prologue<Expression> prologue(arguments.prologue, arguments.base.job.x);
  quantize_runs<kDtype, kPreset, BQ_IS_STOCHASTIC, Expression::kChunks / 2>(arguments.base,
                                                                            prologue);
}

#elif BQ_TRAVERSAL == BQ_QUANTIZE_TILES

#include "gpu/casts/quantize/tiles.cuh"
BQ_KERNEL(Fused<TileArguments>, BQ_TILE_THREADS, tile_ctas_per_sm(kDtype)) {
  const Prologue<Expression> prologue(arguments.prologue, arguments.base.job.x);
  if (!may_use(BQ_USE_GROUPS)) __builtin_assume(!arguments.base.job.grouped);
  quantize_each_tile<kDtype, kPreset, BQ_IS_STOCHASTIC>(arguments.base, prologue);
}

#elif BQ_TRAVERSAL == BQ_AMAX_ROWS

#include "gpu/casts/amax/rows.cuh"
BQ_KERNEL(Fused<AmaxArguments>, BQ_ROW_THREADS) {
  const Prologue<Expression> prologue(arguments.prologue, arguments.base.x);
  amax_runs<kDtype, (Expression::kChunks + 1) / 2>(arguments.base, prologue);
}

#else

#include "gpu/casts/amax/tiles.cuh"
BQ_KERNEL(Fused<TileArguments>, BQ_TILE_THREADS, tile_ctas_per_sm(kDtype)) {
  const Prologue<Expression> prologue(arguments.prologue, arguments.base.job.x);
  amax_each_tile<kDtype>(arguments.base, prologue);
}

#endif
#endif
