#define _GNU_SOURCE
#include "system.h"

#if !defined(_WIN32)

#include <limits.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

static uint64_t read_clock(clockid_t clock) {
  struct timespec now;
  clock_gettime(clock, &now);
  return (uint64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

uint64_t nanoseconds(void) { return read_clock(CLOCK_MONOTONIC_RAW); }

uint64_t thread_nanoseconds(void) { return read_clock(CLOCK_THREAD_CPUTIME_ID); }

bool start_thread(void *(*work)(void *), void *argument, size_t stack_bytes) {
  sigset_t all, previous;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &previous);
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, stack_bytes);
  pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
  pthread_t id;
  bool started = pthread_create(&id, &attributes, work, argument) == 0;
  pthread_attr_destroy(&attributes);
  pthread_sigmask(SIG_SETMASK, &previous, NULL);
  return started;
}

void yield_processor(void) { sched_yield(); }

void *map_pages(size_t bytes, bool sparse) {
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | (sparse ? MAP_NORESERVE : 0);
  void *start = mmap(NULL, bytes, PROT_READ | PROT_WRITE, flags, -1, 0);
  return start == MAP_FAILED ? NULL : start;
}

void *map_huge_pages(size_t bytes, size_t used, bool sparse) {
  char *start = map_pages(bytes + HUGE_PAGE, sparse);
  if (!start) return NULL;
  char *data = start + -(uintptr_t)start % HUGE_PAGE;
  if (data > start) munmap(start, data - start);
  munmap(data + bytes, start + HUGE_PAGE - data);
#ifdef MADV_HUGEPAGE
  madvise(data, used / HUGE_PAGE * HUGE_PAGE, sparse ? MADV_NOHUGEPAGE : MADV_HUGEPAGE);
#else
  (void)used;
#endif
  return data;
}

void unmap_pages(void *start, size_t bytes) { munmap(start, bytes); }

#endif

#if defined(__APPLE__)

uint64_t rough_nanoseconds(void) { return read_clock(CLOCK_MONOTONIC_RAW_APPROX); }

bool is_main_thread(void) { return pthread_main_np(); }

/* The calls that Apple's libc++ makes for atomic waits. No header declares them. */
int __ulock_wait(uint32_t operation, void *word, uint64_t value, uint32_t timeout);
int __ulock_wake(uint32_t operation, void *word, uint64_t value);
enum { COMPARE_AND_WAIT = 1, WAKE_ALL = 0x100 };

void sleep_on(_Atomic uint32_t *word, uint32_t value, uint32_t limit_ns) {
  __ulock_wait(COMPARE_AND_WAIT, (void *)word, value, limit_ns / 1000);
}

void wake_all(_Atomic uint32_t *word) {
  __ulock_wake(COMPARE_AND_WAIT | WAKE_ALL, (void *)word, 0);
}

uint32_t usable_processors(void) { return (uint32_t)sysconf(_SC_NPROCESSORS_ONLN); }

#elif defined(__linux__)

#include <linux/futex.h>
#include <sys/syscall.h>

uint64_t rough_nanoseconds(void) { return read_clock(CLOCK_MONOTONIC_COARSE); }

bool is_main_thread(void) { return syscall(SYS_gettid) == getpid(); }

void sleep_on(_Atomic uint32_t *word, uint32_t value, uint32_t limit_ns) {
  struct timespec limit = {0, limit_ns};
  syscall(SYS_futex, word, FUTEX_WAIT_PRIVATE, value, limit_ns ? &limit : NULL, NULL, 0);
}

void wake_all(_Atomic uint32_t *word) {
  syscall(SYS_futex, word, FUTEX_WAKE_PRIVATE, INT_MAX, NULL, NULL, 0);
}

static uint32_t lower(uint32_t a, uint32_t b) { return a < b ? a : b; }

/* Reads up to two numbers from a file, and leaves the others as they are. */
static void read_numbers(const char *folder, const char *name, long *first, long *second) {
  char path[PATH_MAX + 32];
  snprintf(path, sizeof path, "%s/%s", folder, name);
  FILE *file = fopen(path, "re");
  if (!file) return;
  if (fscanf(file, "%ld", first) == 1 && second) fscanf(file, "%ld", second);
  fclose(file);
}

