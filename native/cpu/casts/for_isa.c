// The functions of tile_functions.h, compiled for each instruction set.
#include BQ_ISA_FILE
// The headers below are written in the lanes that it defines.
#include "cpu/casts/tiles/candidates.h"
#include "cpu/casts/tiles/decode.h"
#include "cpu/casts/tiles/encode.h"
#include "cpu/casts/tiles/hadamard.h"
#include "cpu/casts/tiles/maxima.h"
#include "cpu/casts/tiles/packing.h"
#include "cpu/casts/tiles/random.h"
#include "cpu/casts/tiles/scales.h"

const bq_tile_functions BQ_OF_ISA(bq_tiles) = {
    .amax = tile_amax,
    .block_maxima = block_maxima,
    .share_maxima = share_maxima,
    .choose_scales = choose_scales,
    .choose_candidates = choose_candidates,
    .decode_scales = decode_scales,
    .draw_random = draw_random,
    .encode = encode,
    .decode = decode,
    .hadamard = hadamard,
    .pack = pack,
    .unpack = unpack,
    .pack_columns = pack_columns,
    .fence_nontemporal = fence_nontemporal,
    .unpack_columns = unpack_columns,
};
