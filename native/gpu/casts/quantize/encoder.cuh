// The block encoder that every quantize kernel shares. A kernel adds only its way through memory.
#pragma once

#include "core/recipes.h"
#include "gpu/casts/quantize/candidates.cuh"
#include "gpu/common/convert.cuh"
#include "gpu/common/fragment.cuh"
#include "gpu/plan/config.h"

namespace bq {

// Kernels are compiled for these recipes as constants, and once more for any recipe.
// clang-format off
#define BQ_PRESETS(ROW)                \
  ROW(kMxfp8, BQ_RECIPE_MXFP8)         \
  ROW(kMxfp4, BQ_RECIPE_MXFP4)         \
  ROW(kNvfp4, BQ_RECIPE_NVFP4)         \
  ROW(kFp8Blocks, BQ_RECIPE_FP8_1X128)
// clang-format on

// The other presets are variations of those. A kernel may be compiled for some of them too, but
// only for rounding to nearest.
#define BQ_PRESET_NAME(name, fields) name,
enum Preset {
  BQ_PRESETS(BQ_PRESET_NAME) kMxfp8Squares,
  kNvfp4Squares,
  kFp8Squares,
  kAnyMxfp4,  // other libraries' scale rules, ties and zeros
  kAnyNvfp4,  // other libraries' orders of operations
  kNvfp4Lines,
  kNvfp4Search,
  kMxfp4Search,
  kFourOverSix,  // TransformerEngine's, in all its forms
  kAnyChoice,    // any recipe whose scales are not plain
  kAnyOcp,       // MXFP4's recipe with any element format
  kAnyRecipe     // any whose scales are plain, or in a fused kernel any at all
};
#undef BQ_PRESET_NAME

constexpr int highest_bit(uint64_t bits) { return bits > 1 ? 1 + highest_bit(bits >> 1) : 0; }
constexpr int kLargestE8m0Rule = highest_bit(BQ_RULES_OF(E8M0));
constexpr int kLargestByteRule = highest_bit(BQ_RULES_OF(E8M0) | BQ_RULES_OF(E4M3));

// Returns the recipe with each field that the preset fixes set to that constant. Other fields may
// be clamped, which tells the compiler that it can drop the cases beyond. A preset fits a recipe
// only if this changes nothing, so the order of an enum can cost speed but never change a result.
BQ_INLINE bq_recipe specialize(int preset, const bq_recipe &recipe) {
#define BQ_RETURN(name, fields) \
  if (preset == name) return fields;
  BQ_PRESETS(BQ_RETURN)
#undef BQ_RETURN
  const bq_recipe mxfp8 = BQ_RECIPE_MXFP8, mxfp4 = BQ_RECIPE_MXFP4, nvfp4 = BQ_RECIPE_NVFP4,
                  fp8 = BQ_RECIPE_FP8_1X128;
  bq_recipe result = recipe;
  if (preset == kMxfp8Squares || preset == kNvfp4Squares || preset == kFp8Squares) {
    result = preset == kMxfp8Squares ? mxfp8 : preset == kNvfp4Squares ? nvfp4 : fp8;
    result.square = 1;
  } else if (preset == kNvfp4Lines) {
    result = nvfp4;
    result.per_line = 1;
  } else if (preset == kNvfp4Search || preset == kMxfp4Search) {
    result = preset == kNvfp4Search ? nvfp4 : mxfp4;
    result.candidates =
        preset == kNvfp4Search ? BQ_CANDIDATES_LONG_WINDOW : BQ_CANDIDATES_SHORT_WINDOW;
  } else if (preset == kFourOverSix) {
    result = nvfp4;
    result.scale_rule = BQ_SCALE_RATIO_TIMES_G;
    result.candidates = BQ_CANDIDATES_FOUR_OVER_SIX;
    result.square = recipe.square;
    result.norm = recipe.norm;
    result.bound = recipe.bound;
    result.per_line = recipe.per_line;
  } else if (preset == kAnyChoice) {
    result.element = BQ_E2M1;
    result.block = recipe.block == 16 ? 16 : 32;
    result.scale_rule = bq_min(recipe.scale_rule, kLargestByteRule);
  } else if (preset == kAnyOcp) {
    result = mxfp4;
    result.element = recipe.element;
  } else if (preset == kAnyMxfp4) {
    result = mxfp4;
    result.scale_rule = bq_min(recipe.scale_rule, kLargestE8m0Rule);
    result.ties = recipe.ties;
    result.zero_sign = recipe.zero_sign;
    result.work_dtype = recipe.work_dtype;
  } else if (preset == kAnyNvfp4) {
    result.element = BQ_E2M1;
    result.block = 16;
    result.square = 0;
    result.ties = BQ_TIES_EVEN;
    result.tensor_rule = bq_max(recipe.tensor_rule, BQ_TENSOR_AMAX);
    result.zero_sign = bq_min(recipe.zero_sign, BQ_ZERO_SIGN_NEGATIVE);
    result.non_finite = BQ_NON_FINITE_NAN_BLOCK;
    result.bound = BQ_BOUND_448;
  }
  if (preset == kAnyNvfp4 || preset == kAnyRecipe) result.candidates = result.per_line = 0;
  return result;
}

#ifndef __CUDACC_RTC__
// Calls visit(Constant<preset>) for the first of these presets that fits, or else the last.
template <int kFirst, int... kRest, class Visit>
auto with_first_fitting(const bq_recipe &recipe, Visit visit) {
  if constexpr (sizeof...(kRest) > 0) {
    const bq_recipe fitted = specialize(kFirst, recipe);
    if (memcmp(&fitted, &recipe, sizeof recipe)) return with_first_fitting<kRest...>(recipe, visit);
  }
  return visit(Constant<kFirst>());
}

// Does that for a recipe with plain scales, among BQ_PRESETS, these variations and kAnyRecipe.
template <int... kVariations, class Visit>
auto with_preset(const bq_recipe &recipe, Visit visit) {
#define BQ_PRESET_NAME(name, fields) name,
  return with_first_fitting<BQ_PRESETS(BQ_PRESET_NAME) kVariations..., kAnyRecipe>(recipe, visit);
#undef BQ_PRESET_NAME
}
#endif

// NVRTC compiles a fused kernel for exactly its recipe, which the generated source defines.
#ifdef BQ_JIT_RECIPE
constexpr bool kIsJit = true;
#else
constexpr bool kIsJit = false;
#define BQ_JIT_RECIPE \
  {                   \
  }
#endif

// A fused kernel also leaves out the paths that its call does not take.
#ifndef BQ_JIT_USES
#define BQ_JIT_USES (~0)
#endif
BQ_DEVICE constexpr bool may_use(bq_use use) { return BQ_JIT_USES & use; }

// A job, with what the host can work out once for all threads.
struct EncoderArguments {
  bq_cast_job job;
  bq_format format;

