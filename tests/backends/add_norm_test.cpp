#include <cmath>

#include "tests/backends/conformance.h"

namespace nybble::test {
namespace {

struct AddNormCase {
  AddNormOp op;
  HostMatrix residual;
  HostMatrix update;  // may be empty
  std::vector<float> weight;
  std::vector<int32_t> selected_rows = {};
  Spacing spacing = Spacing::kDense;

  [[nodiscard]] int64_t tokens() const {
    return selected_rows.empty() ? residual.rows : std::ssize(selected_rows);
  }
};

struct AddNormResult {
  HostMatrix residual;
  HostMatrix output;
};

AddNormCase random_case(const AddNormOp& op, int64_t rows) {
  AddNormCase problem{op, random_matrix(rows, op.hidden, 1), random_matrix(rows, op.hidden, 2),
                      random_matrix(1, op.hidden, 3, 0.5F, 1).values};
  for (float& value : problem.residual.values) value *= 1.001F;  // the residual has more bits than bf16
  return problem;
}

AddNormResult run(Target<AddNormOp> target, const AddNormCase& problem) {
  Rig rig(target.device());
  const DType dtype = rig.activation_dtype();
  const AddNormOp::Arguments arguments{
      .residual = rig.in_place("residual", problem.residual, DType::kFloat32, problem.spacing),
      .update = problem.update.rows > 0 ? rig.input("update", problem.update, dtype, problem.spacing)
                                        : MatrixView{},
      .weight = rig.input("weight", problem.weight),
      .output = rig.output("output", problem.tokens(), problem.op.hidden, dtype, problem.spacing),
      .selected_rows = rig.input("selected_rows", problem.selected_rows)};
  rig.run(*target.kernel, problem.op, arguments);
  return {rig.read(arguments.residual), rig.read(arguments.output)};
}

class AddNorm : public KernelTest<AddNormOp> {
 protected:
  void expect_result(const AddNormCase& problem, const AddNormResult& expected) {
    if (!admits(problem.op, problem.tokens())) return;
    SCOPED_TRACE(concat(problem.op.describe(), ", ", problem.tokens(), " token(s)"));
    const AddNormResult actual = run(target(), problem);
    EXPECT_TRUE(is_close(actual.residual, expected.residual, 1e-6)) << "the residual";
    EXPECT_TRUE(is_close(actual.output, expected.output, tolerance(problem.op))) << "the output";
  }

  void expect_agreement(const AddNormCase& problem) {
    expect_result(problem, shared_result([&] { return run(reference_target<AddNormOp>(), problem); }));
  }
};

TEST_P(AddNorm, EveryTokenCount) {
  for (const int64_t tokens : kTokenCounts) expect_agreement(random_case({352}, tokens));
}

TEST_P(AddNorm, WidthsScalesAndStrides) {
  for (const int64_t hidden : {8, 160, 232, 672, 2048, 2880, 7168}) {
    AddNormCase problem = random_case({hidden, 1e-5F, 0.22F}, 9);
    problem.spacing = Spacing::kPadded;
    expect_agreement(problem);
  }
}

TEST_P(AddNorm, WithoutAnUpdateFromZeroToHuge) {
  AddNormCase problem = random_case({160, 1e-5F}, 4);
  problem.update = {};
  std::ranges::fill(problem.residual.row(0), 0);
  for (float& value : problem.residual.row(1)) value *= 1e-3F;  // epsilon matters here
  problem.residual.at(2, 7) = 3e5F;
  expect_agreement(problem);
}

TEST_P(AddNorm, SelectedRowsLeaveTheRestAlone) {
  AddNormCase problem = random_case({160}, 40);
  problem.selected_rows = {39, 0, 17};
  expect_agreement(problem);
}

NYBBLE_TEST_AGAINST_REFERENCE(AddNorm, AddNormOp);

using AddNormByHand = AddNorm;

TEST_P(AddNormByHand, AddsThenNormalises) {
  // 2 + 0.5 · 2 = 3, and 3 / √(9 + 16) · 10 = 6. Row 0 is not selected.
  AddNormResult expected{HostMatrix(2, 8, 2), HostMatrix(1, 8, 6)};
  std::ranges::fill(expected.residual.row(1), 3);
  expect_result({{8, 16, 0.5F}, HostMatrix(2, 8, 2), HostMatrix(2, 8, 2), std::vector<float>(8, 10), {1}},
                expected);
}

NYBBLE_TEST_EVERY_KERNEL(AddNormByHand, AddNormOp);

}  // namespace
}  // namespace nybble::test
