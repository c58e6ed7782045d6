// The products of matmul_int4. Include a vocabulary first.
#pragma once

#include "cpu/matmul/int4/activations.h"
#include "cpu/matmul/register_tile.h"

enum {
  PANEL_VECTORS = BQ_INT4_PANEL_ROWS / LANES,
  PARAMETER_BYTES = BQ_INT4_PANEL_ROWS * 4,  // a panel's scales, or its zero points, for one group
  STAGED_VECTORS = 2,
  STAGED_STEP = STAGED_VECTORS * NIBBLE_OPERANDS * VECTOR_BYTES,
  MAX_STEPS = BQ_INT4_MAX_GROUP / BQ_STEP_CODES,
  PREFETCH_GROUPS = 2,
};

BQ_INLINE int64_t steps_in_group(const bq_int4_job *job, int64_t group) {
  const int64_t whole = job->weights.group_size / BQ_STEP_CODES;
  return bq_min(whole, job->steps - group * whole);
}

BQ_INLINE const uint8_t *codes_of(const bq_int4_job *job, int64_t panel, int64_t group) {
  const int64_t step = panel * job->steps + group * (job->weights.group_size / BQ_STEP_CODES);
  return (const uint8_t *)job->weights.data + step * BQ_STEP_BYTES;
}

// The offset of a panel's scales or zero points.
BQ_INLINE int64_t parameters_of(const bq_int4_job *job, int64_t panel, int64_t group) {
  return (panel * job->groups + group) * PARAMETER_BYTES;
}

BQ_INLINE void prefetch_parameters(const bq_int4_job *job, int64_t panel, int64_t group) {
  BQ_UNROLL for (int line = 0; line < PARAMETER_BYTES; line += BQ_CACHE_LINE) {
    bq_prefetch_at(job->weights.scales, parameters_of(job, panel, group + PREFETCH_GROUPS) + line);
    bq_prefetch_at(job->weights.zeros, parameters_of(job, panel, group + PREFETCH_GROUPS) + line);
  }
}

// Adds one vector of a group's dot products, dequantized, to the running outputs of its rows.
BQ_INLINE void add_group(const bq_int4_job *job, tile_form form, const register_tile *t, int v,
                         int64_t parameters, const float *factors, floats *outputs) {
  const floats scales = load_floats((const uint8_t *)job->weights.scales + parameters);
  const floats offsets = load_floats((const uint8_t *)job->weights.zeros + parameters) * scales;
  EACH_ROW(form, r) {
    const floats dots =
        __builtin_convertvector((signed_lanes)value_of(form.how, t->sums[r][v]), floats);
    outputs[r * PANEL_VECTORS] +=
        multiply_add(dots * factors[2 * r], scales, -(offsets * factors[2 * r + 1]));
  }
}

static void write_outputs(const bq_activations *block, int64_t panel, const floats *outputs) {
  bq_write_panel(block->member, block->first_row, block->rows, panel * BQ_INT4_PANEL_ROWS,
                 (const float *)outputs);
}

BQ_INLINE tile_form streaming_form(int rows) {
  const int vectors = (int)bq_min(VECTORS_FOR(rows), PANEL_VECTORS);
#ifdef HIGH_IS_SPARE
  if (2 * rows * vectors <= MAX_SUMS) return (tile_form){SCALED_NIBBLES, rows, vectors};
#endif
  return (tile_form){NIBBLES, rows, vectors};
}

// Multiplies a few rows, expanding the codes in registers. Two panels alternate group by group, but
// are prefetched line by line together, so that memory sees two steady streams.
BQ_INLINE void multiply_streams(int rows, const bq_int4_job *job, const bq_activations *block,
                                int64_t first_panel, int streams) {
  const tile_form form = streaming_form(rows);
  floats outputs[2][BQ_FEW_ROWS * PANEL_VECTORS];
  memset(outputs, 0, sizeof outputs);
  register_tile tile, *t = &tile;
  t->lhs_pitch = ROW_STEP;
  t->lhs_step = rows * ROW_STEP;
  t->rhs_step = BQ_STEP_BYTES;
  const int64_t stride = BQ_STEP_BYTES / streams;
  const int64_t other_line = streams == 1 ? BQ_CACHE_LINE : job->steps * BQ_STEP_BYTES;

  for (int64_t group = 0; group < job->groups; group++) {
    const int64_t steps = steps_in_group(job, group);
    const uint8_t *leading = codes_of(job, first_panel, group);
    t->lhs = codes_of_rows(job, block, group, 0);
    for (int stream = 0; stream < streams; stream++) {
      const int64_t panel = first_panel + stream;
      prefetch_parameters(job, panel, group);
      ROLLED for (int first = 0; first < PANEL_VECTORS; first += form.vectors) {
        EACH_VECTOR(form, v) t->rhs[v] = codes_of(job, panel, group) + (first + v) * VECTOR_BYTES;
        clear_sums(form, t);
        int64_t ahead = STREAM_PREFETCH_BYTES + stream * steps * stride;
        for (int64_t step = 0; step < steps; step++, ahead += stride) {
          bq_prefetch_at(leading, ahead);
          bq_prefetch_at(leading, ahead + other_line);
          add_step(form, t, step);
        }
        EACH_VECTOR(form, v) {
          add_group(job, form, t, v, parameters_of(job, panel, group) + (first + v) * VECTOR_BYTES,
                    block->factors + group * rows * 2, outputs[stream] + first + v);
        }
      }
    }
  }
  for (int stream = 0; stream < streams; stream++)
    write_outputs(block, first_panel + stream, outputs[stream]);
}

