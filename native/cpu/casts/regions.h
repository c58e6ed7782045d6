// The outer loops that the casts share. Each member is cut into regions, each region into panels,
// and each panel into tiles. A thread takes a region at a time. A panel is a column of tiles, whose
// transposed codes are moved together.
#pragma once

#include "core/groups.h"
#include "cpu/casts/tile_functions.h"

enum { BQ_CAST_PANEL_ROWS = 128 };

typedef struct bq_rectangle {
  int64_t top;
  int64_t left;
  int64_t rows;
  int64_t cols;
} bq_rectangle;

// These return where an area of a matrix starts, and how to prefetch it after the one to its left.
bq_view bq_view_of(const bq_matrix *x, const bq_rectangle *area);
bq_prefetch bq_prefetch_of(const bq_matrix *x, const bq_rectangle *area);

typedef struct bq_region bq_region;
typedef struct bq_walk bq_walk;
typedef void (*bq_visit)(const bq_region *region);

// Computes the tiles of a job that has no x to read.
typedef struct bq_tile_source {
  // Sets region->source_state to the thread's own state, then calls visit(region).
  void (*enter)(bq_region *region, bq_visit visit);
  // Computes the walk's tile, and may point walk->tile at other memory to hold it.
  void (*fill)(bq_walk *walk);
  bool needs_panels;  // of BQ_CAST_PANEL_ROWS rows, and at most BQ_TALL_TILE_WIDTH columns
} bq_tile_source;

typedef struct bq_work_split {
  const bq_cast_job *job;
  const bq_tile_functions *tiles;
  const bq_tile_source *source;  // or null
  int32_t threads;
  int32_t width_multiple;  // of a tile's width
  // A tile holds whole columns of this many rows. If it is 1, tiles are as wide as they can be.
  int32_t height;
  bool transposes;
  bool has_tall_panels;
  int64_t region_rows;
  int64_t region_cols;
  int64_t members;
  int64_t elements;        // of all members
  const bq_member *table;  // members + 1 entries, whose `work` counts regions
  bq_member whole[2];      // the table of an ungrouped job
} bq_work_split;

// Splits a job into regions. For a group it first checks the sizes, then writes the offsets and the
// status. Nothing is written on failure.
bq_status bq_split_work(bq_work_split *split, const bq_cast_job *job,
                        const bq_tile_functions *tiles, const bq_tile_source *source,
                        int32_t threads);

struct bq_region {
  const bq_work_split *split;
  int64_t member;
  bq_matrix x;  // the member
  bq_rectangle area;
  void *source_state;
};

void bq_for_each_region(const bq_work_split *split, bq_visit visit);

// A walk over a region's tiles: down each panel, and from panel to panel in reading order.
struct bq_walk {
  const bq_region *region;
  int64_t tile_rows;
  int64_t panel_rows;
  int64_t panel_cols;
  bq_rectangle panel;
  bq_rectangle area;  // of the tile; the walk is over when it has no rows
  bq_tile tile;       // in x; its width is padded, and may pass x's edge
  bq_rectangle next;  // the area of the next tile
  bq_prefetch ahead;  // that tile in x
};

bq_walk bq_start_walk(const bq_region *region);
void bq_advance(bq_walk *walk);

BQ_INLINE bool bq_is_ragged(const bq_walk *walk) { return walk->area.cols < walk->tile.width; }

BQ_INLINE bool bq_ends_panel(const bq_walk *walk) {
  return walk->area.top + walk->area.rows == walk->panel.top + walk->panel.rows;
}

// A thread's scratch holds a byte for each code of a panel, a float32 for each element of a tile,
// then each output's scales for a panel. Blocks of 128 need the most, since their panel is one tile
// of 128 x 128.
typedef struct bq_scratch {
  _Alignas(BQ_CACHE_LINE)
      uint8_t bytes[5 * 128 * 128 + BQ_RANDOM_SLACK + 2 * 4 * (128 + BQ_BLOCKS_SLACK)];
} bq_scratch;

// Returns where the scratch holds the codes of the walk's tile, within those of its panel.
bq_view bq_scratch_codes(const bq_walk *walk, bq_scratch *scratch);

// Returns a tile of the same shape as the walk's, in the scratch.
bq_tile bq_scratch_tile(const bq_walk *walk, bq_scratch *scratch, int32_t dtype);

uint8_t *bq_scratch_scales(const bq_walk *walk, bq_scratch *scratch, int output);

// Returns the values to quantize for one output: x's own, or a copy that is padded with zeros or
// transformed. Sets `ahead` to what is still to be prefetched.
bq_tile bq_read_tile(const bq_walk *walk, const bq_quantized *q, bq_scratch *scratch,
                     bq_prefetch *ahead);

// Copies values of the walk's tile, without those that pad its width.
void bq_copy_ragged_tile(const bq_walk *walk, bq_view from, bq_view to);

// Returns the tensor scale of each block of the walk's tile, in a recipe that has one for each
// line. It fills `per_block`, which has room for BQ_TILE_BLOCKS + BQ_BLOCKS_SLACK.
bq_tensor_inputs bq_line_inputs(const bq_walk *walk, int output, float *per_block);

// Runs the amax pass, if an output needs it. It leaves each member's amaxes in the workspace, or
// each line's in the output's tensor_scale.
void bq_measure_if_needed(const bq_work_split *split);

// Refuses a weight of importance that is negative or not finite.
bq_status bq_check_importance(const bq_cast_job *job);

// Writes every output. The amax pass must have run.
void bq_quantize_members(const bq_work_split *split);
