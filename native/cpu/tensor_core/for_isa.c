// The tensor core's steps, compiled for each instruction set.
#include BQ_ISA_FILE
