// Packing, mmt4d and 4-bit weights, against the header's index formulas.
#include <stdio.h>

#include "floats.h"
#include "targets.h"

enum { MOST_PRODUCTS = 1 << 21 };

static int64_t product_of(int64_t a, int64_t b, int64_t c, int64_t d, int64_t e) {
  return times(times(times(a, b), times(c, d)), e);
}

static uint64_t element_at(const void *array, int64_t index, int32_t bits) {
  const uint8_t *bytes = array;
  if (bits == 4) return bytes[index / 2] >> index % 2 * 4 & 15;
  uint64_t value = 0;
  for (int i = 0; i < bits / 8; i++) value |= (uint64_t)bytes[index * (bits / 8) + i] << 8 * i;
  return value;
}

// ---- Packing ----

typedef struct packing {
  bq_tiling tiling;
  const bq_tiling *sealed;
  bool packs;
  void *plain;
  void *packed;
  int64_t packed_bytes;
} packing;

static int32_t plain_bits(const bq_tiling *t) { return t->bits == 4 ? 8 : t->bits; }

static bq_tiling draw_tiling(void) {
  bq_tiling t = {.size = sizeof t};
  const int32_t bits = (int32_t)ONE_OF(4, 4, 8, 16, 32, 64), inner = one_in(2);
  t.bits = field32(bits);
  t.batch = field64(one_in(8) ? draw_length() : 1 + one_in(4));
  t.rows = field64(draw_length());
  t.cols = field64(draw_length());
  t.tile_rows = field32(ONE_OF(1, 2, 3, 4, 8, 9, 16, 32) << (bits == 4 && inner));
  t.tile_cols = field32(ONE_OF(1, 2, 3, 4, 8, 9, 16, 32) << (bits == 4 && !inner));
  t.transpose_inner = field32(inner);
  t.transpose_outer = field32(one_in(2));
  t.padding = (uint64_t)field64((int64_t)(any_bits() >> (64 - bits)));
  return t;
}

static bq_status move_tiles(void *operands, const bq_context *context, const bq_plan *plan) {
  const packing *c = operands;
  return c->packs ? bq_pack(context, c->sealed, c->plain, c->packed, c->packed_bytes)
                  : bq_unpack(context, c->sealed, c->packed, c->packed_bytes, c->plain);
}

static void check_tiles(const packing *call) {
  const bq_tiling *t = &call->tiling;
  const int64_t down = bq_ceil_div(t->rows, t->tile_rows),
                across = bq_ceil_div(t->cols, t->tile_cols);
  const int64_t tile = (int64_t)t->tile_rows * t->tile_cols;
  for (int64_t at = 0; at < product_of(t->batch, down, across, tile, 1); at++) {
    const int64_t inner = at % tile, outer = at / tile % (down * across);
    const int64_t row = (t->transpose_outer ? outer % down : outer / across) * t->tile_rows +
                        (t->transpose_inner ? inner % t->tile_rows : inner / t->tile_cols);
    const int64_t col = (t->transpose_outer ? outer / down : outer % across) * t->tile_cols +
                        (t->transpose_inner ? inner / t->tile_rows : inner % t->tile_cols);
    const uint64_t packed = element_at(call->packed, at, t->bits);
    if (row >= t->rows || col >= t->cols) {
      CHECK(!call->packs || packed == t->padding);
      continue;
    }
    const int64_t index = (at / tile / (down * across) * t->rows + row) * t->cols + col;
    const uint64_t plain = element_at(call->plain, index, plain_bits(t));
    CHECK(packed == (call->packs && t->bits == 4 ? plain & 15 : plain));
  }
}

static void fuzz_tiling(bool packs) {
  packing call = {.tiling = draw_tiling(), .packs = packs};
  const bq_tiling *t = &call.tiling;
  call.sealed = or_null(SEALED(call.tiling));
  if (ACCEPTED(bq_packed_size(call.sealed, &call.packed_bytes))) CHECK(call.packed_bytes >= 0);
  call.packed_bytes = size_field(call.packed_bytes);
  const int64_t plain_bytes = product_of(t->batch, t->rows, t->cols, plain_bits(t) / 8, 1);
  call.plain = packs ? place_bytes(plain_bytes) : place(plain_bytes, OUTPUT);
  call.packed = packs ? place(call.packed_bytes, OUTPUT) : place_bytes(call.packed_bytes);
  if (run_trial((trial){packs ? "pack" : "unpack", move_tiles, &call})) check_tiles(&call);
}

