// The host side of the matrix product. All enqueue on the context's stream, whose device is
// current.
#pragma once

#include "gpu/matmul/product.h"
#include "gpu/plan/matmul.h"
#include "gpu/runtime/device.h"

namespace bq {

// The functions of the kernel table's rows.
bq_status run_prepack(const bq_call *call);
bq_status run_unprepack(const bq_call *call);
bq_status run_matmul(const bq_call *call);
bool has_weights(const void *job);

template <bq_matmul_kernel kKernel>
bool is_planned_for(const bq_call *call) {
  return static_cast<const bq_matmul_launch *>(call->plan)->kernel == kKernel;
}

// The parts of the workspace.
struct StagedX {
  float *factors;
  char *values;
  int64_t pitch;
};

bq_status stage_x(const bq_context &context, const bq_matmul_job &job, const StagedX &staged);

// Each operand type is instantiated in a file of its own, so that they compile in parallel.
template <int kDtype>
bq_status launch_mma(const bq_context &context, const bq_matmul_launch &plan,
                     const Product &product);
template <int kDtype>
bq_status launch_skinny(const bq_context &context, const bq_matmul_launch &plan,
                        const Product &product);
template <int kDtype>
bq_status launch_wgmma(const bq_context &context, const bq_matmul_launch &plan,
                       const WgmmaProduct &arguments);

}  // namespace bq
