#define _GNU_SOURCE
#include "cpu/openmp.h"

#include <dlfcn.h>
#include <stdatomic.h>

#include "core/status.h"
#include "cpu/float_mode.h"

// gcc compiles `#pragma omp parallel` to this call, which LLVM's and Intel's runtimes take too.
typedef void (*parallel_function)(void (*member)(void *), void *data, unsigned threads,
                                  unsigned flags);
typedef int (*query_function)(void);

static _Atomic parallel_function parallel;  // null unless OpenMP is chosen
static _Atomic query_function team_size, own_number;

bq_status bq_set_pool(int32_t pool) {
  BQ_TRY(bq_require_range("pool", pool, 0, BQ_POOL_OPENMP));
  if (pool == BQ_POOL_OWN) {
    parallel = NULL;
    return BQ_OK;
  }
  void *region = dlsym(RTLD_DEFAULT, "GOMP_parallel");
  void *size = dlsym(RTLD_DEFAULT, "omp_get_max_threads");
  void *number = dlsym(RTLD_DEFAULT, "omp_get_thread_num");
  if (!region || !size || !number) {
    return bq_fail(BQ_UNSUPPORTED, "this process has no OpenMP runtime among its global symbols");
  }
  team_size = (query_function)size;
  own_number = (query_function)number;
  parallel = (parallel_function)region;
  return BQ_OK;
}

typedef struct region {
  int32_t threads;
  void (*work)(void);
} region;

static void take_part(void *shared) {
  const region *all = shared;
  if (own_number() >= all->threads) return;
  const bq_float_mode programs_mode = bq_enter_float_mode();
  all->work();
  bq_leave_float_mode(programs_mode);
}

bool bq_run_on_openmp(int32_t threads, void (*work)(void)) {
  const parallel_function run = parallel;
  if (!run) return false;
  // A team often has a thread for each core, where our default has one for each of its two CPUs.
  const int size = team_size();
  if (size < 2 || threads > 2 * size) return false;
  // The whole team enters, since libgomp ends the threads that a smaller region leaves out.
  run(take_part, &(region){threads, work}, 0, 0);
  return true;
}
