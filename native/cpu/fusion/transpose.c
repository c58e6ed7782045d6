// Transposes, plain and fused. A tile spans two axes, and the others are loops around it.
#include "cpu/fusion/table_rows.h"
#include "cpu/threads.h"

enum {
  LAST = BQ_MAX_AXES - 1,
  TILE_BYTES = 32 << 10,
  TASK_BYTES = 512 << 10,
  PIECE_BYTES = BQ_TRANSPOSED_ROW_BYTES -
      BQ_CACHE_LINE,  // of an output row in a tile, less any overlap
  // From this many bytes, the hardware prefetches a row.
  LONG_ROW = 2048,
  // From this many bytes the output would not stay in the caches anyway.
  MIN_NONTEMPORAL_BYTES = 4 << 20,
  // This caps the height of a tile of copied rows, since short rows share their cache lines with
  // the next tile's.
  MAX_COPIED_ROWS = 128,
};

// How a transpose is cut into tiles. The axes are the job's, padded in front to BQ_MAX_AXES with
// axes of size 1. Strides are in bytes.
typedef struct tiling {
  const bq_transpose_job *job;
  const bq_fusion_functions *functions;
  bq_routine routine;
  int32_t element_bytes;
  int64_t shape[BQ_MAX_AXES];
  int64_t strides[BQ_MAX_INPUTS][BQ_MAX_AXES];
  int64_t out_strides[BQ_MAX_AXES];
  // A tile is read in rows along `across`. It is transposed unless that is the output's last axis.
  int down, across;
  int order[BQ_MAX_AXES];  // of the loops, outermost first
  int64_t extents[BQ_MAX_AXES];
  int64_t counts[BQ_MAX_AXES];
  // Tiles start this far before an axis does, so that their rows are whole cache lines.
  int64_t leads[BQ_MAX_AXES];
  // If the output's rows start at different offsets in a cache line, no lead suits them all, and
  // tiles overlap by this many elements instead.
  int64_t overlap;
  int64_t tiles, tiles_per_task;
  bool nontemporal;
} tiling;

static void read_axes(tiling *t) {
  const bq_sources *sources = &t->job->sources;
  int32_t rank = sources->rank;
  // A few adjacent elements that move together are one larger element.
  const int64_t run = sources->shape[rank - 1] * t->element_bytes;
  if (!t->job->program && sources->inputs[0].strides[rank - 1] == 1 &&
      (run == 2 || run == 4 || run == 8)) {
    t->element_bytes = (int32_t)run;
    rank--;
  }
  int64_t out_stride = t->element_bytes;
  for (int axis = LAST; axis >= 0; axis--) {
    const int given = axis - (BQ_MAX_AXES - rank);
    t->shape[axis] = given < 0 ? 1 : sources->shape[given];
    t->out_strides[axis] = out_stride;
    out_stride *= t->shape[axis];
    for (int i = 0; i < sources->input_count; i++) {
      t->strides[i][axis] =
          given < 0 ? 0 : sources->inputs[i].strides[given] * bq_input_bytes(t->job, i);
    }
  }
}

// Returns the axis, up to `last`, that has the smallest stride for most of the inputs' bytes.
static int nearest_axis(const tiling *t, int last) {
  int64_t votes[BQ_MAX_AXES] = {0};
  for (int i = 0; i < t->job->sources.input_count; i++) {
    const int64_t *strides = t->strides[i];
    int64_t bytes = bq_input_bytes(t->job, i);
    int nearest = last;
    for (int axis = LAST; axis >= 0; axis--) {
      if (!strides[axis]) continue;
      bytes *= t->shape[axis];
      if (axis <= last && (!strides[nearest] || strides[axis] < strides[nearest])) nearest = axis;
    }
    votes[nearest] += bytes;
  }
  int best = last;
  for (int axis = last; axis >= 0; axis--) best = votes[axis] > votes[best] ? axis : best;
  return best;
}

static int64_t elements_into_line(const void *address, int64_t bytes) {
  return (int64_t)((uintptr_t)address % BQ_CACHE_LINE) / bytes;
}

// Moves the edges between transposed tiles onto the boundaries of cache lines.
static void align_tiles(tiling *t) {
  if (t->shape[LAST] > t->extents[LAST]) {
    if (t->out_strides[t->across] % BQ_CACHE_LINE) {
      t->overlap = BQ_CACHE_LINE / t->element_bytes;
    } else {
      t->leads[LAST] = elements_into_line(t->job->out, t->element_bytes);
    }
  }
  // Aligning the input's side too costs an extra tile, which only a long row makes up for.
  if (t->shape[t->across] * t->element_bytes >= LONG_ROW &&
      t->strides[0][LAST] % BQ_CACHE_LINE == 0) {
    t->leads[t->across] =
        elements_into_line(t->job->sources.inputs[0].data, bq_input_bytes(t->job, 0));
  }
}

