// The inner loop of every tuned kernel: rows x vectors sums, held in registers over a run of steps.
// Include an instruction set's vocabulary first.
#pragma once

#include "core/matmul_jobs.h"
#include "cpu/caches.h"

enum { MAX_ROWS = 8, MAX_VECTORS = 4 };

// What one step multiplies. lhs is given as words of four bytes.
typedef enum scheme {
  NIBBLES,         // four words of int16, in arrange_step's order, by eight codes in each lane
  SIGNED_NIBBLES,  // the same by int4, which it reads as 8 more
  SCALED_NIBBLES,  // the same with odd words' codes left 16 times too large, and summed in `high`
  STAGED,          // the same by the NIBBLE_OPERANDS vectors that the codes were expanded to
  OCTETS,          // two words, the even and odd int8, by eight int4, read as 8 more
  PAIRS,           // a word of int16 by two int16
  WIDENED_PAIRS,   // a word of int16 by two int8
  QUADS,           // a word of int8 by four int8, read as QUAD_BIAS more
} scheme;

enum { STREAM_PREFETCH_BYTES = 4096 };

BQ_INLINE int lhs_step_bytes(scheme how) { return how <= STAGED ? 16 : how == OCTETS ? 8 : 4; }

// The shape of a register tile. It is a constant wherever it is used, so that the loops over it
// unroll and the sums stay in registers.
typedef struct tile_form {
  scheme how;
  int rows;
  int vectors;
} tile_form;

typedef struct register_tile {
  const uint8_t *lhs;
  int64_t lhs_pitch;
  int64_t lhs_step;
  const uint8_t *rhs[MAX_VECTORS];
  int64_t rhs_step;
  sum sums[MAX_ROWS][MAX_VECTORS];
} register_tile;

// With a count in the pragma, clang would unroll by that count before inlining shows that the whole
// loop is shorter.
#if defined(__clang__) && !defined(BQ_SMALL_CODE)
#define UNROLL_FULLY _Pragma("clang loop unroll(full)")
#else
#define UNROLL_FULLY BQ_UNROLL
#endif

#define EACH_ROW(form, r) UNROLL_FULLY for (int r = 0; r < (form).rows; r++)
#define EACH_VECTOR(form, v) UNROLL_FULLY for (int v = 0; v < (form).vectors; v++)

// Fewer rows take more vectors, so that there are enough sums to hide latency.
#define VECTORS_FOR(rows) (MAX_SUMS / (rows) >= MAX_VECTORS ? MAX_VECTORS : 2)

BQ_INLINE void clear_sums(tile_form form, register_tile *t) {
  EACH_ROW(form, r) EACH_VECTOR(form, v) t->sums[r][v] = (sum){{0}, {0}};
}

BQ_INLINE lanes word_operand(scheme how, const uint8_t *rhs, int word) {
  if (how == STAGED) return load_lanes(rhs + word % NIBBLE_OPERANDS * VECTOR_BYTES);
  const lanes codes = load_lanes(rhs) ^ (how == SIGNED_NIBBLES ? 0x88888888 : 0);
  if (how != SCALED_NIBBLES) return nibble_operand(codes, word % NIBBLE_OPERANDS);
  return (lanes)((half_lanes)codes >> word / 2 * 8) & (word % 2 ? 0x00F000F0 : 0x000F000F);
}

BQ_INLINE sum add_word(scheme how, sum s, lanes operand, const uint8_t *step, int word) {
  if (how != SCALED_NIBBLES) return add_nibbles(s, operand, step, word);
  const lanes added = add_nibbles((sum){.low = word % 2 ? s.high : s.low}, operand, step, word).low;
  return word % 2 ? (sum){s.low, added} : (sum){added, s.high};
}

// Returns a sum's value. SCALED_NIBBLES saves a shift and halves each chain of additions. It is
// exact as long as `high` does not wrap, and a group has too few steps for that.
BQ_INLINE lanes value_of(scheme how, sum s) {
  return how == SCALED_NIBBLES ? s.low + (lanes)((signed_lanes)s.high >> 4) : total(s);
}

// Adds one step of a 4-bit scheme. Each order of the loops keeps the fewest values in registers for
// its number of rows.
BQ_INLINE void add_nibble_step(tile_form form, register_tile *t, const uint8_t *lhs, int64_t at) {
  if (form.rows == 1) {
    EACH_VECTOR(form, v) UNROLL_FULLY for (int word = 0; word < 4; word++) {
      const lanes operand = word_operand(form.how, t->rhs[v] + at, word);
      t->sums[0][v] = add_word(form.how, t->sums[0][v], operand, lhs, word);
    }
    return;
  }
  BQ_UNROLL for (int word = 0; word < 4; word++) {
    lanes operands[MAX_VECTORS];
    EACH_VECTOR(form, v) operands[v] = word_operand(form.how, t->rhs[v] + at, word);
    EACH_ROW(form, r) EACH_VECTOR(form, v) {
      t->sums[r][v] = add_word(form.how, t->sums[r][v], operands[v], lhs + r * t->lhs_pitch, word);
    }
  }
}

#ifndef ONLY_NIBBLES
BQ_INLINE sum add_vector(scheme how, sum s, const uint8_t *lhs, const uint8_t *rhs) {
#ifdef QUAD_BIAS
  if (how == QUADS) return add_quads(s, load_lanes(rhs) ^ QUAD_BIAS * 0x01010101u, lhs, 0);
#endif
  if (how == OCTETS) {
    const lanes codes = load_lanes(rhs) ^ 0x88888888;
    return add_octets(s, code_quad(codes, 0), code_quad(codes, 1), lhs);
  }
  return add_pairs(s, how == PAIRS ? load_lanes(rhs) : load_widened(rhs), lhs, 0);
}
#endif

BQ_INLINE void add_step(tile_form form, register_tile *t, int64_t step) {
  const uint8_t *lhs = t->lhs + step * t->lhs_step;
  const int64_t at = step * t->rhs_step;
  if (form.how <= STAGED) add_nibble_step(form, t, lhs, at);
#ifndef ONLY_NIBBLES
  if (form.how > STAGED) {
    EACH_ROW(form, r) EACH_VECTOR(form, v) {
      t->sums[r][v] = add_vector(form.how, t->sums[r][v], lhs + r * t->lhs_pitch, t->rhs[v] + at);
    }
  }
#endif
}
