/* Each thread has a contiguous share of a job's tasks, so that it meets the same rows, still in its
 * cache, in one kernel after another. It claims from the front of its own share, and then from the
 * back of the others'. The caller waits for claimed tasks and never for a thread, so a worker that
 * is asleep or descheduled holds up nothing.
 *
 * A worker reads the job only after a claim. An unfinished task keeps the job from being replaced,
 * so however late a worker comes, it runs the job that its tasks belong to.
 *
 * Spinning pays only on processors that nobody else wants. A worker that is often kept from running,
 * by other processes or by a quota, declares the pool crowded, and for a while all sleep sooner.
 *
 * OpenMP's threads spin between their jobs, and ours would have to share processors with them. So
 * an application that has them can lend them, and they then take the place of the workers.
 */
#include "pool.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#include "system.h"

enum {
  MAX_THREADS = 256,
  STACK_BYTES = 1 << 20,
  CLAIM_DIVISOR = 4,        /* a claim takes this part of what is left of a share */
  YIELD_AFTER_NS = 20000,   /* from here on, a spinning thread offers its processor to others */
  SLEEP_AFTER_NS = 500000,  /* long enough to bridge the gaps between kernels and between calls */
  CROWDED_SLEEP_NS = 30000, /* after some yields, which cost less than sleep where they work */
  SPAN_NS = 20000000,       /* of a worker's time awake, from which it judges the crowding */
  CROWDED_DIVISOR = 4,      /* it is crowded if this part of a span was lost */
  CROWDED_FACTOR = 16,      /* for this many times as long, so as to outlast a quota's period */
  MOST_CROWDED_NS = 1000000000,
  QUICK_NS = 10000000,      /* a thread whose tasks took less takes more at once */
  SLEEPER = 1, COUNTED = 2, /* a word that threads wait on is count * COUNTED + SLEEPER */
};

#define OWN_CACHE_LINE _Alignas(128)

typedef struct {
  uint32_t begin, end;
} range;

typedef struct {
  OWN_CACHE_LINE _Atomic uint64_t unclaimed;
} share;

static struct {
  OWN_CACHE_LINE atomic_bool busy; /* its holder owns the next two fields */
  uint32_t workers;
  uint32_t jobs;
  OWN_CACHE_LINE _Atomic uint32_t announced; /* counts jobs */
  _Atomic uint32_t sharers;
  job job;
  uint64_t number; /* of the job, from 1 */
  OWN_CACHE_LINE _Atomic uint32_t unfinished; /* counts tasks */
  OWN_CACHE_LINE _Atomic uint32_t threads;
  const openmp *_Atomic openmp;
  _Atomic uint64_t crowded_until;
  share shares[MAX_THREADS];
  share borrowed_shares[MAX_THREADS]; /* apart, since a late worker has the number of one of those */
} pool;

static uint64_t pack(range tasks) { return (uint64_t)tasks.begin << 32 | tasks.end; }

static bool claim(_Atomic uint64_t *share, bool from_front, range *claimed) {
  uint64_t seen = atomic_load_explicit(share, memory_order_relaxed);
  for (;;) {
    range left = {(uint32_t)(seen >> 32), (uint32_t)seen};
    if (left.begin == left.end) return false;
    uint32_t count = (left.end - left.begin + CLAIM_DIVISOR - 1) / CLAIM_DIVISOR;
    *claimed = left;
    if (from_front)
      claimed->end = left.begin += count;
    else
      claimed->begin = left.end -= count;
    if (atomic_compare_exchange_weak(share, &seen, pack(left))) return true;
  }
}

/* How many tasks a thread runs between two polls of the watch, and when it last did. */
typedef struct {
  uint64_t tasks, polled;
} pace;

/* A kernel may note there what its earlier tasks have left in a thread's scratch. */
static void clear_note(const job *job, uint32_t thread) {
  if (job->scratch_bytes) ((uint64_t *)(job->scratch + thread * job->scratch_bytes))[1] = 0;
}

