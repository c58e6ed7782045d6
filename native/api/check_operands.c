#include "api/check_operands.h"

#include <float.h>
#include <inttypes.h>

#include "core/groups.h"
#include "core/status.h"

#define READ_STRUCT(name, type, last_field, given, copy) \
  BQ_TRY(bq_read_struct(name, given, copy, sizeof(type), BQ_SIZE_THROUGH(type, last_field)))

bq_status bq_check_shape(int64_t rows, int64_t cols) {
  BQ_TRY(bq_require_range("rows", rows, 0, BQ_MAX_ELEMENTS));
  BQ_TRY(bq_require_range("cols", cols, 0, BQ_MAX_ELEMENTS));
  BQ_REQUIRE(!cols || rows <= BQ_MAX_ELEMENTS / cols,
             "the shape is %" PRId64 " x %" PRId64 "; the limit is 2^42 elements", rows, cols);
  return BQ_OK;
}

bq_status bq_read_matrix(const char *name, const bq_matrix *given, bq_matrix *x, bool written,
                         bq_buffers *buffers) {
  READ_STRUCT(name, bq_matrix, pitch, given, x);
  BQ_REQUIRE(x->dtype == BQ_FLOAT32 || x->dtype == BQ_BFLOAT16 || x->dtype == BQ_FLOAT16,
             "%s->dtype is %d; expected BQ_FLOAT32, BQ_BFLOAT16 or BQ_FLOAT16", name, x->dtype);
  BQ_TRY(bq_check_shape(x->rows, x->cols));
  const int32_t element_bytes = bq_dtype_bytes(x->dtype);
  const int64_t row_bytes = x->cols * element_bytes, max_pitch = BQ_MAX_ELEMENTS * element_bytes;
  if (x->pitch == 0 || x->rows <= 1) x->pitch = row_bytes;
  BQ_REQUIRE(x->pitch >= row_bytes && x->pitch <= max_pitch,
             "%s->pitch is %" PRId64 "; expected %" PRId64 " to %" PRId64, name, x->pitch,
             row_bytes, max_pitch);
  int64_t span;
  BQ_REQUIRE(!__builtin_mul_overflow(x->rows, x->pitch, &span),
             "%s->pitch is %" PRId64 "; %" PRId64 " such rows pass 2^63 bytes", name, x->pitch,
             x->rows);
  if (x->rows && x->cols) {
    bq_add_buffer(buffers, name, x->data, span - x->pitch + row_bytes, element_bytes, written);
  }
  return BQ_OK;
}

static bq_status read_sizes(const char *name, const void *sizes, int32_t dtype, int64_t uniform,
                            int32_t members, bq_buffers *buffers) {
  if (!sizes) return bq_require_range(name, uniform, 0, BQ_MAX_MEMBER_SIZE);
  BQ_REQUIRE(dtype == BQ_INT32 || dtype == BQ_INT64,
             "%s have dtype %d; expected BQ_INT32 or BQ_INT64", name, dtype);
  const int32_t bytes = bq_dtype_bytes(dtype);
  bq_add_buffer(buffers, name, sizes, (int64_t)members * bytes, bytes, false);
  return BQ_OK;
}

static void add_optional_buffer(bq_buffers *buffers, const char *name, const void *start,
                                int64_t count, int32_t bytes, bool written) {
  if (start) bq_add_buffer(buffers, name, start, count * bytes, bytes, written);
}

