// What the kernels assume of the caches. Only speed depends on it.
#pragma once

#include "core/base.h"

enum { BQ_CACHE_LINE = 64 };

// A prefetch cannot fault, so it may run past the end of a buffer.
BQ_INLINE void bq_prefetch_at(const void *base, int64_t offset) {
  __builtin_prefetch((const void *)((uintptr_t)base + (uintptr_t)offset));
}

// The same into the L2 cache, which can wait for more lines at once.
BQ_INLINE void bq_prefetch_to_l2(const void *base, int64_t offset) {
  __builtin_prefetch((const void *)((uintptr_t)base + (uintptr_t)offset), 0, 2);
}
