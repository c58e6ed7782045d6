// The shared arithmetic, one lane per thread, with conversion instructions where the card has them.
#pragma once

#include "gpu/common/ptx.cuh"
#include "math/scalar_lanes.h"

#ifdef BQ_HAS_FP8_CONVERSION
#define BQ_ROUND_SCALE(wanted) bq::ptx::cvt_e4m3(wanted)
#define BQ_SCALE_VALUE(code) bq::ptx::cvt_f32_e4m3(code)
#endif
#ifdef __CUDA_ARCH__
#define BQ_RECIPROCAL(value) bq::ptx::rcp_rn(value)
#endif
#ifdef BQ_HAS_MX_CONVERSION
#define BQ_CEIL_TO_E8M0(value) bq::ptx::cvt_rp_ue8m0(value)
#endif

namespace bq {

// Returns the E2M1 value nearest to a magnitude below 7, ties to even, by multiply-adds alone,
// since comparisons run at half their rate. The magnitude and the result are in units of `unit`.
//
// Times 2^19, a^2 + 12.375 has a last bit worth 1/2 below a = 1.9, 1 below 4.43 and 2 beyond, and
// around both changes either step gives the same value. So taking a from it rounds a to the grid.
// At a tie the bias is exact and even, so the tie goes to even.
BQ_DEVICE float nearest_e2m1(float a, float unit = 1.0f) {
  const float bias = __fmaf_rn(a, a, 12.375f * unit * unit), gain = 0x1p19f / unit;
  return __fmaf_rn(bias, gain, -__fmaf_rn(bias, gain, -a));
}

}  // namespace bq
#ifdef __CUDA_ARCH__
#define BQ_NEAREST_E2M1 bq::nearest_e2m1
#endif

#include "core/groups.h"
#include "math/candidates.h"
#include "math/hadamard.h"
#include "math/philox.h"
#include "math/tensor_scale.h"

namespace bq {

constexpr uint32_t kFullMask = 0xFFFFFFFF;

// Carries a value in a type, so that a generic lambda can use a run-time choice as a constant.
template <int kValue>
struct Constant {
  static constexpr int value = kValue;
};

// Calls visit(Constant<element>). A constant argument leaves only its own case.
#pragma nv_exec_check_disable
template <class Visit>
__host__ __device__ __forceinline__ void with_element(int32_t element, Visit visit) {
#define BQ_VISIT(name, ...) \
  if (element == name) return visit(Constant<name>());
  BQ_FORMATS(BQ_VISIT)
#undef BQ_VISIT
}

template <class Visit>
auto with_dtype(int32_t dtype, Visit visit) {
  if (dtype == BQ_BFLOAT16) return visit(Constant<BQ_BFLOAT16>());
  return dtype == BQ_FLOAT16 ? visit(Constant<BQ_FLOAT16>()) : visit(Constant<BQ_FLOAT32>());
}

}  // namespace bq
