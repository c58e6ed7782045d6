// pack and unpack are one traversal, which copies either way. A task is a row of tiles.
#include "cpu/matmul/mmt4d/pack.h"

#include <string.h>

#include "core/matmul_jobs.h"
#include "cpu/matmul/work.h"

// A packed tile is `lines` lines of `length` elements. The strides are those of the plain matrix.
typedef struct work_split {
  bq_pack_job job;
  int64_t down, across;
  int64_t lines, length;
  int64_t line_stride, element_stride;
  int64_t element_bytes, line_bytes;
} work_split;

BQ_INLINE void copy(bool packs, uint8_t *plain, uint8_t *packed, size_t bytes) {
  memcpy(packs ? packed : plain, packs ? plain : packed, bytes);
}

// Copies eight neighbouring 4-bit elements between eight plain bytes and four packed ones.
BQ_INLINE void copy_eight_nibbles(bool packs, uint8_t *plain, uint8_t *packed) {
  uint64_t bits = 0;
  if (packs) {
    memcpy(&bits, plain, 8);
    bits &= 0x0F0F0F0F0F0F0F0F;
    bits = (bits | bits >> 4) & 0x00FF00FF00FF00FF;
    bits = (bits | bits >> 8) & 0x0000FFFF0000FFFF;
    bits |= bits >> 16;
    memcpy(packed, &bits, 4);
  } else {
    memcpy(&bits, packed, 4);
    bits = (bits | bits << 16) & 0x0000FFFF0000FFFF;
    bits = (bits | bits << 8) & 0x00FF00FF00FF00FF;
    bits = (bits | bits << 4) & 0x0F0F0F0F0F0F0F0F;
    memcpy(plain, &bits, 8);
  }
}

// Copies a line of 4-bit elements, of which only `count` lie in the matrix.
BQ_INLINE void copy_nibble_line(bool packs, const work_split *p, uint8_t *plain, uint8_t *packed,
                                int64_t count) {
  const int64_t stride = p->element_stride;
  int64_t i = 0;
  for (; stride == 1 && i + 8 <= count; i += 8)
    copy_eight_nibbles(packs, plain + i, packed + i / 2);
  if (!packs) {
    for (; i < count; i++) plain[i * stride] = packed[i >> 1] >> 4 * (i & 1) & 15;
    return;
  }
  const uint8_t padding = (uint8_t)p->job.tiling.padding;
  for (; i < p->length; i += 2) {
    const uint8_t low = i < count ? plain[i * stride] : padding;
    const uint8_t high = i + 1 < count ? plain[(i + 1) * stride] : padding;
    packed[i >> 1] = (uint8_t)((low & 15) | high << 4);
  }
}

BQ_INLINE void copy_line(bool packs, const work_split *p, uint8_t *plain, uint8_t *packed,
                         int64_t count) {
  if (p->job.tiling.bits == 4) {
    copy_nibble_line(packs, p, plain, packed, count);
    return;
  }
  const int64_t bytes = p->element_bytes;
  if (p->element_stride == bytes) {
    copy(packs, plain, packed, (size_t)(count * bytes));
  } else {
    for (int64_t i = 0; i < count; i++) {
      copy(packs, plain + i * p->element_stride, packed + i * bytes, (size_t)bytes);
    }
  }
  for (int64_t i = count; packs && i < p->length; i++) {
    memcpy(packed + i * bytes, &p->job.tiling.padding, (size_t)bytes);
  }
}

// Copies a whole tile as `lines` x `pieces` pieces of a size that the compiler knows.
BQ_INLINE void copy_pieces(bool packs, size_t bytes, int64_t lines, int64_t line_stride,
                           int64_t pieces, int64_t piece_stride, uint8_t *plain, uint8_t *packed) {
  if (pieces == 1) {
    for (int64_t line = 0; line < lines; line++, packed += bytes) {
      copy(packs, plain + line * line_stride, packed, bytes);
    }
    return;
  }
  for (int64_t line = 0; line < lines; line++) {
    for (int64_t piece = 0; piece < pieces; piece++, packed += bytes) {
      copy(packs, plain + line * line_stride + piece * piece_stride, packed, bytes);
    }
  }
}

