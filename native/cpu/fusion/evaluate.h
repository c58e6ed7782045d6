// Runs a routine over a rectangle, a batch at a time. Include an instruction set's lanes first.
#pragma once

#include "../../math/expression.h"
#include "turn.h"

// A batch's rows are padded to whole runs, and so never share a vector.
typedef struct batch {
  int64_t top, left, rows, cols;
  int64_t width;
} batch;

BQ_INLINE bq_f32 f32_load(const float *from) { return f32_from_bits(u32_load(from)); }
BQ_INLINE void f32_store(float *to, bq_f32 value) { u32_store(to, f32_bits(value)); }

// Elements that are not adjacent, or that do not fill a run.
BQ_INLINE void gather_run(int32_t dtype, const uint8_t *from, int64_t step, int64_t count,
                          float *to) {
  const int64_t bytes = float_bytes(dtype);
  uint8_t run[4 * BQ_RUN] = {0};
  for (int64_t i = 0; i < count; i++) memcpy(run + i * bytes, from + i * step, (size_t)bytes);
  EACH(i, BQ_RUN / BQ_LANES) f32_store(to + i * BQ_LANES, load_values(dtype, run, i * BQ_LANES));
}

BQ_INLINE void load_row(int32_t dtype, const uint8_t *from, int64_t step, int64_t ahead,
                        int64_t cols, float *to) {
  int64_t col = 0;
  if (step == 0) {
    gather_run(dtype, from, 0, 1, to);
    const bq_f32 repeated = f32_splat(to[0]);
    for (; col < bq_round_up(cols, BQ_RUN); col += BQ_LANES) f32_store(to + col, repeated);
  } else if (step == float_bytes(dtype)) {
    for (const int64_t line = BQ_CACHE_LINE / step; col + line <= cols; col += line) {
      prefetch((bq_ahead){(uintptr_t)from, 0}, 0, ahead + col * step + BQ_CACHE_LINE - 1, 1);
      EACH(i, BQ_CACHE_LINE / float_bytes(dtype) / BQ_LANES) {
        f32_store(to + col + i * BQ_LANES, load_values(dtype, from, col + i * BQ_LANES));
      }
    }
    for (; col + BQ_RUN <= cols; col += BQ_RUN) {
      EACH(i, BQ_RUN / BQ_LANES) {
        f32_store(to + col + i * BQ_LANES, load_values(dtype, from, col + i * BQ_LANES));
      }
    }
  }
  for (; col < cols; col += BQ_RUN) {
    gather_run(dtype, from + col * step, step, bq_min(BQ_RUN, cols - col), to + col);
  }
}

// Whether its neighbours in memory lie down the rectangle rather than across it.
BQ_INLINE bool is_crosswise(const bq_window *input) {
  return input->down == float_bytes(input->dtype) && input->across > input->down;
}

BQ_INLINE void load_batch(int32_t dtype, bq_window from, batch at, float *to) {
  const int64_t bytes = float_bytes(dtype);
  _Alignas(BQ_CACHE_LINE) uint8_t turned[4 * BQ_LARGEST_BATCH];
  from.data += at.top * from.down + at.left * from.across;
  if (is_crosswise(&from)) {
    const bq_window columns = {from.data, from.across, bytes, BQ_TURN_AHEAD, dtype};
    turn_elements((int)bytes, &columns, (bq_view){turned, at.width * bytes}, at.cols, at.rows);
    from = (bq_window){turned, at.width * bytes, bytes, 0, dtype};
  }
  for (int64_t row = 0; row < at.rows; row++) {
    load_row(dtype, from.data + row * from.down, from.across, from.ahead, at.cols,
             to + row * at.width);
  }
}

BQ_INLINE void store_batch(int32_t dtype, const float *from, batch at, bq_view to) {
  const int64_t bytes = float_bytes(dtype);
  for (int64_t row = 0; row < at.rows; row++, from += at.width) {
    uint8_t *start = bq_view_at(to, at.top + row, at.left * bytes).data;
    int64_t col = 0;
    for (; col + CHUNK <= at.cols; col += CHUNK) {
      EACH(i, 4)
      store_values(dtype, true, start, col + i * BQ_LANES, f32_load(from + col + i * BQ_LANES));
    }
    for (; col + BQ_LANES <= at.cols; col += BQ_LANES) {
      store_values(dtype, true, start, col, f32_load(from + col));
    }
    if (BQ_LANES == 1 || col >= at.cols) continue;
    uint8_t last[VECTOR_BYTES];
    store_values(dtype, true, last, 0, f32_load(from + col));
    memcpy(start + col * bytes, last, (size_t)((at.cols - col) * bytes));
  }
}