void fuzz_pack(void) { fuzz_tiling(true); }
void fuzz_unpack(void) { fuzz_tiling(false); }

// ---- mmt4d ----

static const struct {
  const char *name;
  int32_t lhs_bits;
  int32_t rhs_bits;
} type_pairs[] = {[BQ_S16U4] = {"s16u4", 16, 4},
                  [BQ_S16S4] = {"s16s4", 16, 4},
                  [BQ_S16S16] = {"s16s16", 16, 16},
                  [BQ_S8S8] = {"s8s8", 8, 8},
                  [BQ_S8S4] = {"s8s4", 8, 4}};

typedef struct tiled_product {
  const bq_mmt4d_shape *shape;
  const void *lhs;
  const void *rhs;
  const void *acc;
  void *out;
  int64_t out_bytes;
  bool in_place;
} tiled_product;

// Mostly a multiple of the tile in the name of some kernel.
static bq_mmt4d_shape draw_tile(void) {
  bq_mmt4d_shape s = {.size = sizeof s};
  bq_kernel_info kernel = {.size = sizeof kernel};
  char types[8];
  CHECK(bq_kernel_at(below(bq_kernel_count()), &kernel) == BQ_OK);
  if (sscanf(kernel.name, "mmt4d_%7[^_]_%dx%dx%d", types, &s.m0, &s.n0, &s.k0) == 4) {
    while (strcmp(types, type_pairs[s.types].name)) s.types++;
    s.m0 *= 1 + one_in(4);
    s.n0 *= 1 + one_in(4);
    return s;
  }
  s.types = below(BQ_COUNT(type_pairs));
  if (one_in(2)) {
    (void)ACCEPTED(bq_mmt4d_tile(field32(s.types), field64(draw_length()), &s.m0, &s.n0, &s.k0));
    return s;
  }
  s.m0 = 1 + below(9);
  s.n0 = 1 + below(33);
  s.k0 = (1 + below(9)) << (type_pairs[s.types].rhs_bits == 4);
  return s;
}

static bq_status mmt4d(void *operands, const bq_context *context, const bq_plan *plan) {
  const tiled_product *call = operands;
  if (!call->in_place || (context && context->size >= sizeof *context && context->card)) {
    return bq_mmt4d(context, call->shape, call->lhs, call->rhs, call->acc, call->out);
  }
  void *sums = copy_of(call->acc, call->out_bytes);
  const bq_status status = bq_mmt4d(context, call->shape, call->lhs, call->rhs, sums, sums);
  if (status == BQ_OK) memcpy(call->out, sums, (size_t)call->out_bytes);
  return status;
}

static int32_t *widened(const void *array, int64_t count, int32_t bits, bool is_signed) {
  int32_t *values = filled_with(0, 4 * count);
  const int32_t sign = is_signed << (bits - 1);
  for (int64_t i = 0; i < count; i++)
    values[i] = ((int32_t)element_at(array, i, bits) ^ sign) - sign;
  return values;
}

static void check_sums(const bq_mmt4d_shape *s, const tiled_product *call) {
  const int32_t *lhs = widened(call->lhs, product_of(s->batch, s->m1, s->k1, s->m0, s->k0),
                               type_pairs[s->types].lhs_bits, true);
  const int32_t *rhs = widened(call->rhs, product_of(s->batch, s->n1, s->k1, s->n0, s->k0),
                               type_pairs[s->types].rhs_bits, s->types != BQ_S16U4);
  for (int64_t at = 0; at < call->out_bytes / 4; at++) {
    const int64_t b = at % s->n0, a = at / s->n0 % s->m0, tile = at / s->n0 / s->m0;
    const int64_t m = tile / s->n1, n = m / s->m1 * s->n1 + tile % s->n1;  // over all batches
    uint32_t sum = call->acc ? (uint32_t)element_at(call->acc, at, 32) : 0;
    for (int64_t k = 0; k < s->k1; k++) {
      const int32_t *left = lhs + ((m * s->k1 + k) * s->m0 + a) * s->k0;
      const int32_t *right = rhs + ((n * s->k1 + k) * s->n0 + b) * s->k0;
      for (int32_t c = 0; c < s->k0; c++) sum += (uint32_t)(left[c] * right[c]);
    }
    CHECK(element_at(call->out, at, 32) == sum);
  }
}

