// How many threads a call is worth.
#pragma once

#include "core/base.h"
#include "cpu/threads.h"

// A thread's share should take several microseconds, or handing it over costs more than it saves.
enum { BQ_BYTES_PER_THREAD = 1 << 16, BQ_PRODUCTS_PER_THREAD = 1 << 18 };

BQ_INLINE int32_t bq_threads_for(int32_t threads, double work, int32_t work_per_thread) {
  const double worthwhile = work / work_per_thread;
  return worthwhile >= threads ? threads : worthwhile < 1 ? 1 : (int32_t)worthwhile;
}

// Tasks of several panels keep a stream of weights, and its prefetching, on one core.
BQ_INLINE int64_t bq_panels_per_task(int64_t panels, int32_t threads) {
  const int tasks_per_thread = 8;
  return bq_max(1, panels / (threads * tasks_per_thread));
}
