// From a chunk of prepacked weights in shared memory to tensor-core fragments of 16-bit values.
//
// A decoder's `load` reads a lane's share of one tile's chunk, and `decode` then gives the
// fragments of the chunk's first or second four steps. Register i of a fragment holds two
// neighbours of row 2g + i % 2. All lanes of a warp call together.
//
// Decoding bounds the speed of a product with few rows, so it is counted in instructions. The float
// formats need no table: their bits are moved to the bottom of a 16-bit float's exponent, which
// gives the value, subnormals included, times a tiny power of two. The scale is raised by as much,
// so one multiplication then gives two weights.
//
// Some decoders are short only for the scales that real weights have. `Fallback` names the one that
// takes any, and prepacking records whether the weights need it. A branch for each chunk would cost
// as much as the shortcut saves.
#pragma once

#include <type_traits>

#include "gpu/common/math.cuh"
#include "gpu/matmul/ptx.cuh"
#include "gpu/plan/matmul_layout.h"

namespace bq {

BQ_INLINE constexpr uint32_t in_both_halves(uint32_t half) { return half * 0x10001; }

template <int kDtype, int kExponent>
constexpr uint32_t kPowerOfTwoPair =
    in_both_halves(kDtype == BQ_BFLOAT16 ? (127 + kExponent) << 7 : (15 + kExponent) << 10);

// ---- E2M1 ----

// Where bfloat16 keeps its sign, its two lowest exponent bits and its top mantissa bit.
constexpr uint32_t kE2m1Bits = 0x81C081C0;

// Interleaves four pairs of codes, each already at kE2m1Bits, so that spread_e2m1 is short. Three
// pairs fit by rotation, and the fourth takes bits 0, 1, 3 and 4 of each half.
BQ_DEVICE uint32_t interleave_e2m1(const uint32_t (&pairs)[4]) {
  return pairs[0] | __funnelshift_l(pairs[1], pairs[1], 3) |
         __funnelshift_l(pairs[2], pairs[2], 6) | (pairs[3] >> 3 & 0x00180018) |
         (pairs[3] >> 8 & 0x00010001) | (pairs[3] >> 14 & 0x00020002);
}

// The inverse. Read as bfloat16, each half is its value times 2^-126, and that takes eight
// instructions. The multiplication makes three shifted copies that do not overlap, and so never
// carries. For float16 the magnitude lies three places higher, and the factor is 2^-14.
template <int kDtype>
BQ_DEVICE void spread_e2m1(uint32_t word, uint32_t (&pairs)[4]) {
  const uint32_t rotated[] = {word, __funnelshift_r(word, word, 3), __funnelshift_r(word, word, 6)};
  const uint32_t last = (word & 0x001B001B) * (1 << 3 | 1 << 8 | 1 << 14) & kE2m1Bits;
#pragma unroll
  for (int i = 0; i < 3; i++) {
    const uint32_t three_higher = i ? rotated[i - 1] : word << 3;
    pairs[i] = kDtype == BQ_BFLOAT16 ? rotated[i] & kE2m1Bits
                                     : (rotated[i] & 0x80008000) | (three_higher & 0x0E000E00);
  }
  pairs[3] = kDtype == BQ_BFLOAT16 ? last : last * 9 & 0x8E008E00;
}

// Spread codes of this width are their values times 2 to the minus this power.
BQ_INLINE constexpr int deficit(int dtype, int bits) {
  return dtype == BQ_BFLOAT16 ? (bits == 4 ? 126 : 120) : (bits == 4 ? 14 : 8);
}

// ---- Bytes ----

// The low or high two E4M3 bytes of a word, times 2^-120 in bfloat16 or 2^-8 in float16. A NaN
// reads as 480.
template <int kDtype>
BQ_DEVICE uint32_t spread_e4m3(uint32_t word, int half) {
  const uint32_t sign_extended = ptx::prmt(word, 0, half ? 0xB3A2 : 0x9180);
  return kDtype == BQ_BFLOAT16 ? sign_extended << 4 & 0x87F087F0 : sign_extended << 7 & 0xBF80BF80;
}

template <int kDtype>
BQ_DEVICE uint32_t e4m3_values(uint32_t word, int half) {
  return ptx::mul_x2<kDtype>(spread_e4m3<kDtype>(word, half),
                             kPowerOfTwoPair<kDtype, deficit(kDtype, 8)>);
}

// ---- The decoders ----

constexpr int kBatchSteps = 4;
using Operand = uint32_t[4];
using Batch = Operand[kBatchSteps];

// Where a lane finds its first piece of a chunk, its two rows' scales, and the table of the decoder
// that has one.
struct ChunkAddresses {
  uint32_t codes;
  uint32_t scales;
  uint32_t table;
};

template <int kPieces>
BQ_DEVICE void load_pieces(uint32_t address, uint32_t *words) {
#pragma unroll
  for (int piece = 0; piece < kPieces; piece++) {
    const uint4 loaded = ptx::shared<uint4>(address + piece * 512);
    words[4 * piece] = loaded.x;
    words[4 * piece + 1] = loaded.y;
    words[4 * piece + 2] = loaded.z;
    words[4 * piece + 3] = loaded.w;
  }
}

// The four lanes of a quad need the same scales. Where those take work, lane t prepares the ones of
// steps 2t and 2t + 1, and the others fetch them with this.
template <class Value>
BQ_DEVICE Value from_quad(Value value, int step) {
  return __shfl_sync(kFullMask, value, step / 2, 4);
}

// Multiplies each register by its row's half of `scales`.
template <int kDtype>
BQ_DEVICE void scale_rows(Operand &fragment, uint32_t scales) {
#pragma unroll
  for (int i = 0; i < 4; i++)
    fragment[i] = ptx::mul_x2<kDtype>(fragment[i], ptx::mov_broadcast_half(scales, i % 2));
}

// The largest scale, raised by the codes' deficit, would overflow. That is why the spec divides
// E4M3 scales by 128.
template <int kDtype>
struct Nvfp4Decoder {
  static constexpr int kOperandDtype = kDtype, kBits = 4;
  using Fallback = Nvfp4Decoder;
  uint32_t codes[8], scales[2];

