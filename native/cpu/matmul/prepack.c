// Copying weights into the layout of prepacked.h, and back. A task is a panel.
#include "core/matmul_jobs.h"
#include "cpu/matmul/prepacked.h"
#include "cpu/matmul/work.h"

typedef struct rearrangement {
  const bq_prepack_job *job;
  bq_panels panels;
  bool unpacks;
} rearrangement;

static void copy(const rearrangement *r, uint8_t *packed, uint8_t *plain, int64_t bytes) {
  memcpy(r->unpacks ? plain : packed, r->unpacks ? packed : plain, (size_t)bytes);
}

// Sets the bits of a code in a stream that was zero there. It mirrors bq_stream_code.
static void put_code(uint8_t *stream, int64_t word_pitch, int bits, int64_t k, uint32_t code) {
  const int64_t bit = k * bits, byte = bit >> 3;
  const uint32_t window = code << (bit & 7);
  stream[(byte >> 2) * word_pitch + (byte & 3)] |= (uint8_t)window;
  if (window >> 8) stream[((byte + 1) >> 2) * word_pitch + ((byte + 1) & 3)] |= window >> 8;
}

// Whole words of a line that lies along K are copied, and any other codes one by one.
static void copy_codes(const rearrangement *r, int64_t panel, int64_t expert, int64_t line) {
  const bq_lines *l = &r->job->lines;
  const int bits = r->panels.bits, row = line % BQ_PANEL_ROWS;
  const int64_t pitch = l->geometry.data_pitch, length = l->geometry.length;
  const bool by_column = l->q.direction == BQ_COL;
  uint8_t *packed = bq_panel_words(&r->panels, panel, 0) + 4 * row;
  uint8_t *data = (uint8_t *)l->q.data + expert * l->data_stride;
  const int64_t copied = by_column ? 0 : length / BQ_RUN * BQ_RUN;
  for (int64_t word = 0; word < copied * bits / 32; word++)
    copy(r, packed + word * BQ_PANEL_WORD_BYTES, data + line * pitch + 4 * word, 4);
  for (int64_t k = copied; k < length; k++) {
    if (r->unpacks) {
      put_code(data + (by_column ? k : line) * pitch, 4, bits, by_column ? line : k,
               bq_panel_code(&r->panels, panel, row, k));
    } else {
      put_code(packed, BQ_PANEL_WORD_BYTES, bits, k, bq_line_code(l, expert, line, k));
    }
  }
}

static void copy_scales(const rearrangement *r, int64_t panel, int64_t expert, int64_t line) {
  const bq_lines *l = &r->job->lines;
  const bq_panels *p = &r->panels;
  // Lines that share a scale may be in different panels, and only the first writes it back.
  if (r->unpacks && line % (1 << l->geometry.scale_line_shift)) return;
  uint8_t *packed = p->scales + (line % BQ_PANEL_ROWS >> p->scale_row_shift) * p->scale_bytes;
  for (int64_t block = 0; block < l->geometry.blocks; block++) {
    copy(r, packed + bq_panel_block(p, panel, block), bq_line_scale_at(l, expert, line, block),
         p->scale_bytes == 4 ? 4 : 1);
  }
}

// Int4Weights have the same panels, but pad K only to a whole word.
static void copy_int4(const rearrangement *r, int64_t panel) {
  const bq_int4_weights *w = &r->job->int4;
  const bq_panels *p = &r->panels;
  const int64_t bytes = bq_ceil_div(w->cols, BQ_STEP_CODES) * BQ_STEP_BYTES;
  const int64_t at = bq_panel_block(p, panel, 0), scales_bytes = bq_panel_block(p, 1, 0);
  copy(r, bq_panel_words(p, panel, 0), (uint8_t *)w->data + panel * bytes, bytes);
  copy(r, p->scales + at, (uint8_t *)w->scales + at, scales_bytes);
  copy(r, p->extras + at, (uint8_t *)w->zeros + at, scales_bytes);
}

static void copy_panel(void *shared, int64_t panel) {
  const rearrangement *r = shared;
  const bq_panels *p = &r->panels;
  if (!r->unpacks) {
    memset(bq_panel_words(p, panel, 0), 0, (size_t)p->words * BQ_PANEL_WORD_BYTES);
    memset(p->scales + bq_panel_block(p, panel, 0), 0, (size_t)bq_panel_block(p, 1, 0));
  }
  if (!p->recipe) {
    copy_int4(r, panel);
    return;
  }
  const int64_t expert = panel / p->count, first = panel % p->count * BQ_PANEL_ROWS;
  const int64_t end = bq_min(first + BQ_PANEL_ROWS, r->job->weights.prepacked.rows);
  for (int64_t line = first; line < end; line++) {
    copy_codes(r, panel, expert, line);
    copy_scales(r, panel, expert, line);
  }
}

static bq_status rearrange(const bq_call *call, bool unpacks) {
  const bq_prepack_job *job = call->job;
  const bq_lines *l = &job->lines;
  rearrangement r = {job, bq_panels_of(&job->weights), unpacks};
  const int64_t experts = job->weights.prepacked.experts;
  const int64_t panels = r.panels.words ? experts * r.panels.count : 0;
  if (r.panels.recipe && unpacks && panels) {
    memset(l->q.data, 0, (size_t)(experts * l->data_stride));
    memset(l->q.scales, 0, (size_t)(experts * l->scales_stride));
  }
  const int64_t tensor_scales =
      r.panels.recipe ? experts * bq_tensor_scale_count(r.panels.recipe, l->geometry.lines) : 0;
  if (tensor_scales) copy(&r, r.panels.extras, (uint8_t *)l->q.tensor_scale, 4 * tensor_scales);
  bq_parallel_for(bq_threads_for(call->context.threads, r.panels.bytes, BQ_BYTES_PER_THREAD),
                  panels, copy_panel, &r);
  return BQ_OK;
}

bq_status bq_run_prepack(const bq_call *call) { return rearrange(call, false); }

bq_status bq_run_unprepack(const bq_call *call) { return rearrange(call, true); }
