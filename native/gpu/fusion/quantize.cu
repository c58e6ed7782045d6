// The launches of a fused quantization: the plain kernels' own, with a prologue, and then dbias.
#include "gpu/casts/amax/rows.cuh"
#include "gpu/casts/quantize/rows.cuh"
#include "gpu/casts/tile/launch.h"
#include "gpu/fusion/launchers.h"
#include "gpu/fusion/prologue.cuh"
#include "gpu/jit/kernel_cache.h"

namespace bq {
namespace {

static_assert(InputLayout<BQ_FLOAT16>::kBytes <= BQ_INPUT_TILE_BYTES(2) &&
                  InputLayout<BQ_FLOAT32>::kBytes <= BQ_INPUT_TILE_BYTES(4),
              "the planner counts on these bounds");

struct SumArguments {
  bq_cast_job job;
  const float *band_sums;
  float *dbias;
};

// A thread adds up one column of one member. The order is fixed, so only its loads overlap.
__global__ void __launch_bounds__(BQ_DBIAS_THREADS)
    sum_bands_kernel(const __grid_constant__ SumArguments arguments) {
  const bq_cast_job &job = arguments.job;
  if (bq_is_noop(&job.options) || sizes_were_refused(job)) return;
  const int64_t width = bq_dbias_width(&job),
                count = width * (job.grouped ? job.groups.members : 1);
  for (int64_t item = int64_t{blockIdx.x} * BQ_DBIAS_THREADS + threadIdx.x; item < count;
       item += int64_t{gridDim.x} * BQ_DBIAS_THREADS) {
    const int64_t index = item / width;
    const bq_member member = member_of(job, index);
    const float *next =
        arguments.band_sums + bq_first_band(&job, index, &member) * width + item % width;
    float sum = 0.0f;
    for (int64_t left = bq_ceil_div(member.rows, BQ_DBIAS_BAND); left > 0;
         left -= BQ_DBIAS_BANDS_IN_FLIGHT) {
      float sums[BQ_DBIAS_BANDS_IN_FLIGHT];
#pragma unroll
      for (int i = 0; i < BQ_DBIAS_BANDS_IN_FLIGHT; i++, next += width)
        sums[i] = i < left ? *next : 0.0f;
#pragma unroll
      for (const float of_band : sums) sum += of_band;
    }
    arguments.dbias[item] = sum;
  }
}

PrologueArguments prologue_of(const bq_fused_job &job) {
  const bq_sources &sources = job.sources;
  PrologueArguments prologue{};
  for (int axis = 1; axis < sources.rank - 1; axis++)
    prologue.by_size[axis] = FastDivmod(sources.shape[axis]);
  for (int input = 0; input < sources.input_count; input++) {
    const int bytes = bq_dtype_bytes(sources.inputs[input].dtype);
    prologue.ranges[input] = range_of(sources, input, bytes, sources.rank - 1);
    for (int axis = 0; axis < sources.rank - 1; axis++)
      prologue.strides[input][axis] = sources.inputs[input].strides[axis] * bytes;
  }
  prologue.by_pitch = FastDivmod(job.cast.x.pitch);
  memcpy(prologue.scalars, sources.scalars, sizeof sources.scalars);
  prologue.band_sums = job.band_sums;
  return prologue;
}

TmaInputs tma_inputs_of(const bq_fused_job &job, const bq_resolved_plan &resolved) {
  TmaInputs tma_inputs{};
  for (int input = 0; input < job.sources.input_count; input++) {
    if (resolved.access[input] != BQ_ACCESS_TMA) continue;
    const bq_input &given = job.sources.inputs[input];
    bq_matrix &matrix = tma_inputs.list[tma_inputs.count++] = job.cast.x;
    matrix.data = const_cast<void *>(given.data);
    matrix.pitch = given.strides[0] * bq_dtype_bytes(given.dtype);
  }
  return tma_inputs;
}

class FusedLauncher {
 public:
  FusedLauncher(const bq_context &context, const bq_fused_job &job,
                const bq_resolved_plan &resolved)
      : context_(context),
        resolved_(resolved),
        cast_(job.cast),
        prologue_(prologue_of(job)),
        tma_inputs_(tma_inputs_of(job, resolved)),
        has_dbias_(job.dbias) {}

