// The CUDA kernel table, and the sequence of launches behind each row.
#include "core/groups.h"
#include "gpu/casts/launchers.h"
#include "gpu/plan/plan.h"

namespace bq {
namespace {

const bq_cast_job &job_of(const void *job) { return *static_cast<const bq_cast_job *>(job); }

bq_status check_pitch(const bq_cast_job &job) {
  const int element_bytes = bq_dtype_bytes(job.x.dtype);
  BQ_REQUIRE(job.x.pitch % element_bytes == 0,
             "x->pitch is %lld; on a GPU it must be a multiple of %d",
             static_cast<long long>(job.x.pitch), element_bytes);
  return BQ_OK;
}

bq_status clear(const bq_context &context, float *amaxes, int count) {
  return check_cuda(cudaMemsetAsync(amaxes, 0, count * sizeof(float), stream_of(context)),
                    "clearing an amax");
}

// Checks the caller's plan, if there is one, against the call and this row's kernel.
bq_status check_plan(const bq_context &context, const bq_cast_job &job, bq_plan_kernel kernel) {
  if (!job.options.plan) return BQ_OK;
  const bq_card described = describe_card(context.device);
  bq_resolved_plan resolved;
  BQ_TRY(bq_plan_quantize(&described, &job, job.options.plan, &resolved));
  BQ_REQUIRE(resolved.plan.kernel == kernel, "the plan's kernel is not %s, which is forced",
             context.kernel);
  return BQ_OK;
}

// The set-up launch of a group, and the amax pass of a recipe that needs one.
bq_status prepare(const bq_context &context, const bq_cast_job &job, TileMode mode) {
  BQ_TRY(check_pitch(job));
  float *targets[2];
  BQ_TRY(set_up_cast(context, job, targets));
  if (!targets[0] && !targets[1]) return BQ_OK;
  return bq_amax_needs_tiles(&job) ? amax_tiles(context, job, mode, targets[0], targets[1])
                                   : amax_rows(context, job, targets[0], targets[1]);
}

bool is_plain_rows(const void *job) { return bq_fits_row_kernel(&job_of(job)); }

bool is_planned_for_rows(const void *job) { return !bq_asks_for_tiles(job_of(job).options.plan); }

bq_status run_quantize_rows(const bq_kernel *, const bq_context *context, const void *job) {
  BQ_TRY(check_plan(*context, job_of(job), BQ_PLAN_ROWS));
  BQ_TRY(prepare(*context, job_of(job), TileMode::kPersistentTma));
  return quantize_rows(*context, job_of(job));
}

template <TileMode kMode>
bq_status run_quantize_tiles(const bq_kernel *, const bq_context *context, const void *job) {
  BQ_TRY(check_plan(*context, job_of(job), BQ_PLAN_TILES));
  BQ_TRY(prepare(*context, job_of(job), kMode));
  return quantize_tiles(*context, job_of(job), kMode);
}

bool is_untransformed(const void *job) { return !job_of(job).quantized[0].hadamard; }

template <bool kThroughTiles>
bq_status run_amax(const bq_kernel *, const bq_context *context, const void *pointer) {
  const bq_cast_job &job = job_of(pointer);
  BQ_TRY(check_pitch(job));
  BQ_TRY(clear(*context, job.amax, 1));
  return kThroughTiles ? amax_tiles(*context, job, TileMode::kPersistentTma, job.amax, nullptr)
                       : amax_rows(*context, job, job.amax, nullptr);
}

bool is_aligned_rows(const void *job) { return can_dequantize_rows(job_of(job)); }

bq_status run_dequantize_rows(const bq_kernel *, const bq_context *context, const void *job) {
  return dequantize_rows(*context, job_of(job));
}

bool is_aligned_columns(const void *job) { return can_dequantize_columns(job_of(job)); }

bq_status run_dequantize_columns(const bq_kernel *, const bq_context *context, const void *job) {
  return dequantize_columns(*context, job_of(job));
}

bq_status run_dequantize_tiles(const bq_kernel *, const bq_context *context, const void *job) {
  BQ_TRY(check_pitch(job_of(job)));
  if (job_of(job).grouped) BQ_TRY(set_up_group(*context, job_of(job)));
  return dequantize_tiles(*context, job_of(job));
}

bq_status run_convert_scales(const bq_kernel *, const bq_context *context, const void *job) {
  return convert_scales(*context, job_of(job));
}

constexpr bq_kernel row(const char *name, const char *op, uint32_t needs,
                        decltype(bq_kernel::run) run, const char *limits = nullptr,
                        bool (*accepts)(const void *) = nullptr,
                        bool (*prefers)(const void *) = nullptr) {
  return {name, op, needs, run, nullptr, limits, accepts, prefers};
}

// A row that the scheduler serves. Unless the call has a plan, it starts from this one.
template <class Job, bq_status (*kRun)(const bq_context &, const Job &, const bq_plan *)>
constexpr bq_kernel planned_row(const char *name, const char *op, const bq_plan *start) {
  const auto run = [](const bq_kernel *kernel, const bq_context *context, const void *pointer) {
    const Job &job = *static_cast<const Job *>(pointer);
    return kRun(*context, job, job.plan ? job.plan : static_cast<const bq_plan *>(kernel->detail));
  };
  return {name, op, 0, run, start, nullptr, nullptr, nullptr};
}

constexpr auto transpose_row = planned_row<bq_transpose_job, transpose>;
constexpr auto fused_row = planned_row<bq_fused_job, quantize_fused>;

constexpr bq_plan plan_of(bq_plan_kernel kernel, bq_switch tma = BQ_SWITCH_AUTO) {
  return {sizeof(bq_plan), kernel, 0, 0, 0, 0, 0, tma, tma};
}

constexpr bq_plan kTiles = plan_of(BQ_PLAN_TILES), kGather = plan_of(BQ_PLAN_GATHER);
constexpr bq_plan kTilesWithoutTma = plan_of(BQ_PLAN_TILES, BQ_SWITCH_OFF);

constexpr bq_kernel rows[] = {
    row("quantize_cuda_rows", "quantize", 0, run_quantize_rows,
        "the row direction of one matrix, in blocks that are not square", is_plain_rows,
        is_planned_for_rows),
    row("quantize_cuda_tiles_tma", "quantize", kNeedsTma,
        run_quantize_tiles<TileMode::kPersistentTma>),
    row("quantize_cuda_tiles", "quantize", 0, run_quantize_tiles<TileMode::kPersistent>),
    row("quantize_cuda_block_per_tile", "quantize", 0, run_quantize_tiles<TileMode::kBlockPerTile>),
    row("amax_cuda_rows", "amax", 0, run_amax<false>, "values with no Hadamard transform",
        is_untransformed),
    row("amax_cuda_tiles", "amax", 0, run_amax<true>),
    row("dequantize_cuda_rows", "dequantize", 0, run_dequantize_rows,
        "aligned, untransformed rows of a multiple of 8 elements", is_aligned_rows),
    row("dequantize_cuda_columns", "dequantize", 0, run_dequantize_columns,
        "aligned, untransformed columns of one matrix, whose sides are multiples of 8 below four "
        "million",
        is_aligned_columns),
    row("dequantize_cuda_tiles", "dequantize", 0, run_dequantize_tiles),
    row("convert_scales_cuda", "convert_scales", 0, run_convert_scales),
    transpose_row("transpose_cuda", "transpose", nullptr),
    transpose_row("transpose_cuda_tiles", "transpose", &kTiles),
    transpose_row("transpose_cuda_tiles_no_tma", "transpose", &kTilesWithoutTma),
    transpose_row("transpose_cuda_gather", "transpose", &kGather),
    transpose_row("transpose_fused_cuda", "transpose_fused", nullptr),
    transpose_row("transpose_fused_cuda_tiles_no_tma", "transpose_fused", &kTilesWithoutTma),
    fused_row("quantize_fused_cuda", "quantize_fused", nullptr),
    fused_row("quantize_fused_cuda_tiles_no_tma", "quantize_fused", &kTilesWithoutTma),
};

}  // namespace

bq_status set_up_cast(const bq_context &context, const bq_cast_job &job, float *(&targets)[2]) {
  for (int output = 0; output < 2; output++)
    targets[output] = bq_needs_amax(&job, output) ? bq_measured_amax(&job, 0, output) : nullptr;
  if (job.grouped) return set_up_group(context, job);
  return targets[0] || targets[1] ? clear(context, bq_measured_amax(&job, 0, 0), 2) : BQ_OK;
}

}  // namespace bq

const bq_kernel_table bq_cuda_table = {bq::rows, BQ_COUNT(bq::rows), bq::unsupported_reason,
                                       bq::call_on_device};
