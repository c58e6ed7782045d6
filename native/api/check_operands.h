// Validation of the operands that the quantization calls share. Each function copies one of the
// caller's structs into the job, checks it against what the job holds already, and notes its
// buffers.
#pragma once

#include "core/cast_job.h"
#include "core/dispatch.h"

bq_status bq_check_shape(int64_t rows, int64_t cols);

// After job->decodes is set.
bq_status bq_read_matrix(const bq_matrix *given, bq_job *job, bq_buffers *buffers);

// After the matrix.
bq_status bq_read_groups(const bq_groups *given, bq_job *job, bq_buffers *buffers);

// Appends a side, and checks only how it is laid out. After the recipe and the shape.
bq_status bq_read_side(const bq_quantized *given, bq_job *job);

bq_status bq_note_scales(const bq_job *job, int side, bool written, bq_buffers *buffers);
bq_status bq_note_side(const bq_job *job, int side, bq_buffers *buffers);

// After the sides. `given` may be null.
bq_status bq_read_options(const bq_options *given, bq_job *job, bq_buffers *buffers);

// The sides that a quantization writes, then its options. `second` and `options` may be null.
bq_status bq_read_targets(const bq_quantized *first, const bq_quantized *second,
                          const bq_options *options, bq_job *job, bq_buffers *buffers);
