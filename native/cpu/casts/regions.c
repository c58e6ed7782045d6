#include "cpu/casts/regions.h"

#include <inttypes.h>

#include "core/status.h"
#include "cpu/threads.h"

enum {
  STRIP_COLS = 2048,  // the widest tile

  // A smaller region is not worth handing to a thread.
  MIN_REGION_ELEMENTS = 1 << 16,
  // Threads that share a cache line of scales slow each other, and a line covers this many rows or
  // columns of an MX format.
  REGION_SIDE = 2048,
  REGIONS_PER_THREAD = 8,
};

static void shape_tiles(bq_work_split *split) {
  const bq_cast_job *job = split->job;
  split->width_multiple = (int32_t)bq_max(job->recipe.block, BQ_TILE_WIDTH_MULTIPLE);
  const bool needs_panels = split->source && split->source->needs_panels;
  bool tall = job->recipe.square || needs_panels;
  for (int output = 0; output < job->quantized_count; output++) {
    // bq_amax has no recipe, and without a transform no direction either.
    const bq_quantized *q = &job->quantized[output];
    tall |= q->direction != BQ_ROW && (job->recipe.block || q->hadamard);
    split->transposes |= q->direction == BQ_TRANSPOSE && job->recipe.block;
  }
  split->has_tall_panels = split->transposes || needs_panels;
  split->height = tall ? (int32_t)bq_max(job->recipe.block, 32) : 1;
}

// Sizes the regions. They are whole panels, and as large as they can be while every thread still
// gets several.
static void shape_regions(bq_work_split *split, int64_t widest) {
  const int64_t share =
      split->elements / (split->threads == 1 ? 1 : split->threads * REGIONS_PER_THREAD);
  const int64_t size = bq_min(bq_max(share, MIN_REGION_ELEMENTS), REGION_SIDE * REGION_SIDE);
  int64_t cols = size & -STRIP_COLS, rows = 1;
  if (split->height > 1) {
    rows = BQ_CAST_PANEL_ROWS;
    cols = split->transposes ? REGION_SIDE : 8 * REGION_SIDE;
    while (cols * (split->transposes ? cols : rows) > 2 * size) cols /= 2;
  }
  split->region_cols = cols;
  split->region_rows = bq_round_up(bq_max(size / bq_max(bq_min(cols, widest), 1), 1), rows);
}

static bq_status refuse_member(const bq_cast_job *job, int64_t index, bq_group_status status) {
  const bq_groups *groups = &job->groups;
  const int64_t rows = groups->row_sizes
                           ? bq_read_integer(groups->row_sizes, groups->row_sizes_dtype, index)
                           : groups->rows;
  const int64_t cols = groups->col_sizes
                           ? bq_read_integer(groups->col_sizes, groups->col_sizes_dtype, index)
                           : groups->cols;
  const char *why = "the members up to it do not fit in x";
  if (status == BQ_GROUP_BAD_SIZE) {
    why = groups->cumulative ? "each end must be from 0 to 2^31 - 1 past the one before"
                             : "a size must be from 0 to 2^31 - 1";
  } else if (status == BQ_GROUP_HADAMARD_LENGTH) {
    why = "the Hadamard transform needs a multiple of 16 along the block axis";
  } else if (status == BQ_GROUP_EXCEEDS_OUTPUT) {
    why = "the members up to it do not fit in data or scales; see bq_grouped_size";
  }
  return bq_fail(BQ_INVALID_ARGUMENT,
                 "member %" PRId64 " has rows %" PRId64 " and columns %" PRId64 "%s; %s", index,
                 rows, cols, groups->cumulative ? " (cumulative)" : "", why);
}

static bq_status read_members(const bq_cast_job *job, bq_member *table) {
  bq_extents totals = {0};
  for (int64_t index = 0; index < job->groups.members; index++) {
    bq_extents taken;
    bq_group_status status = bq_read_member(job, index, &table[index], &taken);
    table[index].start = totals;
    totals = bq_add_extents(totals, taken);
    if (status == BQ_GROUP_OK) status = bq_check_totals(job, &totals);
    if (status != BQ_GROUP_OK) return refuse_member(job, index, status);
  }
  table[job->groups.members] = (bq_member){.start = totals};
  return BQ_OK;
}

static void zero_from(void *buffer, int64_t first, int64_t bytes) {
  if (first < bytes) memset((char *)buffer + first, 0, bytes - first);
}

static void zero_spare(const bq_cast_job *job, const bq_extents *used) {
  for (int output = 0; output < job->quantized_count; output++) {
    const bq_quantized *q = &job->quantized[output];
    zero_from(q->data, used->data_bytes[output], q->data_bytes);
    zero_from(q->scales, used->scales_bytes[output], q->scales_bytes);
  }
}

