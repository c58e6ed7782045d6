// Validation of the operands that the quantization calls share. Each function copies one of the
// caller's structs into the job, checks it against what the job holds already, and notes its
// buffers.
#pragma once

#include "core/cast_job.h"
#include "core/dispatch.h"

bq_status bq_check_shape(int64_t rows, int64_t cols);

// After job->decodes is set.
bq_status bq_read_matrix(const bq_matrix *given, bq_cast_job *job, bq_buffers *buffers);

// After the matrix.
bq_status bq_read_groups(const bq_groups *given, bq_cast_job *job, bq_buffers *buffers);

// Appends a output, and checks only how it is laid out. After the recipe and the shape.
bq_status bq_read_quantized(const bq_quantized *given, bq_cast_job *job);

bq_status bq_add_scales_buffer(const bq_cast_job *job, int output, bool written,
                               bq_buffers *buffers);
bq_status bq_add_quantized_buffers(const bq_cast_job *job, int output, bq_buffers *buffers);

// After the quantized. `given` may be null.
bq_status bq_read_options(const bq_options *given, bq_cast_job *job, bq_buffers *buffers);

// The quantized that a quantization writes, then its options. `second` and `options` may be null.
bq_status bq_read_outputs(const bq_quantized *first, const bq_quantized *second,
                          const bq_options *options, bq_cast_job *job, bq_buffers *buffers);
