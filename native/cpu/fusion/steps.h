// Runs a routine on rows of whole batches of adjacent elements.
// Include an instruction set's lanes first.
#pragma once

#include "cpu/casts/tiles/access.h"
#include "cpu/fusion/fusion_functions.h"
#include "math/expression.h"

// A batch stays in registers from step to step. With AVX2 it takes half of the 16 registers.
enum { VECTORS = BQ_LANES > 8 ? BQ_MAX_BATCH / BQ_LANES : 8, BATCH = VECTORS * BQ_LANES };

BQ_INLINE bq_f32 f32_load(const float *from) { return f32_from_bits(u32_load(from)); }
BQ_INLINE void f32_store(float *to, bq_f32 value) { u32_store(to, f32_bits(value)); }

// A step with the address of its code. Each piece of code ends in its own jump to the next, which a
// processor predicts much better than the one jump of a switch.
typedef struct linked_step {
  const void *code;
  int32_t b_moves;  // a mask on the column: all ones for an input, zero for a slot
  uint8_t b, c;
} linked_step;

// As in bq_clamp, the second operand of f32_min and f32_max wins if either is NaN.
BQ_INLINE bq_f32 operate(uint32_t opcode, bq_f32 a, bq_f32 b, bq_f32 c) {
  switch (opcode) {
    case BQ_STEP_LOAD: return b;
    case BQ_STEP_AT_MOST: return f32_min(b, a);
    case BQ_STEP_AT_LEAST: return f32_max(b, a);
    case BQ_STEP_RELU: return f32_max(f32_splat(0.0f), a) + 0.0f;  // -0 + 0 is +0
    default: return bq_operate(opcode, a, b, c);
  }
}

BQ_INLINE void operate_on_batch(uint32_t opcode, int32_t dtype, const bq_arena *arena,
                                const linked_step *step, int64_t col, bq_f32 *batch) {
  const bool has_b =
      opcode != BQ_STEP_RELU && (opcode >= BQ_STEP_LOAD || bq_operand_count(opcode) > 1);
  const bool has_c = bq_operand_count(opcode) > 2;
  const uint8_t *b =
      has_b ? arena->places[step->b] + (col & step->b_moves) * float_bytes(dtype) : NULL;
  const uint8_t *c =
      has_c ? arena->places[step->c] + (step->c < BQ_FIRST_SLOT ? 4 * col : 0) : NULL;
  EACH(i, VECTORS) {
    batch[i] = operate(opcode, batch[i], has_b ? load_values(dtype, b, i * BQ_LANES) : batch[i],
                       has_c ? load_values(BQ_FLOAT32, c, i * BQ_LANES) : batch[i]);
  }
}

// Returns where an input's row starts. It prefetches two rows ahead if rows are short and lie
// apart, since the hardware does not bring those to the L1 cache in time.
BQ_INLINE const uint8_t *start_row(const bq_window *input, int64_t row, int64_t cols) {
  const uint8_t *start = input->data + row * input->down;
  const int64_t bytes = cols * input->across;
  if (BQ_LANES == 1 || cols > BQ_TALL_TILE_WIDTH || input->down <= bytes) return start;
  for (int64_t at = 0; at < bytes; at += BQ_CACHE_LINE) {
    __builtin_prefetch((const void *)((uintptr_t)start + (uintptr_t)(2 * input->down + at)));
  }
  return start;
}

BQ_INLINE void prefetch_batch(const bq_evaluation *part, const bq_arena *arena, int index,
                              int64_t col, int64_t bytes) {
  const bq_window *input = &part->inputs[index];
  const int64_t distance = col * input->across + input->ahead + BQ_CACHE_LINE - 1;
  prefetch((bq_prefetch){(uintptr_t)arena->places[index], 0}, 0, distance, bytes);
}

// Stores the batch in a slot. It is a function of its own, since clang cannot unroll a loop that a
// computed jump enters.
BQ_INLINE void keep_batch(bq_arena *arena, const linked_step *step, const bq_f32 *batch) {
  EACH(i, VECTORS) f32_store(arena->slots[step->b - BQ_FIRST_SLOT] + i * BQ_LANES, batch[i]);
}

BQ_INLINE void store_batch(int32_t dtype, bool canonical, uint8_t *to, int64_t col,
                           const bq_f32 *batch) {
  EACH(i, VECTORS) store_values(dtype, canonical, to, col + i * BQ_LANES, batch[i]);
}

BQ_INLINE void add_batch(const bq_evaluation *part, int64_t row, int64_t col, const bq_f32 *batch) {
  float *sums = part->sums + (part->first_sum + row) % BQ_DBIAS_PARTIALS * BQ_SUMS_WIDTH + col;
  EACH(i, VECTORS) f32_store(sums + i * BQ_LANES, f32_load(sums + i * BQ_LANES) + batch[i]);
}

// Folds a batch into the running maxima. There are two chains, to halve the wait for each
// comparison.
BQ_INLINE void update_amax(float largest[2][BQ_LANES], const bq_f32 *batch) {
  bq_f32 chains[2] = {f32_load(largest[0]), f32_load(largest[1])};
  EACH(i, VECTORS) chains[i % 2] = f32_max(f32_abs(batch[i]), chains[i % 2]);
  EACH(i, 2) f32_store(largest[i], chains[i]);
}

