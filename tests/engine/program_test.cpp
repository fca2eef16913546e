// The passes over a recorded program, none of which needs a device.
#include "nybble/engine/engine.h"
#include "nybble/program/fusion.h"
#include "nybble/program/shared_experts.h"
#include "tests/engine/tiny_model.h"

namespace nybble::test {
namespace {

std::vector<std::string_view> roles_of(const Program& program, const StepInput& step) {
  std::vector<std::string_view> roles;
  for (const Node& node : program.body) {
    if (node.filter.admits(step)) roles.push_back(node.role);
  }
  return roles;
}

TEST(Fusion, JoinsProductsOfOneFormatWithTheirNormAndActivation) {
  Program program = tiny_model().program;
  EXPECT_EQ(roles_of(program, {.tokens = 1}).size(), 24);
  fuse(program);
  EXPECT_EQ(roles_of(program, {.tokens = 3, .batch = {.short_runs = 3}}),
            roles_of(program, {.tokens = 1, .batch = {.short_runs = 1}}));
  EXPECT_THAT(roles_of(program, {.tokens = 1, .batch = {.short_runs = 1}}),
              testing::ElementsAre("embedding", "qkv", "qkv", "rope_attention", "attention_output", "gate_up",
                                   "down", "qkv", "rope_attention", "attention_output", "router", "experts"));
  const std::vector<std::string_view> drafting = roles_of(program, {.tokens = 5, .has_drafts = true});
  EXPECT_THAT(std::vector(drafting.begin() + 3, drafting.begin() + 6),
              testing::ElementsAre("rope", "draft_attention", "prompt_attention"));
}

TEST(Fusion, ADrafterThatOnlyKeepsItsStateAttendsToNothing) {
  const Executor executor(tiny_model({.has_drafter = true}).program, describe_device("h100"),
                          {.plan = {.max_tokens = 8}, .draft_tokens = 1, .max_context = 64});
  const StepInput decoding{.tokens = 8, .batch = {.sequences = 8, .short_runs = 8, .short_tokens = 8}};
  EXPECT_EQ(executor.microseconds(Section::kDrafterState, decoding),
            executor.microseconds(Section::kDrafterState, {.tokens = 8, .batch = {.sequences = 1}}));
}

TEST(ProgramPlan, ANodeForOneTokenDoesNotStandForOneThatTakesMore) {
  const LinearOp op{{WeightFormat::kBFloat16, 1, 64, 2048}};
  ProgramPlan plan;
  for (const int64_t tokens : {1, 300, 300})
    plan.add("gates", Operation<LinearOp>(op, describe_device("h100"), {.max_tokens = tokens}).plan());
  ASSERT_EQ(plan.operations.size(), 2);
  EXPECT_EQ(plan.operations.back().calls, 2);
}

TEST(Fusion, ASharedExpertJoinsTheRoutedOnesOnlyInTheirFormat) {
  const auto model = [] { return tiny_model({.layers = 3, .is_hybrid = true}); };
  Program program = model().program;
  fuse(program);
  fold_shared_experts(program);
  std::vector<std::string_view> roles = roles_of(program, {.tokens = 1});
  roles.erase(roles.begin(), std::ranges::find(roles, "router"));
  std::erase_if(roles, [](std::string_view role) { return role.find("delta") != std::string_view::npos; });
  EXPECT_THAT(roles, testing::ElementsAre("router", "experts", "router", "gate_up", "down", "experts"));

  const auto logits = [&](bool fuses) {
    return Engine(model(), {.device = "reference", .fuse = fuses}).logits(random_prompt(9, 1));
  };
  EXPECT_THAT(logits(true), testing::Pointwise(testing::FloatNear(1e-4F), logits(false)));
}

TEST(Buffers, EveryReadFindsWhatWasWrittenAndDepthCostsNothing) {
  for (const bool fuses : {false, true}) {
    const auto program_of = [&](int64_t layers) {
      Program program = tiny_model({.layers = layers}).program;
      if (fuses) fuse(program);
      return program;
    };
    const Program program = program_of(4);
    const BufferSizes sizes{DType::kBFloat16, 40, 8};
    const Buffers buffers(program, sizes);
    EXPECT_EQ(Buffers(program_of(12), sizes).bytes(), buffers.bytes());

    std::vector<std::byte> memory(buffers.bytes());
    const auto bytes_of = [&](Value value) {
      const MatrixView view = buffers.view({value.matrix}, memory.data(), {.tokens = 40, .logit_count = 8});
      return std::span(static_cast<std::byte*>(view.data), view.rows * view.row_stride * size_of(view.dtype));
    };
    for (const auto* section : {&program.body, &program.head, &program.head}) {
      for (const Node& node : *section) {
        for (const Value value : node.uses.writes)
          std::ranges::fill(bytes_of(value), static_cast<std::byte>(value.matrix));
        for (const auto* values : {&node.uses.reads, &node.uses.writes}) {
          for (const Value value : *values) {
            EXPECT_EQ(std::ranges::count(bytes_of(value), static_cast<std::byte>(value.matrix)),
                      std::ssize(bytes_of(value)))
                << node.role;
          }
        }
      }
    }
  }
}

}  // namespace
}  // namespace nybble::test
