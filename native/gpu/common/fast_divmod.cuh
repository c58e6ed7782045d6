// Division of 64-bit indices by a number that is fixed for a launch, as a multiplication.
#pragma once

#include "gpu/common/ptx.cuh"

namespace bq {

class FastDivmod {
 public:
  struct Result {
    int64_t quotient, remainder;
  };

  FastDivmod() = default;
  explicit FastDivmod(int64_t divisor)
      : divisor_(divisor ? divisor : 1), inverse_(UINT64_MAX / divisor_) {}

  // The inverse is rounded down, so the estimate is right or one too small.
  BQ_DEVICE Result operator()(int64_t index) const {
    const int64_t estimate = __umul64hi(index, inverse_);
    const int64_t remainder = index - estimate * divisor_;
    if (remainder >= divisor_) return {estimate + 1, remainder - divisor_};
    return {estimate, remainder};
  }

 private:
  int64_t divisor_;
  uint64_t inverse_;
};

}  // namespace bq
