#include "nybble/engine/memory_fit.h"

#include <algorithm>

#include "nybble/backends/host/available_memory.h"
#include "nybble/core/byte_size.h"
#include "nybble/engine/memory_budget.h"

namespace nybble {
namespace {

ProgramPlan plan_with(const MemoryFit& fit, const Model& model, const EngineOptions& options,
                      const DeviceDescription& device) {
  return Executor(model.program, device, executor_options(options, device, model, fit)).plan();
}

// A lone prompt's longer step is only for speed, so its activations may take little from the cache, and
// nothing from one whole request.
bool has_room_to_spare(const ProgramPlan& plan, const Model& model, const EngineOptions& options,
                       const DeviceDescription& device, FreeMemory free) {
  constexpr int64_t kLeastRatio = 32;
  const int64_t room = usable_bytes(options, free.device_bytes, device) - plan.weight_bytes;
  return kLeastRatio * plan.activation_bytes <= room &&
         excess_weight_bytes(plan, model.max_positions, options, device, free.device_bytes) <= 0;
}

MemoryFit with_step(MemoryFit fit, const Model& model, const EngineOptions& options,
                    const DeviceDescription& device, FreeMemory free) {
  const StepLimits limits = step_limits(options, device);
  fit.step_tokens = limits.tokens;
  // Beside compressed rows, each token of a step also takes much room in the windows.
  if (limits.tokens > limits.shared_tokens() &&
      (model.has_latent_cache ||
       !has_room_to_spare(plan_with(fit, model, options, device), model, options, device, free))) {
    fit.step_tokens = limits.shared_tokens();
  }
  // Only beside compressed rows is a shared step ever cut, so other models are spared a round of planning.
  for (; model.has_latent_cache; fit.step_tokens /= 2) {
    const ProgramPlan plan = plan_with(fit, model, options, device);
    if (step_that_fits(plan, model.max_positions, options, device, free.device_bytes) == fit.step_tokens)
      break;
  }
  return fit;
}

MemoryFit choose_offload(const Model& model, const EngineOptions& options, const DeviceDescription& device,
                         FreeMemory free) {
  if (!options.offload_experts) return {};
  const ProgramPlan plan = plan_program(model, options, device);
  const OffloadPlan& experts = plan.offload;
  MemoryFit fit{.usable_host_bytes = free.host_bytes};
  if (const std::optional<int64_t> size = options.expert_cache_size) {
    require(*size >= experts.experts_per_layer, "expert_cache_size must be at least ",
            experts.experts_per_layer, ", the experts of one layer, not ", *size);
    fit.offload = {experts.possible_layers, *size};
  } else {
    const ProgramPlan resident =
        plan_with(with_step({}, model, options, device, free), model, options, device);
    if (excess_weight_bytes(resident, model.max_positions, options, device, free.device_bytes) <= 0)
      return {};
    if (device.backend != Backend::kCuda || device.integrated)
      fit.usable_host_bytes -= std::min(usable_bytes(options, free.device_bytes, device), free.host_bytes);
    const int64_t excess_bytes =
        excess_weight_bytes(plan, model.max_positions, options, device, free.device_bytes);
    fit.offload = place_experts(experts, excess_bytes, fit.usable_host_bytes);
  }
  fit.needed_host_bytes = fit.offload.layers * experts.layer_bytes();
  return fit;
}

}  // namespace

// Pinned memory cannot be swapped out, so the rest of the machine keeps a tenth.
FreeMemory FreeMemory::here(int64_t device_bytes, int64_t ranks) {
  return {device_bytes, host::available_memory() / 10 * 9 / ranks};
}

ExpertOffload place_experts(const OffloadPlan& experts, int64_t excess_bytes, int64_t host_bytes) {
  if (excess_bytes <= 0) return {};
  const int64_t uncached = ceil_div(excess_bytes, experts.expert_bytes);
  // The cache holds at least one layer.
  const int64_t fewest = std::min(ceil_div(uncached, experts.experts_per_layer) + 1, experts.possible_layers);
  const int64_t most = std::min(host_bytes / experts.layer_bytes(), experts.possible_layers);
  const int64_t layers = std::max(std::min(ceil_div(2 * uncached, experts.experts_per_layer), most), fewest);
  return {layers, std::max(layers * experts.experts_per_layer - uncached, experts.experts_per_layer)};
}

MemoryFit fit_to_memory(const Model& model, const EngineOptions& options, const DeviceDescription& device,
                        FreeMemory free) {
  return with_step(choose_offload(model, options, device, free), model, options, device, free);
}

void require_host_memory(const MemoryFit& fit, const EngineOptions& options) {
  const bool is_sized = options.expert_cache_size.has_value();
  require(fit.needed_host_bytes <= fit.usable_host_bytes, "not enough host memory for ",
          is_sized ? "expert_cache_size, which offloads every layer" : "offload_experts", ": the experts of ",
          fit.offload.layers, " layers need ", describe_bytes(fit.needed_host_bytes), ", but only ",
          describe_bytes(fit.usable_host_bytes), " may be used",
          is_sized ? "" : "; free some, or use more GPUs with tensor_parallel_size");
}

ExecutorOptions executor_options(EngineOptions options, const DeviceDescription& device, const Model& model,
                                 const MemoryFit& fit) {
  options.max_num_seqs = step_limits(options, device).sequences;  // which a longer step does not raise
  options.max_num_batched_tokens = fit.step_tokens;
  ExecutorOptions fitted = executor_options(options, device, model);
  fitted.offload = fit.offload;
  return fitted;
}

}  // namespace nybble
