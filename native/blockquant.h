/* blockquant: block-scaled quantization on CPUs and NVIDIA GPUs. This header is the whole C
 * contract.
 *
 * Terms. A block is 16 to 128 neighbouring elements that share one scale. Its amax is its largest
 *   magnitude. A code is one quantized element, and a recipe names the arithmetic that makes codes
 *   and scales. A line is the row or column along which blocks run. A group is several matrices,
 *   its members, that one call quantizes. A card is a description of a GPU, and a plan says how a
 *   GPU runs a call. A pitch is the bytes from the start of one row to the start of the next.
 * Errors. Calls return a bq_status and never abort or print. After a failure bq_last_error()
 *   says why, and no output has been written. The exception is BQ_DEVICE_ERROR: a call may be
 *   several launches, and the earlier ones still run, so its outputs are then undefined.
 * Memory. The caller owns all of it, workspace included, and the size queries say how much is
 *   needed. Every pointer in a call, other than those to the structs themselves, is to memory on
 *   the context's device. Any address and row pitch will do on a CPU. On a GPU, floats and
 *   integers must be aligned to their own size. An output may overlap no other operand.
 * Streams. GPU calls enqueue work on the context's stream, and leave the current device as it was.
 *   They neither allocate nor synchronize, so a CUDA graph can capture them. The exception is the
 *   first fused call of its kind, which compiles and loads a kernel unless a bq_prepare_ call has.
 * Threads. Any number of threads may call at once, and a forked child may call the CPU kernels.
 * Growth. Structs begin with their size: zero a struct, then set `size` to its sizeof. Later
 *   versions only append fields, whose zero keeps today's meaning, and only add enum values.
 */
#ifndef BLOCKQUANT_H
#define BLOCKQUANT_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#ifdef __GNUC__
#pragma GCC visibility push(default)
#endif

/* ---- Version and limits ---- */

/* A program built for one major version runs with any library of that major version whose minor
 * version is at least as large. */
#define BQ_VERSION_MAJOR 0
#define BQ_VERSION_MINOR 2

/* The library's major version times 1000, plus its minor version. */
int32_t bq_version(void);

#define BQ_MAX_ELEMENTS 0x40000000000 /* 2^42: a matrix's rows, columns, elements or pitch */
#define BQ_MAX_MEMBERS 65536          /* of a group */
#define BQ_MAX_MEMBER_SIZE 0x7FFFFFFF /* one member's rows or columns */
#define BQ_MAX_THREADS 1024

/* Stochastic rounding: each of these is the first value that does not fit its counter field. */
#define BQ_OFFSET_LIMIT 0x100000000000 /* 2^44 */
#define BQ_MEMBER_LIMIT 0x80000        /* 2^19 */
#define BQ_POSITION_LIMIT 0x100000000  /* 2^32: a row or column, origin included */

/* ---- Status ---- */

typedef enum bq_status {
  BQ_OK = 0,
  BQ_INVALID_ARGUMENT = 1,
  BQ_UNSUPPORTED = 2, /* a valid call that this build, machine or forced kernel cannot run */
  BQ_DEVICE_ERROR = 3
} bq_status;

/* The message of this thread's last failure. It lasts until the thread's next call. */
const char *bq_last_error(void);

/* ---- Where a call runs ---- */

typedef enum bq_backend { BQ_CPU = 0, BQ_CUDA = 1 } bq_backend;

/* What the planner knows of a GPU. */
typedef struct bq_card {
  uint32_t size;
  int32_t capability; /* 90 for sm_90 */
  int32_t has_tma;    /* 1 if it has the tensor memory accelerator, and the build uses it */
  int32_t multiprocessors;
  int32_t shared_per_block; /* the most bytes of shared memory that a thread block can have */
} bq_card;

/* Fills `card`, whose size the caller has set, for a CUDA ordinal. */
bq_status bq_describe_card(int32_t device, bq_card *card);

typedef enum bq_plan_kernel {
  BQ_PLAN_AUTO,
  BQ_PLAN_ROWS,    /* quantization along rows, straight from global memory */
  BQ_PLAN_TILES,   /* quantization or a transpose, through shared memory */
  BQ_PLAN_GATHER,  /* a transpose, straight from global memory */
  BQ_PLAN_DIRECT,  /* quantization with a thread block for each tile, and no pipeline */
  BQ_PLAN_RESIDENT /* quantization along rows that finds the amax in the same launch */
} bq_plan_kernel;

typedef enum bq_switch { BQ_SWITCH_AUTO, BQ_SWITCH_OFF, BQ_SWITCH_ON } bq_switch;

/* How a GPU runs a quantization or a transpose. The planner fills in the fields that are zero,
 * and a null plan leaves it all of them. A field that the kernel does not have stays zero. A plan
 * that does not suit the call is refused, and a CPU takes only null. Results never depend on it.
 * docs/scheduler.md gives the values that each kernel takes. */
typedef struct bq_plan {
  uint32_t size;
  int32_t kernel;    /* bq_plan_kernel */
  int32_t tile_rows; /* of the input, in elements */
  int32_t tile_cols;
  int32_t threads;           /* of a thread block */
  int32_t chunks_per_thread; /* of 16 bytes */
  int32_t vector_bytes;      /* of a load: 16, or one element's */
  int32_t tma_load;          /* bq_switch */
  int32_t tma_store;         /* bq_switch */
} bq_plan;

