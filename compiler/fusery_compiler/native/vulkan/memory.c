/* Buffers on the device. */
#include <stdlib.h>

#include "driver.h"

static int obtain(segment *made, const vk_memory_requirements *needs, uint32_t flags) {
  bool has_addresses = vulkan.since_1_2.has[VK_BUFFER_ADDRESSES];
  void *more = MEMORY_ALLOCATE_FLAGS(.flags = has_addresses ? VK_ALLOCATE_ADDRESS : 0), *memory;
  for (uint32_t i = 0; i < vulkan.memories.type_count; i++) {
    if (!(needs->types >> i & 1) || flags & ~vulkan.memories.types[i].flags) continue;
    if (needs->bytes > vulkan.memories.heaps[vulkan.memories.types[i].heap].bytes) break;
    vk_memory_allocate *request =
        MEMORY_ALLOCATE(.next = more, .bytes = needs->bytes, .memory_type = i);
    int result = vk.vkAllocateMemory(vulkan.device, request, NULL, &memory);
    if (!result) made->memory = memory;
    return result;
  }
  return VK_OUT_OF_DEVICE_MEMORY;
}

fusery_status vulkan_allocate(segment *made, uint32_t needed, uint32_t liked) {
  uint32_t usage = VK_USE_COPIES | VK_USE_STORAGE;
  if (vulkan.since_1_2.has[VK_BUFFER_ADDRESSES]) usage |= VK_USE_ADDRESS;
  TRY(CREATE(Buffer, made->buffer, BUFFER(.bytes = made->bytes, .usage = usage)));
  vk_memory_requirements needs;
  vk.vkGetBufferMemoryRequirements(vulkan.device, made->buffer, &needs);
  if (obtain(made, &needs, needed | liked))
    TRY(vulkan_checked(obtain(made, &needs, needed), "vkAllocateMemory"));
  TRY(VK(vkBindBufferMemory, vulkan.device, made->buffer, made->memory, 0));
  if (!(needed & MAPPABLE)) return FUSERY_OK;
  return VK(vkMapMemory, vulkan.device, made->memory, 0, made->bytes, 0, &made->mapped);
}

void vulkan_release(const segment *old) {
  DESTROY(Buffer, old->buffer);
  vk.vkFreeMemory(vulkan.device, old->memory, NULL);
}

fusery_status vulkan_allocate_all(const segments *space) {
  for (uint32_t i = 0; i < space->count; i++)
    TRY(vulkan_allocate(&space->list[i], vulkan.is_unified ? UNIFIED : VK_DEVICE_LOCAL, 0));
  return FUSERY_OK;
}

void vulkan_release_all(const segments *space) {
  for (uint32_t i = 0; i < space->count; i++) vulkan_release(&space->list[i]);
  free(space->list);
}
