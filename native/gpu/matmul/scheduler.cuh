// Numbers the work of a product. An item is some rows of x by one panel of their expert's weights.
//
// Each warp works the items out for itself from the row counts in device memory, so experts need
// no set-up launch and no workspace. All lanes must call together, and get the same answer.
#pragma once

#include "gpu/common/math.cuh"
#include "gpu/matmul/product.h"
#include "gpu/matmul/ptx.cuh"

namespace bq {

struct WorkItem {
  int32_t expert;
  int32_t panel;
  int32_t first_row;  // of x
  int32_t rows;
};

template <int kXRows>
class ProductScheduler {
 public:
  int32_t live_rows;  // of x; those past them belong to no member
  bool refused;       // whether a row count is negative, or their sum exceeds x

  BQ_DEVICE explicit ProductScheduler(const Product &product) {
    int64_t rows = product.m;
    x_tiles_ = tiles_of(product.m);
    refused = false;
    if (product.is_grouped) {
      await_previous_launch();
      rows = x_tiles_ = 0;
#pragma unroll 4
      for (int32_t first = 0; first < product.experts; first += 32) {
        const int32_t count = member_rows(product, first + threadIdx.x % 32);
        // Summing 16 bits at a time cannot overflow.
        rows += __reduce_add_sync(kFullMask, count & 0xFFFF) +
                (int64_t{__reduce_add_sync(kFullMask, count >> 16)} << 16);
        x_tiles_ += __reduce_add_sync(kFullMask, tiles_of(count));
      }
      refused = rows > product.m;
    }
    live_rows = refused ? 0 : rows;
    if (refused) x_tiles_ = 0;
  }

  // Returns false past the last item. `index` must not decrease from call to call.
  BQ_DEVICE bool find(const Product &product, uint32_t index, WorkItem &item) {
    if (index >= x_tiles_ * product.panels) return false;
    if (product.is_grouped) {
      item.panel = index % product.panels;
      find_member(product, index / product.panels, item);
      return true;
    }
    if (x_tiles_ == 1) {
      item = {0, int32_t(index), 0, product.m};
      return true;
    }
    // Every tile of x meets one band of panels before the next band starts, so that the band's
    // weights stay in L2.
    const uint32_t band = index / x_tiles_ / kBandPanels, first_panel = band * kBandPanels;
    const uint32_t width = min(kBandPanels, product.panels - first_panel);
    const uint32_t place = index - first_panel * x_tiles_;
    item.expert = 0;
    item.panel = first_panel + place % width;
    item.first_row = place / width * kXRows;
    item.rows = min(kXRows, product.m - item.first_row);
    return true;
  }

 private:
  static constexpr uint32_t kBandPanels = 16;

  BQ_DEVICE static uint32_t tiles_of(uint32_t rows) { return (rows + kXRows - 1) / kXRows; }

  // A count that is negative or too large comes back as one more than x has.
  BQ_DEVICE static int32_t member_rows(const Product &product, int32_t member) {
    if (member >= product.experts) return 0;
    const auto entry = [&](int32_t index) -> int64_t {
      if (product.group_rows_dtype == BQ_INT64)
        return static_cast<const int64_t *>(product.group_rows)[index];
      return static_cast<const int32_t *>(product.group_rows)[index];
    };
    const int64_t end = entry(member), start = product.cumulative && member ? entry(member - 1) : 0;
    return start < 0 || end < start || end > product.m ? product.m + 1 : end - start;
  }

  BQ_DEVICE static uint32_t inclusive_scan(uint32_t value) {
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const uint32_t below = __shfl_up_sync(kFullMask, value, distance);
      if (threadIdx.x % 32 >= distance) value += below;
    }
    return value;
  }

  // Moves a window of 32 members, one for each lane, forward until it holds this tile of x.
  BQ_DEVICE void find_member(const Product &product, uint32_t x_tile, WorkItem &item) {
    uint32_t later;
    while (!(later = __ballot_sync(kFullMask, x_tile < end_tile_))) {
      window_ += 32;
      rows_ = member_rows(product, window_ + threadIdx.x % 32);
      end_tile_ = __shfl_sync(kFullMask, end_tile_, 31) + inclusive_scan(tiles_of(rows_));
      end_row_ = __shfl_sync(kFullMask, end_row_, 31) + inclusive_scan(rows_);
    }
    const int lane = __ffs(later) - 1;
    const uint32_t first_row = end_row_ - rows_ + (x_tile - (end_tile_ - tiles_of(rows_))) * kXRows;
    item.expert = window_ + lane;
    item.first_row = __shfl_sync(kFullMask, first_row, lane);
    item.rows = min(kXRows, __shfl_sync(kFullMask, end_row_ - first_row, lane));
  }

  uint32_t x_tiles_;
  int32_t window_ = -32;                            // the first member in it
  uint32_t rows_ = 0, end_tile_ = 0, end_row_ = 0;  // of this lane's member
};

}  // namespace bq
