// Quantizing a row of x into the order in which matmul_int4 reads it. Include a vocabulary first.
#pragma once

#include "cpu/caches.h"
#include "cpu/matmul/int4/int4.h"
#include "cpu/matmul/int4/load_group.h"

#ifndef STAGED_ROWS
#define STAGED_ROWS (MAX_SUMS / 2)
#endif

enum { ROW_STEP = BQ_STEP_CODES * 2 };  // the bytes of one row of x in one step

// How many of a block's remaining rows the next register tile takes. The last two share evenly,
// since a tile of one or two rows has too few sums to hide latency.
BQ_INLINE int tile_rows(int64_t remaining) {
  if (remaining <= STAGED_ROWS) return (int)remaining;
  return remaining < 2 * STAGED_ROWS - 2 ? (int)(remaining + 1) / 2 : STAGED_ROWS;
}

BQ_INLINE uint8_t *codes_of_rows(const bq_int4_job *job, const bq_activations *block, int64_t group,
                                 int64_t first_row) {
  return block->codes + (group * block->rows + first_row) * job->weights.group_size * 2;
}

static void quantize_row(const bq_int4_job *job, const bq_activations *block, int64_t row) {
  const int size = job->weights.group_size;
  int64_t first = 0;
  while (first + tile_rows(block->rows - first) <= row) first += tile_rows(block->rows - first);
  const int step_bytes = tile_rows(block->rows - first) * ROW_STEP;
  for (int64_t group = 0; group < job->groups; group++) {
    _Alignas(BQ_CACHE_LINE) float values[BQ_INT4_MAX_GROUP];
    _Alignas(BQ_CACHE_LINE) int16_t codes[BQ_INT4_MAX_GROUP];
    load_x(block->member->job, block->first_row + row, group * size, size, values);
    const float scale = finite_amax(values, size) / 32767.0f;
    const float divisor = divisor_for(scale);
    float group_sum = 0;
    if (job->recipe == BQ_I16_IREE) {
      for (int i = 0; i < size; i++)
        codes[i] = (int16_t)clamp((int32_t)(values[i] / divisor), INT16_MIN, INT16_MAX);
      for (int i = 0; i < size; i++) group_sum += values[i];
    } else {
      int32_t code_sum = 0;
      for (int i = 0; i < size; i++) {
        const int32_t code =
            clamp((int32_t)nearest_integer(values[i] / divisor), INT16_MIN, INT16_MAX);
        codes[i] = (int16_t)code;
        code_sum += code;
      }
      group_sum = (float)code_sum * scale;
    }
    uint8_t *to = codes_of_rows(job, block, group, first) + (row - first) * ROW_STEP;
    for (int i = 0; i < size; i += BQ_STEP_CODES, to += step_bytes) arrange_step(to, codes + i);
    const int64_t slot = group * block->rows + row;
    block->factors[2 * slot] = scale;
    block->factors[2 * slot + 1] = group_sum;
  }
}