BQ_INLINE void add_batch(const bq_evaluation *evaluation, const float *from, batch at) {
  for (int64_t row = 0; row < at.rows; row++, from += at.width) {
    float *sums = evaluation->sums[(evaluation->first_sum + at.top + row) % BQ_DBIAS_PARTIALS];
    for (int64_t col = 0; col < at.width; col += BQ_LANES) {
      float *sum = sums + at.left + col;
      f32_store(sum, f32_load(sum) + f32_load(from + col));
    }
  }
}

BQ_INLINE void operate_on_batch(uint32_t opcode, float *arena, bq_step step, int64_t count) {
  const float *a = arena + step.a, *b = arena + step.b, *c = arena + step.c;
  float *to = arena + step.to;
  const int operands = bq_operand_count(opcode);
  // Every batch is whole chunks, and what the lanes past the count compute is never used.
  for (int64_t chunk = 0; chunk < count; chunk += CHUNK) {
    EACH(vector, 4) {
      const int64_t i = chunk + vector * BQ_LANES;
      const bq_f32 first = f32_load(a + i);
      f32_store(to + i, bq_operate(opcode, first, operands > 1 ? f32_load(b + i) : first,
                                   operands > 2 ? f32_load(c + i) : first));
    }
  }
}

BQ_INLINE void run_step(const bq_evaluation *evaluation, bq_step step, batch at) {
  float *arena = evaluation->arena->values;
#define CASE(name) \
  case BQ_OP_##name: operate_on_batch(BQ_OP_##name, arena, step, at.rows *at.width); break;
  // clang-format off
  switch ((bq_opcode)step.opcode) {
    CASE(ADD) CASE(SUBTRACT) CASE(MULTIPLY) CASE(DIVIDE) CASE(MINIMUM) CASE(MAXIMUM) CASE(LESS)
    CASE(LESS_EQUAL) CASE(EQUAL) CASE(NOT_EQUAL) CASE(FMA) CASE(WHERE) CASE(NEGATE) CASE(ABS)
    CASE(TO_BFLOAT16) CASE(TO_FLOAT16) CASE(EXP) CASE(TANH) CASE(SIGMOID)
      // clang-format on
      case BQ_OP_INPUT: {
    const bq_window *input = &evaluation->inputs[step.a];
    FOR_DTYPE(input->dtype, load_batch, *input, at, arena + step.to);
    break;
  }
  case BQ_OP_SCALAR:
  case BQ_OP_CONSTANT: break;
  }
#undef CASE
}

static void evaluate(const bq_evaluation *evaluation) {
  const bq_routine *routine = evaluation->routine;
  const float *result = evaluation->arena->values + routine->result;
  int64_t widest = routine->batch;
  for (int i = 0; i < evaluation->input_count; i++) {
    // Then a batch is as tall as a cache line is long.
    if (is_crosswise(&evaluation->inputs[i])) widest = BQ_RUN;
  }
  const int64_t tallest = routine->batch / bq_min(bq_round_up(evaluation->cols, BQ_RUN), widest);
  for (batch at = {0}; at.top < evaluation->rows; at.top += tallest) {
    at.rows = bq_min(tallest, evaluation->rows - at.top);
    for (at.left = 0; at.left < evaluation->cols; at.left += widest) {
      at.cols = bq_min(widest, evaluation->cols - at.left);
      at.width = bq_round_up(at.cols, BQ_RUN);
      for (int32_t i = 0; i < routine->step_count; i++) run_step(evaluation, routine->steps[i], at);
      FOR_DTYPE(evaluation->dtype, store_batch, result, at, evaluation->to);
      if (evaluation->sums) add_batch(evaluation, result, at);
    }
  }
}
