// The host output of each kernel family. All enqueue on the context's stream, whose device is
// current.
#pragma once

#include "core/fusion_jobs.h"
#include "gpu/runtime/device.h"

namespace bq {

// How the tile kernel moves its tiles.
enum class TileMode { kPersistentTma, kPersistent, kBlockPerTile };

bq_status quantize_rows(const bq_context &context, const bq_cast_job &job);
bq_status quantize_tiles(const bq_context &context, const bq_cast_job &job, TileMode mode);

// These raise amaxes that start as zero. A null target is left out, and a group's member i is at
// target + 2 * i. The first takes no group and no transform.
bq_status amax_rows(const bq_context &context, const bq_cast_job &job, float *first, float *second);
bq_status amax_tiles(const bq_context &context, const bq_cast_job &job, TileMode mode, float *first,
                     float *second);

// Fills a group's member table, zeroes its amaxes, and writes its offsets, sizes and status.
bq_status set_up_group(const bq_context &context, const bq_cast_job &job);

// What comes before an amax pass. Sets where each output's amax goes, or null if none is measured.
bq_status set_up_cast(const bq_context &context, const bq_cast_job &job, float *(&targets)[2]);

// `wanted` may be null. The first is for fused transposes too.
bq_status transpose(const bq_context &context, const bq_transpose_job &job, const bq_plan *wanted);
bq_status quantize_fused(const bq_context &context, const bq_fused_job &job, const bq_plan *wanted);

bool can_dequantize_rows(const bq_cast_job &job);
bq_status dequantize_rows(const bq_context &context, const bq_cast_job &job);
bool can_dequantize_columns(const bq_cast_job &job);
bq_status dequantize_columns(const bq_context &context, const bq_cast_job &job);
bq_status dequantize_tiles(const bq_context &context, const bq_cast_job &job);

bq_status convert_scales(const bq_context &context, const bq_cast_job &job);

}  // namespace bq
