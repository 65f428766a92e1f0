#include "watch.h"

#include "fusery.h"
#include "system.h"

static _Atomic(fusery_interrupt) interrupts;

void fusery_set_interrupt(fusery_interrupt question) { interrupts = question; }

bool watch_stops(watch *watch) {
  if (atomic_load_explicit(&watch->stopped, memory_order_relaxed)) return true;
  fusery_interrupt ask = atomic_load_explicit(&interrupts, memory_order_relaxed);
  if (!ask || !pthread_equal(pthread_self(), watch->caller)) return false;
  if (rough_nanoseconds() < watch->due) return false;
  if (watch->due && ask()) return watch->stopped = true;
  watch->due = rough_nanoseconds() + WATCH_PERIOD_NS;
  return false;
}