// Whether an input's neighbours lie along this axis, and not along the last.
static bool has_input_along(const tiling *t, int axis) {
  for (int i = 0; i < t->job->sources.input_count; i++) {
    const int64_t bytes = bq_input_bytes(t->job, i);
    if (t->strides[i][axis] == bytes && t->strides[i][LAST] > bytes) return true;
  }
  return false;
}

static void shape_tiles(tiling *t) {
  const int64_t bytes = t->element_bytes, elements = TILE_BYTES / bytes;
  for (int axis = 0; axis <= LAST; axis++) t->extents[axis] = 1;
  t->across = nearest_axis(t, LAST);
  if (t->across == LAST) {
    t->down = LAST - 1;
    const bool is_square = t->job->program && has_input_along(t, t->down);
    t->extents[LAST] = bq_min(t->shape[LAST], is_square ? elements / MAX_COPIED_ROWS : elements);
    t->extents[t->down] = bq_min(elements / t->extents[LAST], MAX_COPIED_ROWS);
    return;
  }
  t->down = LAST;
  // An expression has a cost for each row that it reads, so its tiles have fewer and longer ones.
  const int64_t piece = (t->job->program ? PIECE_BYTES / 2 : PIECE_BYTES) / bytes;
  t->extents[LAST] = t->shape[LAST] * bytes > PIECE_BYTES ? piece : t->shape[LAST];
  t->nontemporal = t->shape[0] * t->out_strides[0] >= MIN_NONTEMPORAL_BYTES;
  if (t->nontemporal) align_tiles(t);
  // An expression's tile is whole batches wide, and fits the scratch. Others can be wider.
  t->extents[t->across] = t->job->program
                              ? elements / (t->extents[LAST] + t->overlap) & -BQ_MAX_BATCH
                              : 2 * elements / t->extents[LAST] & -(BQ_CACHE_LINE / bytes);
}

// Orders the loops over tiles so that consecutive tiles read neighbouring memory.
static void order_loops(tiling *t) {
  const bool has_long_rows = t->across == LAST && t->shape[LAST] > t->extents[LAST];
  const int innermost = has_long_rows      ? LAST
                        : t->across < LAST ? t->across
                                           : nearest_axis(t, LAST - 1);
  int64_t tile_bytes = t->element_bytes;
  t->tiles = 1;
  for (int axis = 0; axis <= LAST; axis++) {
    t->order[axis == innermost ? LAST : axis - (axis > innermost)] = axis;
    const int64_t length = t->shape[axis] + t->leads[axis] - (axis == LAST) * t->overlap;
    t->counts[axis] = bq_ceil_div(length, t->extents[axis]);
    t->tiles *= t->counts[axis];
    tile_bytes *= bq_min(t->extents[axis], t->shape[axis]);
  }
  t->tiles_per_task = TASK_BYTES / tile_bytes;
}

// Sets the rectangle, the inputs and the target of the tile with these indices.
static void locate_tile(const tiling *t, const int64_t *index, bq_evaluation *tile) {
  int64_t start[BQ_MAX_AXES], size[BQ_MAX_AXES], offset = 0;
  for (int axis = 0; axis <= LAST; axis++) {
    const int64_t first = index[axis] * t->extents[axis] - t->leads[axis];
    start[axis] = bq_max(first, 0);
    const int64_t end = first + t->extents[axis] + (axis == LAST) * t->overlap;
    size[axis] = bq_min(end, t->shape[axis]) - start[axis];
    offset += start[axis] * t->out_strides[axis];
  }
  tile->rows = size[t->down];
  tile->cols = size[t->across];
  tile->to = (bq_view){(uint8_t *)t->job->out + offset,
                       t->out_strides[t->across == LAST ? t->down : t->across]};
  const int next = t->order[LAST];
  for (int i = 0; i < tile->input_count; i++) {
    const bq_input *input = &t->job->sources.inputs[i];
    const int64_t *strides = t->strides[i];
    const uint8_t *data = input->data;
    for (int axis = 0; axis <= LAST; axis++) data += start[axis] * strides[axis];
    tile->inputs[i] = (bq_window){
        data, strides[t->down], strides[t->across], size[next] * strides[next], input->dtype,
        false};
  }
}

