// The factor of each E4M3 scale under one tensor scale, in shared memory. Looking one up is a
// fraction of the instructions of its reciprocal.
#pragma once

#include "gpu/common/math.cuh"

namespace bq {

class FactorTable {
 public:
  // This many lanes fill the table together, 16 or 32, of which the caller is one.
  BQ_DEVICE void fill(const bq_recipe &recipe, bq_tensor_scale tensor, uint32_t lane,
                      uint32_t lanes) {
#pragma unroll 1
    for (uint32_t first = 4 * lane; first < kCodes; first += 4 * lanes) {
#pragma unroll
      for (int i = 0; i < 4; i++)
        factors_[first + i] =
            bq_two_level_factor(&recipe, tensor, BQ_CHOSEN_SCALE_VALUE(first + i));
    }
  }

  // Returns the scale with its factor from the table, so that the compiler drops the computed one.
  BQ_DEVICE bq_block_scale operator()(bq_block_scale scale) const {
    return {scale.stored, factors_[scale.stored]};
  }

 private:
  static constexpr int kCodes = 128;
  alignas(16) float factors_[kCodes];
};

}  // namespace bq
