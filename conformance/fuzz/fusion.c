// Transposes and fused calls, against loops that take one element at a time. Only the arithmetic
// of a single operation is the library's own; the Python suite holds that to the spec.
#include "core/fusion_jobs.h"
#include "floats.h"
#include "targets.h"

// Elements times instructions.
enum { MOST_STEPS = 1 << 21 };

typedef struct tensor_shape {
  int32_t rank;  // as the library is told
  int32_t axes;  // that within the arrays' bounds
  int64_t sizes[BQ_MAX_AXES];
  int64_t elements;
} tensor_shape;

static tensor_shape spoiled_shape(int32_t rank, const int64_t *sizes) {
  tensor_shape made = {.rank = field32(rank), .elements = 1};
  made.axes = (int32_t)bq_min(bq_max(made.rank, 0), BQ_MAX_AXES);
  for (int axis = 0; axis < made.axes; axis++) {
    made.sizes[axis] = field64(axis < rank ? sizes[axis] : 1);
    made.elements = times(made.elements, made.sizes[axis]);
  }
  return made;
}

static void draw_order(int32_t *order, int32_t count, bool shuffled) {
  for (int32_t i = 0; i < count; i++) {
    const int32_t other = shuffled ? below(i + 1) : i;
    order[i] = i;
    order[i] = order[other];
    order[other] = i;
  }
}

// Up to six axes, of which two may be long.
static tensor_shape draw_shape_to_permute(void) {
  const int32_t rank = (int32_t)ONE_OF(0, 1, 2, 2, 2, 2, 3, 3, 3, 4, 5, 6);
  int32_t order[BQ_MAX_AXES];
  int64_t sizes[BQ_MAX_AXES];
  draw_order(order, rank, true);
  for (int i = 0; i < rank; i++) sizes[order[i]] = i < 2 ? draw_length() : 1 + below(3);
  return spoiled_shape(rank, sizes);
}

// Returns the elements that the strides span.
static int64_t draw_strides(const tensor_shape *shape, bool broadcasts, int64_t *strides) {
  int32_t order[BQ_MAX_AXES];
  draw_order(order, shape->axes, one_in(4));
  int64_t stride = one_in(8) ? 2 : 1, span = 1;
  for (int i = shape->axes - 1; i >= 0; i--) {
    const int64_t size = shape->sizes[order[i]];
    const bool repeats = broadcasts && one_in(3);
    strides[order[i]] = field64(repeats ? 0 : stride);
    if (!repeats) stride = plus(times(stride, size), ONE_OF(0, 0, 0, 0, 1, 8));
    if (size > 0) span = plus(span, times(strides[order[i]], size - 1));
  }
  return shape->elements ? span : 0;
}

static const bq_instruction *draw_program(bq_expression *x) {
  x->length = field32(one_in(16) ? BQ_MAX_INSTRUCTIONS - below(64) : 1 + below(12));
  const int32_t length = (int32_t)bq_min(bq_max(x->length, 0), 2 * BQ_MAX_INSTRUCTIONS);
  bq_instruction *program = filled_with(0, length * (int64_t)sizeof *program);
  for (int32_t at = 0; at < length; at++) {
    uint32_t opcode = (uint32_t)(at && !one_in(4) ? below(BQ_OP_SIGMOID + 1) : ONE_OF(0, 0, 1, 2));
    if (opcode == BQ_OP_INPUT && x->input_count <= 0) opcode = BQ_OP_SCALAR;
    if (opcode == BQ_OP_SCALAR && x->scalar_count <= 0) opcode = BQ_OP_CONSTANT;
    uint32_t operands[3] = {0};
    if (opcode == BQ_OP_INPUT) operands[0] = (uint32_t)below(x->input_count);
    if (opcode == BQ_OP_SCALAR) operands[0] = (uint32_t)below(x->scalar_count);
    if (opcode == BQ_OP_CONSTANT) fill_floats(operands, 4, BQ_FLOAT32);
    for (int i = 0; i < bq_operand_count(opcode); i++) {
      operands[i] = (uint32_t)(one_in(2) ? at - 1 : below(at));
    }
    if (one_in(4)) opcode = (uint32_t)field32(opcode);
    const int32_t which = below(3);
    operands[which] = (uint32_t)field32(operands[which]);
    program[at] = (bq_instruction){opcode, operands[0], operands[1], operands[2]};
  }
  if (length && is_off_by_one()) {
    const int32_t at = below(length);
    const uint32_t opcode = program[at].opcode;
    program[at].a = (uint32_t)(opcode == BQ_OP_INPUT    ? x->input_count
                               : opcode == BQ_OP_SCALAR ? x->scalar_count
                                                        : at);
  }
  return or_null(program);
}

