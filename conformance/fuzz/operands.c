#include "operands.h"

#include "core/formats.h"
#include "floats.h"

int32_t draw_float_type(void) { return field32(ONE_OF(BQ_FLOAT32, BQ_BFLOAT16, BQ_FLOAT16)); }

int32_t float_bytes(int32_t dtype) { return dtype == BQ_FLOAT32 ? 4 : 2; }

int64_t pitch_of(const bq_matrix *x) {
  return x->pitch && x->rows > 1 ? x->pitch : times(x->cols, float_bytes(x->dtype));
}

bq_matrix draw_matrix(shape shape, role role) {
  return draw_matrix_of(draw_float_type(), shape, role);
}

bq_matrix draw_matrix_of(int32_t dtype, shape shape, role role) {
  bq_matrix x = {sizeof x, dtype, NULL, field64(shape.rows), field64(shape.cols), 0};
  const int64_t row_bytes = pitch_of(&x);
  x.pitch = field64(one_in(2) ? 0 : plus(row_bytes, ONE_OF(0, 1, 2, 4, 16, 28, 128)));
  const bool is_empty = x.rows <= 0 || x.cols <= 0;
  const int64_t bytes = is_empty ? 0 : plus(times(x.rows - 1, pitch_of(&x)), row_bytes);
  x.data = role == INPUT ? place_floats(bytes, x.dtype) : place(bytes, role);
  return x;
}

// Gives a recipe with byte scales the elements and blocks that these fields need.
static void draw_choice_of_scales(bq_recipe *recipe) {
  const bool stores_amax = recipe->tensor_rule == BQ_TENSOR_AMAX;
  const int32_t candidates = below(BQ_CANDIDATES_LONG_WINDOW + 1);
  const bool is_allowed = stores_amax || candidates != BQ_CANDIDATES_FOUR_OVER_SIX;
  recipe->element = field32(BQ_E2M1);
  recipe->block = field32(recipe->square ? 16 : 16 << below(2));
  recipe->candidates = field32(is_allowed ? candidates : BQ_CANDIDATES_SHORT_WINDOW);
  recipe->norm = field32(candidates ? below(BQ_NORM_ABSOLUTE + 1) : 0);
  recipe->per_line = field32(stores_amax && !recipe->square && one_in(2));
}

bq_recipe draw_recipe(void) {
  static const char *const compiled_as_constants[] = {"mxfp8", "nvfp4", "mxfp4", "fp8_1x128"};
  bq_recipe recipe = {.size = sizeof recipe};
  const char *name = one_in(2) ? compiled_as_constants[below(4)] : bq_recipe_name_at(below(256));
  if (name) {
    CHECK(bq_recipe_named(name, &recipe) == BQ_OK);
    return recipe;
  }
  const int32_t rule = below(BQ_SCALE_FREE + 1);
  const bool two_level = rule >= BQ_SCALE_A_TIMES_GR && rule <= BQ_SCALE_A_OVER_MAX_D;
  recipe.element = field32(below(BQ_INT8 + 1));
  recipe.block = field32(16 << below(4));
  recipe.scale_rule = field32(rule);
  recipe.square = field32(one_in(3));
  recipe.tensor_rule = field32(two_level * (1 + below(BQ_TENSOR_DECODE)));
  recipe.apply = field32(two_level * (1 + below(BQ_APPLY_DIVIDE_BY_RATIO)));
  recipe.min_scale = field32(two_level * below(BQ_MIN_SCALE_NORMAL + 1));
  recipe.zero_scale = field32(two_level * below(BQ_ZERO_SCALE_EIGHTH + 1));
  recipe.ties = field32(below(BQ_TIES_TOWARD_ZERO + 1));
  recipe.zero_sign = field32(below(BQ_ZERO_SIGN_NEVER + 1));
  recipe.work_dtype = field32(below(BQ_WORK_INPUT + 1));
  recipe.non_finite = field32(below(BQ_NON_FINITE_SATURATE + 1));
  recipe.bound = field32(two_level * below(BQ_BOUND_256 + 1));
  if (bq_scale_bytes(&recipe) == 1 ? one_in(2) : spoils()) draw_choice_of_scales(&recipe);
  return recipe;
}

