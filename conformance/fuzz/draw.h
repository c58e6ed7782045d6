// Turns the fuzzer's bytes into choices.
//
// An input has a mood. A calm one draws only valid calls, a hostile one spoils a few fields, and a
// vast one draws lengths that no memory holds.
#pragma once

#include <stddef.h>

#include "blockquant.h"
#include "core/base.h"

void start_drawing(const uint8_t *bytes, size_t count);

// Whether something has been drawn that the library may refuse.
extern bool may_be_refused;

int32_t below(int32_t count);  // at most 256
bool one_in(int32_t count);
uint64_t any_bits(void);
#define ONE_OF(...) \
  ((const int64_t[]){__VA_ARGS__}[below(BQ_COUNT(((const int64_t[]){__VA_ARGS__})))])

// Mostly small, and often near a multiple at which some kernel changes its path.
int64_t draw_length(void);

// Whether to spoil the next thing. The four that follow return their argument unless so.
bool spoils(void);
int32_t field32(int64_t valid);
int64_t field64(int64_t valid);
int64_t size_field(int64_t bytes);  // a buffer's, which is often one byte short
const void *or_null(const void *valid);

// Whether to give the first value past a limit. That is the likeliest to slip through a check.
bool is_off_by_one(void);

// Contents come from a seed, so that one input byte stands for one choice.
void fill_bytes(void *start, int64_t bytes);
void fill_floats(void *start, int64_t bytes, int32_t dtype);

// For sizes that come from spoiled fields: negatives count as zero, and results saturate.
int64_t times(int64_t a, int64_t b);
int64_t plus(int64_t a, int64_t b);
