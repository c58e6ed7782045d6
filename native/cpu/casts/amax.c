// The largest magnitude of a matrix, or of each member of a group.
#include <stdatomic.h>

#include "core/status.h"
#include "cpu/casts/regions.h"
#include "cpu/casts/table_rows.h"

// Floats without a sign order as their bits do.
static void raise_to(float *amax, uint32_t bits) {
  _Atomic uint32_t *shared = (_Atomic uint32_t *)amax;
  for (uint32_t seen = *shared; seen < bits;) {
    if (atomic_compare_exchange_weak(shared, &seen, bits)) return;
  }
}

static void measure_region(const bq_region *region) {
  const bq_job *job = region->plan->job;
  const bool wanted[2] = {job->amax || bq_measures(job, 0), bq_measures(job, 1)};
  const bool alike = wanted[0] && !job->sides[0].hadamard && !job->sides[1].hadamard;
  bq_scratch scratch;
  uint32_t largest[2] = {0, 0};
  for (bq_walk walk = bq_start_walk(region); walk.area.rows; bq_advance(&walk)) {
    bq_ahead ahead = walk.ahead;
    for (int side = 0; side < (alike ? 1 : 2); side++) {
      if (!wanted[side]) continue;
      const bq_tile tile = bq_read_tile(&walk, &job->sides[side], &scratch, &ahead);
      largest[side] = (uint32_t)bq_max(largest[side], region->plan->tiles->amax(&tile, ahead));
    }
  }
  for (int side = 0; side < 2; side++) {
    raise_to(bq_measured_amax(job, region->member, side), largest[alike ? 0 : side]);
  }
}

static void measure_members(const bq_region_plan *plan) {
  memset(bq_measured_amax(plan->job, 0, 0), 0, (size_t)plan->members * 2 * sizeof(float));
  bq_for_each_region(plan, measure_region);
}

void bq_measure_if_needed(const bq_region_plan *plan) {
  if (plan->members && (bq_measures(plan->job, 0) || bq_measures(plan->job, 1))) {
    measure_members(plan);
  }
}

bq_status bq_cpu_amax(const bq_kernel *kernel, const bq_context *context, const void *given) {
  float measured[2];
  bq_job job = *(const bq_job *)given;
  job.options.workspace = measured;
  bq_region_plan plan;
  BQ_TRY(bq_make_plan(&plan, &job, kernel->detail, NULL, context->threads));
  measure_members(&plan);
  BQ_WRITE(job.amax, measured[0]);
  return BQ_OK;
}