int32_t draw_layout(const bq_recipe *recipe) {
  if (bq_scale_bytes(recipe) == 4) return field32(ONE_OF(BQ_LAYOUT_LINEAR, BQ_LAYOUT_MN_MAJOR));
  return field32(one_in(4) ? ONE_OF(BQ_LAYOUT_8X4, BQ_LAYOUT_AMD)
                           : ONE_OF(BQ_LAYOUT_LINEAR, BQ_LAYOUT_128X4));
}

bq_int4_weights draw_int4_weights(shape shape, int32_t group_size, role role) {
  bq_int4_weights w = {.size = sizeof w, .version = field32(BQ_INT4_LAYOUT_VERSION)};
  w.rows = field64(shape.rows);
  w.cols = field64(shape.cols);
  w.group_size = field32(group_size);
  if (ACCEPTED(bq_int4_size(&w, &w.data_bytes, &w.scales_bytes))) {
    CHECK(w.data_bytes >= 0 && w.scales_bytes >= 0);
  }
  w.data_bytes = size_field(w.data_bytes);
  w.scales_bytes = size_field(w.scales_bytes);
  const bool is_read = role == INPUT;
  w.data = is_read ? place_bytes(w.data_bytes) : place(w.data_bytes, role);
  w.scales = is_read ? place_floats(w.scales_bytes, BQ_FLOAT32) : place(w.scales_bytes, role);
  w.zeros = is_read ? place_floats(w.scales_bytes, BQ_FLOAT32) : place(w.scales_bytes, role);
  return w;
}

const float *draw_importance(int64_t count) {
  uint8_t *weights = place_floats(times(count, 4), BQ_FLOAT32);
  if (!is_real(weights) || spoils()) return (const float *)weights;
  for (int64_t at = 0; at < count; at++) {
    const float magnitude = fabsf(load_float(weights + 4 * at, BQ_FLOAT32));
    const float weight = isfinite(magnitude) ? magnitude : 0;
    memcpy(weights + 4 * at, &weight, 4);
  }
  return (const float *)weights;
}

// ---- Groups ----

int32_t member_count(const cast *call) { return call->grouped ? call->groups.members : 1; }

static int64_t entry_at(const void *table, int32_t dtype, int64_t index) {
  int32_t narrow;
  int64_t wide;
  if (dtype == BQ_INT32) return memcpy(&narrow, (const char *)table + 4 * index, 4), narrow;
  return memcpy(&wide, (const char *)table + 8 * index, 8), wide;
}

static int64_t size_at(const bq_groups *groups, const void *table, int32_t dtype, int64_t uniform,
                       int32_t index) {
  if (!table) return uniform;
  const int64_t before = groups->cumulative && index ? entry_at(table, dtype, index - 1) : 0;
  return entry_at(table, dtype, index) - before;
}

bool next_member(const cast *call, member *m) {
  const bq_groups *g = &call->groups;
  if (++m->index >= member_count(call)) return false;
  if (g->arrangement == BQ_STACKED) m->start.rows += m->shape.rows;
  if (g->arrangement == BQ_SIDE_BY_SIDE) m->start.cols += m->shape.cols;
  if (g->arrangement == BQ_PACKED) m->start.cols += m->shape.rows * m->shape.cols;
  m->shape = (shape){call->x.rows, call->x.cols};
  if (call->grouped && g->arrangement != BQ_SIDE_BY_SIDE) {
    m->shape.rows = size_at(g, g->row_sizes, g->row_sizes_dtype, g->rows, m->index);
  }
  if (call->grouped && g->arrangement != BQ_STACKED) {
    m->shape.cols = size_at(g, g->col_sizes, g->col_sizes_dtype, g->cols, m->index);
  }
  return true;
}

int64_t offset_in(const cast *call, const member *m, int64_t row, int64_t col, int64_t pitch,
                  int32_t element_bytes) {
  if (call->groups.arrangement == BQ_PACKED) pitch = m->shape.cols * element_bytes;
  return (m->start.rows + row) * pitch + (m->start.cols + col) * element_bytes;
}