  explicit EncoderArguments(const bq_cast_job &job)
      : job(job), format(bq_format_of(job.recipe.element)) {}
};

template <int kDtype, int kPreset>
class Encoder {
 public:
  const bq_recipe recipe;
  const bq_format format;

  BQ_DEVICE explicit Encoder(const EncoderArguments &arguments)
      : recipe(recipe_of(arguments.job)),
        format(kPreset >= kAnyOcp && !kIsJit ? arguments.format : bq_format_of(recipe.element)) {}

  // Whether most of the recipe is constant.
  static constexpr bool kIsTuned = kIsJit || (kPreset != kAnyRecipe && kPreset != kAnyChoice);

  // Whether a matrix has one tensor scale.
  BQ_DEVICE bool has_tensor_scale() const {
    return recipe.tensor_rule != BQ_TENSOR_NONE && !recipe.per_line;
  }

  BQ_DEVICE bq_tensor_scale tensor_scale(const bq_cast_job &job, int output, int64_t member) const {
    if (!has_tensor_scale()) return {};
    return bq_tensor_scale_of(&recipe, format, kDtype, job.quantized[output].scale_source,
                              bq_tensor_input(&job, output, member));
  }

  BQ_DEVICE bq_tensor_scale tensor_scale_of(float amax) const {
    return bq_tensor_scale_of(&recipe, format, kDtype, BQ_SOURCE_AMAX, amax);
  }

