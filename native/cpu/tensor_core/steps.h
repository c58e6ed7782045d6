// Chains of tensor-core steps, with one output in each lane. Include a lane vocabulary first.
#pragma once

#include "cpu/tensor_core/inputs.h"
#include "cpu/tensor_core/signed_lanes.h"

// A step stays in float32 if its exponent is at most this, so that no term or sum overflows, and
// if its quantum is at least 2^LEAST_QUANTUM, so that a product which underflows is cut to zero.
enum { GREATEST_EXPONENT = 110, LEAST_QUANTUM = -125 };

// A step's sum is a whole number of quanta, of up to 48 bits. It is high * 2^low_bits + low.
typedef struct quanta {
  bq_i32 high, low;
} quanta;

BQ_INLINE int32_t low_bits(bq_unit unit) { return unit.products_per_term > 1 ? 24 : 8; }

BQ_INLINE void add_quanta(bq_unit unit, quanta *sum, bq_i32 count) {
  sum->high += count >> low_bits(unit);
  sum->low += count & ((1 << low_bits(unit)) - 1);
}

// The inputs of one step: a line of x, which every lane meets, and a line of weights in each lane.
typedef struct step_operands {
  bq_step_inputs x;
  const bq_f32 *values;
  const bq_u32 *exponent_pairs;
} step_operands;

BQ_INLINE bq_f32 product(step_operands in, int32_t k) {
  return in.values[k] * in.x.values[k * BQ_LANES];
}

#if BQ_LANES == 1
// With one lane a line's inputs are adjacent, so a compiler can vectorize a loop along K, unless it
// has unrolled it.
#define ALONG_K _Pragma("GCC unroll 1")

BQ_INLINE bq_u32 largest_product_exponent(bq_unit unit, step_operands in) {
  typedef int16_t __attribute__((may_alias)) half;
  const half *a = (const half *)in.x.exponent_pairs, *b = (const half *)in.exponent_pairs;
  int16_t largest = 0;
  ALONG_K
  for (int32_t k = 0; k < unit.length; k++) {
    const int16_t sum = (int16_t)(a[k] + b[k]);
    largest = sum > largest ? sum : largest;
  }
  return (bq_u32)largest;
}
#else
#define ALONG_K BQ_UNROLL

BQ_INLINE bq_u32 largest_product_exponent(bq_unit unit, step_operands in) {
  bq_u32 pair = in.exponent_pairs[0] + in.x.exponent_pairs[0];
  ALONG_K
  for (int32_t i = 1; i < unit.length / 2; i++)
    pair = signed_max(true, pair, in.exponent_pairs[i] + in.x.exponent_pairs[i * BQ_LANES]);
  return u32_max(pair >> 16, pair & 0xFFFFu);
}
#endif

// Returns the largest exponent of the products and the accumulator, plus BQ_PRODUCT_BIAS.
BQ_INLINE bq_u32 largest_exponent(bq_unit unit, step_operands in, bq_f32 accumulator) {
  const bq_u32 own = (f32_bits(f32_abs(accumulator)) >> 23) + (BQ_PRODUCT_BIAS - 127);
  return u32_max(largest_product_exponent(unit, in),
                 u32_select(accumulator == 0.0f, u32_splat(0), own));
}

// Where each product is a term, it has under 2^27 quanta, so 16 of them fit an int32.
BQ_INLINE quanta sum_narrow_terms(bq_unit unit, step_operands in, bq_f32 accumulator,
                                  bq_f32 per_quantum) {
  quanta sum = {0};
  BQ_UNROLL
  for (int32_t first = 0; first < unit.length; first += 16) {
    bq_i32 count = {0};
    ALONG_K
    for (int32_t k = 0; k < bq_min(unit.length, 16); k++)
      count += i32_truncate(product(in, first + k) * per_quantum);
    add_quanta(unit, &sum, count);
  }
  add_quanta(unit, &sum, i32_truncate(accumulator * per_quantum));
  return sum;
}

BQ_INLINE void add_wide_term(quanta *sum, bq_f32 term, bq_f32 per_quantum) {
  const bq_f32 scaled = term * (per_quantum * 0x1p-24f);
  const bq_i32 high = i32_truncate(scaled);
  sum->high += high;
  sum->low += i32_truncate((scaled - f32_from_i32(high)) * 0x1p24f);
}

