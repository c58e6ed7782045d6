// The cards, and what every launch needs from the CUDA runtime.
#pragma once

#include <cuda.h>
#include <cuda_runtime.h>

#include "core/cast_job.h"
#include "core/dispatch.h"
#include "core/status.h"

namespace bq {

enum : uint32_t { kNeedsTma = 1 };

constexpr int kMaxDevices = 64;

struct Card {
  const char *unusable;  // the reason, or null
  bool has_tma;          // on the card, and in the code that this library holds for it
  int capability;
  int multiprocessors;
  int shared_per_multiprocessor;  // bytes
  int shared_per_block;
};

// For a device that unsupported_reason has accepted.
const Card &card(int device);

const char *unsupported_reason(uint32_t needs, int32_t device);

// Runs a kernel-table row with the context's device current, once its buffers are seen to be there.
bq_status call_on_device(const bq_kernel *kernel, const bq_context *context, const void *job,
                         const bq_buffers *buffers);

bq_status check_cuda(cudaError_t error, const char *action);

// A row-major matrix for TMA, moved in boxes whose rows are `box_bytes` long and swizzled.
// Returns false if TMA cannot take its address, pitch or size.
bool make_tensor_map(CUtensorMap *map, const void *data, int element_bytes, int64_t rows,
                     int64_t cols, int64_t pitch, int box_rows, int box_bytes);

// The same for five axes, innermost first, in boxes of 128 bytes by `box_rows`. `pitches[0]` is the
// element's size. The scheduler has seen to TMA's limits.
bq_status make_tensor_map_5d(CUtensorMap *map, const void *data, const int64_t (&sizes)[5],
                             const int64_t (&pitches)[5], int box_rows);

// The card as the scheduler sees it.
bq_card describe_card(int device);

inline cudaStream_t stream_of(const bq_context &context) {
  return static_cast<cudaStream_t>(context.stream);
}

inline bool is_aligned(const void *address, int64_t pitch, int bytes) {
  return (reinterpret_cast<uintptr_t>(address) | pitch) % bytes == 0;
}

// Every kernel takes one struct. One that starts early must wait for the previous launch itself.
template <class Arguments>
bq_status launch(void (*kernel)(Arguments), const bq_context &context, dim3 grid, int threads,
                 const Arguments &arguments, int shared_bytes = 0, bool use_pdl = false) {
  cudaLaunchAttribute early = {};
  early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  early.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config = {
      grid, dim3(threads), size_t(shared_bytes), stream_of(context), &early, use_pdl};
  void *pointers[] = {const_cast<Arguments *>(&arguments)};
  return check_cuda(cudaLaunchKernelExC(&config, reinterpret_cast<const void *>(kernel), pointers),
                    "launching a kernel");
}

// For a kernel that strides over its work, and so can do with fewer blocks.
inline dim3 strided_grid(int64_t blocks) { return bq_max(bq_min(blocks, INT32_MAX), 1); }

}  // namespace bq