  bq_status amax(void *kernel, float *const (&targets)[2]) const {
    if (bq_amax_needs_tiles(&cast_)) return through_tiles(kernel, targets);
    const Fused<AmaxArguments> arguments = {
        amax_arguments(cast_.x, cast_.options, targets[0], targets[1]), prologue_};
    const dim3 grid =
        amax_grid(context_, arguments.base, (resolved_.plan.chunks_per_thread + 1) / 2);
    return launch(as_kernel_of(arguments, kernel), context_, grid, BQ_ROW_THREADS, arguments);
  }

  bq_status quantize(void *kernel) const {
    if (resolved_.plan.kernel == BQ_PLAN_TILES) return through_tiles(kernel, nullptr);
    const Fused<RowArguments> arguments = {
        row_arguments(cast_, resolved_.plan.chunks_per_thread / 2), prologue_};
    return arguments.base.grid.launch(as_kernel_of(arguments, kernel), context_, arguments);
  }

 private:
  template <class Arguments>
  static auto as_kernel_of(const Arguments &, void *kernel) -> void (*)(Arguments) {
    return reinterpret_cast<void (*)(Arguments)>(kernel);
  }

  bq_status through_tiles(void *kernel, float *const *targets) const {
    Fused<TileArguments> arguments = {TileArguments(cast_), prologue_};
    if (targets) memcpy(arguments.base.amax_targets, targets, sizeof arguments.base.amax_targets);
    // Without TMA loads one stage is enough, and the barriers of dbias rely on there being only
    // one.
    const TileBudget budget = {tma_inputs_.count ? BQ_TILE_STAGES : 1,
                               tile_ctas_per_sm(cast_.x.dtype), has_dbias_ ? kPartialSumBytes : 0};
    BQ_TRY(configure_tiles(card(context_.device), resolved_, !targets, tma_inputs_, arguments.base,
                           budget));
    const TileConfig &config = arguments.base.config;
    return launch(as_kernel_of(arguments, kernel), context_, strided_grid(config.ctas),
                  BQ_TILE_THREADS, arguments, config.shared_bytes, config.use_pdl);
  }

  const bq_context &context_;
  const bq_resolved_plan &resolved_;
  const bq_cast_job &cast_;
  const PrologueArguments prologue_;
  const TmaInputs tma_inputs_;
  const bool has_dbias_;
};

}  // namespace

bq_status run_quantize_fused(const bq_call *call) {
  const bq_context &context = call->context;
  const bq_fused_job &job = *static_cast<const bq_fused_job *>(call->job);
  const bq_resolved_plan &resolved = plan_of(call);
  // Load both kernels before any launch, so that nothing has been written if either fails to
  // compile.
  void *kernels[2] = {};
  for (int is_amax_pass = 0; is_amax_pass < 2; is_amax_pass++) {
    bq_variant variant;
    if (bq_quantize_variant(&job, &resolved, is_amax_pass, &variant))
      BQ_TRY(load_kernel(context.device, variant, &kernels[is_amax_pass]));
  }
  if (call->prepares) return BQ_OK;

  const FusedLauncher fused(context, job, resolved);
  float *targets[2];
  BQ_TRY(set_up_cast(context, job.cast, targets));
  if (kernels[1]) BQ_TRY(fused.amax(kernels[1], targets));
  BQ_TRY(fused.quantize(kernels[0]));
  if (!job.dbias) return BQ_OK;
  const int64_t sums = bq_dbias_width(&job.cast) * (job.cast.grouped ? job.cast.groups.members : 1);
  return launch(sum_bands_kernel, context, strided_grid(bq_ceil_div(sums, BQ_DBIAS_THREADS)),
                BQ_DBIAS_THREADS, SumArguments{job.cast, job.band_sums, job.dbias});
}

}  // namespace bq
