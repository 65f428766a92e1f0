/* The best device of the system's Vulkan loader, which a process keeps for good. */
#include <dlfcn.h>
#include <inttypes.h>

#include "driver.h"

#if defined(__APPLE__)
#define LOADER "libvulkan.1.dylib"
#else
#define LOADER "libvulkan.so.1"
#endif

enum { MOST_DEVICES = 16, MOST_FAMILIES = 16 };

vulkan_functions vk;
vulkan_device vulkan;
static void *instance;

#define NAME(result, name, ...) #name,
static const char *const names[] = {VULKAN_FUNCTIONS(NAME) NULL};

fusery_status vulkan_checked(int result, const char *action) {
  if (result >= 0) return FUSERY_OK;
  if (result == VK_OUT_OF_HOST_MEMORY) return FUSERY_OUT_OF_MEMORY;
  if (result == VK_OUT_OF_DEVICE_MEMORY)
    return gpu_fail(FUSERY_GPU_OUT_OF_MEMORY, "the Vulkan device has not enough memory");
  if (result == VK_DEVICE_LOST)
    return gpu_fail(FUSERY_GPU_FAILED, "the Vulkan device was lost, as when a call takes longer "
                                       "than the system allows a GPU; start the process again");
  return gpu_fail(FUSERY_GPU_FAILED, "%s failed with Vulkan error %d", action, result);
}

static fusery_status create_instance(void) {
  void *library = dlopen(LOADER, RTLD_NOW);
  if (!library) return gpu_fail(FUSERY_NO_GPU, "there is no Vulkan loader: %s", dlerror());
  if (find_functions(library, names, (void **)&vk))
    return gpu_fail(FUSERY_OLD_DRIVER, "the Vulkan loader is older than Vulkan 1.2");
  vk_application *ours = APPLICATION(.name = "fusery", .version = VULKAN_1_3);
  int result = vk.vkCreateInstance(INSTANCE(.application = ours), NULL, &instance);
  if (!result) return FUSERY_OK;
  instance = NULL;
  return gpu_fail(FUSERY_NO_GPU, "Vulkan finds no driver (error %d)", result);
}

static bool find_family(void *physical) {
  vk_queue_family_properties families[MOST_FAMILIES];
  uint32_t count = MOST_FAMILIES;
  vk.vkGetPhysicalDeviceQueueFamilyProperties(physical, &count, families);
  for (vulkan.family = 0; vulkan.family < count; vulkan.family++)
    if (families[vulkan.family].flags & VK_COMPUTE_QUEUE) return true;
  return false;
}

static fusery_status find_device(void **physical) {
  void *all[MOST_DEVICES];
  uint32_t count = MOST_DEVICES;
  if (vk.vkEnumeratePhysicalDevices(instance, &count, all) < 0) count = 0;
  const uint32_t types[] = {VK_DISCRETE_GPU, VK_INTEGRATED_GPU, VK_VIRTUAL_GPU, VK_OTHER, VK_CPU};
  for (size_t type = 0; type < sizeof types / sizeof *types; type++)
    for (uint32_t i = 0; i < count; i++) {
      vulkan.properties = *PROPERTIES();
      vk.vkGetPhysicalDeviceProperties(*physical = all[i], &vulkan.properties.version);
      if (vulkan.properties.device_type == types[type] && vulkan.properties.version >= VULKAN_1_2 &&
          find_family(*physical))
        return FUSERY_OK;
    }
  if (!count) return gpu_fail(FUSERY_NO_GPU, "Vulkan finds no device");
  return gpu_fail(FUSERY_OLD_DRIVER, "%s has Vulkan %u.%u, and we need 1.2", vulkan.properties.name,
                  vulkan.properties.version >> 22, vulkan.properties.version >> 12 & 1023);
}

/* Of the features that the device has, leaves those at these places. */
static void keep(vk_features *features, uint64_t places) {
  for (size_t i = 0; i < sizeof features->has / sizeof *features->has; i++)
    features->has[i] &= places >> i & 1;
}

