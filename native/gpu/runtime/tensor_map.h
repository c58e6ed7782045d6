// Tensor maps, which describe an array in global memory to TMA.
//
// A planner must first check TMA's limits: the address and pitches are multiples of 16, a pitch is
// below 2^40, and no axis is empty. A map that the driver refuses is a BQ_DEVICE_ERROR.
#pragma once

#include <cuda.h>

#include "gpu/runtime/device.h"

namespace bq {

// Describes a row-major matrix that moves in boxes of `box_rows` by `box_bytes`. In shared memory a
// box has the swizzle of its width, which is 32, 64 or 128 bytes. Loads past an edge give zeros.
bq_status make_tensor_map(CUtensorMap *map, const void *data, int element_bytes, int64_t rows,
                          int64_t cols, int64_t pitch, int box_rows, int box_bytes);

// Describes rows of `pitch` bytes, in units of eight, whose boxes lie in shared memory as they are.
// A box's row is a multiple of 16 bytes, up to 2048.
bq_status make_unswizzled_tensor_map(CUtensorMap *map, const void *data, int64_t rows,
                                     int64_t pitch, int box_rows, int box_bytes);

// Describes five axes, innermost first, that move in boxes of `box_rows` by 128 bytes. The pitches
// are in bytes, so `pitches[0]` is the element's size.
bq_status make_tensor_map_5d(CUtensorMap *map, const void *data, const int64_t (&sizes)[5],
                             const int64_t (&pitches)[5], int box_rows);

}  // namespace bq