bq_status bq_split_work(bq_work_split *split, const bq_cast_job *job,
                        const bq_tile_functions *tiles, const bq_tile_source *source,
                        int32_t threads) {
  *split = (bq_work_split){.job = job, .tiles = tiles, .source = source, .threads = threads};
  split->whole[0] = bq_whole_member(job);
  split->members = job->grouped ? job->groups.members : 1;
  bq_member *table = job->grouped ? bq_member_table(job) : split->whole;
  split->table = table;
  if (job->grouped) BQ_TRY(read_members(job, table));

  int64_t elements = 0, widest = 0;
  for (int64_t index = 0; index < split->members; index++) {
    elements += table[index].rows * table[index].cols;
    widest = bq_max(widest, table[index].rows ? table[index].cols : 0);
  }
  split->elements = elements;
  if (elements <= MIN_REGION_ELEMENTS) split->threads = 1;
  shape_tiles(split);
  shape_regions(split, widest);
  for (int64_t index = 0; index < split->members; index++) {
    table[index + 1].start.work =
        table[index].start.work + bq_ceil_div(table[index].rows, split->region_rows) *
                                      bq_ceil_div(table[index].cols, split->region_cols);
  }
  if (!job->grouped) return BQ_OK;
  for (int64_t index = 0; index <= split->members; index++)
    bq_write_member_outputs(job, index, &table[index]);
  if (bq_zeroes_spare(job)) zero_spare(job, &table[split->members].start);
  const int32_t status = BQ_GROUP_OK;
  if (job->groups.status) BQ_WRITE(job->groups.status, status);
  return BQ_OK;
}

typedef struct traversal {
  const bq_work_split *split;
  bq_visit visit;
} traversal;

static void visit_region(void *shared, int64_t index) {
  const traversal *all = shared;
  const bq_work_split *split = all->split;
  // Find the last member that starts at or before the index. Empty members before it start there
  // too.
  int64_t low = 0;
  for (int64_t high = split->members; high - low > 1;) {
    const int64_t middle = (low + high) / 2;
    if (split->table[middle].start.work <= index) {
      low = middle;
    } else {
      high = middle;
    }
  }
  const bq_member *member = &split->table[low];
  const int64_t across = bq_ceil_div(member->cols, split->region_cols);
  const int64_t top = (index - member->start.work) / across * split->region_rows;
  const int64_t left = (index - member->start.work) % across * split->region_cols;
  bq_region region = {split,
                      low,
                      bq_member_matrix(split->job, member),
                      {top, left, bq_min(split->region_rows, member->rows - top),
                       bq_min(split->region_cols, member->cols - left)},
                      NULL};
  if (split->source) {
    split->source->enter(&region, all->visit);
  } else {
    all->visit(&region);
  }
}

void bq_for_each_region(const bq_work_split *split, bq_visit visit) {
  traversal all = {split, visit};
  bq_parallel_for(split->threads, split->table[split->members].start.work, visit_region, &all);
}

// Moves `panel` and `area` to the next tile.
static void step(const bq_walk *walk, bq_rectangle *panel, bq_rectangle *area) {
  const bq_rectangle *whole = &walk->region->area;
  int64_t top = area->top + area->rows;
  if (top == panel->top + panel->rows) {
    panel->left += panel->cols;
    if (panel->left == whole->left + whole->cols) {
      panel->left = whole->left;
      panel->top = top;
    }
    panel->rows = bq_min(walk->panel_rows, whole->top + whole->rows - panel->top);
    panel->cols = bq_min(walk->panel_cols, whole->left + whole->cols - panel->left);
    top = panel->top;
  }
  *area = (bq_rectangle){top, panel->left, bq_min(walk->tile_rows, panel->top + panel->rows - top),
                         panel->cols};
}

static uintptr_t address_of(const bq_matrix *x, const bq_rectangle *area) {
  return (uintptr_t)x->data +
         (uintptr_t)(area->top * x->pitch + area->left * bq_dtype_bytes(x->dtype));
}

bq_view bq_view_of(const bq_matrix *x, const bq_rectangle *area) {
  return (bq_view){(uint8_t *)address_of(x, area), x->pitch};
}

bq_prefetch bq_prefetch_of(const bq_matrix *x, const bq_rectangle *area) {
  // If a row starts inside a cache line, the tile to its left has loaded that line. Start at the
  // next.
  return (bq_prefetch){address_of(x, area) + BQ_CACHE_LINE - 1, x->pitch};
}

void bq_advance(bq_walk *walk) {
  const bq_matrix *x = &walk->region->x;
  step(walk, &walk->panel, &walk->area);
  walk->tile =
      (bq_tile){bq_view_of(x, &walk->area), x->dtype, (int32_t)walk->area.rows,
                (int32_t)bq_round_up(walk->area.cols, walk->region->split->width_multiple)};
  bq_rectangle panel = walk->panel;
  walk->next = walk->area;
  step(walk, &panel, &walk->next);
  walk->ahead = bq_prefetch_of(x, &walk->next);
  const bq_tile_source *source = walk->region->split->source;
  if (source && walk->area.rows) source->fill(walk);
}

