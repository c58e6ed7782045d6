// The instruction sets, fastest first. Their kernels, table rows, feature checks and compiler flags
// all follow from this table, which the Makefile reads too. Each has a file here of its own name.
//
// ROW(name, base, lanes, products, tiles, flags, features, test)
//   base      the set that it extends, whose flags and test apply too
//   lanes     1 if its file has the lanes of portable.h, for casts, fusion and tensor-core recipes
//   products  1 if its file has the vocabulary of vector_products.h, for matmul_int4 and mmt4d.
//             Every set has the part of it that the integer recipes need
//   tiles     its mmt4d tiles, as tile_list.h takes them: (tallest M0, N0, pairs, quads)
//   features  what a CPU that fails the test lacks. features.c evaluates the test
#pragma once

// clang-format off
#define BQ_X86_64_ISAS(ROW) \
  ROW(amx, vnni, 0, 0, (0, 0, 0, 0), "-mamx-tile -mamx-int8", \
      "AMX, or the system's leave to use it", may_use_amx()) \
  ROW(vnni, avx512, 0, 1, (8, 16, 1, 1), "-mavx512vnni", \
      "AVX-512 VNNI", HAS("avx512vnni")) \
  ROW(avx512, avx2, 1, 1, (8, 16, 1, 0), "-mavx512f -mavx512bw -mavx512dq -mavx512vl", \
      "AVX-512 F, BW, DQ or VL", \
      HAS("avx512f") && HAS("avx512bw") && HAS("avx512dq") && HAS("avx512vl")) \
  ROW(avx2, portable, 1, 1, (4, 8, 1, 0), "-mavx2 -mfma -mf16c -mbmi2", \
      "AVX2, FMA, F16C or BMI2", HAS("avx2") && HAS("fma") && has_f16c() && HAS("bmi2"))

#define BQ_AARCH64_ISAS(ROW) \
  ROW(i8mm, dotprod, 0, 0, (0, 0, 0, 0), "-march=armv8.2-a+dotprod+i8mm", \
      "the 8-bit matrix instructions", HAS_SECOND(HWCAP2_I8MM)) \
  ROW(dotprod, neon, 0, 1, (4, 8, 0, 1), "-march=armv8.2-a+dotprod", \
      "the NEON dot product", HAS(HWCAP_ASIMDDP)) \
  ROW(neon, portable, 1, 1, (4, 8, 1, 0), "", "NEON", true)

#define BQ_PORTABLE_ISA(ROW) ROW(portable, portable, 1, 1, (0, 0, 0, 0), "", "", true)
// clang-format on

#if defined(__x86_64__)
#define BQ_SIMD_ISAS BQ_X86_64_ISAS
#elif defined(__aarch64__)
#define BQ_SIMD_ISAS BQ_AARCH64_ISAS
#else
#define BQ_SIMD_ISAS(ROW)
#endif

#define BQ_ISAS(ROW) BQ_SIMD_ISAS(ROW) BQ_PORTABLE_ISA(ROW)

// Expands to its other arguments if `column` is 1, and to nothing if it is 0.
#define BQ_IF(column, ...) BQ_IF_##column(__VA_ARGS__)
#define BQ_IF_0(...)
#define BQ_IF_1(...) __VA_ARGS__

// Each family's for_isa.c is compiled once for each set, with BQ_ISA as its name, BQ_ISA_FILE as
// its file and BQ_ISA_TILES as its tiles.
#define BQ_OF_ISA(prefix) BQ_JOIN(prefix, BQ_ISA)
#define BQ_JOIN(prefix, isa) BQ_JOIN_EXPANDED(prefix, isa)
#define BQ_JOIN_EXPANDED(prefix, isa) prefix##_##isa
