// What an instruction set provides for expressions and transposes: functions on a rectangle.
#pragma once

#include "../../fusion_jobs.h"
#include "../casts/tiles.h"

enum {
  BQ_ARENA_FLOATS = 8192,
  BQ_LARGEST_BATCH = 512,
  BQ_SUMS_WIDTH = BQ_TALL_TILE_WIDTH,
  BQ_TURNED_BYTES = 512,              // at most, in one row of a transposed tile
  BQ_TURN_AHEAD = 3 * BQ_CACHE_LINE,  // how far along its source rows a transpose prefetches
};

// An instruction whose operands and result are offsets in the arena. An input's `a` is its index.
typedef struct bq_step {
  uint16_t opcode, to, a, b, c;
} bq_step;

// A program as a CPU runs it: each step on a whole batch of elements, so that choosing the step
// costs little. The arena holds a batch for each value that is still needed.
typedef struct bq_routine {
  int32_t batch;  // elements; a power of two, from 64
  int32_t arena_floats;
  int32_t step_count;
  int32_t fixed_count;
  uint16_t result;
  bq_step steps[BQ_MAX_INSTRUCTIONS];
  // Constants and scalars, whose batches are filled once.
  uint16_t fixed_at[BQ_MAX_INSTRUCTIONS];
  float fixed[BQ_MAX_INSTRUCTIONS];
} bq_routine;

typedef struct bq_arena {
  _Alignas(BQ_CACHE_LINE) float values[BQ_ARENA_FLOATS];
} bq_arena;

void bq_make_routine(const bq_program *program, const float *scalars, bq_routine *routine);
void bq_fill_arena(const bq_routine *routine, bq_arena *arena);

// An input's part of a rectangle. All distances are in bytes.
typedef struct bq_window {
  const uint8_t *data;
  int64_t down;
  int64_t across;
  int64_t ahead;  // to the elements to prefetch, which need not exist
  int32_t dtype;
} bq_window;

typedef struct bq_evaluation {
  const bq_routine *routine;
  bq_arena *arena;  // filled
  bq_window inputs[BQ_MAX_INPUTS];
  int32_t input_count;
  int32_t dtype;
  int64_t rows;
  int64_t cols;
  bq_view to;
  // If not null, row i is added, unrounded, to row (first_sum + i) % BQ_DBIAS_PARTIALS.
  float (*sums)[BQ_SUMS_WIDTH];
  int64_t first_sum;
} bq_evaluation;

typedef struct bq_fusion_functions {
  void (*evaluate)(const bq_evaluation *evaluation);
  // Each column of `from` becomes a row of `to`, of up to BQ_TURNED_BYTES. With `streams`, whole
  // cache lines are written past the caches, as in bq_tile_functions.
  void (*turn)(const bq_window *from, bq_view to, int32_t element_bytes, int64_t rows, int64_t cols,
               bool streams);
  const bq_tile_functions *casts;
} bq_fusion_functions;

#define BQ_DECLARE_FUSION(isa, ...) extern const bq_fusion_functions bq_fusion_##isa;
BQ_ISAS(BQ_DECLARE_FUSION)
