// Finds the strips of a product's operands, in the one layout from which both sides are decoded.
#pragma once

#include "cpu/matmul/prepacked.h"
#include "cpu/tensor_core/strips.h"

// Room for a strip of x in the layout of the weights.
typedef struct bq_staged_strip {
  uint32_t words[BQ_STRIP_LENGTH][BQ_STRIP_LINES];
  uint8_t scales[BQ_STRIP_LENGTH / BQ_RUN * BQ_STRIP_LINES * 4];
} bq_staged_strip;

// Both take the strip's first column along K, and its size.
bq_coded_strip bq_strip_of_weights(const bq_panels *panels, int64_t panel, int64_t k, int32_t lines,
                                   int32_t length);
bq_coded_strip bq_strip_of_x(const bq_matmul_job *job, int64_t row, int64_t k, int32_t lines,
                             int32_t length, bq_staged_strip *room);

// The values of the float32 scales of a strip that is one block long.
void bq_read_strip_scales(const bq_coded_strip *strip, float scales[BQ_STRIP_LINES]);
