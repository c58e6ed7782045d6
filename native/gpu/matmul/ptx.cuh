// The PTX that only matrix products use. It stands apart from common/ptx.cuh because that file is
// part of the key of every kernel that NVRTC has cached.
#pragma once

#include "blockquant.h"
#include "gpu/common/ptx.cuh"

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define BQ_HAS_WGMMA 1
#endif

namespace bq::ptx {

// ---- Pairs of bfloat16 or float16 in one register. kDtype is a bq_dtype. ----

template <int kDtype>
BQ_DEVICE uint32_t fma_x2(uint32_t a, uint32_t b, uint32_t c) {
  if constexpr (kDtype == BQ_BFLOAT16) {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  } else {
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  }
  return a;
}

// Before sm_90, bfloat16 has only a multiply-add. Adding -0 changes no product.
template <int kDtype>
BQ_DEVICE uint32_t mul_x2(uint32_t a, uint32_t b) {
#if __CUDA_ARCH__ >= 900
  if constexpr (kDtype == BQ_BFLOAT16) {
    asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  } else {
    asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  }
  return a;
#else
  return fma_x2<kDtype>(a, b, 0x80008000);
#endif
}

template <int kDtype>
BQ_DEVICE uint32_t cvt_x2(float low, float high) {
  return kDtype == BQ_BFLOAT16 ? cvt_bf16x2(low, high) : cvt_f16x2(low, high);
}

#ifdef BQ_HAS_FP8_CONVERSION
BQ_DEVICE uint32_t cvt_f16x2_e4m3x2(uint16_t codes) {
  uint32_t pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(codes));
  return pair;
}
#endif

BQ_DEVICE uint32_t max_bf16x2(uint32_t a, uint32_t b) {
  asm("max.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

// Copies the low or the high half into both. The assembler folds it into the next operation.
BQ_DEVICE uint32_t mov_broadcast_half(uint32_t pair, int half) {
  if (half) {
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %0; mov.b32 %0, {high, high}; }" : "+r"(pair));
  } else {
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %0; mov.b32 %0, {low, low}; }" : "+r"(pair));
  }
  return pair;
}

// A value that all lanes share. After the shuffle the assembler knows that it is uniform, and
// cannot derive it again in a loop from slow special registers.
BQ_DEVICE uint32_t shfl_uniform(uint32_t value) { return __shfl_sync(0xFFFFFFFF, value, 0); }

// ---- mma.sync and its loads ----

template <int kDtype>
BQ_DEVICE void mma_m16n8k16(float *d, const uint32_t *a, const uint32_t *b) {
#define BQ_MMA(type)                                                         \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (kDtype == BQ_BFLOAT16) {
    BQ_MMA("bf16");
  } else {
    BQ_MMA("f16");
  }
#undef BQ_MMA
}

// Four 8 x 8 matrices of 16-bit elements, whose rows lanes 8i to 8i + 7 address. From each, a lane
// gets columns 2 * (lane % 4) and the next, of row lane / 4.
BQ_DEVICE void ldmatrix_x4(uint32_t address, uint32_t *words) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(address)
               : "memory");
}

// Like cp_async, but through L1, for bytes that other warps of the SM copy too.
BQ_DEVICE void cp_async_ca(uint32_t address, const void *source, uint32_t bytes) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(source),
               "r"(bytes)
               : "memory");
}

BQ_DEVICE void cp_async_commit_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kPending>
BQ_DEVICE void cp_async_wait_group() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

#ifdef BQ_HAS_WGMMA

// ---- Clusters ----

// The address that `address` has in the shared memory of another CTA of the cluster.
BQ_DEVICE uint32_t mapa(uint32_t address, uint32_t rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

// Returns once every thread of the cluster has called this. It orders no memory access.
BQ_DEVICE void barrier_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

BQ_DEVICE void fence_mbarrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// Arrives on a barrier whose address comes from mapa. A predicate spares the main loop a branch.
BQ_DEVICE void mbarrier_arrive_cluster(uint32_t barrier, bool enabled) {
  asm volatile(
      "{ .reg .pred enabled; setp.ne.b32 enabled, %1, 0;"
      "@enabled mbarrier.arrive.shared::cluster.b64 _, [%0]; }" ::"r"(barrier),
      "r"(uint32_t{enabled})
      : "memory");
}

BQ_DEVICE void mbarrier_arrive_expect_tx(uint64_t *barrier, uint32_t bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(cvta_to_shared(barrier)),
               "r"(bytes)
               : "memory");
}

// Stores four floats in another CTA, and counts their bytes on a barrier there. Both addresses
// come from mapa.
BQ_DEVICE void st_async(uint32_t address, const float *values, uint32_t barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, "
      "[%5];" ::"r"(address),
      "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3]), "r"(barrier)
      : "memory");
}

// ---- TMA ----

// True in one lane. Unlike a test of the lane's index, it lets the assembler issue TMA directly.
BQ_DEVICE bool elect_sync() {
  uint32_t elected;
  asm volatile(
      "{ .reg .pred elected; elect.sync _|elected, 0xFFFFFFFF; selp.u32 %0, 1, 0, elected; }"
      : "=r"(elected));
  return elected;
}

// Loads contiguous bytes, a multiple of 16 of them, and counts them on the barrier.
BQ_DEVICE void cp_async_bulk(uint32_t address, const void *source, uint32_t bytes,
                             uint64_t *barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(address),
      "l"(source), "r"(bytes), "r"(cvta_to_shared(barrier))
      : "memory");
}

