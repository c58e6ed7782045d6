// A random byte for each element of a tile.
#pragma once

#include "cpu/casts/tiles/access.h"
#include "math/philox.h"

static void draw_random(const bq_random *given, const bq_tile *tile, bool by_column, int64_t top,
                        int64_t left, uint8_t *bytes) {
  const bq_random random = *given;
  const int64_t rows = tile->rows, width = tile->width;
  if (!by_column) {
    // A lane is a run. Lanes past a row's end spill into the next, which is written later.
    for (int64_t row = 0; row < rows; row++) {
      for (int64_t col = 0; col < width; col += BQ_LANES * BQ_RUN) {
        bq_u32 words[4];
        const bq_u32 runs = u32_lane_numbers() + (uint32_t)((left + col) >> 4);
        bq_random_words(&random, u32_splat((uint32_t)(top + row)), runs, words);
        u32_store_interleaved(bytes + row * width + col, words);
      }
    }
    return;
  }
  // A lane is a column, and each byte of its words goes to another row.
  for (int64_t row = 0; row < rows; row += BQ_RUN) {
    for (int64_t col = 0; col < width; col += CHUNK) {
      bq_u32 words[4][4];
      for (int i = 0; i < 4; i++) {
        const bq_u32 lines = u32_lane_numbers() + (uint32_t)(left + col + i * BQ_LANES);
        bq_random_words(&random, lines, u32_splat((uint32_t)((top + row) >> 4)), words[i]);
      }
      for (int word = 0; word < 4; word++) {
        EACH(byte, 4) {
          bq_u32 lanes[4];
          EACH(i, 4) lanes[i] = words[i][word] >> 8 * byte & 0xFFu;
          u32_store(bytes + (row + 4 * word + byte) * width + col,
                    bytes_in_order(bytes_pack(lanes)));
        }
      }
    }
  }
}