/* A null context means the CPU, with the default thread count. */
typedef struct bq_context {
  uint32_t size;
  int32_t backend;    /* bq_backend */
  int32_t device;     /* the CUDA ordinal */
  int32_t threads;    /* at most this many CPU threads; 0 means bq_get_threads() */
  void *stream;       /* a cudaStream_t */
  const char *kernel; /* null, or the name of the kernel that must do the work */
  /* If `card` is not null, the call is a dry run, which checks its arguments and launches nothing.
   * A quantization or a transpose writes its plan for that card to `planned`, unless that is null.
   * A bq_prepare_ call also compiles its kernels into the disk cache. A dry run needs no GPU, and
   * reads no operand's values. */
  const bq_card *card;
  bq_plan *planned;
} bq_context;

/* The default thread count. It starts as the number of CPUs that the process may run on, and
 * setting 0 restores that. Results never depend on it. */
bq_status bq_set_threads(int32_t threads);
int32_t bq_get_threads(void);

/* Whose threads help the calling one. OpenMP's workers spin between its parallel regions, and so
 * keep the library's own from the cores. A program that alternates such regions with short calls
 * should choose BQ_POOL_OPENMP, which runs a call as one more region of the runtime that the
 * process has loaded, and is BQ_UNSUPPORTED if it has none. The library's own workers still take
 * a call if OpenMP's team has one thread, or under half of those wanted. A process starts with
 * BQ_POOL_OWN, and so does a forked child. Results never depend on it. */
typedef enum bq_pool { BQ_POOL_OWN, BQ_POOL_OPENMP } bq_pool;
bq_status bq_set_pool(int32_t pool);

typedef struct bq_kernel_info {
  uint32_t size;
  int32_t backend; /* bq_backend */
  const char *name;
  const char *op;     /* the function that it serves, without "bq_" and "_grouped" */
  const char *limits; /* the calls that it takes; empty if it takes all */
  const char *reason; /* why this machine cannot run it; null if it can */
} bq_kernel_info;

/* The kernel tables, fastest first. Asking about a CUDA kernel starts the CUDA driver. */
int32_t bq_kernel_count(void);
bq_status bq_kernel_at(int32_t index, bq_kernel_info *info);

/* The name of the kernel that did this thread's last call; empty before the first. */
const char *bq_last_kernel(void);

/* ---- Recipes ---- */

typedef enum bq_element { BQ_E4M3, BQ_E5M2, BQ_E2M3, BQ_E3M2, BQ_E2M1, BQ_INT8 } bq_element;

/* In the formulas a is the block's amax, max the element format's largest value, r the float
 * nearest 1/max, g and d the tensor's encode and decode factors, and s the rounded block scale.
 * docs/numerics.md defines every value. */
typedef enum bq_scale_rule {
  /* These give E8M0 scales. */
  BQ_SCALE_FLOOR,
  BQ_SCALE_FLOOR_LOG,
  BQ_SCALE_CEIL,
  BQ_SCALE_EVEN,
  BQ_SCALE_EVEN1,
  BQ_SCALE_RFLOOR,
  BQ_SCALE_RCEIL,
  BQ_SCALE_RCEIL_LOG,
  BQ_SCALE_RCEIL_RECIPROCAL,
  /* These give E4M3 scales, under a tensor scale. */
  BQ_SCALE_A_TIMES_GR,    /* a*(g*r) */
  BQ_SCALE_AR_TIMES_G,    /* (a*r)*g */
  BQ_SCALE_RATIO_TIMES_G, /* (a/max)*g */
  BQ_SCALE_RATIO_OVER_D,  /* (a/max)/d */
  BQ_SCALE_A_OVER_MAX_D,  /* a/(max*d) */
  /* These give float32 scales. */
  BQ_SCALE_POWER_OF_TWO,
  BQ_SCALE_FREE
} bq_scale_rule;

/* A two-level recipe has a tensor scale above its block scales. This says what `tensor_scale`
 * holds, where amax is the whole tensor's and range is the recipe's bound times max. */
typedef enum bq_tensor_rule {
  BQ_TENSOR_NONE,
  BQ_TENSOR_AMAX,              /* the amax itself */
  BQ_TENSOR_ENCODE,            /* g = range/amax */
  BQ_TENSOR_ENCODE_RECIPROCAL, /* g = (1/amax)*range */
  BQ_TENSOR_DECODE             /* d = amax/range */
} bq_tensor_rule;

/* How a block's scale is applied to an element x. m is the reciprocal of the scale. */
typedef enum bq_apply {
  BQ_APPLY_MULTIPLIER,         /* x*m, for E8M0 and float32 scales */
  BQ_APPLY_RECIPROCAL,         /* x*(1/(s*d)) */
  BQ_APPLY_GUARDED_RECIPROCAL, /* x*(1/(s*d or 1e8)) */
  BQ_APPLY_RATIO,              /* x*(g/s) */
  BQ_APPLY_BF16_RATIO,         /* x*bf16(g/s) */
  BQ_APPLY_DIVIDE_BY_PRODUCT,  /* x/(s*d) */
  BQ_APPLY_DIVIDE_BY_RATIO     /* x/(s/g) */
} bq_apply;

/* The lower bound of an E4M3 scale. */
typedef enum bq_min_scale {
  BQ_MIN_SCALE_ZERO,
  BQ_MIN_SCALE_SUBNORMAL, /* 2^-9 */
  BQ_MIN_SCALE_NORMAL     /* 2^-6 */
} bq_min_scale;

