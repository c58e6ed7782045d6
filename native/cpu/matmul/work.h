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

// Returns the products that take as long as this many rows do. Reading and expanding the weights
// costs about as much as one more row.
BQ_INLINE double bq_product_work(int64_t rows, int64_t inputs, int64_t outputs) {
  return (double)(rows + 1) * (double)inputs * (double)outputs;
}

// Tasks of several panels keep a stream of weights, and its prefetching, on one core. Several tasks
// for each thread even out their speeds, but each begins by waiting for memory, so none is short.
BQ_INLINE int64_t bq_panels_per_task(int64_t panels, int32_t threads, double work) {
  const int32_t most_tasks = 8, least_work = 4 * BQ_PRODUCTS_PER_THREAD;
  const int32_t tasks_per_thread = bq_threads_for(most_tasks, work / threads, least_work);
  return bq_max(1, bq_ceil_div(panels, threads * tasks_per_thread));
}
