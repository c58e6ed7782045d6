// Transposing a rectangle. Include an instruction set's lanes first.
#pragma once

#include "cpu/casts/tiles/access.h"
#include "cpu/fusion/fusion_functions.h"

// Compiles `function` for each element size, which is its first argument.
#define FOR_SIZE(bytes, function, ...)       \
  ((bytes) == 1   ? function(1, __VA_ARGS__) \
   : (bytes) == 2 ? function(2, __VA_ARGS__) \
   : (bytes) == 4 ? function(4, __VA_ARGS__) \
                  : function(8, __VA_ARGS__))

// For a few cache lines at most, where calling memcpy would take longer than copying.
BQ_INLINE void copy_short(uint8_t *to, const uint8_t *from, int64_t bytes) {
  enum { PIECE = 16 };
  if (bytes < PIECE) {
    memcpy(to, from, (size_t)bytes);
    return;
  }
  for (int64_t at = 0; at < bytes; at += PIECE) {
    const int64_t start = bq_min(at, bytes - PIECE);
    memcpy(to + start, from + start, PIECE);
  }
}

// Transposes a rectangle in register blocks, or by element if it is too small or strided. The last
// block along each axis moves back to end at the edge, so there are no tails.
BQ_INLINE void transpose_tile(int bytes, const bq_window *window, bq_view to, int64_t rows,
                              int64_t cols) {
  const bq_window from = *window;
  const int64_t height = BQ_PART_BYTES / bytes, width = VECTOR_BYTES / bytes;
  if (height < 2 || rows < height || cols < width || from.across != bytes) {
    const bool is_tall = rows > cols;  // The inner loop is the longer.
    const int64_t from_steps[2] = {from.down, from.across}, to_steps[2] = {bytes, to.pitch};
    const int64_t from_step = from_steps[!is_tall], to_step = to_steps[!is_tall];
    for (int64_t line = 0; line < bq_min(rows, cols); line++) {
      const uint8_t *source = from.data + line * from_steps[is_tall];
      uint8_t *target = to.data + line * to_steps[is_tall];
      for (int64_t i = 0; i < bq_max(rows, cols); i++) {
        memcpy(target + i * to_step, source + i * from_step, (size_t)bytes);
      }
    }
    return;
  }
  for (int64_t top = 0; top < rows; top += height) {
    const int64_t row = bq_min(top, rows - height);
    const uint8_t *start = from.data + row * from.down;
    for (int64_t left = 0; left < cols; left += width) {
      const int64_t col = bq_min(left, cols - width);
      transpose_block(bytes, start + col * bytes, from.down, bq_view_at(to, col, row * bytes));
    }
  }
}

// Prefetches a rectangle row by row, in step with other work, so that memory is always busy.
typedef struct prefetcher {
  bq_prefetch row;
  int64_t row_bytes;
  int64_t owed;  // bytes
} prefetcher;

BQ_INLINE void fetch(prefetcher *next, int64_t bytes) {
  for (next->owed += bytes; next->owed >= next->row_bytes; next->owed -= next->row_bytes) {
    prefetch(next->row, 0, 0, next->row_bytes);
    next->row.address += (uintptr_t)next->row.pitch;
  }
}

// Transposes up to a cache line of each row. Meanwhile it prefetches half as many bytes, and
// write_row prefetches the other half.
BQ_INLINE void transpose_strip(int bytes, bq_window from, bq_view to, int64_t rows, int64_t cols,
                               prefetcher *next) {
  const int64_t height = BQ_PART_BYTES / bytes;
  if (height < 2 || rows < height || cols * bytes < BQ_CACHE_LINE || from.across != bytes) {
    transpose_tile(bytes, &from, to, rows, cols);
    return;
  }
  for (int64_t top = 0; top < rows; top += height) {
    const int64_t row = bq_min(top, rows - height);
    fetch(next, height * BQ_CACHE_LINE / 2);
    for (int64_t at = 0; at < BQ_CACHE_LINE; at += VECTOR_BYTES) {
      transpose_block(bytes, from.data + row * from.down + at, from.down,
                      bq_view_at(to, at / bytes, row * bytes));
    }
  }
}

BQ_INLINE int64_t bytes_to_line(const uint8_t *at) {
  return (int64_t)(-(uintptr_t)at % BQ_CACHE_LINE);
}

// Copies one output row, and prefetches half as many bytes.
BQ_INLINE void write_row(bool nontemporal, uint8_t *to, const uint8_t *from, int64_t bytes,
                         prefetcher *next) {
  if (!nontemporal) {
    fetch(next, bytes / 2);
    memcpy(to, from, (size_t)bytes);
    return;
  }
  int64_t at = bq_min(bytes_to_line(to), bytes);
  if (at) memcpy(to, from, (size_t)at);
  for (; at + BQ_CACHE_LINE <= bytes; at += BQ_CACHE_LINE) {
    fetch(next, BQ_CACHE_LINE / 2);
    EACH(i, BQ_CACHE_LINE / VECTOR_BYTES) {
      u32_store_nontemporal(to + at + i * VECTOR_BYTES, u32_load(from + at + i * VECTOR_BYTES));
    }
  }
  if (at < bytes) memcpy(to + at, from + at, (size_t)(bytes - at));
}

// Transposes a cache line of each source row at a time, through a buffer. Output rows at a pitch
// that is a power of two would evict each other if they were written in pieces.
BQ_INLINE void transpose_lines(int bytes, bq_transpose_args t, uint8_t *buffer) {
  const bq_view lines = {buffer, BQ_TRANSPOSED_ROW_BYTES};
  const int64_t width = BQ_CACHE_LINE / bytes, length = t.rows * bytes;
  prefetcher next = {t.ahead, t.ahead.address ? t.cols * bytes : INT64_MAX, 0};
  for (int64_t left = 0; left < t.cols; left += width) {
    const int64_t col = bq_max(bq_min(left, t.cols - width), 0), count = bq_min(width, t.cols);
    bq_window strip = t.from;
    strip.data += col * strip.across;
    const bq_view to = bq_view_at(t.to, col, 0);
    if (length < BQ_CACHE_LINE) {  // Rows this short gain nothing from the buffer.
      transpose_strip(bytes, strip, to, t.rows, count, &next);
      continue;
    }
    // The output's rows are adjacent, so write them as one.
    if (to.pitch == length) {
      transpose_strip(bytes, strip, (bq_view){buffer, length}, t.rows, count, &next);
      write_row(t.nontemporal, to.data, buffer, count * length, &next);
      continue;
    }
    transpose_strip(bytes, strip, lines, t.rows, count, &next);
    for (int64_t i = left - col; i < count; i++) {
      uint8_t *row = bq_view_at(to, i, 0).data;
      const int64_t start = t.overlaps_before ? bytes_to_line(row) : 0;
      const int64_t end =
          t.overlaps_after ? length - BQ_CACHE_LINE + bytes_to_line(row + length) : length;
      write_row(t.nontemporal, row + start, bq_view_at(lines, i, start).data, end - start, &next);
    }
  }
}

static void transpose(const bq_transpose_args *args) {
  // The buffer shrinks with wider elements, because an expression, whose elements are wide, leaves
  // less of the stack.
  _Alignas(BQ_CACHE_LINE)
      uint8_t buffer[BQ_CACHE_LINE / args->element_bytes * BQ_TRANSPOSED_ROW_BYTES];
  FOR_SIZE(args->element_bytes, transpose_lines, *args, buffer);
}
