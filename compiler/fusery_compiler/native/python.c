/* Calls a program as a built-in Python function, in a tenth of the time that ctypes takes.
 *
 * One build must serve every Python, so this file includes none of Python's headers. The client
 * (fusery/runtime/abi.py, which mirrors these structures) hands it the few functions that it needs,
 * all from Python's stable ABI or NumPy 2's. It takes only arrays that kernels can use as they are,
 * and answers NotImplemented to anything else, which the client then converts or refuses.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdbool.h>
#include <string.h>

#include "blocks.h"
#include "fusery.h"
#include "gpu.h"
#include "system.h"

typedef struct object object;

typedef struct {
  size_t header_bytes; /* of every object; the header ends with the object's type */
  object *not_implemented;
  object *ndarray;
  void (*Py_IncRef)(object *);
  void (*Py_DecRef)(object *);
  void (*PyErr_Clear)(void);
  void *(*PyEval_SaveThread)(void);
  void (*PyEval_RestoreThread)(void *);
  object *(*PyTuple_New)(intptr_t size);
  int (*PyTuple_SetItem)(object *tuple, intptr_t index, object *item);
  object *(*PyCapsule_New)(void *pointer, const char *name, void (*destroy)(object *));
  void *(*PyCapsule_GetPointer)(object *capsule, const char *name);
  object *(*PyCFunction_NewEx)(const void *definition, object *self, object *module);
  object *(*PyObject_CallFunction)(object *callable, const char *format, ...);
  object *(*PyArray_NewFromDescr)(object *type, object *dtype, int ndim, const intptr_t *shape,
                                  const intptr_t *strides, void *data, int flags, object *parent);
  int (*PyArray_SetBaseObject)(object *array, object *base);
  unsigned char (*PyArray_EquivTypes)(object *, object *);
} python_api;

/* What follows the header of a NumPy array. */
typedef struct {
  char *data;
  int ndim;
  intptr_t *shape, *strides;
  object *base, *dtype;
  int flags;
} array;

enum { C_CONTIGUOUS = 0x1, ALIGNED = 0x100, WRITEABLE = 0x400 };
enum { METH_FASTCALL = 0x80 };
enum { RECYCLED_FROM_BYTES = 4096 }; /* NumPy allocates smaller outputs itself */

/* An argument or a result. Clients of every version make arrays of these, so it cannot grow. */
typedef struct {
  object *dtype;
  const intptr_t *shape;
  int64_t ndim;
  uint64_t bytes;
  int64_t link; /* an argument's slot, or the argument that a result takes over; else -1 */
} port;

enum { SPARSE = -2 }; /* the link of a result with room for its bound */

typedef struct {
  fusery_status (*run)(const fusery_runtime *, fusery_call *);
  uint64_t (*arena_bytes)(const fusery_runtime *, fusery_phase);
  const port *arguments, *results;
  const void *const *fixed_inputs; /* by slot */
  int64_t argument_count, result_count, slot_count;
  void *prepared;
  uint64_t *step_nanoseconds;
  object *fail; /* fail(status, step, index) raises */
  bool sparse;  /* its arena has room for the bounds of open sizes; old clients lack this */
} callee;

static python_api python;

/* These are looked up in the process, since clients of every version fill a python_api. */
static struct {
  int (*PyGILState_Ensure)(void);
  void (*PyGILState_Release)(int);
  int (*PyErr_CheckSignals)(void);
  void (*PyErr_Fetch)(object **, object **, object **);
  void (*PyErr_Restore)(object *, object *, object *);
} signals;
static const char *const signal_names[] = {"PyGILState_Ensure", "PyGILState_Release",
                                           "PyErr_CheckSignals", "PyErr_Fetch", "PyErr_Restore", NULL};
static object *interruption[3]; /* what a handler raised, until the call has returned */

/* Runs Python's handlers of signals, which only the main thread can. One that raises stops a call. */
static int is_interrupted(void) {
  if (!is_main_thread()) return false;
  int state = signals.PyGILState_Ensure();
  bool raised = signals.PyErr_CheckSignals() < 0;
  if (raised) signals.PyErr_Fetch(&interruption[0], &interruption[1], &interruption[2]);
  signals.PyGILState_Release(state);
  return raised;
}

/* Raises what stopped the latest call. */
FUSERY_API object *fusery_python_reraise(void) {
  object *type = interruption[0], *value = interruption[1], *traceback = interruption[2];
  memset(interruption, 0, sizeof interruption);
  signals.PyErr_Restore(type, value, traceback);
  return NULL;
}

static array *fields(object *value) { return (array *)((char *)value + python.header_bytes); }

static bool is_ndarray(object *value) { return ((object **)fields(value))[-1] == python.ndarray; }

static bool fits(object *value, const port *port) {
  if (!is_ndarray(value)) return false;
  const array *given = fields(value);
  if (given->ndim != port->ndim) return false;
  for (int axis = 0; axis < given->ndim; axis++)
    if (given->shape[axis] != port->shape[axis]) return false;
  return (given->flags & C_CONTIGUOUS) && (given->flags & ALIGNED) &&
         (given->dtype == port->dtype || python.PyArray_EquivTypes(given->dtype, port->dtype));
}

static bool can_donate(const callee *callee, object *const *arguments, int64_t donor) {
  if (!(fields(arguments[donor])->flags & WRITEABLE)) return false;
  const char *begin = fields(arguments[donor])->data;
  const char *end = begin + callee->arguments[donor].bytes;
  for (int64_t i = 0; i < callee->argument_count && begin < end; i++) {
    const char *other = fields(arguments[i])->data;
    uint64_t bytes = callee->arguments[i].bytes;
    if (i != donor && bytes && other < end && begin < other + bytes) return false;
  }
  return true;
}

