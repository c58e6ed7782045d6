// The entry points of data tiling and mmt4d: validate into a job, then dispatch.
#include <inttypes.h>

#include "core/matmul_jobs.h"
#include "core/ops.h"
#include "core/status.h"

// The bytes of an array with these five sizes, none of which is negative.
static bq_status array_bytes(const char *name, const int64_t sizes[5], int bits, int64_t *bytes) {
  int64_t elements = 1;
  for (int axis = 0; axis < 5; axis++) {
    if (__builtin_mul_overflow(elements, sizes[axis], &elements)) elements = INT64_MAX;
  }
  BQ_REQUIRE(elements <= BQ_MAX_ELEMENTS, "%s has more elements than the limit, 2^42", name);
  *bytes = elements * bits / 8;
  return BQ_OK;
}

static bq_status read_tiling(const bq_tiling *given, bq_tiling *t, int64_t *packed_bytes) {
  BQ_TRY(bq_read_struct("tiling", given, t, sizeof *t, BQ_SIZE_THROUGH(bq_tiling, padding)));
  BQ_REQUIRE(t->bits == 4 || t->bits == 8 || t->bits == 16 || t->bits == 32 || t->bits == 64,
             "tiling->bits is %d; expected 4, 8, 16, 32 or 64", t->bits);
  BQ_TRY(bq_require_range("tiling->batch", t->batch, 0, BQ_MAX_ELEMENTS));
  BQ_TRY(bq_require_range("tiling->rows", t->rows, 0, BQ_MAX_ELEMENTS));
  BQ_TRY(bq_require_range("tiling->cols", t->cols, 0, BQ_MAX_ELEMENTS));
  BQ_TRY(bq_require_range("tiling->tile_rows", t->tile_rows, 1, BQ_MAX_TILE_SIZE));
  BQ_TRY(bq_require_range("tiling->tile_cols", t->tile_cols, 1, BQ_MAX_TILE_SIZE));
  BQ_TRY(bq_require_range("tiling->transpose_inner", t->transpose_inner, 0, 1));
  BQ_TRY(bq_require_range("tiling->transpose_outer", t->transpose_outer, 0, 1));
  BQ_REQUIRE(t->bits == 64 || t->padding >> t->bits == 0,
             "tiling->padding is %#" PRIx64 "; expected at most %d bits", t->padding, t->bits);
  const int32_t last_axis = t->transpose_inner ? t->tile_rows : t->tile_cols;
  BQ_REQUIRE(t->bits != 4 || last_axis % 2 == 0,
             "the tile's last axis is %d; 4-bit elements need an even one", last_axis);
  const int64_t sizes[] = {t->batch, bq_ceil_div(t->rows, t->tile_rows),
                           bq_ceil_div(t->cols, t->tile_cols), t->tile_rows, t->tile_cols};
  return array_bytes("packed", sizes, t->bits, packed_bytes);
}

bq_status bq_packed_size(const bq_tiling *tiling, int64_t *packed_bytes) {
  bq_tiling copy;
  BQ_REQUIRE(packed_bytes, "packed_bytes is null");
  return read_tiling(tiling, &copy, packed_bytes);
}

static bq_status move_tiles(const bq_context *context, bool packs, const bq_tiling *tiling,
                            const void *plain, const void *packed, int64_t packed_bytes) {
  bq_pack_job job = {.plain = (uint8_t *)plain, .packed = (uint8_t *)packed};
  const bq_tiling *t = &job.tiling;
  int64_t needed = 0;
  BQ_TRY(read_tiling(tiling, &job.tiling, &needed));
  BQ_REQUIRE(packed_bytes >= needed, "packed_bytes is %" PRId64 "; this tiling needs %" PRId64,
             packed_bytes, needed);
  bq_buffers buffers;
  buffers.count = 0;
  const int64_t plain_bytes = needed ? t->batch * t->rows * t->cols * bq_ceil_div(t->bits, 8) : 0;
  bq_add_buffer(&buffers, "plain", plain, plain_bytes, 1, !packs);
  bq_add_buffer(&buffers, "packed", packed, needed, 1, packs);
  const bq_op *op = packs ? &bq_op_pack : &bq_op_unpack;
  return bq_dispatch(context, &(bq_call){.op = op, .job = &job}, &buffers);
}

