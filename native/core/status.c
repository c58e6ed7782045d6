#include "core/status.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

// A larger size is an uninitialised struct, not a later version.
enum { MAX_STRUCT_BYTES = 1024 };

static _Thread_local char message[512];

int32_t bq_version(void) { return BQ_VERSION_MAJOR * 1000 + BQ_VERSION_MINOR; }

const char *bq_last_error(void) { return message; }

bq_status bq_fail(bq_status status, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(message, sizeof message, format, arguments);
  va_end(arguments);
  return status;
}

bq_status bq_require_range(const char *name, int64_t value, int64_t least, int64_t most) {
  BQ_REQUIRE(least <= value && value <= most, "%s is %" PRId64 "; expected %" PRId64 " to %" PRId64,
             name, value, least, most);
  return BQ_OK;
}

static bq_status declared_size(const char *name, const void *given, size_t size, size_t first_size,
                               uint32_t *declared) {
  BQ_REQUIRE(given, "%s is null", name);
  memcpy(declared, given, sizeof *declared);
  BQ_REQUIRE(*declared >= first_size && *declared <= MAX_STRUCT_BYTES,
             "%s->size is %" PRIu32 "; expected the struct's sizeof, %zu", name, *declared, size);
  return BQ_OK;
}

bq_status bq_read_struct(const char *name, const void *given, void *copy, size_t size,
                         size_t first_size) {
  uint32_t declared = 0;
  BQ_TRY(declared_size(name, given, size, first_size, &declared));
  for (size_t at = size; at < declared; at++) {
    if (((const char *)given)[at]) {
      return bq_fail(BQ_UNSUPPORTED, "%s sets a field that version %d.%d does not have", name,
                     BQ_VERSION_MAJOR, BQ_VERSION_MINOR);
    }
  }
  if (declared < size) memset(copy, 0, size);
  memcpy(copy, given, declared < size ? declared : size);
  return BQ_OK;
}

bq_status bq_write_struct(const char *name, void *given, const void *value, size_t size,
                          size_t first_size) {
  uint32_t declared = 0;
  BQ_TRY(declared_size(name, given, size, first_size, &declared));
  memset(given, 0, declared);
  memcpy(given, value, declared < size ? declared : size);
  memcpy(given, &declared, sizeof declared);
  return BQ_OK;
}
