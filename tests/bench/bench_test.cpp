// The benchmarks' accounting and checks. Nothing here depends on how long anything takes.
#include "nybble/bench/decode.h"
#include "nybble/bench/moe.h"
#include "nybble/bench/moe_checker.h"
#include "nybble/bench/routing.h"
#include "nybble/bench/timing.h"
#include "nybble/verify/relative_error.h"
#include "tests/engine/tiny_model.h"

namespace nybble::test {
namespace {

using namespace bench;
using testing::ElementsAre;

const MoeShape kSmallShape{"mxfp4", 128, 64, 16, 2, true, "gpt-oss"};

TEST(Statistics, QuantilesInterpolate) {
  EXPECT_EQ(quantile({4, 1, 3, 2}, 0.5), 2.5);
  EXPECT_EQ(quantile({4, 1, 3, 2}, 1), 4);
  EXPECT_EQ(quantile({7}, 0.9), 7);
}

TEST(Checker, SamplesBothEndsAndNeverPassesNan) {
  EXPECT_THAT(sample_rows(1), ElementsAre(0));
  EXPECT_THAT(sample_rows(101), ElementsAre(0, 20, 40, 60, 80, 100));
  const std::vector<float> expected = {3, 4};
  EXPECT_DOUBLE_EQ(relative_error(std::vector<float>{3, 5}, expected), 0.2);
  EXPECT_TRUE(std::isnan(relative_error(std::vector<float>{3, INFINITY}, expected)));
}

TEST(Routing, SkewFollowsThePowerLaw) {
  MoeOp op = make_moe_op(kSmallShape);
  op.top_k = 1;
  constexpr int kTokens = 20000;
  const std::vector<float> logits = RoutingRotation(op, 1, 1.2).next(kTokens).logits;
  std::vector<double> uses(op.experts());
  for (int64_t token = 0; token < kTokens; ++token) {
    const auto row = std::span(logits).subspan(token * op.experts(), op.experts());
    ++uses[std::ranges::max_element(row) - row.begin()];
  }
  std::ranges::sort(uses, std::greater{});
  EXPECT_NEAR(uses[0] / uses[1], std::pow(2, 1.2), 0.15);
  EXPECT_NEAR(uses[0] / uses[3], std::pow(4, 1.2), 0.5);
}

TEST(Routing, RotationIsUniformAndUsesEveryExpertBeforeAnyAgain) {
  const MoeOp op = make_moe_op(kSmallShape);
  for (const int64_t tokens : {1, 3, 8}) {
    constexpr int kCalls = 500;
    RoutingRotation rotation(op, 1);
    std::vector<int> uses(op.experts());
    double total = 0;
    for (int call = 0; call < kCalls; ++call) {
      const auto routing = rotation.next(tokens);
      const std::vector<bool> touched = touched_experts(op, routing.logits);
      ASSERT_EQ(std::ranges::count(touched, true), routing.experts_touched);
      total += static_cast<double>(routing.experts_touched);
      for (size_t expert = 0; expert < uses.size(); ++expert) uses[expert] += touched[expert] ? 1 : 0;
      ASSERT_LE(std::ranges::max(uses) - std::ranges::min(uses), 1);
    }
    EXPECT_NEAR(total / kCalls / op.expected_experts(tokens), 1, 0.02);
  }
}

TEST(MoeShapes, NamedOnesMatchTheBuiltInModels) {
  for (const std::string& name : built_in_models()) {
    const auto shapes = named_moe_shapes();
    const auto found = std::ranges::find_if(shapes, [&](const auto& entry) { return entry.first == name; });
    ASSERT_NE(found, shapes.end()) << name;
    const Model model = open_model(name, {.generate_weights = true});
    const Node& experts = *std::ranges::find(model.program.body, "experts", &Node::role);
    MoeOp routed = experts.as<MoeOp>()->op({model.program.weights});
    routed.gates_shared = routed.adds_shared_output = routed.routes_by_token = false;
    routed.score = RouterScore::kSoftmax;
    routed.routing_scale = 1;
    EXPECT_EQ(make_moe_op(found->second), routed);
    EXPECT_EQ(found->second.bias, !model.program[experts.uses.weights[1]].stack.bias.empty());
  }
}

TEST(Refusal, BadArgumentsAreNamed) {
  const auto moe_refuses = [](const MoeOptions& options, const char* text) {
    EXPECT_THAT([&] { benchmark_moe(options); }, refuses_with(text));
  };
  moe_refuses({{"int4", 64, 64, 4, 2}, {1}, "reference"}, "'int4'");
  moe_refuses({{"nvfp4", 64, 232, 4, 2}, {1}, "reference"}, "width must be a multiple of 16");
  moe_refuses({{"nvfp4", 64, 64, 4, 5}, {1}, "reference"}, "top_k must be from 1 to 4");
  moe_refuses({kSmallShape, {}, "reference"}, "at least one token count");
  moe_refuses({kSmallShape, {1, 0}, "reference"}, "a token count must be");
  moe_refuses({kSmallShape, {1}, "reference", {"auto", "fastest"}}, "no moe kernel named 'fastest'");
  moe_refuses({kSmallShape, {1}, "reference", {}, 0, "int8"},
              "activations must be auto, bf16, fp16, fp8 or fp4");
  moe_refuses({kSmallShape, {1}, "reference", {}, 0, "fp16"}, "fp16 activations need a GPU");
  moe_refuses({{"bf16", 64, 64, 4, 2}, {1}, "reference", {}, 0, "fp16"}, "need nvfp4 or mxfp4");
  moe_refuses({{"nvfp4", 64, 64, 4, 2}, {1}, "reference", {}, 0, "fp8"}, "need mxfp4");
  EXPECT_THAT([] { benchmark_decode(tiny_model({.max_positions = 512}), {{.device = "reference"}}); },
              refuses_with("context length, 512"));
}

TEST(Fp8Bench, GivesBothErrorsAndDoublesTheRateOfTheFloor) {
  const MoeResult result = benchmark_moe({kSmallShape, {9}, "reference", {}, 0, "fp8"});
  const MoeTiming& timing = result.timings.at(0);
  EXPECT_EQ(result.activations, "fp8");
  EXPECT_TRUE(timing.quantizes_activations);
  EXPECT_EQ(timing.relative_error, 0);
  EXPECT_NEAR(timing.exact_relative_error, 0.04, 0.02);
  const MoeOp op = make_moe_op(kSmallShape);
  const double bytes = timing.experts_touched * static_cast<double>(op.bytes_per_expert());
  EXPECT_DOUBLE_EQ(timing.floor_microseconds,
                   1e6 * std::max(bytes / result.limits.bytes_per_second,
                                  op.flops(9) / (2 * result.limits.flops_per_second)));
}

class BenchTest : public OnEveryBackend {};

TEST_P(BenchTest, MoeChecksEveryKernelAndTakesItsFloorFromTheExpertsTouched) {
  MoeOptions options{kSmallShape, {1, 9}, device(), {"auto"}};
  const MoeOp op = make_moe_op(kSmallShape);
  const Operation<MoeOp> planned(op, shared_device(GetParam()).description(), {.max_tokens = 1});
  options.kernels.emplace_back(planned.plan().range_for(1).chosen().kernel);
  const MoeResult result = benchmark_moe(options);

  ASSERT_EQ(result.timings.size(), 4);
  EXPECT_EQ(result.timings[0].experts_touched, op.top_k);
  EXPECT_EQ(result.timings[3].kernel, options.kernels[1]);
  for (const MoeTiming& timing : std::span(result.timings).first(3)) {
    EXPECT_GT(timing.microseconds, 0);
    EXPECT_LE(timing.relative_error, GetParam() == Backend::kCpu ? 0.02 : 0.005);
    const double bytes = timing.experts_touched * static_cast<double>(op.bytes_per_expert());
    EXPECT_DOUBLE_EQ(timing.floor_microseconds,
                     1e6 * std::max(bytes / result.limits.bytes_per_second,
                                    op.flops(timing.tokens) / result.limits.flops_per_second));
  }
}

TEST_P(BenchTest, DecodeCountsBytesAndNoticesCollapsedRouting) {
  const DecodeOptions options{{.device = device()}, 40, 32};
  Model model = tiny_model();
  const DecodeResult result = benchmark_decode(model, options);
  EXPECT_GT(result.tokens_per_second, 0);
  // At the middle step one layer reads its window of 24 keys, and the other all 57.
  const ProgramPlan plan = plan_program(model, {}, result.device);
  EXPECT_EQ(result.bytes_per_token, plan.bytes_per_decoded_token + (24 + 57) * plan.state.bytes_per_token());
  const RoutingHealth healthy = result.routing.value();
  EXPECT_EQ(healthy.experts_per_step, 2);
  EXPECT_NEAR(healthy.experts_per_window / healthy.uniform_experts_per_window, 1, 0.2);

  weight_of(model, "model.layers.1.mlp.gate").bias = {100, 100, 0, 0, 0, 0, 0, 0};
  EXPECT_EQ(benchmark_decode(model, options).routing.value().experts_per_window, 2);
  EXPECT_FALSE(benchmark_decode(tiny_model({.layers = 1}), options).routing);
}

TEST(Streams, ShareTheWeightsAndEachMovesItsOwnState) {
  const Model model = tiny_model({.is_hybrid = true});
  DecodeOptions options{.engine = {.device = "reference", .max_num_batched_tokens = 16},
                        .context_tokens = 13,
                        .output_tokens = 6,
                        .streams = 4};
  const DecodeResult result = benchmark_decode(model, options);
  EXPECT_DOUBLE_EQ(result.tokens_per_second, 4e6 / result.step_microseconds);
  // The first stream is up to three steps ahead, which makes the middle context 18 tokens.
  const ProgramPlan plan = plan_program(model, {}, result.device);
  const int64_t state_bytes = plan.state.slot_bytes_moved() + 18 * plan.state.bytes_per_token();
  const int64_t expert_bytes = stored_bytes(WeightFormat::kNvfp4, int64_t{3} * 128 * 64);
  EXPECT_NEAR(
      static_cast<double>(4 * result.bytes_per_token - plan.bytes_per_decoded_token - 4 * state_bytes),
      (result.routing.value().experts_per_step - 2) * static_cast<double>(expert_bytes), 4);

  options.engine.num_gpu_blocks_override = 6;
  EXPECT_THAT([&] { benchmark_decode(tiny_model({.has_experts = false}), options); },
              refuses_with("4 streams does not fit in memory at once"));
  options.profile = true;
  EXPECT_THAT([&] { benchmark_decode(model, options); }, refuses_with("time one stream, not 4"));
}

TEST_P(BenchTest, RoutingIsCountedOverAllTheStreamsOfAStep) {
  Engine engine(tiny_model(), {.device = device(), .max_num_batched_tokens = 16});
  const RoutingHealth health = measure_routing(engine, {4, 10, 40}).value();
  EXPECT_DOUBLE_EQ(health.uniform_experts_per_step, 8 * (1 - std::pow(0.75, 4)));
  EXPECT_NEAR(health.experts_per_step / health.uniform_experts_per_step, 1, 0.2);
}

NYBBLE_ON_EVERY_BACKEND(BenchTest);

TEST(Routing, IsOfAnOffloadedLayerAndNotOfItsCache) {
  Engine resident(tiny_model({.layers = 5}), {.device = "reference"});
  Engine offloaded(tiny_model({.layers = 5}),
                   {.device = "reference", .offload_experts = true, .expert_cache_size = 20});
  const RoutingHealth expected = measure_routing(resident, {1, 10, 16}).value();
  const RoutingHealth health = measure_routing(offloaded, {1, 10, 16}).value();
  EXPECT_DOUBLE_EQ(health.experts_per_window, expected.experts_per_window);
  EXPECT_DOUBLE_EQ(health.uniform_experts_per_step, expected.uniform_experts_per_step);
  EXPECT_DOUBLE_EQ(health.expert_bytes_per_step, expected.expert_bytes_per_step);
}

}  // namespace
}  // namespace nybble::test