bq_status bq_pack(const bq_context *context, const bq_tiling *tiling, const void *plain,
                  void *packed, int64_t packed_bytes) {
  return move_tiles(context, true, tiling, plain, packed, packed_bytes);
}

bq_status bq_unpack(const bq_context *context, const bq_tiling *tiling, const void *packed,
                    int64_t packed_bytes, void *plain) {
  return move_tiles(context, false, tiling, plain, packed, packed_bytes);
}

static bq_status read_shape(const bq_mmt4d_shape *given, bq_mmt4d_shape *s) {
  BQ_TRY(bq_read_struct("shape", given, s, sizeof *s, BQ_SIZE_THROUGH(bq_mmt4d_shape, k0)));
  BQ_TRY(bq_require_range("shape->types", s->types, 0, BQ_S8S4));
  BQ_TRY(bq_require_range("shape->batch", s->batch, 0, BQ_MAX_ELEMENTS));
  BQ_TRY(bq_require_range("shape->m1", s->m1, 0, BQ_MAX_ELEMENTS));
  BQ_TRY(bq_require_range("shape->n1", s->n1, 0, BQ_MAX_ELEMENTS));
  BQ_TRY(bq_require_range("shape->k1", s->k1, 0, BQ_MAX_ELEMENTS));
  BQ_TRY(bq_require_range("shape->m0", s->m0, 1, BQ_MAX_TILE_SIZE));
  BQ_TRY(bq_require_range("shape->n0", s->n0, 1, BQ_MAX_TILE_SIZE));
  BQ_TRY(bq_require_range("shape->k0", s->k0, 1, BQ_MAX_TILE_SIZE));
  BQ_REQUIRE(bq_rhs_bits(s->types) != 4 || s->k0 % 2 == 0,
             "shape->k0 is %d; a 4-bit rhs needs an even one", s->k0);
  return BQ_OK;
}

bq_status bq_mmt4d(const bq_context *context, const bq_mmt4d_shape *shape, const void *lhs,
                   const void *rhs, const int32_t *acc, int32_t *out) {
  bq_mmt4d_job job = {.lhs = lhs, .rhs = rhs, .acc = (const uint8_t *)acc, .out = (uint8_t *)out};
  const bq_mmt4d_shape *s = &job.shape;
  BQ_TRY(read_shape(shape, &job.shape));
  int64_t lhs_bytes = 0, rhs_bytes = 0, out_bytes = 0;
  BQ_TRY(array_bytes("lhs", (int64_t[]){s->batch, s->m1, s->k1, s->m0, s->k0},
                     bq_lhs_bits(s->types), &lhs_bytes));
  BQ_TRY(array_bytes("rhs", (int64_t[]){s->batch, s->n1, s->k1, s->n0, s->k0},
                     bq_rhs_bits(s->types), &rhs_bytes));
  BQ_TRY(array_bytes("out", (int64_t[]){s->batch, s->m1, s->n1, s->m0, s->n0}, 32, &out_bytes));
  bq_buffers buffers;
  buffers.count = 0;
  bq_add_buffer(&buffers, "lhs", lhs, lhs_bytes, 1, false);
  bq_add_buffer(&buffers, "rhs", rhs, rhs_bytes, 1, false);
  if (acc && acc != out) bq_add_buffer(&buffers, "acc", acc, out_bytes, 4, false);
  bq_add_buffer(&buffers, "out", out, out_bytes, 4, true);
  return bq_dispatch(context, &(bq_call){.op = &bq_op_mmt4d, .job = &job}, &buffers);
}

bq_status bq_mmt4d_tile(int32_t types, int64_t rows, int32_t *m0, int32_t *n0, int32_t *k0) {
  BQ_TRY(bq_require_range("types", types, 0, BQ_S8S4));
  BQ_TRY(bq_require_range("rows", rows, 0, BQ_MAX_ELEMENTS));
  BQ_REQUIRE(m0 && n0 && k0, "m0, n0 or k0 is null");
  const bq_tile_sizes best = bq_best_tile(types, rows);
  *m0 = best.m0;
  *n0 = best.n0;
  *k0 = best.k0;
  return BQ_OK;
}
