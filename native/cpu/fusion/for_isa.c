// The functions of tiles.h, compiled for each instruction set.
#include BQ_ISA_FILE
// The lanes come first.
#include "cpu/fusion/evaluate.h"

const bq_fusion_functions BQ_OF_ISA(bq_fusion) = {evaluate, transpose, &BQ_OF_ISA(bq_tiles)};
