// The parts of a producer-consumer pipeline through shared memory: a ring of buffers with a pair of
// mbarriers for each, and the swizzle in which TMA lays a box out.
#pragma once

#include "gpu/common/ptx.cuh"

namespace bq {

// TMA's widest swizzle repeats every 8 rows of 128 bytes, so swizzled buffers are aligned to that.
constexpr int kSwizzlePeriod = 1024;

constexpr __host__ __device__ int align_up_1024(int bytes) {
  return (bytes + kSwizzlePeriod - 1) & -kSwizzlePeriod;
}

// The shared-memory address at which the CTA's dynamic shared memory starts.
BQ_DEVICE uint32_t dynamic_shared_start() {
  extern __shared__ __align__(kSwizzlePeriod) uint8_t dynamic_shared[];
  return ptx::cvta_to_shared(dynamic_shared);
}

// Applies TMA's swizzle for rows of `pitch` bytes (32, 64 or 128): it XORs the index of a 16-byte
// chunk with the address's bits from 7 up. It is its own inverse.
BQ_DEVICE uint32_t swizzle(uint32_t address, uint32_t pitch) {
  return address ^ (address >> 3 & (pitch - 16));
}

// The barriers of a ring of up to kMax buffers. A producer waits on `empty` with the cursor's
// parity flipped, which passes at once on the first lap, and arrives on `full`. A consumer waits on
// `full` with the cursor's parity, and arrives on `empty`.
template <int kMax>
struct RingBarriers {
  uint64_t full[kMax];
  uint64_t empty[kMax];

  // The whole CTA calls this, and must synchronize before it uses a barrier.
  BQ_DEVICE void init(int producer_arrivals, int consumer_arrivals) {
    if (threadIdx.x >= kMax) return;
    ptx::mbarrier_init(&full[threadIdx.x], producer_arrivals);
    ptx::mbarrier_init(&empty[threadIdx.x], consumer_arrivals);
  }
};

// A thread's position in a ring: the buffer, and the parity of the lap.
struct RingCursor {
  int index = 0;
  uint32_t parity = 0;

  BQ_DEVICE void advance(int size) {
    if (++index == size) {
      index = 0;
      parity ^= 1;
    }
  }
};

}  // namespace bq
