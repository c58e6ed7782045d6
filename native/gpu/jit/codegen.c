#include "gpu/jit/codegen.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "gpu/jit/disk_cache.h"

static void describe(int32_t traversal, int32_t dtype, const bq_sources *sources,
                     const bq_program *program, const bq_resolved_plan *resolved,
                     bq_variant *variant) {
  memset(variant, 0, offsetof(bq_variant, program));
  variant->traversal = traversal;
  variant->plan = resolved->plan;
  variant->dtype = dtype;
  variant->input_count = bq_max(sources->input_count, 1);
  for (int input = 0; input < variant->input_count; input++) {
    variant->dtypes[input] = sources->inputs[input].dtype;
    variant->access[input] = resolved->access[input];
  }
  variant->program.length = program->length;
  memcpy(variant->program.instructions, program->instructions,
         program->length * sizeof(bq_instruction));
}

void bq_transpose_variant(const bq_transpose_job *job, const bq_resolved_plan *resolved,
                          bq_variant *variant) {
  const bool tiled = resolved->plan.kernel == BQ_PLAN_TILES;
  describe(tiled ? BQ_TRANSPOSE_TILES : BQ_TRANSPOSE_GATHER, job->dtype, &job->sources,
           job->program, resolved, variant);
}

static int32_t uses_of(const bq_cast_job *job) {
  int32_t uses = job->grouped ? BQ_USE_GROUPS | BQ_USE_UNALIGNED_CODES : 0;
  for (int output = 0; output < job->quantized_count; output++) {
    if (job->quantized[output].hadamard) uses |= BQ_USE_HADAMARD;
    if (job->quantized[output].direction == BQ_COL) uses |= BQ_USE_COL;
    if (!bq_has_aligned_codes(job, output)) uses |= BQ_USE_UNALIGNED_CODES;
  }
  return uses;
}

bool bq_quantize_variant(const bq_fused_job *job, const bq_resolved_plan *resolved,
                         bool is_amax_pass, bq_variant *variant) {
  const bq_cast_job *cast = &job->cast;
  const bq_sources *sources = &job->sources;
  const bool measures = bq_needs_amax(cast, 0) || bq_needs_amax(cast, 1) || cast->recipe.per_line;
  if (is_amax_pass && !measures) return false;
  int32_t traversal = resolved->plan.kernel == BQ_PLAN_TILES ? BQ_QUANTIZE_TILES : BQ_QUANTIZE_ROWS;
  if (is_amax_pass) traversal = bq_amax_needs_tiles(cast) ? BQ_AMAX_TILES : BQ_AMAX_ROWS;
  describe(traversal, cast->x.dtype, sources, job->program, resolved, variant);
  variant->uses = uses_of(cast);
  variant->rank = sources->rank;
  variant->whole_runs = resolved->whole_runs;
  const bool packed = cast->grouped && cast->groups.arrangement == BQ_PACKED;
  for (int input = 0; input < sources->input_count && !packed; input++) {
    int64_t strides = 0;
    for (int axis = 0; axis < sources->rank - 1; axis++)
      strides |= sources->inputs[input].strides[axis];
    variant->same_rows |= !strides << input;
  }
  for (int input = 0; input < sources->input_count && traversal == BQ_AMAX_ROWS; input++) {
    if (variant->access[input] == BQ_ACCESS_TMA) variant->access[input] = BQ_ACCESS_ALIGNED;
  }
  if (is_amax_pass) return true;
  variant->recipe = cast->recipe;
  variant->stochastic = cast->options.rounding == BQ_STOCHASTIC;
  variant->writes_result = cast->x.data != NULL;
  variant->writes_dbias = job->dbias != NULL;
  return true;
}

// A generated source. It always fits, since an instruction's line is under 80 characters and the
// rest is under 2,000.
typedef struct text {
  char characters[4096 + 80 * BQ_MAX_INSTRUCTIONS];
  size_t length;
} text;

