#include "trial.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

enum { MOST_KERNELS = 256, LONG_RUN = 5000 };

static struct {
  int64_t trials, refused, planned, ran;
  int64_t by_kernel[MOST_KERNELS];
} counts;

void fail(const char *file, int line, const char *condition) {
  fprintf(stderr, "%s:%d: expected %s\nThe last kernel: %s\nThe last message: %s\n", file, line,
          condition, bq_last_kernel(), bq_last_error());
  abort();
}

bool is_poison(const void *start, int64_t bytes) {
  const uint8_t *first = start;
  return bytes <= 0 || (*first == POISON && !memcmp(first, first + 1, (size_t)bytes - 1));
}

void forget_message(void) { bq_recipe_named(NULL, NULL); }

bool is_accepted(bq_status status) {
  if (status == BQ_OK) return true;
  CHECK((status == BQ_INVALID_ARGUMENT || status == BQ_UNSUPPORTED) && may_be_refused);
  CHECK(bq_last_error()[0] && strcmp(bq_last_error(), "name is null"));
  return false;
}

static bq_kernel_info kernel_at(int32_t index) {
  bq_kernel_info info = {.size = sizeof info};
  CHECK(index < MOST_KERNELS && bq_kernel_at(index, &info) == BQ_OK);
  return info;
}

static void poison(uint8_t byte) {
  for (buffer *placed = buffers; placed < buffers + buffer_count; placed++) {
    if (placed->role != INPUT) memset(placed->start, byte, (size_t)placed->bytes);
  }
}

static void keep(role role, uint8_t **copies) {
  for (int i = 0; i < buffer_count; i++) {
    if (buffers[i].role == role) copies[i] = copy_of(buffers[i].start, buffers[i].bytes);
  }
}

static void check_inputs(uint8_t *const *kept) {
  for (int i = 0; i < buffer_count; i++) {
    if (buffers[i].role == INPUT) CHECK_SAME(buffers[i].start, kept[i], buffers[i].bytes);
  }
}

static void check_nothing_written(void) {
  for (buffer *placed = buffers; placed < buffers + buffer_count; placed++) {
    CHECK(placed->role != OUTPUT || is_poison(placed->start, placed->bytes));
  }
}

// ---- Planning ----

static const bq_card *draw_card(void) {
  const int32_t capability = field32(ONE_OF(80, 86, 89, 90, 90, 100, 120));
  const bq_card card = {.capability = capability,
                        .has_tma = field32(capability >= 90 && !one_in(4)),
                        .multiprocessors = field32(ONE_OF(1, 58, 132, 65535)),
                        .shared_per_block = field32(ONE_OF(48, 99, 163, 227, 1 << 14) << 10)};
  return SEALED(card);
}

static int32_t draw_setting(int64_t value) { return field32(one_in(4) ? value : 0); }

static const bq_plan *draw_plan(void) {
  may_be_refused = true;
  const bq_plan plan = {.kernel = draw_setting(below(4)),
                        .tile_rows = draw_setting(16 << below(6)),
                        .tile_cols = draw_setting(16 << below(6)),
                        .threads = draw_setting(32 << below(6)),
                        .chunks_per_thread = draw_setting(1 << below(6)),
                        .vector_bytes = draw_setting(1 << below(5)),
                        .tma_load = draw_setting(below(3)),
                        .tma_store = draw_setting(below(3))};
  return SEALED(plan);
}

// The planner's own plan is complete, fits a thread block, and is taken back as it is.
static void check_plan(const trial *trial, const bq_card *card, const bq_plan *planned) {
  CHECK(planned->kernel && planned->tma_load && planned->tma_store && planned->vector_bytes);
  CHECK(planned->threads >= 32 && planned->threads <= 1024 && planned->threads % 32 == 0);
  bq_plan again = {.size = sizeof again};
  const bq_context context = {.size = sizeof context, .card = card, .planned = &again};
  CHECK(trial->call(trial->operands, &context, planned) == BQ_OK);
  CHECK_SAME(&again.kernel, &planned->kernel, sizeof again - sizeof again.size);
}

