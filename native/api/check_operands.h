// Validation of the operands that several calls share. A bq_read_ function copies one of the
// caller's structs and checks it, against what the job already holds if it takes one. A function
// that takes `buffers` lists the operand's memory there, for dispatch to check.
#pragma once

#include "core/cast_job.h"
#include "core/matmul_jobs.h"
#include "core/ops.h"
#include "core/status.h"

#define BQ_FIRST_RECIPE_SIZE BQ_SIZE_THROUGH(bq_recipe, non_finite)

// Copies of equal recipes compare equal by memcmp.
bq_status bq_read_recipe(const bq_recipe *given, bq_recipe *recipe);

bq_status bq_check_shape(int64_t rows, int64_t cols);

// Messages call the matrix `name`, which must outlive `buffers`. A pitch of zero is filled in.
bq_status bq_read_matrix(const char *name, const bq_matrix *given, bq_matrix *matrix, bool written,
                         bq_buffers *buffers);

// Checks int4 weights, whose data a GPU needs aligned to 8 bytes.
bq_status bq_read_int4_weights(const bq_int4_weights *given, bool written, bq_int4_job *job,
                               bq_buffers *buffers);

bq_status bq_check_group_size(const char *name, int32_t group_size);

// Needs the job's x.
bq_status bq_read_groups(const bq_groups *given, bq_cast_job *job, bq_buffers *buffers);

// Appends to job->quantized, and checks the direction, layout and transform but not the buffers.
// Needs the job's recipe and shape.
bq_status bq_read_quantized(const bq_quantized *given, bq_cast_job *job);

// These check the buffers of job->quantized[output]: its scales alone, or all of them.
bq_status bq_add_scales_buffer(const bq_cast_job *job, int output, bool written,
                               bq_buffers *buffers);
bq_status bq_add_quantized_buffers(const bq_cast_job *job, int output, bq_buffers *buffers);

// Checks the given scale and the importance of job->quantized[output]. For an output,
// bq_add_quantized_buffers does that too.
bq_status bq_check_scale_inputs(const bq_cast_job *job, int output, bq_buffers *buffers);

// Needs the job's quantized operands. `given` may be null.
bq_status bq_read_options(const bq_options *given, bq_cast_job *job, bq_buffers *buffers);

// Reads a quantization's one or two outputs, then its options. `second` and `options` may be null.
bq_status bq_read_outputs(const bq_quantized *first, const bq_quantized *second,
                          const bq_options *options, bq_cast_job *job, bq_buffers *buffers);
