// Between a byte per code and packed rows, transposed or not.
#pragma once

#include "cpu/casts/tiles/access.h"

enum { LINE_CODES = 128 };  // the most in a column that is packed or unpacked

static void pack(bq_view unpacked, bq_view packed, int32_t bits, int32_t rows, int32_t count) {
  const int64_t whole = count & -CHUNK;
  for (int64_t row = 0; row < rows; row++) {
    const uint8_t *from = bq_view_at(unpacked, row, 0).data;
    uint8_t *to = bq_view_at(packed, row, 0).data;
    for (int64_t col = 0; col < whole; col += CHUNK)
      store_codes(bits, to, col, u32_load(from + col));
    if (whole == count) continue;
    uint8_t tail[CHUNK] = {0};
    memcpy(tail, from + whole, (size_t)(count - whole));
    store_codes(bits, tail, 0, u32_load(tail));
    memcpy(to + whole * bits / 8, tail, (size_t)bq_packed_bytes(count - whole, bits));
  }
}

static void unpack(bq_view packed, bq_view unpacked, int32_t bits, int32_t rows, int32_t count) {
  const int64_t whole = count & -CHUNK;
  for (int64_t row = 0; row < rows; row++) {
    const uint8_t *from = bq_view_at(packed, row, 0).data;
    uint8_t *to = bq_view_at(unpacked, row, 0).data;
    for (int64_t col = 0; col < whole; col += CHUNK)
      u32_store(to + col, load_codes(bits, from, col));
    if (whole == count) continue;
    uint8_t tail[CHUNK] = {0};
    memcpy(tail, from + whole * bits / 8, (size_t)bq_packed_bytes(count - whole, bits));
    u32_store(to + whole, load_codes(bits, tail, 0));
  }
}

// Transposes bytes, rounding `rows` up to a part and `cols` up to a vector.
static void transpose_bytes(bq_view from, bq_view to, int64_t rows, int64_t cols) {
  for (int64_t row = 0; row < rows; row += BQ_PART_BYTES) {
    for (int64_t col = 0; col < cols; col += VECTOR_BYTES) {
      transpose_block(1, bq_view_at(from, row, col).data, from.pitch, bq_view_at(to, col, row));
    }
  }
}

// Packs down the columns, in place, which leaves fewer bytes to transpose. `rows` is a multiple
// of 4.
static void pack_downwards(bq_view codes, int32_t bits, int64_t rows, int64_t cols) {
  for (int64_t row = 0; row < rows; row += 4) {
    for (int64_t col = 0; col < cols; col += VECTOR_BYTES) {
      uint8_t *to = bq_view_at(codes, row * bits >> 3, col).data;
      bq_u32 four[4];
      EACH(i, 4) four[i] = u32_load(bq_view_at(codes, row + i, col).data);
      if (bits == 4) {
        EACH(i, 2) u32_store(to + i * codes.pitch, four[2 * i] | four[2 * i + 1] << 4);
        continue;
      }
      EACH(i, 3) {
        const uint32_t low = (0x3Fu >> 2 * i) * 0x01010101u;
        u32_store(to + i * codes.pitch,
                  (four[i] >> 2 * i & low) | (four[i + 1] << (6 - 2 * i) & ~low));
      }
    }
  }
}

BQ_INLINE void copy_line(bool nontemporal, uint8_t *to, const uint8_t *from, int64_t bytes) {
  if (bytes % BQ_CACHE_LINE) {
    memcpy(to, from, (size_t)bytes);
    return;
  }
  EACH(i, LINE_CODES / VECTOR_BYTES) {
    const int at = i * VECTOR_BYTES;
    if (at == BQ_CACHE_LINE && bytes == at) return;
    if (nontemporal) {
      u32_store_nontemporal(to + at, u32_load(from + at));
    } else {
      u32_store(to + at, u32_load(from + at));
    }
  }
}

static void pack_columns(bq_view unpacked, bq_view packed, int32_t bits, int32_t columns,
                         int32_t count, bool nontemporal) {
  const int64_t rows = bq_round_up(count, 4), bytes = bq_packed_bytes(count, bits);
  memset(bq_view_at(unpacked, count, 0).data, 0, (size_t)((rows - count) * unpacked.pitch));
  if (bits != 8) pack_downwards(unpacked, bits, rows, columns);
  _Alignas(BQ_CACHE_LINE) uint8_t lines[VECTOR_BYTES][LINE_CODES];
  for (int64_t col = 0; col < columns; col += VECTOR_BYTES) {
    transpose_bytes(bq_view_at(unpacked, 0, col), (bq_view){(uint8_t *)lines, LINE_CODES}, bytes,
                    VECTOR_BYTES);
    for (int64_t i = 0; i < bq_min(VECTOR_BYTES, columns - col); i++) {
      copy_line(nontemporal, bq_view_at(packed, col + i, 0).data, lines[i], bytes);
    }
  }
}

static void fence_nontemporal(void) { store_fence(); }

static void unpack_columns(bq_view packed, bq_view unpacked, int32_t bits, int32_t columns,
                           int32_t count) {
  _Alignas(BQ_CACHE_LINE) uint8_t buffer[BQ_PART_BYTES * LINE_CODES] = {0};
  const bq_view lines = {buffer, LINE_CODES};
  for (int64_t col = 0; col < columns; col += BQ_PART_BYTES) {
    unpack(bq_view_at(packed, col, 0), lines, bits, (int32_t)bq_min(BQ_PART_BYTES, columns - col),
           count);
    transpose_bytes(lines, bq_view_at(unpacked, 0, col), BQ_PART_BYTES, count);
  }
}
