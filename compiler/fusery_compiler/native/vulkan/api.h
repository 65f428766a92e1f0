/* What we use of Vulkan 1.3, so that building needs no headers. Handles are void *.
 *
 * A structure vk_some_thing is the specification's VkSomeThing or VkSomeThingCreateInfo, and the
 * macro SOME_THING makes one that has its type. Fields that we never touch are _0 and so on.
 */
#ifndef FUSERY_VULKAN_API_H
#define FUSERY_VULKAN_API_H

#include <stddef.h>
#include <stdint.h>

enum { VULKAN_1_2 = 1 << 22 | 2 << 12, VULKAN_1_3 = 1 << 22 | 3 << 12 };
enum { VK_OUT_OF_HOST_MEMORY = -1, VK_OUT_OF_DEVICE_MEMORY = -2, VK_DEVICE_LOST = -4 };
enum { VK_OTHER, VK_INTEGRATED_GPU, VK_DISCRETE_GPU, VK_VIRTUAL_GPU, VK_CPU };
enum { VK_DEVICE_LOCAL = 1, VK_HOST_VISIBLE = 2, VK_HOST_COHERENT = 4, VK_HOST_CACHED = 8 };
enum { VK_USE_COPIES = 1 | 2, VK_USE_STORAGE = 0x20, VK_USE_ADDRESS = 0x20000 };
enum { VK_STAGE_COMPUTE = 0x800, VK_STAGE_TRANSFER = 0x1000, VK_STAGE_HOST = 0x4000 };
enum { VK_SHADER_READ = 0x20, VK_SHADER_WRITE = 0x40, VK_TRANSFER_READ = 0x800 };
enum { VK_TRANSFER_WRITE = 0x1000, VK_HOST_READ = 0x2000 };
enum {
  VK_ALLOCATE_ADDRESS = 2,
  VK_BIND_COMPUTE = 1,
  VK_COMPUTE_QUEUE = 2,
  VK_COMPUTE_SHADER = 0x20,
  VK_DRIVER_LLVMPIPE = 13,
  VK_FULL_SUBGROUPS = 2,
  VK_INDEPENDENCE_NONE = 2,
  VK_RESETTABLE_BUFFERS = 2,
  VK_STORAGE_BUFFER = 7,
  VK_SUBGROUP_SHUFFLE = 0x10,
};

#define CHAINED  \
  uint32_t type; \
  void *next
#define TYPED(structure, number, ...) (&(structure){.type = number, __VA_ARGS__})

/* The core's features and those of each version are all lists of this form. */
typedef struct { CHAINED; uint32_t has[55]; } vk_features;
enum { VK_FEATURES = 1000059000, VK_FEATURES_1_1 = 49, VK_FEATURES_1_2 = 51, VK_FEATURES_1_3 = 53 };
enum { VK_FLOAT64 = 39, VK_INT64 = 40, VK_INT16 = 41 }; /* places among the core's */
enum { VK_STORAGE_16_BIT = 0 };                         /* among those of 1.1 */
enum { VK_STORAGE_8_BIT = 2, VK_INT8 = 8, VK_BUFFER_ADDRESSES = 38 }; /* of 1.2 */
enum { VK_COMPUTE_FULL_SUBGROUPS = 8 };                               /* of 1.3 */