bq_status bq_read_groups(const bq_groups *given, bq_cast_job *job, bq_buffers *buffers) {
  bq_groups *groups = &job->groups;
  READ_STRUCT("groups", bq_groups, status, given, groups);
  job->grouped = true;
  BQ_TRY(bq_require_range("groups->arrangement", groups->arrangement, 0, BQ_PACKED));
  BQ_TRY(bq_require_range("groups->members", groups->members, 0, BQ_MAX_MEMBERS));
  BQ_TRY(bq_require_range("groups->cumulative", groups->cumulative, 0, 1));
  BQ_TRY(bq_require_range("groups->zeroes_spare", groups->zeroes_spare, 0, 1));
  if (groups->arrangement == BQ_STACKED) {
    BQ_REQUIRE(!groups->col_sizes, "groups->col_sizes is set, but stacked members share a width");
    groups->cols = job->x.cols;
  } else if (groups->arrangement == BQ_SIDE_BY_SIDE) {
    BQ_REQUIRE(!groups->row_sizes,
               "groups->row_sizes is set, but side-by-side members share a height");
    groups->rows = job->x.rows;
  } else {
    BQ_REQUIRE(job->x.rows == 1, "x->rows is %" PRId64 "; packed members lie in one row",
               job->x.rows);
  }
  BQ_TRY(read_sizes("the members' rows", groups->row_sizes, groups->row_sizes_dtype, groups->rows,
                    groups->members, buffers));
  BQ_TRY(read_sizes("the members' columns", groups->col_sizes, groups->col_sizes_dtype,
                    groups->cols, groups->members, buffers));
  if (!groups->row_sizes && !groups->col_sizes && groups->members) {
    const int64_t member_extent = bq_input_extent(groups, groups->rows, groups->cols);
    BQ_REQUIRE(member_extent <= bq_capacity(job) / groups->members,
               "%d members of %" PRId64 " x %" PRId64 " do not fit in x", groups->members,
               groups->rows, groups->cols);
  }
  add_optional_buffer(buffers, "member_rows", groups->member_rows, groups->members, 8, true);
  add_optional_buffer(buffers, "member_cols", groups->member_cols, groups->members, 8, true);
  add_optional_buffer(buffers, "status", groups->status, 1, 4, true);
  return BQ_OK;
}

bq_status bq_read_quantized(const bq_quantized *given, bq_cast_job *job) {
  bq_quantized *q = &job->quantized[job->quantized_count++];
  READ_STRUCT("q", bq_quantized, scale_offsets, given, q);
  BQ_TRY(bq_require_range("direction", q->direction, 0, BQ_TRANSPOSE));
  BQ_TRY(bq_require_range("scale_layout", q->scale_layout, 0, BQ_LAYOUT_AMD));
  BQ_TRY(bq_require_range("hadamard", q->hadamard, 0, 1));
  BQ_TRY(bq_require_range("hadamard_signs", q->hadamard_signs, 0, 0xFFFF));
  // bq_amax has no recipe, and no use for a layout.
  BQ_REQUIRE(!job->recipe.size || q->scale_layout == BQ_LAYOUT_LINEAR ||
                 (q->scale_layout == BQ_LAYOUT_MN_MAJOR) == (bq_scale_bytes(&job->recipe) == 4),
             "scale_layout is %d; BQ_LAYOUT_MN_MAJOR is for float32 scales, and the swizzled "
             "layouts are for byte scales",
             q->scale_layout);
  const int64_t length = q->direction == BQ_ROW ? job->x.cols : job->x.rows;
  BQ_REQUIRE(!q->hadamard || job->grouped || length % BQ_RUN == 0,
             "the Hadamard transform needs a multiple of 16 %s; got %" PRId64,
             q->direction == BQ_ROW ? "columns" : "rows", length);
  return BQ_OK;
}

// A group's real sizes may be on the device, so all of its buffer counts as used.
static bq_status add_sized_buffer(const bq_cast_job *job, const char *name, const void *start,
                                  int64_t has, int64_t needs, int32_t alignment, bool written,
                                  bq_buffers *buffers) {
  if (job->grouped) needs = bq_max(has, 0);
  BQ_REQUIRE(has >= needs, "%s has %" PRId64 " bytes; expected at least %" PRId64, name, has,
             needs);
  bq_add_buffer(buffers, name, start, needs, alignment, written);
  return BQ_OK;
}

bq_status bq_add_scales_buffer(const bq_cast_job *job, int output, bool written,
                               bq_buffers *buffers) {
  const bq_quantized *q = &job->quantized[output];
  const bq_geometry g = bq_geometry_of(&job->recipe, q, job->x.rows, job->x.cols);
  const int32_t scale_bytes = bq_scale_bytes(&job->recipe);
  return add_sized_buffer(job, output ? "the second scales" : "scales", q->scales, q->scales_bytes,
                          bq_scale_count(&g) * scale_bytes, scale_bytes, written, buffers);
}

