// The CUDA devices: what each can do, and running a kernel-table row on one.
#pragma once

#include <cuda_runtime.h>

#include "core/dispatch.h"
#include "core/status.h"

namespace bq {

// The bits of a row's `needs`.
enum : uint32_t { kNeedsTma = 1, kNeedsHopper = 2 };

constexpr int kMaxDevices = 64;

struct Card {
  const char *unusable;  // the reason, or null
  bool has_tma;          // on the card, and in the code that this library holds for it
  int capability;
  int multiprocessors;
  int shared_per_multiprocessor;  // bytes
  int shared_per_block;
};

// Queries a device on first use. Its ordinal must have passed unsupported_reason.
const Card &card(int device);

// These three are the functions of bq_cuda_table. The last makes the context's device current, and
// checks that each buffer is aligned and lies on that device.
const char *unsupported_reason(uint32_t needs, int32_t device);
bq_card describe_card(int32_t device);
bq_status run_on_device(bq_call *call, const bq_buffers *buffers);

// Turns a CUDA error into BQ_DEVICE_ERROR, with the message "CUDA failed while <action>".
bq_status check_cuda(cudaError_t error, const char *action);

// Looks a driver function up through the runtime, so that the library loads without a driver.
cudaError_t find_driver_function(const char *name, void **function);

inline cudaStream_t stream_of(const bq_context &context) {
  return static_cast<cudaStream_t>(context.stream);
}

inline bool is_aligned(const void *address, int64_t pitch, int bytes) {
  return (reinterpret_cast<uintptr_t>(address) | pitch) % bytes == 0;
}

}  // namespace bq
