// Evaluates an expression over any rectangle. What steps.h cannot read or write in place goes
// through a stage, a piece at a time. Include an instruction set's lanes first.
#pragma once

#include "cpu/fusion/steps.h"
#include "cpu/fusion/transpose_tile.h"

enum { STAGE_ELEMENTS = 4096 };  // shared by the inputs and the result

BQ_INLINE bool is_adjacent(const bq_window *input) {
  return input->across == float_bytes(input->dtype);
}

// Whether the input's neighbours in memory lie down the rectangle rather than across it.
BQ_INLINE bool is_column_major(const bq_window *input) {
  return input->down == float_bytes(input->dtype) && input->across > input->down;
}

BQ_INLINE void gather_row(int64_t bytes, uint8_t *restrict to, const uint8_t *restrict from,
                          int64_t step, int64_t count) {
  if (step == 0) {  // a separate loop, so that it becomes vector stores
    for (int64_t i = 0; i < count; i++) memcpy(to + i * bytes, from, (size_t)bytes);
  } else {
    for (int64_t i = 0; i < count; i++) memcpy(to + i * bytes, from + i * step, (size_t)bytes);
  }
}

static void copy_short_rows(bq_view to, const uint8_t *from, int64_t pitch, int64_t rows,
                            int64_t bytes) {
  if (to.pitch == bytes && pitch == bytes) {
    memcpy(to.data, from, (size_t)(rows * bytes));
    return;
  }
  for (int64_t row = 0; row < rows; row++) {
    copy_short(bq_view_at(to, row, 0).data, from + row * pitch, bytes);
  }
}

// Copies an input to rows of `width` elements, and fills the last batch. Padding repeats an
// element, so it cannot change an amax.
BQ_INLINE void stage_input(int bytes, bq_window *input, int64_t rows, int64_t cols, int64_t width,
                           uint8_t *stage) {
  const bq_window from = *input;
  const bq_view to = {stage, width * bytes};
  if (is_adjacent(&from)) {
    const bq_prefetch ahead = {(uintptr_t)from.data + (uintptr_t)from.ahead, from.down};
    const bool lies_apart = from.ahead && from.down > cols * bytes;
    for (int64_t row = 0; lies_apart && row < rows; row++) prefetch(ahead, row, 0, cols * bytes);
    copy_short_rows(to, from.data, from.down, rows, cols * bytes);
  } else if (is_column_major(&from)) {
    // Prefetch further down these columns, which the next pieces read.
    const bq_prefetch ahead = {(uintptr_t)from.data + 3 * BQ_CACHE_LINE, from.across};
    for (int64_t col = 0; col < cols; col++) prefetch(ahead, col, 0, rows * bytes);
    transpose_tile(bytes, &(bq_window){.data = from.data, .down = from.across, .across = bytes}, to,
                   cols, rows);
  } else {
    for (int64_t row = 0; row < rows; row++) {
      gather_row(bytes, stage + row * to.pitch, from.data + row * from.down, from.across, cols);
    }
  }
  for (int64_t row = 0; width > cols && row < rows; row++) {
    gather_row(bytes, stage + row * to.pitch + cols * bytes, from.data, 0, width - cols);
  }
  gather_row(bytes, stage + rows * to.pitch, from.data, 0, -(rows * width) & (BATCH - 1));
  *input = (bq_window){.data = stage, .down = to.pitch, .across = bytes, .dtype = from.dtype};
}

// Evaluates a piece that is whole batches wide, or narrower than one batch. A narrow piece's rows
// are staged back to back, unless there are sums, which need to keep their columns.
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
  if (is_narrow && !piece->amax) copy_short_rows(to, stage, width * bytes, rows, cols * bytes);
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
    // A column-major input gets tall, narrow pieces, which use its cache lines whole.
    if (is_column_major(&whole->inputs[i])) widest = BQ_MAX_BATCH;
  }
  for (int64_t left = 0, cols; left < whole->cols; left += cols) {
    // The last batch moves back to end at the edge, unless that would add some values twice.
    if (!whole->sums && whole->cols >= BATCH) left = bq_min(left, whole->cols - BATCH);
    const int64_t rest = whole->cols - left;
    cols = rest < BATCH ? rest : (in_place ? rest : bq_min(rest, widest)) & -BATCH;
    const int64_t width = whole->sums ? bq_round_up(cols, BATCH) : cols;
    evaluate_columns(whole, left, cols, in_place && cols >= BATCH ? whole->rows : share / width,
                     share);
  }
}