static bq_status check_scale_source(const bq_cast_job *job, const bq_quantized *q, int64_t members,
                                    bq_buffers *buffers) {
  const int32_t tensor_rule = job->recipe.tensor_rule;
  BQ_TRY(bq_require_range("scale_source", q->scale_source, 0, BQ_SOURCE_FACTOR));
  if (q->scale_source == BQ_SOURCE_MEASURE) return BQ_OK;
  BQ_REQUIRE(tensor_rule != BQ_TENSOR_NONE,
             "scale_source is set, but the recipe has no tensor scale");
  BQ_REQUIRE(!job->recipe.per_line, "scale_source is set, but each line's amax is measured");
  BQ_REQUIRE(q->scale_source == BQ_SOURCE_AMAX || tensor_rule != BQ_TENSOR_AMAX,
             "scale_source is BQ_SOURCE_FACTOR, but the recipe stores the amax");
  if (q->given) {
    BQ_REQUIRE(q->given_count == 1 || q->given_count == members,
               "given_count is %d; expected 1, or one for each member", q->given_count);
    bq_add_buffer(buffers, "the given scale", q->given, 4 * (int64_t)q->given_count, 4, false);
  } else if (q->scale_source == BQ_SOURCE_AMAX) {
    BQ_REQUIRE(q->given_value >= 0, "the given amax is %g; expected zero or more", q->given_value);
  } else {
    BQ_REQUIRE(q->given_value >= FLT_MIN && q->given_value <= FLT_MAX,
               "the given factor is %g; expected a positive, finite, normal float", q->given_value);
  }
  return BQ_OK;
}

static bq_status check_importance(const bq_cast_job *job, const bq_quantized *q,
                                  bq_buffers *buffers) {
  if (!q->importance) return BQ_OK;
  const bool of_rows = q->direction != BQ_ROW, varies = bq_size_varies(job, of_rows);
  BQ_REQUIRE(bq_searches(&job->recipe), "importance is set, but the recipe does not search");
  BQ_REQUIRE(!varies || job->groups.arrangement != BQ_PACKED,
             "importance is set, but the packed members' lines differ in length");
  const int64_t all = bq_entry_count(job, of_rows);
  const int64_t shared = !job->grouped || varies ? all
                         : of_rows               ? job->groups.rows
                                                 : job->groups.cols;
  BQ_REQUIRE(q->importance_count == shared || q->importance_count == all,
             "importance_count is %" PRId64 "; expected %" PRId64 "%s", q->importance_count, shared,
             all == shared ? "" : ", or that many for each member");
  bq_add_buffer(buffers, "importance", q->importance, 4 * q->importance_count, 4, false);
  return BQ_OK;
}

bq_status bq_check_scale_inputs(const bq_cast_job *job, int output, bq_buffers *buffers) {
  const bq_quantized *q = &job->quantized[output];
  BQ_TRY(check_importance(job, q, buffers));
  return check_scale_source(job, q, job->grouped ? job->groups.members : 1, buffers);
}

bq_status bq_add_quantized_buffers(const bq_cast_job *job, int output, bq_buffers *buffers) {
  const bq_quantized *q = &job->quantized[output];
  const bq_geometry g = bq_geometry_of(&job->recipe, q, job->x.rows, job->x.cols);
  const bool written = !job->decodes;
  const int64_t members = job->grouped ? job->groups.members : 1;
  BQ_TRY(add_sized_buffer(job, output ? "the second data" : "data", q->data, q->data_bytes,
                          g.data_bytes, 1, written, buffers));
  BQ_TRY(bq_add_scales_buffer(job, output, written, buffers));
  if (job->recipe.per_line) {
    const bool of_rows = q->direction == BQ_ROW;
    BQ_REQUIRE(job->groups.arrangement != BQ_PACKED || !bq_size_varies(job, of_rows),
               "the recipe has a tensor scale for each line, so packed members must all have as "
               "many lines");
    bq_add_buffer(buffers, "tensor_scale", q->tensor_scale, 4 * bq_entry_count(job, of_rows), 4,
                  written);
  } else if (job->recipe.tensor_rule != BQ_TENSOR_NONE) {
    // A caller may pass an earlier result's tensor scale as the given one. That overlap is
    // harmless, because the scale is rewritten with its own value.
    const int32_t stored_kind =
        job->recipe.tensor_rule == BQ_TENSOR_AMAX ? BQ_SOURCE_AMAX : BQ_SOURCE_FACTOR;
    const bool is_given_back =
        q->given == q->tensor_scale && q->given_count == members && q->scale_source == stored_kind;
    bq_add_buffer(buffers, "tensor_scale", q->tensor_scale, 4 * members, 4,
                  written && !is_given_back);
  }
  if (!written) return BQ_OK;
  if (job->grouped) {
    add_optional_buffer(buffers, "data_offsets", q->data_offsets, members + 1, 8, true);
    add_optional_buffer(buffers, "scale_offsets", q->scale_offsets, members + 1, 8, true);
  }
  return bq_check_scale_inputs(job, output, buffers);
}

