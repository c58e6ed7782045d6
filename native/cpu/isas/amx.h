// AMX, for the integer recipes alone. Its vector units are those of AVX-512 VNNI.
#pragma once

#define INT4_ISA vnni
#define TILE_ROWS 16
#define SUM_TILES 4
#include "cpu/isas/vnni.h"

// gcc's tile intrinsics do not tell the optimizer all of the memory that they read and write.
BQ_INLINE void sync_memory(const void *at) { __asm__ volatile("" : : "r"(at) : "memory"); }

typedef struct tile_config {
  _Alignas(64) uint8_t palette;  // 0 if the tiles are not in use
  uint8_t start_row, reserved[14];
  uint16_t row_bytes[16];
  uint8_t rows[16];
} tile_config;

BQ_INLINE void load_tile_config(const tile_config *config) {
  sync_memory(config);
  _tile_loadconfig(config);
  sync_memory(config);
}

// Tiles 0 to 3 hold sums, 4 and 5 hold lines of x, and 6 and 7 quads. The caller's configuration
// must be loaded again afterwards, because ggml, for one, sets its own only once in each thread.
BQ_INLINE void configure_tiles(tile_config *callers) {
  _tile_storeconfig(callers);
  sync_memory(callers);
  tile_config config = {.palette = 1};
  for (int tile = 0; tile < 8; tile++) {
    config.row_bytes[tile] = tile / 2 == 2 ? LINE_BYTES : VECTOR_BYTES;
    config.rows[tile] = tile / 2 == 3 ? GROUP_QUADS : TILE_ROWS;
  }
  load_tile_config(&config);
}

#define START_CASE(sum_tile, x_tile, quad_tile)  \
  case sum_tile:                                 \
    _tile_zero(sum_tile);                        \
    _tile_loadd(x_tile, x, x_pitch);             \
    _tile_loadd(quad_tile, quads, VECTOR_BYTES); \
    _tile_dpbssd(sum_tile, x_tile, quad_tile);   \
    break;

// Starts the dot products of TILE_ROWS lines with a vector of columns, all in signed bytes. Tiles
// are not renamed, so products overlap only if their `turn` goes up by one.
BQ_INLINE void start_tile(unsigned turn, const uint8_t *x, int64_t x_pitch, const lanes *quads) {
  sync_memory(quads);
  switch (turn % SUM_TILES) {
    START_CASE(0, 4, 6)
    START_CASE(1, 5, 7)
    START_CASE(2, 4, 6)
    START_CASE(3, 5, 7)
  }
}

BQ_INLINE void store_tile(unsigned turn, lanes dots[TILE_ROWS]) {
  switch (turn % SUM_TILES) {
    case 0: _tile_stored(0, dots, VECTOR_BYTES); break;
    case 1: _tile_stored(1, dots, VECTOR_BYTES); break;
    case 2: _tile_stored(2, dots, VECTOR_BYTES); break;
    default: _tile_stored(3, dots, VECTOR_BYTES);
  }
  sync_memory(dots);
}