  // Returns a run's amax as float32 bits, so that an integer maximum over a block's runs gives the
  // block's amax.
  BQ_DEVICE uint32_t amax(const Fragment<kDtype> &run) const {
    return recipe.non_finite == BQ_NON_FINITE_SATURATE ? run.template amax<false>()
                                                       : run.template amax<true>();
  }

  // Reduces the amax over the neighbouring lanes that share a block, each of which has `elements`
  // of it.
  BQ_DEVICE uint32_t block_amax(uint32_t amax, int elements) const {
#pragma unroll
    for (int lanes = 1; lanes * elements < 128; lanes *= 2) {
      if (lanes * elements < recipe.block)
        amax = max(amax, __shfl_xor_sync(kFullMask, amax, lanes));
    }
    return amax;
  }

  BQ_DEVICE bq_block_scale scale(bq_tensor_scale tensor, uint32_t block_amax) const {
    return bq_choose_scale(&recipe, format, kDtype, tensor, __uint_as_float(block_amax));
  }

  // Returns the codes of a run. `random` holds a byte for each element, or is null for rounding to
  // nearest.
  BQ_DEVICE Codes encode(const Fragment<kDtype> &run, uint32_t block_amax, float factor,
                         const uint32_t (*random)[4]) const {
    Codes codes = {};
    if (random || !try_quick_e2m1(run, block_amax, factor, codes)) {
      float values[BQ_RUN];
      run.widen(values);
      apply_factor(values, block_amax, factor, random);
      with_element(recipe.element, [&](auto element) {
        constexpr int kElement = decltype(element)::value;
        codes =
            random ? stochastic_codes<kElement>(values, *random) : nearest_codes<kElement>(values);
      });
    }
    if (bq_clears_negative_zero(&recipe, format)) clear_negative_zeros(codes, format);
    if (recipe.non_finite == BQ_NON_FINITE_NAN_BLOCK &&
        bq_is_nan_block(&recipe, __uint_as_float(block_amax))) {
      codes = {};
    }
    return codes;
  }

  BQ_DEVICE void store_scale(void *scales, int64_t index, uint32_t stored) const {
    if (bq_scale_bytes(&recipe) == 4) {
      __stwb(static_cast<uint32_t *>(scales) + index, stored);
    } else {
      __stwb(static_cast<uint8_t *>(scales) + index, stored);
    }
  }

 private:
  static BQ_DEVICE bq_recipe recipe_of(const bq_cast_job &job) {
    if (kIsJit) return BQ_JIT_RECIPE;
    return specialize(kPreset, job.recipe);
  }

  template <class Step>
  static BQ_DEVICE void map_values(float (&values)[BQ_RUN], Step step) {
#pragma unroll
    for (float &value : values) value = step(value);
  }

  // Whether factor * kE2m1Shrink is a normal number, and so exact. The shrink can then be folded
  // into the factor without changing any code.
  static BQ_DEVICE bool can_shrink(float factor) { return factor >= BQ_MIN_NORMAL / kE2m1Shrink; }

