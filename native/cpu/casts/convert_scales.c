// Converts scales from one layout to another, through a small array.
#include "cpu/casts/stores.h"
#include "cpu/casts/table_rows.h"
#include "cpu/threads.h"

enum { LINES = 128, BLOCKS = 64, SCALES_PER_THREAD = 1 << 16 };

static void convert_band(void *shared, int64_t band) {
  const bq_store *stores = shared;
  const bq_geometry *g = &stores[0].geometry;
  const bool by_column = stores[0].blocking.by_column;
  const int64_t span = BLOCKS << stores[0].blocking.shift;
  const int64_t line = band * LINES, lines = bq_min(LINES, g->lines - line);
  uint8_t array[LINES * BLOCKS * sizeof(float)];
  for (int64_t start = 0; start < g->length; start += span) {
    const int64_t length = bq_min(span, g->length - start);
    const bq_rectangle area = by_column ? (bq_rectangle){start, line, length, lines}
                                        : (bq_rectangle){line, start, lines, length};
    bq_read_scales(&stores[0], &area, by_column ? LINES : BLOCKS, array);
    bq_write_scales(&stores[1], &area, by_column ? LINES : BLOCKS, array);
  }
}

bq_status bq_cpu_convert_scales(const bq_call *call) {
  const bq_member whole = bq_whole_member(call->job);
  bq_store stores[2] = {bq_store_of(call->job, 0, &whole), bq_store_of(call->job, 1, &whole)};
  const int64_t count = bq_scale_count(&stores[1].geometry);
  if (!count) return BQ_OK;
  bq_clear_padding(&stores[1]);
  bq_parallel_for((int32_t)bq_min(call->context.threads, bq_ceil_div(count, SCALES_PER_THREAD)),
                  bq_ceil_div(stores[0].geometry.lines, LINES), convert_band, stores);
  return BQ_OK;
}
