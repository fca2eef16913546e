#include "nybble/bench/profile.h"

#include <numeric>

#include "nybble/bench/timing.h"
#include "nybble/engine/step_metadata.h"

namespace nybble::bench {
namespace {

std::vector<RoleProfile> roles_of(const Executor& executor, const StepInput& step, int64_t context) {
  const ProgramPlan& plan = executor.plan();
  std::vector<RoleProfile> roles;
  for (const RolePlan& operation : plan.operations) {
    const int64_t calls = operation.role == "sample" ? 1 : executor.calls(operation.role, step);
    if (calls == 0) continue;
    auto role = std::ranges::find(roles, operation.role, &RoleProfile::role);
    if (role == roles.end()) role = roles.insert(role, {operation.role});
    role->launches = calls;
    role->bytes += operation.bytes_per_decoded_token;
    if (operation.role.ends_with("_attention")) role->bytes = plan.state.row_bytes_read(context);
    if (operation.role.ends_with("_delta_rule")) role->bytes = plan.state.slot_bytes_moved();
  }
  return roles;
}

// `use` gets a step of one stream, with its metadata on the device.
template <class Use>
auto with_step(Engine& engine, int64_t context, int64_t draft_tokens, const Use& use) {
  const Executor& executor = engine.executor();
  const StateLayout& layout = executor.plan().state;
  const int64_t count = 1 + draft_tokens;
  std::vector<int32_t> tokens(count);
  std::iota(tokens.begin(), tokens.end(), 0);
  const std::vector<SamplingRow> greedy(count);
  std::vector<PageTable> tables;
  for (size_t table = 0; table < layout.tables().size(); ++table) {
    const int64_t pages = layout.pages_for(context, table);
    PageTable& numbers = tables.emplace_back(pages, kNoBlock);
    // Tables that share a pool must not share pages, which would be read from L2.
    const auto first = static_cast<int32_t>(table > 0 && layout.pools_pages() ? tables[0].size() : 0);
    std::iota(numbers.begin() + layout.first_page_read(table, context - count), numbers.end(), first);
  }
  const int32_t slot = executor.state().scratch_slot();
  const SequenceRun run{.tokens = tokens,
                        .first_position = context - count,
                        .tables = tables,
                        .draws = greedy,
                        .slot = {.slot = slot,
                                 .source = slot,
                                 .replayed_tokens = static_cast<int32_t>(draft_tokens > 0 ? count : 0)}};
  StepMetadata metadata(engine.device(), layout, {count, 1, draft_tokens}, context);
  StepView step = metadata.upload({&run, 1});
  step.input.logit_count = count;
  return use(step);
}

// Several steps to a graph, or a short role's time would be that of launching the graph.
double time_steps(Device& device, const std::function<void()>& queue) {
  const int64_t steps = Method::of(device).least_calls;
  return time_calls(device, steps,
                    [&] {
                      for (int64_t index = 0; index < steps; ++index) queue();
                    })
      .microseconds;
}

}  // namespace

std::vector<RoleProfile> profile_step(Engine& engine, int64_t context, int64_t draft_tokens) {
  Device& device = engine.device();
  const Executor& executor = engine.executor();
  const int64_t count = 1 + draft_tokens;
  context = std::max(context, count);
  const Buffer draw = device.allocate(count * int64_t{sizeof(int32_t)}, "sampled tokens");
  return with_step(engine, context, draft_tokens, [&](const StepView& step) {
    std::vector<RoleProfile> roles = roles_of(executor, step.input, context);
    for (RoleProfile& role : roles) {
      const auto queue = [&] {
        executor.run_body(step.input, {role.role});
        executor.run_head(step.input, nullptr, count, {role.role});
        if (role.role != "sample") return;
        executor.sample(
            {executor.logits(count), step.draws.sampling, reinterpret_cast<int32_t*>(draw.get())});
      };
      role.launches = device.count_launches(queue).value_or(role.launches);
      require(role.launches > 0, "a decode step launches nothing for the role ", role.role);
      role.microseconds = time_steps(device, queue);
    }
    return roles;
  });
}

double time_repeated_step(Engine& engine, int64_t context) {
  return with_step(engine, context, 0, [&](const StepView& step) {
    return time_steps(engine.device(), [&] {
      engine.executor().run_body(step.input);
      engine.executor().run_head(step.input, nullptr, 1);
    });
  });
}

}  // namespace nybble::bench
