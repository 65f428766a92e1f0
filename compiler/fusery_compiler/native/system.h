/* What the runtime needs of the processor and the operating system. windows/win32.c has Windows's
 * part, and system.c the rest. */
#ifndef FUSERY_SYSTEM_H
#define FUSERY_SYSTEM_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

uint64_t nanoseconds(void);

/* Some milliseconds behind, and several times as quick to read. */
uint64_t rough_nanoseconds(void);

/* The processor time that this thread has had. */
uint64_t thread_nanoseconds(void);

/* Whether this is the thread that the process started with. */
bool is_main_thread(void);

/* The thread is never joined, and gets none of the application's signals. */
bool start_thread(void *(*work)(void *), void *argument, size_t stack_bytes);
void yield_processor(void);

/* Sleep while the word holds that value, for a limit of under a second unless that is 0. It may
 * return early. */
void sleep_on(_Atomic uint32_t *word, uint32_t value, uint32_t limit_ns);
void wake_all(_Atomic uint32_t *word);

/* The processors that this process may keep busy, by its affinity and its cgroups' quotas. */
uint32_t usable_processors(void);

/* The lowest quota, in whole processors, among the groups in a file like /proc/self/cgroup and
 * their ancestors under `root`. UINT32_MAX if none has one. */
uint32_t cgroup_quota(const char *membership, const char *root);

enum { HUGE_PAGE = 2 << 20 };

/* Zeroed memory, or NULL. What is sparse has room for a bound, of which little may be touched. */
void *map_pages(size_t bytes, bool sparse);
/* The same, for a multiple of HUGE_PAGE. It asks for those only where `used` bytes fill them. */
void *map_huge_pages(size_t bytes, size_t used, bool sparse);
void unmap_pages(void *start, size_t bytes);

/* The x86-64 level, 1 to 4, that the processor and the system support; 0 on other processors. */
uint32_t cpu_level(void);

/* A level is its lowest byte, and has these bits for what lies beyond the levels. */
enum { X86_LEVEL = 0xff, X86_AVX_VNNI = 1 << 8, X86_AVX512_VNNI = 2 << 8, X86_AMX = 4 << 8 };
enum { ARM_DOTPROD = 1 << 16 };

/* Asks the system to let this process use the matrix registers. Signal stacks then need more room. */
bool obtain_amx(void);

static inline bool meets_cpu_level(uint64_t needed) {
  uint32_t ours = cpu_level() | (needed & X86_AMX && obtain_amx() ? X86_AMX : 0);
  return (needed & X86_LEVEL) <= (ours & X86_LEVEL) && !(needed & ~ours & ~(uint64_t)X86_LEVEL);
}

/* The floating-point control bits. Kernels need the default: round to nearest, keep subnormals and
 * trap nothing. A library built with fast-math changes that for the thread that loads it. */
#if defined(__x86_64__)

enum { DEFAULT_FLOAT_MODE = 0x1f80, FLOAT_STATUS_FLAGS = 0x3f };

static inline uint64_t float_mode(void) { return __builtin_ia32_stmxcsr() & ~FLOAT_STATUS_FLAGS; }
static inline void set_float_mode(uint64_t mode) { __builtin_ia32_ldmxcsr((uint32_t)mode); }
static inline void pause_briefly(void) { __builtin_ia32_pause(); }

#else

enum { DEFAULT_FLOAT_MODE = 0 };

static inline uint64_t float_mode(void) { return __builtin_arm_rsr64("fpcr"); }
static inline void set_float_mode(uint64_t mode) { __builtin_arm_wsr64("fpcr", mode); }
static inline void pause_briefly(void) { __asm__ volatile("isb"); }

#endif

#endif