static void copy_tile(const tiling *t, const bq_evaluation *tile) {
  const bq_window *from = &tile->inputs[0];
  const int32_t bytes = t->element_bytes;
  const int64_t length = tile->cols * bytes;
  for (int64_t row = 0; row < tile->rows; row++) {
    const uint8_t *start = from->data + row * from->down;
    uint8_t *to = bq_view_at(tile->to, row, 0).data;
    if (from->across == bytes) {
      const uintptr_t ahead = (uintptr_t)start + (uintptr_t)from->ahead + BQ_CACHE_LINE - 1;
      for (int64_t at = 0; length < LONG_ROW && at < length; at += BQ_CACHE_LINE) {
        __builtin_prefetch((const void *)(ahead + (uintptr_t)at), 0, 2);
      }
      memcpy(to, start, (size_t)length);
      // A strided row is gathered by transposing it into a column of one-element rows.
    } else {
      t->functions->transpose(&(bq_transpose_args){.from = {.data = start, .across = from->across},
                                                   .to = {to, bytes},
                                                   .element_bytes = bytes,
                                                   .rows = 1,
                                                   .cols = tile->cols});
    }
  }
}

static void move_transposed_tile(const tiling *t, int64_t band, bq_evaluation *tile,
                                 uint8_t *scratch) {
  bq_window *first = &tile->inputs[0];
  bq_transpose_args args = {.from = *first,
                            .to = tile->to,
                            .element_bytes = t->element_bytes,
                            .rows = tile->rows,
                            .cols = tile->cols,
                            .nontemporal = t->nontemporal,
                            .overlaps_before = t->overlap && band > 0,
                            .overlaps_after = t->overlap && band + 1 < t->counts[LAST]};
  // Prefetch one input while the tile is transposed, so that memory is busy then too.
  const int64_t length = tile->cols * t->element_bytes;
  if (first->across == t->element_bytes && length < bq_min(first->down, LONG_ROW)) {
    args.ahead = (bq_prefetch){(uintptr_t)first->data + (uintptr_t)first->ahead + BQ_CACHE_LINE - 1,
                               first->down};
    first->ahead = 0;
  }
  if (t->job->program) {
    tile->to = (bq_view){scratch, t->extents[t->across] * t->element_bytes};
    t->functions->evaluate(tile);
    args.from = (bq_window){.data = scratch, .down = tile->to.pitch, .across = t->element_bytes};
  }
  t->functions->transpose(&args);
}

static void move_tiles(const tiling *t, int64_t task, bq_arena *arena, uint8_t *scratch) {
  bq_evaluation tile = {.routine = &t->routine,
                        .arena = arena,
                        .input_count = t->job->sources.input_count,
                        .dtype = t->job->dtype};
  const int64_t first = task * t->tiles_per_task;
  int64_t index[BQ_MAX_AXES];
  for (int64_t loop = LAST, rest = first; loop >= 0; rest /= t->counts[t->order[loop--]]) {
    index[t->order[loop]] = rest % t->counts[t->order[loop]];
  }
  for (int64_t left = bq_min(t->tiles_per_task, t->tiles - first); left; left--) {
    locate_tile(t, index, &tile);
    if (t->across != LAST) {
      move_transposed_tile(t, index[LAST], &tile, scratch);
    } else if (t->job->program) {
      t->functions->evaluate(&tile);
    } else {
      copy_tile(t, &tile);
    }
    for (int loop = LAST; loop >= 0; loop--) {
      const int axis = t->order[loop];
      if (++index[axis] < t->counts[axis]) break;
      index[axis] = 0;
    }
  }
  if (t->nontemporal) t->functions->casts->fence_nontemporal();
}

static void run_plain_task(void *shared, int64_t task) { move_tiles(shared, task, NULL, NULL); }

static void run_fused_task(void *shared, int64_t task) {
  const tiling *t = shared;
  bq_arena arena;
  _Alignas(BQ_CACHE_LINE) uint8_t scratch[TILE_BYTES];
  bq_fill_arena(&t->routine, &arena);
  move_tiles(t, task, &arena, scratch);
}

bq_status bq_cpu_transpose(const bq_call *call) {
  const bq_transpose_job *job = call->job;
  if (!job->sources.elements) return BQ_OK;
  tiling t = {.job = job, .functions = call->kernel->detail, .element_bytes = job->element_bytes};
  if (job->program) bq_make_routine(job->program, &job->sources, &t.routine);
  read_axes(&t);
  shape_tiles(&t);
  order_loops(&t);
  bq_parallel_for(call->context.threads, bq_ceil_div(t.tiles, t.tiles_per_task),
                  job->program ? run_fused_task : run_plain_task, &t);
  return BQ_OK;
}