typedef struct {
  CHAINED;
  uint32_t version, _0[3], device_type;
  char name[256];
  uint32_t _1[24], storage_buffers; /* maxPerStageDescriptorStorageBuffers */
  uint32_t _2[34], shared_bytes, _3[3], invocations, columns, _4[22];
  uint64_t offset_alignment, _5[24]; /* minStorageBufferOffsetAlignment */
} vk_properties;
typedef struct { CHAINED; uint32_t size, stages, operations, _0; } vk_subgroup_properties;
typedef struct { CHAINED; uint32_t _0; uint64_t allocation_bytes; } vk_maintenance3_properties;
typedef struct { CHAINED; uint64_t buffer_bytes; } vk_maintenance4_properties;
typedef struct { CHAINED; uint32_t id, _0[129]; } vk_driver_properties;
typedef struct {
  CHAINED;
  uint32_t subnormal_independence, rounding_independence;
  uint32_t keeps_nan[3], keeps_subnormals[3], _0[3], rounds_to_even[3], _1[3]; /* by width */
} vk_float_controls_properties;
#define PROPERTIES(...) TYPED(vk_properties, 1000059001, __VA_ARGS__)
#define SUBGROUP_PROPERTIES(...) TYPED(vk_subgroup_properties, 1000094000, __VA_ARGS__)
#define MAINTENANCE3_PROPERTIES(...) TYPED(vk_maintenance3_properties, 1000168000, __VA_ARGS__)
#define MAINTENANCE4_PROPERTIES(...) TYPED(vk_maintenance4_properties, 1000413001, __VA_ARGS__)
#define DRIVER_PROPERTIES(...) TYPED(vk_driver_properties, 1000196000, __VA_ARGS__)
#define FLOAT_CONTROLS_PROPERTIES(...) TYPED(vk_float_controls_properties, 1000197000, __VA_ARGS__)

typedef struct { uint32_t flags, _0[5]; } vk_queue_family_properties;
typedef struct {
  uint32_t type_count;
  struct { uint32_t flags, heap; } types[32];
  uint32_t heap_count;
  struct { uint64_t bytes; uint32_t flags; } heaps[16];
} vk_memory_properties;
typedef struct { uint64_t bytes, alignment; uint32_t types; } vk_memory_requirements;

typedef struct { CHAINED; const char *name; uint64_t _0[2]; uint32_t _1, version; } vk_application;
typedef struct { CHAINED; uint32_t flags; vk_application *application; void *_0[4]; } vk_instance;
typedef struct { CHAINED; uint32_t flags, family, count; const float *priorities; } vk_device_queue;
typedef struct { CHAINED; uint32_t flags, count; vk_device_queue *queues; void *_0[5]; } vk_device;
#define APPLICATION(...) TYPED(vk_application, 0, __VA_ARGS__)
#define INSTANCE(...) TYPED(vk_instance, 1, __VA_ARGS__)
#define DEVICE_QUEUE(...) TYPED(vk_device_queue, 2, __VA_ARGS__)
#define DEVICE(...) TYPED(vk_device, 3, __VA_ARGS__)

typedef struct { CHAINED; uint32_t flags; uint64_t bytes; uint32_t usage, _0[5]; } vk_buffer;
typedef struct { CHAINED; uint64_t bytes; uint32_t memory_type; } vk_memory_allocate;
typedef struct { CHAINED; uint32_t flags, _0; } vk_memory_allocate_flags;
typedef struct { CHAINED; void *buffer; } vk_buffer_device_address;
#define BUFFER(...) TYPED(vk_buffer, 12, __VA_ARGS__)
#define MEMORY_ALLOCATE(...) TYPED(vk_memory_allocate, 5, __VA_ARGS__)
#define MEMORY_ALLOCATE_FLAGS(...) TYPED(vk_memory_allocate_flags, 1000060000, __VA_ARGS__)
#define ADDRESS_OF(...) TYPED(vk_buffer_device_address, 1000244001, __VA_ARGS__)

