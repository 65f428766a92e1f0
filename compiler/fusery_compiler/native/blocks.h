/* Recycled memory for Python's calls. Fresh pages cost a large elementwise call more than its
 * arithmetic does, so outputs and arenas are kept for the next one. */
#ifndef FUSERY_BLOCKS_H
#define FUSERY_BLOCKS_H

#include <stdbool.h>
#include <stddef.h>

#include "fusery.h"

typedef struct {
  char *data; /* aligned to FUSERY_ALIGNMENT */
  size_t bytes;
} block;

/* Each returns NULL when there is no memory. A sparse block has room for a bound, and takes only
 * the pages that are touched. */
block *take_output(size_t bytes, bool sparse);
block *take_arena(size_t bytes, bool sparse);

void give_output(block *);
void give_arena(block *, bool sparse);

/* All programs share the arenas, which grow to suit the largest. This lets them shrink again. */
FUSERY_API void fusery_free_idle_arenas(void);

#endif
