// The CPU kernel table. Each family lists its own rows, fastest first.
#include "core/dispatch.h"
#include "cpu/casts/table_rows.h"
#include "cpu/features.h"
#include "cpu/float_mode.h"
#include "cpu/fusion/table_rows.h"
#include "cpu/integer/table_rows.h"
#include "cpu/matmul/table_rows.h"
#include "cpu/tensor_core/table_rows.h"

// clang-format off
static const bq_kernel rows[] = {
    BQ_CAST_KERNELS
    BQ_FUSION_KERNELS
    BQ_MATMUL_KERNELS
    BQ_INTEGER_KERNELS
    BQ_TENSOR_CORE_KERNELS
};
// clang-format on

// Kernels get a context whose `threads` is the real count.
static bq_status run(bq_call *call, const bq_buffers *buffers) {
  (void)buffers;
  if (call->prepares) return BQ_OK;  // a CPU has nothing to compile
  if (!call->context.threads) call->context.threads = bq_get_threads();
  const bq_float_mode callers_mode = bq_enter_float_mode();
  const bq_status status = call->kernel->run(call);
  bq_leave_float_mode(callers_mode);
  return status;
}

const bq_kernel_table bq_cpu_table = {.rows = rows,
                                      .count = BQ_COUNT(rows),
                                      .unsupported_reason = bq_cpu_unsupported_reason,
                                      .run = run};