  BQ_DEVICE static uint32_t scales_offset(const bq_gpu_layout &, uint32_t quad_lane) {
    return 4 * quad_lane;
  }

  BQ_DEVICE void load(const bq_gpu_layout &, const ChunkAddresses &at) {
    const uint32_t bytes = ptx::shared<uint32_t>(at.scales);
    load_pieces<2>(at.codes, codes);
    constexpr uint32_t kRaise = kPowerOfTwoPair<kDtype, deficit(kDtype, 4) - BQ_E4M3_SCALE_SHIFT>;
#pragma unroll
    for (int i = 0; i < 2; i++)
      scales[i] = ptx::mul_x2<kDtype>(e4m3_values<kDtype>(bytes, i), kRaise);
  }

  BQ_DEVICE void decode(const bq_gpu_layout &, int first_step, Batch &batch) const {
#pragma unroll
    for (int i = 0; i < kBatchSteps; i++) {
      spread_e2m1<kDtype>(codes[first_step + i], batch[i]);
      scale_rows<kDtype>(batch[i], from_quad(scales[i % 2], first_step + i));
    }
  }
};

// Whether MxDecoder cannot take an E8M0 scale. Raised by the codes' deficit, a large one overflows.
// And 2^-33 is then too small for float16, although 448 times it is not.
BQ_DEVICE bool mx_needs_fallback(int bits, uint32_t scale) {
  return scale + deficit(BQ_BFLOAT16, bits) > 254 || (bits == 8 && scale == 127 - 33);
}

// A lane's E2M1 or E4M3 codes of one chunk.
template <int kCodeBits>
struct MxCodes {
  static constexpr int kBits = kCodeBits;
  uint32_t codes[2 * kBits];

