// Launching a kernel on the context's stream, whose device must be current.
#pragma once

#include <atomic>

#include "gpu/runtime/device.h"

namespace bq {

// Every kernel takes one struct.
template <class Arguments>
bq_status launch(void (*kernel)(Arguments), const cudaLaunchConfig_t &config,
                 const Arguments &arguments) {
  void *pointers[] = {const_cast<Arguments *>(&arguments)};
  return check_cuda(cudaLaunchKernelExC(&config, reinterpret_cast<const void *>(kernel), pointers),
                    "launching a kernel");
}

// With `use_pdl` (programmatic dependent launch) a kernel may start before
// the previous one has ended, and must call ptx::pdl_wait before it reads that one's results.
// With `cluster_ctas`, that many neighbouring CTAs form a cluster.
template <class Arguments>
bq_status launch(void (*kernel)(Arguments), const bq_context &context, dim3 grid, dim3 threads,
                 const Arguments &arguments, int shared_bytes = 0, bool use_pdl = false,
                 unsigned cluster_ctas = 0) {
  cudaLaunchAttribute attributes[2] = {};
  unsigned count = 0;
  if (use_pdl) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (cluster_ctas) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {cluster_ctas, 1, 1};
  }
  return launch(kernel,
                {grid, threads, size_t(shared_bytes), stream_of(context), attributes, count},
                arguments);
}

// Launches a grid whose CTAs all run at once, so that they may wait for each other. That fails, and
// enqueues nothing, if the stream has too few SMs for them.
template <class Arguments>
bq_status launch_cooperatively(void (*kernel)(Arguments), const bq_context &context, dim3 grid,
                               dim3 threads, const Arguments &arguments, int shared_bytes) {
  cudaLaunchAttribute attribute = {};
  attribute.id = cudaLaunchAttributeCooperative;
  attribute.val.cooperative = 1;
  return launch(kernel, {grid, threads, size_t(shared_bytes), stream_of(context), &attribute, 1},
                arguments);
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
