// Transposing a rectangle. Include an instruction set's lanes first.
#pragma once

#include "../casts/tiles/access.h"
#include "tiles.h"

// Compiles `function` for each element size, which is its first argument.
#define FOR_SIZE(bytes, function, ...)       \
  ((bytes) == 1   ? function(1, __VA_ARGS__) \
   : (bytes) == 2 ? function(2, __VA_ARGS__) \
   : (bytes) == 4 ? function(4, __VA_ARGS__) \
                  : function(8, __VA_ARGS__))

// The last block along each axis moves back to end at the edge.
BQ_INLINE void turn_elements(int bytes, const bq_window *window, bq_view to, int64_t rows,
                             int64_t cols) {
  const bq_window from = *window;
  const int64_t height = BQ_PART_BYTES / bytes, width = VECTOR_BYTES / bytes;
  if (height < 2 || rows < height || cols < width || from.across != bytes) {
    for (int64_t row = 0; row < rows; row++) {
      for (int64_t col = 0; col < cols; col++) {
        memcpy(bq_view_at(to, col, row * bytes).data,
               from.data + row * from.down + col * from.across, (size_t)bytes);
      }
    }
    return;
  }
  for (int64_t top = 0; top < rows; top += height) {
    const int64_t row = bq_min(top, rows - height);
    const uint8_t *start = from.data + row * from.down;
    EACH(i, height) prefetch((bq_ahead){(uintptr_t)start, from.down}, i, from.ahead, 1);
    for (int64_t left = 0; left < cols; left += width) {
      const int64_t col = bq_min(left, cols - width);
      turn_block(bytes, start + col * bytes, from.down, bq_view_at(to, col, row * bytes));
    }
  }
}

BQ_INLINE void copy_row(bool streams, uint8_t *to, const uint8_t *from, int64_t bytes) {
  int64_t at = streams ? bq_min((int64_t)(-(uintptr_t)to % BQ_CACHE_LINE), bytes) : 0;
  if (at) memcpy(to, from, (size_t)at);
  for (; at + BQ_CACHE_LINE <= bytes; at += BQ_CACHE_LINE) {
    EACH(i, BQ_CACHE_LINE / VECTOR_BYTES) {
      const int64_t byte = at + i * VECTOR_BYTES;
      (streams ? u32_stream : u32_store)(to + byte, u32_load(from + byte));
    }
  }
  if (at < bytes) memcpy(to + at, from + at, (size_t)(bytes - at));
}

// The lines that a row fills only partly cannot be streamed, so they have to be read.
BQ_INLINE void prefetch_partial_lines(bool streams, uintptr_t start, int64_t bytes) {
  if (!streams) return;
  if (start % BQ_CACHE_LINE) prefetch((bq_ahead){start, 0}, 0, 0, 1);
  if ((start + (uintptr_t)bytes) % BQ_CACHE_LINE) prefetch((bq_ahead){start, 0}, 0, bytes, 1);
}

// A cache line of each source row at a time, through a buffer: rows at a pitch that is a power of
// two would evict each other if they were written in pieces.
BQ_INLINE void turn_lines(int bytes, const bq_window *from, bq_view to, int64_t rows, int64_t cols,
                          bool streams) {
  _Alignas(BQ_CACHE_LINE) uint8_t lines[BQ_CACHE_LINE][BQ_TURNED_BYTES];
  const int64_t width = BQ_CACHE_LINE / bytes;
  const bool is_direct = to.pitch < BQ_TURNED_BYTES;
  for (int64_t left = 0; left < cols; left += width) {
    const int64_t col = bq_max(bq_min(left, cols - width), 0), count = bq_min(width, cols);
    bq_window strip = *from;
    strip.data += col * from->across;
    if (is_direct) {
      turn_elements(bytes, &strip, bq_view_at(to, col, 0), rows, count);
      continue;
    }
    turn_elements(bytes, &strip, (bq_view){(uint8_t *)lines, BQ_TURNED_BYTES}, rows, count);
    for (int64_t i = left - col; i < count; i++) {
      prefetch_partial_lines(streams,
                             (uintptr_t)to.data + (uintptr_t)((col + i + BQ_CACHE_LINE) * to.pitch),
                             rows * bytes);
      copy_row(streams, bq_view_at(to, col + i, 0).data, lines[i], rows * bytes);
    }
  }
}

static void turn(const bq_window *from, bq_view to, int32_t element_bytes, int64_t rows,
                 int64_t cols, bool streams) {
  FOR_SIZE(element_bytes, turn_lines, from, to, rows, cols, streams);
}