static bq_status check_stochastic(const bq_cast_job *job, bq_buffers *buffers) {
  const bq_options *options = &job->options;
  const bool grouped = job->grouped;
  BQ_REQUIRE(options->offset < BQ_OFFSET_LIMIT, "offset is %" PRIu64 "; expected less than 2^44",
             options->offset);
  BQ_TRY(bq_require_range("member", options->member, 0,
                          BQ_MEMBER_LIMIT - (grouped ? job->groups.members : 1)));
  // Sizes that may be on the device count as the largest that they can be.
  const int64_t largest = bq_min(bq_capacity(job), BQ_MAX_MEMBER_SIZE);
  const int64_t rows = !grouped ? job->x.rows : job->groups.row_sizes ? largest : job->groups.rows;
  const int64_t cols = !grouped ? job->x.cols : job->groups.col_sizes ? largest : job->groups.cols;
  BQ_REQUIRE(bq_max(rows, cols) <= BQ_POSITION_LIMIT,
             "the shape is %" PRId64 " x %" PRId64 "; stochastic rounding takes 2^32 along an axis",
             rows, cols);
  BQ_TRY(bq_require_range("the origin's row", options->origin_row, 0, BQ_POSITION_LIMIT - rows));
  BQ_TRY(bq_require_range("the origin's column", options->origin_col, 0, BQ_POSITION_LIMIT - cols));
  for (int output = 0; output < job->quantized_count; output++) {
    const bool by_row = job->quantized[output].direction == BQ_ROW;
    const int64_t position = by_row ? options->origin_col : options->origin_row;
    BQ_REQUIRE(position % BQ_RUN == 0,
               "the origin's %s is %" PRId64 "; along a block axis it must be a multiple of 16",
               by_row ? "column" : "row", position);
  }
  add_optional_buffer(buffers, "seed", options->seed_at, 1, 8, false);
  add_optional_buffer(buffers, "offset", options->offset_at, 1, 8, false);
  return BQ_OK;
}

bq_status bq_read_options(const bq_options *given, bq_cast_job *job, bq_buffers *buffers) {
  bq_options *options = &job->options;
  if (given) READ_STRUCT("options", bq_options, workspace_bytes, given, options);
  if (job->decodes) {
    *options =
        (bq_options){.workspace = options->workspace, .workspace_bytes = options->workspace_bytes};
  }
  BQ_TRY(bq_require_range("rounding", options->rounding, 0, BQ_STOCHASTIC));
  if (options->rounding == BQ_STOCHASTIC) BQ_TRY(check_stochastic(job, buffers));
  if (options->noop) {
    const int32_t bytes = bq_dtype_bytes(options->noop_dtype);
    BQ_REQUIRE(bytes && bytes != 2,
               "noop_dtype is %d; expected BQ_FLOAT32, BQ_UINT8, BQ_INT32 or BQ_INT64",
               options->noop_dtype);
    bq_add_buffer(buffers, "noop", options->noop, bytes, bytes, false);
  }
  if (job->grouped || bq_needs_amax(job, 0) || bq_needs_amax(job, 1)) {
    const int64_t needed = bq_workspace_bytes(job->groups.members);
    BQ_REQUIRE(options->workspace_bytes >= needed && (uintptr_t)options->workspace % 8 == 0,
               "options->workspace has %" PRId64 " bytes at %p; expected the %" PRId64
               " that bq_workspace_size gives, aligned to 8",
               options->workspace_bytes, options->workspace,
               bq_workspace_size(job->groups.members));
    bq_add_buffer(buffers, "workspace", options->workspace, needed, 8, true);
  }
  return BQ_OK;
}

bq_status bq_read_outputs(const bq_quantized *first, const bq_quantized *second,
                          const bq_options *options, bq_cast_job *job, bq_buffers *buffers) {
  BQ_TRY(bq_read_quantized(first, job));
  BQ_TRY(bq_add_quantized_buffers(job, 0, buffers));
  if (second) {
    BQ_TRY(bq_read_quantized(second, job));
    BQ_REQUIRE(job->quantized[0].direction != job->quantized[1].direction,
               "both directions are %d; a pair has two different ones",
               job->quantized[0].direction);
    BQ_TRY(bq_add_quantized_buffers(job, 1, buffers));
  }
  return bq_read_options(options, job, buffers);
}
