// Quantization, its inverse, both at once, the amax and scale conversion.
#include "core/formats.h"
#include "floats.h"
#include "targets.h"

static void check_integer(const void *array, int32_t index, int64_t want) {
  if (array) CHECK_SAME((const char *)array + 8 * index, &want, 8);
}

static void check_group_report(const cast *call) {
  const int32_t status = BQ_GROUP_OK;
  if (call->groups.status) CHECK_SAME((void *)call->groups.status, &status, 4);
  for (member m = {.index = -1}; next_member(call, &m);) {
    check_integer(call->groups.member_rows, m.index, m.shape.rows);
    check_integer(call->groups.member_cols, m.index, m.shape.cols);
  }
}

static int64_t tensor_scale_bytes(const bq_recipe *recipe, shape shape, int32_t direction) {
  if (!recipe->per_line) return recipe->tensor_rule ? 4 : 0;
  return 4 * (direction == BQ_ROW ? shape.rows : shape.cols);
}

// One output of one matrix, in fresh buffers.
static bq_quantized output_like(const bq_recipe *recipe, shape shape, const bq_quantized *like,
                                int32_t layout) {
  bq_quantized q = {.size = sizeof q,
                    .direction = like->direction,
                    .scale_layout = layout,
                    .hadamard = like->hadamard,
                    .hadamard_signs = like->hadamard_signs};
  CHECK(!bq_quantized_size(recipe, shape.rows, shape.cols, &q, &q.data_bytes, &q.scales_bytes));
  q.data = filled_with(OTHER_POISON, q.data_bytes);
  q.scales = filled_with(OTHER_POISON, q.scales_bytes);
  return q;
}

static bq_quantized in_layout(const bq_recipe *recipe, shape shape, bq_quantized q,
                              int32_t layout) {
  const bq_quantized to = output_like(recipe, shape, &q, layout);
  CHECK(bq_convert_scales(NULL, recipe, shape.rows, shape.cols, &q, &to) == BQ_OK);
  q.scale_layout = layout;
  q.scales = to.scales;
  q.scales_bytes = to.scales_bytes;
  return q;
}

// ---- Quantization ----

static bq_matrix gather(const cast *call, const bq_matrix *x, const member *m, bool transposed) {
  const int32_t bytes = float_bytes(x->dtype);
  const int64_t rows = m->shape.rows, cols = m->shape.cols, pitch = pitch_of(x);
  uint8_t *copy = filled_with(0, rows * cols * bytes);
  const int64_t run = transposed ? 1 : cols;
  for (int64_t at = 0; at < rows * cols; at += run) {
    const int64_t row = at / cols, col = at % cols;
    memcpy(copy + (transposed ? col * rows + row : at) * bytes,
           (uint8_t *)x->data + offset_in(call, m, row, col, pitch, bytes), (size_t)(run * bytes));
  }
  return (bq_matrix){sizeof *x, x->dtype, copy, transposed ? cols : rows, transposed ? rows : cols,
                     0};
}

