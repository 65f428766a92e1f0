/* Copies and launches are only noted until the host needs their results.
 *
 * All of them then go as one command buffer, which is recorded once and serves each later call that
 * asks for the same. Those that have nothing to do with each other may run at the same time.
 */
#include <stdlib.h>
#include <string.h>

#include "driver.h"

enum { MOST_UNORDERED = 32 }; /* commands between two barriers */

static pthread_mutex_t submitting = PTHREAD_MUTEX_INITIALIZER;

static uint32_t operands_of(const vulkan_lane *lane, const command *of, const location **first) {
  const step *step = of->launch;
  *first = step ? lane->phase->locations + step->first_operand : &of->copied;
  return step ? step->operand_count : 1;
}

static bool overlap(const gpu_program *program, const location *a, const location *b) {
  if ((a->space == SPACE_GPU_PREPARED) != (b->space == SPACE_GPU_PREPARED)) return false;
  uint64_t one = gpu_offset(program, a), other = gpu_offset(program, b);
  return one < other + b->skipped + gpu_room(b) && other < one + a->skipped + gpu_room(a);
}

static bool must_follow(const vulkan_lane *lane, const command *later, const command *earlier) {
  const location *ours, *theirs;
  uint32_t our_count = operands_of(lane, later, &ours);
  uint32_t their_count = operands_of(lane, earlier, &theirs);
  for (const location *a = ours; a < ours + our_count; a++)
    for (const location *b = theirs; b < theirs + their_count; b++)
      if ((a->use != READ || b->use != READ) && overlap(lane->program, a, b)) return true;
  return false;
}

static void write_barrier(void *buffer, bool for_host) {
  uint32_t stages = VK_STAGE_COMPUTE | VK_STAGE_TRANSFER;
  uint32_t writes = VK_SHADER_WRITE | VK_TRANSFER_WRITE;
  uint32_t after = for_host ? VK_HOST_READ : writes | VK_SHADER_READ | VK_TRANSFER_READ;
  vk.vkCmdPipelineBarrier(buffer, stages, for_host ? VK_STAGE_HOST : stages, 0, 1,
                           MEMORY_BARRIER(.before = writes, .after = after), 0, NULL, 0, NULL);
}

static void write_launch(const vulkan_lane *lane, void *buffer, const step *step) {
  const loaded_kernel *kernel = &session_of(lane)->kernels[step->argument];
  const shader *shader = shader_of(lane->program, step->argument);
  vk.vkCmdBindPipeline(buffer, VK_BIND_COMPUTE, kernel->pipeline);
  vk.vkCmdBindDescriptorSets(buffer, VK_BIND_COMPUTE, kernel->layout, 0, 1,
                              &bound_of(lane, step)->set, 0, NULL);
  vk.vkCmdDispatch(buffer, shader->columns, shader->rows, 1);
}

static void write_copy(const vulkan_lane *lane, void *buffer, const command *copy) {
  const location *part = &copy->copied;
  vk_buffer_info at = locate(lane, part);
  vk_buffer_copy up = {copy->staged, at.offset + part->skipped, part->bytes};
  vk_buffer_copy down = {up.to, up.from, up.bytes};
  if (part->use == READ)
    vk.vkCmdCopyBuffer(buffer, at.buffer, lane->staging.buffer, 1, &down);
  else
    vk.vkCmdCopyBuffer(buffer, lane->staging.buffer, at.buffer, 1, &up);
}

static fusery_status write_commands(const vulkan_lane *lane, void *buffer) {
  TRY(VK(vkBeginCommandBuffer, buffer, COMMAND_BUFFER_BEGIN()));
  write_barrier(buffer, false); /* a fence alone shows the device nothing of earlier submissions */
  const command *unordered = lane->commands, *end = unordered + lane->command_count;
  for (const command *next = lane->commands; next < end; next++) {
    bool waits = next - unordered == MOST_UNORDERED;
    for (const command *earlier = unordered; !waits && earlier < next; earlier++)
      waits = must_follow(lane, next, earlier);
    if (waits) {
      write_barrier(buffer, false);
      unordered = next;
    }
    if (next->launch)
      write_launch(lane, buffer, next->launch);
    else
      write_copy(lane, buffer, next);
  }
  write_barrier(buffer, true);
  return VK(vkEndCommandBuffer, buffer);
}