static int64_t draw_tile_count(void) { return field64(one_in(4) ? draw_length() : 1 + below(3)); }

void fuzz_mmt4d(void) {
  bq_mmt4d_shape s = draw_tile();
  s.types = field32(s.types);
  s.batch = one_in(4) ? draw_tile_count() : 1;
  s.m1 = draw_tile_count();
  s.n1 = draw_tile_count();
  s.k1 = field64(draw_length());
  s.m0 = field32(s.m0);
  s.n0 = field32(s.n0);
  s.k0 = field32(s.k0);
  const int types = (uint32_t)s.types % BQ_COUNT(type_pairs);
  const int64_t lhs = product_of(s.batch, s.m1, s.k1, s.m0, s.k0);
  const int64_t rhs = product_of(s.batch, s.n1, s.k1, s.n0, s.k0);
  tiled_product call = {.shape = or_null(SEALED(s))};
  call.lhs = place_bytes(times(lhs, type_pairs[types].lhs_bits) / 8);
  call.rhs = place_bytes(times(rhs, type_pairs[types].rhs_bits) / 8);
  call.out_bytes = times(product_of(s.batch, s.m1, s.n1, s.m0, s.n0), 4);
  if (one_in(2)) call.acc = place_bytes(call.out_bytes);
  call.out = place(call.out_bytes, OUTPUT);
  call.in_place = is_real(call.acc) && is_real(call.out) && one_in(2);
  const bool is_too_slow = times(lhs, times(s.n1, s.n0)) > MOST_PRODUCTS;
  if (run_trial((trial){"mmt4d", mmt4d, &call, .is_too_slow = is_too_slow})) check_sums(&s, &call);
}

// ---- 4-bit weights ----

typedef struct int4_call {
  bq_int4_weights weights;
  bq_matrix x;
  const bq_int4_weights *sealed_weights;
  const bq_matrix *sealed_x;
  int32_t choice;  // `symmetric`, or the recipe
  bool searches;
  const float *importance;
  int64_t importance_count;
  void *out;
  void *workspace;
  int64_t workspace_bytes;
} int4_call;

static int4_call draw_weights(role role) {
  const int64_t rows = draw_length(), cols = draw_length() * ONE_OF(1, 1, 5);
  const bq_int4_weights w = draw_int4_weights((shape){rows, cols}, 32 << below(4), role);
  return (int4_call){w, .sealed_weights = or_null(SEALED(w)), .choice = field32(one_in(2))};
}

static void draw_x(int4_call *call, int64_t rows) {
  call->x = draw_matrix((shape){rows, call->weights.cols}, INPUT);
  call->sealed_x = or_null(SEALED(call->x));
}

static bq_matrix row_of(const bq_matrix *x, int64_t row) {
  return (bq_matrix){sizeof *x, x->dtype, (uint8_t *)x->data + row * pitch_of(x), 1, x->cols, 0};
}

static float weight_at(const bq_int4_weights *w, int64_t row, int64_t col) {
  const int64_t tile = row / 32 * bq_ceil_div(w->cols, 8) + col / 8;
  const int64_t group = row / 32 * bq_ceil_div(w->cols, w->group_size) + col / w->group_size;
  const float code = (float)element_at(w->data, (tile * 32 + row % 32) * 8 + col % 8, 4);
  const int64_t offset = (group * 32 + row % 32) * 4;
  return bq_with_canonical_nan((code - load_float((uint8_t *)w->zeros + offset, BQ_FLOAT32)) *
                               load_float((uint8_t *)w->scales + offset, BQ_FLOAT32));
}

