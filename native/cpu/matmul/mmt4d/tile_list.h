// The tuned mmt4d tiles of an instruction set, fastest first. Each is a kernel and a table row.
//
// X(isa, types, M0, N0, K0, scheme): `scheme` is one of register_tile.h.
#pragma once

#include "cpu/isas/table.h"

// clang-format off
#define BQ_UP_TO_0_ROWS(X, isa, types, n0, k0, scheme)

#define BQ_UP_TO_4_ROWS(X, isa, types, n0, k0, scheme) \
  X(isa, types, 4, n0, k0, scheme) \
  X(isa, types, 2, n0, k0, scheme) \
  X(isa, types, 1, n0, k0, scheme)

#define BQ_UP_TO_8_ROWS(X, isa, types, n0, k0, scheme) \
  X(isa, types, 8, n0, k0, scheme) \
  BQ_UP_TO_4_ROWS(X, isa, types, n0, k0, scheme)

// A 4-bit rhs has the same tile on every CPU. `pairs` and `quads` say whether the set has tiles
// for add_pairs and add_quads.
#define BQ_TILES_OF_COLUMNS(X, isa, m0, n0, pairs, quads) \
  BQ_UP_TO_##m0##_ROWS(X, isa, s16u4, 32, 8, NIBBLES) \
  BQ_UP_TO_##m0##_ROWS(X, isa, s16s4, 32, 8, SIGNED_NIBBLES) \
  BQ_UP_TO_##m0##_ROWS(X, isa, s8s4, 32, 8, OCTETS) \
  BQ_IF(quads, BQ_UP_TO_##m0##_ROWS(X, isa, s8s8, n0, 4, QUADS)) \
  BQ_IF(pairs, BQ_UP_TO_##m0##_ROWS(X, isa, s16s16, n0, 2, PAIRS)) \
  BQ_IF(pairs, BQ_UP_TO_##m0##_ROWS(X, isa, s8s8, n0, 2, WIDENED_PAIRS))
// clang-format on

// `tiles` is the column of isas/table.h, in its parentheses.
#define BQ_TILES(X, isa, tiles) BQ_TILES_OF_LIST(X, isa, BQ_UNWRAP tiles)
#define BQ_TILES_OF_LIST(...) BQ_TILES_OF_COLUMNS(__VA_ARGS__)
#define BQ_UNWRAP(...) __VA_ARGS__

#define BQ_TILE_SYMBOL(isa, types, m0, n0, k0) bq_mmt4d_##types##_##m0##x##n0##x##k0##_##isa

#define BQ_TYPES_s16u4 BQ_S16U4
#define BQ_TYPES_s16s4 BQ_S16S4
#define BQ_TYPES_s16s16 BQ_S16S16
#define BQ_TYPES_s8s8 BQ_S8S8
#define BQ_TYPES_s8s4 BQ_S8S4
