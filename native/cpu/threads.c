#define _GNU_SOURCE
#include "cpu/threads.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <time.h>
#include <unistd.h>

#include "core/status.h"
#include "cpu/float_mode.h"
#include "cpu/openmp.h"

// Waking a sleeper costs tens of microseconds, as much as a small call, so waiters poll first.
enum { POLL_NANOSECONDS = 100000 };

// `gate` packs what a worker needs to join a round in one atomic step, so that a caller never
// waits for a worker that woke too late to help.
#define VACANCY UINT64_C(1)          // bits 0-15: workers that may still join
#define WORKING (UINT64_C(1) << 16)  // bits 16-31: workers that have joined and not finished
#define VACANCIES (WORKING - 1)

typedef struct pool {
  atomic_flag in_use;
  _Atomic uint64_t gate;
  _Atomic int sleepers;
  pthread_mutex_t lock;
  pthread_cond_t opened;
  pthread_cond_t drained;
  int workers;
  bq_task task;
  void *shared;
  int64_t count;
  _Alignas(64) _Atomic int64_t next;
} pool;

#define EMPTY_POOL                     \
  {.in_use = ATOMIC_FLAG_INIT,         \
   .lock = PTHREAD_MUTEX_INITIALIZER,  \
   .opened = PTHREAD_COND_INITIALIZER, \
   .drained = PTHREAD_COND_INITIALIZER}

static pool the_pool = EMPTY_POOL;
static _Atomic int32_t default_threads;

// A forked child has no workers, and may have inherited held locks. OpenMP would wait for its own.
static void forget_pool(void) {
  the_pool = (pool)EMPTY_POOL;
  bq_set_pool(BQ_POOL_OWN);
}

__attribute__((constructor)) static void watch_for_forks(void) {
  pthread_atfork(NULL, NULL, forget_pool);
}

static int32_t available_cpus(void) {
#ifdef __linux__
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) return CPU_COUNT(&allowed);
#endif
  return (int32_t)bq_max(1, bq_min(sysconf(_SC_NPROCESSORS_ONLN), BQ_MAX_THREADS));
}

bq_status bq_set_threads(int32_t threads) {
  BQ_TRY(bq_require_range("threads", threads, 0, BQ_MAX_THREADS));
  default_threads = threads;
  return BQ_OK;
}

int32_t bq_get_threads(void) {
  int32_t threads = default_threads;
  if (threads) return threads;
  const int32_t available = available_cpus();
  return atomic_compare_exchange_strong(&default_threads, &threads, available) ? available
                                                                               : threads;
}

static int64_t nanoseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

static bool has_vacancy(void) { return the_pool.gate & VACANCIES; }
static bool is_drained(void) { return the_pool.gate == 0; }

static void wait_until(bool (*ready)(void), pthread_cond_t *signal) {
  for (const int64_t start = nanoseconds(); nanoseconds() - start < POLL_NANOSECONDS;) {
    if (ready()) return;
    sched_yield();
  }
  pthread_mutex_lock(&the_pool.lock);
  the_pool.sleepers++;
  while (!ready()) pthread_cond_wait(signal, &the_pool.lock);
  the_pool.sleepers--;
  pthread_mutex_unlock(&the_pool.lock);
}

// Wakes sleepers after `gate` has changed. No wake-up is lost, because a waiter counts itself a
// sleeper before it looks at `gate` for the last time.
static void wake(pthread_cond_t *signal, int count) {
  if (!the_pool.sleepers) return;
  pthread_mutex_lock(&the_pool.lock);
  while (count--) pthread_cond_signal(signal);
  pthread_mutex_unlock(&the_pool.lock);
}

static void run_tasks(void) {
  for (int64_t index; (index = the_pool.next++) < the_pool.count;) {
    the_pool.task(the_pool.shared, index);
  }
}

static void *work(void *unused) {
  bq_enter_float_mode();
  for (;;) {
    wait_until(has_vacancy, &the_pool.opened);
    uint64_t gate = the_pool.gate;
    if (gate & VACANCIES &&
        atomic_compare_exchange_weak(&the_pool.gate, &gate, gate - VACANCY + WORKING)) {
      run_tasks();
      if (atomic_fetch_sub(&the_pool.gate, WORKING) == WORKING) wake(&the_pool.drained, 1);
    }
  }
  return unused;
}

// If the system refuses a thread, the work is shared among those there are.
static void grow_pool(int workers) {
  pthread_attr_t attributes;
  if (pthread_attr_init(&attributes) != 0) return;
  pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
  pthread_attr_setstacksize(&attributes, BQ_WORKER_STACK);
  // Signals sent to the process belong to the application's threads. Faults stay deliverable.
  sigset_t blocked, saved;
  sigfillset(&blocked);
  sigdelset(&blocked, SIGSEGV);
  sigdelset(&blocked, SIGBUS);
  pthread_sigmask(SIG_SETMASK, &blocked, &saved);
  pthread_t thread;
  while (the_pool.workers < workers && pthread_create(&thread, &attributes, work, NULL) == 0) {
    the_pool.workers++;
  }
  pthread_sigmask(SIG_SETMASK, &saved, NULL);
  pthread_attr_destroy(&attributes);
}

static void run_on_workers(int helpers) {
  if (the_pool.workers < helpers) grow_pool(helpers);
  the_pool.gate = (uint64_t)helpers * VACANCY;
  wake(&the_pool.opened, helpers);
  run_tasks();
  the_pool.gate &= ~VACANCIES;
  wait_until(is_drained, &the_pool.drained);
}

void bq_parallel_for(int32_t threads, int64_t count, bq_task task, void *shared) {
  const int helpers = (int)bq_min(threads, count) - 1;
  if (helpers <= 0 || atomic_flag_test_and_set(&the_pool.in_use)) {
    for (int64_t index = 0; index < count; index++) task(shared, index);
    return;
  }
  the_pool.task = task;
  the_pool.shared = shared;
  the_pool.count = count;
  the_pool.next = 0;
  if (!bq_run_on_openmp(helpers + 1, run_tasks)) run_on_workers(helpers);
  atomic_flag_clear(&the_pool.in_use);
}
