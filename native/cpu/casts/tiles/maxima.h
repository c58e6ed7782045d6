// Largest magnitudes. Without their signs floats order as integers, with NaN above Inf, so 16-bit
// inputs are compared as they are, two to a lane.
#pragma once

#include "cpu/casts/tiles/access.h"

BQ_INLINE bq_u32 load_magnitudes(bool halves, const uint8_t *from) {
  return u32_load(from) & (halves ? 0x7FFF7FFFu : 0x7FFFFFFFu);
}

// Returns the float32 bits of the greater 16-bit half of each lane.
BQ_INLINE bq_u32 widen_greater_half(int32_t dtype, bq_u32 halves) {
  const bq_u32 greater = signed_max(true, halves, halves << 16) & 0xFFFF0000u;
  return dtype == BQ_BFLOAT16 ? greater : f32_bits(f32_from_f16(greater >> 16));
}

BQ_INLINE uint32_t largest_lane(bq_u32 values) {
  uint32_t lanes[BQ_LANES], largest = 0;
  u32_store(lanes, values);
  for (int i = 0; i < BQ_LANES; i++) largest = lanes[i] > largest ? lanes[i] : largest;
  return largest;
}

BQ_INLINE uint32_t tile_amax_of(int32_t dtype, const bq_tile *tile, bq_prefetch ahead) {
  const bool halves = dtype != BQ_FLOAT32;
  // Adding this takes a 16-bit Inf to the largest signed integer, and wraps NaN to the negative
  // ones, so a signed maximum skips NaN.
  const uint32_t lift = !halves ? 0 : dtype == BQ_BFLOAT16 ? 0x007F007Fu : 0x03FF03FFu;
  bq_u32 largest[2] = {u32_splat(lift), u32_splat(lift)};
  for (int64_t row = 0; row < tile->rows; row++) {
    const uint8_t *from = bq_view_at(tile->at, row, 0).data;
    for (int64_t at = 0; at < tile->width * float_bytes(dtype); at += 2 * VECTOR_BYTES) {
      prefetch(ahead, row, at, 2 * VECTOR_BYTES);
      EACH(i, 2) {
        const bq_u32 lifted = load_magnitudes(halves, from + at + i * VECTOR_BYTES) + lift;
        largest[i] = halves ? signed_max(true, largest[i], lifted)
                            : f32_bits(f32_max(f32_from_bits(lifted), f32_from_bits(largest[i])));
      }
    }
  }
  const bq_u32 both = signed_max(halves, largest[0], largest[1]) - lift;
  return largest_lane(halves ? widen_greater_half(dtype, both) : both);
}

static uint32_t tile_amax(const bq_tile *tile, bq_prefetch ahead) {
  return FOR_DTYPE(tile->dtype, tile_amax_of, tile, ahead);
}

// Returns one maximum in each lane, each over `runs` neighbouring runs. A quarter of the input that
// would start past column `last` repeats the last one. `runs` is 2 only where a vector holds at
// most one run.
BQ_INLINE bq_u32 span_maxima(int32_t dtype, int runs, const uint8_t *row, int64_t col,
                             int64_t last) {
  const bool halves = dtype != BQ_FLOAT32;
  const int per_piece = halves ? 2 : 4;
  bq_u32 loaded[16];
  EACH(piece, 4) {
    const uint8_t *from = row + bq_min(col + piece * runs * CHUNK, last) * float_bytes(dtype);
    EACH(i, per_piece) {
      bq_u32 found = load_magnitudes(halves, from + i * runs * VECTOR_BYTES);
      if (runs == 2)
        found =
            signed_max(halves, found, load_magnitudes(halves, from + (2 * i + 1) * VECTOR_BYTES));
      loaded[piece * per_piece + i] = found;
    }
  }
  if (halves) return widen_greater_half(dtype, max_of_eights(true, loaded));
  return max_of_twos(false, max_of_eights(false, loaded), max_of_eights(false, loaded + 8));
}

BQ_INLINE bq_u32 row_maxima_by(int32_t dtype, int runs, bq_tile tile, int32_t shift,
                               uint32_t *maxima) {
  const int32_t span_shift = 3 + runs;
  bq_u32 largest = u32_splat(0);
  // The maxima of runs need their own array, since a square of 128 has more than `maxima` holds.
  uint32_t spans[2 * BQ_TILE_BLOCKS + BQ_BLOCKS_SLACK];
  uint32_t *to = shift == span_shift ? maxima : spans;
  for (int64_t row = 0; row < tile.rows; row++, to += tile.width >> span_shift) {
    const uint8_t *from = bq_view_at(tile.at, row, 0).data;
    const int64_t step = 4 * runs * CHUNK;
    int64_t col = 0;
    for (; col + step <= tile.width; col += step) {
      const bq_u32 found = span_maxima(dtype, runs, from + col * float_bytes(dtype), 0, step);
      u32_store(to + (col >> span_shift), found);
      largest = signed_max(false, largest, found);
    }
    if (BQ_LANES <= 2 || col == tile.width) continue;
    const bq_u32 found = span_maxima(dtype, runs, from, col, tile.width - runs * CHUNK);
    u32_store(to + (col >> span_shift), found);
    largest = signed_max(false, largest, found);
  }
  for (int32_t level = span_shift + 1; level <= shift; level++) {
    const int64_t count = tile.rows * tile.width >> level;
    EACH(i, 2) u32_store(spans + 2 * count + i * BQ_LANES, largest);
    to = level == shift ? maxima : spans;
    for (int64_t i = 0; i < count; i += BQ_LANES) {
      u32_store(to + i,
                max_of_twos(false, u32_load(spans + 2 * i), u32_load(spans + 2 * i + BQ_LANES)));
    }
  }
  return largest;
}

