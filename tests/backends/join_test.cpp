#include "tests/backends/conformance.h"

namespace nybble::test {
namespace {

struct PartCase {
  HostMatrix input;
  HostMatrix added = {};           // may be empty
  std::vector<float> weight = {};  // likewise
  bool float_input = false;
  bool float_output = false;
};

std::vector<HostMatrix> run(Target<JoinOp> target, const JoinOp& op, const std::vector<PartCase>& parts) {
  Rig rig(target.device());
  const auto dtype = [&](bool is_float) { return is_float ? DType::kFloat32 : rig.activation_dtype(); };
  JoinOp::Arguments arguments;
  for (int index = 0; index < op.parts; ++index) {
    const PartCase& part = parts[index];
    arguments.parts[index] = {
        rig.input("input", part.input, dtype(part.float_input), Spacing::kPadded),
        part.added.rows > 0 ? rig.input("added", part.added, dtype(false)) : MatrixView{},
        rig.input("weight", part.weight),
        rig.output("output", part.input.rows, op.width, dtype(part.float_output), Spacing::kPadded)};
  }
  rig.run(*target.kernel, op, arguments);
  std::vector<HostMatrix> outputs(op.parts);
  for (int index = 0; index < op.parts; ++index) outputs[index] = rig.read(arguments.parts[index].output);
  return outputs;
}

using Join = KernelTest<JoinOp>;

TEST_P(Join, EveryKindOfPart) {
  for (const auto& [tokens, width] : {std::pair{1, 8}, {3, 2880}, {2, 8640}, {37, 168}}) {
    const JoinOp op{width, JoinOp::kMostParts, 1e-2F};
    if (!admits(op, tokens)) continue;
    std::vector<PartCase> parts;
    for (int index = 0; index < op.parts; ++index) {
      parts.push_back({random_matrix(tokens, width, index),
                       index % 3 == 0 ? random_matrix(tokens, width, 10 + index) : HostMatrix(),
                       index < 4 ? random_matrix(1, width, 20 + index, 0.5F, 1).values : std::vector<float>(),
                       (index & 1) != 0, (index & 2) != 0});
    }
    const std::vector<HostMatrix> expected = run(reference_target<JoinOp>(), op, parts);
    const std::vector<HostMatrix> actual = run(target(), op, parts);
    for (int index = 0; index < op.parts; ++index)
      EXPECT_TRUE(is_close(actual[index], expected[index], tolerance(op))) << width << ", part " << index;
  }
}

NYBBLE_TEST_AGAINST_REFERENCE(Join, JoinOp);

using JoinByHand = Join;

TEST_P(JoinByHand, NormalisesOnlyPartsWithAWeight) {
  const JoinOp op{8, 2, 16};
  if (!admits(op, 1)) return;
  // 2 + 1 = 3, and 3 / √(9 + 16) · 10 = 6.
  const HostMatrix twos(1, 8, 2);
  const HostMatrix ones(1, 8, 1);
  const std::vector<HostMatrix> actual =
      run(target(), op, {{twos, ones, std::vector<float>(8, 10)}, {twos, ones}});
  EXPECT_TRUE(is_close(actual[0], HostMatrix(1, 8, 6), 1e-6));
  EXPECT_TRUE(is_close(actual[1], HostMatrix(1, 8, 3), 1e-6));
}

NYBBLE_TEST_EVERY_KERNEL(JoinByHand, JoinOp);

}  // namespace
}  // namespace nybble::test
