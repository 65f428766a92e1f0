/* Stopping a call before its end, as Ctrl-C does. */
#ifndef FUSERY_WATCH_H
#define FUSERY_WATCH_H

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

#include "program.h"

enum {
  WATCH_PERIOD_NS = 50000000,
  WATCH_GRACE_NS = 500000000, /* for a call that has begun to update its arguments, to finish */
};

/* One for each call. */
typedef struct watch {
  atomic_bool stopped;
  pthread_t caller;
  uint64_t due; /* when the application is next asked; 0 until the first poll */
  bool interrupted; /* what it said */
  const phase *phase;
  uint64_t steps_begun; /* no later step has run */
} watch;

/* Whether to give up. Any thread may poll, in a few nanoseconds. Now and then, the one that made
 * the call asks the application. */
bool watch_stops(watch *);

static inline watch new_watch(const phase *phase) {
  return (watch){.caller = pthread_self(), .phase = phase};
}

#endif
