// The kernel tables, and dispatch through them.
#pragma once

#include "blockquant.h"
#include "core/base.h"

typedef struct bq_kernel bq_kernel;

// `job` is the validated call, of the type that the op's entry points pass: a bq_cast_job for the
// ops of job.h.
struct bq_kernel {
  const char *name;
  const char *op;
  uint32_t needs;  // what the backend's unsupported_reason takes
  bq_status (*run)(const bq_kernel *kernel, const bq_context *context, const void *job);
  const void *detail;  // for `run`, which several rows may share
  // For a kernel that takes only some calls: which, in words and as a test.
  const char *limits;
  bool (*accepts)(const void *job);
  // For a kernel that is slower than a later row on some calls, and then runs only when forced.
  bool (*prefers)(const void *job);
};

// A buffer that a call reads or writes.
typedef struct bq_buffer {
  const char *name;
  const void *start;
  int64_t bytes;
  int32_t alignment;  // what a GPU needs
  bool written;
} bq_buffer;

typedef struct bq_buffers {
  bq_buffer list[40];
  int count;
} bq_buffers;

typedef struct bq_kernel_table {
  const bq_kernel *rows;  // within an op, fastest first
  int count;
  // Why a kernel with these needs cannot run on the device, or on any if that is -1; else null.
  const char *(*unsupported_reason)(uint32_t needs, int32_t device);
  // Runs the kernel with whatever state and buffer checks the backend needs around it.
  bq_status (*call)(const bq_kernel *kernel, const bq_context *context, const void *job,
                    const bq_buffers *buffers);
} bq_kernel_table;

BQ_EXTERN const bq_kernel_table bq_cpu_table;
BQ_EXTERN const bq_kernel_table bq_cuda_table;

// Notes a buffer for the checks of bq_dispatch. An empty one may be null.
BQ_EXTERN void bq_add_buffer(bq_buffers *buffers, const char *name, const void *start,
                             int64_t bytes, int32_t alignment, bool written);

// Checks the context and the buffers, then runs the forced kernel or the op's best one.
// Kernels get a context whose `threads` is the real count.
BQ_EXTERN bq_status bq_dispatch(const bq_context *context, const char *op, const void *job,
                                const bq_buffers *buffers);
