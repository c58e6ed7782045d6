// Fused kernels, loaded once for the life of the process.
#pragma once

#include "gpu/jit/codegen.h"
#include "gpu/runtime/device.h"

namespace bq {

// The kernel of a variant for the current device, which may use all of its shared memory.
bq_status load_kernel(int device, const bq_variant &variant, void **kernel);

template <class Arguments>
bq_status load_kernel(int device, const bq_variant &variant, void (**kernel)(Arguments)) {
  return load_kernel(device, variant, reinterpret_cast<void **>(kernel));
}

}  // namespace bq
