/* Runs kernels through the system's OpenCL loader, on its first GPU or else on whatever it has. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdlib.h>

#include "gpu.h"
#include "opencl_api.h"

#if defined(__APPLE__)
#define LOADER "/System/Library/Frameworks/OpenCL.framework/OpenCL"
#else
#define LOADER "libOpenCL.so.1"
#endif

enum { MOST_PLATFORMS = 16 };

#define POINTER(result, name, ...) result (*name)(__VA_ARGS__);
#define NAME(result, name, ...) #name,
static struct {
  OPENCL_FUNCTIONS(POINTER)
} api;
static const char *const names[] = {OPENCL_FUNCTIONS(NAME) NULL};

static pthread_mutex_t starting = PTHREAD_MUTEX_INITIALIZER;
static void *device, *context;

typedef struct {
  session base;
  void *program, *prepared;
} opencl_session;

typedef struct {
  lane base;
  void *queue, *arena;
  void *places; /* of each location, as prelude.cl reads them */
  uint64_t kernel_count;
  void **kernels; /* a lane's own, since they hold their arguments */
} opencl_lane;

static fusery_status checked(int error, const char *action) {
  if (!error) return FUSERY_OK;
  if (error == CL_MEM_OBJECT_ALLOCATION_FAILURE || error == CL_INVALID_BUFFER_SIZE)
    return gpu_fail(FUSERY_GPU_OUT_OF_MEMORY, "the OpenCL device has not enough memory");
  return gpu_fail(FUSERY_GPU_FAILED, "%s failed with OpenCL error %d", action, error);
}