  // Encodes a run by quick_nearest_e2m1, and returns false if that does not apply. MXFP4 needs a
  // clamp. NVFP4 brings a block's amax to about 6 unless its scale is subnormal, so it only checks
  // the range.
  BQ_DEVICE bool try_quick_e2m1([[maybe_unused]] const Fragment<kDtype> &run,
                                [[maybe_unused]] uint32_t block_amax, [[maybe_unused]] float factor,
                                [[maybe_unused]] Codes &codes) const {
#ifdef BQ_HAS_QUICK_E2M1
    if constexpr (kDtype != BQ_FLOAT32 &&
                  (kPreset == kNvfp4 || kPreset == kNvfp4Squares || kPreset == kNvfp4Lines ||
                   kPreset == kFourOverSix || kPreset == kMxfp4)) {
      float values[BQ_RUN];
      run.widen(values);
      const float shrunk_factor = factor * kE2m1Shrink;
      map_values(values, [&](float x) { return x * shrunk_factor; });
      if (kPreset == kMxfp4)
        map_values(values, [](float v) { return fminf(fabsf(v), 6 * kE2m1Shrink); });
      const bool in_range = kPreset == kMxfp4 || __uint_as_float(block_amax) * factor < 7.0f;
      return quick_nearest_e2m1(values, run.words, codes) & in_range & can_shrink(factor);
    }
#endif
    return false;
  }

  BQ_DEVICE void apply_factor(float (&values)[BQ_RUN], uint32_t block_amax, float factor,
                              bool is_stochastic) const {
    const bool shrinks = is_stochastic && recipe.element == BQ_E2M1;
    const bool folds =
        shrinks && kPreset != kAnyRecipe && kPreset != kAnyChoice && can_shrink(factor);
    apply_recipe(values, block_amax, folds ? factor * kE2m1Shrink : factor, is_stochastic);
    if (shrinks && !folds) map_values(values, [](float v) { return v * kE2m1Shrink; });
  }

  // Dividend and divisor are both scaled by 2^60, so that the FMA residual is never subnormal.
  // Within the bounds below nothing overflows, and no 16-bit input's quotient underflows to zero.
  static constexpr float kLift = 0x1p60f;
  static BQ_DEVICE bool can_divide_quickly(float divisor, uint32_t block_amax) {
    return kDtype != BQ_FLOAT32 && divisor >= 0x1p-60f && divisor <= 0x1p15f &&
           __uint_as_float(block_amax) <= 0x1p30f;
  }

  BQ_DEVICE void apply_recipe(float (&values)[BQ_RUN], uint32_t block_amax, float factor,
                              bool is_stochastic) const {
    const float zero = bq_input_zero(&recipe);
    if (bq_divides(&recipe) && can_divide_quickly(factor, block_amax)) {
      // These are the steps of a correctly rounded division, with one reciprocal for the whole run.
      const float divisor = factor * kLift, reciprocal = ptx::rcp_rn(divisor);
      map_values(values, [&](float x) {
        const float dividend = __fmaf_rn(x, kLift, zero), guess = dividend * reciprocal;
        return __fmaf_rn(-__fmaf_rn(guess, divisor, -dividend), reciprocal, guess);
      });
    } else if (bq_divides(&recipe)) {
      map_values(values, [&](float x) { return bq_apply_factor(true, x, zero, factor); });
    } else {
      // The factor is positive, so this is (x + zero) * factor.
      map_values(values, [&](float x) { return __fmaf_rn(x, factor, zero); });
    }
    if (bq_is_simple_recipe(&recipe)) return;
    if (kDtype != BQ_FLOAT32 && bq_rounds_product(&recipe)) {
      Fragment<kDtype> rounded;
#pragma unroll
      for (int i = 0; i < rounded.kWords; i++) rounded.words[i] = rounded.word_of(values, i);
      rounded.widen(values);
    }
    if (recipe.zero_sign == BQ_ZERO_SIGN_NEGATIVE) {
      map_values(values, [](float v) { return bq_apply_zero_sign(BQ_ZERO_SIGN_NEGATIVE, v); });
    } else if (recipe.zero_sign == BQ_ZERO_SIGN_NOT_POSITIVE) {
      map_values(values, [](float v) { return bq_apply_zero_sign(BQ_ZERO_SIGN_NOT_POSITIVE, v); });
    }
    if (recipe.ties != BQ_TIES_EVEN && !is_stochastic) {
      map_values(values, [&](float v) { return bq_break_ties(recipe.ties, v); });
    }
  }
};

}  // namespace bq
