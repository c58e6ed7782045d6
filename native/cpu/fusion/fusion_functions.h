// What an instruction set provides for expressions and transposes: functions on a rectangle.
#pragma once

#include "core/fusion_jobs.h"
#include "cpu/casts/tile_functions.h"

enum {
  BQ_MAX_BATCH = 64,  // elements that an expression is evaluated on at once
  BQ_SUMS_WIDTH = BQ_TALL_TILE_WIDTH,
  // This bounds one row of a transposed tile. An odd number of cache lines spreads the rows over
  // the cache's sets.
  BQ_TRANSPOSED_ROW_BYTES = 9 * BQ_CACHE_LINE,
};

// Where a step finds a value, or leaves one: an input by its index, or a slot of the arena.
enum { BQ_FIRST_SLOT = BQ_MAX_INPUTS, BQ_PLACES = BQ_FIRST_SLOT + BQ_MAX_INSTRUCTIONS };

// Steps have these opcodes besides a program's operations.
enum {
  BQ_STEP_LOAD = BQ_OP_SIGMOID + 1,  // loads b into the registers
  BQ_STEP_KEEP,                      // stores the registers in b
  BQ_STEP_AT_MOST,                   // a minimum whose b is neither zero nor NaN
  BQ_STEP_AT_LEAST,                  // likewise a maximum
  BQ_STEP_RELU,                      // a maximum whose b is +0
  BQ_STEP_OPCODES,
  BQ_MAX_STEPS = 3 * BQ_MAX_INSTRUCTIONS  // a load, an operation and a keep for each
};

// An operation on the batch in the registers, which is its first operand and takes its result.
typedef struct bq_step {
  uint8_t opcode;
  uint8_t b, c;   // indices of bq_arena.places
  uint8_t dtype;  // of b: float32, except in a load, a sum, a difference or a product
} bq_step;

// A program as a CPU runs it: all its steps on a batch, then on the next.
typedef struct bq_routine {
  int32_t step_count;
  int32_t fixed_count;
  bq_step steps[BQ_MAX_STEPS];
  float fixed[BQ_MAX_INSTRUCTIONS];  // constants and scalars, which fill the first slots
} bq_routine;

typedef struct bq_arena {
  _Alignas(BQ_CACHE_LINE) float slots[BQ_MAX_INSTRUCTIONS][BQ_MAX_BATCH];
  const uint8_t *places[BQ_PLACES];  // for an input, the start of its current row
} bq_arena;

void bq_make_routine(const bq_program *program, const bq_sources *sources, bq_routine *routine);
void bq_fill_arena(const bq_routine *routine, bq_arena *arena);

// An input's part of a rectangle. All distances are in bytes.
typedef struct bq_window {
  const uint8_t *data;
  int64_t down;
  int64_t across;
  int64_t ahead;  // to the elements to prefetch, which need not exist; 0 for none
  int32_t dtype;
  bool shares_ahead;  // a float32 input, of which only half is to be prefetched here
} bq_window;

typedef struct bq_evaluation {
  const bq_routine *routine;
  bq_arena *arena;  // set up by bq_fill_arena
  bq_window inputs[BQ_MAX_INPUTS];
  int32_t input_count;
  int32_t dtype;
  int64_t rows;
  int64_t cols;
  bq_view to;
  bool allows_any_nan;  // if false, NaN results are made canonical
  // Null, or rows of BQ_SUMS_WIDTH. Row i is added, unrounded, to the one numbered
  // (first_sum + i) % BQ_DBIAS_PARTIALS.
  float *sums;
  int64_t first_sum;
  // If not null, nothing is written or summed. Instead this is raised to the largest magnitude,
  // unrounded, skipping NaN.
  float *amax;
} bq_evaluation;

// Each column of `from` becomes a row of `to`, of up to BQ_TRANSPOSED_ROW_BYTES.
typedef struct bq_transpose_args {
  bq_window from;
  bq_view to;
  int32_t element_bytes;
  int64_t rows;
  int64_t cols;
  bq_prefetch ahead;  // a rectangle of this size to prefetch, unless its address is 0
  bool nontemporal;   // whole cache lines are written past the caches, as in bq_tile_functions
  // Whether the rows of `to` overlap those of the tile before, or after, by the length of a cache
  // line. Each tile then writes up to the line boundary in there, so that no line is shared.
  bool overlaps_before, overlaps_after;
} bq_transpose_args;

typedef struct bq_fusion_functions {
  void (*evaluate)(const bq_evaluation *evaluation);
  void (*transpose)(const bq_transpose_args *args);
  const bq_tile_functions *casts;
} bq_fusion_functions;

#define BQ_DECLARE_FUSION(isa, ...) extern const bq_fusion_functions bq_fusion_##isa;
BQ_ISAS(BQ_DECLARE_FUSION)
