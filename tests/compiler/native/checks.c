/* Checks of the runtime from the inside. It includes the sources, so as to give the pool more
 * threads than this machine has processors. */
#define _GNU_SOURCE
#include <sched.h>
#include <stdio.h>
#include <unistd.h>

static _Thread_local int yields;
#define sched_yield() (yields++, sched_yield())

#include "execute.c"
#include "pool.c"
#include "system.c"
#include "watch.c"

#define REQUIRE(condition) \
  if (!(condition)) exit(fprintf(stderr, "line %d: %s\n", __LINE__, #condition) > 0)

enum { THREADS = 7, MOST_TASKS = 200 };

static _Alignas(64) char scratch[THREADS][64];

/* Counts each task, and notices another thread in its scratch. */
static void count(void *const *operands, void *own, int64_t begin, int64_t end) {
  REQUIRE(begin < end && !atomic_exchange((atomic_bool *)own, true));
  if (begin % 16 == 1) sched_yield();
  for (int64_t task = begin; task < end; task++) ((int *)operands[0])[task]++;
  atomic_store((atomic_bool *)own, false);
}

static void run_counted(uint32_t tasks) {
  int counts[MOST_TASKS + 1] = {0};
  void *operands[] = {counts};
  watch watch = new_watch(NULL);
  pool_run(&(job){count, operands, scratch[0], sizeof scratch[0], &watch}, tasks);
  for (uint32_t task = 0; task <= MOST_TASKS; task++) REQUIRE(counts[task] == (task < tasks));
}

static void each_task_runs_once(void) {
  for (int round = 0; round < 1500; round++) {
    run_counted(1 + rand() % (round % 2 ? THREADS : MOST_TASKS));
    if (round % 100 == 0) usleep(2 * SLEEP_AFTER_NS / 1000);
  }
}

static void absent_workers_hold_up_nothing(void) {
  pool.workers = THREADS - 1;
  run_counted(MOST_TASKS);
}

/* Ends only when every thread has a task, and then outlasts the caller's spinning. */
static void meet(void *const *operands, void *own, int64_t begin, int64_t end) {
  atomic_int *arrived = operands[0];
  for (*arrived += (int)(end - begin); *arrived < THREADS;) usleep(100);
  if (own != scratch) usleep(10 * SLEEP_AFTER_NS / 1000);
}

static void sleepers_are_woken(void) {
  for (int round = 0; round < 5; round++) {
    atomic_int arrived = 0;
    void *operands[] = {&arrived};
    watch watch = new_watch(NULL);
    pool_run(&(job){meet, operands, scratch[0], sizeof scratch[0], &watch}, THREADS);
    usleep(10 * SLEEP_AFTER_NS / 1000);
  }
}

static bool is_crowded_by(uint64_t seconds_awake, uint64_t seconds_run) {
  span past = new_span();
  past.start -= seconds_awake * 1000000000;
  past.ran_before -= seconds_run * 1000000000;
  judge_crowding(&past);
  REQUIRE(pool.crowded_until <= nanoseconds() + MOST_CROWDED_NS);
  return pool.crowded_until != 0;
}

static void only_a_large_loss_is_crowding(void) {
  REQUIRE(!is_crowded_by(100, 100) && !is_crowded_by(100, 80) && is_crowded_by(100, 70));
}

/* A worker that sleeps in a task loses that time, as it would to another process. */
static void dawdle(void *const *operands, void *own, int64_t begin, int64_t end) {
  (void)operands, (void)begin, (void)end;
  usleep(own == scratch ? 1000 : SPAN_NS / 1000);
}

static void workers_notice_crowding(void) {
  for (int round = 0; !pool.crowded_until; round++) {
    REQUIRE(round < 1000);
    watch watch = new_watch(NULL);
    pool_run(&(job){dawdle, NULL, scratch[0], sizeof scratch[0], &watch}, THREADS);
  }
}

static void *change_once_asleep(void *word) {
  while (!(*(_Atomic uint32_t *)word & SLEEPER)) usleep(100);
  usleep(2 * SPAN_NS / 1000);
  *(_Atomic uint32_t *)word = COUNTED;
  wake_all(word);
  return NULL;
}

static void the_crowded_sleep_soon_and_count_no_loss(void) {
  static _Atomic uint32_t word;
  pool.crowded_until = UINT64_MAX;
  span past = {0};
  REQUIRE(start_thread(change_once_asleep, &word, STACK_BYTES));
  REQUIRE(await_change(&word, 0, NULL, &past) == 1 && past.start >= 2 * SPAN_NS);
  REQUIRE(yields <= (CROWDED_SLEEP_NS - YIELD_AFTER_NS) / 100); /* none takes under 100 ns */
  each_task_runs_once();
}

static int always(void) { return 1; }

/* A worker's task ends only when the watch stops. The caller's ends once a worker has begun. */
static void endless(void *const *operands, void *own, int64_t begin, int64_t end) {
  atomic_int *begun = operands[1];
  if (own != scratch) *begun += (int)(end - begin);
  while (own == scratch ? !*begun : !watch_stops(operands[0])) usleep(100);
}

static void a_waiting_caller_stops_its_workers(void) {
  fusery_set_interrupt(always);
  watch watch = new_watch(NULL);
  atomic_int begun = 0;
  void *operands[] = {&watch, &begun};
  pool_run(&(job){endless, operands, scratch[0], sizeof scratch[0], &watch}, THREADS);
  REQUIRE(watch.stopped);
  fusery_set_interrupt(NULL);
  run_counted(MOST_TASKS);
}

static void note_mode(void *const *operands, void *own, int64_t begin, int64_t end) {
  (void)own;
  for (; begin < end; begin++) ((uint64_t *)operands[0])[begin] = float_mode();
  usleep(1000);
}

static const fusery_program mode_noter = {
    .phases[FUSERY_RUN] = {&(step){STEP_LAUNCH, 1, 0, 0}, &(location){SPACE_OUTPUT, 1, 0, 8, 0},
                           1, 0, 64, 0},
    .kernels = &(kernel){note_mode, THREADS},
};

static void kernels_keep_subnormals(void) {
#if defined(__x86_64__)
  uint64_t flushing = DEFAULT_FLOAT_MODE | 0x8040;
#else
  uint64_t flushing = 1 << 24;
#endif
  uint64_t modes[THREADS];
  fusery_call call = {.outputs = (void *[]){modes}, .arena = scratch, .arena_bytes = 64};
  set_float_mode(flushing);
  REQUIRE(execute(&mode_noter, FUSERY_RUN, &call) == FUSERY_OK && float_mode() == flushing);
  for (int task = 0; task < THREADS; task++) REQUIRE(modes[task] == DEFAULT_FLOAT_MODE);
}

static void unsound_calls_are_refused(void) {
  uint64_t modes[THREADS];
  void *outputs[] = {modes};
  fusery_call calls[] = {
      {.arena = scratch, .arena_bytes = 64},
      {.outputs = outputs, .arena_bytes = 64},
      {.outputs = outputs, .arena = scratch, .arena_bytes = 63},
      {.outputs = outputs, .arena = &scratch[0][8], .arena_bytes = 64},
      {.outputs = outputs, .arena = scratch, .arena_bytes = 64, .end_step = 2},
  };
  for (size_t i = 0; i < sizeof calls / sizeof *calls; i++)
    REQUIRE(execute(&mode_noter, FUSERY_RUN, &calls[i]) == FUSERY_BAD_CALL);
}

#define OFFER(check) \
  if (!strcmp(arguments[1], #check)) return check(), 0

int main(int count, char **arguments) {
  pool.threads = THREADS;
  if (count == 3) return printf("%d", (int)cgroup_quota(arguments[1], arguments[2])) < 0;
  OFFER(each_task_runs_once);
  OFFER(absent_workers_hold_up_nothing);
  OFFER(sleepers_are_woken);
  OFFER(only_a_large_loss_is_crowding);
  OFFER(workers_notice_crowding);
  OFFER(the_crowded_sleep_soon_and_count_no_loss);
  OFFER(a_waiting_caller_stops_its_workers);
  OFFER(kernels_keep_subnormals);
  OFFER(unsound_calls_are_refused);
  return 2;
}