BQ_INLINE bq_u32 row_maxima(int32_t dtype, bq_tile tile, int32_t shift, uint32_t *maxima) {
  const bool in_twos = shift > 4 && 2 * BQ_LANES <= BQ_RUN;
  return in_twos ? row_maxima_by(dtype, 2, tile, shift, maxima)
                 : row_maxima_by(dtype, 1, tile, shift, maxima);
}

// Finds the maxima of blocks down columns. It goes across a few rows at a time, because at the
// usual pitches a whole column of cache lines would compete for one set of the cache.
BQ_INLINE bq_u32 column_maxima(int32_t dtype, bq_tile tile, int32_t shift, uint32_t *maxima) {
  enum { ROWS = 8 };
  const bool halves = dtype != BQ_FLOAT32;
  const int64_t bytes = tile.width * float_bytes(dtype);
  bq_u32 largest = u32_splat(0);
  bq_u32 found[BQ_TALL_TILE_WIDTH / BQ_LANES];
  for (int64_t top = 0; top < tile.rows; top += 1 << shift, maxima += tile.width) {
    const int64_t bottom = bq_min(top + (1 << shift), tile.rows);
    for (int64_t row = top; row < bottom; row += ROWS) {
      const uint8_t *from[ROWS];
      EACH(i, ROWS) from[i] = bq_view_at(tile.at, bq_min(row + i, bottom - 1), 0).data;
      for (int64_t at = 0; at < bytes; at += VECTOR_BYTES) {
        bq_u32 *so_far = (bq_u32 *)((uint8_t *)found + at);
        bq_u32 greater = row == top ? u32_splat(0) : *so_far;
        EACH(i, ROWS) greater = signed_max(halves, greater, load_magnitudes(halves, from[i] + at));
        *so_far = greater;
      }
    }
    for (int64_t col = 0; col < tile.width; col += BQ_LANES) {
      const bq_u32 wide = f32_bits(load_values(dtype, (const uint8_t *)found, col));
      u32_store(maxima + col, wide);
      largest = signed_max(false, largest, wide);
    }
  }
  return largest;
}

static bool block_maxima(const bq_tile *tile, bq_blocking blocking, uint32_t *maxima) {
  const bq_u32 largest = blocking.by_column
                             ? FOR_DTYPE(tile->dtype, column_maxima, *tile, blocking.shift, maxima)
                             : FOR_DTYPE(tile->dtype, row_maxima, *tile, blocking.shift, maxima);
  // Fill a chunk past the end. Scales are chosen a chunk at a time, and stale bits there could be
  // subnormals, which are slow.
  uint32_t *end = maxima + bq_blocks_down(tile, blocking) * bq_blocks_across(tile, blocking);
  EACH(i, 4) u32_store(end + i * BQ_LANES, largest);
  return largest_lane(largest) < BQ_EXPONENT_FIELD;
}

static void share_maxima(const bq_tile *tile, bq_blocking blocking, uint32_t *maxima) {
  const int32_t block = 1 << blocking.shift, across = bq_blocks_across(tile, blocking);
  const int32_t count = bq_blocks_down(tile, blocking) * across;
  if (blocking.by_column) {
    for (uint32_t *square = maxima; square < maxima + count; square += block) {
      bq_u32 largest = u32_splat(0);
      for (int i = 0; i < block; i += BQ_LANES) largest = u32_max(largest, u32_load(square + i));
      largest = u32_splat(largest_lane(largest));
      for (int i = 0; i < block; i += BQ_LANES) u32_store(square + i, largest);
    }
    return;
  }
  // A vector's store may run over into the next row. Rows are stored from the top down, so each
  // repairs the one before, and the start of the next band of squares is saved and restored.
  for (int32_t top = 0; top < count; top += block * across) {
    const int32_t end = (int32_t)bq_min(top + block * across, count);
    const bq_u32 next_band = u32_load(maxima + end);
    uint32_t largest[BQ_TILE_BLOCKS / BQ_RUN + BQ_LANES];
    for (int32_t i = 0; i < across; i += BQ_LANES) {
      bq_u32 found = u32_splat(0);
      for (int32_t at = top; at < end; at += across)
        found = u32_max(found, u32_load(maxima + at + i));
      u32_store(largest + i, found);
    }
    for (int32_t at = top; at < end; at += across) {
      for (int32_t i = 0; i < across; i += BQ_LANES)
        u32_store(maxima + at + i, u32_load(largest + i));
    }
    u32_store(maxima + end, next_band);
  }
}
