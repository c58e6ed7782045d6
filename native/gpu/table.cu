// The CUDA kernel table. Within an op, the fastest row comes first.
#include "core/ops.h"
#include "gpu/casts/launchers.h"
#include "gpu/fusion/launchers.h"
#include "gpu/matmul/launchers.h"

namespace bq {
namespace {

constexpr bq_kernel row(const char *name, const bq_op &op, uint32_t needs,
                        decltype(bq_kernel::run) run, const char *limits = nullptr,
                        decltype(bq_kernel::accepts) accepts = nullptr,
                        decltype(bq_kernel::prefers) prefers = nullptr,
                        const void *detail = nullptr) {
  return {name, &op, needs, run, detail, limits, accepts, prefers};
}

// The rows of quantize all launch what the plan says. Forcing one changes the plan.
constexpr bq_forced_plan kRows = {BQ_PLAN_ROWS, true}, kTiles = {BQ_PLAN_TILES, true},
                         kTilesWithoutTma = {BQ_PLAN_TILES, false},
                         kDirect = {BQ_PLAN_DIRECT, true}, kResident = {BQ_PLAN_RESIDENT, true};

// Likewise for matmul.
constexpr bq_matmul_kernel kWgmma = BQ_MATMUL_WGMMA, kMma = BQ_MATMUL_MMA,
                           kSkinny = BQ_MATMUL_SKINNY;

constexpr bq_kernel rows[] = {
    row("quantize_cuda_resident", bq_op_quantize, 0, run_quantize, BQ_RESIDENT_LIMITS,
        bq_fits_resident_kernel, is_planned<BQ_PLAN_RESIDENT>, &kResident),
    row("quantize_cuda_rows", bq_op_quantize, 0, run_quantize,
        "the row direction of one matrix, in blocks that are not square", fits_row_kernel,
        is_planned<BQ_PLAN_ROWS>, &kRows),
    row("quantize_cuda_direct", bq_op_quantize, 0, run_quantize, BQ_DIRECT_LIMITS,
        bq_fits_direct_kernel, is_planned<BQ_PLAN_DIRECT>, &kDirect),
    row("quantize_cuda_tiles_tma", bq_op_quantize, kNeedsTma, run_quantize, nullptr, nullptr,
        nullptr, &kTiles),
    row("quantize_cuda_tiles", bq_op_quantize, 0, run_quantize, nullptr, nullptr, nullptr,
        &kTilesWithoutTma),
    row("amax_cuda_rows", bq_op_amax, 0, run_amax_rows, "values with no Hadamard transform",
        is_untransformed),
    row("amax_cuda_tiles", bq_op_amax, 0, run_amax_tiles),
    row("dequantize_cuda_rows", bq_op_dequantize, 0, run_dequantize_rows,
        "aligned, untransformed rows of a multiple of 8 elements", can_dequantize_rows),
    row("dequantize_cuda_columns", bq_op_dequantize, 0, run_dequantize_columns,
        "aligned, untransformed columns of one matrix, whose sides are multiples of 8 below four "
        "million, with at most one tensor scale",
        can_dequantize_columns),
    row("dequantize_cuda_tiles", bq_op_dequantize, 0, run_dequantize_tiles),
    row("fake_quantize_cuda", bq_op_fake_quantize, 0, run_fake_quantize),
    row("convert_scales_cuda", bq_op_convert_scales, 0, run_convert_scales),
    row("transpose_cuda", bq_op_transpose, 0, run_transpose),
    row("transpose_fused_cuda", bq_op_transpose_fused, 0, run_transpose),
    row("quantize_fused_cuda", bq_op_quantize_fused, 0, run_quantize_fused),
    row("prepack_cuda", bq_op_prepack, 0, run_prepack),
    row("unprepack_cuda", bq_op_unprepack, 0, run_unprepack),
    row("matmul_cuda_skinny", bq_op_matmul, kNeedsHopper, run_matmul, BQ_SKINNY_LIMITS,
        bq_fits_skinny_kernel, is_planned_for<BQ_MATMUL_SKINNY>, &kSkinny),
    row("matmul_cuda_wgmma", bq_op_matmul, kNeedsHopper, run_matmul, "weights that are not empty",
        has_weights, is_planned_for<BQ_MATMUL_WGMMA>, &kWgmma),
    row("matmul_cuda_mma", bq_op_matmul, 0, run_matmul, nullptr, nullptr, nullptr, &kMma),
};

}  // namespace
}  // namespace bq

const bq_kernel_table bq_cuda_table = {bq::rows, BQ_COUNT(bq::rows), bq::unsupported_reason,
                                       bq::describe_card, bq::run_on_device};
