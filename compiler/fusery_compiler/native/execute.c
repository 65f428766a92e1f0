/* Walks a program's steps. A new kind of step is a case in run_step. */
#include <stdbool.h>
#include <stddef.h>

#include "gpu.h"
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
    default: return NULL;
  }
}

static fusery_status fail(fusery_call *call, fusery_status status, int64_t value) {
  call->failed_index = value;
  return status;
}

/* The operands are the lowest and the highest of some indices, and the axis's size if it is open. */
static fusery_status check(const step *step, const int64_t *const *operands, fusery_call *call) {
  int64_t lowest = *operands[0], highest = *operands[1];
  int64_t size = step->operand_count > 2 ? *operands[2] : step->argument;
  if (lowest > highest) return FUSERY_OK; /* there are none */
  if (lowest < -size || lowest >= size) return fail(call, FUSERY_INDEX_OUT_OF_RANGE, lowest);
  return highest < size ? FUSERY_OK : fail(call, FUSERY_INDEX_OUT_OF_RANGE, highest);
}

/* The operands are a value, and the two ends of its range. An assertion has the argument 1. */
static fusery_status require(const step *step, const int64_t *const *operands, fusery_call *call) {
  int64_t value = *operands[0];
  bool within = operands[1][0] <= value && value <= operands[1][1];
  return within ? FUSERY_OK : fail(call, step->argument ? FUSERY_BAD_DATA : FUSERY_BAD_SIZE, value);
}

/* The operands are a bool, or else a loop's index, its count and perhaps a bool. */
static bool jumps(const step *step, void *const *operands) {
  if (step->kind == STEP_JUMP_UNLESS) return !*(const char *)operands[0];
  int64_t *index = operands[0], count = *(const int64_t *)operands[1];
  *index = step->kind == STEP_ENTER ? 0 : *index + 1;
  bool runs = *index < count && (step->operand_count < 3 || *(const char *)operands[2]);
  return runs == (step->kind == STEP_REPEAT);
}

static fusery_status launch(const kernel *kernel, uint32_t kind, const phase *phase,
                            void *const *operands, const gpu_call *gpu) {
  char *scratch = (char *)gpu->call->arena + phase->scratch_offset;
  job job = {kernel->function, operands, scratch, phase->scratch_bytes, gpu->watch};
  if (kind == STEP_PROCEDURE) {
    pool_run_procedure(&job);
    return FUSERY_OK;
  }
  bool counted = kind == STEP_COUNTED_LAUNCH;
  if (counted) kernel->function(operands, scratch, 0, 0);
  uint64_t tasks = counted ? *(uint64_t *)scratch : kernel->tasks;
  if (tasks) pool_run(&job, (uint32_t)tasks);
  return FUSERY_OK;
}

static fusery_status run_on_host(const gpu_call *gpu, const phase *phase, const step *step,
                                 uint32_t *next) {
  const fusery_program *program = gpu->program;
  fusery_call *call = gpu->call;
  TRY(gpu_wait(gpu));
  const location *locations = phase->locations + step->first_operand;
  void **operands = (void **)((char *)call->arena + phase->operands_offset);
  for (uint32_t i = 0; i < step->operand_count; i++) {
    char *start = address(program, call, &locations[i]);
    if (!start && locations[i].bytes) return FUSERY_BAD_CALL;
    operands[i] = start ? start + locations[i].skipped : NULL;
  }
  if (step->kind == STEP_CHECK) return check(step, (const int64_t **)operands, call);
  if (step->kind == STEP_REQUIRE) return require(step, (const int64_t **)operands, call);
  uint32_t kind = step->kind;
  if (kind == STEP_LAUNCH || kind == STEP_COUNTED_LAUNCH || kind == STEP_PROCEDURE)
    return launch(&program->kernels[step->argument], kind, phase, operands, gpu);
  if (jumps(step, operands)) *next = (uint32_t)step->argument;
  return FUSERY_OK;
}

/* The operands are the source, the target, and how many of their bytes are in use if not all. */
static fusery_status transfer(const gpu_call *gpu, const step *step, const location *operands) {
  bool to_gpu = operands[0].space < SPACE_GPU_INPUT;
  location part = operands[to_gpu];
  if (step->operand_count > 2)
    part.bytes = *(const uint64_t *)address(gpu->program, gpu->call, &operands[2]);
  if (!part.bytes) return FUSERY_OK;
  return gpu_copy(gpu, &part, address(gpu->program, gpu->call, &operands[!to_gpu]), to_gpu);
}

/* The launches on a GPU that follow each other go as one, unless they are wanted one by one.
 * No jump leads into their midst, since a jump comes before every step that one leads to. */
