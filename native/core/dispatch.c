#include "core/dispatch.h"

#include <string.h>

#include "core/status.h"

#ifndef BQ_WITH_CUDA
const bq_kernel_table bq_cuda_table = {0};

bq_status bq_describe_card(int32_t device, bq_card *card) {
  (void)device;
  (void)card;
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
      .op = kernel->op->name,
      .limits = kernel->limits ? kernel->limits : "",
      .reason = tables[backend]->unsupported_reason(kernel->needs, -1),
  };
  return bq_write_struct("info", info, &row, sizeof row, BQ_SIZE_THROUGH(bq_kernel_info, reason));
}

void bq_add_buffer(bq_buffers *buffers, const char *name, const void *start, int64_t bytes,
                   int32_t alignment, bool written) {
  if (bytes <= 0) return;
  if (buffers->count < BQ_MAX_BUFFERS) {
    buffers->list[buffers->count] = (bq_buffer){name, start, bytes, alignment, written};
  }
  buffers->count++;
}

static bool overlap(const bq_buffer *a, const bq_buffer *b) {
  const uintptr_t first = (uintptr_t)a->start, second = (uintptr_t)b->start;
  return first < second ? second - first < (uint64_t)a->bytes : first - second < (uint64_t)b->bytes;
}

static bq_status check_buffers(const bq_buffers *buffers) {
  if (buffers->count > BQ_MAX_BUFFERS) {
    return bq_fail(BQ_UNSUPPORTED, "the call has %d buffers; the limit is %d", buffers->count,
                   BQ_MAX_BUFFERS);
  }
  for (const bq_buffer *a = buffers->list; a < buffers->list + buffers->count; a++) {
    BQ_REQUIRE(a->start, "%s is null", a->name);
    for (const bq_buffer *b = buffers->list; b < a; b++) {
      BQ_REQUIRE(!((a->written || b->written) && overlap(a, b)), "%s overlaps %s", a->name,
                 b->name);
    }
  }
  return BQ_OK;
}

bq_status bq_read_context(const bq_context *given, bq_context *context) {
  *context = (bq_context){0};
  if (given) {
    BQ_TRY(bq_read_struct("context", given, context, sizeof *context,
                          BQ_SIZE_THROUGH(bq_context, kernel)));
  }
  context->size = sizeof *context;  // so that the copy can be passed on as a context
  BQ_TRY(bq_require_range("context->backend", context->backend, 0, BQ_COUNT(tables) - 1));
  BQ_TRY(bq_require_range("context->device", context->device, 0, INT32_MAX));
  BQ_TRY(bq_require_range("threads", context->threads, 0, BQ_MAX_THREADS));
  if (!tables[context->backend]->count && !context->card) {
    return bq_fail(BQ_UNSUPPORTED, "this library was built without nvcc, and has no CUDA kernels");
  }
  return BQ_OK;
}

bq_status bq_card_of(const bq_context *context, bq_card *card) {
  if (!context->card) {
    card->size = sizeof *card;
    return bq_describe_card(context->device, card);
  }
  BQ_TRY(bq_read_struct("card", context->card, card, sizeof *card,
                        BQ_SIZE_THROUGH(bq_card, shared_per_block)));
  BQ_TRY(bq_require_range("card.capability", card->capability, 80, 999));
  BQ_TRY(bq_require_range("card.has_tma", card->has_tma, 0, card->capability >= 90));
  BQ_TRY(bq_require_range("card.multiprocessors", card->multiprocessors, 1, 65535));
  return bq_require_range("card.shared_per_block", card->shared_per_block, 48 << 10, 1 << 24);
}

static bq_status dry_run(const bq_call *call) {
  const bq_op *op = call->op;
  bq_card card;
  BQ_TRY(bq_card_of(&call->context, &card));
  if (op->plan) BQ_TRY(op->plan(&card, call));
  if (op->precompile && call->prepares) BQ_TRY(op->precompile(&card, call));
  return op->report ? op->report(call) : BQ_OK;
}

static bq_status find_forced_kernel(const bq_kernel_table *table, bq_call *call) {
  const char *forced = call->context.kernel;
  for (const bq_kernel *kernel = table->rows; kernel < table->rows + table->count; kernel++) {
    if (kernel->op != call->op || strcmp(kernel->name, forced) != 0) continue;
    const char *reason = table->unsupported_reason(kernel->needs, call->context.device);
    if (reason) return bq_fail(BQ_UNSUPPORTED, "%s cannot run: %s", forced, reason);
    if (kernel->accepts && !kernel->accepts(call->job)) {
      return bq_fail(BQ_UNSUPPORTED, "%s takes only %s", forced, kernel->limits);
    }
    call->kernel = kernel;
    return BQ_OK;
  }
  return bq_fail(BQ_INVALID_ARGUMENT, "no %s kernel for %s is named \"%.100s\"",
                 backend_names[call->context.backend], call->op->name, forced);
}

static bq_status refuse_call(const bq_call *call, const char *reason) {
  return bq_fail(BQ_UNSUPPORTED, "no %s kernel can run this %s: %s",
                 backend_names[call->context.backend], call->op->name, reason);
}

static bq_status plan_for_device(const bq_kernel_table *table, const bq_call *call) {
  if (!call->op->plan) return BQ_OK;
  const char *reason = table->unsupported_reason(0, call->context.device);
  if (reason) return refuse_call(call, reason);
  const bq_card card = table->describe_card(call->context.device);
  return call->op->plan(&card, call);
}

static bq_status choose_kernel(const bq_kernel_table *table, bq_call *call) {
  const char *reason = "there is none";
  for (const bq_kernel *kernel = table->rows; kernel < table->rows + table->count; kernel++) {
    if (kernel->op != call->op) continue;
    reason = table->unsupported_reason(kernel->needs, call->context.device);
    if (!reason && (!kernel->accepts || kernel->accepts(call->job)) &&
        (!kernel->prefers || kernel->prefers(call))) {
      call->kernel = kernel;
      return BQ_OK;
    }
  }
  return refuse_call(call, reason ? reason : "none takes these arguments");
}

bq_status bq_dispatch(const bq_context *context, bq_call *call, const bq_buffers *buffers) {
  BQ_TRY(bq_read_context(context, &call->context));
  BQ_TRY(check_buffers(buffers));
  if (call->context.card) return dry_run(call);
  const bq_kernel_table *table = tables[call->context.backend];
  BQ_REQUIRE(table->describe_card || !call->wanted_plan,
             "a plan was given, but plans are for GPUs and this call is on the CPU");
  if (call->context.kernel) BQ_TRY(find_forced_kernel(table, call));
  if (table->describe_card) BQ_TRY(plan_for_device(table, call));
  if (!call->kernel) BQ_TRY(choose_kernel(table, call));
  BQ_TRY(table->run(call, buffers));
  last_kernel = call->kernel->name;
  return BQ_OK;
}
