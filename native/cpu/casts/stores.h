// One direction of one member in the caller's buffers, and moving scales to and from there.
#pragma once

#include "cpu/casts/regions.h"

typedef struct bq_store {
  const bq_quantized *q;
  bq_geometry geometry;
  bq_blocking blocking;
  int32_t bits;
  int32_t scale_bytes;
  bq_view data;
  uint8_t *scales;
} bq_store;

bq_store bq_store_of(const bq_cast_job *job, int output, const bq_member *member);

// Returns where the codes of an area of x start.
bq_view bq_codes_of(const bq_store *store, const bq_rectangle *area);

// Returns the codes to prefetch during the walk's tile.
bq_code_prefetch bq_codes_ahead(const bq_store *store, const bq_walk *walk);

// These copy the scales of an area of x from or to an array. It is in the order of bq_blocking,
// with `across` scales in a row. The area starts on a block boundary.
void bq_write_scales(const bq_store *store, const bq_rectangle *area, int64_t across,
                     const uint8_t *from);
void bq_read_scales(const bq_store *store, const bq_rectangle *area, int64_t across, uint8_t *to);

// Zeroes the layout's padding, and may zero scales near it: call it before writing those.
void bq_clear_padding(const bq_store *store);
