// Turns a program into steps. A value stays in the registers if only the next step reads it, and
// otherwise takes a slot of the arena, which may be a dead value's.
#include "cpu/fusion/fusion_functions.h"
#include "math/scalar_lanes.h"

// What is known about the result of an instruction.
typedef struct value {
  uint32_t opcode;
  uint32_t operands[3];  // positions, in the order that suits the registers
  int32_t last_read;     // a position, or 0 if the program's result does not need it
  bool has_step;         // false for a value that readers take straight from memory
  bool loads;            // its step's first operand is not in the registers
  bool is_kept;          // a step reads it from memory
  uint8_t place, dtype;
  float number;  // of a constant or a scalar
} value;

static bool is_fixed(const value *v) {
  return v->opcode == BQ_OP_SCALAR || v->opcode == BQ_OP_CONSTANT;
}

// Whether the first two operands may be swapped, if NaN payloads do not matter.
static bool commutes(uint32_t opcode) {
  return opcode == BQ_OP_ADD || opcode == BQ_OP_MULTIPLY || opcode == BQ_OP_MINIMUM ||
         opcode == BQ_OP_MAXIMUM || opcode == BQ_OP_EQUAL || opcode == BQ_OP_NOT_EQUAL ||
         opcode == BQ_OP_FMA;
}

// Whether a step can take this value as that operand. Only some steps can widen a 16-bit input.
static bool can_be_operand(const value *v, uint32_t opcode, int operand) {
  return v->has_step || v->dtype == BQ_FLOAT32 || operand == 0 || opcode == BQ_OP_ADD ||
         opcode == BQ_OP_SUBTRACT || opcode == BQ_OP_MULTIPLY;
}

static value read_value(const bq_instruction *at, const bq_sources *sources) {
  value v = {at->opcode, {at->a, at->b, at->c}, .dtype = BQ_FLOAT32};
  if (at->opcode == BQ_OP_INPUT) {
    v.place = (uint8_t)at->a;
    v.dtype = (uint8_t)sources->inputs[at->a].dtype;
  } else if (is_fixed(&v)) {
    v.number = at->opcode == BQ_OP_SCALAR ? sources->scalars[at->a] : f32_from_bits(at->a);
  }
  return v;
}

// Finds each value's last reader. An input has a step if a reader needs it widened first.
static void find_readers(value *values, int32_t length) {
  values[length - 1].last_read = length;
  values[length - 1].has_step = true;
  for (int32_t position = length - 1; position > 0; position--) {
    const value *reader = &values[position];
    for (int i = 0; reader->last_read && i < bq_operand_count(reader->opcode); i++) {
      value *v = &values[reader->operands[i]];
      if (!v->last_read) v->last_read = position;
      v->has_step |= v->opcode >= BQ_OP_ADD || !can_be_operand(v, reader->opcode, i);
    }
  }
}

// Swaps operands, where that is allowed, so that a step's first operand is the result of the step
// before, which is still in the registers.
static void chain_steps(value *values, int32_t length) {
  uint32_t held = UINT32_MAX;
  for (int32_t position = 0; position < length; position++) {
    value *v = &values[position];
    if (!v->has_step) continue;
    uint32_t *operands = v->operands;
    if (commutes(v->opcode) && operands[1] == held &&
        can_be_operand(&values[operands[0]], v->opcode, 1)) {
      operands[1] = operands[0];
      operands[0] = held;
    }
    v->loads = v->opcode < BQ_OP_ADD || operands[0] != held;
    for (int i = !v->loads; i < bq_operand_count(v->opcode); i++)
      values[operands[i]].is_kept = true;
    held = (uint32_t)position;
  }
}

static uint8_t quickest_opcode(uint32_t opcode, const value *bound) {
  if (!is_fixed(bound) || bound->number != bound->number) return (uint8_t)opcode;
  if (opcode == BQ_OP_MAXIMUM && !f32_bits(bound->number)) return BQ_STEP_RELU;
  if (opcode == BQ_OP_MAXIMUM && bound->number != 0.0f) return BQ_STEP_AT_LEAST;
  return opcode == BQ_OP_MINIMUM && bound->number != 0.0f ? BQ_STEP_AT_MOST : (uint8_t)opcode;
}

static void add_step(bq_routine *routine, uint8_t opcode, const value *b, const value *c) {
  routine->steps[routine->step_count++] = (bq_step){opcode, b->place, c->place, b->dtype};
}

// Adds the steps that leave a value in the registers. An unused operand is the value itself.
static void compute(bq_routine *routine, const value *values, const value *v) {
  const int count = bq_operand_count(v->opcode);
  const value *a = count > 0 ? &values[v->operands[0]] : v;
  const value *b = count > 1 ? &values[v->operands[1]] : v;
  const value *c = count > 2 ? &values[v->operands[2]] : v;
  if (v->loads) add_step(routine, BQ_STEP_LOAD, a, v);
  if (count) add_step(routine, quickest_opcode(v->opcode, b), b, c);
}

void bq_make_routine(const bq_program *program, const bq_sources *sources, bq_routine *routine) {
  const int32_t length = program->length;
  value values[BQ_MAX_INSTRUCTIONS];
  for (int32_t i = 0; i < length; i++) values[i] = read_value(&program->instructions[i], sources);
  find_readers(values, length);
  chain_steps(values, length);
  routine->step_count = routine->fixed_count = 0;
  for (value *v = values; v < values + length; v++) {
    if (!v->last_read || !is_fixed(v)) continue;
    v->place = (uint8_t)(BQ_FIRST_SLOT + routine->fixed_count);
    routine->fixed[routine->fixed_count++] = v->number;
  }
  int32_t busy_until[BQ_MAX_INSTRUCTIONS] = {0};
  for (int32_t position = 0; position < length; position++) {
    value *v = &values[position];
    if (!v->has_step) continue;
    compute(routine, values, v);
    if (!v->is_kept) continue;
    // A result may take the slot of an operand that it reads last.
    int32_t slot = routine->fixed_count;
    while (busy_until[slot] > position) slot++;
    busy_until[slot] = v->last_read;
    v->place = (uint8_t)(BQ_FIRST_SLOT + slot);
    v->dtype = BQ_FLOAT32;
    add_step(routine, BQ_STEP_KEEP, v, v);
  }
}

void bq_fill_arena(const bq_routine *routine, bq_arena *arena) {
  for (int32_t slot = 0; slot < BQ_MAX_INSTRUCTIONS; slot++) {
    arena->places[BQ_FIRST_SLOT + slot] = (const uint8_t *)arena->slots[slot];
  }
  for (int32_t slot = 0; slot < routine->fixed_count; slot++) {
    for (int32_t i = 0; i < BQ_MAX_BATCH; i++) arena->slots[slot][i] = routine->fixed[slot];
  }
}