typedef struct { CHAINED; uint32_t flags; size_t bytes; const uint32_t *code; } vk_shader_module;
typedef struct { uint32_t id, offset; size_t bytes; } vk_specialization_entry;
typedef struct {
  uint32_t count;
  const vk_specialization_entry *entries;
  size_t bytes;
  const void *data;
} vk_specialization;
typedef struct {
  CHAINED;
  uint32_t flags, stage;
  void *module;
  const char *name;
  const vk_specialization *specialization;
} vk_shader_stage;
typedef struct { CHAINED; uint32_t _0; vk_shader_stage stage; void *layout, *_1[2]; } vk_pipeline;
typedef struct { CHAINED; uint32_t flags, count; void **sets, *_0[2]; } vk_pipeline_layout;
#define SHADER_MODULE(...) TYPED(vk_shader_module, 16, __VA_ARGS__)
#define SHADER_STAGE(...) TYPED(vk_shader_stage, 18, __VA_ARGS__)
#define PIPELINE(...) TYPED(vk_pipeline, 29, __VA_ARGS__)
#define PIPELINE_LAYOUT(...) TYPED(vk_pipeline_layout, 30, __VA_ARGS__)

/* These seven have Descriptor in their names, too. */
typedef struct { uint32_t binding, kind, count, stages; void *_0; } vk_binding;
typedef struct { CHAINED; uint32_t flags, count; const vk_binding *bindings; } vk_set_layout;
typedef struct { uint32_t kind, count; } vk_pool_size;
typedef struct { CHAINED; uint32_t flags, sets, count; const vk_pool_size *sizes; } vk_pool;
typedef struct { CHAINED; void *pool; uint32_t count; void *const *layouts; } vk_set_allocate;
typedef struct { void *buffer; uint64_t offset, bytes; } vk_buffer_info;
typedef struct {
  CHAINED;
  void *set;
  uint32_t binding, _0, count, kind;
  const void *_1;
  const vk_buffer_info *buffers;
  const void *_2;
} vk_write_set;
#define SET_LAYOUT(...) TYPED(vk_set_layout, 32, __VA_ARGS__)
#define POOL(...) TYPED(vk_pool, 33, __VA_ARGS__)
#define SET_ALLOCATE(...) TYPED(vk_set_allocate, 34, __VA_ARGS__)
#define WRITE_SET(...) TYPED(vk_write_set, 35, __VA_ARGS__)

typedef struct { CHAINED; uint32_t flags, family; } vk_command_pool;
typedef struct { CHAINED; void *pool; uint32_t level, count; } vk_command_buffer_allocate;
typedef struct { CHAINED; uint32_t flags; void *_0; } vk_command_buffer_begin;
typedef struct { CHAINED; uint32_t before, after; } vk_memory_barrier;
typedef struct { uint64_t from, to, bytes; } vk_buffer_copy;
typedef struct { CHAINED; uint32_t flags; } vk_fence;
typedef struct { CHAINED; uint64_t _0[3]; uint32_t count; void **buffers, *_1[2]; } vk_submit;
#define COMMAND_POOL(...) TYPED(vk_command_pool, 39, __VA_ARGS__)
#define COMMAND_BUFFER_ALLOCATE(...) TYPED(vk_command_buffer_allocate, 40, __VA_ARGS__)
#define COMMAND_BUFFER_BEGIN(...) TYPED(vk_command_buffer_begin, 42, __VA_ARGS__)
#define MEMORY_BARRIER(...) TYPED(vk_memory_barrier, 46, __VA_ARGS__)
#define FENCE(...) TYPED(vk_fence, 8, __VA_ARGS__)
#define SUBMIT(...) TYPED(vk_submit, 4, __VA_ARGS__)

