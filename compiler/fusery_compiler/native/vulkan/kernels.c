/* A program's kernels, and what they need of the device. */
#include <stdlib.h>
#include <string.h>

#include "driver.h"

enum { SPIRV_HEADER_WORDS = 5, OP_EXECUTION_MODE = 16, OP_CAPABILITY = 17 };
enum { DENORM_PRESERVE = 4464, ROUNDING_RTE = 4467, MODE_TO_CAPABILITY = 5 };

static const struct {
  uint32_t capability; /* as in backends/vulkan/words.py */
  const uint32_t *has;
  const char *name;
} features[] = {
    {10, &vulkan.core.has[VK_FLOAT64], "float64 (shaderFloat64)"},
    {10, &vulkan.floats.keeps_nan[2], "NaN in float64 (shaderSignedZeroInfNanPreserveFloat64)"},
    {11, &vulkan.core.has[VK_INT64], "int64 (shaderInt64)"},
    {22, &vulkan.core.has[VK_INT16], "int16, which also holds float16 and bfloat16 (shaderInt16)"},
    {39, &vulkan.since_1_2.has[VK_INT8], "int8, which also holds bool (shaderInt8)"},
    {4433, &vulkan.since_1_1.has[VK_STORAGE_16_BIT],
     "16-bit storage, as for float16 (storageBuffer16BitAccess)"},
    {4448, &vulkan.since_1_2.has[VK_STORAGE_8_BIT], "8-bit storage (storageBuffer8BitAccess)"},
    {4466, &vulkan.floats.keeps_nan[1], "NaN in float32 (shaderSignedZeroInfNanPreserveFloat32)"},
    {5347, &vulkan.since_1_2.has[VK_BUFFER_ADDRESSES],
     "addresses, for arrays over 128 MiB or many operands (bufferDeviceAddress)"},
};

static bool declares(const shader *shader, uint32_t capability) {
  const uint32_t *word = shader->modules + SPIRV_HEADER_WORDS;
  for (; (uint16_t)*word == OP_CAPABILITY; word += 2)
    if (word[1] == capability) return true;
  return false;
}

static fusery_status check_needs(const gpu_program *program) {
  char lacking[768] = "";
  for (size_t feature = 0; feature < sizeof features / sizeof *features; feature++)
    for (uint64_t i = 0; !*features[feature].has && i < program->kernel_count; i++)
      if (declares(shader_of(program, i), features[feature].capability)) {
        append(lacking, sizeof lacking, "%s%s", *lacking ? "; " : "", features[feature].name);
        break;
      }
  if (*lacking)
    return gpu_fail(FUSERY_WRONG_GPU, "%s lacks what the program needs: %s", vulkan.properties.name,
                    lacking);
  for (uint64_t i = 0; i < program->kernel_count; i++) {
    const shader *shader = shader_of(program, i);
    if (shader->shared_bytes > vulkan.properties.shared_bytes)
      return gpu_fail(FUSERY_WRONG_GPU, "a kernel needs %u bytes of shared memory, and %s has %u",
                      shader->shared_bytes, vulkan.properties.name, vulkan.properties.shared_bytes);
    if (shader->bound_count >= vulkan.properties.storage_buffers)
      return gpu_fail(FUSERY_WRONG_GPU, "a kernel needs %u storage buffers, and %s binds %u",
                      shader->bound_count + 1, vulkan.properties.name,
                      vulkan.properties.storage_buffers);
  }
  return FUSERY_OK;
}

/* Whether an instruction asks for a treatment of float32 that the device gives no choice of. */
static bool asks_in_vain(const uint32_t *word) {
  const vk_float_controls_properties *floats = &vulkan.floats;
  uint32_t op = (uint16_t)*word;
  if (op != OP_CAPABILITY && op != OP_EXECUTION_MODE) return false;
  uint32_t wish = op == OP_CAPABILITY ? word[1] : word[2] + MODE_TO_CAPABILITY;
  if (wish == DENORM_PRESERVE)
    return !floats->keeps_subnormals[1] || floats->subnormal_independence == VK_INDEPENDENCE_NONE;
  return wish == ROUNDING_RTE &&
         (!floats->rounds_to_even[1] || floats->rounding_independence == VK_INDEPENDENCE_NONE);
}

