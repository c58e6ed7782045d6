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
