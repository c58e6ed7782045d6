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

}  // namespace

bq_status set_up_group(const bq_context &context, const bq_cast_job &job) {
  return launch(set_up_group_kernel, context, 1, kThreads, job);
}

}  // namespace bq
