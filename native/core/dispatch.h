// Operations, the kernel tables, and dispatch through them.
#pragma once

#include "blockquant.h"
#include "core/base.h"

typedef struct bq_call bq_call;

// The descriptor of an operation. core/ops.h lists them all. An op whose GPU kernels have no
// settings needs only a name.
typedef struct bq_op {
  const char *name;
  // The planner, which resolves call->wanted_plan for this card into call->plan. Dispatch calls it
  // before every GPU launch and in every dry run, so a reported plan is the one that would run.
  bq_status (*plan)(const bq_card *card, const bq_call *call);
  // In a dry run of a bq_prepare_ call, compiles the plan's kernels into the disk cache.
  bq_status (*precompile)(const bq_card *card, const bq_call *call);
  // At the end of a dry run, copies the public part of call->plan to the caller.
  bq_status (*report)(const bq_call *call);
} bq_op;

// A row of a kernel table.
typedef struct bq_kernel {
  const char *name;
  const bq_op *op;
  uint32_t
      needs;  // an instruction set or a GPU feature, as the table's unsupported_reason takes it
  bq_status (*run)(const bq_call *call);
  const void *detail;  // tells apart the rows that share one `run`
  // A kernel that takes only some jobs says which, in words and as a test.
  const char *limits;
  bool (*accepts)(const void *job);
  // If this returns false, dispatch passes over the row unless it is forced. The call is planned.
  bool (*prefers)(const bq_call *call);
} bq_kernel;

// One call of an op, on its way from an entry point to a kernel. The op decides the types behind
// `job`, `wanted_plan` and `plan`.
struct bq_call {
  // The entry point sets these.
  const bq_op *op;
  const void *job;          // the validated operands
  const void *wanted_plan;  // the caller's plan, not yet validated, or null
  void *plan;               // room for the planner's result, if the op has a planner
  bool prepares;            // compile and load the kernels, but launch nothing
  // Dispatch sets these.
  bq_context context;
  const bq_kernel *kernel;  // the row that runs; while planning, the forced row or null
};

// A buffer that a call reads or writes.
typedef struct bq_buffer {
  const char *name;
  const void *start;
  int64_t bytes;
  int32_t alignment;  // that a GPU needs; a CPU takes any address
  bool written;
} bq_buffer;

enum { BQ_MAX_BUFFERS = 40 };

typedef struct bq_buffers {
  bq_buffer list[BQ_MAX_BUFFERS];
  int count;  // may pass BQ_MAX_BUFFERS, and dispatch then refuses the call
} bq_buffers;

// A backend.
typedef struct bq_kernel_table {
  const bq_kernel *rows;  // within an op, fastest first
  int count;
  // Says why a kernel with these needs cannot run on the device, or returns null if it can.
  // Device -1 is the current one.
  const char *(*unsupported_reason)(uint32_t needs, int32_t device);
  // Describes a usable device to the planners. It is null for a backend that takes no plans.
  bq_card (*describe_card)(int32_t device);
  // Runs call->kernel, with whatever state and buffer checks the backend needs around it.
  bq_status (*run)(bq_call *call, const bq_buffers *buffers);
} bq_kernel_table;

BQ_EXTERN const bq_kernel_table bq_cpu_table;
BQ_EXTERN const bq_kernel_table bq_cuda_table;

// Lists a buffer for the checks of bq_dispatch. An empty buffer is left out, so it may be null.
BQ_EXTERN void bq_add_buffer(bq_buffers *buffers, const char *name, const void *start,
                             int64_t bytes, int32_t alignment, bool written);

// Copies and checks a caller's context, which may be null.
BQ_EXTERN bq_status bq_read_context(const bq_context *given, bq_context *context);

// Describes the GPU of a checked context: its own card if it has one, and else its device.
BQ_EXTERN bq_status bq_card_of(const bq_context *context, bq_card *card);

// Checks the context and the buffers, plans the call if it is for a GPU, and runs the forced kernel
// or the op's best one. If the context has a card, this is a dry run, which launches nothing.
BQ_EXTERN bq_status bq_dispatch(const bq_context *context, bq_call *call,
                                const bq_buffers *buffers);