static bq_expression draw_expression(const tensor_shape *shape) {
  bq_expression x = {.size = sizeof x, .dtype = draw_float_type(), .rank = shape->rank};
  memcpy(x.shape, shape->sizes, sizeof x.shape);
  x.input_count = field32(ONE_OF(0, 1, 1, 1, 2, 2, 3, BQ_MAX_INPUTS));
  x.scalar_count = field32(ONE_OF(0, 1, 2, BQ_MAX_SCALARS));
  fill_floats(x.scalars, sizeof x.scalars, BQ_FLOAT32);
  for (int i = 0; i < bq_min(x.input_count, BQ_MAX_INPUTS); i++) {
    bq_input *input = &x.inputs[i];
    input->dtype = one_in(3) ? draw_float_type() : x.dtype;
    const int64_t span = draw_strides(shape, i > 0 || one_in(8), input->strides);
    input->data = place_floats(times(span, float_bytes(input->dtype)), input->dtype);
  }
  x.program = draw_program(&x);
  return x;
}

// Of the element at a row-major position in the array whose axis i is order[i].
static int64_t offset_of(const tensor_shape *shape, const int32_t *order, const int64_t *strides,
                         int64_t position) {
  int64_t offset = 0;
  for (int i = shape->axes - 1; i >= 0; i--) {
    offset += position % shape->sizes[order[i]] * strides[order[i]];
    position /= shape->sizes[order[i]];
  }
  return offset;
}

// A program that was accepted reads only values that exist, even where it does not use them.
static void check_program(const bq_expression *x) {
  for (uint32_t at = 0; at < (uint32_t)x->length; at++) {
    const bq_instruction step = x->program[at];
    if (step.opcode == BQ_OP_INPUT) CHECK(step.a < (uint32_t)x->input_count);
    if (step.opcode == BQ_OP_SCALAR) CHECK(step.a < (uint32_t)x->scalar_count);
    if (bq_operand_count(step.opcode)) CHECK(step.a < at && step.b < at && step.c < at);
  }
}

static float *evaluate(const bq_expression *x, const tensor_shape *shape, const int32_t *order) {
  check_program(x);
  float *results = filled_with(0, shape->elements * 4), values[BQ_MAX_INSTRUCTIONS];
  for (int64_t position = 0; position < shape->elements; position++) {
    for (int32_t at = 0; at < x->length; at++) {
      const bq_instruction step = x->program[at];
      if (step.opcode == BQ_OP_INPUT) {
        const bq_input *input = &x->inputs[step.a];
        const int64_t offset = offset_of(shape, order, input->strides, position);
        values[at] = load_float((const uint8_t *)input->data + offset * float_bytes(input->dtype),
                                input->dtype);
      } else if (step.opcode == BQ_OP_SCALAR) {
        values[at] = x->scalars[step.a];
      } else if (step.opcode == BQ_OP_CONSTANT) {
        values[at] = f32_from_bits(step.a);
      } else {
        values[at] = bq_operate(step.opcode, values[step.a], values[step.b], values[step.c]);
      }
    }
    results[position] = values[x->length - 1];
  }
  return results;
}

static uint8_t *rounded(const float *values, int64_t count, int32_t dtype) {
  const int64_t bytes = float_bytes(dtype);
  uint8_t *stored = filled_with(0, count * bytes);
  for (int64_t at = 0; at < count; at++) store_float(stored + at * bytes, dtype, values[at]);
  return stored;
}

// ---- Transposes ----

typedef struct transposition {
  const void *x;
  int32_t order[BQ_MAX_AXES];
  const int32_t *axes;
  uint8_t *out;
  int64_t out_bytes;
} transposition;

static transposition draw_transposition(const void *sealed, const tensor_shape *shape,
                                        int32_t element_bytes) {
  transposition call = {.x = or_null(sealed)};
  for (int i = 0; i < shape->axes; i++) call.order[i] = shape->axes - 1 - i;
  if (!one_in(3)) {
    draw_order(call.order, shape->axes, true);
    for (int i = 0; i < shape->axes; i++) call.order[i] = field32(call.order[i]);
    call.axes = copy_of(call.order, 4 * shape->axes);
  }
  call.out_bytes = size_field(times(shape->elements, element_bytes));
  call.out = place(call.out_bytes, OUTPUT);
  return call;
}