static uint32_t steps_at_once(const gpu_call *gpu, const phase *phase, uint32_t first) {
  const fusery_call *call = gpu->call;
  if (gpu->which != FUSERY_RUN || call->first_step || call->end_step || call->step_nanoseconds)
    return 1;
  uint32_t end = first;
  while (end < phase->step_count && phase->steps[end].kind == STEP_GPU_LAUNCH) end++;
  return end > first ? end - first : 1;
}

/* Runs a step, or several at once, and says which comes next. */
static fusery_status run_step(gpu_call *gpu, const phase *phase, uint32_t number, uint32_t *next) {
  const step *step = &phase->steps[number];
  *next = number + 1;
  switch ((enum step_kind)step->kind) {
    case STEP_LAUNCH:
    case STEP_COUNTED_LAUNCH:
    case STEP_PROCEDURE:
    case STEP_REQUIRE:
    case STEP_CHECK:
    case STEP_JUMP_UNLESS:
    case STEP_ENTER:
    case STEP_REPEAT: return run_on_host(gpu, phase, step, next);
    case STEP_JUMP: *next = (uint32_t)step->argument; return FUSERY_OK;
    case STEP_CONNECT: return gpu_connect(gpu);
    case STEP_GPU_LAUNCH:
      *next = number + steps_at_once(gpu, phase, number);
      return gpu_launch(gpu, number, *next - number);
    case STEP_TRANSFER: return transfer(gpu, step, phase->locations + step->first_operand);
  }
  return FUSERY_WRONG_ABI;
}

/* Reading the clock would slow the smallest steps, so it waits until some have added up. */
static bool is_time_to_poll(const phase *phase, const step *step, uint64_t *bytes) {
  enum { STEP_BYTES = 1 << 12, POLL_BYTES = 1 << 20 };
  *bytes += step->kind == STEP_GPU_LAUNCH ? POLL_BYTES : STEP_BYTES;
  for (uint32_t i = 0; i < step->operand_count; i++)
    *bytes += phase->locations[step->first_operand + i].bytes;
  if (*bytes < POLL_BYTES) return false;
  *bytes = 0;
  return true;
}

static fusery_status run_steps(gpu_call *gpu, const phase *phase) {
  fusery_call *call = gpu->call;
  watch *watch = gpu->watch;
  uint64_t end = call->end_step ? call->end_step : phase->step_count, unpolled = 0;
  for (uint32_t i = call->first_step; call->step_nanoseconds && i < end; i++)
    call->step_nanoseconds[i] = 0;
  for (uint32_t i = call->first_step, next; i < end; i = next) {
    uint64_t start = call->step_nanoseconds ? nanoseconds() : 0;
    if (watch->steps_begun <= i) watch->steps_begun = i + 1;
    fusery_status status = run_step(gpu, phase, i, &next);
    if (watch->steps_begun < next) watch->steps_begun = next;
    if (call->step_nanoseconds && status == FUSERY_OK) status = gpu_wait(gpu);
    if (call->step_nanoseconds) call->step_nanoseconds[i] += nanoseconds() - start;
    if (next < end && is_time_to_poll(phase, &phase->steps[i], &unpolled)) watch_stops(watch);
    if (watch->stopped) status = FUSERY_INTERRUPTED;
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
  if (!meets_cpu_level(program->cpu_level)) return FUSERY_WRONG_PROCESSOR;
  if (!is_sound(phase, call)) return FUSERY_BAD_CALL;
  watch watch = new_watch(phase);
  gpu_call gpu = {program, which, call, NULL, &watch};
  TRY(gpu_begin(&gpu));
  uint64_t callers_mode = float_mode();
  if (callers_mode != DEFAULT_FLOAT_MODE) set_float_mode(DEFAULT_FLOAT_MODE);
  fusery_status status = gpu_end(&gpu, run_steps(&gpu, phase));
  if (callers_mode != DEFAULT_FLOAT_MODE) set_float_mode(callers_mode);
  return watch.interrupted ? FUSERY_INTERRUPTED : status;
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
    case FUSERY_BAD_SIZE: return "a size is outside its bounds, or sizes do not fit together";
    case FUSERY_INTERRUPTED: return "the call was interrupted";
    case FUSERY_BAD_DATA: return "the data fails a check, as a singular matrix does";
    case FUSERY_NO_GPU:
    case FUSERY_OLD_DRIVER:
    case FUSERY_WRONG_GPU:
    case FUSERY_GPU_OUT_OF_MEMORY:
    case FUSERY_GPU_FAILED: return gpu_message();
  }
  return "unknown status";
}