// With adjacent rows, linear scales that are then converted, and its seed and offset by value.
static bq_quantized quantize_alone(const cast *call, const bq_matrix *x, const member *m,
                                   bq_quantized output) {
  bq_options options = call->options;
  if (options.seed_at) memcpy(&options.seed, (const void *)options.seed_at, 8);
  if (options.offset_at) memcpy(&options.offset, (const void *)options.offset_at, 8);
  options.offset %= BQ_OFFSET_LIMIT;
  options.seed_at = options.offset_at = options.noop = NULL;
  if (options.rounding == BQ_STOCHASTIC) options.member += m->index;
  options.workspace = filled_with(POISON, options.workspace_bytes = bq_workspace_size(0));

  const void *importance = output.importance ? importance_of(call, &output, m) : NULL;
  // Random bits depend on the direction, but nothing else does.
  const bool transposed = output.direction == BQ_TRANSPOSE && options.rounding == BQ_NEAREST;
  if (transposed) output.direction = BQ_ROW;
  const bq_matrix alone = gather(call, x, m, transposed);
  const shape shape = {alone.rows, alone.cols};
  bq_quantized q = output_like(&call->recipe, shape, &output, BQ_LAYOUT_LINEAR);
  q.tensor_scale = filled_with(OTHER_POISON, tensor_scale_bytes(&call->recipe, shape, q.direction));
  q.importance = importance;
  q.importance_count = q.direction == BQ_ROW ? shape.cols : shape.rows;
  q.scale_source = output.scale_source;
  q.given_value = output.given_value;
  if (output.given && output.scale_source != BQ_SOURCE_MEASURE) {
    q.given = copy_of((const char *)output.given + (output.given_count == 1 ? 0 : 4 * m->index), 4);
    q.given_count = 1;
  }
  CHECK(bq_quantize(NULL, &call->recipe, &alone, &options, &q, NULL) == BQ_OK);
  return in_layout(&call->recipe, shape, q, output.scale_layout);
}

// Returns where the next member starts.
static int64_t check_stored(const cast *call, const uint8_t *got, int64_t start, const void *want,
                            int64_t bytes) {
  static const uint8_t zeros[16];
  const int64_t padding = call->grouped ? -bytes & 15 : 0;
  CHECK_SAME(got + start, want, bytes);
  CHECK_SAME(got + start + bytes, zeros, padding);
  return start + bytes + padding;
}

static void check_spare(const cast *call, const uint8_t *buffer, int64_t used, int64_t bytes) {
  if (!buffer || used >= bytes) return;
  if (call->grouped && call->groups.zeroes_spare) {
    CHECK_SAME(buffer + used, filled_with(0, bytes - used), bytes - used);
  } else {
    CHECK(is_poison(buffer + used, bytes - used));
  }
}

void check_quantized(const cast *call, const bq_matrix *x) {
  check_group_report(call);
  for (const bq_quantized *q = call->quantized; q < call->quantized + call->output_count; q++) {
    int64_t data = 0, scales = 0;
    check_integer(q->data_offsets, 0, 0);
    check_integer(q->scale_offsets, 0, 0);
    for (member m = {.index = -1}; next_member(call, &m);) {
      const bq_quantized want = quantize_alone(call, x, &m, *q);
      data = check_stored(call, q->data, data, want.data, want.data_bytes);
      scales = check_stored(call, q->scales, scales, want.scales, want.scales_bytes);
      CHECK_SAME(tensor_scales_of(call, q, &m), want.tensor_scale,
                 tensor_scale_bytes(&call->recipe, m.shape, q->direction));
      check_integer(q->data_offsets, m.index + 1, data);
      check_integer(q->scale_offsets, m.index + 1, scales / bq_scale_bytes(&call->recipe));
    }
    check_spare(call, q->data, data, q->data_bytes);
    check_spare(call, q->scales, scales, q->scales_bytes);
  }
}

static bq_status quantize(void *operands, const bq_context *context, const bq_plan *plan) {
  const cast *call = operands;
  const __auto_type s = &call->sealed;
  if (s->options->size >= sizeof *s->options) s->options->plan = plan;
  return call->grouped
             ? bq_quantize_grouped(context, s->recipe, s->x, s->groups, s->options, s->quantized[0],
                                   s->quantized[1])
             : bq_quantize(context, s->recipe, s->x, s->options, s->quantized[0], s->quantized[1]);
}

void fuzz_quantize(void) {
  cast call;
  const shape shape = start_cast(&call, 1 + one_in(3), one_in(2));
  call.x = draw_matrix(shape, INPUT);
  draw_quantized(&call, OUTPUT);
  draw_options(&call, bq_workspace_size(call.groups.members));
  seal_cast(&call);
  if (run_trial((trial){"quantize", quantize, &call, .takes_plan = true,
                        .leaves_bytes = call.grouped, .is_noop = call.is_noop})) {
    check_quantized(&call, &call.x);
  }
}

