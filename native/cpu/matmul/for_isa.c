// The functions of int4.h and mmt4d.h, compiled for each instruction set.
#define BQ_FOR_PRODUCTS
#include BQ_ISA_FILE
// The headers below are written in the vocabulary that it defines.
#include "cpu/matmul/int4/products.h"
#include "cpu/matmul/int4/search.h"
#include "cpu/matmul/mmt4d/tile_kernels.h"

BQ_TILES(DEFINE_TILE, BQ_ISA, BQ_ISA_TILES)

const bq_int4_kernel BQ_OF_ISA(bq_matmul_int4) = {quantize_row, multiply, search_levels};
