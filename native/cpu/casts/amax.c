// The largest magnitude of a matrix, of each member of a group, or of each line.
#include <stdatomic.h>

#include "core/status.h"
#include "cpu/casts/non_finite.h"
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

// Raises the amax of a line. The caller's array need not be aligned, and then one thread runs.
static void raise_line(float *amaxes, int64_t line, uint32_t bits) {
  uint8_t *amax = (uint8_t *)amaxes + 4 * line;
  uint32_t seen;
  if ((uintptr_t)amax % 4 == 0) {
    atomic_max((float *)amax, bits);
  } else if (BQ_READ(seen, amax), seen < bits) {
    BQ_WRITE(amax, bits);
  }
}

static void measure_lines_of_tile(const bq_walk *walk, int output, bq_scratch *scratch) {
  const bq_work_split *split = walk->region->split;
  const bq_cast_job *job = split->job;
  const int64_t member = walk->region->member;
  float *amaxes = bq_line_amaxes(job, output, member, &split->table[member]);
  bq_prefetch ahead = walk->ahead;
  const bq_tile tile = bq_read_tile(walk, &job->quantized[output], scratch, &ahead);
  if (job->quantized[output].direction == BQ_ROW) {
    for (int32_t row = 0; row < tile.rows; row++, ahead.address += (uintptr_t)ahead.pitch) {
      const bq_tile line = {bq_view_at(tile.at, row, 0), tile.dtype, 1, tile.width};
      raise_line(amaxes, walk->area.top + row, split->tiles->amax(&line, ahead));
    }
    return;
  }
  // No tile is taller than the largest block, so each of its columns is one such block.
  const bq_blocking columns = {7, true};
  uint32_t maxima[BQ_TALL_TILE_WIDTH + BQ_BLOCKS_SLACK];
  if (!split->tiles->block_maxima(&tile, columns, maxima)) bq_skip_nan(&tile, columns, maxima);
  for (int64_t col = 0; col < walk->area.cols; col++)
    raise_line(amaxes, walk->area.left + col, maxima[col]);
}

static void measure_lines_of_region(const bq_region *region) {
  bq_scratch scratch;
  for (bq_walk walk = bq_start_walk(region); walk.area.rows; bq_advance(&walk)) {
    for (int output = 0; output < region->split->job->quantized_count; output++)
      measure_lines_of_tile(&walk, output, &scratch);
  }
}

static void measure_lines(bq_work_split split) {
  for (int output = 0; output < split.job->quantized_count; output++) {
    const bq_quantized *q = &split.job->quantized[output];
    const int64_t count = bq_entry_count(split.job, q->direction == BQ_ROW);
    if (count) memset((void *)q->tensor_scale, 0, (size_t)count * sizeof(float));
    if ((uintptr_t)q->tensor_scale % 4) split.threads = 1;
  }
  bq_for_each_region(&split, measure_lines_of_region);
}

void bq_measure_if_needed(const bq_work_split *split) {
  if (split->job->recipe.per_line) {
    measure_lines(*split);
  } else if (split->members && (bq_needs_amax(split->job, 0) || bq_needs_amax(split->job, 1))) {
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
