// Fused kernels, loaded once for the life of the process.
#pragma once

#include "gpu/jit/codegen.h"
#include "gpu/runtime/device.h"

namespace bq {

// Compiles and loads a variant on first use. The device must be current. The kernel is allowed all
// of a CTA's shared memory.
bq_status load_kernel(int device, const bq_variant &variant, void **kernel);

template <class Arguments>
bq_status load_kernel(int device, const bq_variant &variant, void (**kernel)(Arguments)) {
  return load_kernel(device, variant, reinterpret_cast<void **>(kernel));
}

}  // namespace bq
