// Loads neighbouring elements of every input of an expression, and evaluates it on them.
//
// An Expression type gives its number of inputs, and each one's size and access. Copy is the
// Expression of a plain transpose, with one input of any size. Any other also gives dtypes and
// `evaluate`.
#pragma once

#include "core/fusion_jobs.h"
#include "gpu/common/fragment.cuh"
#include "gpu/plan/config.h"

namespace bq {

template <int kBytes, int kAccess>
struct Copy {
  static constexpr bool kIsCopy = true;
  static constexpr int kInputs = 1, kElementBytes = kBytes;
  static constexpr __host__ __device__ int bytes(int) { return kBytes; }
  static constexpr __host__ __device__ int access(int) { return kAccess; }
};

// An input's memory, and the bytes between the elements that one thread loads.
struct InputRange {
  const char *begin, *end;
  int64_t step;
};

inline InputRange range_of(const bq_sources &sources, int input, int bytes, int load_axis) {
  const bq_input &given = sources.inputs[input];
  int64_t elements = 1;
  for (int axis = 0; axis < sources.rank; axis++)
    elements += (sources.shape[axis] - 1) * given.strides[axis];
  const char *begin = static_cast<const char *>(given.data);
  return {begin, begin + elements * bytes, given.strides[load_axis] * bytes};
}

// Shifts kWords words down by 0 to 15 bytes, filling them from the four words that follow.
template <int kWords>
BQ_DEVICE void shift_down(uint32_t *words, uint32_t bytes) {
#pragma unroll
  for (int i = 0; i < kWords + 2; i++) words[i] = bytes & 8 ? words[i + 2] : words[i];
#pragma unroll
  for (int i = 0; i < kWords + 1; i++) words[i] = bytes & 4 ? words[i + 1] : words[i];
#pragma unroll
  for (int i = 0; i < kWords; i++) words[i] = __funnelshift_r(words[i], words[i + 1], 8 * bytes);
}

BQ_DEVICE void unpack_chunk(uint4 chunk, uint32_t *words) {
  words[0] = chunk.x;
  words[1] = chunk.y;
  words[2] = chunk.z;
  words[3] = chunk.w;
}

// Calls visit(Constant<input>) for each input. An unrolled loop would take NVRTC much longer.
template <class Expression, int kInput = 0, class Visit>
BQ_DEVICE void each_input(Visit visit) {
  visit(Constant<kInput>());
  if constexpr (kInput + 1 < Expression::kInputs) each_input<Expression, kInput + 1>(visit);
}

// Counts the inputs before this one that TMA loads, which is the index of its tile in a stage.
template <class Expression>
constexpr __host__ __device__ int tma_inputs_before(int input) {
  int count = 0;
  while (input--) count += Expression::access(input) == BQ_ACCESS_TMA;
  return count;
}

// Holds kCount elements of each input in registers. Loading is separate from evaluating, so that a
// thread can have the loads of several in flight.
template <class Expression, int kCount>
class InputLoader {
 public:
  static constexpr int kResultWords = kCount * Expression::kElementBytes / 4;

  // Loads `count` elements of one input, which for BQ_ACCESS_ALIGNED must be none or all. The other
  // elements become undefined, except that a count of zero keeps what was loaded before.
  template <int kInput>
  BQ_DEVICE void load(Constant<kInput> input, const InputRange &range, const char *source,
                      int count) {
    constexpr int kAccess = Expression::access(kInput), kSize = kWords<kInput>;
    uint32_t *words = words_[kInput];
    if (count <= 0) return;
    if constexpr (kAccess == BQ_ACCESS_ALIGNED && kSize == 2) {
      const uint2 pair = __ldg(reinterpret_cast<const uint2 *>(source));
      words[0] = pair.x;
      words[1] = pair.y;
    } else if constexpr (kAccess == BQ_ACCESS_ALIGNED) {
      load_chunks<kSize / 4>(words, source);
    } else if constexpr (kAccess == BQ_ACCESS_BROADCAST) {
      load_elements<1>(input, source, 0, 1);
    } else if constexpr (kAccess == BQ_ACCESS_STRIDED) {
      load_elements<kCount>(input, source, range.step, count);
    } else if constexpr (kAccess == BQ_ACCESS_SHIFTED) {
      constexpr int kChunks = (kSize + 3) / 4 + 1;
      const uint32_t shift = reinterpret_cast<uintptr_t>(source) % 16;
      if (source - shift >= range.begin && source - shift + 16 * kChunks <= range.end) {
        shifts_[kInput] = shift;
        load_chunks<kChunks>(words, source - shift);
      } else {
        shifts_[kInput] = 0;
        load_elements<kCount>(input, source, Expression::bytes(kInput), count);
      }
    }
  }

  template <int kInput>
  BQ_DEVICE void share(Constant<kInput>, const InputLoader &other) {
    shifts_[kInput] = other.shifts_[kInput];
#pragma unroll
    for (int i = 0; i < kWords<kInput> + 4; i++) words_[kInput][i] = other.words_[kInput][i];
  }