__attribute__((format(printf, 2, 3))) static void append(text *source, const char *format, ...) {
  va_list values;
  va_start(values, format);
  const size_t room = sizeof source->characters - source->length;
  source->length +=
      bq_min(vsnprintf(source->characters + source->length, room, format, values), room - 1);
  va_end(values);
}

// Defines a macro as a braced list of the 32-bit integers in `fields`.
static void define_list(text *source, const char *name, const void *fields, size_t bytes) {
  append(source, "#define %s {", name);
  for (size_t at = 0; at < bytes; at += sizeof(int32_t)) {
    int32_t value;
    memcpy(&value, (const char *)fields + at, sizeof value);
    append(source, at ? ", %d" : "%d", value);
  }
  append(source, "}\n");
}

static void append_program(text *source, const bq_program *program) {
  append(source, "#define BQ_PROGRAM \\\n");
  for (int position = 0; position < program->length; position++) {
    const bq_instruction at = program->instructions[position];
    append(source, "  const float v%d = ", position);
    switch (at.opcode) {
      case BQ_OP_INPUT: append(source, "inputs[%u]", at.a); break;
      case BQ_OP_SCALAR: append(source, "scalars[%u]", at.a); break;
      case BQ_OP_CONSTANT: append(source, "f32_from_bits(%#xu)", at.a); break;
      default: append(source, "bq_operate(%u, v%u, v%u, v%u)", at.opcode, at.a, at.b, at.c);
    }
    append(source, "; \\\n");
  }
  append(source, "  return v%d;\n", program->length - 1);
}

// The source defines macros, and jit_entry.cuh makes a kernel of them.
bq_status bq_compile_variant(const bq_variant *variant, int32_t capability, bq_bytes *code) {
  text source;
  source.length = 0;
#define DEFINE(name, field) append(&source, "#define " name " %d\n", variant->field)
  DEFINE("BQ_TRAVERSAL", traversal);
  DEFINE("BQ_DTYPE", dtype);
  DEFINE("BQ_INPUT_COUNT", input_count);
  DEFINE("BQ_IS_STOCHASTIC", stochastic);
  DEFINE("BQ_JIT_USES", uses);
  DEFINE("BQ_RANK", rank);
  DEFINE("BQ_SAME_ROWS", same_rows);
  DEFINE("BQ_WHOLE_RUNS", whole_runs);
  DEFINE("BQ_WRITES_RESULT", writes_result);
  DEFINE("BQ_WRITES_DBIAS", writes_dbias);
#undef DEFINE
  define_list(&source, "BQ_PLAN", &variant->plan, sizeof variant->plan);
  define_list(&source, "BQ_DTYPES", variant->dtypes, sizeof variant->dtypes);
  define_list(&source, "BQ_ACCESSES", variant->access, sizeof variant->access);
  define_list(&source, "BQ_JIT_RECIPE", &variant->recipe, sizeof variant->recipe);
  append_program(&source, &variant->program);
  append(&source, "#include \"gpu/fusion/jit_entry.cuh\"\n");
  return bq_cached_compile(source.characters, capability, code);
}

static bq_status precompile(const bq_card *card, const bq_variant *variant) {
  bq_bytes code;
  BQ_TRY(bq_compile_variant(variant, card->capability, &code));
  free(code.data);
  return BQ_OK;
}

bq_status bq_precompile_transpose(const bq_card *card, const bq_call *call) {
  bq_variant variant;
  bq_transpose_variant(call->job, call->plan, &variant);
  return precompile(card, &variant);
}

bq_status bq_precompile_quantize(const bq_card *card, const bq_call *call) {
  bq_variant variant;
  for (int is_amax_pass = 0; is_amax_pass < 2; is_amax_pass++) {
    if (bq_quantize_variant(call->job, call->plan, is_amax_pass, &variant))
      BQ_TRY(precompile(card, &variant));
  }
  return BQ_OK;
}
