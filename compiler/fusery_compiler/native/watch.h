/* Stopping a call before its end, as Ctrl-C does. */
#ifndef FUSERY_WATCH_H
#define FUSERY_WATCH_H

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

enum { WATCH_PERIOD_NS = 50000000 };

/* One for each call. */
typedef struct watch {
  atomic_bool stopped;
  pthread_t caller;
  uint64_t due; /* when the application is next asked; 0 until the first poll */
} watch;

/* Whether to give up. Any thread may poll, in a few nanoseconds. Now and then, the one that made
 * the call asks the application. */
bool watch_stops(watch *);

static inline watch new_watch(void) { return (watch){false, pthread_self(), 0}; }

#endif
