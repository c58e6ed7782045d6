// The largest magnitude of a matrix, or of each member of a group.
#include <stdatomic.h>

#include "core/status.h"
#include "cpu/casts/regions.h"
#include "cpu/casts/table_rows.h"

// Raises a shared amax. Floats with a clear sign order as their bits do, so it compares integers.
static void atomic_max(float *amax, uint32_t bits) {
  _Atomic uint32_t *shared = (_Atomic uint32_t *)amax;
  for (uint32_t seen = *shared; seen < bits;) {
    if (atomic_compare_exchange_weak(shared, &seen, bits)) return;
  }
}

static void measure_region(const bq_region *region) {
  const bq_cast_job *job = region->split->job;
  const bool wanted[2] = {job->amax || bq_needs_amax(job, 0), bq_needs_amax(job, 1)};
  const bool alike = wanted[0] && !job->quantized[0].hadamard && !job->quantized[1].hadamard;
  bq_scratch scratch;
  uint32_t largest[2] = {0, 0};
  for (bq_walk walk = bq_start_walk(region); walk.area.rows; bq_advance(&walk)) {
    bq_prefetch ahead = walk.ahead;
    for (int output = 0; output < (alike ? 1 : 2); output++) {
      if (!wanted[output]) continue;
      const bq_tile tile = bq_read_tile(&walk, &job->quantized[output], &scratch, &ahead);
      largest[output] = (uint32_t)bq_max(largest[output], region->split->tiles->amax(&tile, ahead));
    }
  }
  for (int output = 0; output < 2; output++) {
    atomic_max(bq_measured_amax(job, region->member, output), largest[alike ? 0 : output]);
  }
}

static void measure_members(const bq_work_split *split) {
  memset(bq_measured_amax(split->job, 0, 0), 0, (size_t)split->members * 2 * sizeof(float));
  bq_for_each_region(split, measure_region);
}

void bq_measure_if_needed(const bq_work_split *split) {
  if (split->members && (bq_needs_amax(split->job, 0) || bq_needs_amax(split->job, 1))) {
    measure_members(split);
  }
}

bq_status bq_cpu_amax(const bq_call *call) {
  float measured[2];
  bq_cast_job job = *(const bq_cast_job *)call->job;
  job.options.workspace = measured;
  bq_work_split split;
  BQ_TRY(bq_split_work(&split, &job, call->kernel->detail, NULL, call->context.threads));
  measure_members(&split);
  BQ_WRITE(job.amax, measured[0]);
  return BQ_OK;
}
