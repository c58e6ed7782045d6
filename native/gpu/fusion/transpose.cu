#include "gpu/casts/launchers.h"
#include "gpu/fusion/transpose.cuh"
#include "gpu/jit/kernel_cache.h"

namespace bq {
namespace {

using Kernel = void (*)(TransposeArguments);

template <int kBytes, int kAccess>
__global__ void __launch_bounds__(BQ_MOST_THREADS(kBytes), kBytes <= 2 ? 3 : 2)
    transpose_tiles_kernel(const __grid_constant__ TransposeArguments arguments) {
  transpose_tile<Copy<kBytes, kAccess>>(arguments);
}

template <int kBytes, int kAccess>
__global__ void __launch_bounds__(BQ_MOST_THREADS(kBytes))
    gather_kernel(const __grid_constant__ TransposeArguments arguments) {
  gather<Copy<kBytes, kAccess>>(arguments);
}

// A step of zero broadcasts, so the strided kernels serve for that too.
template <int kBytes>
Kernel plain_kernel(bool tiled, int access) {
  switch (access) {
    case BQ_ACCESS_STAGED: return transpose_tiles_kernel<kBytes, BQ_ACCESS_STAGED>;
    case BQ_ACCESS_ALIGNED:
      return tiled ? transpose_tiles_kernel<kBytes, BQ_ACCESS_ALIGNED>
                   : gather_kernel<kBytes, BQ_ACCESS_ALIGNED>;
    case BQ_ACCESS_SHIFTED:
      return tiled ? transpose_tiles_kernel<kBytes, BQ_ACCESS_SHIFTED>
                   : gather_kernel<kBytes, BQ_ACCESS_SHIFTED>;
    default:
      return tiled ? transpose_tiles_kernel<kBytes, BQ_ACCESS_STRIDED>
                   : gather_kernel<kBytes, BQ_ACCESS_STRIDED>;
  }
}

bq_status find_kernel(int device, const bq_transpose_job &job, const bq_schedule &schedule,
                      Kernel *kernel) {
  if (job.program) {
    bq_variant variant;
    bq_transpose_variant(&job, &schedule, &variant);
    return load_kernel(device, variant, kernel);
  }
  constexpr decltype(&plain_kernel<1>) kBySize[] = {plain_kernel<1>, plain_kernel<2>,
                                                    plain_kernel<4>, plain_kernel<8>};
  *kernel = kBySize[__builtin_ctz(job.element_bytes)](schedule.plan.kernel == BQ_PLAN_TILES,
                                                      schedule.access[0]);
  if (schedule.shared_bytes + kSwizzlePeriod <= 48 << 10) return BQ_OK;
  return checked(cudaFuncSetAttribute(*kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                      card(device).shared_per_block - kSwizzlePeriod),
                 "reserving shared memory");
}

// Puts the axes in the kernel's order. `sizes` gets theirs.
void describe_axes(const bq_transpose_job &job, const bq_schedule &schedule, int64_t *sizes,
                   TransposeArguments &arguments) {
  const bq_sources &sources = job.sources;
  arguments.axes = sources.rank;
  arguments.output = static_cast<char *>(job.out);
  memcpy(arguments.scalars, sources.scalars, sizeof sources.scalars);
  for (int position = 0; position < sources.rank; position++) {
    const int axis = schedule.axes[position];
    sizes[position] = sources.shape[axis];
    arguments.by_size[position] = Divider(sizes[position]);
    arguments.output_strides[position] = job.element_bytes;
    for (int inner = axis + 1; inner < sources.rank; inner++)
      arguments.output_strides[position] *= sources.shape[inner];
    for (int input = 0; input < sources.input_count; input++) {
      arguments.strides[input][position] =
          sources.inputs[input].strides[axis] * bq_input_bytes(&job, input);
    }
  }
  for (int input = 0; input < sources.input_count; input++) {
    arguments.spans[input] = span_of(sources, input, bq_input_bytes(&job, input), schedule.axes[0]);
  }
  arguments.cols = sizes[0], arguments.rows = sizes[1];
}

// The output's map has its first two axes the other way round.
bq_status describe_map(CUtensorMap *map, const void *data, const int64_t *sizes,
                       const int64_t *strides, bool swaps, int box_rows) {
  int64_t map_sizes[5], pitches[5];
  for (int i = 0; i < 5; i++) {
    const int axis = swaps && i < 2 ? 1 - i : i;
    map_sizes[i] = sizes[axis];
    pitches[i] = i && sizes[axis] == 1 ? 16 : strides[axis];
  }
  return describe_axes_for_tma(map, data, map_sizes, pitches, box_rows);
}

bq_status describe_tiles(const bq_transpose_job &job, const bq_schedule &schedule,
                         const int64_t *sizes, TransposeArguments &arguments) {
  const bq_plan &plan = schedule.plan;
  const int side = 128 / job.element_bytes;
  const int64_t down = bq_ceil_div(sizes[1], plan.tile_rows),
                across = bq_ceil_div(sizes[0], plan.tile_cols);
  arguments.aligned_store = is_aligned(job.out, sizes[1] * job.element_bytes, 16);
  const int64_t band = bq_min(TransposeTuning::kBand, down);
  arguments.items = job.sources.elements / (sizes[0] * sizes[1]) * down * across;
  arguments.band = band, arguments.whole_bands = down / band;
  arguments.by_tiles = Divider(down * across), arguments.by_tiles_in_band = Divider(band * across);
  arguments.by_band = Divider(band), arguments.by_last_band = Divider(down % band);
  arguments.down_shift = __builtin_ctz(plan.tile_rows / side);
  arguments.across_shift = __builtin_ctz(plan.tile_cols / side);
  arguments.tma_store = plan.tma_store == BQ_SWITCH_ON;
  for (int input = 0; input < job.sources.input_count; input++) {
    if (schedule.access[input] != BQ_ACCESS_STAGED) continue;
    BQ_TRY(describe_map(&arguments.input_maps[input], arguments.spans[input].begin, sizes,
                        arguments.strides[input], false, plan.tile_rows));
  }
  return arguments.tma_store ? describe_map(&arguments.output_map, job.out, sizes,
                                            arguments.output_strides, true, side)
                             : BQ_OK;
}

}  // namespace

bq_status transpose(const bq_context &context, const bq_transpose_job &job, const bq_plan *wanted) {
  const bq_card described = description_of(context.device);
  bq_schedule schedule;
  BQ_TRY(bq_schedule_transpose(&described, &job, wanted, &schedule));
  if (!job.sources.elements) return BQ_OK;
  Kernel kernel;
  BQ_TRY(find_kernel(context.device, job, schedule, &kernel));
  if (job.prepares) return BQ_OK;

  const int threads = schedule.plan.threads;
  TransposeArguments arguments{};
  int64_t sizes[BQ_MAX_AXES] = {1, 1, 1, 1, 1, 1};
  describe_axes(job, schedule, sizes, arguments);
  if (schedule.plan.kernel == BQ_PLAN_GATHER) {
    const int64_t chunks = bq_ceil_div(sizes[0] * job.element_bytes, 16);
    arguments.by_size[0] = Divider(chunks);
    arguments.items = job.sources.elements / sizes[0] * chunks;
    return launch(kernel, context,
                  strided_grid(bq_ceil_div(arguments.items, BQ_CHUNKS_IN_FLIGHT * threads)),
                  threads, arguments);
  }
  BQ_TRY(describe_tiles(job, schedule, sizes, arguments));
  const int64_t layers = bq_ceil_div(arguments.items, INT32_MAX);
  return launch(kernel, context, dim3(bq_ceil_div(arguments.items, layers), layers), threads,
                arguments, schedule.shared_bytes);
}

}  // namespace bq
