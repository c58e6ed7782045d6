// Reporting failures, and taking in the caller's versioned structs.
#pragma once

#include <stddef.h>

#include "blockquant.h"
#include "core/base.h"

// Sets this thread's message and returns `status`.
BQ_EXTERN bq_status bq_fail(bq_status status, const char *format, ...)
    __attribute__((format(printf, 2, 3), cold));

#define BQ_TRY(call)                        \
  do {                                      \
    const bq_status bq_tried = (call);      \
    if (bq_tried != BQ_OK) return bq_tried; \
  } while (0)

#define BQ_REQUIRE(condition, ...)                                      \
  do {                                                                  \
    if (!(condition)) return bq_fail(BQ_INVALID_ARGUMENT, __VA_ARGS__); \
  } while (0)

BQ_EXTERN bq_status bq_require_range(const char *name, int64_t value, int64_t least, int64_t most);

// Copies a struct that begins with its size. Fields that an older caller lacks become zero, and a
// newer caller's extra fields must be zero. `first_size` is the size of the struct's first version.
BQ_EXTERN bq_status bq_read_struct(const char *name, const void *given, void *copy, size_t size,
                                   size_t first_size);

// The reverse: fills as much of the caller's struct as it has, and keeps its size.
BQ_EXTERN bq_status bq_write_struct(const char *name, void *given, const void *value, size_t size,
                                    size_t first_size);

// The size of a struct's first version, by the field that ended it.
#define BQ_SIZE_THROUGH(type, field) (offsetof(type, field) + sizeof(((type *)0)->field))
