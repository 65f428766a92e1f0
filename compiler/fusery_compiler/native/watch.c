#include "watch.h"

#include "fusery.h"
#include "system.h"

static _Atomic(fusery_interrupt) interrupts;

void fusery_set_interrupt(fusery_interrupt question) { interrupts = question; }

static bool has_begun_updates(const watch *watch) {
  for (uint64_t i = 0; i < watch->steps_begun; i++) {
    const step *step = &watch->phase->steps[i];
    for (uint32_t j = 0; j < step->operand_count; j++)
      if (watch->phase->locations[step->first_operand + j].use == UPDATED) return true;
  }
  return false;
}

bool watch_stops(watch *watch) {
  if (atomic_load_explicit(&watch->stopped, memory_order_relaxed)) return true;
  fusery_interrupt ask = atomic_load_explicit(&interrupts, memory_order_relaxed);
  if (!ask || !pthread_equal(pthread_self(), watch->caller)) return false;
  if (rough_nanoseconds() < watch->due) return false;
  if (watch->interrupted) return watch->stopped = true;
  watch->interrupted = watch->due && ask();
  if (watch->interrupted && !has_begun_updates(watch)) return watch->stopped = true;
  watch->due = rough_nanoseconds() + (watch->interrupted ? WATCH_GRACE_NS : WATCH_PERIOD_NS);
  return false;
}
