#include "nybble/bench/profile.h"

#include <numeric>

#include "nybble/bench/timing.h"
#include "nybble/engine/step_metadata.h"

namespace nybble::bench {
namespace {

std::vector<RoleProfile> roles_of(const ProgramPlan& plan, int64_t context) {
  const std::vector<RolePlan>& operations = plan.operations;
  const bool fused = std::ranges::count(operations, "rope_attention", &RolePlan::role) > 0;
  std::vector<RoleProfile> roles;
  for (const RolePlan& operation : operations) {
    if (operation.role.starts_with("prompt_") || operation.role == "draft_attention") continue;
    if (fused && (operation.role == "rope" || operation.role == "decode_attention")) continue;
    auto role = std::ranges::find(roles, operation.role, &RoleProfile::role);
    if (role == roles.end()) role = roles.insert(role, {operation.role});
    role->launches += operation.calls;
    role->bytes += operation.bytes_per_decoded_token;
    if (operation.role.ends_with("_attention")) role->bytes = plan.state.row_bytes_read(context);
    if (operation.role.ends_with("_delta_rule")) role->bytes = plan.state.slot_bytes_moved();
  }
  return roles;
}

}  // namespace

std::vector<RoleProfile> profile_step(Engine& engine, int64_t context) {
  Device& device = engine.device();
  const Executor& executor = engine.executor();
  const StateLayout& layout = executor.plan().state;
  const int32_t token = 0;
  const SamplingRow greedy;
  std::vector<PageTable> tables;
  for (size_t table = 0; table < layout.tables().size(); ++table) {
    const int64_t pages = layout.pages_for(context, table);
    PageTable& numbers = tables.emplace_back(pages, kNoBlock);
    std::iota(numbers.begin() + layout.first_page_read(table, context - 1), numbers.end(), 0);
  }
  const int32_t slot = executor.state().scratch_slot();
  const SequenceRun run{.tokens = {&token, 1},
                        .first_position = context - 1,
                        .tables = tables,
                        .draws = {&greedy, 1},
                        .slot = {.slot = slot, .source = slot}};
  StepMetadata metadata(device, layout, {.tokens = 1, .sequences = 1}, context);
  const StepView step = metadata.upload({&run, 1});
  const Buffer draw = device.allocate(sizeof(int32_t), "a sampled token");

  std::vector<RoleProfile> roles = roles_of(executor.plan(), context);
  for (RoleProfile& role : roles) {
    const auto queue = [&] {
      executor.run_body(step.input, {role.role});
      executor.run_head(step.input, nullptr, 1, {role.role});
      if (role.role != "sample") return;
      executor.sample({executor.logits(1), step.draws.sampling, reinterpret_cast<int32_t*>(draw.get())});
    };
    role.launches = device.count_launches(queue).value_or(role.launches);
    require(role.launches > 0, "a decode step launches nothing for the role ", role.role);
    // Several steps to a graph, or a short role's time would be that of launching the graph.
    const int64_t steps = Method::of(device).least_calls;
    role.microseconds = time_calls(device, steps, [&] {
                          for (int64_t index = 0; index < steps; ++index) queue();
                        }).microseconds;
  }
  return roles;
}

}  // namespace nybble::bench
