// Numbers the tiles of a matrix, or of all the members of a group.
#pragma once

#include "core/groups.h"
#include "gpu/common/math.cuh"
#include "gpu/common/ptx.cuh"
#include "gpu/plan/config.h"

namespace bq {

constexpr int kTile = BQ_TILE_SIZE;

struct TileCoord {
  int64_t member_index;
  bq_member member;
  int64_t row, col;  // of the tile's corner, within the member
  int rows, cols;
};

BQ_INLINE int64_t tiles_of(int64_t rows, int64_t cols) {
  return bq_ceil_div(rows, kTile) * bq_ceil_div(cols, kTile);
}

// Estimates the tiles for sizing a grid, since a group's sizes are on the device. Only packed
// members of odd shapes can have more, and the CTAs' loops cover those too.
inline int64_t estimate_tiles(const bq_cast_job &job) {
  const bq_groups &groups = job.groups;
  if (!job.grouped) return tiles_of(job.x.rows, job.x.cols);
  if (!groups.row_sizes && !groups.col_sizes)
    return groups.members * tiles_of(groups.rows, groups.cols);
  const int64_t slack = int64_t{groups.members} * kTile;
  if (groups.arrangement == BQ_STACKED) return tiles_of(job.x.rows + slack, job.x.cols);
  if (groups.arrangement == BQ_SIDE_BY_SIDE) return tiles_of(job.x.rows, job.x.cols + slack);
  return job.x.cols / (kTile * kTile) + slack;
}

// Reads the status that the set-up launch left in the `rows` of the table's last entry.
BQ_DEVICE bool sizes_were_refused(const bq_cast_job &job) {
  return job.grouped && bq_member_table(&job)[job.groups.members].rows != BQ_GROUP_OK;
}

BQ_DEVICE bq_member member_of(const bq_cast_job &job, int64_t index) {
  return job.grouped ? bq_member_table(&job)[index] : bq_whole_member(&job);
}

BQ_DEVICE int64_t tile_count(const bq_cast_job &job) {
  return job.grouped ? bq_member_table(&job)[job.groups.members].start.work
                     : tiles_of(job.x.rows, job.x.cols);
}

// A whole warp brings into L1, all at once, the table entries that the first eight steps of a
// binary search can visit. Otherwise each step would wait for L2.
BQ_DEVICE void prefetch_member_table(const bq_cast_job &job) {
  const bq_member *table = bq_member_table(&job);
  const int members = job.groups.members;
  uint32_t any = 0;
#pragma unroll
  for (int i = 0; i < 8; i++) {
    const int entry = 32 * i + threadIdx.x % 32;
    if (entry < members)
      any |= uint32_t(table[members <= 256 ? entry : entry * members / 256].start.work);
  }
  ptx::keep_alive(any);
}

// Returns the last member of a group that starts at or before a tile. That is the tile's owner, and
// never an empty member, unless the tile is past the last.
BQ_DEVICE int owner_of_tile(const bq_cast_job &job, int64_t index) {
  const bq_member *table = bq_member_table(&job);
  int owner = 0;
  for (int end = job.groups.members; end - owner > 1;) {
    const int middle = (owner + end) / 2;
    (table[middle].start.work <= index ? owner : end) = middle;
  }
  return owner;
}

// The same for a whole warp, whose lanes probe 32 members at once.
BQ_DEVICE int owner_of_tile_by_warp(const bq_cast_job &job, uint32_t index) {
  const bq_member *table = bq_member_table(&job);
  uint32_t owner = 0;
  for (uint32_t span = job.groups.members; span > 1;) {
    span = (span + 31) / 32;
    const uint32_t probe = min(owner + threadIdx.x % 32 * span, job.groups.members);
    owner +=
        (__popc(__ballot_sync(kFullMask, uint32_t(table[probe].start.work) <= index)) - 1) * span;
  }
  return owner;
}

// Finds a tile by its number. Within a member, tiles go down a band of `band` tile rows, then
// across it, then to the next band.
BQ_DEVICE TileCoord locate_tile(const bq_cast_job &job, int64_t index, int band) {
  TileCoord place = {0, bq_whole_member(&job), 0, 0, 0, 0};
  if (job.grouped) {
    place.member_index = owner_of_tile(job, index);
    place.member = bq_member_table(&job)[place.member_index];
    index -= place.member.start.work;
  }
  const int64_t per_band = band * bq_ceil_div(place.member.cols, kTile);
  const int64_t band_index = index / per_band, within = index - band_index * per_band;
  const int64_t height = bq_min(band, bq_ceil_div(place.member.rows, kTile) - band_index * band);
  const int64_t across = within / height;
  place.row = (band_index * band + within - across * height) * kTile;
  place.col = across * kTile;
  place.rows = bq_min(place.member.rows - place.row, kTile);
  place.cols = bq_min(place.member.cols - place.col, kTile);
  return place;
}

}  // namespace bq