  template <int kDtype>
  BQ_DEVICE void spread(int step, Operand &fragment) const {
    if constexpr (kBits == 4) {
      spread_e2m1<kDtype>(codes[step], fragment);
    } else {
#pragma unroll
      for (int i = 0; i < 4; i++) fragment[i] = spread_e4m3<kDtype>(codes[i / 2 * 8 + step], i % 2);
    }
  }

  BQ_DEVICE static uint32_t scales_offset(const bq_gpu_layout &, uint32_t quad_lane) {
    return 2 * quad_lane;
  }
};

// Takes any scale, by raising the codes instead. It works in bfloat16, which is exact wherever
// float16 gives neither zero nor Inf, so converting afterwards still rounds only once.
template <int kDtype, int kBits>
struct AnyMxDecoder : MxCodes<kBits> {
  uint32_t scales;

  // E8M0's code 0 is a subnormal in bfloat16.
  BQ_DEVICE void load(const bq_gpu_layout &, const ChunkAddresses &at) {
    scales =
        ptx::max_bf16x2(ptx::prmt(ptx::shared<uint16_t>(at.scales), 0, 0x4140) << 7, 0x00400040);
    load_pieces<kBits / 2>(at.codes, this->codes);
  }

  BQ_DEVICE void decode(const bq_gpu_layout &, int first_step, Batch &batch) const {
#pragma unroll
    for (int i = 0; i < kBatchSteps; i++) {
      this->template spread<BQ_BFLOAT16>(first_step + i, batch[i]);
      scale_rows<BQ_BFLOAT16>(batch[i], kPowerOfTwoPair<BQ_BFLOAT16, deficit(BQ_BFLOAT16, kBits)>);
      scale_rows<BQ_BFLOAT16>(batch[i], from_quad(scales, first_step + i));
      if constexpr (kDtype == BQ_FLOAT16) {
#pragma unroll
        for (uint32_t &pair : batch[i])
          pair = ptx::cvt_f16x2(__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000));
      }
    }
  }
};

template <int kDtype, int kBits>
struct MxDecoder : MxCodes<kBits> {
  static constexpr int kOperandDtype = kDtype;
  using Fallback = AnyMxDecoder<kDtype, kBits>;
  uint32_t scales;

  BQ_DEVICE void load(const bq_gpu_layout &, const ChunkAddresses &at) {
    const uint32_t raised = ptx::shared<uint16_t>(at.scales) + deficit(kDtype, kBits) * 0x0101;
    scales = kDtype == BQ_BFLOAT16 ? ptx::prmt(raised, 0, 0x4140) << 7
                                   : ptx::cvt_f16x2(__uint_as_float((raised & 0xFF) << 23),
                                                    __uint_as_float(raised >> 8 << 23));
    load_pieces<kBits / 2>(at.codes, this->codes);
  }

  BQ_DEVICE void decode(const bq_gpu_layout &, int first_step, Batch &batch) const {
#pragma unroll
    for (int block = 0; block < kBatchSteps; block += 2) {
      const uint32_t row_scales = from_quad(scales, first_step + block);
#pragma unroll
      for (int i = block; i < block + 2; i++) {
        this->template spread<kDtype>(first_step + i, batch[i]);
        scale_rows<kDtype>(batch[i], row_scales);
      }
    }
  }
};

// E4M3 codes in blocks of 128, whose float32 scales need a float32 product.
template <int kDtype>
struct Fp8BlockDecoder {
  static constexpr int kOperandDtype = kDtype, kBits = 8;
  using Fallback = Fp8BlockDecoder;
  uint32_t codes[16];
  float2 scales;

  BQ_DEVICE static uint32_t scales_offset(const bq_gpu_layout &, uint32_t) { return 0; }

