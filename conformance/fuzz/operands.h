// Draws the structs of the quantization calls, each with the buffers that it claims.
#pragma once

#include "trial.h"

typedef struct shape {
  int64_t rows;
  int64_t cols;
} shape;

// A call on a matrix or a group. The checks read these fields, and the library their sealed copies.
typedef struct cast {
  bq_recipe recipe;
  bq_matrix x;
  bool grouped;
  bq_groups groups;
  bq_quantized quantized[2];
  int output_count;
  bq_options options;
  bool is_noop;
  struct {
    const bq_recipe *recipe;
    const bq_matrix *x;
    const bq_groups *groups;
    const bq_quantized *quantized[2];
    bq_options *options;
  } sealed;
} cast;

// A member's shape, and where it lies in x, in elements and rows of x.
typedef struct member {
  int32_t index;
  shape shape;
  shape start;
} member;

int32_t draw_float_type(void);
int32_t float_bytes(int32_t dtype);
int64_t pitch_of(const bq_matrix *x);
bq_matrix draw_matrix(shape shape, role role);
bq_matrix draw_matrix_of(int32_t dtype, shape shape, role role);
bq_recipe draw_recipe(void);
int32_t draw_layout(const bq_recipe *recipe);
bq_int4_weights draw_int4_weights(shape shape, int32_t group_size, role role);
const float *draw_importance(int64_t count);

// A cast is drawn in this order. The first step returns the shape that x should have, and the
// caller sets x before the second.
shape start_cast(cast *call, int output_count, bool grouped);
void draw_quantized(cast *call, role role);
void draw_options(cast *call, int64_t workspace_bytes);
void seal_cast(cast *call);

// Draws the given scale and the importance, as draw_quantized does for an output.
void draw_scale_inputs(const cast *call, bq_quantized *q);

int32_t member_count(const cast *call);

// For a call that was accepted: for (member m = {-1}; next_member(call, &m);)
bool next_member(const cast *call, member *member);

// Where a member's part of q's tensor scales, or of its importance, starts.
void *tensor_scales_of(const cast *call, const bq_quantized *q, const member *member);
const void *importance_of(const cast *call, const bq_quantized *q, const member *member);

// The offset of a member's element in a matrix with x's shape and this pitch.
int64_t offset_in(const cast *call, const member *member, int64_t row, int64_t col, int64_t pitch,
                  int32_t element_bytes);
