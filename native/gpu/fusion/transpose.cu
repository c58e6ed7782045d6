#include "gpu/fusion/launchers.h"
#include "gpu/fusion/transpose.cuh"
#include "gpu/jit/kernel_cache.h"
#include "gpu/runtime/launch.h"
#include "gpu/runtime/tensor_map.h"

namespace bq {
namespace {

using Kernel = void (*)(TransposeArguments);

template <int kBytes, int kAccess>
__global__ void __launch_bounds__(BQ_MAX_TRANSPOSE_THREADS(kBytes), kBytes <= 2 ? 3 : 2)
    transpose_tiles_kernel(const __grid_constant__ TransposeArguments arguments) {
  transpose_tile<Copy<kBytes, kAccess>>(arguments);
}

template <int kBytes, int kAccess>
__global__ void __launch_bounds__(BQ_MAX_TRANSPOSE_THREADS(kBytes))
    gather_kernel(const __grid_constant__ TransposeArguments arguments) {
  gather<Copy<kBytes, kAccess>>(arguments);
}

// Picks a plain transpose's kernel. The strided ones serve a broadcast too, with a step of zero.
template <int kBytes>
Kernel plain_kernel(bool tiled, int access) {
  switch (access) {
    case BQ_ACCESS_TMA: return transpose_tiles_kernel<kBytes, BQ_ACCESS_TMA>;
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

bq_status find_kernel(int device, const bq_transpose_job &job, const bq_resolved_plan &resolved,
                      Kernel *kernel) {
  if (job.program) {
    bq_variant variant;
    bq_transpose_variant(&job, &resolved, &variant);
    return load_kernel(device, variant, kernel);
  }
  constexpr decltype(&plain_kernel<1>) kBySize[] = {plain_kernel<1>, plain_kernel<2>,
                                                    plain_kernel<4>, plain_kernel<8>};
  *kernel = kBySize[__builtin_ctz(job.element_bytes)](resolved.plan.kernel == BQ_PLAN_TILES,
                                                      resolved.access[0]);
  if (resolved.shared_bytes + kSwizzlePeriod <= 48 << 10) return BQ_OK;
  return check_cuda(cudaFuncSetAttribute(*kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                         card(device).shared_per_block - kSwizzlePeriod),
                    "reserving shared memory");
}

// Fills in the strides with the axes in the kernel's order, and writes the axes' sizes to `sizes`.
void describe_axes(const bq_transpose_job &job, const bq_resolved_plan &resolved, int64_t *sizes,
                   TransposeArguments &arguments) {
  const bq_sources &sources = job.sources;
  arguments.axes = sources.rank;
  arguments.output = static_cast<char *>(job.out);
  memcpy(arguments.scalars, sources.scalars, sizeof sources.scalars);
  for (int position = 0; position < sources.rank; position++) {
    const int axis = resolved.axes[position];
    sizes[position] = sources.shape[axis];
    arguments.by_size[position] = FastDivmod(sizes[position]);
    arguments.output_strides[position] = job.element_bytes;
    for (int inner = axis + 1; inner < sources.rank; inner++)
      arguments.output_strides[position] *= sources.shape[inner];
    for (int input = 0; input < sources.input_count; input++) {
      arguments.strides[input][position] =
          sources.inputs[input].strides[axis] * bq_input_bytes(&job, input);
    }
  }
  for (int input = 0; input < sources.input_count; input++) {
    arguments.ranges[input] =
        range_of(sources, input, bq_input_bytes(&job, input), resolved.axes[0]);
  }
  arguments.cols = sizes[0];
  arguments.rows = sizes[1];
}

// Makes a tensor map of five axes. `swaps` exchanges the first two, as the output needs.
bq_status make_map(CUtensorMap *map, const void *data, const int64_t *sizes, const int64_t *strides,
                   bool swaps, int box_rows) {
  int64_t map_sizes[5], pitches[5];
  for (int i = 0; i < 5; i++) {
    const int axis = swaps && i < 2 ? 1 - i : i;
    map_sizes[i] = sizes[axis];
    pitches[i] = i && sizes[axis] == 1 ? 16 : strides[axis];
  }
  return make_tensor_map_5d(map, data, map_sizes, pitches, box_rows);
}

bq_status describe_tiles(const bq_transpose_job &job, const bq_resolved_plan &resolved,
                         const int64_t *sizes, TransposeArguments &arguments) {
  const bq_plan &plan = resolved.plan;
  const int square_side = 128 / job.element_bytes;
  const int64_t down = bq_ceil_div(sizes[1], plan.tile_rows),
                across = bq_ceil_div(sizes[0], plan.tile_cols);
  arguments.aligned_store = is_aligned(job.out, sizes[1] * job.element_bytes, 16);
  const int64_t band = bq_min(BQ_TRANSPOSE_BAND, down);
  arguments.items = job.sources.elements / (sizes[0] * sizes[1]) * down * across;
  arguments.band = band;
  arguments.whole_bands = down / band;
  arguments.by_tiles = FastDivmod(down * across);
  arguments.by_tiles_in_band = FastDivmod(band * across);
  arguments.by_band = FastDivmod(band);
  arguments.by_last_band = FastDivmod(down % band);
  arguments.down_shift = __builtin_ctz(plan.tile_rows / square_side);
  arguments.across_shift = __builtin_ctz(plan.tile_cols / square_side);
  arguments.tma_store = plan.tma_store == BQ_SWITCH_ON;
  for (int input = 0; input < job.sources.input_count; input++) {
    if (resolved.access[input] != BQ_ACCESS_TMA) continue;
    BQ_TRY(make_map(&arguments.input_maps[input], arguments.ranges[input].begin, sizes,
                    arguments.strides[input], false, plan.tile_rows));
  }
  return arguments.tma_store ? make_map(&arguments.output_map, job.out, sizes,
                                        arguments.output_strides, true, square_side)
                             : BQ_OK;
}

}  // namespace

bq_status run_transpose(const bq_call *call) {
  const bq_context &context = call->context;
  const bq_transpose_job &job = *static_cast<const bq_transpose_job *>(call->job);
  const bq_resolved_plan &resolved = *static_cast<const bq_resolved_plan *>(call->plan);
  if (!job.sources.elements) return BQ_OK;
  Kernel kernel;
  BQ_TRY(find_kernel(context.device, job, resolved, &kernel));
  if (call->prepares) return BQ_OK;

  const int threads = resolved.plan.threads;
  TransposeArguments arguments{};
  int64_t sizes[BQ_MAX_AXES] = {1, 1, 1, 1, 1, 1};
  describe_axes(job, resolved, sizes, arguments);
  if (resolved.plan.kernel == BQ_PLAN_GATHER) {
    const int64_t chunks = bq_ceil_div(sizes[0] * job.element_bytes, 16);
    arguments.by_size[0] = FastDivmod(chunks);
    arguments.items = job.sources.elements / sizes[0] * chunks;
    return launch(kernel, context,
                  strided_grid(bq_ceil_div(arguments.items, BQ_CHUNKS_IN_FLIGHT * threads)),
                  threads, arguments);
  }
  BQ_TRY(describe_tiles(job, resolved, sizes, arguments));
  const int64_t layers = bq_ceil_div(arguments.items, INT32_MAX);
  return launch(kernel, context, dim3(bq_ceil_div(arguments.items, layers), layers), threads,
                arguments, resolved.shared_bytes);
}

}  // namespace bq
