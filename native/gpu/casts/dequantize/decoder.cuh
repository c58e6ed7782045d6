// What the dequantize kernels share.
#pragma once

#include "gpu/casts/launchers.h"
#include "gpu/common/fragment.cuh"

namespace bq {

BQ_DEVICE uint32_t load_scale(const bq_recipe &recipe, const void *scales, int64_t index) {
  if (bq_scale_bytes(&recipe) == 4) return __ldg(static_cast<const uint32_t *>(scales) + index);
  return __ldg(static_cast<const uint8_t *>(scales) + index);
}

// Loads up to 8 bytes in the largest pieces that divide their number, which must be a constant.
BQ_DEVICE uint64_t load_bytes(const uint8_t *source, int bytes) {
  if (bytes == 8) return __ldg(reinterpret_cast<const unsigned long long *>(source));
  if (bytes == 4) return __ldg(reinterpret_cast<const uint32_t *>(source));
  const int piece = bytes % 2 ? 1 : 2;
  uint64_t all = 0;
#pragma unroll
  for (int at = 0; at < bytes; at += piece) {
    const uint64_t part =
        piece == 1 ? __ldg(source + at) : __ldg(reinterpret_cast<const uint16_t *>(source + at));
    all |= part << 8 * at;
  }
  return all;
}

BQ_DEVICE uint32_t code_at(uint64_t codes, int index, int bits) {
  return codes >> index * bits & ((1u << bits) - 1);
}

// Rounds the values that make 16 bytes of output, and writes them.
template <int kDtype>
BQ_DEVICE void store_values(char *target, const float *values) {
  const auto word = [&](int index) { return Fragment<kDtype>::word_of(values, index); };
  *reinterpret_cast<uint4 *>(target) = {word(0), word(1), word(2), word(3)};
}

// Whether the job is one matrix with no transform, whose codes can be read 8 at a time and whose
// rows can be written in aligned chunks.
inline bool is_vectorizable(const bq_cast_job &job) {
  const bq_quantized &q = job.quantized[0];
  return !job.grouped && !q.hadamard && job.x.cols % 8 == 0 && is_aligned(q.data, 0, 8) &&
         is_aligned(job.x.data, job.x.pitch, 16);
}

}  // namespace bq
