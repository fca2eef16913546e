#include "nybble/engine/rank.h"

#include "nybble/engine/checked_device.h"
#include "nybble/engine/memory_fit.h"
#include "nybble/parallel/message.h"

namespace nybble {
namespace {

// The leader has the largest share, so what it can hold on the fullest device, any rank can on its own.
int64_t least_free(Group& group, const Device& device) {
  return group.least(free_for_each_rank(device.free_memory(), group.ranks(), device.description()));
}

Executor agree_on_executor(Group& group, Model& model, const EngineOptions& options,
                           const DeviceDescription& device, int64_t free_bytes) {
  Message message;
  if (group.leads()) {
    const MemoryFit fit = fit_to_memory(model, options, device, FreeMemory::here(free_bytes, group.ranks()));
    require_host_memory(fit, options);
    message.put(fit);
  }
  message.broadcast(group);
  const ExecutorOptions agreed = executor_options(options, device, model, message.take<MemoryFit>());
  return {std::move(model.program), device, agreed};
}

MemoryBudget agree_on_budget(Group& group, const Executor& executor, const Model& model,
                             const EngineOptions& options, int64_t free_bytes) {
  MemoryBudget budget;
  Message message;
  if (group.leads()) {
    budget = budget_memory(executor.plan(), model.max_positions, options, executor.device(), free_bytes);
    for (const int64_t size :
         {budget.max_model_len, budget.sequences, budget.step_tokens, budget.capacity.slots})
      message.put(size);
    message.put_all<int64_t>(budget.capacity.pages);
  }
  message.broadcast(group);
  for (int64_t* size :
       {&budget.max_model_len, &budget.sequences, &budget.step_tokens, &budget.capacity.slots})
    *size = message.take<int64_t>();
  budget.capacity.pages = message.take_all<int64_t>();
  return budget;
}

StepLimits within_budget(StepLimits limits, const MemoryBudget& budget) {
  limits.tokens = budget.step_tokens;
  limits.sequences = budget.sequences;
  return limits;
}

}  // namespace

Rank::Rank(std::unique_ptr<Device> device, Model&& model, const EngineOptions& options, Group& group,
           const Progress& progress)
    : device_(std::move(device)),
      description_(checked_device(
          device_->description(),
          [&](const DeviceDescription& candidate) { return plan_program(model, options, candidate); })),
      executor_(agree_on_executor(group, model, options, description_, least_free(group, *device_))),
      communicator_(model.shard.ranks > 1 ? connect(*device_, group) : nullptr),
      budget_(agree_on_budget(group, executor_, model, options, least_free(group, *device_))),
      limits_(within_budget(step_limits(options, description_), budget_)),
      runner_(
          *device_, executor_, group,
          {.limits = limits_, .max_model_len = budget_.max_model_len, .use_graphs = !options.enforce_eager}) {
  const Progress checked_progress = [&](int64_t done, int64_t total) {
    group.check();
    if (progress) progress(done, total);
  };
  executor_.load(*device_, communicator_.get(), budget_.capacity, model.release, checked_progress);
  group.wait_for_all();
}

}  // namespace nybble