static void examine(void *physical) {
  bool has_1_3 = vulkan.properties.version >= VULKAN_1_3;
  vulkan.since_1_3 = (vk_features){.type = VK_FEATURES_1_3};
  vulkan.since_1_2 =
      (vk_features){.type = VK_FEATURES_1_2, .next = has_1_3 ? &vulkan.since_1_3 : NULL};
  vulkan.since_1_1 = (vk_features){.type = VK_FEATURES_1_1, .next = &vulkan.since_1_2};
  vulkan.core = (vk_features){.type = VK_FEATURES, .next = &vulkan.since_1_1};
  vk.vkGetPhysicalDeviceFeatures2(physical, &vulkan.core);
  keep(&vulkan.core, 1ull << VK_FLOAT64 | 1ull << VK_INT64 | 1ull << VK_INT16);
  keep(&vulkan.since_1_1, 1 << VK_STORAGE_16_BIT);
  keep(&vulkan.since_1_2, 1 << VK_STORAGE_8_BIT | 1 << VK_INT8 | 1ull << VK_BUFFER_ADDRESSES);
  keep(&vulkan.since_1_3, 1 << VK_COMPUTE_FULL_SUBGROUPS);

  vk_maintenance4_properties *buffers = MAINTENANCE4_PROPERTIES(.buffer_bytes = UINT64_MAX);
  vk_maintenance3_properties *memory = MAINTENANCE3_PROPERTIES(.next = has_1_3 ? buffers : NULL);
  vk_subgroup_properties *subgroups = SUBGROUP_PROPERTIES(.next = memory);
  vk_driver_properties *maker = DRIVER_PROPERTIES(.next = subgroups);
  vulkan.floats = *FLOAT_CONTROLS_PROPERTIES(.next = maker);
  vulkan.properties.next = &vulkan.floats;
  vk.vkGetPhysicalDeviceProperties2(physical, &vulkan.properties);
  vk.vkGetPhysicalDeviceMemoryProperties(physical, &vulkan.memories);
  for (uint32_t i = 0; i < vulkan.memories.type_count; i++)
    vulkan.is_unified |= (vulkan.memories.types[i].flags & UNIFIED) == UNIFIED;
  if (vulkan.since_1_3.has[VK_COMPUTE_FULL_SUBGROUPS] && subgroups->stages & VK_COMPUTE_SHADER &&
      subgroups->operations & VK_SUBGROUP_SHUFFLE)
    vulkan.settings.subgroup_size = subgroups->size;
  vulkan.settings.caps_loops = maker->id == VK_DRIVER_LLVMPIPE;
  vulkan.largest_buffer = least(buffers->buffer_bytes, memory->allocation_bytes);
  vulkan.largest_buffer -= vulkan.largest_buffer / 1024; /* since a driver may round a buffer up */
}

static fusery_status start(void) {
  void *physical, *made;
  if (vulkan.device) return FUSERY_OK;
  if (!instance) TRY(create_instance());
  TRY(find_device(&physical));
  examine(physical);
  if (vulkan.properties.invocations < BLOCK_THREADS || vulkan.properties.columns < BLOCK_THREADS)
    return gpu_fail(FUSERY_WRONG_GPU, "%s has no workgroups of %d", vulkan.properties.name,
                    BLOCK_THREADS);
  if (vulkan.properties.offset_alignment > FUSERY_ALIGNMENT)
    return gpu_fail(FUSERY_WRONG_GPU, "%s aligns buffers to %" PRIu64 " bytes, and we to %d",
                    vulkan.properties.name, vulkan.properties.offset_alignment, FUSERY_ALIGNMENT);
  vk_device_queue *one =
      DEVICE_QUEUE(.family = vulkan.family, .count = 1, .priorities = &(float){0.5f});
  vk_device *wanted = DEVICE(.next = &vulkan.core, .count = 1, .queues = one);
  TRY(VK(vkCreateDevice, physical, wanted, NULL, &made));
  vk.vkGetDeviceQueue(vulkan.device = made, vulkan.family, 0, &vulkan.queue);
  return FUSERY_OK;
}

fusery_status vulkan_start(void) {
  static pthread_mutex_t starting = PTHREAD_MUTEX_INITIALIZER;
  pthread_mutex_lock(&starting);
  fusery_status status = start();
  pthread_mutex_unlock(&starting);
  return status;
}