static bool size_varies(const cast *call, bool of_rows) {
  const bq_groups *g = &call->groups;
  if (of_rows) return g->row_sizes && g->arrangement != BQ_SIDE_BY_SIDE;
  return g->col_sizes && g->arrangement != BQ_STACKED;
}

// The rows or columns of every member, or those of x if the members' differ.
static int64_t shared_size(const cast *call, bool of_rows) {
  const bq_groups *g = &call->groups;
  const bool is_of_x = !call->grouped || size_varies(call, of_rows) ||
                       g->arrangement == (of_rows ? BQ_SIDE_BY_SIDE : BQ_STACKED);
  if (is_of_x) return of_rows ? call->x.rows : call->x.cols;
  return of_rows ? g->rows : g->cols;
}

// The length of an array with an entry for each row, or each column, of each member.
static int64_t entry_count(const cast *call, bool of_rows) {
  return times(size_varies(call, of_rows) ? 1 : member_count(call), shared_size(call, of_rows));
}

// Packed members can have such an array only if they agree in that size.
static void note_entries(const cast *call, bool of_rows) {
  may_be_refused |= call->groups.arrangement == BQ_PACKED && size_varies(call, of_rows);
}

static int64_t first_entry(const cast *call, const member *m, bool of_rows) {
  if (size_varies(call, of_rows)) return of_rows ? m->start.rows : m->start.cols;
  return m->index * shared_size(call, of_rows);
}

void *tensor_scales_of(const cast *call, const bq_quantized *q, const member *m) {
  const bool of_rows = q->direction == BQ_ROW;
  const int64_t first = call->recipe.per_line ? first_entry(call, m, of_rows) : m->index;
  return (void *)((uintptr_t)q->tensor_scale + 4 * (uintptr_t)first);
}

const void *importance_of(const cast *call, const bq_quantized *q, const member *m) {
  const bool of_rows = q->direction != BQ_ROW;
  const bool is_shared = q->importance_count != entry_count(call, of_rows);
  return (const char *)q->importance + 4 * (is_shared ? 0 : first_entry(call, m, of_rows));
}

// A table's sizes along one axis, as they are drawn.
typedef struct axis {
  bool varies;
  int64_t multiple;
  int64_t uniform;
  int32_t dtype;
  uint8_t *table;
  int64_t end;
} axis;

static axis draw_axis(bool varies, int64_t multiple, int32_t members) {
  axis made = {varies, multiple, draw_length() & -multiple, field32(ONE_OF(BQ_INT32, BQ_INT64)),
               NULL,   0};
  if (varies || spoils()) made.table = place(times(members, made.dtype == BQ_INT32 ? 4 : 8), INPUT);
  return made;
}

static int64_t draw_member_size(axis *along, const bq_groups *groups, int32_t index) {
  if (!along->varies) return along->uniform;
  const int64_t length = groups->members > 8 ? below(20) : one_in(4) ? 0 : draw_length();
  const int64_t size = length & -along->multiple;
  along->end += size;
  const int64_t entry = field64(groups->cumulative ? along->end : size);
  const size_t bytes = along->dtype == BQ_INT32 ? 4 : 8;
  if (is_real(along->table)) memcpy(along->table + bytes * (size_t)index, &entry, bytes);
  return size;
}

static void *draw_optional(int64_t bytes) { return one_in(2) ? place(bytes, OUTPUT) : NULL; }

