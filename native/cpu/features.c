#define _DEFAULT_SOURCE  // for syscall
#include "cpu/features.h"

#include <stdatomic.h>
#include <stddef.h>

// The tests in isas/table.h are written with HAS.
#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>

// The builtin also checks that the operating system saves the wider registers.
#define HAS(feature) (__builtin_cpu_init(), __builtin_cpu_supports(feature))

static bool has_f16c(void) {
  unsigned a, b, c = 0, d;
  __get_cpuid(1, &a, &b, &c, &d);
  return c & bit_F16C;
}

// Linux gives a process the tile registers only on request. It refuses if a thread's alternate
// signal stack is too small for them.
static bool may_use_amx(void) {
  enum { AMX_TILE_AND_INT8 = 3 << 24, REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
  unsigned a, b, c, d = 0;
  __get_cpuid_count(7, 0, &a, &b, &c, &d);
  return (d & AMX_TILE_AND_INT8) == AMX_TILE_AND_INT8 &&
         syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) == 0;
}
#elif defined(__linux__)
#include <sys/auxv.h>

#define HAS(capability) (getauxval(AT_HWCAP) & (capability))
#define HAS_SECOND(capability) (getauxval(AT_HWCAP2) & (capability))
#else
#define HAS(capability) false
#define HAS_SECOND(capability) false
#endif

static bool detect_zen5_or_later(void) {
#ifdef __x86_64__
  unsigned a = 0, vendor = 0, b, c, d;
  __get_cpuid(0, &a, &vendor, &c, &d);
  __get_cpuid(1, &a, &b, &c, &d);
  const unsigned family = (a >> 8 & 15) + (a >> 20 & 255);
  return vendor == signature_AMD_ebx && family >= 0x1A;
#else
  return false;
#endif
}

enum { ZEN5_OR_LATER = 31 };

static bool detect(uint32_t feature) {
#define DETECT(isa, base, lanes, products, tiles, flags, features, test) \
  if (feature == BQ_ISA_##isa) return test;
  BQ_ISAS(DETECT)
  return detect_zen5_or_later();
}

// Each test runs when it is first needed, so only a product asks for AMX. The answer is cached,
// because CPUID traps in a virtual machine. Racing threads store the same value.
static bool has(uint32_t feature) {
  enum { UNKNOWN, ABSENT, PRESENT };
  static _Atomic uint8_t cached[ZEN5_OR_LATER + 1];
  uint8_t answer = atomic_load_explicit(&cached[feature], memory_order_relaxed);
  if (answer == UNKNOWN) {
    answer = detect(feature) ? PRESENT : ABSENT;
    atomic_store_explicit(&cached[feature], answer, memory_order_relaxed);
  }
  return answer == PRESENT;
}

const char *bq_cpu_unsupported_reason(uint32_t isa, int32_t device) {
#define DESCRIBE(isa, base, lanes, products, tiles, flags, features, test) \
  [BQ_ISA_##isa] = {BQ_ISA_##base, "this CPU lacks " features},
  static const struct {
    uint32_t base;
    const char *reason;
  } isas[] = {BQ_ISAS(DESCRIBE)};
  (void)device;
  for (; isa != BQ_ISA_portable; isa = isas[isa].base) {
    if (!has(isa)) return isas[isa].reason;
  }
  return NULL;
}

bool bq_is_zen5_or_later(void) { return has(ZEN5_OR_LATER); }