static void run_tasks(const job *job, uint32_t thread, range tasks, pace *pace) {
  char *scratch = job->scratch + thread * job->scratch_bytes;
  for (uint64_t begin = tasks.begin, end; begin < tasks.end; begin = end) {
    if (watch_stops(job->watch)) return;
    end = begin + pace->tasks < tasks.end ? begin + pace->tasks : tasks.end;
    job->function(job->operands, scratch, (int64_t)begin, (int64_t)end);
    uint64_t now = rough_nanoseconds();
    if (end - begin == pace->tasks && now - pace->polled < QUICK_NS) pace->tasks *= 8;
    pace->polled = now;
  }
}

static void take_part(share *shares, uint32_t thread) {
  uint32_t sharers = atomic_load_explicit(&pool.sharers, memory_order_relaxed);
  if (thread >= sharers) return;
  uint64_t joined = 0; /* the next share may be another job's */
  for (uint32_t distance = 0; distance < sharers; distance++) {
    uint32_t done = 0;
    pace pace = {1, rough_nanoseconds()};
    range tasks;
    while (claim(&shares[(thread + distance) % sharers].unclaimed, distance == 0, &tasks)) {
      if (joined != pool.number) clear_note(&pool.job, thread);
      joined = pool.number;
      run_tasks(&pool.job, thread, tasks, &pace);
      done += tasks.end - tasks.begin;
    }
    if (!done) continue;
    /* Counted at once, since each look at a share is a cache miss that the caller would wait for. */
    uint32_t before = atomic_fetch_sub(&pool.unfinished, done * COUNTED);
    if (before == done * COUNTED + SLEEPER) wake_all(&pool.unfinished);
    if (before / COUNTED == done) return;
  }
}

/* A stretch of a worker's time. */
typedef struct {
  uint64_t start;      /* moved on by the time that it has slept since */
  uint64_t ran_before; /* its processor time */
} span;

static span new_span(void) { return (span){nanoseconds(), thread_nanoseconds()}; }

static void judge_crowding(span *past) {
  if (nanoseconds() - past->start < SPAN_NS) return;
  span next = new_span();
  int64_t awake = next.start - past->start, lost = awake - (next.ran_before - past->ran_before);
  int64_t spell = lost * CROWDED_FACTOR;
  if (lost > awake / CROWDED_DIVISOR)
    pool.crowded_until = next.start + (spell < MOST_CROWDED_NS ? spell : MOST_CROWDED_NS);
  *past = next;
}

/* Spins, and then sleeps, until a word's count differs from `old`. Returns the new count.
 * A caller goes on polling its watch, since the workers rely on that to stop. */
static uint32_t await_change(_Atomic uint32_t *word, uint32_t old, watch *watch, span *span) {
  uint64_t start = 0;
  for (uint32_t spins = 1;; spins++) {
    uint32_t seen = atomic_load_explicit(word, memory_order_acquire);
    if (seen / COUNTED != old) return seen / COUNTED;
    pause_briefly();
    if (spins % 64) continue;
    uint64_t now = nanoseconds();
    if (!start) start = now;
    if (now - start < YIELD_AFTER_NS) continue;
    if (now - start < (now < pool.crowded_until ? CROWDED_SLEEP_NS : SLEEP_AFTER_NS)) {
      yield_processor();
      continue;
    }
    if (atomic_compare_exchange_strong(word, &seen, seen | SLEEPER))
      sleep_on(word, seen | SLEEPER, watch ? WATCH_PERIOD_NS : 0);
    if (span) span->start += nanoseconds() - now;
    if (watch) watch_stops(watch);
  }
}

static void *work(void *thread) {
  set_float_mode(DEFAULT_FLOAT_MODE);
  span span = new_span();
  for (uint32_t seen = 0;;) {
    seen = await_change(&pool.announced, seen, NULL, &span);
    take_part(pool.shares, (uint32_t)(uintptr_t)thread);
    judge_crowding(&span);
  }
  return NULL;
}

static void lead(share *shares) {
  take_part(shares, 0);
  for (uint32_t left = UINT32_MAX; left;)
    left = await_change(&pool.unfinished, left, pool.job.watch, NULL);
}

