#include "cpu/tensor_core/operands.h"

_Static_assert((int)BQ_STRIP_LINES == BQ_PANEL_ROWS, "a strip of weights is part of one panel");

bq_coded_strip bq_strip_of_weights(const bq_panels *panels, int64_t panel, int64_t k, int32_t lines,
                                   int32_t length) {
  const int64_t block = bq_panel_block(panels, panel, k >> panels->block_shift);
  return (bq_coded_strip){.recipe = panels->recipe,
                          .lines = lines,
                          .length = length,
                          .block_shift = panels->block_shift,
                          .scale_line_shift = panels->scale_row_shift,
                          .words = bq_panel_words(panels, panel, k * panels->bits / 32),
                          .scales = panels->scales + block,
                          .zeros = panels->recipe ? NULL : panels->extras + block};
}

static void stage_bytes(const uint8_t *from, int64_t count, int32_t line, bq_staged_strip *room) {
  for (int64_t word = 0; word < count / 4; word++)
    memcpy(&room->words[word][line], from + 4 * word, 4);
  if (count % 4) memcpy(&room->words[count / 4][line], from + count / 4 * 4, count % 4);
}

static void stage_codes(const bq_lines *x, int64_t row, int64_t k, int32_t length, int32_t line,
                        bq_staged_strip *room) {
  const int32_t bits = bq_format_of(x->recipe.element).bits;
  if (x->q.direction != BQ_COL) {
    const uint8_t *from = (const uint8_t *)x->q.data + row * x->geometry.data_pitch + k * bits / 8;
    stage_bytes(from, bq_packed_bytes(length, bits), line, room);
    return;
  }
  for (int32_t i = 0; i < length; i++) {
    const int32_t word = i * bits / 32, shift = i * bits % 32;
    const uint32_t code = bq_line_code(x, 0, row, k + i);
    room->words[word][line] |= code << shift;
    if (shift + bits > 32) room->words[word + 1][line] = code >> (32 - shift);
  }
}

static void stage_scales(const bq_lines *x, int64_t row, int64_t k, int32_t length, int32_t line,
                         bq_staged_strip *room) {
  const int32_t shift = bq_block_shift(&x->recipe), bytes = bq_scale_bytes(&x->recipe);
  for (int32_t block = 0; block << shift < length; block++) {
    const uint32_t stored = bq_line_scale(x, 0, row, (k >> shift) + block);
    uint8_t *to = room->scales + (block * BQ_STRIP_LINES + line) * bytes;
    *to = (uint8_t)stored;
    if (bytes == 4) memcpy(to, &stored, 4);
  }
}

bq_coded_strip bq_strip_of_x(const bq_matmul_job *job, int64_t row, int64_t k, int32_t lines,
                             int32_t length, bq_staged_strip *room) {
  const bq_matrix *x = &job->x;
  const bq_recipe *recipe = job->is_x_quantized ? &job->x_lines.recipe : NULL;
  const int32_t bits = recipe ? bq_format_of(recipe->element).bits : 8 * bq_dtype_bytes(x->dtype);
  // Whole vectors and runs are decoded, so what lies beside the strip must be defined.
  memset(room->words, 0, BQ_STRIP_LENGTH * bits / 32 * sizeof room->words[0]);
  if (recipe) memset(room->scales, 0, sizeof room->scales);
  for (int32_t line = 0; line < lines; line++) {
    if (recipe) {
      stage_codes(&job->x_lines, row + line, k, length, line, room);
      stage_scales(&job->x_lines, row + line, k, length, line, room);
    } else {
      const uint8_t *from = (const uint8_t *)x->data + (row + line) * x->pitch + k * bits / 8;
      stage_bytes(from, length * bits / 8, line, room);
    }
  }
  return (bq_coded_strip){
      .recipe = recipe,
      .dtype = x->dtype,
      .lines = lines,
      .length = length,
      .block_shift = recipe ? bq_block_shift(recipe) : __builtin_ctz(BQ_STRIP_LENGTH),
      .words = (const uint8_t *)room->words,
      .scales = room->scales};
}

void bq_read_strip_scales(const bq_coded_strip *strip, float scales[BQ_STRIP_LINES]) {
  for (int32_t line = 0; line < BQ_STRIP_LINES; line++) {
    const uint32_t stored =
        bq_load_stored(strip->scales + 4 * (line >> strip->scale_line_shift), 4);
    scales[line] = bq_block_scale_value(BQ_SCALES_FLOAT32, stored);
  }
}
