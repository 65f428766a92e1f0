/* Walks a program's steps. A new kind of step is a case in run_step. */
#include <stdbool.h>
#include <stddef.h>

#include "pool.h"
#include "program.h"
#include "system.h"

static void *address(const fusery_program *program, const fusery_call *call, const location *at) {
  switch ((enum space)at->space) {
    case SPACE_INPUT: return call->inputs ? (void *)call->inputs[at->index] : NULL;
    case SPACE_OUTPUT: return call->outputs ? call->outputs[at->index] : NULL;
    case SPACE_ARENA: return (char *)call->arena + at->index;
    case SPACE_PREPARED: return call->prepared ? (char *)call->prepared + at->index : NULL;
    case SPACE_CONSTANT: return (void *)(program->constants + at->index);
  }
  return NULL;
}

/* The operands are the lowest and the highest of some indices. */
static fusery_status check(int64_t size, void *const *operands, fusery_call *call) {
  for (int i = 0; i < 2; i++) {
    int64_t index = *(const int64_t *)operands[i];
    if (index < -size || index >= size) {
      call->failed_index = index;
      return FUSERY_INDEX_OUT_OF_RANGE;
    }
  }
  return FUSERY_OK;
}

static fusery_status launch(const kernel *kernel, const phase *phase, void *const *operands,
                            const fusery_call *call) {
  char *scratch = (char *)call->arena + phase->scratch_offset;
  job job = {kernel->function, operands, scratch, phase->scratch_bytes};
  if (kernel->tasks) pool_run(&job, (uint32_t)kernel->tasks);
  return FUSERY_OK;
}

static fusery_status run_step(const fusery_program *program, const phase *phase, const step *step,
                              fusery_call *call) {
  const location *locations = phase->locations + step->first_operand;
  void **operands = (void **)((char *)call->arena + phase->operands_offset);
  for (uint32_t i = 0; i < step->operand_count; i++) {
    operands[i] = address(program, call, &locations[i]);
    if (!operands[i] && locations[i].bytes) return FUSERY_BAD_CALL;
  }
  switch ((enum step_kind)step->kind) {
    case STEP_LAUNCH: return launch(&program->kernels[step->argument], phase, operands, call);
    case STEP_CHECK: return check(step->argument, operands, call);
  }
  return FUSERY_WRONG_ABI;
}

static fusery_status run_steps(const fusery_program *program, const phase *phase,
                               fusery_call *call) {
  uint64_t end = call->end_step ? call->end_step : phase->step_count;
  for (uint32_t i = call->first_step; i < end; i++) {
    uint64_t start = call->step_nanoseconds ? nanoseconds() : 0;
    fusery_status status = run_step(program, phase, &phase->steps[i], call);
    if (call->step_nanoseconds) call->step_nanoseconds[i] = nanoseconds() - start;
    if (status != FUSERY_OK) {
      call->failed_step = i;
      return status;
    }
  }
  return FUSERY_OK;
}

static bool is_sound(const phase *phase, const fusery_call *call) {
  uint64_t needed = arena_bytes(phase, pool_threads());
  bool aligned = ((uintptr_t)call->arena | (uintptr_t)call->prepared) % FUSERY_ALIGNMENT == 0;
  return aligned && call->arena_bytes >= needed && (call->arena || !needed) &&
         call->end_step <= phase->step_count;
}

static fusery_status execute(const fusery_program *program, fusery_phase which, fusery_call *call) {
  const phase *phase = &program->phases[which];
  if (program->x86_level > x86_level()) return FUSERY_WRONG_PROCESSOR;
  if (!is_sound(phase, call)) return FUSERY_BAD_CALL;
  uint64_t callers_mode = float_mode();
  if (callers_mode != DEFAULT_FLOAT_MODE) set_float_mode(DEFAULT_FLOAT_MODE);
  fusery_status status = run_steps(program, phase, call);
  if (callers_mode != DEFAULT_FLOAT_MODE) set_float_mode(callers_mode);
  return status;
}

const fusery_runtime *fusery_get_runtime(void) {
  static const fusery_runtime runtime = {FUSERY_ABI_VERSION, pool_threads, execute};
  return &runtime;
}

const char *fusery_status_text(fusery_status status) {
  switch (status) {
    case FUSERY_OK: return "no error";
    case FUSERY_INDEX_OUT_OF_RANGE: return "an index is out of range";
    case FUSERY_BAD_CALL: return "the call's memory is missing, too small or misaligned";
    case FUSERY_WRONG_ABI: return "the program and the runtime are of different versions";
    case FUSERY_WRONG_PROCESSOR: return "the program uses instructions that this processor lacks";
    case FUSERY_OUT_OF_MEMORY: return "there is not enough memory";
  }
  return "unknown status";
}
