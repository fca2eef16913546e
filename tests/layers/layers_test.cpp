#include <gmock/gmock.h>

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

TEST(Arena, RefusesToOverflow) {
  Arena arena(shared_device(Backend::kReference), 512, "a test");
  const std::byte* first = arena.take(1);
  EXPECT_EQ(arena.take(256), first + 256);
  EXPECT_THAT([&] { arena.take(1); }, refuses("512", "no room"));
}

}  // namespace
}  // namespace nybble::test