// ---- Dequantization ----

static bq_status dequantize(void *operands, const bq_context *context, const bq_plan *plan) {
  const cast *call = operands;
  const __auto_type s = &call->sealed;
  return call->grouped ? bq_dequantize_grouped(context, s->recipe, s->quantized[0], s->groups,
                                               s->options, s->x)
                       : bq_dequantize(context, s->recipe, s->quantized[0], s->x);
}

// Each member is what it decodes to alone, from linear scales, and the rest of x is untouched.
static void check_dequantized(const cast *call) {
  const bq_matrix *x = &call->x;
  const bq_quantized *whole = &call->quantized[0];
  const int64_t bytes = float_bytes(x->dtype), pitch = pitch_of(x);
  const int64_t span = x->rows && x->cols ? (x->rows - 1) * pitch + x->cols * bytes : 0;
  uint8_t *want = filled_with(POISON, span);
  int64_t data = 0, scales = 0;
  for (member m = {.index = -1}; next_member(call, &m);) {
    const int64_t rows = m.shape.rows, cols = m.shape.cols;
    if (!rows || !cols) continue;
    bq_quantized q = output_like(&call->recipe, m.shape, whole, whole->scale_layout);
    q.data = (uint8_t *)whole->data + data;
    q.scales = (uint8_t *)whole->scales + scales;
    if (call->recipe.tensor_rule) {
      q.tensor_scale = copy_of(tensor_scales_of(call, whole, &m),
                               tensor_scale_bytes(&call->recipe, m.shape, q.direction));
    }
    data += bq_round_up(q.data_bytes, 16);
    scales += bq_round_up(q.scales_bytes, 16);
    q = in_layout(&call->recipe, m.shape, q, BQ_LAYOUT_LINEAR);
    uint8_t *values = filled_with(OTHER_POISON, rows * cols * bytes);
    const bq_matrix alone = {sizeof alone, x->dtype, values, rows, cols, 0};
    CHECK(bq_dequantize(NULL, &call->recipe, &q, &alone) == BQ_OK);
    for (int64_t row = 0; row < rows; row++) {
      memcpy(want + offset_in(call, &m, row, 0, pitch, (int32_t)bytes), values + row * cols * bytes,
             (size_t)(cols * bytes));
    }
  }
  CHECK_SAME(x->data, want, span);
  check_group_report(call);
}

void fuzz_dequantize(void) {
  cast call;
  const shape shape = start_cast(&call, 1, one_in(2));
  call.x = draw_matrix(shape, OUTPUT);
  draw_quantized(&call, INPUT);
  draw_options(&call, bq_workspace_size(call.groups.members));
  seal_cast(&call);
  if (run_trial((trial){"dequantize", dequantize, &call, .leaves_bytes = true})) {
    check_dequantized(&call);
  }
}

// ---- Fake quantization ----

typedef struct round_trip {
  cast cast;
  const bq_matrix *y;
} round_trip;

static bq_status fake_quantize(void *operands, const bq_context *context, const bq_plan *plan) {
  const round_trip *call = operands;
  const __auto_type s = &call->cast.sealed;
  return bq_fake_quantize(context, s->recipe, s->x, s->options, s->quantized[0], call->y);
}

// y is what the two calls make of x, and the gaps between its rows are untouched.
static void check_rounded(const cast *call, const bq_matrix *y) {
  if (!y->rows || !y->cols) return;
  const int64_t span = (y->rows - 1) * pitch_of(y) + y->cols * float_bytes(y->dtype);
  const member whole = {.shape = {y->rows, y->cols}};
  const bq_quantized q = quantize_alone(call, &call->x, &whole, call->quantized[0]);
  bq_matrix want = *y;
  want.data = filled_with(POISON, span);
  CHECK(bq_dequantize(NULL, &call->recipe, &q, &want) == BQ_OK);
  CHECK_SAME(y->data, want.data, span);
}