/* What replaces an E4M3 scale of zero. */
typedef enum bq_zero_scale {
  BQ_ZERO_SCALE_KEEP,
  BQ_ZERO_SCALE_ONE,
  BQ_ZERO_SCALE_EIGHTH
} bq_zero_scale;

/* How an element that lies halfway between two codes is rounded. */
typedef enum bq_ties { BQ_TIES_EVEN, BQ_TIES_AWAY, BQ_TIES_TOWARD_ZERO } bq_ties;

/* Which zero codes are negative. */
typedef enum bq_zero_sign {
  BQ_ZERO_SIGN_KEEP,
  BQ_ZERO_SIGN_NEGATIVE_INPUT,
  BQ_ZERO_SIGN_NEGATIVE,
  BQ_ZERO_SIGN_NOT_POSITIVE,
  BQ_ZERO_SIGN_NEVER
} bq_zero_sign;

/* Whether some intermediate results are rounded to the input's dtype. */
typedef enum bq_work_dtype { BQ_WORK_FLOAT32, BQ_WORK_INPUT } bq_work_dtype;

/* Whether a block that holds NaN or Inf gets a NaN scale, or keeps its finite elements. */
typedef enum bq_non_finite { BQ_NON_FINITE_NAN_BLOCK, BQ_NON_FINITE_SATURATE } bq_non_finite;

/* The scales that each block tries, of which the one with the least error is kept. More than one
 * needs E2M1 elements, byte scales, and blocks of 16 or 32, or squares of 16. The recipes with a
 * window are said to search. */
typedef enum bq_candidates {
  BQ_CANDIDATES_ONE,           /* the scale rule's */
  BQ_CANDIDATES_FOUR_OVER_SIX, /* that, and 1.5 times that; it needs BQ_TENSOR_AMAX */
  BQ_CANDIDATES_SHORT_WINDOW,  /* the codes from 4 below the scale rule's to 1 above */
  BQ_CANDIDATES_LONG_WINDOW    /* from 9 below to 6 above */
} bq_candidates;

/* What an element's error adds to its block's. One candidate takes only the first. */
typedef enum bq_norm { BQ_NORM_SQUARED, BQ_NORM_ABSOLUTE } bq_norm;

/* The E4M3 scale that the tensor scale gives to the block with the tensor's amax. */
typedef enum bq_bound { BQ_BOUND_448, BQ_BOUND_256 } bq_bound;

/* Each field holds a value of the enum of the same name, unless it says otherwise. */
typedef struct bq_recipe {
  uint32_t size;
  int32_t element;
  int32_t block; /* 16, 32, 64 or 128 elements */
  int32_t scale_rule;
  int32_t square; /* 1 for one scale per block x block tile */
  int32_t tensor_rule;
  int32_t apply;
  int32_t min_scale;
  int32_t zero_scale;
  int32_t ties;
  int32_t zero_sign;
  int32_t work_dtype;
  int32_t non_finite;
  int32_t candidates;
  int32_t norm;
  int32_t bound;
  /* 1 for a tensor scale for each line, which is always measured. It needs BQ_TENSOR_AMAX, E2M1
   * elements, and blocks of 16 or 32 that are not square. */
  int32_t per_line;
} bq_recipe;

/* Fills `recipe`, whose size the caller has set, from a name such as "nvfp4". */
bq_status bq_recipe_named(const char *name, bq_recipe *recipe);

/* Returns the name of recipe `index`, counted from 0, or null past the last. */
const char *bq_recipe_name_at(int32_t index);

/* ---- Operands ---- */

typedef enum bq_dtype {
  BQ_FLOAT32,
  BQ_BFLOAT16,
  BQ_FLOAT16,
  BQ_UINT8,
  BQ_INT32,
  BQ_INT64
} bq_dtype;

/* Row-major floats. Only a call whose result is the matrix writes through `data`. */
typedef struct bq_matrix {
  uint32_t size;
  int32_t dtype; /* BQ_FLOAT32, BQ_BFLOAT16 or BQ_FLOAT16 */
  void *data;
  int64_t rows;
  int64_t cols;
  int64_t pitch; /* bytes from row to row; 0 means that rows are adjacent */
} bq_matrix;

/* For M rows, N columns and blocks of B:
 *
 *   direction      a block is                  data      linear scales
 *   BQ_ROW         B neighbours in a row       [M, N]    [M, ceil(N/B)]
 *   BQ_COL         B neighbours in a column    [M, N]    [ceil(M/B), N]
 *   BQ_TRANSPOSE   B neighbours in a column    [N, M]    [N, ceil(M/B)]
 *
 * Each row of data is packed low bits first, and padded with zero bits to a whole byte. */
typedef enum bq_direction { BQ_ROW, BQ_COL, BQ_TRANSPOSE } bq_direction;

/* The order of the scales in memory, which docs/layouts.md defines. Padding is written as zero. */
typedef enum bq_scale_layout {
  BQ_LAYOUT_LINEAR,
  BQ_LAYOUT_128X4,    /* byte scales */
  BQ_LAYOUT_MN_MAJOR, /* float32 scales */
  BQ_LAYOUT_8X4,      /* byte scales */
  BQ_LAYOUT_AMD       /* byte scales */
} bq_scale_layout;

