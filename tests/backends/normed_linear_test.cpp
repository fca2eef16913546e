// A product that follows a norm, whether a kernel fuses the two or not.
#include "tests/backends/conformance.h"
#include "tests/support/weights.h"

namespace nybble::test {
namespace {

struct Results {
  HostMatrix sum;
  HostMatrix normed;
  HostMatrix output;
};

Results run(Target<LinearOp> target, const LinearOp& op, int64_t tokens, bool has_update) {
  const int64_t hidden = op.weight.columns;
  const LoadedWeights weights(target.device(), random_weights(op.weight, 1).with_bias());
  Rig rig(target.device());
  const DType dtype = rig.activation_dtype();
  // The size of the residual is far from 1, so that a factor that is lost or applied to the bias shows.
  const AddNormOp::Arguments norm{
      .residual =
          rig.input("residual", random_matrix(tokens, hidden, 2, 30), DType::kFloat32, Spacing::kPadded),
      .update = has_update ? rig.input("update", random_matrix(tokens, hidden, 3, 50), dtype) : MatrixView{},
      .weight = rig.input("norm", random_matrix(1, hidden, 4, 0.5F, 1).values),
      .output = rig.output("normed", tokens, hidden, dtype, Spacing::kPadded),
      .sum = rig.output("sum", tokens, hidden, DType::kFloat32)};
  const MatrixView output = rig.output("output", tokens, op.weight.outputs(), dtype);
  rig.run(*target.kernel, op, {norm.output, weights.packed, output, norm});
  return {rig.read(norm.sum), rig.read(norm.output), rig.read(output)};
}

class NormedLinear : public KernelTest<LinearOp> {
 protected:
  void expect_agreement(const WeightShape& shape, int64_t tokens, bool has_update = true) {
    const LinearOp op{.weight = shape, .norm = AddNormOp{shape.columns, 1e-5F, 0.22F}};
    const Results& expected =
        shared_result([&] { return run(reference_target<LinearOp>(), op, tokens, has_update); });
    if (!admits(op, tokens)) return;
    SCOPED_TRACE(concat(op.describe(), ", ", tokens, " token(s)"));
    const Results actual = run(target(), op, tokens, has_update);
    EXPECT_TRUE(is_close(actual.sum, expected.sum, 1e-6)) << "the sum";
    EXPECT_TRUE(is_close(actual.normed, expected.normed, tolerance(op))) << "the norm's output";
    EXPECT_TRUE(is_close(actual.output, expected.output, tolerance(op))) << "the product";
  }
};

TEST_P(NormedLinear, EveryFormatFromOneTileToMoreThanARingHolds) {
  using enum WeightFormat;
  for (const WeightFormat format : {kNvfp4, kMxfp4, kFp8, kBFloat16}) {
    for (const int64_t hidden : {32, 352, 2880, 7168}) expect_agreement({format, 1, 40, hidden}, 1);
    expect_agreement({format, 1, 400, 352, true}, 9);
  }
}

TEST_P(NormedLinear, SeveralTokensForEachOfSeveralStrips) {
  for (const int64_t tokens : {2, 5, 8}) expect_agreement({WeightFormat::kNvfp4, 1, 4240, 1040}, tokens);
}

// Blocks may then share out the tokens, and the last ones get fewer.
TEST_P(NormedLinear, ARouterForDozensOfTokens) {
  for (const int64_t tokens : {17, 29, 61}) expect_agreement({WeightFormat::kBFloat16, 1, 129, 2048}, tokens);
}

TEST_P(NormedLinear, WithoutAnUpdateTheSumIsACopy) {
  expect_agreement({WeightFormat::kBFloat16, 1, 128, 2048}, 3, false);
}

TEST(NormedLinearArguments, AnUpdateThatWouldBeOverwrittenIsRefused) {
  const auto device = open_device("reference");
  const LinearOp op{.weight = {WeightFormat::kBFloat16, 1, 32, 32}, .norm = AddNormOp{32}};
  const LoadedWeights weights(*device, random_weights(op.weight, 1));
  Rig rig(*device);
  const auto row = [&](const char* name) { return rig.output(name, 1, 32, DType::kFloat32); };
  const MatrixView normed = row("normed");
  const AddNormOp::Arguments norm{row("residual"), normed,  row("weight").row<float>(0),
                                  normed,          nullptr, row("sum")};
  const LinearOp::Arguments arguments{normed, weights.packed, row("output"), norm};
  EXPECT_THROW(op.validate(arguments, device->description()), Error);
  LinearOp::Arguments apart = arguments;
  apart.norm.update = row("update");
  EXPECT_NO_THROW(op.validate(apart, device->description()));
}

NYBBLE_TEST_AGAINST_REFERENCE(NormedLinear, LinearOp);

}  // namespace
}  // namespace nybble::test
