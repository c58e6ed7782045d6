#include "api/check_expression.h"

#include <inttypes.h>

#include "core/status.h"

static bq_status check_float_type(const char *name, int32_t dtype) {
  BQ_REQUIRE(dtype == BQ_FLOAT32 || dtype == BQ_BFLOAT16 || dtype == BQ_FLOAT16,
             "%s has dtype %d; expected BQ_FLOAT32, BQ_BFLOAT16 or BQ_FLOAT16", name, dtype);
  return BQ_OK;
}

bq_status bq_count_elements(int32_t rank, const int64_t *shape, int64_t *elements) {
  BQ_TRY(bq_require_range("x->rank", rank, 0, BQ_MAX_AXES));
  // An empty shape is held to the limit too, so that no product of its axes overflows.
  int64_t product = 1;
  bool empty = false;
  for (int axis = 0; axis < rank; axis++) {
    BQ_TRY(bq_require_range("an axis of x->shape", shape[axis], 0, BQ_MAX_ELEMENTS));
    BQ_REQUIRE(shape[axis] <= BQ_MAX_ELEMENTS / product,
               "x->shape is too large; the limit is 2^42 elements");
    empty |= shape[axis] == 0;
    product *= bq_max(shape[axis], 1);
  }
  *elements = empty ? 0 : product;
  return BQ_OK;
}

bq_status bq_read_expression(const bq_expression *given, bq_expression *x, int64_t *elements) {
  BQ_TRY(bq_read_struct("x", given, x, sizeof *x, BQ_SIZE_THROUGH(bq_expression, scalars)));
  BQ_TRY(check_float_type("x", x->dtype));
  BQ_TRY(bq_require_range("x->input_count", x->input_count, 0, BQ_MAX_INPUTS));
  BQ_TRY(bq_require_range("x->scalar_count", x->scalar_count, 0, BQ_MAX_SCALARS));
  return bq_count_elements(x->rank, x->shape, elements);
}

static bq_status check_instruction(const bq_expression *x, bq_instruction at, uint32_t position) {
  BQ_REQUIRE(at.opcode <= BQ_OP_SIGMOID, "instruction %u has opcode %u; expected 0 to %d", position,
             at.opcode, BQ_OP_SIGMOID);
  BQ_REQUIRE(at.opcode != BQ_OP_INPUT || at.a < (uint32_t)x->input_count,
             "instruction %u reads input %u, but there are %d", position, at.a, x->input_count);
  BQ_REQUIRE(at.opcode != BQ_OP_SCALAR || at.a < (uint32_t)x->scalar_count,
             "instruction %u reads scalar %u, but there are %d", position, at.a, x->scalar_count);
  const uint32_t operands[3] = {at.a, at.b, at.c};
  const int count = bq_operand_count(at.opcode);
  for (int i = !count; i < 3; i++) {
    BQ_REQUIRE(i < count ? operands[i] < position : operands[i] == 0,
               "operand %c of instruction %u is %u; expected %s", 'a' + i, position, operands[i],
               i < count ? "an earlier instruction" : "0, as the opcode does not take it");
  }
  return BQ_OK;
}

bq_status bq_read_program(const bq_expression *x, bq_program *program) {
  BQ_TRY(bq_require_range("x->length", x->length, 1, BQ_MAX_INSTRUCTIONS));
  BQ_REQUIRE(x->program, "x->program is null");
  program->length = x->length;
  memcpy(program->instructions, x->program, (size_t)x->length * sizeof *x->program);
  for (int32_t position = 0; position < x->length; position++) {
    BQ_TRY(check_instruction(x, program->instructions[position], (uint32_t)position));
  }
  return BQ_OK;
}

bq_status bq_add_input_buffer(const char *name, const bq_expression *x, const bq_input *input,
                              int32_t element_bytes, bq_buffers *buffers) {
  int64_t span = 1;
  bool empty = false;
  for (int axis = 0; axis < x->rank; axis++) {
    const int64_t stride = input->strides[axis], steps = x->shape[axis] - 1;
    empty |= steps < 0;
    if (steps <= 0) continue;
    BQ_REQUIRE(stride >= 0 && stride <= (INT64_MAX / 128) / steps,
               "%s has stride %" PRId64 " on axis %d; expected 0 or more, spanning less than 2^56",
               name, stride, axis);
    span += stride * steps;
  }
  if (!empty) bq_add_buffer(buffers, name, input->data, span * element_bytes, element_bytes, false);
  return BQ_OK;
}

bq_status bq_add_input_buffers(const bq_expression *x, bq_buffers *buffers) {
  static const char *const names[BQ_MAX_INPUTS] = {"input 0", "input 1", "input 2", "input 3",
                                                   "input 4", "input 5", "input 6", "input 7"};
  for (int i = 0; i < x->input_count; i++) {
    const bq_input *input = &x->inputs[i];
    BQ_TRY(check_float_type(names[i], input->dtype));
    BQ_TRY(bq_add_input_buffer(names[i], x, input, bq_dtype_bytes(input->dtype), buffers));
  }
  return BQ_OK;
}

static bool continues_last_axis(const bq_sources *sources, const bq_expression *x, int axis) {
  for (int i = 0; i < x->input_count; i++) {
    const int64_t outer = sources->inputs[i].strides[sources->rank - 1];
    if (outer != x->inputs[i].strides[axis] * x->shape[axis]) return false;
  }
  return true;
}

static void put_axis_in_front(bq_sources *sources) {
  const size_t bytes = (size_t)sources->rank++ * sizeof(int64_t);
  memmove(sources->shape + 1, sources->shape, bytes);
  sources->shape[0] = 1;
  for (int i = 0; i < sources->input_count; i++) {
    memmove(sources->inputs[i].strides + 1, sources->inputs[i].strides, bytes);
    sources->inputs[i].strides[0] = 0;
  }
}

void bq_merge_axes(const bq_expression *x, const int32_t *order, bool keeps_last,
                   bq_sources *sources) {
  *sources = (bq_sources){.input_count = x->input_count, .elements = 1};
  memcpy(sources->scalars, x->scalars, (size_t)x->scalar_count * sizeof(float));
  for (int i = 0; i < x->input_count; i++) {
    sources->inputs[i] = (bq_input){.data = x->inputs[i].data, .dtype = x->inputs[i].dtype};
  }
  for (int axis = 0; axis < x->rank; axis++) sources->elements *= x->shape[axis];
  const bool empty = !sources->elements;
  for (int position = 0; position < x->rank; position++) {
    const int axis = order[position];
    const int64_t size = x->shape[axis];
    const bool kept = keeps_last && position == x->rank - 1;
    if (size == 1 && !kept) continue;
    if (kept || !sources->rank || !(empty || continues_last_axis(sources, x, axis))) {
      sources->shape[sources->rank++] = 1;
    }
    sources->shape[sources->rank - 1] *= size;
    for (int i = 0; i < x->input_count && size > 1 && !empty; i++) {
      sources->inputs[i].strides[sources->rank - 1] = x->inputs[i].strides[axis];
    }
  }
  while (sources->rank < 2) put_axis_in_front(sources);
}