static shape draw_groups(bq_groups *g, shape multiples) {
  enum { MOST_DRAWN = 256 };  // any later members are empty, or refused
  const int32_t arrangement = below(BQ_PACKED + 1);
  g->size = sizeof *g;
  g->arrangement = field32(arrangement);
  g->members = field32(one_in(32) ? below(MOST_DRAWN) : below(5));
  g->cumulative = field32(one_in(2));
  g->zeroes_spare = field32(one_in(4));
  axis rows = draw_axis(arrangement != BQ_SIDE_BY_SIDE && !one_in(3), multiples.rows, g->members);
  axis cols = draw_axis(arrangement != BQ_STACKED && !one_in(3), multiples.cols, g->members);
  int64_t extent = ONE_OF(0, 0, 1, 130);
  for (int32_t index = 0; index < bq_min(g->members, MOST_DRAWN); index++) {
    const int64_t height = draw_member_size(&rows, g, index);
    const int64_t width = draw_member_size(&cols, g, index);
    extent = plus(extent, times(arrangement == BQ_SIDE_BY_SIDE ? 1 : height,
                                arrangement == BQ_STACKED ? 1 : width));
  }
  g->rows = field64(rows.uniform), g->row_sizes = rows.table, g->row_sizes_dtype = rows.dtype;
  g->cols = field64(cols.uniform), g->col_sizes = cols.table, g->col_sizes_dtype = cols.dtype;
  g->member_rows = draw_optional(times(g->members, 8));
  g->member_cols = draw_optional(times(g->members, 8));
  g->status = draw_optional(4);
  if (arrangement == BQ_STACKED) return (shape){extent, cols.uniform};
  return (shape){arrangement == BQ_PACKED ? 1 : rows.uniform, extent};
}

// ---- Casts ----

shape start_cast(cast *call, int output_count, bool grouped) {
  *call = (cast){.recipe = draw_recipe(), .grouped = grouped, .output_count = output_count};
  shape multiples = {1, 1};
  int32_t direction = below(3);
  for (int output = 0; output < output_count;
       output++, direction = (direction + 1 + below(2)) % 3) {
    const bool hadamard = one_in(5);
    if (hadamard) *(direction == BQ_ROW ? &multiples.cols : &multiples.rows) = 16;
    call->quantized[output] =
        (bq_quantized){.size = sizeof(bq_quantized),
                       .direction = field32(direction),
                       .scale_layout = draw_layout(&call->recipe),
                       .hadamard = field32(hadamard),
                       .hadamard_signs = (uint32_t)field32(any_bits() & 0xFFFF)};
  }
  if (grouped) return draw_groups(&call->groups, multiples);
  const int64_t rows = draw_length() & -multiples.rows;
  return (shape){rows, draw_length() & -multiples.cols};
}

// The size query's answer, or for a group sometimes the least that its members need.
static void draw_sizes(const cast *call, bq_quantized *q) {
  const bq_recipe *recipe = &call->recipe;
  int64_t data = 0, scales = 0;
  if (call->grouped && !may_be_refused && one_in(2)) {
    for (member m = {.index = -1}; next_member(call, &m);) {
      int64_t its_data, its_scales;
      CHECK(!bq_quantized_size(recipe, m.shape.rows, m.shape.cols, q, &its_data, &its_scales));
      data += bq_round_up(its_data, 16);
      scales += bq_round_up(its_scales, 16);
    }
  } else if (ACCEPTED(
                 call->grouped
                     ? bq_grouped_size(recipe, &call->x, &call->groups, q, &data, &scales)
                     : bq_quantized_size(recipe, call->x.rows, call->x.cols, q, &data, &scales))) {
    CHECK(data >= 0 && scales >= 0);
  }
  q->data_bytes = size_field(data);
  q->scales_bytes = size_field(scales);
}

static void draw_scale_source(const cast *call, bq_quantized *q) {
  const int32_t rule = call->recipe.per_line ? BQ_TENSOR_NONE : call->recipe.tensor_rule;
  q->scale_source = field32(below(rule == BQ_TENSOR_NONE ? 1 : rule == BQ_TENSOR_AMAX ? 2 : 3));
  q->given_value = (float[]){1.0f, 2.7f, 3e-4f, 0x1p-126f, 3e38f}[below(5)];
  if (spoils()) fill_floats(&q->given_value, 4, BQ_FLOAT32);
  if (one_in(2)) return;
  q->given_count = field32(one_in(2) ? 1 : member_count(call));
  q->given = place_floats(times(q->given_count, 4), BQ_FLOAT32);
}

