// The functions of strips.h, compiled for each instruction set.
#include BQ_ISA_FILE
// The headers below are written in the lanes that it defines.
#include "cpu/tensor_core/steps.h"

const bq_tensor_core_functions BQ_OF_ISA(bq_tensor_core) = {decode, extend_chains, end_chains};
