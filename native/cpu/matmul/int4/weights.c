// Quantizing weights straight into their packed layout, and the way back. A task is a panel.
#include "cpu/importance.h"
#include "cpu/matmul/int4/int4.h"
#include "cpu/matmul/int4/load_group.h"
#include "cpu/matmul/work.h"

enum { ROW_STEP_BYTES = BQ_STEP_CODES / 2 };

// These return the byte offset of a row's codes in one step, and of its scale or zero point in one
// group.
static int64_t codes_at(const bq_int4_job *job, int64_t panel, int64_t step, int row) {
  return (panel * job->steps + step) * BQ_STEP_BYTES + row * ROW_STEP_BYTES;
}

static int64_t parameter_at(const bq_int4_job *job, int64_t panel, int64_t group, int row) {
  return ((panel * job->groups + group) * BQ_INT4_PANEL_ROWS + row) * 4;
}

// The largest magnitude among the values whose sign bit is `sign`, or zero.
static float max_magnitude_with_sign(const float *values, int size, uint32_t sign) {
  int32_t largest = 0;
  for (int i = 0; i < size; i++) {
    const int32_t bits = (int32_t)(f32_bits(values[i]) ^ sign);
    largest = bits > largest ? bits : largest;
  }
  return f32_from_bits((uint32_t)largest);
}

static bq_int4_levels plain_levels(const float *values, int count, float amax, bool symmetric) {
  if (symmetric) return (bq_int4_levels){amax / 7.5f, 8};
  const float below = max_magnitude_with_sign(values, count, BQ_SIGN_BIT);
  const float scale = max_magnitude_with_sign(values, count, 0) / 15.0f + below / 15.0f;
  return (bq_int4_levels){scale,
                          clamp((int32_t)nearest_integer(below / divisor_for(scale)), 0, 15)};
}

static void quantize_group(const bq_call *call, int64_t row, int64_t group, uint8_t *restrict codes,
                           float *scale, float *zero) {
  const bq_int4_job *job = call->job;
  const bq_int4_kernel *kernel = call->kernel->detail;
  const int64_t first = group * job->weights.group_size;
  const int count = (int)bq_min(job->weights.group_size, job->x.cols - first);
  float values[BQ_INT4_MAX_GROUP];
  bq_load_floats(&job->x, row, first, count, values);
  const float amax = finite_amax(values, count);
  bq_int4_levels levels = plain_levels(values, count, amax, job->symmetric);
  if (job->searches && levels.scale > 0)
    levels = kernel->search_levels(job, first, values, count, amax, levels);
  const float divisor = divisor_for(levels.scale);
  for (int i = 0; i < count; i++) {
    codes[i] = (uint8_t)clamp((int32_t)nearest_integer(values[i] / divisor) + levels.zero, 0, 15);
  }
  *scale = bq_is_nan(amax) ? bq_nan() : levels.scale;
  *zero = (float)levels.zero;
}

static void quantize_panel(void *shared, int64_t panel) {
  const bq_call *call = shared;
  const bq_int4_job *job = call->job;
  const bq_int4_weights *w = &job->weights;
  const int64_t whole = w->group_size / BQ_STEP_CODES;
  for (int row = 0; row < BQ_INT4_PANEL_ROWS; row++) {
    for (int64_t group = 0; group < job->groups; group++) {
      uint8_t codes[BQ_INT4_MAX_GROUP] = {0}, bytes[BQ_INT4_MAX_GROUP / 2];
      float scale = 0, zero = 0;
      if (panel * BQ_INT4_PANEL_ROWS + row < w->rows) {
        quantize_group(call, panel * BQ_INT4_PANEL_ROWS + row, group, codes, &scale, &zero);
      }
      for (int i = 0; i < w->group_size / 2; i++)
        bytes[i] = (uint8_t)(codes[2 * i] | codes[2 * i + 1] << 4);
      uint8_t *to = (uint8_t *)w->data + codes_at(job, panel, group * whole, row);
      for (int64_t step = 0, steps = bq_min(whole, job->steps - group * whole); step < steps;
           step++) {
        memcpy(to + step * BQ_STEP_BYTES, bytes + step * ROW_STEP_BYTES, ROW_STEP_BYTES);
      }
      memcpy((uint8_t *)w->scales + parameter_at(job, panel, group, row), &scale, 4);
      memcpy((uint8_t *)w->zeros + parameter_at(job, panel, group, row), &zero, 4);
    }
  }
}

static void dequantize_panel(void *shared, int64_t panel) {
  const bq_int4_job *job = ((const bq_call *)shared)->job;
  const bq_int4_weights *w = &job->weights;
  for (int row = 0; row < bq_min(BQ_INT4_PANEL_ROWS, w->rows - panel * BQ_INT4_PANEL_ROWS); row++) {
    for (int64_t group = 0; group < job->groups; group++) {
      float scale, zero, levels[16];
      memcpy(&scale, (const uint8_t *)w->scales + parameter_at(job, panel, group, row), 4);
      memcpy(&zero, (const uint8_t *)w->zeros + parameter_at(job, panel, group, row), 4);
      for (int code = 0; code < 16; code++) {
        levels[code] = bq_with_canonical_nan(((float)code - zero) * scale);
      }
      const int64_t first = group * w->group_size;
      const uint32_t count = (uint32_t)bq_min(w->group_size, w->cols - first);
      const uint8_t *from =
          (const uint8_t *)w->data + codes_at(job, panel, first / BQ_STEP_CODES, row);
      uint8_t *to = job->out + ((panel * BQ_INT4_PANEL_ROWS + row) * w->cols + first) * 4;
      for (uint32_t i = 0; i < count; i++) {
        const uint8_t byte = from[i / BQ_STEP_CODES * BQ_STEP_BYTES + i % BQ_STEP_CODES / 2];
        memcpy(to + 4 * i, &levels[byte >> i % 2 * 4 & 15], 4);
      }
    }
  }
}

static bq_status each_panel(const bq_call *call, bq_task task) {
  const bq_int4_job *job = call->job;
  // A search takes about as long as moving eight times the bytes.
  const double bytes = (job->searches ? 32.0 : 4.0) * job->weights.rows * job->weights.cols;
  const int32_t threads = bq_threads_for(call->context.threads, bytes, BQ_BYTES_PER_THREAD);
  bq_parallel_for(threads, job->groups ? job->panels : 0, task, (void *)call);
  return BQ_OK;
}

bq_status bq_run_quantize_int4(const bq_call *call) {
  const bq_int4_job *job = call->job;
  BQ_TRY(bq_check_importance_values(job->importance, job->x.cols));
  return each_panel(call, quantize_panel);
}

bq_status bq_run_dequantize_int4(const bq_call *call) { return each_panel(call, dequantize_panel); }
