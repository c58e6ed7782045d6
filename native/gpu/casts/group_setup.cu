// The set-up launch of a grouped call, in which one CTA turns the sizes into the member table.
#include "gpu/casts/launchers.h"
#include "gpu/casts/tile/scheduler.cuh"
#include "gpu/common/math.cuh"

namespace bq {
namespace {

constexpr int kThreads = BQ_GROUP_SETUP_THREADS;

BQ_DEVICE bq_extents shuffle_up(bq_extents mine, int distance) {
  const auto fetch = [&](int64_t value) { return __shfl_up_sync(kFullMask, value, distance); };
  return {fetch(mine.input),
          fetch(mine.work),
          {fetch(mine.data_bytes[0]), fetch(mine.data_bytes[1])},
          {fetch(mine.scales_bytes[0]), fetch(mine.scales_bytes[1])}};
}

// Returns the sum over lower threads, and sets `totals` to the sum over all.
BQ_DEVICE bq_extents exclusive_scan(bq_extents mine, bq_extents &totals) {
  __shared__ bq_extents of_warps[kThreads / 32];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  for (int distance = 1; distance < 32; distance *= 2) {
    const bq_extents below = shuffle_up(mine, distance);
    if (lane >= distance) mine = bq_add_extents(mine, below);
  }
  if (lane == 31) of_warps[warp] = mine;
  __syncthreads();
  bq_extents before = shuffle_up(mine, 1);
  if (lane == 0) before = {};
  totals = {};
  for (int other = 0; other < kThreads / 32; other++) {
    if (other == warp) before = bq_add_extents(before, totals);
    totals = bq_add_extents(totals, of_warps[other]);
  }
  return before;
}

// Each thread takes a range of members. Sizes are read once, so that a caller who changes them
// meanwhile cannot get unchecked ones into the table.
__global__ void __launch_bounds__(kThreads)
    set_up_group_kernel(const __grid_constant__ bq_cast_job job) {
  ptx::pdl_launch_dependents();
  if (bq_is_noop(&job.options)) return;
  const int members = job.groups.members, per_thread = bq_ceil_div(members, kThreads);
  const int first = min(int(threadIdx.x) * per_thread, members),
            end = min(first + per_thread, members);
  bq_member *table = bq_member_table(&job);

  __shared__ int first_refusal;  // the member's index, then its status in the low byte
  if (threadIdx.x == 0) first_refusal = INT32_MAX;
  __syncthreads();
  bq_extents mine = {};
  for (int index = first; index < end; index++) {
    bq_member member;
    bq_extents taken;
    const bq_group_status status = bq_read_member(&job, index, &member, &taken);
    if (status != BQ_GROUP_OK) atomicMin(&first_refusal, index << 8 | status);
    taken.work = tiles_of(member.rows, member.cols);
    member.start = mine;
    table[index] = member;
    mine = bq_add_extents(mine, taken);
  }
  bq_extents totals;
  const bq_extents before = exclusive_scan(mine, totals);
  const int status =
      first_refusal != INT32_MAX ? first_refusal & 0xFF : bq_check_totals(&job, &totals);

  for (int index = first; index < end; index++) {
    bq_member member = table[index];
    member.start = bq_add_extents(member.start, before);
    if (status != BQ_GROUP_OK) member = {};
    table[index] = member;
    bq_write_member_outputs(&job, index, &member);
    *bq_measured_amax(&job, index, 0) = *bq_measured_amax(&job, index, 1) = 0.0f;
  }
  if (threadIdx.x == kThreads - 1) {
    bq_member last = {status == BQ_GROUP_OK ? totals : bq_extents{}, 0, 0};
    bq_write_member_outputs(&job, members, &last);
    last.rows = status;
    table[members] = last;
    if (job.groups.status) *job.groups.status = status;
  }
}

// One row of the grid's CTAs zeroes a buffer's end, in aligned chunks where it can.
BQ_DEVICE void zero_from(void *buffer, int64_t first, int64_t bytes) {
  char *const start = static_cast<char *>(buffer) + first;
  const int64_t thread = blockIdx.x * blockDim.x + threadIdx.x, threads = gridDim.x * blockDim.x;
  const int64_t count = bytes - first,
                head = bq_min(-reinterpret_cast<uintptr_t>(start) % 16, count);
  const int64_t chunks = (count - head) / 16, tail = head + 16 * chunks;
  for (int64_t i = thread; i < chunks; i += threads)
    reinterpret_cast<uint4 *>(start + head)[i] = {};
  if (thread < head) start[thread] = 0;
  if (tail + thread < count) start[tail + thread] = 0;
}

// blockIdx.y is the output.
__global__ void zero_spare_kernel(const __grid_constant__ bq_cast_job job) {
  if (bq_is_noop(&job.options)) return;
  const bq_quantized &q = job.quantized[blockIdx.y];
  const bq_extents &used = bq_member_table(&job)[job.groups.members].start;
  zero_from(q.data, used.data_bytes[blockIdx.y], q.data_bytes);
  zero_from(q.scales, used.scales_bytes[blockIdx.y], q.scales_bytes);
  if (sizes_were_refused(job) && job.recipe.tensor_rule != BQ_TENSOR_NONE && !job.recipe.per_line)
    zero_from(q.tensor_scale, 0, job.groups.members * sizeof(float));
}

}  // namespace

bq_status set_up_group(const bq_context &context, const bq_cast_job &job) {
  BQ_TRY(launch(set_up_group_kernel, context, 1, kThreads, job));
  if (!bq_zeroes_spare(&job)) return BQ_OK;
  const dim3 grid(card(context.device).multiprocessors, job.quantized_count);
  return launch(zero_spare_kernel, context, grid, BQ_ROW_THREADS, job);
}

}  // namespace bq