typedef enum bq_scale_source {
  BQ_SOURCE_MEASURE, /* a pass over x finds the amax */
  BQ_SOURCE_AMAX,    /* the caller gives the amax */
  BQ_SOURCE_FACTOR   /* the caller gives g or d, whichever the recipe stores */
} bq_scale_source;

#define BQ_DEFAULT_HADAMARD_SIGNS 0xD7E8

/* One direction of a quantized matrix or group. */
typedef struct bq_quantized {
  uint32_t size;
  int32_t direction;    /* bq_direction */
  int32_t scale_layout; /* bq_scale_layout */
  int32_t hadamard;     /* 1 for the 16-point transform along the block axis */
  uint32_t hadamard_signs;
  int32_t scale_source; /* bq_scale_source; this and the `given` fields are for quantizing */
  void *data;
  int64_t data_bytes; /* the buffer's size, at least what the size query says */
  void *scales;
  int64_t scales_bytes;
  /* One, or one per member; unused if the recipe has none. With per_line it has one for each line,
   * member after member. If the members' lines are given by an array, it needs room for all of x's
   * rows or columns, and the members cannot be packed. */
  float *tensor_scale;
  /* The given amax or factor is `given_value` if `given` is null. Otherwise the kernel reads it
   * from `given`, which holds `given_count` floats: one, or one per member. The call cannot refuse
   * a value there, so an amax loses its sign, and a factor that is not a positive normal number
   * becomes 1. */
  const float *given;
  int32_t given_count;
  float given_value;
  /* Groups only, and optional: members + 1 offsets, in bytes of data and in elements of scales. */
  int64_t *data_offsets;
  int64_t *scale_offsets;
  /* For quantizing with a recipe that searches, and optional: `importance_count` weights, which say
   * what an error costs at each position of a line. Members of one line length share one line's
   * weights, or each have their own. If the length is given by an array, the weights go with x's
   * rows or columns, and the members cannot be packed. A CPU refuses a weight that is negative or
   * not finite. A GPU cannot, and takes it as zero. */
  const float *importance;
  int64_t importance_count;
} bq_quantized;

typedef enum bq_rounding { BQ_NEAREST, BQ_STOCHASTIC } bq_rounding;

/* Passing null options is the same as setting every field to zero. */
typedef struct bq_options {
  uint32_t size;
  int32_t rounding; /* bq_rounding */
  uint64_t seed;
  uint64_t offset;
  /* If not null, these replace seed and offset and are read when the kernel runs, so that a
   * replayed graph draws fresh bits. Such an offset is taken modulo BQ_OFFSET_LIMIT. */
  const uint64_t *seed_at;
  const uint64_t *offset_at;
  /* For stochastic rounding, the position of x's first element in the whole tensor, so that a shard
   * draws the bits that the whole would. Along a block axis it must be a multiple of 16. */
  int64_t origin_row;
  int64_t origin_col;
  int32_t member;     /* the number of x, or of a group's first member, in the counter */
  int32_t noop_dtype; /* BQ_FLOAT32, BQ_UINT8, BQ_INT32 or BQ_INT64 */
  const void *noop;   /* if not null, and not zero when the kernel runs, no output is written */
  void *workspace;    /* aligned to 8 bytes; its contents do not matter before or after */
  int64_t workspace_bytes;
  const bq_plan *plan; /* for a quantization on a GPU, fused or not; may be null */
} bq_options;

/* ---- Quantization ---- */

/* The bytes that q needs for a rows x cols matrix. Only q's direction and layout are read. */
bq_status bq_quantized_size(const bq_recipe *recipe, int64_t rows, int64_t cols,
                            const bq_quantized *q, int64_t *data_bytes, int64_t *scales_bytes);

/* Returns the workspace bytes for a group of this many members, or a negative number if they are
 * too many. Pass 0 for an ungrouped call, which needs a workspace only to measure an amax. */
int64_t bq_workspace_size(int64_t members);

/* Quantizes x into `first`, and into `second` if that is not null, in another direction. */
bq_status bq_quantize(const bq_context *context, const bq_recipe *recipe, const bq_matrix *x,
                      const bq_options *options, const bq_quantized *first,
                      const bq_quantized *second);

/* Decodes q into x, in x's own orientation, undoing a Hadamard transform. */
bq_status bq_dequantize(const bq_context *context, const bq_recipe *recipe, const bq_quantized *q,
                        const bq_matrix *x);

/* Writes to y what bq_quantize and then bq_dequantize would, but stores no codes or scales. y has
 * x's shape and dtype, and a pitch of its own. `q` gives the direction, any given scale and any
 * importance; its data, scales and tensor_scale are not used, and may be null. Measuring an amax
 * needs the workspace, as in bq_quantize.
 *
 * It takes only BQ_ROW, with no Hadamard transform, no noop and no plan, and a recipe that is
 * neither square nor per_line. The rest is BQ_INVALID_ARGUMENT: make the two calls instead. */
bq_status bq_fake_quantize(const bq_context *context, const bq_recipe *recipe, const bq_matrix *x,
                           const bq_options *options, const bq_quantized *q, const bq_matrix *y);

/* Writes the largest magnitude in x, skipping NaN. If `q` is not null and asks for a Hadamard
 * transform, it is that of the transformed values; only q's direction and signs are read. */
bq_status bq_amax(const bq_context *context, const bq_matrix *x, const bq_quantized *q,
                  float *amax);

/* Copies the scales of a rows x cols matrix from one layout to another: swizzles or unswizzles.
 * `from` and `to` have the same direction, and their data is not used. */