static void plan(const trial *trial) {
  const bq_plan empty = {0};
  const bq_context context = {.size = sizeof context,
                              .backend = field32(below(2)),
                              .card = draw_card(),
                              .planned = one_in(8) ? NULL : SEALED(empty)};
  // Preparing finds no compiler.
  may_be_refused |= trial->prepares;
  // A card that has been spoiled may be refused already, and may be too short to read.
  may_be_refused = may_be_refused || context.card->shared_per_block < trial->least_card_bytes;
  const bq_plan *wanted = trial->takes_plan && one_in(2) ? draw_plan() : NULL;
  const bool accepted = ACCEPTED(trial->call(trial->operands, &context, wanted));
  ++*(accepted ? &counts.planned : &counts.refused);
  if (accepted && trial->takes_plan && context.planned) {
    check_plan(trial, context.card, context.planned);
  }
}

// ---- Running ----

static const bq_context *draw_context(void) {
  if (one_in(4)) return NULL;
  const bq_context context = {.backend = field32(BQ_CPU),
                              .device = field32(0),
                              .threads = field32(1),
                              .kernel = spoils() ? kernel_at(below(bq_kernel_count())).name : NULL};
  return SEALED(context);
}

static void check_outputs(const trial *trial, uint8_t *const *kept) {
  for (int i = 0; i < buffer_count; i++) {
    const buffer *got = &buffers[i];
    if (got->role != OUTPUT || !memcmp(got->start, kept[i], (size_t)got->bytes)) continue;
    // A spoiled size may be more than is needed.
    CHECK(trial->leaves_bytes || may_be_refused);
    for (int64_t at = 0; at < got->bytes; at++) {
      CHECK(got->start[at] == kept[i][at] ||
            (got->start[at] == OTHER_POISON && kept[i][at] == POISON));
    }
  }
}

static void compare_kernels(const trial *trial, uint8_t **kept) {
  keep(OUTPUT, kept);
  for (int32_t index = 0; index < bq_kernel_count(); index++) {
    const bq_kernel_info kernel = kernel_at(index);
    if (kernel.reason || strcmp(kernel.op, trial->op)) continue;
    const bq_context context = {
        .size = sizeof context, .threads = (int32_t)ONE_OF(1, 2, 5), .kernel = kernel.name};
    poison(OTHER_POISON);
    const bq_status status = trial->call(trial->operands, &context, NULL);
    if (status == BQ_UNSUPPORTED && kernel.limits[0]) continue;
    CHECK(status == BQ_OK && !strcmp(bq_last_kernel(), kernel.name));
    check_outputs(trial, kept);
    counts.by_kernel[index]++;
  }
  for (int i = 0; i < buffer_count; i++) {
    if (buffers[i].role == OUTPUT) memcpy(buffers[i].start, kept[i], (size_t)buffers[i].bytes);
  }
}

static bool run(const trial *trial) {
  const bq_context *context = draw_context();
  const bq_plan *wanted = spoils() ? draw_plan() : NULL;
  const bool accepted = ACCEPTED(trial->call(trial->operands, context, wanted));
  ++*(accepted ? &counts.ran : &counts.refused);
  return accepted;
}

bool run_trial(trial trial) {
  uint8_t *kept[MOST_BUFFERS];
  counts.trials++;
  keep(INPUT, kept);
  poison(POISON);
  const bool is_planned = has_phantom || trial.is_too_slow || one_in(trial.takes_plan ? 6 : 64);
  if (is_planned) plan(&trial);
  const bool has_result = !is_planned && run(&trial) && !trial.prepares && !trial.is_noop;
  // An overlap is accepted if the call has no use for one of the two buffers.
  if (has_result && has_alias) return false;
  if (has_result) {
    compare_kernels(&trial, kept);
  } else {
    check_nothing_written();
  }
  check_inputs(kept);
  return has_result;
}

void report_trials(void) {
  int reached = 0, runnable = 0;
  for (int32_t index = 0; index < bq_kernel_count(); index++) {
    const bq_kernel_info kernel = kernel_at(index);
    if (kernel.reason) continue;
    runnable++;
    reached += counts.by_kernel[index] > 0;
    if (counts.trials >= LONG_RUN && !counts.by_kernel[index]) {
      fprintf(stderr, "No input reached %s.\n", kernel.name);
    }
  }
  fprintf(stderr,
          "Calls: %" PRId64 " run, on %d of %d kernels; %" PRId64 " planned; %" PRId64
          " refused.\n",
          counts.ran, reached, runnable, counts.planned, counts.refused);
  if (counts.trials >= LONG_RUN && reached < runnable) _Exit(1);
}
