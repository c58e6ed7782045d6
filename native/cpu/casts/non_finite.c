#include "cpu/casts/non_finite.h"

#include "cpu/isas/portable.h"
// The headers below are written in the lanes that it defines.
#include "math/block_scale.h"

// The elements of a block that lie within its tile.
typedef struct block {
  int32_t row, col, count;
  int32_t down, across;  // from one to the next
} block;

static int32_t count_blocks(const bq_tile *tile, bq_blocking blocking) {
  return bq_blocks_down(tile, blocking) * bq_blocks_across(tile, blocking);
}

static block block_at(const bq_tile *tile, bq_blocking blocking, int32_t index) {
  const int32_t across = bq_blocks_across(tile, blocking), size = 1 << blocking.shift;
  const int32_t row = index / across, col = index % across;
  if (!blocking.by_column) return (block){row, col * size, size, 0, 1};
  return (block){row * size, col, (int32_t)bq_min(size, tile->rows - row * size), 1, 0};
}

BQ_INLINE uint8_t *element_of(bq_view view, int32_t bytes, block b, int32_t i) {
  return bq_view_at(view, b.row + i * b.down, (b.col + i * b.across) * bytes).data;
}

BQ_INLINE float value_of(const bq_tile *tile, block b, int32_t i) {
  if (tile->dtype == BQ_FLOAT32) return bq_read_float(element_of(tile->at, 4, b, i), 0);
  return f32_load_halves(tile->dtype, element_of(tile->at, 2, b, i));
}

void bq_skip_nan(const bq_tile *tile, bq_blocking blocking, uint32_t *maxima) {
  for (int32_t index = 0; index < count_blocks(tile, blocking); index++) {
    if (maxima[index] <= BQ_EXPONENT_FIELD) continue;
    const block b = block_at(tile, blocking, index);
    float amax = 0.0f;
    for (int32_t i = 0; i < b.count; i++) amax = f32_max(f32_abs(value_of(tile, b, i)), amax);
    maxima[index] = f32_bits(amax);
  }
}

void bq_fix_nonfinite_codes(const bq_tile *tile, const bq_coding *coding, const uint32_t *maxima) {
  const bq_recipe *recipe = coding->recipe;
  const uint8_t nan_code = (uint8_t)bq_encode_nearest(bq_format_of(recipe->element), bq_nan());
  for (int32_t index = 0; index < count_blocks(tile, coding->blocking); index++) {
    if (maxima[index] < BQ_EXPONENT_FIELD) continue;
    const bool is_nan_block = bq_is_nan_block(recipe, f32_from_bits(maxima[index]));
    const block b = block_at(tile, coding->blocking, index);
    for (int32_t i = 0; i < b.count; i++) {
      if (is_nan_block || bq_is_nan(value_of(tile, b, i))) {
        *element_of(coding->codes, 1, b, i) = is_nan_block ? 0 : nan_code;
      }
    }
  }
}