// A term of 16 products of E2M1 codes, under one pair of scales, has 20 significant bits. So
// float32 sums it exactly, and it has under 2^46 quanta.
BQ_INLINE quanta sum_wide_terms(bq_unit unit, step_operands in, bq_f32 accumulator,
                                bq_f32 per_quantum) {
  quanta sum = {0};
  BQ_UNROLL
  for (int32_t first = 0; first < unit.length; first += unit.products_per_term) {
    bq_f32 term = product(in, first);
    BQ_UNROLL
    for (int32_t k = first + 1; k < first + unit.products_per_term; k++)
      term = f32_exact_fma(in.values[k], f32_splat(in.x.values[k * BQ_LANES]), term);
    add_wide_term(&sum, term, per_quantum);
  }
  add_wide_term(&sum, accumulator, per_quantum);
  quanta carried = {.high = sum.high};
  add_quanta(unit, &carried, sum.low);
  return carried;
}

// Both parts are exact in float32, and so is the error of their rounded sum. Where that points
// toward zero, the sum was rounded away from zero, and the float before it is the cut one.
BQ_INLINE bq_f32 cut_to_result(bq_unit unit, quanta sum) {
  const bq_f32 high = f32_from_i32(sum.high) * (float)(1 << low_bits(unit));
  const bq_f32 low = f32_from_i32(sum.low), nearest = high + low, error = (high - nearest) + low;
  const bq_u32 bits = f32_bits(nearest);
  const bq_u32 cut = u32_select(error * nearest < 0.0f, bits - 1u, bits);
  return f32_from_bits(cut & ~0u << (23 - unit.result_bits));
}

BQ_INLINE bq_u32 least_exponent(bq_unit unit) {
  return u32_splat(BQ_PRODUCT_BIAS + LEAST_QUANTUM + unit.aligned_bits);
}

BQ_INLINE bq_mask leaves_float32(bq_unit unit, bq_u32 exponent) {
  const bq_mask has_terms = u32_above(exponent, u32_splat(BQ_LEAST_NONZERO_PRODUCT - 1));
  return (has_terms & u32_above(least_exponent(unit), exponent)) |
         u32_above(exponent, u32_splat(BQ_PRODUCT_BIAS + GREATEST_EXPONENT));
}

// Returns the bits of 2^(exponent - F). A lane whose terms are all zero may have any quantum.
BQ_INLINE bq_u32 quantum_of(bq_unit unit, bq_u32 exponent) {
  return (u32_max(exponent, least_exponent(unit)) + (127 - BQ_PRODUCT_BIAS - unit.aligned_bits))
         << 23;
}

BQ_INLINE bq_f32 *lanes_at(bq_sums *sums, int32_t row, int32_t col) {
  return (bq_f32 *)&sums->at[row][col];
}

BQ_INLINE step_operands operands_at(const bq_strip *x, int32_t row, const bq_strip *weights,
                                    uint32_t col, uint32_t k) {
  const bundle *w = (const bundle *)weights + col / BQ_LANES;
  return (step_operands){line_of(x, row, k), w->values + k, w->exponent_pairs + k / 2};
}

// Vectors of outputs that lie along a row, or along a column.
typedef struct span {
  int32_t row, col;
  int32_t row_step, col_step;
  int32_t count;  // at most BQ_STRIP_LINES
} span;

#define FOR_EACH_VECTOR(s)                                   \
  for (int32_t i = 0, row = s.row, col = s.col; i < s.count; \
       i++, row += s.row_step, col += s.col_step)

