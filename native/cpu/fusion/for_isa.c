// The functions of fusion_functions.h, compiled for each instruction set.
#include BQ_ISA_FILE
// The headers below are written in the lanes that it defines.
#include "cpu/fusion/evaluate.h"

const bq_fusion_functions BQ_OF_ISA(bq_fusion) = {evaluate, transpose, &BQ_OF_ISA(bq_tiles)};
