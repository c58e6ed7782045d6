#include "core/dispatch.h"

#include <string.h>

#include "core/status.h"
#include "gpu/plan/plan.h"

#ifndef BQ_WITH_CUDA
const bq_kernel_table bq_cuda_table = {0};

bq_status bq_describe_card(int32_t device, bq_card *card) {
  (void)device, (void)card;
  return bq_fail(BQ_UNSUPPORTED,
                 "there is no card to describe: this library was built without nvcc");
}
#endif

static const bq_kernel_table *const tables[] = {[BQ_CPU] = &bq_cpu_table,
                                                [BQ_CUDA] = &bq_cuda_table};
static const char *const backend_names[] = {[BQ_CPU] = "CPU", [BQ_CUDA] = "CUDA"};

static _Thread_local const char *last_kernel = "";

const char *bq_last_kernel(void) { return last_kernel; }

int32_t bq_kernel_count(void) { return bq_cpu_table.count + bq_cuda_table.count; }

bq_status bq_kernel_at(int32_t index, bq_kernel_info *info) {
  BQ_TRY(bq_require_range("index", index, 0, bq_kernel_count() - 1));
  int32_t backend = 0;
  while (index >= tables[backend]->count) index -= tables[backend++]->count;
  const bq_kernel *kernel = &tables[backend]->rows[index];
  const bq_kernel_info row = {
      .backend = backend,
      .name = kernel->name,
      .op = kernel->op,
      .limits = kernel->limits ? kernel->limits : "",
      .reason = tables[backend]->unsupported_reason(kernel->needs, -1),
  };
  return bq_write_struct("info", info, &row, sizeof row, BQ_SIZE_THROUGH(bq_kernel_info, reason));
}

void bq_add_buffer(bq_buffers *buffers, const char *name, const void *start, int64_t bytes,
                   int32_t alignment, bool written) {
  if (bytes > 0)
    buffers->list[buffers->count++] = (bq_buffer){name, start, bytes, alignment, written};
}

static bool overlap(const bq_buffer *a, const bq_buffer *b) {
  const uintptr_t first = (uintptr_t)a->start, second = (uintptr_t)b->start;
  return first < second ? second - first < (uint64_t)a->bytes : first - second < (uint64_t)b->bytes;
}

static bq_status check_buffers(const bq_buffers *buffers) {
  for (const bq_buffer *a = buffers->list; a < buffers->list + buffers->count; a++) {
    BQ_REQUIRE(a->start, "%s is null", a->name);
    for (const bq_buffer *b = buffers->list; b < a; b++) {
      BQ_REQUIRE(!((a->written || b->written) && overlap(a, b)), "%s overlaps %s", a->name,
                 b->name);
    }
  }
  return BQ_OK;
}

static bq_status read_context(const bq_context *given, bq_context *context) {
  *context = (bq_context){0};
  if (given) {
    BQ_TRY(bq_read_struct("context", given, context, sizeof *context,
                          BQ_SIZE_THROUGH(bq_context, kernel)));
  }
  BQ_TRY(bq_require_range("context->backend", context->backend, 0, BQ_COUNT(tables) - 1));
  BQ_TRY(bq_require_range("context->device", context->device, 0, INT32_MAX));
  BQ_TRY(bq_require_range("threads", context->threads, 0, BQ_MAX_THREADS));
  if (context->backend == BQ_CPU && !context->threads) context->threads = bq_get_threads();
  if (!tables[context->backend]->count && !context->card) {
    return bq_fail(BQ_UNSUPPORTED, "this library was built without nvcc, and has no CUDA kernels");
  }
  return BQ_OK;
}

static bq_status choose_kernel(const bq_context *context, const char *op, const void *job,
                               const bq_kernel **chosen) {
  const bq_kernel_table *table = tables[context->backend];
  const char *backend = backend_names[context->backend];
  const char *forced = context->kernel;
  const char *reason = "there is none";
  for (const bq_kernel *kernel = table->rows; kernel < table->rows + table->count; kernel++) {
    if (strcmp(kernel->op, op) != 0 || (forced && strcmp(kernel->name, forced) != 0)) continue;
    reason = table->unsupported_reason(kernel->needs, context->device);
    const bool accepted = !kernel->accepts || kernel->accepts(job);
    if (forced && reason) return bq_fail(BQ_UNSUPPORTED, "%s cannot run: %s", forced, reason);
    if (forced && !accepted) {
      return bq_fail(BQ_UNSUPPORTED, "%s takes only %s", forced, kernel->limits);
    }
    if (!reason && accepted && (forced || !kernel->prefers || kernel->prefers(job))) {
      *chosen = kernel;
      return BQ_OK;
    }
  }
  BQ_REQUIRE(!forced, "no %s kernel for %s is named \"%.100s\"", backend, op, forced);
  return bq_fail(BQ_UNSUPPORTED, "no %s kernel can run this %s: %s", backend, op,
                 reason ? reason : "none takes these arguments");
}

bq_status bq_dispatch(const bq_context *given, const char *op, const void *job,
                      const bq_buffers *buffers) {
  bq_context context;
  const bq_kernel *kernel = NULL;
  BQ_TRY(read_context(given, &context));
  BQ_TRY(check_buffers(buffers));
  if (context.card) return bq_plan_call(&context, op, job);
  BQ_REQUIRE(context.backend != BQ_CPU || strcmp(op, "quantize") ||
                 !((const bq_cast_job *)job)->options.plan,
             "a plan was given, but plans are for GPUs and this call is on the CPU");
  BQ_TRY(choose_kernel(&context, op, job, &kernel));
  BQ_TRY(tables[context.backend]->call(kernel, &context, job, buffers));
  last_kernel = kernel->name;
  return BQ_OK;
}
