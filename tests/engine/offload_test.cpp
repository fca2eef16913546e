// Experts in host memory: the resident layer's bits, and where the experts go.
#include "nybble/engine/memory_fit.h"
#include "tests/engine/deferring_device.h"
#include "tests/engine/generate.h"
#include "tests/engine/tiny_model.h"

namespace nybble::test {
namespace {

constexpr int64_t kGibibyte = int64_t{1} << 30;

EngineOptions offloading(EngineOptions options, int64_t cache_size) {
  options.offload_experts = true;
  options.expert_cache_size = cache_size;
  return options;
}

std::vector<Prompt> some_prompts() {
  std::vector<Prompt> prompts;
  for (int64_t index = 0; index < 4; ++index) {
    prompts.push_back({random_prompt(1 + 13 * index, index),
                       {.max_tokens = 10 + 8 * index, .temperature = 1, .seed = index, .logprobs = 1}});
  }
  return prompts;
}

// In the hybrid of two layers, the shared expert is the last of the routed ones' weights.
class Offload : public testing::TestWithParam<TinyShape> {};
INSTANTIATE_TEST_SUITE_P(, Offload,
                         testing::Values(TinyShape{.layers = 5}, TinyShape{.layers = 2, .is_hybrid = true},
                                         TinyShape{.layers = 5, .is_hybrid = true, .has_drafter = true}));

TEST_P(Offload, GivesTheResidentBitsInOverlappedStepsAndFrozenGraphs) {
  EngineOptions options{.device = "reference", .max_num_batched_tokens = 24, .max_num_seqs = 3};
  if (GetParam().has_drafter)
    options.speculative_config = {
        .num_speculative_tokens = 2, .drafter = DrafterOptions{}, .adaptive = false};
  Engine resident(tiny_model(GetParam()), options);
  const std::vector<RequestOutput> expected = generate_all(resident, some_prompts());
  for (const int64_t cache_size : {8, 13, 1000}) {
    auto device = std::make_unique<DeferringDevice>();
    const DeferringDevice& deferring = *device;
    Engine engine(std::move(device), tiny_model(GetParam()), offloading(options, cache_size));
    const std::vector<RequestOutput> outputs = generate_all(engine, some_prompts());
    for (size_t index = 0; index < outputs.size(); ++index) {
      EXPECT_EQ(outputs[index].tokens, expected[index].tokens) << cache_size;
      EXPECT_EQ(outputs[index].logprobs, expected[index].logprobs) << cache_size;
    }
    EXPECT_GT(engine.expert_traffic().misses, 0);
    EXPECT_GT(deferring.graphs, 0);
  }
}

TEST(OffloadedExperts, MissOnlyOnceIfAllAreCached) {
  Engine engine(tiny_model({.layers = 5}), offloading({.device = "reference"}, 1000));
  EXPECT_EQ(engine.plan().program.offload.cached_experts, 32);
  engine.logits(random_prompt(300, 1));
  const ExpertTraffic first = engine.expert_traffic();
  EXPECT_LE(first.misses, 32);
  engine.logits(random_prompt(300, 1));
  EXPECT_EQ(engine.expert_traffic().uses, 2 * first.uses);
  EXPECT_EQ(engine.expert_traffic().misses, first.misses);
}

// The reference device fetches ahead as early as a GPU might, and the deferring one as late.
TEST(OffloadedExperts, AreFetchedAheadInALongPrompt) {
  const TinyShape shape{.max_positions = 1024, .layers = 4};
  const EngineOptions options{.device = "reference", .max_num_batched_tokens = 512};
  const std::vector<int64_t> prompt = random_prompt(512, 1);
  const auto expected = Engine(tiny_model(shape), options).logits(prompt);
  for (const int64_t cache_size : {12, 16}) {
    Engine early(tiny_model(shape), offloading(options, cache_size));
    EXPECT_EQ(early.logits(prompt), expected);
    auto device = std::make_unique<DeferringDevice>();
    const DeferringDevice& deferring = *device;
    Engine late(std::move(device), tiny_model(shape), offloading(options, cache_size));
    EXPECT_EQ(late.logits(prompt), expected);
    EXPECT_EQ(deferring.launches_aside, late.plan().program.offload.layers - 1);
  }
}

TEST(OffloadedExperts, AreSizedInTheLayoutThatTheirActivationsAskFor) {
  const Model model = open_model("gpt-oss-20b", {.generate_weights = true});
  const auto expert_bytes = [&](const std::string& activations) {
    EngineOptions options = offloading({.device = "b200"}, 64);
    options.activations = activations;
    return static_cast<double>(plan_model(model, options, {}).program.offload.expert_bytes);
  };
  EXPECT_NEAR(expert_bytes("fp4") / expert_bytes("bf16"), 2944.0 / 2880, 0.001);
}

TEST(OffloadedExperts, LeaveTheDeviceAllButTheirCache) {
  const Model model = tiny_model({.layers = 5});
  const PlanReport resident = plan_model(model, {.device = "reference"}, {});
  const PlanReport offloaded = plan_model(model, offloading({.device = "reference"}, 10), {});
  const OffloadPlan& plan = offloaded.program.offload;
  EXPECT_EQ(plan.host_bytes(), 32 * plan.expert_bytes);
  EXPECT_NEAR(resident.program.weight_bytes - offloaded.program.weight_bytes, 22 * plan.expert_bytes, 2048);
  EXPECT_EQ(offloaded.program.bytes_per_decoded_token, resident.program.bytes_per_decoded_token);
}

std::unique_ptr<Device> device_with(int64_t free_bytes) {
  auto device = std::make_unique<DeferringDevice>();
  device->free_bytes = free_bytes;
  return device;
}

TEST(OffloadedExperts, AreOnlyThoseThatDoNotFit) {
  const TinyShape shape{.layers = 24};
  EngineOptions options{
      .device = "reference", .max_model_len = 64, .max_num_batched_tokens = 8, .max_num_seqs = 1};
  options.offload_experts = true;
  Engine roomy(device_with(kGibibyte), tiny_model(shape), options);
  const ProgramPlan& resident = roomy.plan().program;
  EXPECT_EQ(resident.offload.layers, 0);

  const int64_t bytes = resident.weight_bytes + resident.activation_bytes;
  Engine cramped(device_with(bytes), tiny_model(shape), options);
  const OffloadPlan& plan = cramped.plan().program.offload;
  EXPECT_GT(plan.layers, 1);
  EXPECT_LT(plan.cached_experts, plan.layers * plan.experts_per_layer);
  EXPECT_EQ(cramped.logits(random_prompt(40, 1)), roomy.logits(random_prompt(40, 1)));
}

TEST(OffloadedExperts, ArePlannedForAGivenMemoryWhateverThisHostHas) {
  const Model model = open_model("deepseek-v4-flash", {.generate_weights = true});
  const PlanReport report =
      plan_model(model, {.device = "reference", .offload_experts = true}, {.memory_bytes = 80 * kGibibyte});
  EXPECT_TRUE(report.fits);
  EXPECT_GT(report.program.offload.host_bytes(), 100 * kGibibyte);
}

TEST(OffloadedExperts, AreNoneIfAShorterStepMakesRoom) {
  const Model model = open_model("deepseek-v4-flash", {.generate_weights = true, .num_hidden_layers = 4});
  EngineOptions options{.device = "reference", .max_model_len = 4096, .max_num_batched_tokens = 8192};
  const ProgramPlan uncut = plan_program(model, options, describe_device("reference"));
  const PlanQuestion question{.memory_bytes = (uncut.weight_bytes + uncut.activation_bytes) * 10 / 9};
  ASSERT_TRUE(plan_model(model, options, question).fits);
  options.offload_experts = true;
  EXPECT_EQ(plan_model(model, options, question).program.offload.layers, 0);
}

TEST(OffloadedExperts, AreRefusedByName) {
  const auto plan = [](const EngineOptions& options, TinyShape shape = {}) {
    return [=] { plan_model(tiny_model(shape), options, {}); };
  };
  EXPECT_THAT(plan(offloading({.device = "reference"}, 7)),
              refuses_with("must be at least 8, the experts of one"));
  EXPECT_THAT(plan({.expert_cache_size = 8}), refuses_with("expert_cache_size needs offload_experts"));
  EXPECT_THAT(plan({.device = "reference", .offload_experts = true}, {.has_experts = false}),
              refuses_with("needs a model with experts"));
}

// Ten layers of 100 experts, of one byte each.
ExpertOffload placed(int64_t excess_bytes, int64_t host_bytes = 1000) {
  return place_experts({{}, 10, 100, 1}, excess_bytes, host_bytes);
}

TEST(Placement, CachesHalfOfTheOffloadedExpertsWhereItCan) {
  EXPECT_THAT(placed(0), testing::FieldsAre(0, 0));
  EXPECT_THAT(placed(1), testing::FieldsAre(2, 199));
  EXPECT_THAT(placed(300), testing::FieldsAre(6, 300));
  EXPECT_THAT(placed(800), testing::FieldsAre(10, 200));
  EXPECT_THAT(placed(950), testing::FieldsAre(10, 100));  // which the budget then refuses
}

TEST(Placement, FixesMoreLayersOnTheDeviceIfTheHostIsSmall) {
  EXPECT_THAT(placed(300, 450), testing::FieldsAre(4, 100));
  EXPECT_THAT(placed(300, 399), testing::FieldsAre(4, 100));  // which require_host_memory() then refuses
}

TEST(Placement, SplitsALargeCacheIntoOnesThatAGpusKernelsTake) {
  const Model model = open_model("deepseek-v4-flash", {.generate_weights = true});
  const ExpertCache cache(model.program, Backend::kCuda, {.layers = 35, .cached_experts = 2800},
                          [](const Node&, const MoeOp&) { return Activations::kAsGiven; });
  EXPECT_NEAR(cache.plan().cached_experts, 2800, 3);
  EXPECT_NEAR(cache.plan().host_bytes(), 111.6 * kGibibyte, 0.1 * kGibibyte);
  int64_t layers = 0;
  for (const Node& node : model.program.body) {
    if (node.as<MoeOp>() == nullptr || !cache.holds(node.uses.weights.front())) continue;
    const MoeOp layer = node.as<MoeOp>()->op({model.program.weights});
    EXPECT_FALSE(layer.routes_by_token);
    const Operation<MoeOp> resident(layer, describe_device("h100"), {});
    EXPECT_NO_THROW(Operation<MoeOp>(cache.op(node.uses.weights.front(), layer).cached_layer(), resident,
                                     describe_device("h100"), "offloaded"));
    ++layers;
  }
  EXPECT_EQ(layers, 35);
}

TEST(Placement, FitsTheLargestModelsInOneGpusMemory) {
  const DeviceDescription device = describe_device("reference");
  for (const auto& [name, gibibytes] : {std::pair{"deepseek-v4-flash", 78}, {"gpt-oss-120b", 24}}) {
    const Model model = open_model(name, {.generate_weights = true});
    const EngineOptions options{.max_model_len = 32768, .offload_experts = true};
    const FreeMemory free{gibibytes * kGibibyte};
    const Executor executor(
        model.program, device,
        executor_options(options, device, model, fit_to_memory(model, options, device, free)));
    const ProgramPlan& plan = executor.plan();
    EXPECT_EQ(budget_memory(plan, model.max_positions, options, device, free.device_bytes).max_model_len,
              32768);
    EXPECT_GT(plan.weight_bytes, free.device_bytes * 7 / 10) << name;
  }
}

}  // namespace
}  // namespace nybble::test
