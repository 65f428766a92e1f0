/* What the parts of the Vulkan driver share. lanes.c has its table. */
#ifndef FUSERY_VULKAN_DRIVER_H
#define FUSERY_VULKAN_DRIVER_H

#include "../gpu.h"
#include "api.h"

enum { MOST_BOUND = 23 }; /* as in backends/vulkan/memory.py */
enum { RECORDINGS = 16 }; /* that a lane keeps, for other sizes and the parts of loops */

enum { MAPPABLE = VK_HOST_VISIBLE | VK_HOST_COHERENT };
enum { UNIFIED = VK_DEVICE_LOCAL | MAPPABLE | VK_HOST_CACHED };

static inline uint64_t least(uint64_t a, uint64_t b) { return a < b ? a : b; }

/* ---- device.c */

#define POINTER(result, name, ...) result (*name)(__VA_ARGS__);
typedef struct {
  VULKAN_FUNCTIONS(POINTER)
} vulkan_functions;

typedef struct {
  void *device, *queue;
  uint32_t family;
  vk_properties properties;
  vk_float_controls_properties floats;
  vk_memory_properties memories;
  vk_features core, since_1_1, since_1_2, since_1_3; /* those that are enabled */
  uint64_t largest_buffer;
  bool is_unified; /* whether the host can use the device's memory as well as its own */
  /* The specialisation constants of every kernel. A size of 0 means that subgroups are not used. */
  struct {
    uint32_t subgroup_size, caps_loops;
  } settings;
} vulkan_device;

/* Both are filled in by the first vulkan_start that succeeds, and never change again. */
extern vulkan_functions vk;
extern vulkan_device vulkan;

fusery_status vulkan_start(void);
fusery_status vulkan_checked(int result, const char *action);

#define VK(name, ...) vulkan_checked(vk.name(__VA_ARGS__), #name)
#define CREATE(kind, made, info) VK(vkCreate##kind, vulkan.device, info, NULL, &(made))
#define DESTROY(kind, object) vk.vkDestroy##kind(vulkan.device, object, NULL)

/* ---- memory.c */

/* Its memory has the `needed` flags, and if there is such memory to spare, the `liked` ones too. */
fusery_status vulkan_allocate(segment *, uint32_t needed, uint32_t liked);
fusery_status vulkan_allocate_all(const segments *);
void vulkan_release(const segment *);
void vulkan_release_all(const segments *);

/* ---- kernels.c */

/* A kernel, as backends/vulkan/backend.py packs it. */
typedef struct {
  uint32_t columns, rows; /* of blocks */
  uint32_t shared_bytes;
  uint32_t module_bytes[2]; /* for any device, and then if it has one, for those with subgroups */
  uint32_t bound_count, bound[MOST_BOUND]; /* the operands that have descriptors, after binding 0 */
  uint32_t modules[];
} shader;

typedef struct {
  void *set_layout, *layout, *pipeline;
} loaded_kernel;

typedef struct {
  session base;
  segments prepared;
  uint64_t kernel_count;
  loaded_kernel *kernels;
} vulkan_session;

fusery_status vulkan_open(session *, const fusery_program *);
void vulkan_close(session *);

static inline const shader *shader_of(const gpu_program *program, uint64_t number) {
  return (const shader *)program->kernels[number].cubin;
}

/* ---- lanes.c */

/* Each launch has one as its binding 0. */
typedef struct {
  uint64_t cut_short;   /* a kernel sets this if the driver has ended one of its loops early */
  uint64_t addresses[]; /* of all its operands, for those that have no descriptor */
} record;

/* A launch, or else a copy of the part of `copied` that follows what it has skipped. */
typedef struct {
  const step *launch;
  location copied;
  uint64_t staged; /* where the copy lies in the staging buffer */
} command;

typedef struct {
  void *buffer;
  command *commands; /* which that holds */
  uint64_t count;
} recording;

typedef struct {
  void *set;
  record *record;
} bound_launch;

typedef struct {
  lane base;
  const gpu_program *program;
  const phase *phase;
  segments arena;
  segment staging, records;
  void *descriptor_pool, *command_pool, *fence;
  bound_launch *launches; /* by step */
  recording recordings[RECORDINGS];
  uint64_t recordings_made;
  /* What is yet to be submitted. It has room for every step, once. */
  command *commands;
  void **destinations; /* on the host, of each of those that is a download */
  uint64_t command_count, staged_bytes;
  bool has_downloads;
} vulkan_lane;

static inline const vulkan_session *session_of(const vulkan_lane *lane) {
  return (const vulkan_session *)lane->base.session;
}

static inline bound_launch *bound_of(const vulkan_lane *lane, const step *step) {
  return &lane->launches[step - lane->phase->steps];
}

static inline const segment *segment_of(const vulkan_lane *lane, const location *at) {
  const segments *prepared = &session_of(lane)->prepared;
  const segments *space = at->space == SPACE_GPU_PREPARED ? prepared : &lane->arena;
  return gpu_segment(space, gpu_offset(lane->program, at));
}

static inline vk_buffer_info locate(const vulkan_lane *lane, const location *at) {
  const segment *in = segment_of(lane, at);
  return (vk_buffer_info){in->buffer, gpu_offset(lane->program, at) - in->start, gpu_room(at)};
}

/* ---- commands.c */

fusery_status vulkan_launch(const gpu_call *, uint32_t first_step, uint32_t count);
fusery_status vulkan_copy(const gpu_call *, const location *, void *host, bool to_gpu);
fusery_status vulkan_finish(lane *);

#endif
