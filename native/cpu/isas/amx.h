// AMX, for the integer recipes alone. Its vector units are those of AVX-512 VNNI.
#pragma once

#define INT4_ISA vnni
#define TILE_ROWS 16
#include "cpu/isas/vnni.h"

// gcc's tile intrinsics do not tell the optimizer all of the memory that they read and write.
BQ_INLINE void sync_memory(void) { __asm__ volatile("" ::: "memory"); }

// Tiles 0 to 3 hold sums, 4 and 5 hold `length` bytes of each row of x, and 6 and 7 their quads.
BQ_INLINE void configure_tiles(int length) {
  struct {
    uint8_t palette, start_row, reserved[14];
    uint16_t row_bytes[16];
    uint8_t rows[16];
  } config = {.palette = 1};
  for (int tile = 0; tile < 8; tile++) {
    config.row_bytes[tile] = (uint16_t)(tile / 2 == 2 ? length : VECTOR_BYTES);
    config.rows[tile] = (uint8_t)(tile / 2 == 3 ? length / 4 : TILE_ROWS);
  }
  __asm__ volatile("" : : "r"(&config) : "memory");
  _tile_loadconfig(&config);
  sync_memory();
}

BQ_INLINE void release_tiles(void) { _tile_release(); }

#define TILE_CASE(sum_tile, x_tile, quad_tile)   \
  case sum_tile:                                 \
    _tile_zero(sum_tile);                        \
    _tile_loadd(x_tile, x, x_pitch);             \
    _tile_loadd(quad_tile, quads, VECTOR_BYTES); \
    _tile_dpbssd(sum_tile, x_tile, quad_tile);   \
    _tile_stored(sum_tile, dots, VECTOR_BYTES);  \
    break;

// Writes the dot products of TILE_ROWS rows of signed bytes with a vector of columns. Tiles are not
// renamed, so calls overlap only if their `turn` goes up by one.
BQ_INLINE void multiply_tiles(unsigned turn, const uint8_t *x, int64_t x_pitch, const lanes *quads,
                              lanes *dots) {
  sync_memory();
  switch (turn % 4) {
    TILE_CASE(0, 4, 6)
    TILE_CASE(1, 5, 7)
    TILE_CASE(2, 4, 6)
    TILE_CASE(3, 5, 7)
  }
  sync_memory();
}
