// Reading 4-bit weights, and scaling their dot products. Include a vocabulary first.
#pragma once

#include "cpu/caches.h"
#include "cpu/integer/integer.h"
#include "cpu/matmul/int4/load_group.h"

enum {
  PANEL_VECTORS = BQ_PANEL_ROWS / LANES,
  GROUP_WORDS = BQ_X_GROUP / 8,
  GROUP_BYTES = GROUP_WORDS * BQ_PANEL_WORD_BYTES,
  PREFETCH_GROUPS = 16,
};

// It is a constant wherever it is used, so that loops over it unroll.
typedef struct product_form {
  bq_weights_form weights;
  int planes;
} product_form;

// A piece is the part of a group that has one scale.
BQ_INLINE int pieces_of(product_form form) { return form.weights == BQ_NVFP4_CODES ? 2 : 1; }

// One panel's part of the weights. The stores of totals cannot alias a copy like this one.
typedef struct panel_view {
  const uint8_t *codes, *scales, *zeros;
  int block_shift;
} panel_view;

BQ_INLINE panel_view view_of(const bq_panels *p, int64_t panel) {
  const int64_t at = bq_panel_block(p, panel, 0);
  return (panel_view){bq_panel_words(p, panel, 0), p->scales + at,
                      p->recipe ? NULL : p->extras + at, p->block_shift};
}

// The block that holds a group, where blocks are no shorter than groups.
BQ_INLINE int64_t block_of(const panel_view *w, int64_t group) {
  return group >> (w->block_shift - 5);
}

BQ_INLINE floats splat(float value) { return value - (floats){0}; }

BQ_INLINE floats to_floats(lanes sums) {
  return __builtin_convertvector((signed_lanes)sums, floats);
}

// These kernels do not look for an E4M3 scale of NaN, or an E8M0 scale above this code. Searching
// a panel's bytes for them costs a fraction of testing each scale after it is widened.
enum { GREATEST_E8M0 = 224 };

static bool has_extreme_scale(const bq_integer_block *b, int64_t panel) {
  if (b->form == BQ_INT4_CODES) return false;
  const uint8_t *scales = view_of(b->panels, panel).scales;
  const uint8_t ignored = b->form == BQ_NVFP4_CODES ? 0x80 : 0;
  uint8_t greatest = 0;
  for (int64_t i = 0, count = b->panels->blocks * BQ_PANEL_ROWS; i < count; i++) {
    const uint8_t code = scales[i] | ignored;
    greatest = code > greatest ? code : greatest;
  }
  return ignored ? greatest == 0xFF : greatest > GREATEST_E8M0;
}

// What scales a group of FP4 weights, for a vector of columns. Each scale s is halved, since the
// codes are doubled.
//
// NVFP4 has s for each half. MXFP4 has 1.5 * 2^23 * s for the first plane, and 256 times that for
// the second. Adding a dot product p to its bits makes it greater by p * s, so no multiplier, which
// the dot products need, is spent on s.
BQ_INLINE void load_factors(product_form form, const panel_view *w, int64_t group, int vector,
                            floats factors[2]) {
  const uint8_t *scales = w->scales + vector * LANES;
  BQ_UNROLL for (int i = 0; i < 2; i++) {
    if (form.weights == BQ_NVFP4_CODES) {
      const lanes codes = load_signed_bytes(scales + (2 * group + i) * BQ_PANEL_ROWS);
      factors[i] = (floats)(codes << 20 & 0x87F00000) * 0x1p119f;
    } else if (form.weights == BQ_MXFP4_CODES) {
      const lanes codes = load_signed_bytes(scales + block_of(w, group) * BQ_PANEL_ROWS);
      const float for_code_zero = i ? 0x1.8p-97f : 0x1.8p-105f;
      factors[i] = (floats)((codes << 23 & BQ_EXPONENT_FIELD) + f32_bits(for_code_zero));
    } else {
      factors[i] = splat(1);
    }
  }
}

// Expands one quad of a group's codes, for a vector of columns. An E2M1 code gives twice its value,
// plus `bias`.
BQ_INLINE lanes load_quad(product_form form, const panel_view *w, int64_t group, int vector,
                          int bias, int index) {
  static const int8_t doubled[] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
  uint8_t table[VECTOR_BYTES];
  _Pragma("GCC unroll 64") for (int i = 0; i < VECTOR_BYTES; i++) table[i] = doubled[i % 16] + bias;
  const uint8_t *codes = w->codes + group * GROUP_BYTES + vector * VECTOR_BYTES;
  const lanes quad = code_quad(load_lanes(codes + index / 2 * BQ_PANEL_WORD_BYTES), index % 2);
  return form.weights == BQ_INT4_CODES ? quad : shuffle_bytes(load_lanes(table), quad);
}

