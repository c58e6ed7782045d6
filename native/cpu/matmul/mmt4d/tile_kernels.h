// The mmt4d tile functions. Include a vocabulary first, then expand DEFINE_TILE over its tiles.
#pragma once

#include "cpu/matmul/mmt4d/mmt4d.h"
#include "cpu/matmul/register_tile.h"

// With one or two rows, memory sets the pace. Each vector then lies in a tile of its own, and so is
// a separate stream from memory. More than two streams do not help, and one is enough for a single
// row that needs no widening.
#define FEW_ROWS_VECTORS(how, rows) ((how) == PAIRS ? (rows) : 2)
#define TILE_VECTORS(how, rows) \
  ((rows) <= 2 && (how) >= PAIRS && LANES >= 8 ? FEW_ROWS_VECTORS(how, rows) : VECTORS_FOR(rows))

// Returns the bias that the scheme adds to each element of rhs. multiply_tile takes it out again.
BQ_INLINE uint32_t rhs_bias(scheme how) {
#ifdef QUAD_BIAS
  if (how == QUADS) return QUAD_BIAS;
#endif
  return how == SIGNED_NIBBLES || how == OCTETS ? 8 : 0;
}

BQ_INLINE void prepare_step(scheme how, uint8_t *to, const uint8_t *from) {
  if (how == NIBBLES || how == SIGNED_NIBBLES) {
    arrange_step(to, from);
  } else if (how == OCTETS) {
    for (int i = 0; i < 8; i++) to[i] = from[i % 4 * 2 + i / 4];
  } else if (how == WIDENED_PAIRS) {
    memcpy(to, (int16_t[]){(int8_t)from[0], (int8_t)from[1]}, 4);
  } else {
    memcpy(to, from, 4);
  }
}

BQ_INLINE uint32_t prepare_row(scheme how, uint8_t *restrict to, const uint8_t *restrict from,
                               int64_t stride, int64_t steps) {
  const int bytes = lhs_step_bytes(how);
  for (int64_t step = 0; step < steps; step++) {
    prepare_step(how, to + step * bytes, from + step * stride);
  }
  uint32_t row_sum = 0;
  if (how == SIGNED_NIBBLES) {
    for (int64_t step = 0; step < steps; step++) {
      int16_t elements[8];
      memcpy(elements, from + step * stride, sizeof elements);
      for (int i = 0; i < 8; i++) row_sum += (uint32_t)elements[i];
    }
  } else if (rhs_bias(how)) {
    for (int64_t i = 0; i < steps * bytes; i++) row_sum += (uint32_t)(int8_t)to[i];
  }
  return row_sum;
}

BQ_INLINE void run_step(tile_form form, register_tile *t, int64_t step) {
  if (form.rows <= 2) {
    EACH_VECTOR(form, v) bq_prefetch_at(t->rhs[v], step * t->rhs_step + STREAM_PREFETCH_BYTES);
  }
  add_step(form, t, step);
}

BQ_INLINE void multiply_tile(scheme how, int rows, const bq_tile_call *call) {
  register_tile tile, *t = &tile;
  const tile_form form = {how, rows, TILE_VECTORS(how, rows)};
  t->lhs = call->lhs;
  t->lhs_pitch = call->lhs_pitch;
  t->lhs_step = lhs_step_bytes(how);
  t->rhs_step = call->rhs_step;
  EACH_VECTOR(form, v) t->rhs[v] = call->rhs[v];
  clear_sums(form, t);
  int64_t step = 0;
  // A step of one word is too short to pay for an iteration of the loop, so take four at once.
  for (; how >= PAIRS && step + 4 <= call->steps; step += 4) {
    BQ_UNROLL for (int i = 0; i < 4; i++) run_step(form, t, step + i);
  }
  for (; step < call->steps; step++) run_step(form, t, step);
  // A vector may repeat and acc may be out, so a row is read whole before it is written.
  EACH_ROW(form, r) {
    const int64_t row = r * call->out_pitch;
    lanes values[MAX_VECTORS];
    EACH_VECTOR(form, v) values[v] = total(t->sums[r][v]) - rhs_bias(how) * call->row_sums[r];
    if (call->acc)
      EACH_VECTOR(form, v) values[v] += load_lanes(call->acc + row + call->out_offsets[v]);
    EACH_VECTOR(form, v) store_lanes(call->out + row + call->out_offsets[v], values[v]);
  }
}

#define DEFINE_TILE(isa, types, m0, n0, k0, how)                                                \
  static uint32_t prepare_##how##_##m0(uint8_t *to, const uint8_t *from, int64_t stride,        \
                                       int64_t steps) {                                         \
    return prepare_row(how, to, from, stride, steps);                                           \
  }                                                                                             \
  static void multiply_##how##_##m0(const bq_tile_call *call) { multiply_tile(how, m0, call); } \
  const bq_tile_kernel BQ_TILE_SYMBOL(isa, types, m0, n0, k0) = {                               \
      BQ_TYPES_##types,      {m0, n0, k0},         LANES,                                       \
      TILE_VECTORS(how, m0), prepare_##how##_##m0, multiply_##how##_##m0};
