// The factor of each E4M3 scale under one tensor scale, in shared memory. Looking one up is a
// fraction of the instructions of its reciprocal.
#pragma once

#include "gpu/common/math.cuh"

namespace bq {

class FactorTable {
 public:
  // One whole warp fills the table.
  BQ_DEVICE void fill(const bq_recipe &recipe, bq_tensor_scale tensor) {
#pragma unroll
    for (int first = 0; first < kCodes; first += 32) {
      const uint32_t code = first + threadIdx.x % 32;
      factors_[code] = bq_two_level_factor(&recipe, tensor, BQ_CHOSEN_SCALE_VALUE(code));
    }
  }

  // Returns the scale with its factor from the table, so that the compiler drops the computed one.
  BQ_DEVICE bq_block_scale operator()(bq_block_scale scale) const {
    return {scale.stored, factors_[scale.stored]};
  }

 private:
  static constexpr int kCodes = 128;
  float factors_[kCodes];
};

}  // namespace bq