static bool accepts(const callee *callee, object *const *arguments, intptr_t count) {
  if (count != callee->argument_count) return false;
  for (int64_t i = 0; i < count; i++)
    if (!fits(arguments[i], &callee->arguments[i])) return false;
  for (int64_t i = 0; i < callee->result_count; i++) {
    int64_t donor = callee->results[i].link;
    if (donor >= 0 && !can_donate(callee, arguments, donor)) return false;
  }
  return true;
}

static object *new_array(const port *port, void *data) {
  python.Py_IncRef(port->dtype); /* the array takes this reference */
  return python.PyArray_NewFromDescr(python.ndarray, port->dtype, (int)port->ndim, port->shape,
                                     NULL, data, data ? WRITEABLE : 0, NULL);
}

static void recycle(object *capsule) { give_output(python.PyCapsule_GetPointer(capsule, NULL)); }

/* An array whose base hands its memory back when the last view of it dies. */
static object *recycled_array(const port *port) {
  block *memory = take_output(port->bytes, port->link == SPARSE);
  if (!memory) return NULL;
  object *capsule = python.PyCapsule_New(memory, NULL, recycle);
  if (!capsule) {
    give_output(memory);
    return NULL;
  }
  object *result = new_array(port, memory->data);
  if (result)
    python.PyArray_SetBaseObject(result, capsule);
  else
    python.Py_DecRef(capsule);
  return result;
}

static object *new_result(const port *port, object *const *arguments, void **address) {
  object *result;
  if (port->link >= 0)
    python.Py_IncRef(result = arguments[port->link]);
  else
    result = port->bytes < RECYCLED_FROM_BYTES ? new_array(port, NULL) : recycled_array(port);
  if (result) *address = fields(result)->data;
  return result;
}

/* One array, or else a tuple. NULL if there is no memory. */
static object *new_results(const callee *callee, object *const *arguments, void **outputs) {
  if (callee->result_count == 1) return new_result(callee->results, arguments, outputs);
  object *tuple = python.PyTuple_New(callee->result_count);
  for (int64_t i = 0; tuple && i < callee->result_count; i++) {
    object *result = new_result(&callee->results[i], arguments, &outputs[i]);
    if (!result) {
      python.Py_DecRef(tuple);
      return NULL;
    }
    python.PyTuple_SetItem(tuple, i, result);
  }
  return tuple;
}

static void find_inputs(const callee *callee, object *const *arguments, const void **inputs) {
  memcpy(inputs, callee->fixed_inputs, callee->slot_count * sizeof *inputs);
  for (int64_t i = 0; i < callee->argument_count; i++) {
    int64_t slot = callee->arguments[i].link;
    if (slot >= 0) inputs[slot] = fields(arguments[i])->data;
  }
}

static object *call_program(object *self, object *const *arguments, intptr_t count) {
  const callee *callee = (const void *)fields(self)->data;
  if (!accepts(callee, arguments, count)) {
    python.Py_IncRef(python.not_implemented);
    return python.not_implemented;
  }
  const fusery_runtime *runtime = fusery_get_runtime();
  fusery_call call = {
      .prepared = callee->prepared,
      .arena_bytes = callee->arena_bytes(runtime, FUSERY_RUN),
      .step_nanoseconds = callee->step_nanoseconds,
  };
  fusery_status status = FUSERY_OUT_OF_MEMORY;
  object *results = NULL;
  /* The addresses of the inputs and outputs follow the arena. */
  size_t address_bytes = (callee->slot_count + callee->result_count) * sizeof(void *);
  bool sparse = (size_t)fields(self)->shape[0] >= sizeof *callee && callee->sparse;
  block *arena = take_arena(call.arena_bytes + address_bytes, sparse);
  if (arena) {
    const void **inputs = (const void **)(arena->data + call.arena_bytes);
    void **outputs = (void **)(inputs + callee->slot_count);
    call.arena = arena->data;
    call.inputs = inputs;
    call.outputs = outputs;
    find_inputs(callee, arguments, inputs);
    results = new_results(callee, arguments, outputs);
    if (results) {
      void *thread = python.PyEval_SaveThread();
      status = callee->run(runtime, &call);
      python.PyEval_RestoreThread(thread);
    }
    give_arena(arena, sparse);
  }
  if (status == FUSERY_OK) return results;
  python.Py_DecRef(results);
  if (status == FUSERY_INTERRUPTED) return fusery_python_reraise();
  python.PyErr_Clear();
  return python.PyObject_CallFunction(callee->fail, "iIL", (int)status, call.failed_step,
                                      (long long)call.failed_index);
}

FUSERY_API void fusery_python_start(const python_api *api) {
  python = *api;
  if (!find_functions(RTLD_DEFAULT, signal_names, (void **)&signals))
    fusery_set_interrupt(is_interrupted);
}

/* The function for a callee, which lies in the data of an array that the function keeps alive. */
FUSERY_API object *fusery_python_function(object *callee_array) {
  static const struct {
    const char *name;
    object *(*function)(object *, object *const *, intptr_t);
    int flags;
    const char *doc;
  } definition = {"compiled", call_program, METH_FASTCALL, NULL};
  return python.PyCFunction_NewEx(&definition, callee_array, NULL);
}
