// The tile functions of tiles.h, compiled for each instruction set.
#include BQ_ISA_FILE
// The lanes come first.
#include "tiles/decode.h"
#include "tiles/encode.h"
#include "tiles/hadamard.h"
#include "tiles/maxima.h"
#include "tiles/packing.h"
#include "tiles/random.h"
#include "tiles/scales.h"

const bq_tile_functions BQ_OF_ISA(bq_tiles) = {
    .amax = tile_amax,
    .block_maxima = block_maxima,
    .share_maxima = share_maxima,
    .choose_scales = choose_scales,
    .decode_scales = decode_scales,
    .draw_random = draw_random,
    .encode = encode,
    .decode = decode,
    .hadamard = hadamard,
    .pack = pack,
    .unpack = unpack,
    .pack_columns = pack_columns,
    .end_streaming = end_streaming,
    .unpack_columns = unpack_columns,
};