BQ_DEVICE void prefetch_tensormap(const void *map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(map) : "memory");
}

// Loads one box to the same address in both CTAs of a pair, and counts it on both barriers.
BQ_DEVICE void cp_async_bulk_tensor_multicast(uint32_t address, const void *map, int32_t x,
                                              int32_t y, uint64_t *barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(address),
      "l"(map), "r"(x), "r"(y), "r"(cvta_to_shared(barrier)), "h"(uint16_t{3})
      : "memory");
}

// ---- wgmma ----

template <int kRegisters>
BQ_DEVICE void setmaxnreg_inc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
BQ_DEVICE void setmaxnreg_dec() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

BQ_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

BQ_DEVICE void wgmma_commit_group() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int kPending>
BQ_DEVICE void wgmma_wait_group() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving a use of these registers across a wgmma fence or wait.
template <int kCount>
BQ_DEVICE void pin(float (&values)[kCount]) {
#pragma unroll
  for (float &value : values) asm volatile("" : "+f"(value)::"memory");
}

template <int kCount>
BQ_DEVICE void pin(uint32_t (&values)[kCount]) {
#pragma unroll
  for (uint32_t &value : values) asm volatile("" : "+r"(value)::"memory");
}

// A shared address as a descriptor holds it: within its own CTA, and in units of 16 bytes.
BQ_DEVICE uint32_t wgmma_address(uint32_t address) { return address >> 4 & 0x3FFF; }

// The descriptor of a B operand whose rows are 128 swizzled bytes, in groups of eight.
BQ_DEVICE uint64_t wgmma_descriptor(uint32_t address) {
  constexpr uint64_t kSwizzle128 = uint64_t{1} << 62, kGroupPitch = uint64_t{1024 >> 4} << 32;
  return kSwizzle128 | kGroupPitch | address;
}

// The accumulators' operand numbers and constraints for each width. Each extends the one before.
#define BQ_NAMES_8 "%0, %1, %2, %3"
#define BQ_NAMES_16 BQ_NAMES_8 ", %4, %5, %6, %7"
#define BQ_NAMES_32 BQ_NAMES_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define BQ_NAMES_64 \
  BQ_NAMES_32 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define BQ_NAMES_128                                                                 \
  BQ_NAMES_64                                                                        \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define BQ_NAMES_176                                                                 \
  BQ_NAMES_128                                                                       \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79" \
  ", %80, %81, %82, %83, %84, %85, %86, %87"
#define BQ_SUMS_8(d) "+f"((d)[0]), "+f"((d)[1]), "+f"((d)[2]), "+f"((d)[3])
#define BQ_SUMS_16(d) BQ_SUMS_8(d), BQ_SUMS_8(d + 4)
#define BQ_SUMS_32(d) BQ_SUMS_16(d), BQ_SUMS_16(d + 8)
#define BQ_SUMS_64(d) BQ_SUMS_32(d), BQ_SUMS_32(d + 16)
#define BQ_SUMS_128(d) BQ_SUMS_64(d), BQ_SUMS_64(d + 32)
#define BQ_SUMS_176(d) BQ_SUMS_128(d), BQ_SUMS_32(d + 64), BQ_SUMS_16(d + 80)

#define BQ_WGMMA_OF_TYPE(width, type, inputs, flag)                                \
  asm volatile("{ .reg .pred accumulates; setp.ne.b32 accumulates, " flag          \
               ", 0;"                                                              \
               "wgmma.mma_async.sync.aligned.m64n" #width "k16.f32." type "." type \
               " {" BQ_NAMES_##width "}, " inputs ", accumulates, 1, 1, 0; }"      \
               : BQ_SUMS_##width(d)                                                \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(accumulates))
#define BQ_WGMMA(width, inputs, flag)                                             \
  template <int kDtype>                                                           \
  BQ_DEVICE void wgmma(float (&d)[width / 2], const uint32_t (&a)[4], uint64_t b, \
                       uint32_t accumulates) {                                    \
    if constexpr (kDtype == BQ_BFLOAT16) {                                        \
      BQ_WGMMA_OF_TYPE(width, "bf16", inputs, flag);                              \
    } else {                                                                      \
      BQ_WGMMA_OF_TYPE(width, "f16", inputs, flag);                               \
    }                                                                             \
  }

// One step of 64 x width x 16, with A in registers: d = a * b, plus d if it accumulates.
BQ_WGMMA(8, "{%4, %5, %6, %7}, %8", "%9")
BQ_WGMMA(16, "{%8, %9, %10, %11}, %12", "%13")
BQ_WGMMA(32, "{%16, %17, %18, %19}, %20", "%21")
BQ_WGMMA(64, "{%32, %33, %34, %35}, %36", "%37")
BQ_WGMMA(128, "{%64, %65, %66, %67}, %68", "%69")
BQ_WGMMA(176, "{%88, %89, %90, %91}, %92", "%93")

#endif

}  // namespace bq::ptx

namespace bq {

// These kernels may start while the launch before them runs. Each warp calls this just before it
// first touches global memory, so that as much as possible of its set-up overlaps that launch.
BQ_DEVICE void await_previous_launch() {
  ptx::pdl_wait();
  ptx::pdl_launch_dependents();
}

}  // namespace bq
