// What this CPU and its operating system support.
#pragma once

#include "core/base.h"
#include "cpu/isas/table.h"

// A CPU kernel's `needs`. The portable set is zero.
#define BQ_ISA_NUMBER(isa, ...) BQ_ISA_##isa,
enum { BQ_PORTABLE_ISA(BQ_ISA_NUMBER) BQ_SIMD_ISAS(BQ_ISA_NUMBER) };

// Why this CPU cannot run the instruction set, or null if it can.
const char *bq_cpu_unsupported_reason(uint32_t isa, int32_t device);

bool bq_is_zen5_or_later(void);
