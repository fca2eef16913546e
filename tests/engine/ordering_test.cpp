// The engine on a device that defers its work, against one that does it at once.
#include "tests/engine/deferring_device.h"
#include "tests/engine/generate.h"
#include "tests/engine/tiny_model.h"

namespace nybble::test {
namespace {

// Prompts that start alike and repeat themselves, several windows long, with every kind of adjustment.
std::vector<Prompt> mixed_prompts() {
  std::vector<Prompt> prompts;
  for (int64_t index = 0; index < 20; ++index) {
    Prompt& prompt = prompts.emplace_back(Prompt{random_prompt(3 + 5 * index, index / 2)});
    prompt.parameters = {
        .max_tokens = 60 - index, .temperature = index % 3 == 0 ? 1.0 : 0.0, .seed = index, .logprobs = 1};
    if (index % 4 == 1) prompt.parameters.logit_bias = {{7, 100}, {8, 99}, {9, 98}};
    if (index % 5 == 1) prompt.parameters.frequency_penalty = 1;
    if (index % 7 == 2) prompt.parameters.prompt_logprobs = 1;
    if (index == 5) prompt.parameters.bans = std::make_shared<TokenBans>(TokenBans{.repeated_ngram = 3});
  }
  return prompts;
}

class Ordering : public testing::TestWithParam<std::tuple<std::string, bool>> {
 protected:
  static bool drafts() { return std::get<0>(GetParam()) != "plain"; }
  static bool has_drafter() { return std::get<0>(GetParam()) == "drafter"; }
  static Model model(bool with_drafter = has_drafter()) {
    return tiny_model({.is_hybrid = std::get<1>(GetParam()), .has_drafter = with_drafter});
  }

  static EngineOptions options() {
    EngineOptions options{.max_num_batched_tokens = 80,
                          .max_num_seqs = 19,
                          .enable_prefix_caching = true,
                          .num_gpu_blocks_override = 36};
    SpeculationOptions speculation{.num_speculative_tokens = 3, .prompt_lookup_min = 1};
    if (has_drafter()) speculation.drafter.emplace();
    if (drafts()) options.speculative_config = speculation;
    return options;
  }
};

TEST_P(Ordering, OverlappedStepsAndFrozenGraphsGiveWhatEachRequestGetsAlone) {
  auto device = std::make_unique<DeferringDevice>();
  const DeferringDevice& deferring = *device;
  Engine engine(std::move(device), model(), options());
  engine.warm_up();
  const int64_t graphs = deferring.graphs;
  const std::vector<Prompt> prompts = mixed_prompts();
  const std::vector<RequestOutput> outputs = generate_all(engine, prompts);

  Engine cold(model(false), {.device = "reference", .enforce_eager = true});
  for (size_t index = 0; index < prompts.size(); ++index) {
    const RequestOutput alone = generate_all(cold, {prompts[index]}).front();
    EXPECT_EQ(outputs[index].tokens, alone.tokens) << index;
    EXPECT_EQ(outputs[index].logprobs, alone.logprobs) << index;
    EXPECT_EQ(outputs[index].prompt_logprobs, alone.prompt_logprobs) << index;
  }
  const EngineStatistics statistics = engine.loop().statistics();
  EXPECT_GT(statistics.preemptions, 0);
  EXPECT_GT(statistics.cached_prompt_tokens, 0);
  if (drafts()) {
    EXPECT_GT(statistics.accepted_tokens.front(), 0);
    EXPECT_LT(statistics.accepted_tokens.front(), statistics.drafts);
  }
  engine.loop().between_steps([&] { EXPECT_EQ(deferring.graphs, graphs) << "warming up missed a graph"; });
}

TEST_P(Ordering, AStepWithoutAdjustmentsAllocatesNothing) {
  auto device = std::make_unique<DeferringDevice>();
  const DeferringDevice& deferring = *device;
  Engine engine(std::move(device), model(), options());
  const int64_t allocations = deferring.allocations;
  generate_all(engine, std::vector<Prompt>(19, {random_prompt(30, 1),
                                                {.max_tokens = 5, .logprobs = 20, .prompt_logprobs = 20}}));
  engine.loop().between_steps([&] { EXPECT_EQ(deferring.allocations, allocations); });
}

INSTANTIATE_TEST_SUITE_P(, Ordering,
                         testing::Combine(testing::Values("plain", "lookup", "drafter"), testing::Bool()),
                         [](const auto& test) {
                           return concat(std::get<0>(test.param), std::get<1>(test.param) ? "_hybrid" : "");
                         });

TEST(WarmingUp, KeepsToAStepThatWasCutAfterPlanning) {
  DeferringDevice device;
  device.stand_in = describe_device("h100");
  const Model model = tiny_model();
  const StepLimits cut{.tokens = 20, .sequences = 4};
  Executor executor(model.program, device.description(), executor_options({}, device.description(), model));
  executor.load(device, nullptr, executor.plan().state.capacity(32, {cut.sequences, cut.tokens}));
  Group group;
  StepRunner runner(device, executor, group, {.limits = cut, .max_model_len = 512});
  int64_t longest = 0;
  runner.observe({.launch = [&](const std::any& /*op*/, const std::any& arguments) {
    if (const auto* moe = std::any_cast<const MoeOp::Arguments*>(&arguments))
      longest = std::max(longest, (*moe)->tokens());
  }});
  runner.warm_up();
  EXPECT_THAT(longest, testing::AllOf(testing::Ge(cut.sequences), testing::Le(cut.tokens)));
}

}  // namespace
}  // namespace nybble::test