  BQ_DEVICE void load(const bq_gpu_layout &, const ChunkAddresses &at) {
    scales = ptx::shared<float2>(at.scales);
    load_pieces<4>(at.codes, codes);
  }

  BQ_DEVICE void decode(const bq_gpu_layout &, int first_step, Batch &batch) const {
#pragma unroll
    for (int i = 0; i < kBatchSteps; i++) {
#pragma unroll
      for (int j = 0; j < 4; j++) {
        const uint32_t word = codes[j / 2 * 8 + first_step + i];
#ifdef BQ_HAS_FP8_CONVERSION
        const uint32_t pair = ptx::cvt_f16x2_e4m3x2(word >> j % 2 * 16);
#else
        const uint32_t pair = e4m3_values<BQ_FLOAT16>(word, j % 2);
#endif
        const float scale = j % 2 ? scales.y : scales.x;
        batch[i][j] = ptx::cvt_x2<kDtype>(ptx::cvt_f32_f16(pair) * scale,
                                          ptx::cvt_f32_f16(pair >> 16) * scale);
      }
    }
  }
};

// Whether Int4Decoder cannot take a group. It needs one group for a whole chunk, a whole zero point
// from 0 to 16, and a scale that float16 holds when it is raised by the codes' deficit.
BQ_DEVICE bool int4_needs_fallback(const bq_gpu_layout &layout, float scale, float zero) {
  return 1 << layout.block_shift < BQ_CHUNK_COLS || !(fabsf(scale) <= 64.0f) ||
         !(zero >= 0.0f && zero <= 16.0f && zero == rintf(zero));
}

// A lane's int4 codes of one chunk, and its two rows' scales and negated zero points. Pair i of a
// word is at bits 4i and 16 + 4i.
template <int kDtype>
struct Int4Codes {
  static constexpr int kOperandDtype = kDtype, kBits = 4;
  // The type's least subnormal times its largest power of two is 2^-kDeficit.
  static constexpr int kDeficit = kDtype == BQ_BFLOAT16 ? 6 : 9;
  uint32_t codes[8], scales, offsets;

  BQ_DEVICE static uint32_t scales_offset(const bq_gpu_layout &layout, uint32_t quad_lane) {
    return (32 * quad_lane >> layout.block_shift) * 16;
  }

  BQ_DEVICE void load_parts(const ChunkAddresses &at) {
    const float4 rows = ptx::shared<float4>(at.scales);
    load_pieces<2>(at.codes, codes);
    scales = ptx::cvt_x2<kDtype>(rows.x, rows.z);
    offsets = ptx::cvt_x2<kDtype>(-rows.y, -rows.w);
  }

  // Gives code * 2^-kDeficit + addend for pair i. A byte, read as a 16-bit float, is its value
  // times the least subnormal, so its high nibble needs no shift.
  BQ_DEVICE uint32_t raise(int step, int i, uint32_t addend) const {
    constexpr int kLargest = kDtype == BQ_BFLOAT16 ? 127 : 15;
    const uint32_t bytes = codes[step] >> i / 2 * 8;
    return i % 2
               ? ptx::fma_x2<kDtype>(bytes & 0x00F000F0, kPowerOfTwoPair<kDtype, kLargest - 4>,
                                     addend)
               : ptx::fma_x2<kDtype>(bytes & 0x000F000F, kPowerOfTwoPair<kDtype, kLargest>, addend);
  }
};