  template <int kInput>
  BQ_DEVICE void load_shared(Constant<kInput>, uint32_t address, int chunk = 0) {
    unpack_chunk(ptx::shared<uint4>(address), words_[kInput] + 4 * chunk);
  }

  // Computes the results, without rounding them to their dtype.
  BQ_DEVICE void evaluate(const float *scalars, float (&values)[kCount]) const {
    float inputs[kCount][Expression::kInputs];
    each_input<Expression>([&](auto input) {
      constexpr int kInput = decltype(input)::value;
      using Elements = Fragment<Expression::dtype(kInput)>;
      uint32_t words[kWords<kInput> + 4];
      read(input, words);
#pragma unroll
      for (int i = 0; i < kCount; i++) {
        const int index = Expression::access(kInput) == BQ_ACCESS_BROADCAST ? 0 : i;
        inputs[i][kInput] =
            Elements::element_of(words[index * Elements::kElementBytes / 4], index % 2);
      }
    });
#pragma unroll
    for (int i = 0; i < kCount; i++) values[i] = Expression::evaluate(inputs[i], scalars);
  }

  // Computes the results, rounded and packed as in memory.
  BQ_DEVICE void results([[maybe_unused]] const float *scalars, uint32_t *words) const {
    if constexpr (Expression::kIsCopy) {
      uint32_t copy[kResultWords + 4];
      read(Constant<0>(), copy);
#pragma unroll
      for (int i = 0; i < kResultWords; i++) words[i] = copy[i];
    } else {
      float values[kCount];
      evaluate(scalars, values);
      round(values, words);
    }
  }

  // Rounds and packs results. Only float32 needs its NaN made canonical, since the conversions to
  // 16 bits do that themselves.
  static BQ_DEVICE void round(const float (&values)[kCount], uint32_t *words) {
#pragma unroll
    for (int i = 0; i < kResultWords; i++) {
      words[i] = Fragment<Expression::kDtype>::word_of(values, i);
      if (Expression::kDtype == BQ_FLOAT32 && bq_is_nan(values[i])) words[i] = BQ_NAN_BITS;
    }
  }

 private:
  template <int kInput>
  static constexpr int kWords = kCount * Expression::bytes(kInput) / 4;

  template <int kInput>
  BQ_DEVICE void read(Constant<kInput>, uint32_t *words) const {
#pragma unroll
    for (int i = 0; i < kWords<kInput> + 4; i++) words[i] = words_[kInput][i];
    if constexpr (Expression::access(kInput) == BQ_ACCESS_SHIFTED)
      shift_down<kWords<kInput>>(words, shifts_[kInput]);
  }

  template <int kChunks>
  static BQ_DEVICE void load_chunks(uint32_t *words, const char *source) {
#pragma unroll
    for (int i = 0; i < kChunks; i++)
      unpack_chunk(__ldg(reinterpret_cast<const uint4 *>(source) + i), words + 4 * i);
  }

  template <int kMax, int kInput>
  BQ_DEVICE void load_elements(Constant<kInput>, const char *source, int64_t step, int count) {
    constexpr int kBytes = Expression::bytes(kInput);
    uint32_t *words = words_[kInput];
#pragma unroll
    for (int i = 0; i < kWords<kInput>; i++) words[i] = 0;
#pragma unroll
    for (int i = 0; i < kMax; i++, source += step) {
      if (i >= count) continue;
      if constexpr (kBytes == 1) {
        words[i / 4] |= uint32_t{__ldg(reinterpret_cast<const uint8_t *>(source))} << i % 4 * 8;
      } else if constexpr (kBytes == 2) {
        words[i / 2] |= uint32_t{__ldg(reinterpret_cast<const uint16_t *>(source))} << i % 2 * 16;
      } else if constexpr (kBytes == 4) {
        words[i] = __ldg(reinterpret_cast<const uint32_t *>(source));
      } else {
        const uint2 pair = __ldg(reinterpret_cast<const uint2 *>(source));
        words[2 * i] = pair.x;
        words[2 * i + 1] = pair.y;
      }
    }
  }

  uint32_t words_[Expression::kInputs][kCount + 8] = {};
  uint32_t shifts_[Expression::kInputs] = {};
};

// Writes the first `count` of a chunk's elements. The target need be aligned only to their size.
template <int kBytes>
BQ_DEVICE void store_chunk(char *target, const uint32_t *words, int count) {
  if (count * kBytes >= 16 && reinterpret_cast<uintptr_t>(target) % 16 == 0) {
    return __stwb(reinterpret_cast<uint4 *>(target), {words[0], words[1], words[2], words[3]});
  }
  constexpr int kPiece = kBytes < 4 ? kBytes : 4;
#pragma unroll
  for (int at = 0; at < 16; at += kPiece) {
    if (at >= count * kBytes) continue;
    const uint32_t piece = words[at / 4] >> at % 4 * 8;
    if (kPiece == 1) *reinterpret_cast<uint8_t *>(target + at) = piece;
    if (kPiece == 2) *reinterpret_cast<uint16_t *>(target + at) = piece;
    if (kPiece == 4) *reinterpret_cast<uint32_t *>(target + at) = piece;
  }
}

}  // namespace bq
