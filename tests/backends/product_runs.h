// Runs linear and MoE kernels on host matrices, and compares them with the reference.
#pragma once

#include "nybble/layers/moe.h"
#include "tests/backends/conformance.h"
#include "tests/support/weights.h"

namespace nybble::test {

struct RunOptions {
  Spacing spacing = Spacing::kDense;
  bool float_output = false;  // linear only
  bool float16 = false;       // in place of a GPU's bf16
  int replays = 1;
};

struct LinearProblem {
  TestWeights weights;
  GatedActivation activation = {};
  Activations activations = Activations::kAsGiven;
  int64_t groups = 1;

  [[nodiscard]] LinearOp op() const { return {weights.stack.shape(activations), activation, {}, groups}; }
};

class LinearRunner {
 public:
  LinearRunner(Target<LinearOp> target, const LinearProblem& problem)
      : target_(target), op_(problem.op()), weights_(target.device(), problem.weights, problem.activations) {}

  [[nodiscard]] HostMatrix run(const HostMatrix& input, const RunOptions& options = {}) const;

 private:
  Target<LinearOp> target_;
  LinearOp op_;
  LoadedWeights weights_;
};

struct MoeProblem {
  TestWeights gate_up;
  TestWeights down;
  MoeSettings settings = {};
  bool adds_shared_output = false;
  bool gates_shared = false;
  std::vector<int32_t> expert_table = {};

  [[nodiscard]] MoeOp op() const {
    MoeOp op = settings.op(gate_up.stack.shape(), down.stack.shape());
    op.adds_shared_output = adds_shared_output;
    op.gates_shared = gates_shared;
    op.routes_by_token = !expert_table.empty();
    return op;
  }
  [[nodiscard]] MoeProblem with(Activations activations) const {
    MoeProblem changed = *this;
    changed.settings.activations = activations;
    return changed;
  }
};

struct MoeSize {
  int64_t experts = 0;
  int top_k = 0;
  int64_t hidden = 0;
  int64_t width = 0;

  [[nodiscard]] WeightShape gate_up(WeightFormat format) const {
    return {format, experts, 2 * width, hidden, true};
  }
  [[nodiscard]] WeightShape down(WeightFormat format) const { return {format, experts, hidden, width}; }
};

MoeProblem random_moe(const MoeSize& size, WeightFormat format);
MoeProblem generated_moe(const MoeSize& size, WeightFormat format);
// Adds gpt-oss's biases and activation.
MoeProblem like_gpt_oss(MoeProblem problem, float limit);

struct MoeInputs {
  HostMatrix input;
  HostMatrix logits;                     // with `expert_ids`, their weights
  std::vector<int32_t> expert_ids = {};  // [tokens, top_k], or empty
  std::optional<HostMatrix> shared_logits = {};
  std::optional<HostMatrix> shared_output = {};
  std::vector<int32_t> token_ids = {};  // with the next, for a problem that has an expert table
  std::vector<int32_t> draws = {};

  static MoeInputs random(const MoeOp& op, int64_t tokens) {
    MoeInputs inputs{random_matrix(tokens, op.hidden(), 11), random_matrix(tokens, op.router_experts(), 12)};
    if (op.gates_shared) inputs.shared_logits = random_matrix(tokens, 1, 14, 2);
    if (op.adds_shared_output) inputs.shared_output = random_matrix(tokens, op.hidden(), 15, 0.25F);
    return inputs;
  }
  // The caller's ids, with repeats. About a quarter are out of range, and their weights are NaN.
  static MoeInputs chosen(const MoeOp& op, int64_t tokens);
  [[nodiscard]] MoeInputs select_rows(std::span<const int64_t> rows) const;
  [[nodiscard]] MoeInputs first_rows(int64_t count) const { return select_rows(index_range(0, count)); }
};

class MoeRunner {
 public:
  MoeRunner(Target<MoeOp> target, const MoeProblem& problem)
      : target_(target),
        op_(problem.op()),
        gate_up_(target.device(), problem.gate_up, problem.settings.activations),
        down_(target.device(), problem.down, problem.settings.activations),
        selection_bias_(problem.settings.selection_bias),
        expert_map_(problem.settings.expert_map),
        expert_table_(problem.expert_table) {}

  [[nodiscard]] HostMatrix run(const MoeInputs& inputs, const RunOptions& options = {}) const;
  [[nodiscard]] MoeOp::Arguments arguments(const MatrixView& input, const RouterInput& router,
                                           const MatrixView& output) const {
    return {input, router, gate_up_.packed, down_.packed, output};
  }

 private:
  Target<MoeOp> target_;
  MoeOp op_;
  LoadedWeights gate_up_;
  LoadedWeights down_;
  std::vector<float> selection_bias_;
  std::vector<int32_t> expert_map_;
  std::vector<int32_t> expert_table_;
};

// Rows do not depend on each other, so one run of the reference serves every count of leading rows.
class LinearTest : public KernelTest<LinearOp> {
 protected:
  void expect_agreement_on(const LinearProblem& problem, const HostMatrix& input,
                           const std::vector<int64_t>& token_counts, const RunOptions& options = {});
  void expect_agreement(const LinearProblem& problem, const std::vector<int64_t>& token_counts,
                        const RunOptions& options = {}) {
    expect_agreement_on(problem, random_matrix(token_counts.back(), problem.op().input_columns(), 10),
                        token_counts, options);
  }
};

class MoeTest : public KernelTest<MoeOp> {
 protected:
  // The reference's result, with quantised activations only if this kernel uses them.
  const HostMatrix& reference_result(const MoeProblem& problem, const MoeInputs& inputs);
  void expect_agreement_on(const MoeProblem& problem, const MoeInputs& inputs,
                           const std::vector<int64_t>& token_counts, const RunOptions& options = {});
  void expect_agreement(const MoeProblem& problem, const std::vector<int64_t>& token_counts,
                        const RunOptions& options = {}) {
    expect_agreement_on(problem, MoeInputs::random(problem.op(), token_counts.back()), token_counts, options);
  }
};

}  // namespace nybble::test
