// Quantizing a row of x into the lines of integer.h. Include a vocabulary first.
#pragma once

#include "cpu/integer/integer.h"
#include "cpu/matmul/int4/load_group.h"

// Groups are taken several at a time, so that the latencies of their divisions overlap.
enum { RUN_GROUPS = 8, RUN_COLS = RUN_GROUPS * BQ_X_GROUP, HALF_GROUP = BQ_X_GROUP / 2 };

// A 16-bit code is at most 127 * 257, the largest that two signed bytes give.
BQ_INLINE int32_t largest_code(int planes) { return planes == 1 ? 127 : 127 * 257; }

BQ_INLINE void put_evens_first(uint8_t *bytes, int count) {
  uint8_t order[VECTOR_BYTES];
  BQ_UNROLL for (int i = 0; i < VECTOR_BYTES; i++) order[i] = (i & 8) | (i & 3) << 1 | (i & 4) >> 2;
  for (int i = 0; i < count; i += VECTOR_BYTES)
    store_lanes(bytes + i, shuffle_bytes(load_lanes(bytes + i), load_lanes(order)));
}

static void quantize_row(const bq_integer_block *b, int row) {
  const int32_t limit = largest_code(b->planes);
  float sum = 0;
  for (int64_t first = 0; first < b->groups; first += RUN_GROUPS) {
    float values[RUN_COLS], scales[RUN_GROUPS];
    int32_t codes[RUN_COLS];
    uint8_t lines[2][RUN_COLS];
    load_x(b->member->job, b->first_row + row, first * BQ_X_GROUP, RUN_COLS, values);
    for (int g = 0; g < RUN_GROUPS; g++)
      scales[g] = finite_amax(values + g * BQ_X_GROUP, BQ_X_GROUP) / (float)limit;
    for (int g = 0; g < RUN_GROUPS; g++) {
      const float divisor = divisor_for(scales[g]);
      for (int i = g * BQ_X_GROUP; i < (g + 1) * BQ_X_GROUP; i++)
        codes[i] = clamp((int32_t)nearest_integer(values[i] / divisor), -limit, limit);
    }
    for (int plane = 0; plane < b->planes; plane++) {
      for (int i = 0; i < RUN_COLS; i++)
        lines[plane][i] = (uint8_t)((codes[i] + 128 * plane) >> 8 * plane);
      put_evens_first(lines[plane], RUN_COLS);
    }
    for (int g = 0; g < bq_min(RUN_GROUPS, b->groups - first); g++) {
      int32_t low = 0, high = 0;
      ROLLED for (int i = 0; i < HALF_GROUP; i++) {
        low += codes[g * BQ_X_GROUP + i];
        high += codes[g * BQ_X_GROUP + HALF_GROUP + i];
      }
      if ((g * BQ_X_GROUP & ((1 << b->panels->block_shift) - 1)) == 0) sum = 0;
      sum += (float)(low + high) * scales[g];
      const int32_t first_sum = b->form == BQ_FP4_HALVES ? low : low + high;
      b->terms[(first + g) * b->rows + row] =
          (bq_group_terms){scales[g], sum, {-BQ_FP4_BIAS * first_sum, -BQ_FP4_BIAS * high}};
      uint8_t *to = bq_group_codes(b, b->planes, first + g, row);
      for (int plane = 0; plane < b->planes; plane++)
        memcpy(to + plane * BQ_X_GROUP, lines[plane] + g * BQ_X_GROUP, BQ_X_GROUP);
    }
  }
}
