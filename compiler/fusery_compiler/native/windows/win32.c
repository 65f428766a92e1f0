/* system.h, and the headers in this folder, on Windows 10 and later. */
#define WIN32_LEAN_AND_MEAN
#include <windows.h>
/* These need windows.h first. */
#include <psapi.h>
#include <tlhelp32.h>

#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>

#include "../system.h"

enum { BILLION = 1000000000, MILLION = 1000000 };

uint64_t nanoseconds(void) {
  LARGE_INTEGER now, frequency;
  QueryPerformanceCounter(&now);
  QueryPerformanceFrequency(&frequency);
  uint64_t ticks = now.QuadPart, second = frequency.QuadPart;
  return ticks / second * BILLION + ticks % second * BILLION / second;
}

uint64_t rough_nanoseconds(void) { return GetTickCount64() * MILLION; }

/* Windows counts it in ticks of 16 ms, too coarse to use. So a thread never seems to lose any. */
uint64_t thread_nanoseconds(void) { return nanoseconds(); }

/* Windows has no name for it, but lists a process's threads in the order of their creation. */
static DWORD first_thread(void) {
  HANDLE list = CreateToolhelp32Snapshot(TH32CS_SNAPTHREAD, 0);
  THREADENTRY32 entry = {.dwSize = sizeof entry};
  bool found = Thread32First(list, &entry);
  while (found && entry.th32OwnerProcessID != GetCurrentProcessId())
    found = Thread32Next(list, &entry);
  CloseHandle(list);
  return found ? entry.th32ThreadID : 0;
}

bool is_main_thread(void) {
  static _Atomic DWORD first;
  if (!first) first = first_thread();
  return GetCurrentThreadId() == first;
}

/* On x86-64, a thread's function is called in the same way whatever its result. */
bool start_thread(void *(*work)(void *), void *argument, size_t stack_bytes) {
  HANDLE thread = CreateThread(NULL, stack_bytes, (LPTHREAD_START_ROUTINE)(void *)work, argument,
                               STACK_SIZE_PARAM_IS_A_RESERVATION, NULL);
  return thread && CloseHandle(thread);
}

void yield_processor(void) { SwitchToThread(); }

void sleep_on(_Atomic uint32_t *word, uint32_t value, uint32_t limit_ns) {
  WaitOnAddress((void *)word, &value, sizeof value, limit_ns ? limit_ns / MILLION : INFINITE);
}

void wake_all(_Atomic uint32_t *word) { WakeByAddressAll((void *)word); }

/* A mask describes one group, of up to 64. It is empty if the process has threads in several. */
uint32_t usable_processors(void) {
  DWORD_PTR allowed = 0, present;
  GetProcessAffinityMask(GetCurrentProcess(), &allowed, &present);
  return allowed ? (DWORD)__builtin_popcountll(allowed) : GetActiveProcessorCount(ALL_PROCESSOR_GROUPS);
}

/* Pages take memory only once they are touched, but all count against the limit on commits. */
void *map_pages(size_t bytes, bool sparse) {
  (void)sparse;
  return VirtualAlloc(NULL, bytes, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE);
}

/* Large pages would need a privilege that users lack. */
void *map_huge_pages(size_t bytes, size_t used, bool sparse) {
  (void)used;
  return map_pages(bytes, sparse);
}

void unmap_pages(void *start, size_t bytes) {
  (void)bytes;
  VirtualFree(start, 0, MEM_RELEASE);
}

pthread_t pthread_self(void) { return GetCurrentThreadId(); }

int pthread_mutex_lock(pthread_mutex_t *mutex) {
  AcquireSRWLockExclusive((SRWLOCK *)mutex);
  return 0;
}

int pthread_mutex_unlock(pthread_mutex_t *mutex) {
  ReleaseSRWLockExclusive((SRWLOCK *)mutex);
  return 0;
}

static _Thread_local char problem[1024];

static void *noting_failure(void *result, const char *name) {
  if (!result) snprintf(problem, sizeof problem, "cannot load %s: error %lu", name, GetLastError());
  return result;
}

void *dlopen(const char *path, int flags) {
  (void)flags;
  return noting_failure(LoadLibraryA(path), path);
}

static void *find_in_process(const char *name) {
  enum { MOST_MODULES = 1024 };
  HMODULE modules[MOST_MODULES];
  DWORD bytes = 0;
  EnumProcessModules(GetCurrentProcess(), modules, sizeof modules, &bytes);
  void *found = NULL;
  for (DWORD i = 0; !found && i < MOST_MODULES && i < bytes / sizeof *modules; i++)
    found = (void *)GetProcAddress(modules[i], name);
  return found;
}

void *dlsym(void *library, const char *name) {
  void *found = library ? (void *)GetProcAddress(library, name) : find_in_process(name);
  return noting_failure(found, name);
}

const char *dlerror(void) { return problem; }