// clang-format off
#define EACH_DTYPE(X, opcode) X(opcode, BQ_FLOAT32) X(opcode, BQ_BFLOAT16) X(opcode, BQ_FLOAT16)
#define EACH_OPERATION(X) \
  EACH_DTYPE(X, BQ_STEP_LOAD) EACH_DTYPE(X, BQ_OP_ADD) EACH_DTYPE(X, BQ_OP_SUBTRACT) \
  EACH_DTYPE(X, BQ_OP_MULTIPLY) X(BQ_OP_DIVIDE, BQ_FLOAT32) X(BQ_OP_MINIMUM, BQ_FLOAT32) \
  X(BQ_OP_MAXIMUM, BQ_FLOAT32) X(BQ_OP_LESS, BQ_FLOAT32) X(BQ_OP_LESS_EQUAL, BQ_FLOAT32) \
  X(BQ_OP_EQUAL, BQ_FLOAT32) X(BQ_OP_NOT_EQUAL, BQ_FLOAT32) X(BQ_OP_FMA, BQ_FLOAT32) \
  X(BQ_OP_WHERE, BQ_FLOAT32) X(BQ_OP_NEGATE, BQ_FLOAT32) X(BQ_OP_ABS, BQ_FLOAT32) \
  X(BQ_OP_TO_BFLOAT16, BQ_FLOAT32) X(BQ_OP_TO_FLOAT16, BQ_FLOAT32) X(BQ_OP_EXP, BQ_FLOAT32) \
  X(BQ_OP_TANH, BQ_FLOAT32) X(BQ_OP_SIGMOID, BQ_FLOAT32) X(BQ_STEP_AT_MOST, BQ_FLOAT32) \
  X(BQ_STEP_AT_LEAST, BQ_FLOAT32) X(BQ_STEP_RELU, BQ_FLOAT32)

#define ADDRESS(opcode, dtype) [opcode][dtype] = &&opcode##_##dtype,
#define OPERATION(opcode, dtype) \
  opcode##_##dtype: operate_on_batch(opcode, dtype, arena, step, col, batch); NEXT_STEP;
#define NEXT_STEP goto *(++step)->code
#define NEXT_BATCH if ((col += BATCH) == cols) continue; goto *(step = steps)->code

static void run_routine(const bq_evaluation *part) {
  static const void *const code[BQ_STEP_OPCODES][3] = {
      EACH_OPERATION(ADDRESS) [BQ_STEP_KEEP][BQ_FLOAT32] = &&keep};
  linked_step steps[BQ_MAX_STEPS + BQ_MAX_INPUTS + 2], *step = steps;
  for (int i = 0; i < part->routine->step_count; i++) {
    const bq_step s = part->routine->steps[i];
    *step++ = (linked_step){code[s.opcode][s.dtype], -(s.b < BQ_FIRST_SLOT), s.b, s.c};
  }
  for (uint8_t i = 0; i < part->input_count; i++) {
    if (!part->inputs[i].ahead) continue;
    const bool is_long = part->inputs[i].across == 4 && !part->inputs[i].shares_ahead;
    *step++ = (linked_step){is_long ? &&prefetch_long : &&prefetch_short, .b = i};
  }
  if (part->sums) step++->code = &&sum;
  step->code = part->amax                   ? &&measure
               : part->dtype == BQ_BFLOAT16 ? &&store_bfloat16
               : part->dtype == BQ_FLOAT16  ? &&store_float16
               : part->allows_any_nan       ? &&store_bits
                                            : &&store_float32;

  bq_arena *arena = part->arena;
  float largest[2][BQ_LANES] = {{0}};
  bq_f32 batch[VECTORS];
  EACH(i, VECTORS) batch[i] = f32_splat(0.0f);
  for (int64_t row = 0, cols = part->cols; row < part->rows; row++) {
    for (int i = 0; i < part->input_count; i++) {
      arena->places[i] = start_row(&part->inputs[i], row, cols);
    }
    uint8_t *to = bq_view_at(part->to, row, 0).data;
    int64_t col = 0;
    goto *(step = steps)->code;
    EACH_OPERATION(OPERATION)
    keep: keep_batch(arena, step, batch); NEXT_STEP;
    prefetch_short: prefetch_batch(part, arena, step->b, col, 2 * BATCH); NEXT_STEP;
    prefetch_long: prefetch_batch(part, arena, step->b, col, 4 * BATCH); NEXT_STEP;
    sum: add_batch(part, row, col, batch); NEXT_STEP;
    measure: update_amax(largest, batch); NEXT_BATCH;
    store_bfloat16: store_batch(BQ_BFLOAT16, true, to, col, batch); NEXT_BATCH;
    store_float16: store_batch(BQ_FLOAT16, true, to, col, batch); NEXT_BATCH;
    store_float32: store_batch(BQ_FLOAT32, true, to, col, batch); NEXT_BATCH;
    store_bits: store_batch(BQ_FLOAT32, false, to, col, batch); NEXT_BATCH;
  }
  for (int i = 0; part->amax && i < 2 * BQ_LANES; i++) {
    if (largest[i % 2][i / 2] > *part->amax) *part->amax = largest[i % 2][i / 2];
  }
}
// clang-format on
