// The Hadamard transform of a tile, or its inverse.
#pragma once

#include "cpu/casts/tiles/access.h"
#include "math/hadamard.h"

enum { RUN_VECTORS = BQ_RUN / BQ_LANES };

// Sets the sign bit in each lane whose bit of `signs` is set.
BQ_INLINE bq_u32 lane_signs(uint32_t signs) { return u32_splat(signs) >> u32_lane_numbers() << 31; }

// Does what bq_butterfly does, for one run that lies across the lanes.
BQ_INLINE void butterfly_across_lanes(bq_f32 run[RUN_VECTORS]) {
  EACH(level, 4) {
    const int stride = 1 << level;
    EACH(i, RUN_VECTORS) {
      if (stride < BQ_LANES) {
        // The second of two partners subtracts itself from the first. A product with 1 is exact.
        const bq_u32 unit = u32_lane_numbers() >> level << 31 | bq_power_of_two_bits(0);
        const bq_f32 partner = f32_from_bits(u32_swap_lanes(f32_bits(run[i]), stride));
        run[i] = f32_exact_fma(run[i], f32_from_bits(unit), partner);
      } else if (!(i & stride / BQ_LANES)) {
        const int partner = (i + stride / BQ_LANES) % RUN_VECTORS;
        const bq_f32 first = run[i], second = run[partner];
        run[i] = first + second;
        run[partner] = first - second;
      }
    }
  }
  EACH(i, RUN_VECTORS) run[i] = run[i] * 0.25f;
}

// Transforms a tile. Along rows a run lies across the lanes of a few vectors. By column each lane
// has a run of its own, down 16 vectors.
BQ_INLINE void transform_runs(int32_t dtype, bool inverse, bool by_column, bq_tile from, bq_tile to,
                              uint32_t signs, bq_prefetch ahead) {
  const int count = by_column ? BQ_RUN : RUN_VECTORS;
  const int down = by_column, across = by_column ? 0 : BQ_LANES;
  const int32_t from_dtype = inverse ? BQ_FLOAT32 : dtype;
  bq_u32 flips[BQ_RUN];
  for (int i = 0; i < count; i++) {
    flips[i] = by_column ? u32_splat(signs >> i << 31) : lane_signs(signs >> i * BQ_LANES);
  }
  for (int64_t row = 0; row < from.rows; row += by_column ? BQ_RUN : 1) {
    for (int64_t col = 0; col < from.width; col += by_column ? BQ_LANES : BQ_RUN) {
      bq_f32 run[BQ_RUN];
      const int64_t byte = col * float_bytes(dtype);
      if (byte % BQ_CACHE_LINE == 0)
        EACH(i, by_column ? BQ_RUN : 1) prefetch(ahead, row + i, byte, 1);
      EACH(i, count) {
        run[i] =
            load_values(from_dtype, bq_view_at(from.at, row + i * down, 0).data, col + i * across);
        if (!inverse) run[i] = f32_from_bits(f32_bits(run[i]) ^ flips[i]);
      }
      if (by_column) {
        bq_butterfly(run);
      } else {
        butterfly_across_lanes(run);
      }
      EACH(i, count) {
        if (inverse) run[i] = f32_from_bits(f32_bits(run[i]) ^ flips[i]);
        store_values(dtype, inverse, bq_view_at(to.at, row + i * down, 0).data, col + i * across,
                     run[i]);
      }
    }
  }
}

BQ_INLINE void transform_either_way(int32_t dtype, bool inverse, bool by_column, bq_tile from,
                                    bq_tile to, uint32_t signs, bq_prefetch ahead) {
  if (by_column) {
    transform_runs(dtype, inverse, true, from, to, signs, ahead);
  } else {
    transform_runs(dtype, inverse, false, from, to, signs, ahead);
  }
}

// The inverse reads float32; otherwise both tiles have one dtype.
static void hadamard(const bq_tile *from, const bq_tile *to, bool by_column, uint32_t signs,
                     bool inverse, bq_prefetch ahead) {
  if (inverse) {
    FOR_DTYPE(to->dtype, transform_either_way, true, by_column, *from, *to, signs, ahead);
  } else {
    FOR_DTYPE(to->dtype, transform_either_way, false, by_column, *from, *to, signs, ahead);
  }
}
