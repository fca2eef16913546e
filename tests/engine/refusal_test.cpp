// What an engine refuses, and what it knows before it reads any weights.
#include "nybble/engine/plan_report.h"
#include "tests/engine/generate.h"
#include "tests/engine/tiny_model.h"

namespace nybble::test {
namespace {

using testing::HasSubstr;

TEST(Refusal, ABadRequestNamesItsCauseAndLeavesTheEngineUsable) {
  Engine engine(tiny_model({.max_positions = 32}), {.device = "reference"});
  const auto refuses = [&](const Tokens& prompt, const SamplingParameters& parameters, const char* text) {
    EXPECT_THAT([&] { generate_all(engine, {{{1}}, {prompt, parameters}}); }, refuses_with(text));
  };
  refuses({}, {}, "empty");
  refuses(Tokens(33), {}, "max_model_len is 32");
  refuses(Tokens(32), {}, "no room for output within max_model_len, 32");
  refuses({1, 301}, {}, "token id 301 at index 1");
  refuses({-1}, {}, "token id -1");
  refuses({int64_t{1} << 32}, {}, "token id 4294967296");
  refuses({1}, {.stop_token_ids = {301}}, "stop_token_ids");
  refuses({1}, {.max_tokens = 0}, "max_tokens");
  refuses({1}, {.top_k = -2}, "top_k");
  refuses({1}, {.min_p = 1.5}, "min_p");
  refuses({1}, {.repetition_penalty = 0}, "repetition_penalty");
  refuses({1}, {.presence_penalty = NAN}, "presence_penalty");
  refuses({1}, {.frequency_penalty = 3}, "frequency_penalty");
  refuses({1}, {.logit_bias = {{301, 1}}}, "logit_bias has token id 301");
  refuses({1}, {.logit_bias = {{3, 101}}}, "logit_bias");
  SamplingParameters many_biases;
  for (int64_t token = 0; token < 1025; ++token) many_biases.logit_bias[token] = 1;
  refuses({1}, many_biases, "at most 1024 tokens, not 1025");
  refuses({1}, {.logprobs = 21}, "logprobs");
  refuses({1}, {.prompt_logprobs = -1}, "prompt_logprobs");
  for (const double temperature : {-1.0, double{NAN}, 1e300}) {
    refuses({1}, {.temperature = temperature}, "temperature");
  }
  for (const double top_p : {0.0, 1.5, double{NAN}}) refuses({1}, {.top_p = top_p}, "top_p");
  EXPECT_THAT([&] { engine.logits(Tokens(33)); }, refuses_with("max_model_len is 32"));

  EXPECT_EQ(engine.loop().statistics().waiting + engine.loop().statistics().prompt_tokens, 0);
  EXPECT_EQ(engine.logits(Tokens(32)).size(), 32 * kTinyVocabulary);
  EXPECT_EQ(generate(engine, Tokens(31), {}).size(), 1);
}

TEST(Refusal, BadOptionsAreRefusedBeforeAnyWeightsAreRead) {
  const auto refuses = [&](EngineOptions options, const char* text) {
    if (options.device == "auto") options.device = "reference";
    const Progress progress = [](int64_t, int64_t) { ADD_FAILURE() << "loading began"; };
    EXPECT_THAT([&] { Engine(tiny_model(), options, progress); }, refuses_with(text));
  };
  refuses({.device = "tpu"}, "'tpu'");
  refuses({.kv_cache_dtype = "int8"}, "one of auto, bf16, fp8_e4m3");
  refuses({.activations = "fp16"}, "auto, bf16, fp8 or fp4");
  refuses({.max_model_len = 513}, "from 1 to 512");
  refuses({.max_num_batched_tokens = 0}, "max_num_batched_tokens");
  refuses({.max_num_seqs = 0}, "max_num_seqs");
  refuses({.gpu_memory_utilization = NAN}, "gpu_memory_utilization");
  refuses({.gpu_memory_utilization = 1e-9}, "not enough memory");
  refuses({.num_gpu_blocks_override = 0}, "num_gpu_blocks_override");
  refuses({.max_model_len = 33, .num_gpu_blocks_override = 2}, "a KV cache of 32 tokens");
  refuses({.speculative_config = SpeculationOptions{256}}, "num_speculative_tokens must be from 1 to 255");
  refuses({.max_num_batched_tokens = 4, .speculative_config = SpeculationOptions{4}},
          "less than max_num_batched_tokens");
  refuses({.speculative_config = SpeculationOptions{4, 0}}, "prompt_lookup_min must be from 1 to 64");
  refuses({.speculative_config = SpeculationOptions{4, 3, 2}}, "at most prompt_lookup_max, 2");
  refuses({.kernels = {{"matmul", "any"}}}, "no operation named 'matmul'");
  refuses({.kernels = {{"moe", "fastest"}}}, "no moe kernel named 'fastest'");
}

TEST(Refusal, AnOptionForAnAbsentOperationIsNotIgnored) {
  const Model dense = tiny_model({.has_experts = false});
  const EngineOptions options{.device = "reference", .kernels = {{"moe", "any"}}};
  EXPECT_THAT([&] { plan_model(dense, options); }, refuses_with("chosen for moe, but"));
  const EngineOptions in_fp8{.device = "reference", .activations = "fp8"};
  EXPECT_THAT([&] { plan_model(dense, in_fp8); }, refuses_with("no layer can"));
}

TEST(Refusal, AnExpertWithoutAnInputScaleIsNamed) {
  Model model = open_model("qwen3-30b-a3b", {.generate_weights = true});
  WeightMatrix& expert = weight_of(model, "model.layers.3.mlp.experts.down_proj").matrices[7];
  expert.recipe.reset();  // planning reads no weights
  const auto names_it = HasSubstr("layers.3.mlp.experts.7.down_proj.weight has no usable input scale");

  const PlanReport report = plan_model(model, {.device = "rtx-5090"});
  EXPECT_THAT(report.warnings, testing::Contains(names_it));
  const auto is_weight_only = [](const RolePlan& operation) {
    return operation.role == "experts" && operation.calls == 1;
  };
  const auto layer = std::ranges::find_if(report.program.operations, is_weight_only);
  ASSERT_NE(layer, report.program.operations.end());
  const std::vector<Candidate>& candidates = layer->plan.ranges.back().candidates;
  EXPECT_FALSE(candidates.front().assessment.quantizes_activations);
  EXPECT_THAT(std::ranges::find(candidates, "cuda_moe_native_64", &Candidate::kernel)->assessment.reasons,
              testing::Contains(names_it));

  const EngineOptions in_fp4{.device = "rtx-5090", .activations = "fp4"};
  EXPECT_THAT([&] { plan_model(model, in_fp4); }, testing::ThrowsMessage<Error>(names_it));
  EXPECT_THAT(plan_model(model, {.device = "h100"}).warnings, testing::Not(testing::Contains(names_it)));
}

TEST(Progress, LoadingReleasesEveryMatrixAndCountsToItsTotal) {
  Model model = tiny_model();
  int64_t released = 0;
  model.release = [&](const WeightMatrix& matrix) {
    released += stored_bytes(matrix.format, matrix.rows * matrix.columns);
  };
  std::pair<int64_t, int64_t> last;
  const Engine engine(model, {.device = "reference"}, [&](int64_t done, int64_t total) {
    last = {done, total};
  });
  EXPECT_GT(released, 0);
  EXPECT_EQ(last, std::pair(released, released));
}

TEST(Progress, AnExceptionStopsTheWorkAndLosesNoPages) {
  const Progress interrupt = [](int64_t done, int64_t) { require(done == 0, "interrupted"); };
  EXPECT_THAT([&] { Engine(tiny_model(), {.device = "reference"}, interrupt); }, refuses_with("interrupted"));

  Engine engine(tiny_model({.max_positions = 32}), {.device = "reference", .max_num_seqs = 1});
  EXPECT_THAT([&] { engine.logits(Tokens(32), interrupt); }, refuses_with("interrupted"));
  EXPECT_EQ(engine.logits(Tokens(32)).size(), 32 * kTinyVocabulary);
}

class BudgetTest : public testing::Test {
 protected:
  // 3 MiB are taken before the cache, of which a mebibyte holds 1024 tokens.
  static MemoryBudget budget(int64_t free_mebibytes, std::optional<int64_t> max_model_len = {},
                             const std::vector<StateKind>& kinds = {Rows{1024}}) {
    const ProgramPlan plan{.weight_bytes = 2 << 20, .state = StateLayout(kinds), .activation_bytes = 1 << 20};
    const EngineOptions options{
        .max_model_len = max_model_len, .max_num_seqs = 4, .gpu_memory_utilization = 0.5};
    return budget_memory(plan, 4096, options, describe_device("h100"), free_mebibytes << 20);
  }
};

TEST_F(BudgetTest, TheCacheIsNoLargerThanTheRequestsCanUse) {
  EXPECT_EQ(budget(1000).max_model_len, 4096);
  EXPECT_EQ(budget(1000).capacity.pages[0], 4 * 4096 / kPageTokens);
  EXPECT_FALSE(budget(1000).note());
}

TEST_F(BudgetTest, TheDefaultLengthShrinksWithAWarning) {
  EXPECT_EQ(budget(8).max_model_len, 1024);
  EXPECT_EQ(budget(8).capacity.pages[0], 1024 / kPageTokens);
  EXPECT_THAT(budget(8).note(), testing::Optional(HasSubstr("1024 instead of the model's 4096")));
}

TEST_F(BudgetTest, AnExplicitLengthIsHonouredOrRefused) {
  EXPECT_EQ(budget(8, 1024).max_model_len, 1024);
  EXPECT_THAT([] { budget(8, 1025); }, refuses_with("max_model_len can be at most 1024"));
}

TEST_F(BudgetTest, ALongWindowGetsNoMorePagesThanFullAttention) {
  const MemoryBudget found = budget(8, {}, {Rows{512}, Rows{.row_bytes = 512, .window = 4000}});
  EXPECT_THAT(found.capacity.pages, testing::Each(1024 / kPageTokens));
}

TEST_F(BudgetTest, FewerSequencesRunIfTheirSlotsWouldTakeOverHalf) {
  const MemoryBudget found = budget(8, {}, {Rows{1024}, Slot{150 << 10}});
  EXPECT_EQ(found.sequences, 2);
  EXPECT_EQ(found.capacity.slots, 2);
  EXPECT_THAT(found.note(), testing::Optional(HasSubstr("max_num_seqs is 2 instead of 4")));
}

TEST_F(BudgetTest, SlotsGiveWayToAnExplicitLengthAndTakeWhatShortRequestsLeave) {
  const std::vector<StateKind> kinds = {Rows{1024}, Slot{150 << 10}};
  EXPECT_EQ(budget(8, 560, kinds).sequences, 1);
  EXPECT_EQ(budget(8, 16, kinds).sequences, 4);
  EXPECT_THAT([&] { budget(8, 561, kinds); }, refuses_with("max_model_len can be at most 560"));
}

TEST(Budget, HeavyWindowsLeaveRoomForTheWholeContextOfCompressedRows) {
  const std::vector<StateKind> kinds = {Rows{.row_bytes = 14'000, .ratio = 4, .page_tokens = 128},
                                        Rows{.row_bytes = 100'000, .window = 128},
                                        Rows{.row_bytes = 200'000, .window = 8}};
  const ProgramPlan plan{.state = StateLayout(kinds)};
  const EngineOptions serving{
      .max_num_batched_tokens = 8192, .max_num_seqs = 1024, .enable_prefix_caching = true};
  const MemoryBudget found =
      budget_memory(plan, 1 << 20, serving, describe_device("h100"), int64_t{16} << 30);
  EXPECT_EQ(found.max_model_len, 1 << 20);
  EXPECT_GE(found.sequences, 64);
  EXPECT_THAT(found.note(), testing::Optional(HasSubstr("of windows")));
}

TEST(Budget, AStepThatIsCutGivesBackItsActivations) {
  const EngineOptions serving{
      .device = "h100", .max_num_batched_tokens = 8192, .max_num_seqs = 1024, .enable_prefix_caching = true};
  const Model model = open_model("deepseek-v4-flash", {.generate_weights = true, .num_hidden_layers = 20});
  const PlanReport report = plan_model(model, serving, {});
  EXPECT_LT(report.program.step_tokens, 8192);
  EXPECT_THAT(report.memory_note,
              testing::Optional(HasSubstr(
                  concat("max_num_batched_tokens is ", report.program.step_tokens, " instead of 8192"))));
  EXPECT_GE(report.max_model_len, 500'000);
}

TEST(Budget, TheHybridIsServedWithDefaultOptionsFrom32GiB) {
  constexpr int64_t kFreeBytes = int64_t{32} << 30;
  const EngineOptions serving{
      .max_num_batched_tokens = 8192, .max_num_seqs = 1024, .enable_prefix_caching = true};
  const DeviceDescription h100 = describe_device("h100");
  const Model model = open_model("qwen3.6-35b-a3b", {.generate_weights = true});
  const ProgramPlan plan = plan_program(model, serving, h100);
  const MemoryBudget found = budget_memory(plan, model.max_positions, serving, h100, kFreeBytes);
  EXPECT_GE(found.sequences, 32);
  EXPECT_GE(found.capacity.slots - found.sequences, 8);
  EXPECT_GE(found.max_model_len, 131072);
  EXPECT_LE(plan.weight_bytes + plan.activation_bytes + plan.state.bytes(found.capacity),
            usable_bytes(serving, kFreeBytes));
}

TEST(Budget, GptOssHoldsNearlyTwiceTheTokensThatItWouldWithoutItsWindows) {
  const EngineOptions serving{
      .max_num_batched_tokens = 8192, .max_num_seqs = 1024, .enable_prefix_caching = true};
  const DeviceDescription h100 = describe_device("h100");
  for (const auto& [name, gibibytes] :
       {std::pair{"gpt-oss-20b", 79}, {"gpt-oss-20b", 23}, {"gpt-oss-120b", 79}}) {
    ProgramPlan plan = plan_program(open_model(name, {.generate_weights = true}), serving, h100);
    const int64_t free_bytes = int64_t{gibibytes} << 30;
    const MemoryBudget budget = budget_memory(plan, 131072, serving, h100, free_bytes);
    EXPECT_EQ(budget.max_model_len, 131072) << name;
    EXPECT_LE(plan.weight_bytes + plan.activation_bytes + plan.state.bytes(budget.capacity),
              usable_bytes(serving, free_bytes));
    plan.state = StateLayout(std::array<StateKind, 1>{Rows{2 * plan.state.bytes_per_token()}});
    const MemoryBudget without_windows = budget_memory(plan, 131072, serving, h100, free_bytes);
    EXPECT_GE(10 * budget.capacity.pages[0], 18 * without_windows.capacity.pages[0]) << name;
  }
}

TEST_F(BudgetTest, SomeMemoryIsLeftHoweverMuchMayBeUsed) {
  EXPECT_EQ(usable_bytes({.gpu_memory_utilization = 1}, int64_t{8192} << 20), int64_t{7680} << 20);
}

TEST_F(BudgetTest, TooLittleMemoryNamesTheSizes) {
  EXPECT_THAT([] { budget(5); }, refuses_with("the weights need 2.0 MiB, activations 1.0 MiB"));
  EXPECT_THAT([] { budget(5); }, refuses_with("only 2.5 MiB may be used"));
}

TEST(Plan, ListsEachDistinctOperationOnceWithoutLoading) {
  const PlanReport report =
      plan_model(open_model("gpt-oss-20b", {.generate_weights = true}), {.device = "reference"});
  std::multimap<std::string_view, int64_t> calls;
  for (const RolePlan& operation : report.program.operations) calls.emplace(operation.role, operation.calls);
  EXPECT_THAT(
      calls,
      testing::IsSupersetOf<decltype(calls)::value_type>(
          {{"decode_attention", 12}, {"decode_attention", 12}, {"experts", 24}, {"qkv", 24}, {"head", 1}}));
  // 24 layers of bf16 attention and router with 4 MXFP4 experts, and the bf16 head.
  EXPECT_EQ(report.program.bytes_per_decoded_token,
            int64_t{2880} * (24 * (2 * (5120 + 4096 + 32) + 4 * 3 * 1530) + 2 * 201088));
  EXPECT_EQ(report.program.state.bytes_per_token(), 12 * 2 * 512 * 4);
}

TEST(Plan, OnlyTestedKindsOfDeviceCountAsRunOnHardware) {
  EXPECT_TRUE(describe_device("reference").run_on_hardware);
  EXPECT_TRUE(describe_device("h100").run_on_hardware);
  EXPECT_FALSE(describe_device("a100").run_on_hardware);
}

}  // namespace
}  // namespace nybble::test