bq_status bq_convert_scales(const bq_context *context, const bq_recipe *recipe, int64_t rows,
                            int64_t cols, const bq_quantized *from, const bq_quantized *to);

/* ---- Groups ---- */

typedef enum bq_arrangement {
  BQ_STACKED,      /* members are consecutive ranges of x's rows */
  BQ_SIDE_BY_SIDE, /* members are consecutive ranges of x's columns */
  BQ_PACKED        /* x is one row, which holds row-major members back to back */
} bq_arrangement;

/* A GPU reads a group's sizes after the call has returned, so it reports bad ones through
 * groups->status. It then writes only that, zero offsets, zero sizes, and what zeroes_spare asks
 * for. On a CPU the call itself fails. */
typedef enum bq_group_status {
  BQ_GROUP_OK,
  BQ_GROUP_BAD_SIZE,         /* negative, or past BQ_MAX_MEMBER_SIZE */
  BQ_GROUP_EXCEEDS_CAPACITY, /* the members do not fit in x */
  BQ_GROUP_HADAMARD_LENGTH,  /* a transformed axis is not a multiple of 16 */
  BQ_GROUP_EXCEEDS_OUTPUT    /* the members do not fit in data or scales */
} bq_group_status;

/* A stacked member has x's columns, and a side-by-side member has x's rows. Any other size comes
 * from its array, or is the same for all members if the array is null. */
typedef struct bq_groups {
  uint32_t size;
  int32_t arrangement; /* bq_arrangement */
  int32_t members;
  int32_t cumulative; /* 1 if the arrays hold each member's end rather than its size */
  int64_t rows;
  int64_t cols;
  const void *row_sizes;
  const void *col_sizes;
  int32_t row_sizes_dtype; /* BQ_INT32 or BQ_INT64 */
  int32_t col_sizes_dtype;
  /* Optional outputs: the sizes as they were read, and a bq_group_status. */
  int64_t *member_rows;
  int64_t *member_cols;
  int32_t *status;
  /* 1 if a quantization also zeroes data and scales past the last member. After bad sizes a GPU
   * zeroes both buffers whole, and each member's tensor scale too unless the recipe is per_line. */
  int32_t zeroes_spare;
} bq_groups;

/* Gives sizes that suffice for q whatever the size arrays hold. No data is read. Smaller buffers
 * are accepted, and then checked against the real sizes. */
bq_status bq_grouped_size(const bq_recipe *recipe, const bq_matrix *x, const bq_groups *groups,
                          const bq_quantized *q, int64_t *data_bytes, int64_t *scales_bytes);

/* Quantizes each member as bq_quantize would with options->member + its index. The results lie back
 * to back, each padded with zeros to a multiple of 16 bytes. Spare capacity is left alone, unless
 * groups->zeroes_spare is set. */
bq_status bq_quantize_grouped(const bq_context *context, const bq_recipe *recipe,
                              const bq_matrix *x, const bq_groups *groups,
                              const bq_options *options, const bq_quantized *first,
                              const bq_quantized *second);

/* Decodes each member into its place in x, and leaves the elements past the last one alone. Only
 * the workspace is read from `options`. */
bq_status bq_dequantize_grouped(const bq_context *context, const bq_recipe *recipe,
                                const bq_quantized *q, const bq_groups *groups,
                                const bq_options *options, const bq_matrix *x);

/* ---- Expressions, and the calls that fuse them ---- */

#define BQ_MAX_AXES 6
#define BQ_MAX_INPUTS 8
#define BQ_MAX_SCALARS 16
#define BQ_MAX_INSTRUCTIONS 128

/* Every value is a float32, and every operation rounds once, to nearest. docs/fusion.md defines
 * the last three as sequences of such operations. */
typedef enum bq_opcode {
  BQ_OP_INPUT,    /* an element of inputs[a] */
  BQ_OP_SCALAR,   /* scalars[a] */
  BQ_OP_CONSTANT, /* the float32 whose bits are a */
  /* In the rest, a, b and c are positions of earlier instructions, and stand for their values. */
  BQ_OP_ADD,
  BQ_OP_SUBTRACT,
  BQ_OP_MULTIPLY,
  BQ_OP_DIVIDE,
  BQ_OP_MINIMUM, /* NaN if a or b is; -0 is below +0 */
  BQ_OP_MAXIMUM,
  BQ_OP_LESS, /* 1 or 0; of the comparisons, only BQ_OP_NOT_EQUAL holds for a NaN */
  BQ_OP_LESS_EQUAL,
  BQ_OP_EQUAL,
  BQ_OP_NOT_EQUAL,
  BQ_OP_FMA,   /* a*b + c */
  BQ_OP_WHERE, /* c if a is zero, else b */
  BQ_OP_NEGATE,
  BQ_OP_ABS,
  BQ_OP_TO_BFLOAT16, /* the nearest value of that type */
  BQ_OP_TO_FLOAT16,
  BQ_OP_EXP,
  BQ_OP_TANH,
  BQ_OP_SIGMOID
} bq_opcode;

/* Operands that the opcode does not take are zero. */
typedef struct bq_instruction {
  uint32_t opcode; /* bq_opcode */
  uint32_t a;
  uint32_t b;
  uint32_t c;
} bq_instruction;

