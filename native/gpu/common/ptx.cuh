// Wrappers of inline PTX, each named for its instruction. A wrapper exists only for targets that
// have the instruction.
#pragma once

#include <stdint.h>

#define BQ_DEVICE __device__ __forceinline__

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
#define BQ_HAS_FP8_CONVERSION 1
#endif
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
#define BQ_HAS_TMA 1
#endif
// Only the architecture-specific ("a") targets have these, and the driver runs such code only on
// a card of exactly that capability.
// CUDA 12.8 has only a macro for each.
#if (defined(__CUDA_ARCH_SPECIFIC__) && __CUDA_ARCH__ >= 1000) ||                 \
    defined(__CUDA_ARCH_FEAT_SM100_ALL) || defined(__CUDA_ARCH_FEAT_SM101_ALL) || \
    defined(__CUDA_ARCH_FEAT_SM120_ALL)
#define BQ_HAS_MX_CONVERSION 1
#endif
// Where a TMA load lands. From sm_120 on, a load to a cluster's memory is a call into the driver,
// for which it reserves gigabytes. Toolkits before 12.8 have no other form, and no such target.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 1200
#define BQ_TMA_DESTINATION "shared::cta"
#else
#define BQ_TMA_DESTINATION "shared::cluster"
#endif

namespace bq::ptx {

// ---- Conversions. The first value lands in the low bits. ----

#define BQ_DEFINE_CVT_X4(name, type)                   \
  BQ_DEVICE uint32_t name(const float *v) {            \
    uint32_t bytes;                                    \
    asm("{ .reg .b16 low, high;"                       \
        "cvt.rn.satfinite." type                       \
        ".f32 low, %2, %1;"                            \
        "cvt.rn.satfinite." type                       \
        ".f32 high, %4, %3;"                           \
        "mov.b32 %0, {low, high}; }"                   \
        : "=r"(bytes)                                  \
        : "f"(v[0]), "f"(v[1]), "f"(v[2]), "f"(v[3])); \
    return bytes;                                      \
  }

#ifdef BQ_HAS_FP8_CONVERSION
BQ_DEFINE_CVT_X4(cvt_e4m3x4, "e4m3x2")
BQ_DEFINE_CVT_X4(cvt_e5m2x4, "e5m2x2")

BQ_DEVICE uint32_t cvt_e4m3(float value) {
  uint16_t pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, 0f00000000, %1;" : "=h"(pair) : "f"(value));
  return pair;
}

BQ_DEVICE float cvt_f32_e4m3(uint32_t code) {
  float value;
  asm("{ .reg .b32 pair; .reg .b16 low, high;"
      "cvt.rn.f16x2.e4m3x2 pair, %1; mov.b32 {low, high}, pair; cvt.f32.f16 %0, low; }"
      : "=f"(value)
      : "h"(static_cast<uint16_t>(code)));
  return value;
}
#endif

#ifdef BQ_HAS_MX_CONVERSION
BQ_DEFINE_CVT_X4(cvt_e2m3x4, "e2m3x2")
BQ_DEFINE_CVT_X4(cvt_e3m2x4, "e3m2x2")

BQ_DEVICE uint32_t cvt_e2m1x8(const float *v) {
  uint32_t nibbles;
  asm("{ .reg .b8 a, b, c, d;"
      "cvt.rn.satfinite.e2m1x2.f32 a, %2, %1;"
      "cvt.rn.satfinite.e2m1x2.f32 b, %4, %3;"
      "cvt.rn.satfinite.e2m1x2.f32 c, %6, %5;"
      "cvt.rn.satfinite.e2m1x2.f32 d, %8, %7;"
      "mov.b32 %0, {a, b, c, d}; }"
      : "=r"(nibbles)
      : "f"(v[0]), "f"(v[1]), "f"(v[2]), "f"(v[3]), "f"(v[4]), "f"(v[5]), "f"(v[6]), "f"(v[7]));
  return nibbles;
}

BQ_DEVICE uint32_t cvt_rp_ue8m0(float value) {
  uint16_t pair;
  asm("cvt.rp.satfinite.ue8m0x2.f32 %0, 0f00000000, %1;" : "=h"(pair) : "f"(value));
  return pair;
}
#endif

#undef BQ_DEFINE_CVT_X4

BQ_DEVICE uint32_t cvt_bf16x2(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  return pair;
}

BQ_DEVICE uint32_t cvt_f16x2(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  return pair;
}

BQ_DEVICE uint32_t cvt_rz_f16x2(float low, float high) {
  uint32_t pair;
  asm("cvt.rz.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  return pair;
}

BQ_DEVICE float cvt_f32_f16(uint32_t bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(static_cast<uint16_t>(bits)));
  return value;
}

// Returns 1 / value, correctly rounded, for a value below 2^126, and NaN for zero. It is the
// compiler's own sequence for rcp.rn without the branch for other values, so that two can overlap.
BQ_DEVICE float rcp_rn(float value) {
  const float lift = value < 0x1p-126f ? 0x1p32f : 1.0f, lifted = value * lift;
  float guess;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(guess) : "f"(lifted));
  return __fmaf_rn(guess, -__fmaf_rn(lifted, guess, -1.0f), guess) * lift;
}

