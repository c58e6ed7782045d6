// Launching a kernel on the context's stream, whose device must be current.
#pragma once

#include <atomic>

#include "gpu/runtime/device.h"

namespace bq {

// Every kernel takes one struct. With `use_pdl` (programmatic dependent launch) it may start before
// the previous kernel has ended, and must call ptx::pdl_wait before it reads that one's results.
// With `cluster_ctas`, that many neighbouring CTAs form a cluster. The CTAs of a cooperative launch
// all run at once, so they may wait for each other; it fails if the stream has too few SMs for
// that.
template <class Arguments>
bq_status launch(void (*kernel)(Arguments), const bq_context &context, dim3 grid, dim3 threads,
                 const Arguments &arguments, int shared_bytes = 0, bool use_pdl = false,
                 unsigned cluster_ctas = 0, bool is_cooperative = false) {
  cudaLaunchAttribute attributes[3] = {};
  unsigned count = 0;
  if (use_pdl) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (cluster_ctas) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {cluster_ctas, 1, 1};
  }
  if (is_cooperative) {
    attributes[count].id = cudaLaunchAttributeCooperative;
    attributes[count++].val.cooperative = 1;
  }
  const cudaLaunchConfig_t config = {grid,       threads, size_t(shared_bytes), stream_of(context),
                                     attributes, count};
  void *pointers[] = {const_cast<Arguments *>(&arguments)};
  return check_cuda(cudaLaunchKernelExC(&config, reinterpret_cast<const void *>(kernel), pointers),
                    "launching a kernel");
}

// Lets a kernel have all of a CTA's shared memory, less its static part, as dynamic shared memory.
// Without this the limit is 48 KiB. CUDA is told once for each device.
template <auto kKernel>
bq_status allow_all_shared_memory(int device, int static_bytes) {
  static std::atomic<bool> is_allowed[kMaxDevices];
  if (is_allowed[device]) return BQ_OK;
  const int bytes = card(device).shared_per_block - static_bytes;
  BQ_TRY(
      check_cuda(cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes),
                 "reserving shared memory"));
  is_allowed[device] = true;
  return BQ_OK;
}

// Clamps the grid of a kernel that has a grid-stride loop, and so is right with any number of CTAs.
inline dim3 strided_grid(int64_t ctas) { return bq_max(bq_min(ctas, INT32_MAX), 1); }

}  // namespace bq
