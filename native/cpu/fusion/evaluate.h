// Evaluates an expression over any rectangle. What steps.h cannot read or write in place goes
// through a stage, a piece at a time. Include a lanes_<isa>.h first.
#pragma once

#include "steps.h"
#include "turn.h"

enum { STAGE_ELEMENTS = 4096 };  // shared by the inputs and the result

BQ_INLINE bool is_adjacent(const bq_window *input) {
  return input->across == float_bytes(input->dtype);
}

// Whether its neighbours in memory lie down the rectangle rather than across it.
BQ_INLINE bool is_crosswise(const bq_window *input) {
  return input->down == float_bytes(input->dtype) && input->across > input->down;
}

BQ_INLINE void gather_row(int64_t bytes, uint8_t *restrict to, const uint8_t *restrict from,
                          int64_t step, int64_t count) {
  if (step == bytes) {
    memcpy(to, from, (size_t)(count * bytes));
  } else if (step == 0) {  // apart, so that it becomes vector stores
    for (int64_t i = 0; i < count; i++) memcpy(to + i * bytes, from, (size_t)bytes);
  } else {
    for (int64_t i = 0; i < count; i++) memcpy(to + i * bytes, from + i * step, (size_t)bytes);
  }
}

// Copies an input to rows of `width` elements, and fills the last batch. Padding repeats an
// element, so it cannot change an amax.
BQ_INLINE void stage_input(int bytes, bq_window *input, int64_t rows, int64_t cols, int64_t width,
                           uint8_t *stage) {
  const bq_view to = {stage, width * bytes};
  if (is_crosswise(input)) {
    const bq_window columns = {input->data, input->across, bytes, 0, input->dtype, false};
    // The pieces below this one follow in these columns.
    for (int64_t col = 0; col < cols; col++) {
      prefetch((bq_ahead){(uintptr_t)input->data, input->across}, col, 3 * BQ_CACHE_LINE,
               rows * bytes);
    }
    turn_elements(bytes, &columns, to, cols, rows);
  }
  for (int64_t row = 0; row < rows; row++) {
    const uint8_t *from = input->data + row * input->down;
    uint8_t *start = bq_view_at(to, row, 0).data;
    if (!is_crosswise(input)) {
      if (is_adjacent(input) && input->ahead)
        prefetch((bq_ahead){(uintptr_t)from, 0}, 0, input->ahead, cols * bytes);
      gather_row(bytes, start, from, input->across, cols);
    }
    const int64_t end = row + 1 < rows ? width : bq_round_up(rows * width, BATCH) - row * width;
    gather_row(bytes, start + cols * bytes, from, 0, end - cols);
  }
  *input = (bq_window){stage, to.pitch, bytes, 0, input->dtype, false};
}

// A piece is whole batches wide, or narrower than one. Then its rows are staged back to back,
// unless there are sums, which need their columns.
static void evaluate_piece(bq_evaluation *piece, int64_t share) {
  _Alignas(BQ_CACHE_LINE) uint8_t stage[4 * STAGE_ELEMENTS];
  const int64_t rows = piece->rows, cols = piece->cols, bytes = float_bytes(piece->dtype);
  const int64_t width = piece->sums ? bq_round_up(cols, BATCH) : cols;
  const bool is_narrow = cols < BATCH;
  for (int i = 0; i < piece->input_count; i++) {
    bq_window *input = &piece->inputs[i];
    if (is_adjacent(input) && !is_narrow) continue;
    if (input->dtype == BQ_FLOAT32) {
      stage_input(4, input, rows, cols, width, stage + 4 * share * (i + 1));
    } else {
      stage_input(2, input, rows, cols, width, stage + 4 * share * (i + 1));
    }
  }
  const bq_view to = piece->to;
  if (is_narrow) {
    piece->to = (bq_view){stage, width * bytes};
    piece->rows = piece->sums ? rows : 1;
    piece->cols = piece->sums ? width : bq_round_up(rows * width, BATCH);
  }
  run_routine(piece);
  for (int64_t row = 0; is_narrow && !piece->amax && row < rows; row++) {
    memcpy(bq_view_at(to, row, 0).data, stage + row * width * bytes, (size_t)(cols * bytes));
  }
}

// Evaluates these columns in pieces of up to `height` rows.
static void evaluate_columns(const bq_evaluation *whole, int64_t left, int64_t cols, int64_t height,
                             int64_t share) {
  for (int64_t top = 0; top < whole->rows; top += height) {
    bq_evaluation piece = *whole;
    piece.rows = bq_min(height, whole->rows - top);
    piece.cols = cols;
    piece.to = bq_view_at(whole->to, top, left * float_bytes(whole->dtype));
    piece.first_sum += top;
    if (piece.sums) piece.sums += left;
    for (int i = 0; i < piece.input_count; i++) {
      piece.inputs[i].data += top * piece.inputs[i].down + left * piece.inputs[i].across;
    }
    evaluate_piece(&piece, share);
  }
}

static void evaluate(const bq_evaluation *whole) {
  int64_t share = STAGE_ELEMENTS;
  while (share * (whole->input_count + 1) > STAGE_ELEMENTS) share /= 2;
  int64_t widest = share;
  bool in_place = true;
  for (int i = 0; i < whole->input_count; i++) {
    in_place &= is_adjacent(&whole->inputs[i]);
    // Then a piece is tall, to use whole cache lines.
    if (is_crosswise(&whole->inputs[i])) widest = BQ_LARGEST_BATCH;
  }
  for (int64_t left = 0, cols; left < whole->cols; left += cols) {
    const int64_t rest = whole->cols - left;
    cols = rest < BATCH ? rest : (in_place ? rest : bq_min(rest, widest)) & -BATCH;
    const int64_t width = whole->sums ? bq_round_up(cols, BATCH) : cols;
    evaluate_columns(whole, left, cols, in_place && cols >= BATCH ? whole->rows : share / width,
                     share);
  }
}