/* Strides count elements and are not negative. A stride of 0 broadcasts along its axis. */
typedef struct bq_input {
  const void *data;
  int32_t dtype; /* BQ_FLOAT32, BQ_BFLOAT16 or BQ_FLOAT16 */
  int64_t strides[BQ_MAX_AXES];
} bq_input;

/* A tensor whose elements are the value of the program's last instruction, rounded to `dtype`.
 * NaN results are canonical: 0x7FFFFFFF, or 0x7FFF in 16 bits. Compiled code depends on the program
 * and the dtypes, but not on the scalars. Pass a scalar that lives on the device as an input whose
 * strides are all 0. */
typedef struct bq_expression {
  uint32_t size;
  int32_t dtype;                 /* BQ_FLOAT32, BQ_BFLOAT16 or BQ_FLOAT16 */
  const bq_instruction *program; /* on the host */
  int32_t length;                /* of the program */
  int32_t rank;
  int64_t shape[BQ_MAX_AXES];
  int32_t input_count;
  int32_t scalar_count;
  bq_input inputs[BQ_MAX_INPUTS];
  float scalars[BQ_MAX_SCALARS];
} bq_expression;

/* A strided array of elements of any type. Strides are as in bq_input. */
typedef struct bq_array {
  uint32_t size;
  int32_t element_bytes; /* 1, 2, 4 or 8 */
  const void *data;
  int32_t rank;
  int64_t shape[BQ_MAX_AXES];
  int64_t strides[BQ_MAX_AXES];
} bq_array;

/* Writes a row-major array whose axis i is axis axes[i] of x. `axes` is on the host; null reverses
 * the axes. */
bq_status bq_transpose(const bq_context *context, const bq_array *x, const int32_t axes[],
                       void *out, int64_t out_bytes, const bq_plan *plan);

/* Evaluates x, and writes it as bq_transpose would. */
bq_status bq_transpose_fused(const bq_context *context, const bq_expression *x,
                             const int32_t axes[], void *out, int64_t out_bytes,
                             const bq_plan *plan);

#define BQ_DBIAS_BAND 128
#define BQ_DBIAS_PARTIALS 16

/* What bq_quantize_fused writes besides codes and scales. Either pointer may be null.
 *
 * dbias holds the column sums of x before it is rounded to its dtype, a row of them for each member
 * of a group, whose members must have one width. A matrix or member is cut into bands of 128 rows.
 * In a band, partial sum k adds the rows whose index is k modulo 16. A band's sum adds its 16
 * partial sums, and dbias adds the bands' sums. Each adds in ascending order, starting from +0. */
typedef struct bq_fused_outputs {
  uint32_t size;
  void *result; /* x itself, row-major; elements past a group's last member are left alone */
  int64_t result_bytes;
  float *dbias;
  int64_t dbias_bytes;
} bq_fused_outputs;

/* The workspace of bq_quantize_fused. `groups` may be null, and `with_dbias` is 0 or 1. Only the
 * shapes are read. An ungrouped call needs a workspace only for dbias or to measure an amax. */
bq_status bq_fused_workspace_size(const bq_expression *x, const bq_groups *groups,
                                  int32_t with_dbias, int64_t *bytes);

/* Evaluates x and quantizes it as bq_quantize would, with its leading axes as rows, or as
 * bq_quantize_grouped would if `groups` is not null. `options`, `second` and `outputs` may be null
 * too. A plan may come as `plan` or as options->plan, but two different pointers are refused. */
bq_status bq_quantize_fused(const bq_context *context, const bq_recipe *recipe,
                            const bq_expression *x, const bq_groups *groups,
                            const bq_options *options, const bq_quantized *first,
                            const bq_quantized *second, const bq_fused_outputs *outputs,
                            const bq_plan *plan);

/* These check the same arguments, and compile and load what the call would run, but run nothing.
 * On a GPU a call that was not prepared does that first, and so may block and allocate. A CPU has
 * nothing to compile. */
bq_status bq_prepare_transpose_fused(const bq_context *context, const bq_expression *x,
                                     const int32_t axes[], void *out, int64_t out_bytes,
                                     const bq_plan *plan);
bq_status bq_prepare_quantize_fused(const bq_context *context, const bq_recipe *recipe,
                                    const bq_expression *x, const bq_groups *groups,
                                    const bq_options *options, const bq_quantized *first,
                                    const bq_quantized *second, const bq_fused_outputs *outputs,
                                    const bq_plan *plan);

/* A GPU's kernels are compiled by NVRTC, which is loaded when the disk cache first lacks one. It is
 * the file that BLOCKQUANT_NVRTC names, or else is sought in this directory, in $CUDA_HOME/lib64,
 * on the loader's path and in /usr/local/cuda/lib64. */
bq_status bq_set_nvrtc_directory(const char *directory);

/* ---- Data tiling and integer products (CPU only) ---- */

#define BQ_MAX_TILE_SIZE 32767

/* How `batch` row-major matrices, back to back, correspond to their packed form:
 *
 *   packed[i][j][r][c] = plain[i * tile_rows + r][j * tile_cols + c], or `padding` past its edge
 *
 * A plain 4-bit element is the low nibble of a byte of its own, whose high nibble is ignored, and
 * is written as zero. Packed, they go two to a byte, the even one low, so the tile's last axis
 * must be even. */
