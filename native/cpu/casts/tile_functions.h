// What an instruction set provides: small functions on a tile, which is a rectangle that fits the
// nearest cache. They know nothing of where it comes from, nor of tails, groups or threads.
#pragma once

#include "core/cast_job.h"
#include "cpu/caches.h"
#include "cpu/isas/table.h"

enum {
  // A tile's width is a multiple of this and of the block, so vectors never straddle its edge.
  BQ_TILE_WIDTH_MULTIPLE = 64,
  BQ_TILE_ELEMENTS = 8192,   // at most, except for a single square block of 128
  BQ_TALL_TILE_WIDTH = 256,  // at most, where blocks are columns
  BQ_TILE_BLOCKS = BQ_TILE_ELEMENTS / BQ_RUN,
  // Arrays with a value per block, and random bytes, are overrun by less than this many entries.
  BQ_BLOCKS_SLACK = 64,
  BQ_RANDOM_SLACK = 256,
};

typedef struct bq_view {
  uint8_t *data;
  int64_t pitch;
} bq_view;

typedef struct bq_tile {
  bq_view at;
  int32_t dtype;
  int32_t rows;
  int32_t width;
} bq_tile;

// How a tile is cut into blocks. Values per block are in row-major order: [rows, width / block],
// or by column [rows / block rounded up, width].
typedef struct bq_blocking {
  int32_t shift;  // log2 of the block
  bool by_column;
} bq_blocking;

BQ_INLINE bq_view bq_view_at(bq_view view, int64_t row, int64_t byte) {
  return (bq_view){view.data + row * view.pitch + byte, view.pitch};
}

BQ_INLINE int32_t bq_blocks_across(const bq_tile *tile, bq_blocking blocking) {
  return blocking.by_column ? tile->width : tile->width >> blocking.shift;
}

BQ_INLINE int32_t bq_blocks_down(const bq_tile *tile, bq_blocking blocking) {
  return blocking.by_column ? ((tile->rows - 1) >> blocking.shift) + 1 : tile->rows;
}

// Memory for a tile function to prefetch as it goes, with the shape of its own tile. It is never
// accessed, so any address will do.
typedef struct bq_prefetch {
  uintptr_t address;
  int64_t pitch;
} bq_prefetch;

// Short pieces of rows of codes, which the hardware would not fetch in time: `per_row` of them are
// prefetched with each row of a tile.
typedef struct bq_code_prefetch {
  bq_prefetch at;
  int32_t bytes;
  int32_t per_row;
} bq_code_prefetch;

// What turns a tile's values into codes, or back.
typedef struct bq_coding {
  const bq_recipe *recipe;
  bq_blocking blocking;
  const float *factors;  // per block
  bq_view codes;
  int32_t bits;           // that a code takes in `codes`: the format's, or 8
  const uint8_t *random;  // [rows, width] bytes, which may be `codes` itself; or null
  bq_prefetch ahead;
  bq_code_prefetch codes_ahead;
} bq_coding;

// What the tensor scales of a tile's blocks come from, or when decoding, what they are.
typedef struct bq_tensor_inputs {
  int32_t source;  // bq_scale_source
  float shared;
  const float *per_block;  // in its place if the recipe is per line, and otherwise null
} bq_tensor_inputs;

// What turns the maxima of a tile's blocks into their scales and factors.
typedef struct bq_scaling {
  const bq_recipe *recipe;
  bq_blocking blocking;
  bq_tensor_inputs tensor;
  const uint32_t *maxima;
  int32_t lines, positions;  // of the tile, less any padding
  const float *importance;   // of those positions, or null
  uint8_t *stored;           // bytes or floats, as in the caller's buffer
  float *factors;
} bq_scaling;

struct bq_random;

typedef struct bq_tile_functions {
  // Returns the float32 bits of the largest magnitude, skipping NaN.
  uint32_t (*amax)(const bq_tile *tile, bq_prefetch ahead);
  // Writes the bits of each block's largest magnitude, in which NaN wins. Returns whether all are
  // finite.
  bool (*block_maxima)(const bq_tile *tile, bq_blocking blocking, uint32_t *maxima);
  // Gives each block the maximum of its square.
  void (*share_maxima)(const bq_tile *tile, bq_blocking blocking, uint32_t *maxima);
  // These write the scales and factors, for a recipe with one candidate and with several.
  void (*choose_scales)(const bq_tile *tile, const bq_scaling *scaling);
  void (*choose_candidates)(const bq_tile *tile, const bq_scaling *scaling);
  void (*decode_scales)(const bq_recipe *recipe, bq_tensor_inputs tensor, const uint8_t *stored,
                        int32_t count, float *factors);
  // Writes a random byte for each element of a tile whose corner is at this row and column of its
  // matrix. By column, `bytes` needs its rows rounded up to 16.
  void (*draw_random)(const struct bq_random *random, const bq_tile *tile, bool by_column,
                      int64_t row, int64_t col, uint8_t *bytes);
  // Turns values into codes. The code of a NaN is left undefined.
  void (*encode)(const bq_tile *tile, const bq_coding *coding);
  // Turns codes, at one byte each, into values.
  void (*decode)(const bq_tile *tile, const bq_coding *coding);
  // Transforms each run. `to` may start where `from` does, if it has the same pitch.
  void (*hadamard)(const bq_tile *from, const bq_tile *to, bool by_column, uint32_t signs,
                   bool inverse, bq_prefetch ahead);

  // These convert between a byte for each code and packed rows of `count` codes, of any length. The
  // unpacked rows must have room up to a multiple of BQ_TILE_WIDTH_MULTIPLE.
  void (*pack)(bq_view unpacked, bq_view packed, int32_t bits, int32_t rows, int32_t count);
  void (*unpack)(bq_view packed, bq_view unpacked, int32_t bits, int32_t rows, int32_t count);
  // These do the same, but each column of `unpacked` is a row of `packed`. A column has up to 128
  // codes, and `unpacked` has 128 rows, all of which may be overwritten.
  void (*pack_columns)(bq_view unpacked, bq_view packed, int32_t bits, int32_t columns,
                       int32_t count, bool nontemporal);
  void (*unpack_columns)(bq_view packed, bq_view unpacked, int32_t bits, int32_t columns,
                         int32_t count);
  // With `nontemporal`, pack_columns writes past the caches, and its rows must start on cache
  // lines. Other threads may not see them until this is called.
  void (*fence_nontemporal)(void);
} bq_tile_functions;

#define BQ_DECLARE_CASTS(isa, ...) extern const bq_tile_functions bq_tiles_##isa;
BQ_ISAS(BQ_DECLARE_CASTS)
