/* A lane's memory, and the descriptors of its launches. */
#include <stdlib.h>
#include <string.h>

#include "driver.h"

enum { STAGING_BYTES = 128 << 20 }; /* copies beyond this take further command buffers */

static uint64_t record_bytes(const step *step) {
  return gpu_room(&(location){.bytes = sizeof(record) + step->operand_count * sizeof(uint64_t)});
}

static fusery_status bind(vulkan_lane *lane, const step *step, uint64_t offset) {
  const loaded_kernel *kernel = &session_of(lane)->kernels[step->argument];
  const shader *shader = shader_of(lane->program, step->argument);
  const location *operands = lane->phase->locations + step->first_operand;
  bound_launch *made = bound_of(lane, step);
  made->record = memset((char *)lane->records.mapped + offset, 0, record_bytes(step));
  for (uint32_t i = 0; shader->bound_count < step->operand_count && i < step->operand_count; i++) {
    vk_buffer_info at = locate(lane, &operands[i]);
    made->record->addresses[i] =
        at.offset + vk.vkGetBufferDeviceAddress(vulkan.device, ADDRESS_OF(.buffer = at.buffer));
  }
  vk_buffer_info buffers[MOST_BOUND + 1] = {{lane->records.buffer, offset, record_bytes(step)}};
  for (uint32_t i = 0; i < shader->bound_count; i++)
    buffers[i + 1] = locate(lane, &operands[shader->bound[i]]);
  TRY(VK(vkAllocateDescriptorSets, vulkan.device,
         SET_ALLOCATE(.pool = lane->descriptor_pool, .count = 1, .layouts = &kernel->set_layout),
         &made->set));
  for (uint32_t i = 0; i <= shader->bound_count; i++) {
    vk_write_set *write = WRITE_SET(.set = made->set, .binding = i, .count = 1,
                                    .kind = VK_STORAGE_BUFFER, .buffers = &buffers[i]);
    vk.vkUpdateDescriptorSets(vulkan.device, 1, write, 0, NULL);
  }
  return FUSERY_OK;
}

static fusery_status bind_launches(vulkan_lane *lane) {
  const step *first = lane->phase->steps, *end = first + lane->phase->step_count;
  vk_pool_size descriptors = {VK_STORAGE_BUFFER, 0};
  vk_pool *pool = POOL(.count = 1, .sizes = &descriptors);
  for (const step *step = first; step < end; step++) {
    if (step->kind != STEP_GPU_LAUNCH) continue;
    pool->sets++;
    descriptors.count += shader_of(lane->program, step->argument)->bound_count + 1;
    lane->records.bytes += record_bytes(step);
  }
  if (!pool->sets) return FUSERY_OK;
  TRY(vulkan_allocate(&lane->records, MAPPABLE, VK_DEVICE_LOCAL));
  TRY(CREATE(DescriptorPool, lane->descriptor_pool, pool));
  uint64_t offset = 0;
  for (const step *step = first; step < end; step++) {
    if (step->kind != STEP_GPU_LAUNCH) continue;
    TRY(bind(lane, step, offset));
    offset += record_bytes(step);
  }
  return FUSERY_OK;
}

static uint64_t staging_bytes(const phase *phase) {
  uint64_t total = FUSERY_ALIGNMENT;
  for (const step *step = phase->steps; step < phase->steps + phase->step_count; step++)
    if (step->kind == STEP_TRANSFER) total += gpu_room(&phase->locations[step->first_operand]);
  return least(total, least(STAGING_BYTES, vulkan.largest_buffer & -(uint64_t)FUSERY_ALIGNMENT));
}

static fusery_status open_lane(const gpu_call *gpu) {
  vulkan_lane *lane = (vulkan_lane *)gpu->lane;
  const phase *phase = lane->phase = &gpu->program->phases[gpu->which];
  lane->program = gpu->program->gpu;
  lane->launches = calloc(phase->step_count + 1, sizeof *lane->launches);
  lane->commands = calloc(phase->step_count + 1, sizeof *lane->commands);
  lane->destinations = calloc(phase->step_count + 1, sizeof *lane->destinations);
  if (!lane->launches || !lane->commands || !lane->destinations) return FUSERY_OUT_OF_MEMORY;
  TRY(gpu_split_arena(gpu->program, gpu->which, vulkan.largest_buffer, &lane->arena));
  TRY(vulkan_allocate_all(&lane->arena));
  lane->staging.bytes = staging_bytes(phase);
  if (!vulkan.is_unified) TRY(vulkan_allocate(&lane->staging, MAPPABLE, VK_HOST_CACHED));
  TRY(bind_launches(lane));
  TRY(CREATE(CommandPool, lane->command_pool,
             COMMAND_POOL(.flags = VK_RESETTABLE_BUFFERS, .family = vulkan.family)));
  return CREATE(Fence, lane->fence, FENCE());
}

static void close_lane(lane *base) {
  vulkan_lane *lane = (vulkan_lane *)base;
  DESTROY(Fence, lane->fence);
  DESTROY(CommandPool, lane->command_pool);
  DESTROY(DescriptorPool, lane->descriptor_pool);
  vulkan_release(&lane->records);
  vulkan_release(&lane->staging);
  vulkan_release_all(&lane->arena);
  for (int i = 0; i < RECORDINGS; i++) free(lane->recordings[i].commands);
  free(lane->launches);
  free(lane->commands);
  free(lane->destinations);
}

const driver vulkan_driver = {
    .session_bytes = sizeof(vulkan_session),
    .lane_bytes = sizeof(vulkan_lane),
    .open = vulkan_open,
    .close = vulkan_close,
    .open_lane = open_lane,
    .close_lane = close_lane,
    .launch = vulkan_launch,
    .copy = vulkan_copy,
    .wait = vulkan_finish,
};