// Copies a tile with no padding by copy_pieces. Returns false if its pieces have no such size.
BQ_INLINE bool copy_whole_tile(bool packs, const work_split *p, uint8_t *plain, uint8_t *packed) {
  if (p->job.tiling.bits == 4) return false;
  const bool is_contiguous = p->element_stride == p->element_bytes;
  const int64_t pieces = is_contiguous ? 1 : p->length;
#define COPY_PIECES(bytes)                                                                         \
  case bytes:                                                                                      \
    copy_pieces(packs, bytes, p->lines, p->line_stride, pieces, p->element_stride, plain, packed); \
    return true;
  switch (is_contiguous ? p->line_bytes : p->element_bytes) {
    COPY_PIECES(1)
    COPY_PIECES(2)
    COPY_PIECES(4)
    COPY_PIECES(8)
    COPY_PIECES(16)
    COPY_PIECES(32)
    COPY_PIECES(64)
    default: return false;
  }
}

BQ_INLINE void copy_tile_row(bool packs, const work_split *shared, int64_t index) {
  // A copy that the stores cannot alias.
  const work_split p = *shared;
  const bq_tiling *t = &p.job.tiling;
  const int64_t matrix = index / p.down, i = index % p.down;
  const int64_t rows = bq_min(t->tile_rows, t->rows - i * t->tile_rows);
  for (int64_t j = 0; j < p.across; j++) {
    const int64_t cols = bq_min(t->tile_cols, t->cols - j * t->tile_cols);
    const int64_t corner = (matrix * t->rows + i * t->tile_rows) * t->cols + j * t->tile_cols;
    const int64_t tile =
        matrix * p.down * p.across + (t->transpose_outer ? j * p.down + i : i * p.across + j);
    uint8_t *plain = p.job.plain + corner * p.element_bytes;
    uint8_t *packed = p.job.packed + tile * p.lines * p.line_bytes;
    const int64_t lines = t->transpose_inner ? cols : rows,
                  count = t->transpose_inner ? rows : cols;
    if (lines == p.lines && count == p.length && copy_whole_tile(packs, &p, plain, packed))
      continue;
    for (int64_t line = 0; line < (packs ? p.lines : lines); line++) {
      const bool is_inside = line < lines;
      copy_line(packs, &p, plain + (is_inside ? line * p.line_stride : 0),
                packed + line * p.line_bytes, is_inside ? count : 0);
    }
  }
}

static void pack_tile_row(void *shared, int64_t index) { copy_tile_row(true, shared, index); }
static void unpack_tile_row(void *shared, int64_t index) { copy_tile_row(false, shared, index); }

static bq_status run(const bq_context *context, const bq_pack_job *job, bq_task task) {
  const bq_tiling *t = &job->tiling;
  if (!t->batch || !t->rows || !t->cols) return BQ_OK;
  const bool inner = t->transpose_inner;
  const int64_t element_bytes = bq_ceil_div(t->bits, 8), pitch = t->cols * element_bytes;
  work_split p = {.job = *job,
                  .down = bq_ceil_div(t->rows, t->tile_rows),
                  .across = bq_ceil_div(t->cols, t->tile_cols),
                  .lines = inner ? t->tile_cols : t->tile_rows,
                  .length = inner ? t->tile_rows : t->tile_cols,
                  .line_stride = inner ? element_bytes : pitch,
                  .element_stride = inner ? pitch : element_bytes,
                  .element_bytes = element_bytes};
  p.line_bytes = p.length * t->bits / 8;
  const double bytes = (double)t->batch * t->rows * pitch;
  bq_parallel_for(bq_threads_for(context->threads, bytes, BQ_BYTES_PER_THREAD), t->batch * p.down,
                  task, &p);
  return BQ_OK;
}

bq_status bq_run_pack(const bq_call *call) { return run(&call->context, call->job, pack_tile_row); }

bq_status bq_run_unpack(const bq_call *call) {
  return run(&call->context, call->job, unpack_tile_row);
}
