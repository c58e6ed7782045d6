// The rows of the CPU kernel table for packing and matrix products.
#pragma once

#include "core/ops.h"
#include "cpu/features.h"
#include "cpu/matmul/int4/int4.h"
#include "cpu/matmul/mmt4d/mmt4d.h"
#include "cpu/matmul/mmt4d/pack.h"
#include "cpu/matmul/prepacked.h"

#define BQ_DEFINE_FITS(isa, types, m0, n0, k0, scheme)                     \
  static bool fits_##isa##_##types##_##m0##_##n0##_##k0(const void *job) { \
    return bq_tile_fits(&BQ_TILE_SYMBOL(isa, types, m0, n0, k0), job);     \
  }
#define BQ_DEFINE_ALL_FITS(isa, base, lanes, products, tiles, ...) \
  BQ_TILES(BQ_DEFINE_FITS, isa, tiles)
BQ_ISAS(BQ_DEFINE_ALL_FITS)

#define BQ_TILE_ROW(isa, types, m0, n0, k0, scheme)                                       \
  {.name = "mmt4d_" #types "_" #m0 "x" #n0 "x" #k0 "_" #isa,                              \
   .op = &bq_op_mmt4d,                                                                    \
   .needs = BQ_ISA_##isa,                                                                 \
   .run = bq_run_mmt4d_tiles,                                                             \
   .detail = &BQ_TILE_SYMBOL(isa, types, m0, n0, k0),                                     \
   .limits = #types " tiles with M0 a multiple of " #m0 ", N0 of " #n0 ", and K0 = " #k0, \
   .accepts = fits_##isa##_##types##_##m0##_##n0##_##k0},

#define BQ_INT4_ROW(isa)        \
  {.name = "matmul_int4_" #isa, \
   .op = &bq_op_matmul_int4,    \
   .needs = BQ_ISA_##isa,       \
   .run = bq_run_matmul_int4,   \
   .detail = &bq_matmul_int4_##isa},

#define BQ_QUANTIZE_INT4_ROW(isa) \
  {.name = "quantize_int4_" #isa, \
   .op = &bq_op_quantize_int4,    \
   .needs = BQ_ISA_##isa,         \
   .run = bq_run_quantize_int4,   \
   .detail = &bq_matmul_int4_##isa},

#define BQ_ONE_STREAM_ROW(isa)             \
  {.name = "matmul_int4_one_stream_" #isa, \
   .op = &bq_op_matmul_int4,               \
   .needs = BQ_ISA_##isa,                  \
   .run = bq_run_one_stream,               \
   .detail = &bq_matmul_int4_##isa,        \
   .limits = "an x of at most 4 rows",     \
   .accepts = bq_has_few_rows,             \
   .prefers = bq_prefers_one_stream},

#define BQ_PORTABLE_ROW(function, runner) \
  {.name = #function "_portable", .op = &bq_op_##function, .run = runner},

#define BQ_TILE_ROWS(isa, base, lanes, products, tiles, ...) BQ_TILES(BQ_TILE_ROW, isa, tiles)
#define BQ_INT4_ROWS(isa, base, lanes, products, ...) BQ_IF(products, BQ_INT4_ROW(isa))
// The sets that only add an integer product have nothing for a search.
#define BQ_QUANTIZE_INT4_ROWS(isa, base, lanes, products, ...) \
  BQ_IF(lanes, BQ_IF(products, BQ_QUANTIZE_INT4_ROW(isa)))

// Only some x86 cores prefer one stream.
#ifdef __x86_64__
#define BQ_ONE_STREAM_ROWS(isa, base, lanes, products, ...) BQ_IF(products, BQ_ONE_STREAM_ROW(isa))
#else
#define BQ_ONE_STREAM_ROWS(...)
#endif

// clang-format off
#define BQ_MATMUL_KERNELS \
  BQ_SIMD_ISAS(BQ_ONE_STREAM_ROWS) \
  BQ_ISAS(BQ_INT4_ROWS) \
  BQ_ISAS(BQ_QUANTIZE_INT4_ROWS) \
  BQ_PORTABLE_ROW(dequantize_int4, bq_run_dequantize_int4) \
  BQ_PORTABLE_ROW(prepack, bq_run_prepack) \
  BQ_PORTABLE_ROW(unprepack, bq_run_unprepack) \
  BQ_PORTABLE_ROW(pack, bq_run_pack) \
  BQ_PORTABLE_ROW(unpack, bq_run_unpack) \
  BQ_ISAS(BQ_TILE_ROWS) \
  BQ_PORTABLE_ROW(mmt4d, bq_run_mmt4d_portable)
// clang-format on
