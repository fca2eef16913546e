#include <gmock/gmock.h>

#include <cmath>

#include "nybble/layers/linear.h"
#include "nybble/layers/moe.h"
#include "tests/support/devices.h"
#include "tests/support/weights.h"

namespace nybble::test {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::ThrowsMessage;

WeightMatrix matrix(std::string name, WeightFormat format, int64_t rows, int64_t columns) {
  return WeightMatrix::generated(std::move(name), format, rows, columns, {});
}

auto refuses(const auto&... words) { return ThrowsMessage<Error>(AllOf(HasSubstr(words)...)); }

TEST(WeightStack, RefusesMatricesThatDoNotGoTogether) {
  constexpr WeightFormat kNvfp4 = WeightFormat::kNvfp4;
  const auto stacking = [](WeightMatrix second, bool gated) {
    return [=] { return WeightStack{{matrix("first", kNvfp4, 32, 64), second}, kNvfp4, 1, gated}.shape(); };
  };
  EXPECT_EQ(stacking(matrix("second", kNvfp4, 16, 64), false)().rows, 48);
  EXPECT_THAT(stacking(matrix("second", kNvfp4, 16, 64), true), refuses("second", "[32, 64]"));
  EXPECT_THAT(stacking(matrix("second", kNvfp4, 32, 32), false), refuses("second", "[32, 64]"));
  EXPECT_THAT(stacking(matrix("second", WeightFormat::kMxfp4, 32, 64), false), refuses("second", "mxfp4"));
}

class LinearLayer : public testing::Test {
 protected:
  static constexpr int64_t kSize = 32;

  LinearLayer() {
    weights_.stack.format = WeightFormat::kMxfp4;
    weights_.add(diagonal_matrix(WeightFormat::kMxfp4, kSize, 1.5F));
    arena_.emplace(device_, weights_.stack.arena_bytes(Backend::kReference), "weights");
    layer_.emplace(weights_.stack, device_.description(), PlanOptions{.max_tokens = 2});
    layer_->load(*arena_);
  }

  void run(int64_t tokens, int64_t columns, DType dtype = DType::kFloat32) {
    layer_->run(MatrixView::dense(input_.data(), dtype, tokens, columns),
                MatrixView::dense(output_.data(), DType::kFloat32, tokens, kSize), {&device_.description()});
  }

  Device& device_ = shared_device(Backend::kReference);
  TestWeights weights_;
  std::optional<Arena> arena_;
  std::optional<Linear> layer_;
  std::vector<float> input_ = std::vector<float>(3 * kSize, 2);
  std::vector<float> output_ = std::vector<float>(3 * kSize, -1);
};

TEST_F(LinearLayer, WritesOnlyItsTokens) {
  run(0, kSize);
  EXPECT_EQ(output_.front(), -1);
  run(2, kSize);
  EXPECT_EQ(output_[2 * kSize - 1], 3);
  EXPECT_EQ(output_[2 * kSize], -1);
}

TEST_F(LinearLayer, NamesAWrongArgument) {
  EXPECT_THAT([&] { run(1, kSize - 1); }, refuses("input", "[1, 32]"));
  EXPECT_THAT([&] { run(1, kSize, DType::kBFloat16); }, refuses("input", "float32"));
  EXPECT_THAT([&] { run(3, kSize); }, refuses("linear", "at most 2 tokens"));
}

// Two routed experts of the router's three, and a shared one. They give 1, 2 and 4 times silu(2)·2.
class MoeLayer : public testing::Test {
 protected:
  static constexpr int64_t kSize = 32;

  MoeLayer() {
    for (const float factor : {1.0F, 2.0F, 4.0F}) {
      gate_up_.add(diagonal_matrix(WeightFormat::kBFloat16, kSize, 1));
      gate_up_.add(diagonal_matrix(WeightFormat::kBFloat16, kSize, 1));
      down_.add(diagonal_matrix(WeightFormat::kBFloat16, kSize, factor));
    }
    gate_up_.stack.gated = true;
    gate_up_.stack.experts = down_.stack.experts = 3;
  }

  [[nodiscard]] Moe plan() const {
    return {gate_up_.stack, down_.stack, settings_, device_.description(), {.max_tokens = 1}};
  }

  static MatrixView row_of(std::vector<float>& values) {
    return MatrixView::dense(values.data(), DType::kFloat32, 1, std::ssize(values));
  }

  Device& device_ = shared_device(Backend::kReference);
  TestWeights gate_up_;
  TestWeights down_;
  MoeSettings settings_{.top_k = 2,
                        .score = RouterScore::kSigmoid,
                        .routing_scale = 3,
                        .selection_bias = {0, 1, 1},
                        .expert_map = {0, -1, 1},
                        .shared_expert = true};
};

TEST_F(MoeLayer, RoutesByLogitsOrByTheCallersChoices) {
  Moe layer = plan();
  Arena arena(device_, layer.arena_bytes(), "weights");
  layer.load(arena);
  const LaunchContext context{&device_.description()};
  const double hidden = 4 / (1 + std::exp(-2.0));
  std::vector<float> input(kSize, 2);
  std::vector<float> output(kSize);
  std::vector<float> logits(3, 0);
  layer.run(row_of(input), row_of(logits), row_of(output), context);
  EXPECT_NEAR(output.back(), (3 * 0.5 * 2 + 4) * hidden, 1e-4);

  const std::array ids = {0, -1};
  std::vector<float> weights = {0.25F, 1};
  layer.run_experts(row_of(input), ids.data(), row_of(weights), row_of(output), context);
  EXPECT_NEAR(output.back(), (0.25 + 4) * hidden, 1e-4);

  const auto none = [](std::vector<float>& values) { return row_of(values).slice_rows(0, 0); };
  EXPECT_NO_THROW(layer.run_experts(none(input), nullptr, none(weights), none(output), context));
  EXPECT_THAT([&] { layer.run_experts(row_of(input), nullptr, row_of(weights), row_of(output), context); },
              refuses("expert_ids"));
  EXPECT_THAT([&] { layer.run_experts(row_of(input), ids.data(), row_of(logits), row_of(output), context); },
              refuses("expert_weights", "[1, 2]"));
}

TEST_F(MoeLayer, NamesAWrongSetting) {
  const auto planning = [&] { return plan().arena_bytes(); };
  settings_.selection_bias = {0, 1};
  EXPECT_THAT(planning, refuses("selection_bias", "3 values"));
  settings_.expert_map = {0, 2};
  EXPECT_THAT(planning, refuses("expert_map", "2 routed experts"));
  settings_.expert_map = {1, 1};
  EXPECT_THAT(planning, refuses("expert_map", "twice"));
  settings_.expert_map = {0};
  EXPECT_THAT(planning, refuses("top_k", "1 to 1"));
}

TEST(Arena, RefusesToOverflow) {
  Arena arena(shared_device(Backend::kReference), 512, "a test");
  const std::byte* first = arena.take(1);
  EXPECT_EQ(arena.take(256), first + 256);
  EXPECT_THAT([&] { arena.take(1); }, refuses("512", "no room"));
}

}  // namespace
}  // namespace nybble::test