// Like __byte_perm, but a selector's top bit fills the byte with its own sign.
BQ_DEVICE uint32_t prmt(uint32_t low, uint32_t high, uint32_t selectors) {
  uint32_t bytes;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(selectors));
  return bytes;
}

// Returns the bits of `ones` where the mask has ones, and elsewhere those of `zeros`.
BQ_DEVICE uint32_t lop3_select(uint32_t ones, uint32_t zeros, uint32_t mask) {
  asm("lop3.b32 %0, %0, %1, %2, 0xE4;" : "+r"(ones) : "r"(zeros), "r"(mask));
  return ones;
}

// Stops the compiler from dropping the loads behind a value that nothing reads.
BQ_DEVICE void keep_alive(uint32_t value) {
  asm volatile(
      "{ .reg .pred never; setp.eq.u32 never, %0, 0x9E3779B9; @never nanosleep.u32 0; }" ::"r"(
          value));
}

// Stops the compiler from computing a value again wherever it is used.
BQ_DEVICE uint32_t opaque(uint32_t value) {
  asm volatile("" : "+r"(value));
  return value;
}

template <class Byte>
BQ_DEVICE Byte *opaque(Byte *address) {
  asm volatile("" : "+l"(address));
  return address;
}

// ---- Minima and maxima ----

// Limits the magnitude of both halves, and keeps their signs. NaN becomes the limit.
BQ_DEVICE uint32_t min_xorsign_abs_f16x2(uint32_t pair, uint32_t limits) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 860
  asm("min.xorsign.abs.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(limits));
#else
  asm("min.f16x2 %0, %0, %1; max.f16x2 %0, %0, %2;"
      : "+r"(pair)
      : "r"(limits), "r"(limits | 0x80008000));
#endif
  return pair;
}

BQ_DEVICE float min_nan(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// The max_abs wrappers return the larger magnitude of two floats, or of each half of two packed
// pairs. The result's sign is arbitrary.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 860
#define BQ_MAX_ABS(nan, type, magnitudes) \
  asm("max" nan ".xorsign.abs." type " %0, %0, %1;" : "+r"(a) : "r"(b))
#else
#define BQ_MAX_ABS(nan, type, magnitudes) \
  asm("max" nan "." type " %0, %1, %2;" : "=r"(a) : "r"(a & magnitudes), "r"(b & magnitudes))
#endif
#define BQ_DEFINE_MAX_ABS(name, type, magnitudes)   \
  template <bool kKeepNan>                          \
  BQ_DEVICE uint32_t name(uint32_t a, uint32_t b) { \
    if constexpr (kKeepNan) {                       \
      BQ_MAX_ABS(".NaN", type, magnitudes);         \
    } else {                                        \
      BQ_MAX_ABS("", type, magnitudes);             \
    }                                               \
    return a;                                       \
  }
BQ_DEFINE_MAX_ABS(max_abs_f32, "f32", 0x7FFFFFFFu)
BQ_DEFINE_MAX_ABS(max_abs_bf16x2, "bf16x2", 0x7FFF7FFFu)
BQ_DEFINE_MAX_ABS(max_abs_f16x2, "f16x2", 0x7FFF7FFFu)
#undef BQ_DEFINE_MAX_ABS
#undef BQ_MAX_ABS

// ---- Shared memory, by its 32-bit addresses ----

BQ_DEVICE uint32_t cvta_to_shared(const void *pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

template <class Value>
BQ_DEVICE Value &shared(uint32_t address) {
  return *static_cast<Value *>(__cvta_shared_to_generic(address));
}

// Loads four 8 x 8 matrices of 16-bit elements, transposed. Lanes 8i to 8i + 7 give the addresses
// of matrix i's rows. From each matrix a lane gets rows 2 * (lane % 4) and the next, of column lane
// / 4.
BQ_DEVICE void ldmatrix_trans(uint32_t address, uint32_t *words) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(address)
               : "memory");
}

// Starts a copy of 16 bytes to shared memory. The first `bytes` come from `source`, and the rest
// are zero.
BQ_DEVICE void cp_async(uint32_t address, const void *source, uint32_t bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(source),
               "r"(bytes)
               : "memory");
}

// Waits until this thread's cp_async copies are done.
BQ_DEVICE void cp_async_wait_all() { asm volatile("cp.async.wait_all;" ::: "memory"); }

BQ_DEVICE void prefetch_l2_evict_last(const void *address) {
  asm volatile("prefetch.global.L2::evict_last [%0];" ::"l"(address));
}

