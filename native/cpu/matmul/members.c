#include "cpu/matmul/members.h"

#include <inttypes.h>

#include "core/groups.h"
#include "core/status.h"

// Returns the rows of a member, or a negative number if its count is refused.
static int64_t rows_of(const bq_matmul_job *job, int64_t expert) {
  const bq_groups groups = {.cumulative = job->cumulative};
  return bq_member_size(&groups, job->group_rows, job->group_rows_dtype, job->out.rows, expert);
}

bq_status bq_check_group_rows(const bq_matmul_job *job) {
  int64_t end = 0;
  for (int64_t expert = 0; expert < job->weights.prepacked.experts; expert++) {
    const int64_t rows = rows_of(job, expert);
    BQ_REQUIRE(rows >= 0 && rows <= job->out.rows - end,
               "group_rows[%" PRId64 "] gives a negative count, or one that passes the %" PRId64
               " rows of x",
               expert, job->out.rows);
    end += rows;
  }
  return BQ_OK;
}

static void write_empty_sums(const bq_product_member *member) {
  static const float zeros[BQ_PANEL_ROWS];
  const int64_t cols = member->job->out.cols;
  for (int64_t row = member->first_row; row < member->first_row + member->rows; row++) {
    for (int64_t col = 0; col < cols; col += BQ_PANEL_ROWS)
      bq_write_results(member, row, col, (int)bq_min(BQ_PANEL_ROWS, cols - col), zeros);
  }
}

void bq_for_each_member(const bq_matmul_job *job, float divisor,
                        void (*multiply)(void *shared, const bq_product_member *member),
                        void *shared) {
  const bq_matrix *out = &job->out;
  if (!out->rows || !out->cols) return;
  const bq_panels panels = bq_panels_of(&job->weights);
  const bq_recipe *x_recipe = job->is_x_quantized ? &job->x_lines.recipe : NULL;
  bq_product_member member = {
      .job = job,
      .x_factor = bq_tensor_factor(x_recipe, job->x_lines.q.tensor_scale, divisor),
      .divisor = divisor};
  if (x_recipe && x_recipe->per_line)
    member.x_amaxes = (const uint8_t *)job->x_lines.q.tensor_scale;
  const bool per_line = panels.recipe && panels.recipe->per_line;
  for (; member.expert < job->weights.prepacked.experts; member.expert++) {
    member.rows = rows_of(job, member.expert);
    if (!member.rows) continue;
    const void *tensor_scale =
        (const void *)((uintptr_t)panels.extras + 4 * member.expert * (per_line ? out->cols : 1));
    if (per_line) member.weights_amaxes = tensor_scale;
    member.weights_factor = bq_tensor_factor(panels.recipe, tensor_scale, divisor);
    if (job->x.cols) {
      multiply(shared, &member);
    } else {
      write_empty_sums(&member);
    }
    member.first_row += member.rows;
  }
  for (int64_t row = member.first_row; row < out->rows; row++)
    memset((uint8_t *)out->data + row * out->pitch, 0, out->cols * bq_dtype_bytes(out->dtype));
}

void bq_load_quantized_x(const bq_matmul_job *job, int64_t row, int64_t col, int count,
                         float *values) {
  const bq_lines *x = &job->x_lines;
  const bq_format format = bq_format_of(x->recipe.element);
  const int shift = bq_block_shift(&x->recipe);
  for (int64_t k = col; k < col + count;) {
    const int64_t block = k >> shift, end = bq_min(col + count, (block + 1) << shift);
    const float scale =
        bq_block_scale_value(bq_scale_format_of(&x->recipe), bq_line_scale(x, 0, row, block));
    for (; k < end; k++) values[k - col] = bq_decode(format, bq_line_code(x, 0, row, k)) * scale;
  }
}