void fuzz_fake_quantize(void) {
  round_trip call;
  cast *drawn = &call.cast;
  const shape shape = start_cast(drawn, 1, false);
  bq_quantized *q = drawn->quantized;
  if (!spoils()) q->direction = q->hadamard = drawn->recipe.square = drawn->recipe.per_line = 0;
  drawn->x = draw_matrix(shape, INPUT);
  const bq_matrix y = draw_matrix_of(field32(drawn->x.dtype), shape, OUTPUT);
  call.y = or_null(SEALED(y));
  draw_scale_inputs(drawn, q);
  draw_options(drawn, bq_workspace_size(0));
  may_be_refused |= drawn->options.noop != NULL;
  seal_cast(drawn);
  if (run_trial((trial){"fake_quantize", fake_quantize, &call, .leaves_bytes = true})) {
    check_rounded(drawn, &y);
  }
}

// ---- The amax ----

typedef struct measurement {
  cast cast;
  void *amax;
} measurement;

static bq_status measure(void *operands, const bq_context *context, const bq_plan *plan) {
  const measurement *call = operands;
  return bq_amax(context, call->cast.sealed.x, call->cast.sealed.quantized[0], call->amax);
}

void fuzz_amax(void) {
  measurement call;
  const bq_matrix x = draw_matrix(start_cast(&call.cast, 1, false), INPUT);
  call.cast.x = x;
  call.amax = place(4, OUTPUT);
  seal_cast(&call.cast);
  if (!run_trial((trial){"amax", measure, &call}) || call.cast.quantized[0].hadamard) return;
  float want = 0;
  for (int64_t at = 0; at < x.rows * x.cols; at++) {
    const int64_t offset = at / x.cols * pitch_of(&x) + at % x.cols * float_bytes(x.dtype);
    const float magnitude = fabsf(load_float((uint8_t *)x.data + offset, x.dtype));
    if (magnitude > want) want = magnitude;
  }
  CHECK_SAME(call.amax, &want, 4);
}

// ---- Converting scales ----

static bq_status convert(void *operands, const bq_context *context, const bq_plan *plan) {
  const cast *call = operands;
  return bq_convert_scales(context, call->sealed.recipe, call->x.rows, call->x.cols,
                           call->sealed.quantized[0], call->sealed.quantized[1]);
}

void fuzz_convert_scales(void) {
  cast call;
  const shape drawn = start_cast(&call, 1, false);
  // There are few scales to a row, so rows are sometimes long.
  const shape shape = {field64(drawn.rows), field64(drawn.cols * ONE_OF(1, 1, 17))};
  call.x = (bq_matrix){.rows = shape.rows, .cols = shape.cols};
  bq_quantized *from = &call.quantized[0], *to = &call.quantized[call.output_count++];
  *to = *from;
  to->direction = field32(from->direction);
  to->scale_layout = draw_layout(&call.recipe);
  for (bq_quantized *q = from; q <= to; q++) {
    int64_t unused, bytes = 0;
    (void)ACCEPTED(bq_quantized_size(&call.recipe, shape.rows, shape.cols, q, &unused, &bytes));
    q->scales_bytes = size_field(bytes);
    q->scales = q == from ? place_bytes(q->scales_bytes) : place(q->scales_bytes, OUTPUT);
  }
  seal_cast(&call);
  if (!run_trial((trial){"convert_scales", convert, &call})) return;
  const bq_quantized want = in_layout(&call.recipe, shape, *from, BQ_LAYOUT_LINEAR);
  const bq_quantized got = in_layout(&call.recipe, shape, *to, BQ_LAYOUT_LINEAR);
  CHECK_SAME(got.scales, want.scales, want.scales_bytes);
}
