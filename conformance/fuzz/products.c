// Prepacking and the matrix product.
#include "targets.h"

enum { MOST_PRODUCTS = 1 << 19 };

// Weights, both as a caller has them and prepacked.
typedef struct weights {
  bq_recipe recipe;
  bool is_int4;
  bq_quantized q;
  bq_int4_weights int4;
  bq_prepacked packed;
  const bq_quantized *sealed_q;
  const bq_int4_weights *sealed_int4;
  const bq_prepacked *sealed_packed;
} weights;

// `count` matrices of this many lines, with the weights' K and Hadamard transform.
static bq_quantized draw_lines(const bq_recipe *recipe, const bq_prepacked *w, int64_t count,
                               int64_t lines, role role) {
  bq_quantized q = {.size = sizeof q, .direction = field32(below(3))};
  q.scale_layout = draw_layout(recipe);
  q.hadamard = field32(w->hadamard);
  q.hadamard_signs = (uint32_t)field32(w->hadamard_signs);
  const shape whole = q.direction == BQ_ROW ? (shape){lines, w->cols} : (shape){w->cols, lines};
  int64_t data = 0, scales = 0;
  (void)ACCEPTED(bq_quantized_size(recipe, whole.rows, whole.cols, &q, &data, &scales));
  q.data_bytes = size_field(times(count, bq_round_up(data, count > 1 ? 16 : 1)));
  q.scales_bytes = size_field(times(count, bq_round_up(scales, count > 1 ? 16 : 1)));
  const int64_t tensor_bytes =
      recipe->tensor_rule ? times(times(count, recipe->per_line ? lines : 1), 4) : 0;
  const bool is_read = role == INPUT;
  q.data = is_read ? place_bytes(q.data_bytes) : place(q.data_bytes, role);
  q.scales = is_read ? place_bytes(q.scales_bytes) : place(q.scales_bytes, role);
  q.tensor_scale = is_read ? place_floats(tensor_bytes, BQ_FLOAT32) : place(tensor_bytes, role);
  return q;
}

static void draw_unpacked(weights *w, role role) {
  if (w->is_int4) {
    w->int4 =
        draw_int4_weights((shape){w->packed.rows, w->packed.cols}, w->packed.group_size, role);
    w->sealed_int4 = or_null(SEALED(w->int4));
  } else {
    w->q = draw_lines(&w->recipe, &w->packed, w->packed.experts, w->packed.rows, role);
    w->sealed_q = or_null(SEALED(w->q));
  }
}

// Weights that are prepacked for a GPU can only be planned for a card.
static weights draw_weights(role packed_role) {
  weights w = {.recipe = draw_recipe(), .is_int4 = one_in(4)};
  bq_prepacked *packed = &w.packed;
  const bool hadamard = !w.is_int4 && one_in(8);
  packed->size = sizeof *packed;
  packed->recipe = w.is_int4 ? NULL : or_null(SEALED(w.recipe));
  packed->group_size = field32(w.is_int4 * (32 << below(4)));
  packed->experts = field32(w.is_int4 || !one_in(3) ? 1 : below(5));
  packed->rows = field64(draw_length());
  packed->cols =
      field64((one_in(8) ? 1000 + 5 * below(256) : draw_length()) & -(hadamard ? 16 : 1));
  packed->hadamard = field32(hadamard);
  packed->hadamard_signs = (uint32_t)field32(hadamard * (any_bits() & 0xFFFF));
  packed->backend = field32(one_in(may_be_refused ? 2 : 6) ? BQ_CUDA : BQ_CPU);
  if (ACCEPTED(bq_prepacked_size(packed, &packed->data_bytes))) CHECK(packed->data_bytes >= 0);
  packed->data_bytes = size_field(packed->data_bytes);
  draw_unpacked(&w, INPUT);
  packed->data = place(packed->data_bytes, packed_role);
  w.sealed_packed = or_null(SEALED(*packed));
  return w;
}

static bool is_for_a_card(const weights *w) { return w->packed.backend != BQ_CPU; }

// A trial may plan any call, for any card. That refuses the CPU's weights, and may refuse a product
// if it has less shared memory than any real card.
static void note_a_card(const weights *w, const bq_context *context) {
  if (may_be_refused || !context || !context->card) return;
  may_be_refused = !is_for_a_card(w) || context->card->shared_per_block < 99 << 10;
}

static bq_status prepack(void *operands, const bq_context *context, const bq_plan *plan) {
  const weights *w = operands;
  note_a_card(w, context);
  return w->is_int4 ? bq_prepack_int4(context, w->sealed_int4, w->sealed_packed)
                    : bq_prepack(context, w->sealed_q, w->sealed_packed);
}

static bq_status unprepack(void *operands, const bq_context *context, const bq_plan *plan) {
  const weights *w = operands;
  note_a_card(w, context);
  return w->is_int4 ? bq_unprepack_int4(context, w->sealed_packed, w->sealed_int4)
                    : bq_unprepack(context, w->sealed_packed, w->sealed_q);
}