#define CL(name, ...) checked(api.name(__VA_ARGS__), #name)
#define CREATE(result, name, ...)            \
  do {                                       \
    int error;                               \
    result = api.name(__VA_ARGS__, &error);  \
    TRY(checked(error, #name));              \
  } while (0)

static bool find_device(void) {
  void *platforms[MOST_PLATFORMS];
  unsigned count = 0;
  if (api.clGetPlatformIDs(MOST_PLATFORMS, platforms, &count)) return false;
  const uint64_t types[] = {CL_DEVICE_TYPE_GPU, CL_DEVICE_TYPE_ACCELERATOR, CL_DEVICE_TYPE_CPU};
  for (size_t type = 0; type < sizeof types / sizeof *types; type++)
    for (unsigned i = 0; i < count && i < MOST_PLATFORMS; i++)
      if (!api.clGetDeviceIDs(platforms[i], types[type], 1, &device, NULL)) return true;
  return false;
}

static fusery_status start(void) {
  if (context) return FUSERY_OK;
  /* An OpenCL that the process has already goes first, as a preloaded checker must. */
  if (find_functions(RTLD_DEFAULT, names, (void **)&api)) {
    void *library = dlopen(LOADER, RTLD_NOW);
    if (!library) return gpu_fail(FUSERY_NO_GPU, "there is no OpenCL driver: %s", dlerror());
    const char *missing = find_functions(library, names, (void **)&api);
    if (missing) return gpu_fail(FUSERY_OLD_DRIVER, "the OpenCL driver is too old for %s", missing);
  }
  if (!find_device()) return gpu_fail(FUSERY_NO_GPU, "OpenCL finds no device");
  size_t threads;
  TRY(CL(clGetDeviceInfo, device, CL_DEVICE_MAX_WORK_GROUP_SIZE, sizeof threads, &threads, NULL));
  if (threads < BLOCK_THREADS)
    return gpu_fail(FUSERY_WRONG_GPU, "the OpenCL device has work-groups of %zu, and we need %d",
                    threads, BLOCK_THREADS);
  CREATE(context, clCreateContext, NULL, 1, &device, NULL, NULL);
  return FUSERY_OK;
}

static fusery_status allocate(void **buffer, uint64_t bytes, void *content) {
  uint64_t flags = CL_MEM_READ_WRITE | (content ? CL_MEM_COPY_HOST_PTR : 0);
  CREATE(*buffer, clCreateBuffer, context, flags, bytes ? bytes : 1, content);
  return FUSERY_OK;
}

static fusery_status build(void *program) {
  uint64_t floats;
  TRY(CL(clGetDeviceInfo, device, CL_DEVICE_SINGLE_FP_CONFIG, sizeof floats, &floats, NULL));
  const char *options = floats & CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT
                            ? "-w -cl-std=CL1.2 -cl-fp32-correctly-rounded-divide-sqrt"
                            : "-w -cl-std=CL1.2";
  int error = api.clBuildProgram(program, 1, &device, options, NULL, NULL);
  if (!error) return FUSERY_OK;
  size_t bytes = 0;
  api.clGetProgramBuildInfo(program, device, CL_PROGRAM_BUILD_LOG, 0, NULL, &bytes);
  char *log = calloc(bytes + 1, 1);
  if (!log) return FUSERY_OUT_OF_MEMORY;
  api.clGetProgramBuildInfo(program, device, CL_PROGRAM_BUILD_LOG, bytes, log, NULL);
  gpu_fail(FUSERY_WRONG_GPU, "OpenCL cannot compile the kernels (error %d): %s", error, log);
  free(log);
  return FUSERY_WRONG_GPU;
}

static fusery_status open_session(session *base, const fusery_program *program) {
  opencl_session *session = (opencl_session *)base;
  pthread_mutex_lock(&starting);
  fusery_status status = start();
  pthread_mutex_unlock(&starting);
  TRY(status);
  CREATE(session->program, clCreateProgramWithSource, context, 1, &program->gpu->source, NULL);
  TRY(build(session->program));
  return allocate(&session->prepared, program->gpu->prepared_bytes, NULL);
}

static void close_session(session *base) {
  opencl_session *session = (opencl_session *)base;
  if (session->prepared) api.clReleaseMemObject(session->prepared);
  if (session->program) api.clReleaseProgram(session->program);
}

static fusery_status list_places(const gpu_call *gpu, void **buffer) {
  const phase *phase = &gpu->program->phases[gpu->which];
  uint64_t count = location_count(phase), *places = calloc(count + 1, sizeof *places);
  if (!places) return FUSERY_OUT_OF_MEMORY;
  for (uint64_t i = 0; i < count; i++) {
    const location *at = &phase->locations[i];
    places[i] = gpu_offset(gpu->program->gpu, at) | (at->space == SPACE_GPU_PREPARED);
  }
  fusery_status status = allocate(buffer, (count + 1) * sizeof *places, places);
  free(places);
  return status;
}

static fusery_status open_lane(const gpu_call *gpu) {
  opencl_lane *lane = (opencl_lane *)gpu->lane;
  const opencl_session *session = (opencl_session *)lane->base.session;
  const gpu_program *program = gpu->program->gpu;
  CREATE(lane->queue, clCreateCommandQueue, context, device, 0);
  TRY(allocate(&lane->arena, program->arena_bytes[gpu->which], NULL));
  TRY(list_places(gpu, &lane->places));
  if (!(lane->kernels = calloc(program->kernel_count, sizeof *lane->kernels)))
    return FUSERY_OUT_OF_MEMORY;
  void *buffers[] = {lane->arena, session->prepared, lane->places};
  for (uint64_t i = 0; i < program->kernel_count; i++) {
    CREATE(lane->kernels[i], clCreateKernel, session->program, program->kernels[i].name);
    lane->kernel_count++;
    for (unsigned j = 0; j < 3; j++)
      TRY(CL(clSetKernelArg, lane->kernels[i], j, sizeof buffers[j], &buffers[j]));
  }
  return FUSERY_OK;
}

static void close_lane(lane *base) {
  opencl_lane *lane = (opencl_lane *)base;
  for (uint64_t i = 0; i < lane->kernel_count; i++) api.clReleaseKernel(lane->kernels[i]);
  free(lane->kernels);
  if (lane->places) api.clReleaseMemObject(lane->places);
  if (lane->arena) api.clReleaseMemObject(lane->arena);
  if (lane->queue) api.clReleaseCommandQueue(lane->queue);
}

static fusery_status launch(const gpu_call *gpu, uint32_t first, uint32_t count) {
  const opencl_lane *lane = (opencl_lane *)gpu->lane;
  const step *steps = gpu->program->phases[gpu->which].steps + first;
  for (const step *step = steps; step < steps + count; step++) {
    void *kernel = lane->kernels[step->argument];
    uint32_t operands = (uint32_t)step->first_operand;
    size_t group = BLOCK_THREADS, all = group * gpu->program->gpu->kernels[step->argument].blocks;
    TRY(CL(clSetKernelArg, kernel, 3, sizeof operands, &operands));
    TRY(CL(clEnqueueNDRangeKernel, lane->queue, kernel, 1, NULL, &all, &group, 0, NULL, NULL));
  }
  return FUSERY_OK;
}

static fusery_status copy(const gpu_call *gpu, const location *at, void *host, bool to_gpu) {
  const opencl_lane *lane = (opencl_lane *)gpu->lane;
  const opencl_session *session = (opencl_session *)lane->base.session;
  void *buffer = at->space == SPACE_GPU_PREPARED ? session->prepared : lane->arena;
  uint64_t start = gpu_offset(gpu->program->gpu, at);
  if (to_gpu)
    return CL(clEnqueueWriteBuffer, lane->queue, buffer, 0, start, at->bytes, host, 0, NULL, NULL);
  return CL(clEnqueueReadBuffer, lane->queue, buffer, 0, start, at->bytes, host, 0, NULL, NULL);
}

static fusery_status finish(lane *base) { return CL(clFinish, ((opencl_lane *)base)->queue); }

const driver opencl_driver = {
    .session_bytes = sizeof(opencl_session),
    .lane_bytes = sizeof(opencl_lane),
    .open = open_session,
    .close = close_session,
    .open_lane = open_lane,
    .close_lane = close_lane,
    .launch = launch,
    .copy = copy,
    .wait = finish,
};