static void work_in_team(void *shares) {
  uint64_t mode = float_mode();
  set_float_mode(DEFAULT_FLOAT_MODE);
  uint32_t thread = (uint32_t)pool.openmp->omp_get_thread_num();
  if (thread)
    take_part(shares, thread);
  else
    lead(shares);
  set_float_mode(mode);
}

void fusery_borrow_threads(const openmp *lender) { pool.openmp = lender; }

/* If a thread cannot be started, the others take its share. */
static void start_workers(uint32_t threads) {
  for (uintptr_t thread = pool.workers + 1; thread < threads; thread++)
    if (!start_thread(work, (void *)thread, STACK_BYTES)) break;
  pool.workers = threads - 1;
}

static uint32_t count_threads(void) {
  long count = usable_processors();
  const char *setting = getenv("FUSERY_THREADS");
  long cap = setting ? atol(setting) : 0;
  if (cap > 0 && cap < count) count = cap;
  return count < 1 ? 1 : count > MAX_THREADS ? MAX_THREADS : (uint32_t)count;
}

uint32_t pool_threads(void) {
  uint32_t unknown = 0;
  if (!pool.threads) atomic_compare_exchange_strong(&pool.threads, &unknown, count_threads());
  return pool.threads;
}

static _Thread_local uint32_t thread_cap;

void fusery_cap_threads(uint32_t threads) { thread_cap = threads; }

void pool_run(const job *job, uint32_t tasks) {
  clear_note(job, 0);
  if (tasks == 1) {
    job->function(job->operands, job->scratch, 0, 1);
    return;
  }
  uint32_t threads = pool_threads();
  if (thread_cap && thread_cap < threads) threads = thread_cap;
  const openmp *lender = pool.openmp;
  uint32_t lent = lender ? (uint32_t)lender->omp_get_max_threads() : threads;
  /* When another caller has the pool, the processors are busy already. */
  if (threads == 1 || lent == 1 || atomic_exchange(&pool.busy, true)) {
    run_tasks(job, 0, (range){0, tasks}, &(pace){1, rough_nanoseconds()});
    return;
  }
  if (pool.workers + 1 < threads && !lender) start_workers(threads);
  uint32_t sharers = tasks < threads ? tasks : threads;
  if (lent < sharers) sharers = lent;
  share *shares = lender ? pool.borrowed_shares : pool.shares;
  pool.job = *job;
  pool.number++;
  atomic_store_explicit(&pool.sharers, sharers, memory_order_relaxed);
  atomic_store_explicit(&pool.unfinished, tasks * COUNTED, memory_order_relaxed);
  for (uint64_t thread = 0; thread < sharers; thread++) {
    range part = {tasks * thread / sharers, tasks * (thread + 1) / sharers};
    atomic_store_explicit(&shares[thread].unclaimed, pack(part), memory_order_release);
  }
  if (lender) {
    lender->GOMP_parallel(work_in_team, shares, 0, 0); /* all, or the team would be disbanded */
  } else {
    if (atomic_exchange(&pool.announced, ++pool.jobs * COUNTED) & SLEEPER) wake_all(&pool.announced);
    lead(shares);
  }
  atomic_store_explicit(&pool.busy, false, memory_order_release);
}

static bool host_stops(host *host) { return watch_stops(host->job->watch); }

static void host_share(host *host, kernel_function *function, void *const *operands,
                       int64_t tasks) {
  job part = *host->job;
  part.function = function;
  part.operands = operands;
  if (tasks) pool_run(&part, (uint32_t)tasks);
}

void pool_run_procedure(const job *job) {
  host host = {host_stops, host_share, job};
  *(struct host **)job->scratch = &host;
  job->function(job->operands, job->scratch, 0, 1);
}

/* A forked child has no workers, and perhaps a job that nobody will finish. */
static void forget_workers(void) { memset(&pool, 0, sizeof pool); }

__attribute__((constructor)) static void watch_forks(void) {
  pthread_atfork(NULL, NULL, forget_workers);
}