static bq_status transpose(void *operands, const bq_context *context, const bq_plan *plan) {
  const transposition *call = operands;
  return bq_transpose(context, call->x, call->axes, call->out, call->out_bytes, plan);
}

void fuzz_transpose(void) {
  const tensor_shape shape = draw_shape_to_permute();
  const int32_t bytes = field32(1 << below(4));
  bq_array x = {.element_bytes = bytes, .rank = shape.rank};
  memcpy(x.shape, shape.sizes, sizeof x.shape);
  x.data = place_bytes(times(draw_strides(&shape, one_in(8), x.strides), bytes));
  transposition call = draw_transposition(SEALED(x), &shape, bytes);
  if (!run_trial((trial){"transpose", transpose, &call, .takes_plan = true})) return;
  uint8_t *want = filled_with(0, shape.elements * bytes);
  for (int64_t at = 0; at < shape.elements; at++) {
    const uint8_t *from =
        (const uint8_t *)x.data + offset_of(&shape, call.order, x.strides, at) * bytes;
    for (int i = 0; i < bytes; i++) want[at * bytes + i] = from[i];
  }
  CHECK_SAME(call.out, want, shape.elements * bytes);
}

static bq_status transpose_fused(void *operands, const bq_context *context, const bq_plan *plan) {
  const transposition *call = operands;
  return bq_transpose_fused(context, call->x, call->axes, call->out, call->out_bytes, plan);
}

static bq_status prepare_transpose(void *operands, const bq_context *context, const bq_plan *plan) {
  const transposition *call = operands;
  return bq_prepare_transpose_fused(context, call->x, call->axes, call->out, call->out_bytes, plan);
}

void fuzz_transpose_fused(void) {
  const tensor_shape shape = draw_shape_to_permute();
  const bq_expression x = draw_expression(&shape);
  transposition call = draw_transposition(SEALED(x), &shape, float_bytes(x.dtype));
  const bool prepares = one_in(16);
  if (run_trial((trial){"transpose_fused", prepares ? prepare_transpose : transpose_fused, &call,
                        .takes_plan = true, .prepares = prepares,
                        .is_too_slow = times(shape.elements, x.length) > MOST_STEPS})) {
    const uint8_t *want = rounded(evaluate(&x, &shape, call.order), shape.elements, x.dtype);
    CHECK_SAME(call.out, want, shape.elements * float_bytes(x.dtype));
  }
}

// ---- Fused quantization ----

typedef struct fusion {
  cast cast;
  const bq_expression *x;
  const bq_fused_outputs *outputs;
  bool prepares;
} fusion;

static bq_status quantize_fused(void *operands, const bq_context *context, const bq_plan *plan) {
  const fusion *call = operands;
  const __auto_type s = &call->cast.sealed;
  return (call->prepares ? bq_prepare_quantize_fused : bq_quantize_fused)(
      context, s->recipe, call->x, s->groups, s->options, s->quantized[0], s->quantized[1],
      call->outputs, plan);
}

// Splits some of the rows off into leading axes.
static tensor_shape draw_leading_axes(shape matrix) {
  int64_t sizes[BQ_MAX_AXES];
  int32_t rank = 0;
  for (int64_t tries = ONE_OF(0, 0, 1, 4); tries; tries--) {
    const int64_t size = 1 + below(4);
    if (matrix.rows % size == 0) matrix.rows /= sizes[rank++] = size;
  }
  if (matrix.rows != 1 || one_in(2)) sizes[rank++] = matrix.rows;
  sizes[rank++] = matrix.cols;
  return spoiled_shape(rank, sizes);
}

static float column_sum(const cast *call, const member *m, const float *values, int64_t col) {
  float total = 0;
  for (int64_t top = 0; top < m->shape.rows; top += BQ_DBIAS_BAND) {
    float partials[BQ_DBIAS_PARTIALS] = {0}, band = 0;
    for (int64_t row = top; row < bq_min(top + BQ_DBIAS_BAND, m->shape.rows); row++) {
      partials[row % BQ_DBIAS_PARTIALS] += values[offset_in(call, m, row, col, call->x.cols, 1)];
    }
    for (int k = 0; k < BQ_DBIAS_PARTIALS; k++) band += partials[k];
    total += band;
  }
  return bq_with_canonical_nan(total);
}

