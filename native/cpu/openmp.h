// Running on the threads of an OpenMP runtime that the process has loaded. The library is not
// linked with one, since two runtimes in a process would compete as two pools do.
#pragma once

#include <stdbool.h>
#include <stdint.h>

// Calls `work` on up to this many of OpenMP's threads, the caller's among them, and waits for all.
// Returns false, having done nothing, if bq_set_pool has not chosen OpenMP or its team is too
// small.
bool bq_run_on_openmp(int32_t threads, void (*work)(void));
