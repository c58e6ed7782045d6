// Converts a run of scaled values to codes, with the instructions that each GPU generation has.
//
// The values come from float arithmetic, whose only NaN on these cards is the positive one. So a
// value's top bit is always its code's sign.
#pragma once

#include "gpu/common/math.cuh"

namespace bq {

// The codes of one run, lowest first: nibbles in two words for FP4, and otherwise bytes.
struct Codes {
  uint32_t words[4];
};

// Gathers byte kByte of each of four words into one word.
template <int kByte>
BQ_DEVICE uint32_t gather_bytes(uint32_t a, uint32_t b, uint32_t c, uint32_t d) {
  constexpr uint32_t pair = kByte | (kByte + 4) << 4;
  return __byte_perm(__byte_perm(a, b, pair), __byte_perm(c, d, pair), 0x5410);
}

// Packs the four FP6 codes in a word's bytes into its low 24 bits.
BQ_DEVICE uint32_t squeeze_fp6(uint32_t bytes) {
  const uint32_t pairs = (bytes & 0x003F003F) | (bytes >> 2 & 0x0FC00FC0);
  return (pairs & 0xFFF) | (pairs >> 4 & 0xFFF000);
}

// Turns one code in each byte into Codes, which for FP4 means two in each byte.
template <int kElement>
BQ_DEVICE Codes codes_of_bytes(Codes bytes) {
  if (bq_format_of(kElement).bits != 4) return bytes;
  const auto pairs = [&](int index) { return bytes.words[index] | bytes.words[index] >> 4; };
  return {{__byte_perm(pairs(0), pairs(1), 0x6420), __byte_perm(pairs(2), pairs(3), 0x6420)}};
}

// Packs a run as it is stored, in 2, 3 or 4 words.
BQ_DEVICE Codes packed(Codes codes, int bits) {
  if (bits != 6) return codes;
  uint32_t triples[4];
#pragma unroll
  for (int i = 0; i < 4; i++) triples[i] = squeeze_fp6(codes.words[i]);
  return {{__byte_perm(triples[0], triples[1], 0x4210), __byte_perm(triples[1], triples[2], 0x5421),
           __byte_perm(triples[2], triples[3], 0x6542), 0}};
}

// ---- E2M1 ----

// The two fast E2M1 converters take their values multiplied by this. E2M1's subnormals then
// coincide with those of float16 and E5M2, so bits 1 to 3 of such a number's top byte are the
// magnitude code.
constexpr float kE2m1Shrink = 0x1p-14f;

// Packs eight codes into a word. Each byte of the two inputs holds a code in bits 1 to 4, and
// nothing else.
BQ_DEVICE uint32_t eight_nibbles(uint32_t first, uint32_t second) {
  return __byte_perm(first * 0x88, second * 0x88, 0x7531);
}

// Rounds stochastically. Truncated to float16, a shrunk value is its code followed by nine fraction
// bits, which is all that the rounding needs.
BQ_DEVICE Codes stochastic_e2m1(const float (&shrunk)[BQ_RUN], const uint32_t (&random)[4]) {
  constexpr uint32_t kSixes = 0x0E000E00, kLowNibbles = 0x0F0F0F0F;
  // Returns, for elements `first` and `first` + 2 of a word of random bytes, the code that results
  // in bits 9 to 11 of a half, and its sign in bit 15.
  const auto round_two = [&](int word, int first) {
    const float *values = shrunk + 4 * word + first;
    const uint32_t fractions =
        ptx::prmt(0x80, random[word], first ? 0x7050 : 0x6040) >> 7;  // 2r + 1
    return ptx::min_xorsign_abs_f16x2(ptx::cvt_rz_f16x2(values[0], values[2]), kSixes) + fractions;
  };
  Codes codes = {};
#pragma unroll
  for (int i = 0; i < 2; i++) {
    const uint32_t even = __byte_perm(round_two(2 * i, 0), round_two(2 * i + 1, 0), 0x7531),
                   odd = __byte_perm(round_two(2 * i, 1), round_two(2 * i + 1, 1), 0x7531);
    const uint32_t magnitudes = ptx::lop3_select(even >> 1, odd * 8, kLowNibbles),
                   signs = ptx::lop3_select(even >> 4, odd, kLowNibbles);
    codes.words[i] = ptx::lop3_select(signs, magnitudes, 0x88888888);
  }
  return codes;
}

#if defined(BQ_HAS_FP8_CONVERSION) && !defined(BQ_HAS_MX_CONVERSION)
#define BQ_HAS_QUICK_E2M1 1

// Makes codes from the E5M2 bytes of shrunk E2M1 magnitudes. The signs are those of the packed
// 16-bit `inputs`. Returns false for a NaN.
BQ_DEVICE bool sign_e2m1(const uint32_t (&magnitudes)[4], const uint32_t *inputs, Codes &codes) {
  uint32_t bytes[4], all_magnitudes = 0;
#pragma unroll
  for (int i = 0; i < 4; i++) {
    all_magnitudes |= magnitudes[i];
    bytes[i] = magnitudes[i] | (ptx::prmt(inputs[2 * i], inputs[2 * i + 1], 0xFDB9) & 0x10101010);
  }
  codes = {{eight_nibbles(bytes[0], bytes[1]), eight_nibbles(bytes[2], bytes[3])}};
  return (all_magnitudes & 0x10101010) == 0;
}

// Rounds magnitudes below 7 to nearest, and signs them so.
BQ_DEVICE bool quick_nearest_e2m1(const float (&shrunk)[BQ_RUN], const uint32_t *inputs,
                                  Codes &codes) {
  uint32_t magnitudes[4];
#pragma unroll
  for (int i = 0; i < 4; i++) {
    float rounded[4];
#pragma unroll
    for (int j = 0; j < 4; j++) rounded[j] = nearest_e2m1(fabsf(shrunk[4 * i + j]), kE2m1Shrink);
    magnitudes[i] = ptx::cvt_e5m2x4(rounded);
  }
  return sign_e2m1(magnitudes, inputs, codes);
}
#endif

BQ_DEVICE uint32_t eight_nearest_e2m1(const float *values) {
#ifdef BQ_HAS_MX_CONVERSION
  return ptx::cvt_e2m1x8(values);
#else
  uint32_t nibbles = 0;
#pragma unroll
  for (int i = 7; i >= 0; i--) {
    nibbles = __funnelshift_l(__float_as_uint(values[i]), nibbles, 1);
    nibbles = nibbles * 8 + bq_biased_e2m1_magnitude(fminf(fabsf(values[i]), 6.0f));
  }
  // Of the eight biases, only the last two have not been shifted out.
  return nibbles - __float_as_uint(BQ_INTEGER_BIAS) * 0x11;
#endif
}

// ---- Every format ----

BQ_DEVICE uint32_t four_nearest(int element, const float *values) {
  const bq_format format = bq_format_of(element);
  float clamped[4];
#pragma unroll
  for (int i = 0; i < 4; i++) {
    const float lowest = format.twos_complement ? -2.0f : -format.max_value;
    clamped[i] = fmaxf(fminf(values[i], format.max_value), lowest);
  }
#ifdef BQ_HAS_MX_CONVERSION
  if (element == BQ_E2M3) return ptx::cvt_e2m3x4(values);
  if (element == BQ_E3M2) return ptx::cvt_e3m2x4(values);
#endif
#ifdef BQ_HAS_FP8_CONVERSION
  if (element == BQ_E4M3) return ptx::cvt_e4m3x4(values);
  if (element == BQ_E5M2) return ptx::cvt_e5m2x4(values);
  if (element == BQ_E2M3 || element == BQ_E3M2) {
    // An FP6 grid is the lowest part of the FP8 grid with as many mantissa bits.
    const bq_format wider = bq_format_of(element == BQ_E2M3 ? BQ_E4M3 : BQ_E5M2);
#pragma unroll
    for (float &value : clamped) value *= bq_power_of_two(wider.min_exponent - format.min_exponent);
    const uint32_t bytes = element == BQ_E2M3 ? ptx::cvt_e4m3x4(clamped) : ptx::cvt_e5m2x4(clamped);
    return (bytes & 0x1F1F1F1F) | (bytes >> 2 & 0x20202020);
  }
#endif
  uint32_t codes[4];
#pragma unroll
  for (int i = 0; i < 4; i++) {
    // A sum with this bias holds the integer in its low byte, in two's complement.
    codes[i] = element == BQ_INT8 ? __float_as_uint(__fmaf_rn(clamped[i], 64.0f, 0x1.8p23f))
                                  : bq_encode_nearest(format, values[i]);
  }
  return gather_bytes<0>(codes[0], codes[1], codes[2], codes[3]);
}

template <int kElement>
BQ_DEVICE Codes nearest_codes(const float (&values)[BQ_RUN]) {
  Codes codes = {};
  if constexpr (kElement == BQ_E2M1) {
#pragma unroll
    for (int i = 0; i < 2; i++) codes.words[i] = eight_nearest_e2m1(values + 8 * i);
  } else {
#pragma unroll
    for (int i = 0; i < 4; i++) codes.words[i] = four_nearest(kElement, values + 4 * i);
    codes = codes_of_bytes<kElement>(codes);
  }
  return codes;
}

// Returns the stochastic magnitude code in the top byte. Once the format's subnormals are scaled
// onto float32's, a float's bits are its code in fixed point, and adding the random fraction
// carries into the code.
template <int kElement>
BQ_DEVICE uint32_t stochastic_magnitude(float value, uint32_t random_word, int random_byte) {
  const bq_format format = bq_format_of(kElement);
  const float clamped = format.has_nan ? ptx::min_nan(fabsf(value), format.max_value)
                                       : fminf(fabsf(value), format.max_value);
  uint32_t fixed = __float_as_uint(__fmul_rz(clamped, bq_power_of_two(-126 - format.min_exponent)));
  if (format.has_nan) fixed = min(fixed, 0x7Fu << (23 - format.mantissa_bits));
  const uint32_t fraction =
      __byte_perm(random_word, 0x80, 0x5045 | random_byte << 8);  // 00 r 80 00
  return fixed * (2u << format.mantissa_bits) + fraction;
}

template <int kElement>
BQ_DEVICE uint32_t four_stochastic(const float *values, uint32_t random) {
  const bq_format format = bq_format_of(kElement);
  uint32_t codes[4], signs[4];
#pragma unroll
  for (int i = 0; i < 4; i++) {
    signs[i] = __float_as_uint(values[i]);
    codes[i] = format.twos_complement
                   ? bq_encode_stochastic(format, values[i], random >> 8 * i & 0xFF)
                   : stochastic_magnitude<kElement>(values[i], random, i);
  }
  if (format.twos_complement) return gather_bytes<0>(codes[0], codes[1], codes[2], codes[3]);
  const uint32_t top_bytes = gather_bytes<3>(signs[0], signs[1], signs[2], signs[3]);
  return gather_bytes<3>(codes[0], codes[1], codes[2], codes[3]) |
         (top_bytes >> (8 - format.bits) & 0x01010101 * bq_sign_code(format));
}

// Rounds a run stochastically. For E2M1 the values must have been multiplied by kE2m1Shrink.
template <int kElement>
BQ_DEVICE Codes stochastic_codes(const float (&values)[BQ_RUN], const uint32_t (&random)[4]) {
  if constexpr (kElement == BQ_E2M1) {
    return stochastic_e2m1(values, random);
  } else {
    Codes codes;
#pragma unroll
    for (int i = 0; i < 4; i++)
      codes.words[i] = four_stochastic<kElement>(values + 4 * i, random[i]);
    return codes_of_bytes<kElement>(codes);
  }
}

// Clears the sign of each zero. Adding all ones to a magnitude carries into the sign's place unless
// the magnitude is zero, which gives the mask.
BQ_DEVICE void clear_negative_zeros(Codes &codes, bq_format format) {
  const uint32_t magnitudes =
      (format.bits == 4 ? 0x11111111 : 0x01010101) * (bq_sign_code(format) - 1);
#pragma unroll
  for (uint32_t &word : codes.words) word &= ((word & magnitudes) + magnitudes) | magnitudes;
}

}  // namespace bq