// Draws weights and prepacks them, if they can be. Returns false if they have to be left out, since
// only what prepacking wrote may be read as prepacked weights.
static bool draw_prepacked(weights *w) {
  *w = draw_weights(INPUT);
  return has_phantom || is_for_a_card(w) || ACCEPTED(prepack(w, NULL, NULL));
}

// One expert's values, by rows of the weights whatever their direction.
static float *values_of(const weights *w, int32_t expert) {
  const int64_t rows = w->packed.rows, cols = w->packed.cols;
  float *values = filled_with(OTHER_POISON, 4 * rows * cols);
  if (w->is_int4) return CHECK(!bq_dequantize_int4(NULL, &w->int4, values)), values;

  bq_quantized q = w->q;
  const bool is_row = q.direction == BQ_ROW;
  const bq_matrix x = {sizeof x, BQ_FLOAT32, values, is_row ? rows : cols, is_row ? cols : rows};
  CHECK(!bq_quantized_size(&w->recipe, x.rows, x.cols, &q, &q.data_bytes, &q.scales_bytes));
  q.data = (uint8_t *)q.data + expert * bq_round_up(q.data_bytes, 16);
  q.scales = (uint8_t *)q.scales + expert * bq_round_up(q.scales_bytes, 16);
  const int64_t first_scale = expert * (w->recipe.per_line ? rows : 1);
  if (w->recipe.tensor_rule)
    q.tensor_scale = (float *)((uint8_t *)q.tensor_scale + 4 * first_scale);
  CHECK(!bq_dequantize(NULL, &w->recipe, &q, &x));
  if (is_row) return values;
  float *by_rows = filled_with(0, 4 * rows * cols);
  for (int64_t at = 0; at < rows * cols; at++) by_rows[at] = values[at % cols * rows + at / cols];
  return by_rows;
}

void fuzz_prepack(void) {
  weights w = draw_weights(OUTPUT);
  run_trial((trial){"prepack", prepack, &w, .is_too_slow = is_for_a_card(&w)});
}

// The weights come back with the values that they had, in any direction and layout.
void fuzz_unprepack(void) {
  weights w;
  if (!draw_prepacked(&w)) return;
  weights back = w;
  draw_unpacked(&back, OUTPUT);
  // Experts are padded to 16 bytes.
  if (!run_trial((trial){"unprepack", unprepack, &back, .leaves_bytes = w.packed.experts > 1,
                         .is_too_slow = is_for_a_card(&w)}))
    return;
  const int64_t elements = w.packed.rows * w.packed.cols;
  for (int32_t expert = 0; elements && expert < w.packed.experts; expert++) {
    CHECK_SAME(values_of(&back, expert), values_of(&w, expert), 4 * elements);
  }
}

// ---- The product ----

typedef struct product {
  weights weights;
  bq_matrix x, bias, out;
  int64_t ends[4];  // of each expert's rows
  bq_matmul_args args;
  const bq_matmul_args *sealed;
} product;

static void draw_group_rows(product *call, int64_t rows) {
  bq_matmul_args *args = &call->args;
  const int32_t experts = call->weights.packed.experts;
  args->cumulative = field32(one_in(2));
  args->group_rows_dtype = field32(ONE_OF(BQ_INT32, BQ_INT64));
  const size_t bytes = args->group_rows_dtype == BQ_INT32 ? 4 : 8;
  uint8_t *table = place(times(experts, (int64_t)bytes), INPUT);
  args->group_rows = table;
  int64_t end = 0;
  for (int32_t expert = 0; expert < bq_min(experts, BQ_COUNT(call->ends)); expert++) {
    const int64_t count = one_in(4) ? 0 : bq_min(bq_max(rows, 0) - end, below(24));
    call->ends[expert] = end += count;
    const int64_t entry = field64(args->cumulative ? end : count);
    if (is_real(table)) memcpy(table + bytes * (size_t)expert, &entry, bytes);
  }
}

static const bq_matmul_plan *draw_plan(void) {
  may_be_refused = true;
  const bq_matmul_plan plan = {.kernel = field32(below(3)),
                               .x_rows = field32(ONE_OF(0, 0, 8, 16, 32, 64, 128, 176)),
                               .weight_rows = field32(ONE_OF(0, 0, 0, 32, 64, 128, 256)),
                               .teams = field32(ONE_OF(0, 0, 0, 1, 2, 3, 8)),
                               .cluster = field32(one_in(2) * below(4))};
  return SEALED(plan);
}

// The last two recipes take only some operands, and a card only its own recipe.
static int32_t draw_matmul_recipe(const weights *w) {
  const int32_t recipe = one_in(is_for_a_card(w) ? 8 : 1) ? below(BQ_MATMUL_SM100_MX + 1) : 0;
  may_be_refused |= recipe >= BQ_MATMUL_SM90_FP8 || (recipe && is_for_a_card(w));
  return field32(recipe);
}

