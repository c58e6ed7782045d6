// The CPU kernel table. Each family lists its own rows, fastest first.
#include "core/dispatch.h"
#include "cpu/casts/table_rows.h"
#include "cpu/features.h"
#include "cpu/float_mode.h"
#include "cpu/fusion/table_rows.h"
#include "cpu/matmul/table_rows.h"

// clang-format off
static const bq_kernel rows[] = {
    BQ_CAST_KERNELS
    BQ_FUSION_KERNELS
    BQ_MATMUL_KERNELS
};
// clang-format on

static bq_status call(const bq_kernel *kernel, const bq_context *context, const void *job,
                      const bq_buffers *buffers) {
  (void)buffers;
  const bq_float_mode callers_mode = bq_enter_float_mode();
  const bq_status status = kernel->run(kernel, context, job);
  bq_leave_float_mode(callers_mode);
  return status;
}

const bq_kernel_table bq_cpu_table = {rows, BQ_COUNT(rows), bq_cpu_unsupported_reason, call};