// ---- Programmatic dependent launch (PDL). Older cards run launches one after the other. ----

// Lets the next kernel start, if it was launched with PDL.
BQ_DEVICE void pdl_launch_dependents() {
#ifdef BQ_HAS_TMA
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Waits until the previous kernel has ended and its writes are visible.
BQ_DEVICE void pdl_wait() {
#ifdef BQ_HAS_TMA
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// ---- Barriers ----

// Synchronizes this many threads of the CTA on a named barrier. Barrier 0 is __syncthreads's.
template <int kBarrier = 1>
BQ_DEVICE void bar_sync(uint32_t threads) {
  asm volatile("bar.sync %0, %1;" ::"n"(kBarrier), "r"(threads) : "memory");
}

BQ_DEVICE void mbarrier_init(uint64_t *barrier, uint32_t arrivals) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(cvta_to_shared(barrier)), "r"(arrivals)
               : "memory");
}

BQ_DEVICE void mbarrier_arrive(uint64_t *barrier) {
  asm volatile(
      "{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }" ::"r"(cvta_to_shared(barrier))
      : "memory");
}

// Arrives on the barrier once this thread's cp_async copies are done.
BQ_DEVICE void cp_async_mbarrier_arrive(uint64_t *barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(cvta_to_shared(barrier))
               : "memory");
}

#ifdef BQ_HAS_TMA
#define BQ_POLL "try_wait"
#else
#define BQ_POLL "test_wait"
#endif
// Waits until the phase of this parity has completed. On a new barrier, parity 1 passes at once.
BQ_DEVICE void mbarrier_wait(uint64_t *barrier, uint32_t parity) {
  uint32_t done;
  do {
    asm volatile("{ .reg .pred done; mbarrier." BQ_POLL
                 ".parity.shared.b64 done, [%1], %2;"
                 "selp.u32 %0, 1, 0, done; }"
                 : "=r"(done)
                 : "r"(cvta_to_shared(barrier)), "r"(parity)
                 : "memory");
  } while (!done);
}
#undef BQ_POLL

// ---- The tensor memory accelerator (TMA) ----

#ifdef BQ_HAS_TMA
// Orders this thread's ordinary shared-memory accesses before later TMA operations.
BQ_DEVICE void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Adds `bytes` to the barrier's pending transaction count. The phase cannot complete until TMA has
// delivered them, so call this before issuing the load.
BQ_DEVICE void mbarrier_expect_tx(uint64_t *barrier, uint32_t bytes) {
  asm volatile("mbarrier.expect_tx.shared.b64 [%0], %1;" ::"r"(cvta_to_shared(barrier)), "r"(bytes)
               : "memory");
}

// Loads the box at column x and row y into shared memory, and counts its bytes on the barrier.
BQ_DEVICE void cp_async_bulk_tensor_load(uint32_t address, const void *map, int32_t x, int32_t y,
                                         uint64_t *barrier) {
  asm volatile("cp.async.bulk.tensor.2d." BQ_TMA_DESTINATION
               ".global.mbarrier::complete_tx::bytes"
               " [%0], [%1, {%2, %3}], [%4];" ::"r"(address),
               "l"(map), "r"(x), "r"(y), "r"(cvta_to_shared(barrier))
               : "memory");
}

BQ_DEVICE void cp_async_bulk_tensor_store(const void *map, int32_t x, int32_t y, uint32_t address) {
  asm volatile(
      "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];" ::"l"(map),
      "r"(x), "r"(y), "r"(address)
      : "memory");
}

// These two take a tensor map of five axes, and the three outer coordinates.
BQ_DEVICE void cp_async_bulk_tensor_load(uint32_t address, const void *map, int32_t x, int32_t y,
                                         const int32_t *outer, uint64_t *barrier) {
  asm volatile("cp.async.bulk.tensor.5d." BQ_TMA_DESTINATION
               ".global.mbarrier::complete_tx::bytes"
               " [%0], [%1, {%2, %3, %4, %5, %6}], [%7];" ::"r"(address),
               "l"(map), "r"(x), "r"(y), "r"(outer[0]), "r"(outer[1]), "r"(outer[2]),
               "r"(cvta_to_shared(barrier))
               : "memory");
}

BQ_DEVICE void cp_async_bulk_tensor_store(const void *map, int32_t x, int32_t y,
                                          const int32_t *outer, uint32_t address) {
  asm volatile(
      "cp.async.bulk.tensor.5d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4, %5}], [%6];" ::
          "l"(map),
      "r"(x), "r"(y), "r"(outer[0]), "r"(outer[1]), "r"(outer[2]), "r"(address)
      : "memory");
}

// Commits this thread's TMA stores, and waits until they have read their shared memory.
BQ_DEVICE void cp_async_bulk_commit_and_wait_read() {
  asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::: "memory");
}
#endif

}  // namespace bq::ptx
