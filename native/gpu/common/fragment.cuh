// A fragment is one run of 16 input elements in a thread's registers, packed as in memory.
#pragma once

#include "gpu/common/math.cuh"

namespace bq {

// Stands in for the Prologue in a kernel that is not fused, and so loads x itself.
struct NoPrologue {
  static constexpr bool kIsFused = false;
  static constexpr int kTmaInputs = 1;  // matrices that the tile kernel loads ahead
  struct Loaded {};
};

template <int kDtype>
struct Fragment {
  static constexpr int kElementBytes = kDtype == BQ_FLOAT32 ? 4 : 2;
  static constexpr int kWords = BQ_RUN * kElementBytes / 4;
  static constexpr int kChunks = kWords / 4;  // of 16 bytes

  uint32_t words[kWords];

  BQ_DEVICE void set_chunk(int index, uint4 chunk) {
    words[4 * index] = chunk.x;
    words[4 * index + 1] = chunk.y;
    words[4 * index + 2] = chunk.z;
    words[4 * index + 3] = chunk.w;
  }

  // Loads `count` elements, and zeroes the rest. `aligned` promises an address that is a multiple
  // of 16.
  BQ_DEVICE void load(const char *source, int count, bool aligned) {
    if (aligned && count == BQ_RUN) {
#pragma unroll
      for (int i = 0; i < kChunks; i++)
        set_chunk(i, __ldg(reinterpret_cast<const uint4 *>(source) + i));
    } else {
#pragma unroll
      for (int i = 0; i < kWords; i++) words[i] = load_word(source, i, count);
    }
  }

  // Loads word `index` of a row of `count` elements that are aligned only to their own size.
  static BQ_DEVICE uint32_t load_word(const char *source, int index, int count) {
    if constexpr (kElementBytes == 4) {
      return index < count ? __ldg(reinterpret_cast<const uint32_t *>(source) + index) : 0;
    } else {
      const auto *halves = reinterpret_cast<const uint16_t *>(source) + 2 * index;
      const uint32_t low = 2 * index < count ? __ldg(halves) : 0;
      const uint32_t high = 2 * index + 1 < count ? __ldg(halves + 1) : 0;
      return low | high << 16;
    }
  }

  static BQ_DEVICE float element_of(uint32_t word, int half) {
    if constexpr (kDtype == BQ_FLOAT32) return __uint_as_float(word);
    if constexpr (kDtype == BQ_FLOAT16) return ptx::cvt_f32_f16(half ? word >> 16 : word);
    return __uint_as_float(half ? word & 0xFFFF0000 : word << 16);
  }

  // Rounds `values` to this dtype, and returns word `index` of the result.
  static BQ_DEVICE uint32_t word_of(const float *values, int index) {
    if constexpr (kDtype == BQ_FLOAT32) return __float_as_uint(values[index]);
    if constexpr (kDtype == BQ_FLOAT16)
      return ptx::cvt_f16x2(values[2 * index], values[2 * index + 1]);
    return ptx::cvt_bf16x2(values[2 * index], values[2 * index + 1]);
  }

  BQ_DEVICE void widen(float (&values)[BQ_RUN]) const {
#pragma unroll
    for (int i = 0; i < BQ_RUN; i++) values[i] = element_of(words[i * kWords / BQ_RUN], i % 2);
  }

  BQ_DEVICE void transform(uint32_t signs) {
    float values[BQ_RUN];
    if constexpr (kElementBytes == 2) {
      // Flip the signs on the packed words. The odd signs are copied 15 bits up, so that one shift
      // brings a word's two signs to bits 15 and 31.
      const uint32_t doubled = (signs & 0x5555) | (signs & 0xAAAA) << 15;
#pragma unroll
      for (int i = 0; i < kWords; i++) words[i] ^= doubled << (15 - 2 * i) & 0x80008000;
    }
    widen(values);
    if constexpr (kDtype == BQ_BFLOAT16) {
      // A mask would be fused with the flip, and its two constants would then cost a move.
#pragma unroll
      for (int i = 0; i < kWords; i++)
        values[2 * i + 1] = __uint_as_float(ptx::prmt(words[i], 0, 0x3244));
    }
    if constexpr (kElementBytes == 4) bq_flip_signs(values, signs);
    bq_butterfly(values);
#pragma unroll
    for (int i = 0; i < kWords; i++) words[i] = word_of(values, i);
  }

  // Does the same to 16-bit elements with the signs and the division by 4 taken first, which rounds
  // nothing. The results differ only where `transform` overflows, and then one is at least 2^125.
  BQ_DEVICE void transform_without_overflow(const float (&signed_quarters)[BQ_RUN]) {
    static_assert(kElementBytes == 2);
    float values[BQ_RUN];
    widen(values);
#pragma unroll
    for (int i = 0; i < BQ_RUN; i += 2) {
      const float first = values[i], second = values[i + 1] * signed_quarters[i + 1];
      values[i] = __fmaf_rn(first, signed_quarters[i], second);
      values[i + 1] = __fmaf_rn(first, signed_quarters[i], -second);
    }
    bq_butterflies_from(1, values);
#pragma unroll
    for (int i = 0; i < kWords; i++) words[i] = word_of(values, i);
  }

  // Returns the float32 bits of the largest magnitude. They order as integers do, with NaN on top.
  template <bool kKeepNan>
  BQ_DEVICE uint32_t amax() const {
    uint32_t even = words[0], odd = words[1];
#pragma unroll
    for (int i = 2; i < kWords; i += 2) {
      even = larger<kKeepNan>(even, words[i]);
      odd = larger<kKeepNan>(odd, words[i + 1]);
    }
    even = larger<kKeepNan>(even, odd);
    if constexpr (kElementBytes == 2) even = larger<kKeepNan>(even, __byte_perm(even, 0, 0x1032));
    const float largest = element_of(even, 0);
    if constexpr (kKeepNan) return __float_as_uint(largest) & ~BQ_SIGN_BIT;
    return __float_as_uint(fmaxf(fabsf(largest), 0.0f));
  }

 private:
  template <bool kKeepNan>
  static BQ_DEVICE uint32_t larger(uint32_t a, uint32_t b) {
    if constexpr (kDtype == BQ_FLOAT32) return ptx::max_abs_f32<kKeepNan>(a, b);
    if constexpr (kDtype == BQ_FLOAT16) return ptx::max_abs_f16x2<kKeepNan>(a, b);
    return ptx::max_abs_bf16x2<kKeepNan>(a, b);
  }
};

}  // namespace bq