static bq_status quantize_int4(void *operands, const bq_context *context, const bq_plan *plan) {
  const int4_call *call = operands;
  if (call->searches) {
    return bq_quantize_int4_search(context, call->sealed_x, call->choice, call->importance,
                                   call->importance_count, call->sealed_weights);
  }
  return bq_quantize_int4(context, call->sealed_x, call->choice, call->sealed_weights);
}

// A row's weights are those that it gets alone.
void fuzz_quantize_int4(void) {
  int4_call call = draw_weights(OUTPUT);
  draw_x(&call, call.weights.rows);
  call.searches = one_in(2);
  call.importance_count = field64(call.x.cols);
  if (call.searches && one_in(2)) call.importance = draw_importance(call.importance_count);
  if (!run_trial((trial){"quantize_int4", quantize_int4, &call})) return;
  if (!call.x.rows || !call.x.cols) return;
  const int64_t row = (int64_t)(any_bits() % (uint64_t)call.x.rows);
  const bq_matrix x = row_of(&call.x, row);
  bq_int4_weights alone = call.weights;
  alone.rows = 1;
  alone.data = filled_with(OTHER_POISON, alone.data_bytes);
  alone.scales = filled_with(OTHER_POISON, alone.scales_bytes);
  alone.zeros = filled_with(OTHER_POISON, alone.scales_bytes);
  call.sealed_x = &x, call.sealed_weights = &alone;
  CHECK(quantize_int4(&call, NULL, NULL) == BQ_OK);
  for (int64_t col = 0; col < x.cols; col++) {
    CHECK(f32_bits(weight_at(&call.weights, row, col)) == f32_bits(weight_at(&alone, 0, col)));
  }
}

static bq_status dequantize_int4(void *operands, const bq_context *context, const bq_plan *plan) {
  const int4_call *call = operands;
  return bq_dequantize_int4(context, call->sealed_weights, call->out);
}

void fuzz_dequantize_int4(void) {
  int4_call call = draw_weights(INPUT);
  const bq_int4_weights *w = &call.weights;
  call.out = place(times(times(w->rows, w->cols), 4), OUTPUT);
  if (!run_trial((trial){"dequantize_int4", dequantize_int4, &call})) return;
  for (int64_t at = 0; at < w->rows * w->cols; at++) {
    CHECK(element_at(call.out, at, 32) == f32_bits(weight_at(w, at / w->cols, at % w->cols)));
  }
}

static bq_status matmul_int4(void *operands, const bq_context *context, const bq_plan *plan) {
  const int4_call *call = operands;
  return bq_matmul_int4(context, call->choice, call->sealed_x, call->sealed_weights, call->out,
                        call->workspace, call->workspace_bytes);
}

// A row's products are those that it gets alone.
void fuzz_matmul_int4(void) {
  int4_call call = draw_weights(INPUT);
  draw_x(&call, one_in(4) ? draw_length() : below(10));
  const int64_t outputs = times(call.x.rows, call.weights.rows);
  call.out = place(times(outputs, 4), OUTPUT);
  call.workspace_bytes = size_field(bq_matmul_int4_workspace_size(call.x.rows, call.x.cols));
  call.workspace = place(call.workspace_bytes, WORKSPACE);
  const bool is_too_slow = times(outputs, call.x.cols) > MOST_PRODUCTS;
  if (!run_trial((trial){"matmul_int4", matmul_int4, &call, .is_too_slow = is_too_slow})) return;
  if (!outputs || !call.x.cols) return;
  const int64_t row = (int64_t)(any_bits() % (uint64_t)call.x.rows), bytes = 4 * call.weights.rows;
  const bq_matrix x = row_of(&call.x, row);
  float *want = filled_with(OTHER_POISON, bytes);
  CHECK(!bq_matmul_int4(NULL, call.choice, &x, &call.weights, want, call.workspace,
                        call.workspace_bytes));
  CHECK_SAME((uint8_t *)call.out + row * bytes, want, bytes);
}