static void draw_weights_of_search(const cast *call, bq_quantized *q) {
  const bool searches = call->recipe.candidates >= BQ_CANDIDATES_SHORT_WINDOW;
  if (searches ? one_in(3) : !spoils()) return;
  const bool of_rows = q->direction != BQ_ROW;
  note_entries(call, of_rows);
  q->importance_count =
      field64(one_in(2) ? shared_size(call, of_rows) : entry_count(call, of_rows));
  q->importance = draw_importance(q->importance_count);
}

void draw_scale_inputs(const cast *call, bq_quantized *q) {
  draw_scale_source(call, q);
  draw_weights_of_search(call, q);
}

static int64_t tensor_scale_count(const cast *call, const bq_quantized *q) {
  if (!call->recipe.per_line) return call->recipe.tensor_rule ? member_count(call) : 0;
  note_entries(call, q->direction == BQ_ROW);
  return entry_count(call, q->direction == BQ_ROW);
}

void draw_quantized(cast *call, role role) {
  const int64_t members = member_count(call);
  for (bq_quantized *q = call->quantized; q < call->quantized + call->output_count; q++) {
    draw_sizes(call, q);
    const int64_t tensor_bytes = times(tensor_scale_count(call, q), 4);
    if (role == INPUT) {
      q->data = place_bytes(q->data_bytes);
      q->scales = place_bytes(q->scales_bytes);
      q->tensor_scale = place_floats(tensor_bytes, BQ_FLOAT32);
      continue;
    }
    q->data = place(q->data_bytes, OUTPUT);
    q->scales = place(q->scales_bytes, OUTPUT);
    q->tensor_scale = place(tensor_bytes, OUTPUT);
    draw_scale_inputs(call, q);
    if (!call->grouped) continue;
    q->data_offsets = draw_optional(times(members + 1, 8));
    q->scale_offsets = draw_optional(times(members + 1, 8));
  }
}

static void draw_noop(cast *call) {
  bq_options *options = &call->options;
  options->noop_dtype = field32(ONE_OF(BQ_FLOAT32, BQ_UINT8, BQ_INT32, BQ_INT64));
  const int32_t bytes = bq_dtype_bytes(options->noop_dtype);
  uint8_t *flag = place(bytes, INPUT);
  options->noop = flag;
  if (!flag || !bytes || one_in(2)) return;
  const int32_t at = below(bytes);
  flag[at] = 0x80;
  const bool is_negative_zero = options->noop_dtype == BQ_FLOAT32 && at == 3;
  call->is_noop = !is_negative_zero;
}

void draw_options(cast *call, int64_t workspace_bytes) {
  bq_options *options = &call->options;
  options->size = sizeof *options;
  options->rounding = field32(one_in(3));
  options->seed = any_bits();
  options->offset = (uint64_t)field64(ONE_OF(0, 1, BQ_POSITION_LIMIT + 5, BQ_OFFSET_LIMIT - 1));
  if (one_in(4)) options->seed_at = place_bytes(8);
  if (one_in(4)) options->offset_at = place_bytes(8);
  options->origin_row = field64(ONE_OF(0, 16, 4096, INT64_C(1) << 31));
  options->origin_col = field64(ONE_OF(0, 16, 4096, INT64_C(1) << 31));
  options->member = field32(ONE_OF(0, 1, BQ_MEMBER_LIMIT - bq_max(member_count(call), 1)));
  if (one_in(8)) draw_noop(call);
  options->workspace_bytes = size_field(workspace_bytes);
  options->workspace = place_aligned(options->workspace_bytes, WORKSPACE, spoils() ? 1 : 8);
}

void seal_cast(cast *call) {
  call->sealed.recipe = or_null(SEALED(call->recipe));
  call->sealed.x = or_null(SEALED(call->x));
  if (call->grouped) call->sealed.groups = SEALED(call->groups);
  call->sealed.quantized[0] = or_null(SEALED(call->quantized[0]));
  if (call->output_count == 2) call->sealed.quantized[1] = SEALED(call->quantized[1]);
  call->sealed.options = SEALED(call->options);
}