static void check_dbias(const cast *call, const float *values, const uint8_t *dbias) {
  for (member m = {.index = -1}; next_member(call, &m);) {
    for (int64_t col = 0; col < m.shape.cols; col++, dbias += 4) {
      const float want = column_sum(call, &m, values, col);
      CHECK_SAME(dbias, &want, 4);
    }
  }
}

static void check_result(const cast *call, const uint8_t *stored, const void *result) {
  const int32_t bytes = float_bytes(call->x.dtype);
  const int64_t pitch = call->x.cols * bytes;
  uint8_t *want = filled_with(POISON, call->x.rows * pitch);
  for (member m = {.index = -1}; next_member(call, &m);) {
    for (int64_t row = 0; row < m.shape.rows && m.shape.cols; row++) {
      const int64_t offset = offset_in(call, &m, row, 0, pitch, bytes);
      memcpy(want + offset, stored + offset, (size_t)(m.shape.cols * bytes));
    }
  }
  CHECK_SAME(result, want, call->x.rows * pitch);
}

static bq_fused_outputs draw_outputs(const cast *call, int64_t elements) {
  bq_fused_outputs outputs = {0};
  if (one_in(2)) {
    outputs.result_bytes = size_field(times(elements, float_bytes(call->x.dtype)));
    outputs.result = place(outputs.result_bytes, OUTPUT);
  }
  if (call->groups.col_sizes ? spoils() : one_in(2)) {
    const int64_t width = call->groups.arrangement == BQ_STACKED ? call->x.cols : call->groups.cols;
    outputs.dbias_bytes = size_field(times(times(member_count(call), width), 4));
    outputs.dbias = place(outputs.dbias_bytes, OUTPUT);
  }
  return outputs;
}

void fuzz_quantize_fused(void) {
  static const int32_t in_order[BQ_MAX_AXES] = {0, 1, 2, 3, 4, 5};
  fusion call = {.prepares = one_in(16)};
  cast *cast = &call.cast;
  const tensor_shape shape = draw_leading_axes(start_cast(cast, 1 + one_in(3), one_in(2)));
  const bq_expression x = draw_expression(&shape);
  cast->x = (bq_matrix){sizeof cast->x, x.dtype, NULL, 1, 1, 0};
  for (int axis = 0; axis < shape.axes; axis++) {
    cast->x.rows = times(cast->x.rows, cast->x.cols);
    cast->x.cols = shape.sizes[axis];
  }
  draw_quantized(cast, OUTPUT);
  const bq_fused_outputs outputs = draw_outputs(cast, shape.elements);
  int64_t workspace_bytes = 0;
  if (ACCEPTED(bq_fused_workspace_size(&x, cast->grouped ? &cast->groups : NULL,
                                       field32(outputs.dbias != NULL), &workspace_bytes))) {
    CHECK(workspace_bytes >= 0);
  }
  draw_options(cast, workspace_bytes);
  seal_cast(cast);
  call.x = or_null(SEALED(x));
  if (outputs.result || outputs.dbias || one_in(2)) call.outputs = SEALED(outputs);
  // docs/limits.md has this limit. A spoiled recipe may have no scale format.
  const bool needs_large_card = !may_be_refused && outputs.dbias && cast->recipe.block < 64 &&
                                bq_scale_bytes(&cast->recipe) == 4;
  const int32_t card_bytes = (x.dtype == BQ_FLOAT32 ? 163 : 99) << 10;
  if (!run_trial((trial){"quantize_fused", quantize_fused, &call, .takes_plan = true,
                         .leaves_bytes = cast->grouped, .prepares = call.prepares,
                         .is_noop = cast->is_noop,
                         .least_card_bytes = needs_large_card ? card_bytes : 0,
                         .is_too_slow = times(shape.elements, x.length) > MOST_STEPS})) {
    return;
  }
  const float *values = evaluate(&x, &shape, in_order);
  cast->x.data = rounded(values, shape.elements, x.dtype);
  check_quantized(cast, &cast->x);
  if (outputs.result) check_result(cast, cast->x.data, outputs.result);
  if (outputs.dbias) check_dbias(cast, values, (const uint8_t *)outputs.dbias);
}