typedef struct bq_tiling {
  uint32_t size;
  int32_t bits; /* of an element: 4, 8, 16, 32 or 64 */
  int64_t batch;
  int64_t rows;
  int64_t cols;
  int32_t tile_rows;
  int32_t tile_cols;
  int32_t transpose_inner; /* 1 swaps the axes r and c */
  int32_t transpose_outer; /* 1 swaps the axes i and j */
  uint64_t padding;        /* an element's bit pattern */
} bq_tiling;

/* These give the size of the packed form, and copy to it and from it. */
bq_status bq_packed_size(const bq_tiling *tiling, int64_t *packed_bytes);
bq_status bq_pack(const bq_context *context, const bq_tiling *tiling, const void *plain,
                  void *packed, int64_t packed_bytes);
bq_status bq_unpack(const bq_context *context, const bq_tiling *tiling, const void *packed,
                    int64_t packed_bytes, void *plain);

/* The elements of lhs, then of rhs: signed or unsigned, and their bits. */
typedef enum bq_mmt4d_types { BQ_S16U4, BQ_S16S4, BQ_S16S16, BQ_S8S8, BQ_S8S4 } bq_mmt4d_types;

/* lhs is [batch][m1][k1][m0][k0], rhs [batch][n1][k1][n0][k0], out [batch][m1][n1][m0][n0]. */
typedef struct bq_mmt4d_shape {
  uint32_t size;
  int32_t types; /* bq_mmt4d_types */
  int64_t batch;
  int64_t m1;
  int64_t n1;
  int64_t k1;
  int32_t m0;
  int32_t n0;
  int32_t k0; /* even, if rhs has 4 bits */
} bq_mmt4d_shape;

/* out[m][n][a][b] = acc[m][n][a][b] + the sum over k and c of lhs[m][k][a][c] * rhs[n][k][b][c],
 * modulo 2^32. `acc` is null for zeros, or `out` itself, or another array. */
bq_status bq_mmt4d(const bq_context *context, const bq_mmt4d_shape *shape, const void *lhs,
                   const void *rhs, const int32_t *acc, int32_t *out);

/* The fastest tile on this CPU for an lhs of `rows` rows. n0 and k0 do not depend on `rows`. */
bq_status bq_mmt4d_tile(int32_t types, int64_t rows, int32_t *m0, int32_t *n0, int32_t *k0);

/* ---- The matrix product with 4-bit weights (CPU only) ---- */

#define BQ_INT4_LAYOUT_VERSION 1

/* A matrix whose element is (code - zero) * scale. Here a group is `group_size` neighbours in a row
 * that share a scale and a zero, and a row's last group may be short. `data` holds the codes as
 * bq_pack lays them out in tiles of 32 x 8, and `scales` and `zeros` hold rows x groups floats in
 * tiles of 32 x 1. The layout is the same on every CPU, and is read fastest at multiples of 64
 * bytes. */
typedef struct bq_int4_weights {
  uint32_t size;
  int32_t version;    /* BQ_INT4_LAYOUT_VERSION */
  int64_t rows;       /* the product's outputs, N */
  int64_t cols;       /* its inputs, K */
  int32_t group_size; /* 32, 64, 128 or 256 */
  void *data;
  int64_t data_bytes;
  float *scales;
  float *zeros;
  int64_t scales_bytes; /* of `scales`, and of `zeros` */
} bq_int4_weights;

/* The bytes that the buffers of `weights` need. The buffers' own fields are not read. */
bq_status bq_int4_size(const bq_int4_weights *weights, int64_t *data_bytes, int64_t *scales_bytes);

/* Fills the buffers of `weights` from x, which has its shape. `symmetric` is 0 or 1. */
bq_status bq_quantize_int4(const bq_context *context, const bq_matrix *x, int32_t symmetric,
                           const bq_int4_weights *weights);

/* The same, but each group takes the scale and zero point, of a window around those, that leave the
 * least squared error. `importance` is null, or holds x->cols weights that say what an error costs
 * in each column. A weight that is negative or not finite is refused. */
bq_status bq_quantize_int4_search(const bq_context *context, const bq_matrix *x, int32_t symmetric,
                                  const float *importance, int64_t importance_count,
                                  const bq_int4_weights *weights);

/* Writes the rows x cols floats that `weights` stands for. */
bq_status bq_dequantize_int4(const bq_context *context, const bq_int4_weights *weights, float *out);

/* How activations become 16-bit integers. docs/int4-matmul.md defines both. */
typedef enum bq_int4_recipe { BQ_I16, BQ_I16_IREE } bq_int4_recipe;

/* The workspace for an x of this shape, whatever the weights. Negative if the shape is invalid. */
int64_t bq_matmul_int4_workspace_size(int64_t rows, int64_t cols);

/* out[x->rows][weights->rows] = x times the transpose of the weights. */
bq_status bq_matmul_int4(const bq_context *context, int32_t recipe, const bq_matrix *x,
                         const bq_int4_weights *weights, float *out, void *workspace,
                         int64_t workspace_bytes);

/* ---- Matrix products of block-scaled and int4 weights ---- */

#define BQ_MAX_MATMUL_SIZE 0x40000000 /* 2^30: M, K, and N times the experts */

/* The arithmetic of a product. docs/matmul-numerics.md defines each. A GPU runs only the recipe of
 * its own tensor cores. */