// The expanded codes of one group, for STAGED_VECTORS vectors of output columns.
typedef struct slice {
  _Alignas(BQ_CACHE_LINE) uint8_t operands[MAX_STEPS * STAGED_STEP];
  int64_t group;
  int64_t steps;
  int64_t parameters;
  const uint8_t *codes;
} slice;

BQ_INLINE void stage(slice *s) {
  const uint8_t *codes = s->codes;
  uint8_t *to = s->operands;
  for (int64_t left = s->steps; left > 0; left--, codes += BQ_STEP_BYTES) {
    BQ_UNROLL for (int v = 0; v < STAGED_VECTORS; v++) {
      const lanes packed = load_lanes(codes + v * VECTOR_BYTES);
      BQ_UNROLL for (int i = 0; i < NIBBLE_OPERANDS; i++, to += VECTOR_BYTES) {
        store_lanes(to, nibble_operand(packed, i));
      }
    }
  }
}

BQ_INLINE void multiply_slice(int rows, const bq_int4_job *job, const slice *s,
                              const bq_activations *block, int64_t row, floats *outputs) {
  const tile_form form = {STAGED, rows, STAGED_VECTORS};
  register_tile tile, *t = &tile;
  t->lhs_pitch = ROW_STEP;
  t->lhs_step = rows * ROW_STEP;
  t->rhs_step = STAGED_STEP;
  t->lhs = codes_of_rows(job, block, s->group, row);
  EACH_VECTOR(form, v) t->rhs[v] = s->operands + v * NIBBLE_OPERANDS * VECTOR_BYTES;
  clear_sums(form, t);
  for (int64_t step = 0; step < s->steps; step++) {
    BQ_UNROLL for (int line = 0; line < STAGED_VECTORS * VECTOR_BYTES; line += BQ_CACHE_LINE) {
      bq_prefetch_at(s->codes, STREAM_PREFETCH_BYTES + step * BQ_STEP_BYTES + line);
    }
    add_step(form, t, step);
  }
  EACH_VECTOR(form, v) {
    add_group(job, form, t, v, s->parameters + v * VECTOR_BYTES,
              block->factors + 2 * (s->group * block->rows + row),
              outputs + row * PANEL_VECTORS + v);
  }
}

// Multiplies many rows. Each slice of codes is expanded once, into the L1 cache, for all of them.
__attribute__((noinline)) static void multiply_staged(const bq_int4_job *job,
                                                      const bq_activations *block, int64_t panel) {
  floats outputs[BQ_BLOCK_ROWS * PANEL_VECTORS];
  memset(outputs, 0, (size_t)block->rows * PANEL_VECTORS * sizeof *outputs);
  slice s;
  for (int64_t group = 0; group < job->groups; group++) {
    prefetch_parameters(job, panel, group);
    s.group = group;
    s.steps = steps_in_group(job, group);
    for (int first = 0; first < PANEL_VECTORS; first += STAGED_VECTORS) {
      s.codes = codes_of(job, panel, group) + first * VECTOR_BYTES;
      s.parameters = parameters_of(job, panel, group) + first * VECTOR_BYTES;
      stage(&s);
      for (int64_t row = 0; row < block->rows; row += tile_rows(block->rows - row)) {
        switch (tile_rows(block->rows - row)) {
#define CASE(rows)                                                                       \
  case rows:                                                                             \
    if (rows <= STAGED_ROWS) multiply_slice(rows, job, &s, block, row, outputs + first); \
    break;
          CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6) CASE(7) CASE(8)
#undef CASE
        }
      }
    }
  }
  write_outputs(block, panel, outputs);
}

static void multiply(const bq_int4_job *job, const bq_activations *block, int64_t panel,
                     int count) {
  _Static_assert(BQ_FEW_ROWS == 4, "one case for each count of rows");
  switch (block->member->rows) {
    case 1: multiply_streams(1, job, block, panel, count); break;
    case 2: multiply_streams(2, job, block, panel, count); break;
    case 3: multiply_streams(3, job, block, panel, count); break;
    case 4: multiply_streams(4, job, block, panel, count); break;
    default: multiply_staged(job, block, panel);
  }
}
