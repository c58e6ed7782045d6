// The check of an importance's values, which only a backend that can read them at once can make.
#pragma once

#include <float.h>
#include <inttypes.h>
#include <string.h>

#include "core/status.h"

// `importance` may be null, or misaligned.
static inline bq_status bq_check_importance_values(const float *importance, int64_t count) {
  for (int64_t i = 0; importance && i < count; i++) {
    float weight;
    memcpy(&weight, (const uint8_t *)importance + 4 * i, sizeof weight);
    BQ_REQUIRE(weight >= 0.0f && weight <= FLT_MAX,
               "importance[%" PRId64 "] is %g; expected zero or a positive, finite number", i,
               weight);
  }
  return BQ_OK;
}
