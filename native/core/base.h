// Qualifiers for code that is compiled both as C11 for the CPU and as CUDA C++.
#pragma once

#include <stdbool.h>
#include <stdint.h>

#if defined(__CUDACC__)
#define BQ_INLINE static __host__ __device__ __forceinline__
#ifdef __CUDA_ARCH__
#define BQ_UNROLL _Pragma("unroll")
#else
#define BQ_UNROLL
#endif
#elif defined(BQ_SMALL_CODE) || !defined(__OPTIMIZE__)
// Forced inlining gives an unoptimized build huge stack frames, and makes an instrumented one
// take minutes to compile.
#define BQ_INLINE static inline __attribute__((unused))
#define BQ_UNROLL
#else
#define BQ_INLINE static inline __attribute__((always_inline, unused))
#define BQ_UNROLL _Pragma("GCC unroll 32")
#endif

#ifdef __cplusplus
#define BQ_EXTERN extern "C"
#else
#define BQ_EXTERN extern
#endif

#define BQ_COUNT(array) ((int)(sizeof(array) / sizeof((array)[0])))

BQ_INLINE int64_t bq_min(int64_t a, int64_t b) { return a < b ? a : b; }
BQ_INLINE int64_t bq_max(int64_t a, int64_t b) { return a > b ? a : b; }
BQ_INLINE int64_t bq_ceil_div(int64_t count, int64_t size) { return (count + size - 1) / size; }

// `multiple` is a power of two.
BQ_INLINE int64_t bq_round_up(int64_t count, int64_t multiple) {
  return (count + multiple - 1) & -multiple;
}
