// The members of a group: their sizes, their places in the buffers, and the workspace.
#pragma once

#include "core/cast_job.h"

enum { BQ_MEMBER_ALIGNMENT = 16 };

// The room that one member takes in each buffer. Summed over the members before it, this is also
// where a member starts.
typedef struct bq_extents {
  int64_t input;  // rows, columns or elements of x, following the arrangement
  int64_t work;   // in the backend's own unit, for dividing the job
  int64_t data_bytes[2];
  int64_t scales_bytes[2];
} bq_extents;

typedef struct bq_member {
  bq_extents start;
  int64_t rows;
  int64_t cols;
} bq_member;

// The workspace holds two amaxes per member, then members + 1 table entries, of which the last has
// the totals. An ungrouped call counts no members, and keeps its two amaxes in place of the table.
BQ_INLINE int64_t bq_workspace_bytes(int64_t members) {
  return 8 * members + (members + 1) * (int64_t)sizeof(bq_member);
}

// An ungrouped call that has room for this many amaxes, one for each of a GPU's CTAs, can measure
// and quantize in one launch. It still accepts the smaller workspace that version 1 asked for.
enum { BQ_AMAX_SLOTS = 160, BQ_AMAX_SLOTS_BYTES = 4 * BQ_AMAX_SLOTS };

BQ_INLINE float *bq_measured_amax(const bq_cast_job *job, int64_t member, int output) {
  return (float *)job->options.workspace + 2 * member + output;
}

BQ_INLINE bq_member *bq_member_table(const bq_cast_job *job) {
  return (bq_member *)bq_measured_amax(job, job->groups.members, 0);
}

BQ_INLINE int64_t bq_capacity(const bq_cast_job *job) {
  return job->groups.arrangement == BQ_STACKED ? job->x.rows : job->x.cols;
}

BQ_INLINE int64_t bq_input_extent(const bq_groups *groups, int64_t rows, int64_t cols) {
  if (groups->arrangement == BQ_PACKED) return rows * cols;
  return groups->arrangement == BQ_STACKED ? rows : cols;
}

// Returns one member's rows or columns, or a negative number if the size is refused.
BQ_INLINE int64_t bq_member_size(const bq_groups *groups, const void *sizes, int32_t dtype,
                                 int64_t uniform, int64_t index) {
  if (!sizes) return uniform;
  const int64_t end = bq_read_integer(sizes, dtype, index);
  const int64_t start = groups->cumulative && index ? bq_read_integer(sizes, dtype, index - 1) : 0;
  return start < 0 || end < start || end - start > BQ_MAX_MEMBER_SIZE ? -1 : end - start;
}

// Reads one member's sizes, and sets every field of `taken` except `work`. A refused member is left
// empty, so that sums over any sizes stay far from overflow.
BQ_INLINE bq_group_status bq_read_member(const bq_cast_job *job, int64_t index, bq_member *member,
                                         bq_extents *taken) {
  const bq_groups *groups = &job->groups;
  const bq_extents nothing = {0, 0, {0, 0}, {0, 0}};
  *taken = nothing;
  member->rows = member->cols = 0;
  const int64_t rows =
      bq_member_size(groups, groups->row_sizes, groups->row_sizes_dtype, groups->rows, index);
  const int64_t cols =
      bq_member_size(groups, groups->col_sizes, groups->col_sizes_dtype, groups->cols, index);
  if (rows < 0 || cols < 0) return BQ_GROUP_BAD_SIZE;
  const int64_t input = bq_input_extent(groups, rows, cols);
  if (input > bq_capacity(job)) return BQ_GROUP_EXCEEDS_CAPACITY;
  bq_extents sizes = nothing;
  sizes.input = input;
  BQ_UNROLL
  for (int output = 0; output < 2; output++) {
    if (output >= job->quantized_count) break;
    const bq_geometry g = bq_geometry_of(&job->recipe, &job->quantized[output], rows, cols);
    if (job->quantized[output].hadamard && g.length % BQ_RUN) return BQ_GROUP_HADAMARD_LENGTH;
    sizes.data_bytes[output] = bq_round_up(g.data_bytes, BQ_MEMBER_ALIGNMENT);
    sizes.scales_bytes[output] =
        bq_round_up(bq_scale_count(&g) * bq_scale_bytes(&job->recipe), BQ_MEMBER_ALIGNMENT);
  }
  *taken = sizes;
  member->rows = rows;
  member->cols = cols;
  return BQ_GROUP_OK;
}

BQ_INLINE bq_extents bq_add_extents(bq_extents a, bq_extents b) {
  const bq_extents sum = {
      a.input + b.input,
      a.work + b.work,
      {a.data_bytes[0] + b.data_bytes[0], a.data_bytes[1] + b.data_bytes[1]},
      {a.scales_bytes[0] + b.scales_bytes[0], a.scales_bytes[1] + b.scales_bytes[1]}};
  return sum;
}

BQ_INLINE bq_group_status bq_check_totals(const bq_cast_job *job, const bq_extents *totals) {
  if (totals->input > bq_capacity(job)) return BQ_GROUP_EXCEEDS_CAPACITY;
  BQ_UNROLL
  for (int output = 0; output < 2; output++) {
    if (totals->data_bytes[output] > job->quantized[output].data_bytes ||
        totals->scales_bytes[output] > job->quantized[output].scales_bytes) {
      return BQ_GROUP_EXCEEDS_OUTPUT;
    }
  }
  return BQ_GROUP_OK;
}