static fusery_status create_module(const shader *shader, bool subgroups, void **module) {
  const uint32_t *first = shader->modules + (subgroups ? shader->module_bytes[0] / 4 : 0);
  uint32_t words = shader->module_bytes[subgroups] / 4, count = SPIRV_HEADER_WORDS;
  uint32_t *kept = malloc(4 * words);
  if (!kept) return FUSERY_OUT_OF_MEMORY;
  memcpy(kept, first, 4 * count);
  for (const uint32_t *word = first + count; word < first + words; word += *word >> 16) {
    if (asks_in_vain(word)) continue;
    memcpy(kept + count, word, 4 * (*word >> 16));
    count += *word >> 16;
  }
  fusery_status status =
      CREATE(ShaderModule, *module, SHADER_MODULE(.bytes = 4 * count, .code = kept));
  free(kept);
  return status;
}

static fusery_status load(const shader *shader, loaded_kernel *made) {
  vk_binding bindings[MOST_BOUND + 1];
  for (uint32_t i = 0; i <= shader->bound_count; i++)
    bindings[i] = (vk_binding){i, VK_STORAGE_BUFFER, 1, VK_COMPUTE_SHADER, NULL};
  TRY(CREATE(DescriptorSetLayout, made->set_layout,
             SET_LAYOUT(.count = shader->bound_count + 1, .bindings = bindings)));
  TRY(CREATE(PipelineLayout, made->layout, PIPELINE_LAYOUT(.count = 1, .sets = &made->set_layout)));
  static const vk_specialization_entry entries[] = {{0, 0, 4}, {1, 4, 4}};
  static const vk_specialization values = {2, entries, sizeof vulkan.settings, &vulkan.settings};
  bool subgroups = vulkan.settings.subgroup_size && shader->module_bytes[1];
  vk_shader_stage *stage = SHADER_STAGE(.flags = subgroups ? VK_FULL_SUBGROUPS : 0, .name = "main",
                                        .stage = VK_COMPUTE_SHADER, .specialization = &values);
  TRY(create_module(shader, subgroups, &stage->module));
  vk_pipeline *whole = PIPELINE(.stage = *stage, .layout = made->layout);
  fusery_status status =
      VK(vkCreateComputePipelines, vulkan.device, NULL, 1, whole, NULL, &made->pipeline);
  DESTROY(ShaderModule, stage->module);
  return status;
}

fusery_status vulkan_open(session *base, const fusery_program *program) {
  vulkan_session *session = (vulkan_session *)base;
  const gpu_program *gpu = program->gpu;
  TRY(vulkan_start());
  TRY(check_needs(gpu));
  TRY(gpu_split_prepared(program, vulkan.largest_buffer, &session->prepared));
  TRY(vulkan_allocate_all(&session->prepared));
  if (!(session->kernels = calloc(gpu->kernel_count, sizeof *session->kernels)))
    return FUSERY_OUT_OF_MEMORY;
  session->kernel_count = gpu->kernel_count;
  for (uint64_t i = 0; i < gpu->kernel_count; i++)
    TRY(load(shader_of(gpu, i), &session->kernels[i]));
  return FUSERY_OK;
}

void vulkan_close(session *base) {
  vulkan_session *session = (vulkan_session *)base;
  for (uint64_t i = 0; i < session->kernel_count; i++) {
    DESTROY(Pipeline, session->kernels[i].pipeline);
    DESTROY(PipelineLayout, session->kernels[i].layout);
    DESTROY(DescriptorSetLayout, session->kernels[i].set_layout);
  }
  free(session->kernels);
  vulkan_release_all(&session->prepared);
}
