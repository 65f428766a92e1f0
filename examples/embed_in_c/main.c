/* Calls an exported model from C.
 *
 *   fusery export model.onnx --dim batch_size=1 -o model
 *   cc main.c -Imodel -Lmodel -lmodel -lfusery_runtime -Wl,-rpath,"$PWD/model" -o main
 *   ./main model/weights.safetensors
 *
 * It fills float32 inputs with ones and all others with zeros, and prints how each output begins.
 */
#define _POSIX_C_SOURCE 200809L
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "model.h"

static void fail(const char *why) {
  fprintf(stderr, "%s\n", why);
  exit(1);
}

static void require(fusery_status status) {
  if (status != FUSERY_OK) fail(fusery_status_text(status));
}

static void *allocate(uint64_t bytes) {
  void *memory = NULL;
  if (posix_memalign(&memory, FUSERY_ALIGNMENT, bytes + 1)) fail("out of memory");
  return memset(memory, 0, bytes);
}

static uint64_t count_floats(const fusery_tensor *tensor) {
  return strcmp(tensor->dtype, "float32") == 0 ? tensor->bytes / sizeof(float) : 0;
}

static const char *map_file(const char *path) {
  int file = open(path, O_RDONLY);
  void *data = mmap(NULL, lseek(file, 0, SEEK_END), PROT_READ, MAP_PRIVATE, file, 0);
  if (data == MAP_FAILED) fail("cannot map the weights");
  close(file);
  return data;
}

int main(int count, char **arguments) {
  if (count != 2) fail("usage: main weights.safetensors");

  /* Weights and inputs go in one table, each at its slot. */
  const void *inputs[MODEL_SLOTS + 1];
  const char *weights = map_file(arguments[1]);
  for (int i = 0; i < MODEL_WEIGHTS; i++)
    inputs[model_weights[i].slot] = weights + model_weights[i].offset;
  for (int i = 0; i < MODEL_INPUTS; i++) {
    float *data = allocate(model_inputs[i].bytes);
    for (uint64_t j = 0; j < count_floats(&model_inputs[i]); j++) data[j] = 1;
    if (model_inputs[i].slot >= 0) inputs[model_inputs[i].slot] = data;
  }
  void *outputs[MODEL_OUTPUTS + 1];
  for (int i = 0; i < MODEL_OUTPUTS; i++) outputs[i] = allocate(model_outputs[i].bytes);

  /* Once: the work that depends on the weights alone. */
  const fusery_runtime *runtime = fusery_get_runtime();
  fusery_call call = {.inputs = inputs, .outputs = outputs};
  call.prepared = allocate(fusery_prepared_bytes());
  call.arena_bytes = fusery_arena_bytes(runtime, FUSERY_PREPARE);
  call.arena = allocate(call.arena_bytes);
  require(fusery_prepare(runtime, &call));
  free(call.arena);

  /* As often as you like. Threads that call at the same time each need an arena. */
  call.arena_bytes = fusery_arena_bytes(runtime, FUSERY_RUN);
  call.arena = allocate(call.arena_bytes);
  require(fusery_run(runtime, &call));

  for (int i = 0; i < MODEL_OUTPUTS; i++) {
    printf("%s:", model_outputs[i].name);
    for (uint64_t j = 0; j < count_floats(&model_outputs[i]) && j < 8; j++)
      printf(" %g", ((const float *)outputs[i])[j]);
    printf("\n");
  }
  if (MODEL_USES_GPU) fusery_release_gpu(call.prepared);
  return 0;
}