// An ungrouped call is a group whose only member is x.
BQ_INLINE bq_member bq_whole_member(const bq_cast_job *job) {
  const bq_member whole = {{0, 0, {0, 0}, {0, 0}}, job->x.rows, job->x.cols};
  return whole;
}

BQ_INLINE bq_matrix bq_member_matrix(const bq_cast_job *job, const bq_member *member) {
  const int64_t element_bytes = bq_dtype_bytes(job->x.dtype);
  const int32_t arrangement = job->groups.arrangement;
  bq_matrix x = job->x;
  x.data = (void *)((uintptr_t)x.data +
                    member->start.input * (arrangement == BQ_STACKED ? x.pitch : element_bytes));
  x.rows = member->rows;
  x.cols = member->cols;
  if (arrangement == BQ_PACKED) x.pitch = member->cols * element_bytes;
  return x;
}

// Returns the number that a member's tensor scale starts from, which was measured or given.
BQ_INLINE float bq_tensor_input(const bq_cast_job *job, int output, int64_t member) {
  const bq_quantized *q = &job->quantized[output];
  return q->scale_source == BQ_SOURCE_MEASURE ? *bq_measured_amax(job, member, output)
                                              : bq_given_scale(q, member);
}

// Some arrays have an entry for each row, or each column, of each member. These three give whether
// that size varies, how long such an array is, and where a member's entries start.
BQ_INLINE bool bq_size_varies(const bq_cast_job *job, bool of_rows) {
  return of_rows ? job->groups.row_sizes : job->groups.col_sizes;
}

BQ_INLINE int64_t bq_entry_count(const bq_cast_job *job, bool of_rows) {
  if (!job->grouped || bq_size_varies(job, of_rows)) return of_rows ? job->x.rows : job->x.cols;
  return job->groups.members * (of_rows ? job->groups.rows : job->groups.cols);
}

BQ_INLINE int64_t bq_first_entry(const bq_cast_job *job, bool of_rows, int64_t index,
                                 const bq_member *member) {
  if (bq_size_varies(job, of_rows)) return member->start.input;
  return index * (of_rows ? member->rows : member->cols);
}

// Returns a member's tensor scales, in a recipe that has one for each line.
BQ_INLINE float *bq_line_amaxes(const bq_cast_job *job, int output, int64_t index,
                                const bq_member *member) {
  const bq_quantized *q = &job->quantized[output];
  const int64_t first = bq_first_entry(job, q->direction == BQ_ROW, index, member);
  return (float *)((uintptr_t)q->tensor_scale + 4 * first);
}

// Whether a quantization is to zero its spare capacity.
BQ_INLINE bool bq_zeroes_spare(const bq_cast_job *job) {
  return job->groups.zeroes_spare && !job->decodes;
}

// Returns the importance of the positions of a member's lines, or null if there is none.
BQ_INLINE const float *bq_member_importance(const bq_cast_job *job, int output, int64_t index,
                                            const bq_member *member) {
  const bq_quantized *q = &job->quantized[output];
  const bool of_rows = q->direction != BQ_ROW;
  if (!q->importance || q->importance_count != bq_entry_count(job, of_rows)) return q->importance;
  return (const float *)((uintptr_t)q->importance +
                         4 * bq_first_entry(job, of_rows, index, member));
}

#ifdef __CUDA_ARCH__
#define BQ_WRITE(address, value) (*(address) = (value))
#else
#define BQ_WRITE(address, value) memcpy((void *)(address), &(value), sizeof(value))
#endif

// Writes the caller's outputs for one entry of the member table, which may be the last: its
// offsets, its sizes, and the zeros between the member's end and the next one's start.
BQ_INLINE void bq_write_member_outputs(const bq_cast_job *job, int64_t index,
                                       const bq_member *member) {
  const bq_groups *groups = &job->groups;
  const int32_t scale_bytes = bq_scale_bytes(&job->recipe);
  if (index < groups->members) {
    if (groups->member_rows) BQ_WRITE(groups->member_rows + index, member->rows);
    if (groups->member_cols) BQ_WRITE(groups->member_cols + index, member->cols);
  }
  if (job->decodes) return;
  BQ_UNROLL
  for (int output = 0; output < 2; output++) {
    if (output >= job->quantized_count) break;
    const bq_quantized *q = &job->quantized[output];
    const int64_t data_start = member->start.data_bytes[output];
    const int64_t scales_start = member->start.scales_bytes[output];
    const int64_t scale_offset = scale_bytes == 4 ? scales_start / 4 : scales_start;
    if (q->data_offsets) BQ_WRITE(q->data_offsets + index, data_start);
    if (q->scale_offsets) BQ_WRITE(q->scale_offsets + index, scale_offset);
    const bq_geometry g = bq_geometry_of(&job->recipe, q, member->rows, member->cols);
    for (int64_t at = g.data_bytes; at % BQ_MEMBER_ALIGNMENT; at++) {
      ((uint8_t *)q->data)[data_start + at] = 0;
    }
    for (int64_t at = bq_scale_count(&g) * scale_bytes; at % BQ_MEMBER_ALIGNMENT; at++) {
      ((uint8_t *)q->scales)[scales_start + at] = 0;
    }
  }
}