// A card's own plan is whole, and is taken back as it is.
static bq_status matmul(void *operands, const bq_context *context, const bq_plan *plan) {
  const product *call = operands;
  note_a_card(&call->weights, context);
  const bq_status status = bq_matmul(context, call->sealed);
  if (status || !is_for_a_card(&call->weights) || !call->args.planned) return status;
  const bq_matmul_plan *planned = call->args.planned;
  CHECK(planned->kernel && planned->x_rows && planned->weight_rows && planned->teams);
  bq_matmul_plan again = {.size = sizeof again};
  bq_matmul_args args = call->args;
  args.plan = planned, args.planned = &again;
  CHECK(bq_matmul(context, &args) == BQ_OK && again.cluster);
  CHECK_SAME(&again.kernel, &planned->kernel, sizeof again - sizeof again.size);
  return status;
}

// A row's products are those that it gets alone, with its own expert. Rows past the last are zero.
static void check_a_row(const product *call) {
  const bq_matrix *x = &call->x, *out = &call->out;
  const int64_t row = (int64_t)(any_bits() % (uint64_t)x->rows);
  const int64_t bytes = out->cols * float_bytes(out->dtype);
  int64_t counts[BQ_COUNT(call->ends)] = {0};
  for (int32_t expert = 0; expert < call->weights.packed.experts; expert++) {
    counts[expert] = row < call->ends[expert] && (!expert || row >= call->ends[expert - 1]);
  }
  const bq_matrix one = {sizeof one, x->dtype, (uint8_t *)x->data + row * pitch_of(x), 1, x->cols};
  const bq_matrix want = {sizeof want, out->dtype, filled_with(OTHER_POISON, bytes), 1, out->cols};
  bq_matmul_args args = call->args;
  args.x = &one, args.out = &want, args.cumulative = 0, args.group_rows_dtype = BQ_INT64;
  if (args.group_rows) args.group_rows = counts;
  args.workspace_bytes = bq_matmul_workspace_size(NULL, &args);
  CHECK(args.workspace_bytes >= 0);
  args.workspace = filled_with(OTHER_POISON, args.workspace_bytes);
  CHECK(bq_matmul(NULL, &args) == BQ_OK);
  CHECK_SAME((uint8_t *)out->data + row * pitch_of(out), want.data, bytes);
}

void fuzz_matmul(void) {
  product call = {.args.size = sizeof call.args};
  bq_matmul_args *args = &call.args;
  if (!draw_prepacked(&call.weights)) return;
  const bq_prepacked *w = &call.weights.packed;
  const bool on_a_card = is_for_a_card(&call.weights);
  const int64_t rows = one_in(on_a_card ? 2 : 4) ? draw_length() : below(10);
  if (w->hadamard || one_in(3)) {
    const bq_recipe recipe = one_in(2) ? call.weights.recipe : draw_recipe();
    const bq_quantized x = draw_lines(&recipe, w, 1, rows, INPUT);
    args->x_recipe = or_null(SEALED(recipe));
    args->x_quantized = or_null(SEALED(x));
  } else {
    call.x = draw_matrix((shape){rows, w->cols}, INPUT);
    args->x = or_null(SEALED(call.x));
  }
  if (one_in(2)) {
    call.bias = draw_matrix((shape){one_in(2) ? 1 : w->experts, w->rows}, INPUT);
    args->bias = SEALED(call.bias);
  }
  if (w->experts != 1 || one_in(4)) draw_group_rows(&call, rows);
  call.out = draw_matrix((shape){rows, w->rows}, OUTPUT);
  args->out = or_null(SEALED(call.out));
  args->weights = call.weights.sealed_packed;
  args->recipe = draw_matmul_recipe(&call.weights);
  if (on_a_card ? one_in(2) : spoils()) args->plan = draw_plan();
  if (on_a_card) args->planned = SEALED((bq_matmul_plan){0});
  // A GPU needs pitches that are whole elements.
  may_be_refused |= on_a_card && (call.x.pitch | call.bias.pitch | call.out.pitch) % 4;

  static const bq_card card = {sizeof card, 90, 1, 132, 227 << 10};
  const bq_context context = {.size = sizeof context, .card = on_a_card ? &card : NULL};
  args->workspace_bytes = size_field(bq_matmul_workspace_size(&context, args));
  args->workspace = place(args->workspace_bytes, WORKSPACE);
  call.sealed = or_null(SEALED(*args));

  const bool is_too_slow = on_a_card || times(times(rows, w->rows), w->cols) > MOST_PRODUCTS;
  const bool has_result = run_trial(
      (trial){"matmul", matmul, &call, .leaves_bytes = call.out.pitch, .is_too_slow = is_too_slow});
  if (has_result && !may_be_refused && args->x && rows && w->rows && w->cols) check_a_row(&call);
}
