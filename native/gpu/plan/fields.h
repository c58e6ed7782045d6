// What the planners share: resolving a plan's open fields, and deciding how an input can be read.
#pragma once

#include "gpu/plan/plan.h"

enum { CHUNK = 16 };  // bytes

// Starts call->plan as a copy of the caller's plan, whose zero fields are still open.
bq_status bq_read_plan(const bq_call *call);

static inline const char *name_of_kernel(const bq_plan *plan) {
  static const char *const names[] = {"open", "rows", "tiles", "gather", "direct", "resident"};
  return names[plan->kernel];
}

// Whether a plan that leaves the kernel open sets a field that only a tile kernel has.
static inline bool asks_for_tiles(const bq_plan *plan) {
  return plan->tile_rows || plan->tile_cols || plan->tma_load == BQ_SWITCH_ON ||
         plan->tma_store == BQ_SWITCH_ON;
}

// Sets an open field to `chosen`. A field that the caller gave must be a power of two in the range.
static inline bq_status resolve_field(const char *name, int32_t *field, int32_t chosen,
                                      int32_t least, int32_t most) {
  if (!*field) {
    *field = chosen;
    return BQ_OK;
  }
  BQ_REQUIRE(least != most || *field == least, "plan.%s is %d; for this call expected %d", name,
             *field, least);
  BQ_REQUIRE(least == most || (*field >= least && *field <= most && !(*field & (*field - 1))),
             "plan.%s is %d; for this call expected a power of two from %d to %d", name, *field,
             least, most);
  return BQ_OK;
}

static inline bq_status require_field(const char *name, int32_t *field, int32_t value) {
  BQ_REQUIRE(value || !*field, "plan.%s is %d, but this call's kernel has no such setting", name,
             *field);
  return resolve_field(name, field, value, value, value);
}

static inline bq_status require_tile(bq_plan *plan, int32_t size) {
  BQ_TRY(require_field("tile_rows", &plan->tile_rows, size));
  return require_field("tile_cols", &plan->tile_cols, size);
}

// Resolves a TMA switch, which is on by default if TMA `helps` and can be used. `reason` says why
// it cannot, or is null.
static inline bq_status resolve_tma(const char *name, int32_t *field, bool helps,
                                    const bq_card *card, const char *reason) {
  if (!card->has_tma) reason = "the card, or the library's code for it, has no TMA";
  BQ_REQUIRE(*field != BQ_SWITCH_ON || !reason, "plan.%s is on, but %s", name, reason);
  if (!*field) *field = helps && !reason ? BQ_SWITCH_ON : BQ_SWITCH_OFF;
  return BQ_OK;
}

static inline bq_status refuse_tma(const bq_card *card, bq_plan *plan) {
  BQ_TRY(resolve_tma("tma_load", &plan->tma_load, false, card, "only the tile kernel uses TMA"));
  return resolve_tma("tma_store", &plan->tma_store, false, card, "only the tile kernel uses TMA");
}

static inline bq_status clear_tile_fields(const bq_card *card, bq_plan *plan) {
  BQ_TRY(require_tile(plan, 0));
  return refuse_tma(card, plan);
}

static inline bq_status resolve_vector_bytes(bq_plan *plan, int32_t element_bytes) {
  if (!plan->vector_bytes) plan->vector_bytes = CHUNK;
  BQ_REQUIRE(plan->vector_bytes == CHUNK || plan->vector_bytes == element_bytes,
             "plan.vector_bytes is %d; expected 16, or the element's %d", plan->vector_bytes,
             element_bytes);
  return BQ_OK;
}

static inline bool is_aligned(const void *address, int64_t pitch) {
  return ((uintptr_t)address | (uint64_t)pitch) % CHUNK == 0;
}

static inline bool fits_tma(int64_t size, int64_t pitch) {
  return size > 0 && size <= INT32_MAX - BQ_MAX_BOX_ROWS && pitch < INT64_C(1) << 40;
}

// Whether every line of an input along this axis starts at a multiple of 16 bytes.
static inline bool has_aligned_lines(const bq_sources *sources, int input, int32_t bytes,
                                     int along) {
  const bq_input *given = &sources->inputs[input];
  int64_t pitches = 0;
  for (int axis = 0; axis < sources->rank; axis++) {
    if (axis != along) pitches |= given->strides[axis] * bytes;
  }
  return is_aligned(given->data, pitches);
}

static inline bq_access access_of(const bq_sources *sources, int input, int32_t bytes, int along,
                                  bool whole, const bq_plan *plan) {
  const int64_t stride = sources->inputs[input].strides[along];
  if (stride == 0) return BQ_ACCESS_BROADCAST;
  if (stride > 1 || plan->vector_bytes != CHUNK) return BQ_ACCESS_STRIDED;
  return whole && has_aligned_lines(sources, input, bytes, along) ? BQ_ACCESS_ALIGNED
                                                                  : BQ_ACCESS_SHIFTED;
}