static uint32_t group_quota(const char *folder) {
  long quota = -1, period = 0;
  read_numbers(folder, "cpu.max", &quota, &period);       /* cgroup v2 */
  read_numbers(folder, "cpu.cfs_quota_us", &quota, NULL); /* cgroup v1 */
  read_numbers(folder, "cpu.cfs_period_us", &period, NULL);
  return quota > 0 && period > 0 ? (uint32_t)((quota + period - 1) / period) : UINT32_MAX;
}

uint32_t cgroup_quota(const char *membership, const char *root) {
  uint32_t quota = UINT32_MAX;
  FILE *file = fopen(membership, "re");
  if (!file) return quota;
  char line[PATH_MAX], folder[PATH_MAX];
  while (fgets(line, sizeof line, file)) { /* "id:controllers:path"; v2 has no controllers */
    char *rest = line;
    strsep(&rest, ":");
    const char *controllers = strsep(&rest, ":");
    const char *group = strsep(&rest, "\n");
    if (!group || (*controllers && !strstr(controllers, "cpu"))) continue;
    snprintf(folder, sizeof folder, "%s/%s%s", root, controllers, group);
    while (strlen(folder) > strlen(root)) {
      quota = lower(quota, group_quota(folder));
      *strrchr(folder, '/') = '\0';
    }
  }
  fclose(file);
  return quota;
}

uint32_t usable_processors(void) {
  cpu_set_t allowed;
  bool known = sched_getaffinity(0, sizeof allowed, &allowed) == 0;
  long count = known ? CPU_COUNT(&allowed) : sysconf(_SC_NPROCESSORS_ONLN);
  return lower((uint32_t)count, cgroup_quota("/proc/self/cgroup", "/sys/fs/cgroup"));
}

#endif

#if defined(__x86_64__)

#include <cpuid.h>

static bool has(uint32_t bits, uint32_t wanted) { return (bits & wanted) == wanted; }

static uint32_t detect_x86_level(void) {
  enum { YMM_STATE = 0x06, ZMM_STATE = 0xe6 };
  unsigned unused, basic = 0, structured = 0, further = 0, latest = 0, extended = 0, saved_state = 0;
  __get_cpuid(1, &unused, &unused, &basic, &unused);
  __get_cpuid_count(7, 0, &unused, &structured, &further, &unused);
  __get_cpuid_count(7, 1, &latest, &unused, &unused, &unused);
  uint32_t avx_vnni = has(latest, bit_AVXVNNI) ? X86_AVX_VNNI : 0;
  __get_cpuid(0x80000001, &unused, &unused, &extended, &unused);
  if (basic & bit_OSXSAVE) __asm__ volatile("xgetbv" : "=a"(saved_state), "=d"(unused) : "c"(0));

  if (!has(basic, bit_SSE3 | bit_SSSE3 | bit_SSE4_1 | bit_SSE4_2 | bit_POPCNT | bit_CMPXCHG16B))
    return 1;
  if (!has(basic, bit_AVX | bit_FMA | bit_F16C | bit_MOVBE) || !has(extended, bit_LZCNT) ||
      !has(structured, bit_AVX2 | bit_BMI | bit_BMI2) || !has(saved_state, YMM_STATE))
    return 2;
  if (!has(structured, bit_AVX512F | bit_AVX512BW | bit_AVX512CD | bit_AVX512DQ | bit_AVX512VL) ||
      !has(saved_state, ZMM_STATE))
    return 3 | avx_vnni;
  bool avx512_vnni = has(further, bit_AVX512VNNI) && has(latest, bit_AVX512BF16);
  return 4 | avx_vnni | (avx512_vnni ? X86_AVX512_VNNI : 0);
}

uint32_t cpu_level(void) {
  static _Atomic uint32_t level; /* kept, since cpuid traps in a virtual machine */
  if (!level) level = detect_x86_level();
  return level;
}

#elif defined(__linux__)

#include <sys/auxv.h>

uint32_t cpu_level(void) {
  enum { ASIMDDP = 1 << 20 }; /* which the oldest C library that we support does not name */
  return getauxval(AT_HWCAP) & ASIMDDP ? ARM_DOTPROD : 0;
}

#else

uint32_t cpu_level(void) { return 0; }

#endif

#if defined(__x86_64__) && defined(__linux__)

bool obtain_amx(void) {
  enum { REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
  static _Atomic bool granted;
  if (!granted) granted = syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) == 0;
  return granted;
}

#else

bool obtain_amx(void) { return false; }

#endif
