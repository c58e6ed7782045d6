// Validation of expressions and strided inputs.
#pragma once

#include "core/dispatch.h"
#include "core/fusion_jobs.h"

// Checks a shape, and counts its elements.
bq_status bq_count_elements(int32_t rank, const int64_t *shape, int64_t *elements);

// Copies the caller's struct, and checks its dtype and shape.
bq_status bq_read_expression(const bq_expression *given, bq_expression *x, int64_t *elements);

bq_status bq_read_program(const bq_expression *x, bq_program *program);

// Checks an input's strides against x's shape, and lists the memory that they span.
bq_status bq_add_input_buffer(const char *name, const bq_expression *x, const bq_input *input,
                              int32_t element_bytes, bq_buffers *buffers);
bq_status bq_add_input_buffers(const bq_expression *x, bq_buffers *buffers);

// Fills `sources` from x, with its axes in this order and merged where the strides allow. With
// `keeps_last`, the last axis is neither merged nor dropped.
void bq_merge_axes(const bq_expression *x, const int32_t *order, bool keeps_last,
                   bq_sources *sources);
