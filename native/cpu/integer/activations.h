// Quantizing a row of x into the lines of integer.h. Include a vocabulary first.
#pragma once

#include "cpu/integer/integer.h"
#include "cpu/matmul/int4/load_group.h"

// Groups are taken several at a time, so that the latencies of their divisions overlap.
enum { RUN_GROUPS = 8, RUN_COLS = RUN_GROUPS * BQ_X_GROUP, HALF_GROUP = BQ_X_GROUP / 2 };

// A 16-bit code is at most 127 * 257, the largest that two signed bytes give.
BQ_INLINE int32_t largest_code(int planes) { return planes == 1 ? 127 : 127 * 257; }

BQ_INLINE int32_t high_byte(int32_t code) { return (code + 128) >> 8; }

BQ_INLINE void put_evens_first(uint8_t *bytes, int count) {
  uint8_t order[VECTOR_BYTES];
  BQ_UNROLL for (int i = 0; i < VECTOR_BYTES; i++) order[i] = (i & 8) | (i & 3) << 1 | (i & 4) >> 2;
  for (int i = 0; i < count; i += VECTOR_BYTES)
    store_lanes(bytes + i, shuffle_bytes(load_lanes(bytes + i), load_lanes(order)));
}

static void quantize_row(const bq_integer_block *b, int row) {
  const int32_t limit = largest_code(b->planes);
  const bool has_halves = b->form == BQ_NVFP4_CODES;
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
        lines[plane][i] = (uint8_t)(plane ? high_byte(codes[i]) : codes[i]);
      put_evens_first(lines[plane], RUN_COLS);
    }
    for (int g = 0; g < bq_min(RUN_GROUPS, b->groups - first); g++) {
      const int32_t *group = codes + g * BQ_X_GROUP;
      int32_t whole = 0, second = 0;  // The second part is NVFP4's half, or MXFP4's plane.
      ROLLED for (int i = 0; i < HALF_GROUP; i++) {
        const int32_t early = group[i], late = group[HALF_GROUP + i];
        whole += early + late;
        second += has_halves ? late : high_byte(early) + high_byte(late);
      }
      if ((g * BQ_X_GROUP & ((1 << b->panels->block_shift) - 1)) == 0) sum = 0;
      sum += (float)whole * scales[g];
      const int32_t rest = whole - second * (has_halves ? 1 : 256);
      b->terms[(first + g) * b->rows + row] =
          (bq_group_terms){scales[g], sum, {-BQ_FP4_BIAS * rest, -BQ_FP4_BIAS * second}};
      uint8_t *to = bq_group_codes(b, b->planes, first + g, row);
      for (int plane = 0; plane < b->planes; plane++)
        memcpy(to + plane * BQ_X_GROUP, lines[plane] + g * BQ_X_GROUP, BQ_X_GROUP);
    }
  }
}