bq_walk bq_start_walk(const bq_region *region) {
  const bq_work_split *split = region->split;
  const bq_rectangle start = {region->area.top, region->area.left, 0, 0};
  bq_walk walk = {.region = region, .panel = start, .area = start};
  if (split->height == 1) {
    // Cut the region into strips of equal width, so that what one prefetches is what the next
    // reads.
    const int64_t strips = bq_ceil_div(region->area.cols, STRIP_COLS);
    walk.panel_cols =
        bq_round_up(bq_ceil_div(region->area.cols, strips), 2 * BQ_TILE_WIDTH_MULTIPLE);
    if (region->area.cols <= BQ_TILE_WIDTH_MULTIPLE) walk.panel_cols = split->width_multiple;
    walk.tile_rows = BQ_TILE_ELEMENTS / walk.panel_cols;
  } else {
    walk.panel_cols = split->height == 32 ? BQ_TALL_TILE_WIDTH : BQ_TALL_TILE_WIDTH / 2;
    walk.tile_rows = split->height;
  }
  walk.panel_rows = split->has_tall_panels ? BQ_CAST_PANEL_ROWS : walk.tile_rows;
  bq_advance(&walk);
  return walk;
}

bq_view bq_scratch_codes(const bq_walk *walk, bq_scratch *scratch) {
  return bq_view_at((bq_view){scratch->bytes, walk->tile.width}, walk->area.top - walk->panel.top,
                    0);
}

bq_tile bq_scratch_tile(const bq_walk *walk, bq_scratch *scratch, int32_t dtype) {
  uint8_t *start = scratch->bytes + walk->panel_rows * walk->panel_cols + BQ_RANDOM_SLACK;
  const int32_t width = walk->tile.width;
  return (bq_tile){{start, width * bq_dtype_bytes(dtype)}, dtype, walk->tile.rows, width};
}

uint8_t *bq_scratch_scales(const bq_walk *walk, bq_scratch *scratch, int output) {
  const int64_t blocks =
      walk->panel_rows * walk->panel_cols >> bq_block_shift(&walk->region->split->job->recipe);
  return bq_scratch_tile(walk, scratch, BQ_FLOAT32).at.data +
         4 * walk->tile_rows * walk->panel_cols + output * 4 * (blocks + BQ_BLOCKS_SLACK);
}

bq_tile bq_read_tile(const bq_walk *walk, const bq_quantized *q, bq_scratch *scratch,
                     bq_prefetch *ahead) {
  bq_tile tile = walk->tile;
  if (!bq_is_ragged(walk) && !q->hadamard) return tile;
  const bq_tile copy = bq_scratch_tile(walk, scratch, tile.dtype);
  if (bq_is_ragged(walk)) {
    const int64_t bytes = walk->area.cols * bq_dtype_bytes(tile.dtype);
    for (int64_t row = 0; row < tile.rows; row++) {
      uint8_t *to = bq_view_at(copy.at, row, 0).data;
      memcpy(to, bq_view_at(tile.at, row, 0).data, (size_t)bytes);
      memset(to + bytes, 0, (size_t)(copy.at.pitch - bytes));
    }
    tile = copy;
  }
  if (q->hadamard) {
    walk->region->split->tiles->hadamard(&tile, &copy, q->direction != BQ_ROW, q->hadamard_signs,
                                         false, *ahead);
    *ahead = (bq_prefetch){(uintptr_t)copy.at.data, 0};
  }
  return copy;
}

void bq_copy_ragged_tile(const bq_walk *walk, bq_view from, bq_view to) {
  const size_t bytes = (size_t)(walk->area.cols * bq_dtype_bytes(walk->tile.dtype));
  for (int64_t row = 0; row < walk->area.rows; row++)
    memcpy(bq_view_at(to, row, 0).data, bq_view_at(from, row, 0).data, bytes);
}

bq_tensor_inputs bq_line_inputs(const bq_walk *walk, int output, float *per_block) {
  const bq_work_split *split = walk->region->split;
  const bq_cast_job *job = split->job;
  const int64_t member = walk->region->member;
  const float *amaxes = bq_line_amaxes(job, output, member, &split->table[member]);
  const bq_blocking blocking = {bq_block_shift(&job->recipe),
                                job->quantized[output].direction != BQ_ROW};
  const int32_t across = bq_blocks_across(&walk->tile, blocking);
  float *next = per_block;
  for (int32_t down = 0; down < bq_blocks_down(&walk->tile, blocking); down++) {
    for (int32_t i = 0; i < across; i++) {
      const int64_t line = blocking.by_column ? walk->area.left + bq_min(i, walk->area.cols - 1)
                                              : walk->area.top + down;
      *next++ = bq_read_float(amaxes, line);
    }
  }
  for (int32_t i = 0; i < BQ_BLOCKS_SLACK; i++) *next++ = 1.0f;
  return (bq_tensor_inputs){BQ_SOURCE_AMAX, 1.0f, per_block};
}
