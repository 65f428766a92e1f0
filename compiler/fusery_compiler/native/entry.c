/* The entry points of every program's library. It is linked with the tables and the kernels. */
#include <stddef.h>

#include "program.h"

#if defined(_WIN32)
#include "windows/probe.h"
#endif

/* Not hidden here, so that it is reached through a pointer: a JIT may put it more than 2 GB away. */
extern const fusery_program fusery_tables __attribute__((visibility("default")));

uint32_t fusery_abi_version(void) { return FUSERY_ABI_VERSION; }

uint64_t fusery_prepared_bytes(void) { return fusery_tables.prepared_bytes; }

uint64_t fusery_arena_bytes(const fusery_runtime *runtime, fusery_phase which) {
  return arena_bytes(&fusery_tables.phases[which], runtime->threads());
}

static fusery_status enter(const fusery_runtime *runtime, fusery_phase which, fusery_call *call) {
  if (!runtime || !call) return FUSERY_BAD_CALL;
  if (runtime->abi_version != FUSERY_ABI_VERSION) return FUSERY_WRONG_ABI;
  return runtime->execute(&fusery_tables, which, call);
}

fusery_status fusery_prepare(const fusery_runtime *runtime, fusery_call *call) {
  return enter(runtime, FUSERY_PREPARE, call);
}

fusery_status fusery_run(const fusery_runtime *runtime, fusery_call *call) {
  return enter(runtime, FUSERY_RUN, call);
}

/* A plain memref.copy, which a user's schedule may leave behind, becomes a call of memcpy. With
 * this private one, the library still imports nothing. */
__attribute__((no_builtin, visibility("hidden"))) void *memcpy(void *restrict to,
                                                               const void *restrict from,
                                                               size_t bytes) {
  for (size_t i = 0; i < bytes; i++) ((char *)to)[i] = ((const char *)from)[i];
  return to;
}
