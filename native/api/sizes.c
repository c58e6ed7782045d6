// The size queries of quantization.
#include "api/check_operands.h"
#include "core/groups.h"
#include "core/status.h"

typedef struct sizes {
  int64_t data;
  int64_t scales;  // elements
} sizes;

static sizes sizes_of(const bq_cast_job *job, int64_t rows, int64_t cols) {
  const bq_geometry g = bq_geometry_of(&job->recipe, &job->quantized[0], rows, cols);
  return (sizes){g.data_bytes, bq_scale_count(&g)};
}

static bq_status report(const bq_cast_job *job, sizes found, int64_t gaps, int64_t *data_bytes,
                        int64_t *scales_bytes) {
  BQ_REQUIRE(data_bytes && scales_bytes, "data_bytes or scales_bytes is null");
  *data_bytes = found.data + gaps;
  *scales_bytes = found.scales * bq_scale_bytes(&job->recipe) + gaps;
  return BQ_OK;
}

bq_status bq_quantized_size(const bq_recipe *recipe, int64_t rows, int64_t cols,
                            const bq_quantized *q, int64_t *data_bytes, int64_t *scales_bytes) {
  bq_cast_job job = {.x = {.rows = rows, .cols = cols}};
  BQ_TRY(bq_read_recipe(recipe, &job.recipe));
  BQ_TRY(bq_check_shape(rows, cols));
  BQ_TRY(bq_read_quantized(q, &job));
  return report(&job, sizes_of(&job, rows, cols), 0, data_bytes, scales_bytes);
}

int64_t bq_workspace_size(int64_t members) {
  if (members < 0 || members > BQ_MAX_MEMBERS) return -1;
  return bq_max(bq_workspace_bytes(members), BQ_AMAX_SLOTS_BYTES);
}

// Bounds the sizes when both sides of the members vary. The worst members are one element wide:
// each code then takes a byte, and each line a padded set of scales.
static sizes bound_for_any_shapes(const bq_cast_job *job) {
  const int64_t lines = bq_line_multiple(job->quantized[0].scale_layout);
  const int64_t blocks = bq_block_multiple(job->quantized[0].scale_layout);
  const int64_t per_element = bq_max(blocks, bq_ceil_div(lines, job->recipe.block));
  const int64_t capacity = bq_capacity(job);
  return (sizes){capacity, capacity * per_element + job->groups.members * lines * blocks};
}

// Bounds the sizes when one side of the members varies. Padding rounds that side up to a granule,
// so each member adds less than one granule to the total.
static sizes bound_along_one_axis(const bq_cast_job *job) {
  const bq_groups *groups = &job->groups;
  const bq_quantized *q = &job->quantized[0];
  const bool rows_vary = groups->row_sizes != NULL;
  const int64_t fixed = rows_vary ? groups->cols : groups->rows;
  const int64_t total =
      bq_capacity(job) / (groups->arrangement == BQ_PACKED ? bq_max(fixed, 1) : 1);
  const int32_t bits = bq_format_of(job->recipe.element).bits;
  const bool lines_vary = rows_vary == (q->direction == BQ_ROW);
  const bool width_varies = rows_vary == (q->direction == BQ_TRANSPOSE);
  const int64_t data_granule = width_varies ? 8 / (bits & -bits) : 1;
  const int32_t line_shift = bq_geometry_of(&job->recipe, q, 0, 0).scale_line_shift;
  const int64_t scale_granule = lines_vary ? bq_line_multiple(q->scale_layout) << line_shift
                                           : bq_block_multiple(q->scale_layout) * job->recipe.block;
  const int64_t for_data = total + groups->members * (data_granule - 1);
  const int64_t for_scales = total + groups->members * (scale_granule - 1);
  return rows_vary
             ? (sizes){sizes_of(job, for_data, fixed).data, sizes_of(job, for_scales, fixed).scales}
             : (sizes){sizes_of(job, fixed, for_data).data,
                       sizes_of(job, fixed, for_scales).scales};
}

bq_status bq_grouped_size(const bq_recipe *recipe, const bq_matrix *x, const bq_groups *given,
                          const bq_quantized *q, int64_t *data_bytes, int64_t *scales_bytes) {
  bq_cast_job job = {0};
  bq_buffers unused = {.count = 0};
  BQ_TRY(bq_read_recipe(recipe, &job.recipe));
  BQ_TRY(bq_read_matrix("x", x, &job.x, false, &unused));
  BQ_TRY(bq_read_groups(given, &job, &unused));
  BQ_TRY(bq_read_quantized(q, &job));
  const bq_groups *groups = &job.groups;
  sizes bound;
  if (groups->row_sizes && groups->col_sizes) {
    bound = bound_for_any_shapes(&job);
  } else if (groups->row_sizes || groups->col_sizes) {
    bound = bound_along_one_axis(&job);
  } else {
    const sizes member = sizes_of(&job, groups->rows, groups->cols);
    bound = (sizes){member.data * groups->members, member.scales * groups->members};
  }
  return report(&job, bound, groups->members * BQ_MEMBER_ALIGNMENT, data_bytes, scales_bytes);
}
