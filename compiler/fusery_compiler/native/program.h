/* The tables that describe a program. tables.py writes them, and execute.c walks them. */
#ifndef FUSERY_PROGRAM_H
#define FUSERY_PROGRAM_H

#include "fusery.h"

typedef void kernel_function(void *const *operands, void *scratch, int64_t begin, int64_t end);

typedef struct {
  kernel_function *function;
  uint64_t tasks;
} kernel;

enum space { SPACE_INPUT, SPACE_OUTPUT, SPACE_ARENA, SPACE_PREPARED, SPACE_CONSTANT };

typedef struct {
  uint32_t space;
  uint32_t written;
  uint64_t index; /* a slot for inputs and outputs, and else a byte offset */
  uint64_t bytes;
} location;

enum step_kind { STEP_LAUNCH, STEP_CHECK };

typedef struct {
  uint32_t kind;
  uint32_t operand_count;
  uint64_t first_operand; /* among the phase's locations */
  int64_t argument;       /* a launch's kernel, or the size that a check holds indices to */
} step;

/* An arena holds the planned buffers, then one step's operand addresses, then threads' scratch. */
typedef struct {
  const step *steps;
  const location *locations;
  uint64_t step_count;
  uint64_t operands_offset;
  uint64_t scratch_offset;
  uint64_t scratch_bytes; /* for each thread */
} phase;

struct fusery_program {
  phase phases[2]; /* by fusery_phase */
  const kernel *kernels;
  const char *constants;
  uint64_t prepared_bytes;
  uint64_t x86_level; /* 2 to 4, or 0 on other processors */
};

static inline uint64_t arena_bytes(const phase *phase, uint32_t threads) {
  return phase->scratch_offset + threads * phase->scratch_bytes;
}

#endif