#define VULKAN_OBJECT(X, Name, info)                                                      \
  X(int, vkCreate##Name, void *device, const info *, const void *allocator, void **made) \
  X(void, vkDestroy##Name, void *device, void *object, const void *allocator)

#define VULKAN_FUNCTIONS(X)                                                                       \
  X(int, vkCreateInstance, const vk_instance *, const void *allocator, void **made)               \
  X(int, vkEnumeratePhysicalDevices, void *instance, uint32_t *count, void **found)               \
  X(void, vkGetPhysicalDeviceProperties, void *physical, void *properties_from_version_on)        \
  X(void, vkGetPhysicalDeviceProperties2, void *physical, vk_properties *)                        \
  X(void, vkGetPhysicalDeviceFeatures2, void *physical, vk_features *)                            \
  X(void, vkGetPhysicalDeviceMemoryProperties, void *physical, vk_memory_properties *)            \
  X(void, vkGetPhysicalDeviceQueueFamilyProperties, void *physical, uint32_t *count,              \
    vk_queue_family_properties *)                                                                 \
  X(int, vkCreateDevice, void *physical, const vk_device *, const void *allocator, void **made)   \
  X(void, vkGetDeviceQueue, void *device, uint32_t family, uint32_t number, void **queue)         \
  VULKAN_OBJECT(X, Buffer, vk_buffer)                                                             \
  VULKAN_OBJECT(X, ShaderModule, vk_shader_module)                                                \
  VULKAN_OBJECT(X, DescriptorSetLayout, vk_set_layout)                                            \
  VULKAN_OBJECT(X, PipelineLayout, vk_pipeline_layout)                                            \
  VULKAN_OBJECT(X, DescriptorPool, vk_pool)                                                       \
  VULKAN_OBJECT(X, CommandPool, vk_command_pool)                                                  \
  VULKAN_OBJECT(X, Fence, vk_fence)                                                               \
  X(void, vkGetBufferMemoryRequirements, void *device, void *buffer, vk_memory_requirements *)    \
  X(int, vkAllocateMemory, void *device, const vk_memory_allocate *, const void *allocator,       \
    void **made)                                                                                  \
  X(void, vkFreeMemory, void *device, void *memory, const void *allocator)                        \
  X(int, vkBindBufferMemory, void *device, void *buffer, void *memory, uint64_t offset)           \
  X(int, vkMapMemory, void *device, void *memory, uint64_t offset, uint64_t bytes,                \
    uint32_t flags, void **mapped)                                                                \
  X(uint64_t, vkGetBufferDeviceAddress, void *device, const vk_buffer_device_address *)           \
  X(int, vkCreateComputePipelines, void *device, void *cache, uint32_t count,                     \
    const vk_pipeline *, const void *allocator, void **made)                                      \
  X(void, vkDestroyPipeline, void *device, void *pipeline, const void *allocator)                 \
  X(int, vkAllocateDescriptorSets, void *device, const vk_set_allocate *, void **made)            \
  X(void, vkUpdateDescriptorSets, void *device, uint32_t count, const vk_write_set *,             \
    uint32_t copy_count, const void *copies)                                                      \
  X(int, vkAllocateCommandBuffers, void *device, const vk_command_buffer_allocate *, void **made) \
  X(int, vkBeginCommandBuffer, void *commands, const vk_command_buffer_begin *)                   \
  X(int, vkEndCommandBuffer, void *commands)                                                      \
  X(void, vkCmdBindPipeline, void *commands, uint32_t point, void *pipeline)                      \
  X(void, vkCmdBindDescriptorSets, void *commands, uint32_t point, void *layout, uint32_t first,  \
    uint32_t count, void *const *sets, uint32_t offset_count, const uint32_t *offsets)            \
  X(void, vkCmdDispatch, void *commands, uint32_t x, uint32_t y, uint32_t z)                      \
  X(void, vkCmdCopyBuffer, void *commands, void *from, void *to, uint32_t count,                  \
    const vk_buffer_copy *)                                                                       \
  X(void, vkCmdPipelineBarrier, void *commands, uint32_t before, uint32_t after, uint32_t flags,  \
    uint32_t count, const vk_memory_barrier *, uint32_t buffer_count, const void *buffers,        \
    uint32_t image_count, const void *images)                                                     \
  X(int, vkQueueSubmit, void *queue, uint32_t count, const vk_submit *, void *fence)              \
  X(int, vkWaitForFences, void *device, uint32_t count, void **fences, uint32_t all,              \
    uint64_t nanoseconds)                                                                         \
  X(int, vkResetFences, void *device, uint32_t count, void **fences)

#endif