// Takes any group.
template <int kDtype>
struct AnyInt4Decoder : Int4Codes<kDtype> {
  // If code 0 or code 15 would decode to Inf or NaN, the scale becomes NaN, as the spec has it.
  // Adding zero times those two values does that.
  BQ_DEVICE void load(const bq_gpu_layout &, const ChunkAddresses &at) {
    constexpr uint32_t kFifteen = in_both_halves(kDtype == BQ_BFLOAT16 ? 0x4170 : 0x4B80);
    this->load_parts(at);
    const uint32_t scales = this->scales, offsets = this->offsets;
    const uint32_t lowest = ptx::mul_x2<kDtype>(offsets, scales);
    const uint32_t highest = ptx::mul_x2<kDtype>(
        ptx::fma_x2<kDtype>(kFifteen, kPowerOfTwoPair<kDtype, 0>, offsets), scales);
    this->scales = ptx::fma_x2<kDtype>(highest, 0, ptx::fma_x2<kDtype>(lowest, 0, scales));
  }

  BQ_DEVICE void decode(const bq_gpu_layout &, int first_step, Batch &batch) const {
    constexpr uint32_t kRepay = kPowerOfTwoPair<kDtype, Int4Codes<kDtype>::kDeficit>;
#pragma unroll
    for (int first = 0; first < kBatchSteps; first += 2) {
      const uint32_t row_offsets = from_quad(this->offsets, first_step + first);
      const uint32_t row_scales = from_quad(this->scales, first_step + first);
#pragma unroll
      for (int i = first; i < first + 2; i++) {
#pragma unroll
        for (int j = 0; j < 4; j++)
          batch[i][j] = ptx::fma_x2<kDtype>(this->raise(first_step + i, j, 0), kRepay,
                                            ptx::mov_broadcast_half(row_offsets, j % 2));
        scale_rows<kDtype>(batch[i], row_scales);
      }
    }
  }
};

// Subtracts the zero point while the code is still short by its deficit, which the scale repays.
template <int kDtype>
struct Int4Decoder : Int4Codes<kDtype> {
  using Fallback = AnyInt4Decoder<kDtype>;

  BQ_DEVICE void load(const bq_gpu_layout &, const ChunkAddresses &at) {
    constexpr int kDeficit = Int4Codes<kDtype>::kDeficit;
    this->load_parts(at);
    this->scales = ptx::mul_x2<kDtype>(this->scales, kPowerOfTwoPair<kDtype, kDeficit>);
    this->offsets = ptx::mul_x2<kDtype>(this->offsets, kPowerOfTwoPair<kDtype, -kDeficit>);
  }

  BQ_DEVICE void decode(const bq_gpu_layout &, int first_step, Batch &batch) const {
#pragma unroll
    for (int i = 0; i < kBatchSteps; i++) {
#pragma unroll
      for (int j = 0; j < 4; j++)
        batch[i][j] = this->raise(first_step + i, j, ptx::mov_broadcast_half(this->offsets, j % 2));
      scale_rows<kDtype>(batch[i], this->scales);
    }
  }
};

// Any element format, block and scale format, as run-time values. Code j of a fragment is at bit
// j * bits. The table has the float32 value of each code, then that of each byte scale.
template <int kDtype>
struct TableDecoder {
  static constexpr int kOperandDtype = kDtype, kBits = 0;
  using Fallback = TableDecoder;
  uint32_t codes, table;
  float scales[2][2];  // by step and row

  BQ_DEVICE static uint32_t scales_offset(const bq_gpu_layout &layout, uint32_t quad_lane) {
    return (32 * quad_lane >> layout.block_shift) * 2 * layout.entry_bytes;
  }