/* A command buffer for what is to be submitted: one that has it, or the oldest, rewritten. */
static fusery_status recorded(vulkan_lane *lane, void **buffer) {
  size_t bytes = lane->command_count * sizeof *lane->commands;
  for (const recording *old = lane->recordings; old < lane->recordings + RECORDINGS; old++)
    if (old->count == lane->command_count && !memcmp(old->commands, lane->commands, bytes)) {
      *buffer = old->buffer;
      return FUSERY_OK;
    }
  recording *made = &lane->recordings[lane->recordings_made++ % RECORDINGS];
  made->count = 0;
  free(made->commands);
  if (!(made->commands = malloc(bytes))) return FUSERY_OUT_OF_MEMORY;
  if (!made->buffer)
    TRY(VK(vkAllocateCommandBuffers, vulkan.device,
           COMMAND_BUFFER_ALLOCATE(.pool = lane->command_pool, .count = 1), &made->buffer));
  TRY(write_commands(lane, *buffer = made->buffer));
  memcpy(made->commands, lane->commands, bytes);
  made->count = lane->command_count;
  return FUSERY_OK;
}

static fusery_status submit(vulkan_lane *lane) {
  void *buffer;
  TRY(recorded(lane, &buffer));
  pthread_mutex_lock(&submitting);
  fusery_status status =
      VK(vkQueueSubmit, vulkan.queue, 1, SUBMIT(.count = 1, .buffers = &buffer), lane->fence);
  pthread_mutex_unlock(&submitting);
  TRY(status);
  TRY(VK(vkWaitForFences, vulkan.device, 1, &lane->fence, true, UINT64_MAX));
  TRY(VK(vkResetFences, vulkan.device, 1, &lane->fence));
  for (uint64_t i = 0; vulkan.settings.caps_loops && i < lane->command_count; i++) {
    const step *step = lane->commands[i].launch;
    if (step && bound_of(lane, step)->record->cut_short)
      return gpu_fail(FUSERY_WRONG_GPU,
                      "%s ends a thread's loops after 65,535 turns, and a kernel needs more",
                      vulkan.properties.name);
  }
  for (uint64_t i = 0; i < lane->command_count; i++)
    if (lane->destinations[i])
      memcpy(lane->destinations[i], (char *)lane->staging.mapped + lane->commands[i].staged,
             lane->commands[i].copied.bytes);
  return FUSERY_OK;
}

fusery_status vulkan_finish(lane *base) {
  vulkan_lane *lane = (vulkan_lane *)base;
  fusery_status status = lane->command_count ? submit(lane) : FUSERY_OK;
  lane->command_count = lane->staged_bytes = 0;
  lane->has_downloads = false;
  return status;
}

/* No step comes twice between two waits, since the host waits before it repeats a loop. */
static void note(vulkan_lane *lane, command next, void *destination) {
  lane->commands[lane->command_count] = next;
  lane->destinations[lane->command_count++] = destination;
  lane->has_downloads |= destination != NULL;
}

fusery_status vulkan_launch(const gpu_call *gpu, uint32_t first, uint32_t count) {
  vulkan_lane *lane = (vulkan_lane *)gpu->lane;
  for (uint32_t i = first; i < first + count; i++)
    note(lane, (command){.launch = &lane->phase->steps[i]}, NULL);
  return FUSERY_OK;
}

static fusery_status copy_directly(vulkan_lane *lane, const location *at, void *host, bool to_gpu) {
  TRY(vulkan_finish(&lane->base));
  char *ours = (char *)segment_of(lane, at)->mapped + locate(lane, at).offset;
  memcpy(to_gpu ? ours : host, to_gpu ? host : ours, at->bytes);
  return FUSERY_OK;
}

fusery_status vulkan_copy(const gpu_call *gpu, const location *at, void *host, bool to_gpu) {
  vulkan_lane *lane = (vulkan_lane *)gpu->lane;
  if (vulkan.is_unified) return copy_directly(lane, at, host, to_gpu);
  /* What goes up may be what a download brings. */
  if (to_gpu && lane->has_downloads) TRY(vulkan_finish(gpu->lane));
  location part = {.space = at->space, .use = to_gpu ? WRITTEN : READ, .index = at->index};
  for (; part.skipped < at->bytes; part.skipped += part.bytes) {
    if (lane->staged_bytes == lane->staging.bytes) TRY(vulkan_finish(gpu->lane));
    part.bytes = least(at->bytes - part.skipped, lane->staging.bytes - lane->staged_bytes);
    char *theirs = (char *)host + part.skipped;
    if (to_gpu) memcpy((char *)lane->staging.mapped + lane->staged_bytes, theirs, part.bytes);
    note(lane, (command){.copied = part, .staged = lane->staged_bytes}, to_gpu ? NULL : theirs);
    lane->staged_bytes += gpu_room(&part);
  }
  return FUSERY_OK;
}
