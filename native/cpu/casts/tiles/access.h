// Loads and stores that the tile functions share.
#pragma once

#include "cpu/casts/tile_functions.h"
#include "math/floats.h"

// A chunk is four vectors of values, whose codes fill one vector of bytes.
enum { VECTOR_BYTES = 4 * BQ_LANES, CHUNK = 4 * BQ_LANES };

#define EACH(i, count) BQ_UNROLL for (int i = 0, i##_count = (count); i < i##_count; i++)

// Compiles `function` for each dtype, which is its first argument.
#define FOR_DTYPE(dtype, function, ...)                         \
  ((dtype) == BQ_BFLOAT16  ? function(BQ_BFLOAT16, __VA_ARGS__) \
   : (dtype) == BQ_FLOAT16 ? function(BQ_FLOAT16, __VA_ARGS__)  \
                           : function(BQ_FLOAT32, __VA_ARGS__))

BQ_INLINE int64_t float_bytes(int32_t dtype) { return dtype == BQ_FLOAT32 ? 4 : 2; }

BQ_INLINE bq_u32 u32_load(const void *from) {
  bq_u32 value;
  memcpy(&value, from, sizeof value);
  return value;
}

BQ_INLINE void u32_store(void *to, bq_u32 value) { memcpy(to, &value, sizeof value); }

BQ_INLINE bq_f32 load_values(int32_t dtype, const uint8_t *row, int64_t col) {
  if (dtype == BQ_FLOAT32) return f32_from_bits(u32_load(row + 4 * col));
  return f32_load_halves(dtype, row + 2 * col);
}

// Rounds to `dtype`. NaN becomes canonical if asked; otherwise it must be one that `dtype` holds.
BQ_INLINE void store_values(int32_t dtype, bool canonical, uint8_t *row, int64_t col,
                            bq_f32 values) {
  bq_u32 bits = f32_bits(values);
  if (dtype == BQ_BFLOAT16) bits = bq_carry_into_bf16(bits);  // and the store truncates
  if (canonical) bits = u32_select(bq_is_nan(values), u32_splat(BQ_NAN_BITS), bits);
  if (dtype == BQ_FLOAT32) {
    u32_store(row + 4 * col, bits);
  } else {
    f32_store_halves(dtype, row + 2 * col, f32_from_bits(bits));
  }
}

BQ_INLINE const float *factors_of_row(const bq_tile *tile, const bq_coding *coding, int64_t row) {
  const bq_blocking blocking = coding->blocking;
  return coding->factors +
         (blocking.by_column ? row >> blocking.shift : row) * bq_blocks_across(tile, blocking);
}

// Loads the factors of the chunk that starts at `col`.
BQ_INLINE void load_factors(bool by_column, int32_t shift, const float *row, int64_t col,
                            bq_f32 factors[4]) {
  if (by_column) {
    EACH(i, 4) factors[i] = f32_from_bits(u32_load(row + col + i * BQ_LANES));
  } else {
    EACH(i, 4) factors[i] = f32_splat(row[(col + (i * BQ_LANES & -BQ_RUN)) >> shift]);
  }
}

// Stores a chunk of codes, given a byte each.
BQ_INLINE void store_codes(int32_t bits, uint8_t *row, int64_t col, bq_u32 codes) {
  if (bits == 8) {
    u32_store(row + col, codes);
  } else if (bits == 4) {
    bytes_store_nibbles(row + (col >> 1), codes);
  } else {
    const bq_u32 pairs = (codes & 0x003F003Fu) | (codes >> 2 & 0x0FC00FC0u);
    u32_store_triples(row + (col >> 2) * 3, (pairs & 0xFFFu) | (pairs >> 4 & 0xFFF000u));
  }
}

BQ_INLINE bq_u32 load_codes(int32_t bits, const uint8_t *row, int64_t col) {
  if (bits == 8) return u32_load(row + col);
  if (bits == 4) {
    const bq_u32 pairs = halves_load_bytes(row + (col >> 1));
    return (pairs | pairs << 4) & 0x0F0F0F0Fu;
  }
  const bq_u32 fours = u32_load_triples(row + (col >> 2) * 3);
  const bq_u32 pairs = (fours & 0xFFFu) | (fours << 4 & 0x0FFF0000u);
  return (pairs & 0x003F003Fu) | (pairs << 2 & 0x3F003F00u);
}

// Transposes a block that is one vector wide and has as many rows as a part (BQ_PART_BYTES) has
// elements. Each round of zips rotates the bits of an element's index by one, so together they swap
// its row and its column.
BQ_INLINE void transpose_block(int bytes, const uint8_t *from, int64_t pitch, bq_view to) {
  const int square_side = BQ_PART_BYTES / bytes;
  bq_u32 rows[BQ_PART_BYTES], zipped[BQ_PART_BYTES];
  EACH(i, square_side) rows[i] = u32_load(from + i * pitch);
  EACH(round, __builtin_ctz(square_side)) {
    EACH(i, square_side)
    zipped[i] = elements_zip(bytes, i & 1, rows[i / 2], rows[(i + square_side) / 2]);
    EACH(i, square_side) rows[i] = zipped[i];
  }
  EACH(i, square_side) bytes_store_parts(to.data + i * to.pitch, square_side * to.pitch, rows[i]);
}

BQ_INLINE void prefetch(bq_prefetch ahead, int64_t row, int64_t byte, int64_t bytes) {
  if (BQ_LANES == 1) return;  // scalar code is too slow to wait for memory
  for (int64_t at = 0; at < bytes; at += BQ_CACHE_LINE) {
    __builtin_prefetch((const void *)(ahead.address + (uintptr_t)(row * ahead.pitch + byte + at)),
                       0, 2);
  }
}

BQ_INLINE void prefetch_codes(bq_code_prefetch ahead, int64_t row) {
  for (int64_t line = row * ahead.per_row; line < (row + 1) * ahead.per_row; line++) {
    const int64_t lead =
        (int64_t)(ahead.at.address + (uintptr_t)(line * ahead.at.pitch)) & (BQ_CACHE_LINE - 1);
    prefetch(ahead.at, line, -lead, lead + ahead.bytes);
  }
}
