#include "cpu/features.h"

#include <stdatomic.h>
#include <stddef.h>

// The tests in isas/table.h are written with HAS.
#if defined(__x86_64__)
#include <cpuid.h>

// The builtin also checks that the operating system saves the wider registers.
#define HAS(feature) (__builtin_cpu_init(), __builtin_cpu_supports(feature))

static bool has_f16c(void) {
  unsigned a, b, c = 0, d;
  __get_cpuid(1, &a, &b, &c, &d);
  return c & bit_F16C;
}
#elif defined(__linux__)
#include <sys/auxv.h>

#define HAS(capability) (getauxval(AT_HWCAP) & (capability))
#else
#define HAS(capability) false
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

#define ZEN5_OR_LATER (1u << 31)

// Returns a bit for each instruction set whose own test passes, so never zero. The answer is
// cached, because CPUID traps in a virtual machine. Racing threads store the same value.
static uint32_t features(void) {
  static _Atomic uint32_t cached;
  uint32_t found = atomic_load_explicit(&cached, memory_order_relaxed);
  if (found) return found;
#define DETECT(isa, base, lanes, products, tiles, flags, features, test) \
  if (test) found |= 1u << BQ_ISA_##isa;
  BQ_ISAS(DETECT)
  if (detect_zen5_or_later()) found |= ZEN5_OR_LATER;
  atomic_store_explicit(&cached, found, memory_order_relaxed);
  return found;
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
    if (!(features() >> isa & 1)) return isas[isa].reason;
  }
  return NULL;
}

bool bq_is_zen5_or_later(void) { return features() & ZEN5_OR_LATER; }