BQ_INLINE void load_quads(product_form form, const panel_view *w, int64_t group, int vector,
                          int bias, lanes quads[GROUP_QUADS]) {
  BQ_UNROLL for (int i = 0; i < GROUP_QUADS; i++) {
    quads[i] = load_quad(form, w, group, vector, bias, i);
  }
}

// Prefetches the share of a later group that goes with some vectors of this one.
BQ_INLINE void prefetch_codes(const panel_view *w, int64_t group, int first, int vectors) {
  const int share = GROUP_BYTES / PANEL_VECTORS;
  BQ_UNROLL for (int line = 0; line < vectors * share; line += BQ_CACHE_LINE)
      bq_prefetch_to_l2(w->codes, (group + PREFETCH_GROUPS) * GROUP_BYTES + first * share + line);
}

BQ_INLINE void prefetch_scales(product_form form, const panel_view *w, int64_t group) {
  const int64_t block = (group + PREFETCH_GROUPS) * BQ_X_GROUP >> w->block_shift;
  if (form.weights != BQ_INT4_CODES) {
    bq_prefetch_at(w->scales, block * BQ_PANEL_ROWS);
    return;
  }
  BQ_UNROLL for (int line = 0; line < 4 * BQ_PANEL_ROWS; line += BQ_CACHE_LINE) {
    bq_prefetch_at(w->scales, 4 * block * BQ_PANEL_ROWS + line);
    bq_prefetch_at(w->zeros, 4 * block * BQ_PANEL_ROWS + line);
  }
}

BQ_INLINE floats joined(product_form form, const lanes planes[2]) {
  return to_floats(form.planes == 2 ? planes[0] + (planes[1] << 8) : planes[0]);
}

// The dot products of a group, by piece and plane, times the weights' scales. int4's are applied
// later, by add_int4_sums. Every step for MXFP4 is exact.
BQ_INLINE floats scaled_dots(product_form form, lanes dots[2][2], const floats factors[2]) {
  if (form.weights == BQ_INT4_CODES) return joined(form, dots[0]);
  if (form.weights == BQ_NVFP4_CODES)
    return multiply_add(joined(form, dots[1]), factors[1], joined(form, dots[0]) * factors[0]);
  const floats low = (floats)(dots[0][0] + (lanes)factors[0]);
  if (form.planes == 1) return low - factors[0];
  return (floats)(dots[0][1] + (lanes)factors[1]) - (factors[0] + factors[1]) + low;
}

BQ_INLINE void add_group(product_form form, lanes dots[2][2], const floats factors[2],
                         const bq_group_terms *terms, floats *running) {
  *running = multiply_add(scaled_dots(form, dots, factors), splat(terms->scale), *running);
}

BQ_INLINE bool ends_int4_group(product_form form, const panel_view *w, int64_t group,
                               int64_t groups) {
  return form.weights == BQ_INT4_CODES &&
         (group + 1 == groups || ((group + 1) & ((1 << (w->block_shift - 5)) - 1)) == 0);
}

// Moves the running sums of some rows, for a vector of columns, into their totals.
BQ_INLINE void add_int4_sums(const panel_view *w, int64_t group, int vector, int rows,
                             const bq_group_terms *terms, floats *running, int running_pitch,
                             floats *totals) {
  const int64_t at = 4 * (block_of(w, group) * BQ_PANEL_ROWS + vector * LANES);
  const floats scales = load_floats(w->scales + at);
  const floats offsets = -(load_floats(w->zeros + at) * scales);
  _Pragma("GCC unroll 16") for (int row = 0; row < rows; row++) {
    floats *total = totals + row * PANEL_VECTORS + vector;
    *total = multiply_add(splat(terms[row].sum), offsets,
                          multiply_add(running[row * running_pitch], scales, *total));
    running[row * running_pitch] = splat(0);
  }
}

// What a dot product starts from, to cancel BQ_FP4_BIAS.
BQ_INLINE lanes bias_term(product_form form, const bq_group_terms *terms, int piece, int plane) {
  if (form.weights == BQ_MXFP4_CODES) return (lanes){0} + (uint32_t)terms->bias_terms[plane];
  const bool is_biased = form.weights == BQ_NVFP4_CODES && !plane;
  return (lanes){0} + (is_biased ? (uint32_t)terms->bias_terms[piece] : 0);
}