  BQ_DEVICE void load(const bq_gpu_layout &layout, const ChunkAddresses &at) {
    codes = at.codes;
    table = at.table;
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const uint32_t entry = at.scales + (layout.block_shift == 4 ? i : i % 2) * layout.entry_bytes;
      scales[i / 2][i % 2] = ptx::shared<float>(
          layout.entry_bytes == 4 ? entry : table + 1024 + 4 * ptx::shared<uint8_t>(entry));
    }
  }

  BQ_DEVICE void decode(const bq_gpu_layout &layout, int first_step, Batch &batch) const {
    const int half = first_step / 4, bits = layout.bits;
    uint32_t lower[4], upper[4];
    load_pieces<1>(codes + 512 * half, lower);
    load_pieces<1>(codes + (bits == 8 ? 1024 + 512 * half : bits == 6 ? 1024 : 0), upper);
#pragma unroll
    for (int i = 0; i < kBatchSteps; i++) {
      const uint32_t rest = bits == 8 ? upper[i] : upper[(first_step + i) / 2] >> i % 2 * 16;
      const uint32_t fours[] = {lower[i], __funnelshift_rc(lower[i], rest, 4 * bits)};
      const float row_scales[] = {from_quad(scales[i % 2][0], first_step + i),
                                  from_quad(scales[i % 2][1], first_step + i)};
      const auto value = [&](int index) {
        const uint32_t code = fours[index / 4] >> index % 4 * bits & ((1 << bits) - 1);
        return ptx::shared<float>(table + 4 * code) * row_scales[index / 2 % 2];
      };
#pragma unroll
      for (int j = 0; j < 4; j++) batch[i][j] = ptx::cvt_x2<kDtype>(value(2 * j), value(2 * j + 1));
    }
  }
};

// Calls visit(decoder) with the decoder that the weights need.
template <class Decoder, class Visit>
BQ_DEVICE void with_decoder(bool needs_fallback, Visit visit) {
  if (!std::is_same_v<Decoder, typename Decoder::Fallback> && needs_fallback) {
    visit(typename Decoder::Fallback());
  } else {
    visit(Decoder());
  }
}

BQ_DEVICE bool read_needs_fallback(const bq_gpu_layout &layout, const char *weights) {
  return *reinterpret_cast<const uint32_t *>(weights + layout.fallback_offset);
}

// A lane's ChunkAddresses::scales, from the start of its tile's span.
template <class Decoder>
BQ_DEVICE uint32_t lane_scales_offset(const bq_gpu_layout &layout) {
  const uint32_t lane = threadIdx.x % 32;
  return lane / 4 * layout.row_pair_pitch + Decoder::scales_offset(layout, lane % 4);
}

// What multiplies a block's codes to give the tensor core's operands.
BQ_DEVICE float block_scale_value(int32_t scale_format, uint32_t stored) {
  if (scale_format == BQ_SCALES_FLOAT32) return __uint_as_float(stored);
  if (scale_format == BQ_SCALES_E4M3) return BQ_SCALE_VALUE(stored) / (1 << BQ_E4M3_SCALE_SHIFT);
  return stored == 0xFF ? bq_nan() : bq_e8m0_value(stored);
}

// Fills TableDecoder's table. The caller then synchronizes the block.
template <class Decoder>
BQ_DEVICE void fill_table(const bq_gpu_layout &layout, uint32_t table) {
  if constexpr (Decoder::kBits == 0) {
    const bq_format format = bq_format_of(layout.element);
    for (uint32_t code = threadIdx.x; code < 256; code += blockDim.x) {
      ptx::shared<float>(table + 4 * code) = bq_decode(format, code & ((1 << format.bits) - 1));
      ptx::shared<float>(table + 1024 + 4 * code) = block_scale_value(layout.scale_format, code);
    }
  }
}

// Calls visit(decoder) on the host, with the class that a bq_decoder stands for.
template <int kDtype, class Visit>
auto with_decoder_class(int32_t decoder, Visit visit) {
  switch (decoder) {
    case BQ_DECODER_NVFP4: return visit(Nvfp4Decoder<kDtype>());
    case BQ_DECODER_MXFP4: return visit(MxDecoder<kDtype, 4>());
    case BQ_DECODER_MXFP8: return visit(MxDecoder<kDtype, 8>());
    case BQ_DECODER_INT4: return visit(Int4Decoder<kDtype>());
    case BQ_DECODER_FP8_BLOCK: return visit(Fp8BlockDecoder<kDtype>());
    default: return visit(TableDecoder<kDtype>());
  }
}

}  // namespace bq
