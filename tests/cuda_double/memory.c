#include <stdlib.h>
#include <string.h>

#include "ptx.h"

enum { FIRST_REGION = LOCAL_REGION + 1, REGIONS = 1 << 18 };
static const size_t CAPACITY = (size_t)4 << 30;

/* A number is never used twice, so a stale address finds nothing. */
static struct {
  char *data;
  size_t bytes;
} regions[REGIONS];
static uint64_t next = FIRST_REGION;
static size_t in_use;

uint64_t allocate(size_t bytes) {
  if (bytes > CAPACITY - in_use || next == REGIONS) return 0;
  regions[next].data = memset(malloc(bytes), 0xff, bytes);
  in_use += regions[next].bytes = bytes;
  return REGION(next++);
}

bool release(uint64_t address) {
  uint64_t number = address >> REGION_SHIFT;
  if (address != REGION(number) || !locate(address, 1)) return false;
  free(regions[number].data);
  in_use -= regions[number].bytes;
  regions[number].bytes = 0;
  return true;
}

bool is_device(uint64_t address) { return address >= REGION(FIRST_REGION); }

char *locate(uint64_t address, size_t bytes) {
  uint64_t number = address >> REGION_SHIFT, offset = address - REGION(number);
  if (number >= REGIONS || offset + bytes > regions[number].bytes) return NULL;
  return regions[number].data + offset;
}

size_t allocated_bytes(void) { return in_use; }
