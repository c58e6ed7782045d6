// Spreads a matrix of items over threads without a division: a thread takes the same item of
// a few consecutive lines, and a thread block takes a power of two of items across.
#pragma once

#include "core/geometry.h"
#include "gpu/common/ptx.cuh"
#include "gpu/plan/config.h"

#ifndef __CUDACC_RTC__
#include "gpu/runtime/launch.h"
#endif

namespace bq {

class RowGrid {
 public:
#ifndef __CUDACC_RTC__
  // Keeps each aligned set of `lanes_together` items, a power of two, in neighbouring lanes.
  RowGrid(int64_t lines, int64_t items, int lines_each, int lanes_together = 1) {
    // Choose the widest CTA that leaves few threads idle at the end of a line.
    const auto idle = [&] { return bq_round_up(items, 1 << shift_) - items; };
    shift_ = __builtin_ctz(BQ_ROW_THREADS);
    while (1 << shift_ > lanes_together && idle() > items / 16 && (shift_ > 3 || idle() >= items))
      shift_--;
    across_ = bq_max(bq_ceil_div(items, 1 << shift_), 1);
    down_ = items ? bq_max(bq_ceil_div(lines, lines_each * (BQ_ROW_THREADS >> shift_)), 1) : 1;
  }
#endif

  // These give the thread's item and its first line. Either may lie past the matrix.
  BQ_DEVICE int64_t item() const {
    return (int64_t{blockIdx.x} << shift_) + (threadIdx.x & ((1 << shift_) - 1));
  }
  BQ_DEVICE int64_t first_line(int lines_each) const {
    const uint32_t down = blockIdx.z * gridDim.y + blockIdx.y;
    return (uint64_t{down} * (BQ_ROW_THREADS >> shift_) + (threadIdx.x >> shift_)) * lines_each;
  }

#ifndef __CUDACC_RTC__
  template <class Kernel, class Arguments>
  bq_status launch(Kernel kernel, const bq_context &context, const Arguments &arguments) const {
    constexpr int64_t kMaxDown = 65535;  // in each of y and z
    const int64_t layers = bq_ceil_div(down_, kMaxDown);
    BQ_REQUIRE(across_ <= INT32_MAX && layers <= kMaxDown,
               "the matrix is too large for one launch");
    const dim3 grid(across_, bq_ceil_div(down_, layers), layers);
    return bq::launch(kernel, context, grid, BQ_ROW_THREADS, arguments);
  }
#endif

 private:
  int shift_;
  int64_t across_, down_;
};

// Returns the distance from one line's scale to the next line's. It holds within the lines of one
// thread, whose number divides 8.
inline int64_t scale_step(const bq_geometry &g) {
  return g.scale_line_shift ? 0 : bq_scale_index(&g, 1, 0);
}

}  // namespace bq