typedef enum bq_matmul_recipe {
  BQ_MATMUL_DEFAULT, /* that of the context's device */
  BQ_MATMUL_SM90,    /* Hopper's and Blackwell's 16-bit tensor cores */
  BQ_MATMUL_SM80,    /* Ampere's and Ada's */
  BQ_MATMUL_I16,
  BQ_MATMUL_I8,
  BQ_MATMUL_SM90_FP8,
  BQ_MATMUL_SM100_MX
} bq_matmul_recipe;

/* The bq_matmul_recipe that BQ_MATMUL_DEFAULT means in this context. Negative if the context has no
 * usable device, and bq_last_error() then says why. */
int32_t bq_default_matmul_recipe(const bq_context *context);

/* Weights in the order that one backend's product reads them. They are a cache, not a format to
 * store: the layout may change with the library's version. */
typedef struct bq_prepacked {
  uint32_t size;
  int32_t backend;         /* bq_backend */
  const bq_recipe *recipe; /* null for int4 weights */
  int32_t group_size;      /* of int4 weights; otherwise 0 */
  int32_t experts;         /* matrices of this shape; 1 for a plain one */
  int64_t rows;            /* of one matrix: the product's outputs, N */
  int64_t cols;            /* its inputs, K, along which the blocks run */
  int32_t hadamard;        /* as in bq_quantized; x must agree */
  uint32_t hadamard_signs;
  void *data; /* aligned to 16 bytes on a GPU, and read fastest from a multiple of 128 */
  int64_t data_bytes;
} bq_prepacked;

/* The bytes that weights->data needs. The buffer's own fields are not read. */
bq_status bq_prepacked_size(const bq_prepacked *weights, int64_t *data_bytes);

/* Fills weights->data from q, in any direction and scale layout. A BQ_ROW q is a rows x cols
 * matrix, and any other was quantized from a cols x rows one. Several experts lie in q as
 * bq_quantize_grouped lays out members of one shape. */
bq_status bq_prepack(const bq_context *context, const bq_quantized *q, const bq_prepacked *weights);

/* The inverse, into any direction and scale layout. */
bq_status bq_unprepack(const bq_context *context, const bq_prepacked *weights,
                       const bq_quantized *q);

/* The same for int4 weights, of which there is one expert. On a GPU, int4->data must be aligned to
 * 8 bytes. */
bq_status bq_prepack_int4(const bq_context *context, const bq_int4_weights *int4,
                          const bq_prepacked *weights);
bq_status bq_unprepack_int4(const bq_context *context, const bq_prepacked *weights,
                            const bq_int4_weights *int4);

typedef enum bq_matmul_kernel {
  BQ_MATMUL_AUTO,
  BQ_MATMUL_MMA,   /* mma.sync, on any card */
  BQ_MATMUL_WGMMA, /* wgmma and TMA, on Hopper */
  BQ_MATMUL_SKINNY /* mma.sync and bulk copies, for few rows on Hopper */
} bq_matmul_kernel;

/* What the two thread blocks of a cluster share. */
typedef enum bq_cluster {
  BQ_CLUSTER_AUTO,
  BQ_CLUSTER_NONE,
  BQ_CLUSTER_SPLIT_K,  /* one tile of the result, of whose segments each takes every other */
  BQ_CLUSTER_MULTICAST /* the loads of x */
} bq_cluster;

/* How a GPU divides a product. As with bq_plan, the planner fills in the fields that are zero, and
 * results never depend on them. docs/matmul.md gives the values that each kernel takes. */
typedef struct bq_matmul_plan {
  uint32_t size;
  int32_t kernel;      /* bq_matmul_kernel */
  int32_t x_rows;      /* of a thread block */
  int32_t weight_rows; /* of a thread block */
  int32_t teams;       /* groups of its warps, which take different segments of K at once */
  int32_t cluster;     /* bq_cluster */
} bq_matmul_plan;

/* out = x times the transpose of the weights, plus the bias. */
typedef struct bq_matmul_args {
  uint32_t size;
  int32_t recipe; /* bq_matmul_recipe */
  /* x is out->rows x weights->cols. It is either floats, or else quantized by x_recipe, with its
   * directions meaning what they do in bq_prepack. */
  const bq_matrix *x;
  const bq_recipe *x_recipe;
  const bq_quantized *x_quantized;
  const bq_prepacked *weights;
  const bq_matrix *bias; /* null, one row, or one for each expert */
  const bq_matrix *out;
  /* If not null, this has a count for each expert, which meets the next that many rows of x. Rows
   * past the last give zeros. A GPU cannot refuse counts that are negative or exceed x, so there
   * they make all of `out` NaN. */
  const void *group_rows;
  int32_t group_rows_dtype; /* BQ_INT32 or BQ_INT64 */
  int32_t cumulative;       /* 1 if group_rows holds each member's end rather than its count */
  void *workspace;          /* at any address; its contents do not matter before or after */
  int64_t workspace_bytes;
  const bq_matmul_plan *plan; /* or null */
  bq_matmul_plan *planned;    /* if not null, gets the plan of a call whose context has a card */
} bq_matmul_args;

/* The workspace of this call, whose own workspace fields are not read. A GPU needs none for a
 * bfloat16 or float16 x whose address and pitch are multiples of 16 bytes. Negative if the
 * operands are invalid or do not agree. */
int64_t bq_matmul_workspace_size(const bq_context *context, const bq_matmul_args *args);

bq_status bq_matmul(const bq_context *context, const bq_matmul_args *args);

#ifdef __GNUC__
#pragma GCC visibility pop
#endif
#ifdef __cplusplus
}
#endif

#endif