// Takes the step at k for a span. That is three loops, because a core overlaps the iterations of a
// short loop much better than those of a long one. Returns false, having done nothing, if any
// output needs more than float32.
BQ_INLINE bool try_step(bq_unit unit, const bq_strip *x, const bq_strip *weights, int32_t k, span s,
                        bq_sums *chains) {
  bq_u32 quantums[BQ_STRIP_LINES];
  quanta sums[BQ_STRIP_LINES];
  bq_mask leaves = {0};
  FOR_EACH_VECTOR(s) {
    const bq_u32 exponent =
        largest_exponent(unit, operands_at(x, row, weights, col, k), *lanes_at(chains, row, col));
    leaves |= leaves_float32(unit, exponent);
    quantums[i] = quantum_of(unit, exponent);
  }
  if (any_lane(leaves)) return false;
  FOR_EACH_VECTOR(s) {
    const step_operands in = operands_at(x, row, weights, col, k);
    const bq_f32 accumulator = *lanes_at(chains, row, col);
    const bq_f32 per_quantum = f32_from_bits((254u << 23) - quantums[i]);
    sums[i] = unit.products_per_term > 1 ? sum_wide_terms(unit, in, accumulator, per_quantum)
                                         : sum_narrow_terms(unit, in, accumulator, per_quantum);
  }
  FOR_EACH_VECTOR(s) {
    *lanes_at(chains, row, col) = cut_to_result(unit, sums[i]) * f32_from_bits(quantums[i]);
  }
  return true;
}

__attribute__((noinline)) static void step_lane_by_lane(const bq_unit *unit, const bq_strip *x,
                                                        int32_t row, const bq_strip *weights,
                                                        int32_t col, int32_t k, bq_sums *chains) {
  for (int32_t line = col; line < col + BQ_LANES; line++) {
    float *chain = &chains->at[row][line];
    *chain = bq_general_step(unit, line_of(x, row, k), line_of(weights, line, k), *chain);
  }
}

// A span is taken all together, and if that fails, a vector at a time.
BQ_INLINE void step_span(const bq_unit *unit, const bq_strip *x, const bq_strip *weights, int32_t k,
                         span s, bq_sums *chains) {
  for (int32_t left = s.count; left > 0;) {
    const bool is_done = try_step(*unit, x, weights, k, s, chains);
    if (!is_done && s.count > 1) {
      s.count = 1;
      continue;
    }
    if (!is_done) step_lane_by_lane(unit, x, s.row, weights, s.col, k, chains);
    left -= s.count;
    s.row += s.row_step;
    s.col += s.col_step;
  }
}

BQ_INLINE void extend_chains_of(const bq_unit *unit, const bq_strip *x, int32_t rows,
                                const bq_strip *weights, int32_t cols, int32_t length,
                                bq_sums *chains) {
  const int32_t vectors = (int32_t)bq_ceil_div(cols, BQ_LANES);
  // Spans run the longer way.
  const bool by_row = rows < vectors;
  const span first = by_row ? (span){0, 0, 0, BQ_LANES, vectors} : (span){0, 0, 1, 0, rows};
  for (int32_t k = 0; k < length; k += unit->length) {
    for (span s = first; s.row < rows && s.col < cols; s.row += by_row, s.col += !by_row * BQ_LANES)
      step_span(unit, x, weights, k, s, chains);
  }
}

static void extend_chains(bq_unit_name name, const bq_strip *x, int32_t rows,
                          const bq_strip *weights, int32_t cols, int32_t length, bq_sums *chains) {
#define UNIT_CASE(name, ...)                                         \
  case name: {                                                       \
    static const bq_unit unit = {__VA_ARGS__};                       \
    extend_chains_of(&unit, x, rows, weights, cols, length, chains); \
    break;                                                           \
  }
  switch (name) { BQ_UNITS(UNIT_CASE) }
#undef UNIT_CASE
}

static void end_chains(const bq_chain_scales *scales, int32_t rows, bq_sums *chains,
                       bq_sums *totals) {
  for (int32_t row = 0; row < rows; row++) {
    for (int32_t col = 0; col < BQ_STRIP_LINES; col += BQ_LANES) {
      bq_f32 *chain = lanes_at(chains, row, col), *total = lanes_at(totals, row, col);
      if (scales) {
        const bq_f32 weights = f32_from_bits(load_lanes(&scales->weights[col]));
        *total = scales->meet_first ? f32_fma(*chain, weights * scales->x[row], *total)
                                    : f32_fma(*chain * scales->x[row], weights, *total);
      } else {
        *total += *chain;
      }
      *chain = f32_splat(0.0f);
    }
  }
}
