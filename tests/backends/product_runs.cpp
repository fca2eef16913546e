#include "tests/backends/product_runs.h"

namespace nybble::test {
namespace {

template <class Op>
std::string describe_case(const Op& op, int64_t tokens, bool bias, const RunOptions& options) {
  return concat(op.describe(), ", ", tokens, " token(s)", bias ? ", bias" : "",
                options.spacing == Spacing::kDense ? "" : ", strided",
                options.float_output ? ", float32 output" : "");
}

}  // namespace

HostMatrix LinearRunner::run(const HostMatrix& input, const RunOptions& options) const {
  SCOPED_TRACE(describe_case(op_, input.rows, weights_.packed.bias != nullptr, options));
  Rig rig(target_.device());
  const DType output_dtype = options.float_output ? DType::kFloat32 : rig.activation_dtype();
  const LinearOp::Arguments arguments{
      .input = rig.input("input", input, rig.activation_dtype(), options.spacing),
      .weight = weights_.packed,
      .output =
          rig.output("output", input.rows, op_.weight.outputs(), output_dtype, loosen(options.spacing))};
  rig.run(*target_.kernel, op_, arguments, options.replays);
  return rig.read(arguments.output);
}

MoeInputs MoeInputs::select_rows(std::span<const int64_t> rows) const {
  MoeInputs selected{input.select_rows(rows), logits.select_rows(rows)};
  if (expert_ids.empty()) return selected;
  for (const int64_t row : rows) {
    const auto first = expert_ids.begin() + row * logits.columns;
    selected.expert_ids.insert(selected.expert_ids.end(), first, first + logits.columns);
  }
  return selected;
}

HostMatrix MoeRunner::run(const MoeInputs& inputs, const RunOptions& options) const {
  SCOPED_TRACE(describe_case(op_, inputs.input.rows, down_.packed.bias != nullptr, options));
  Rig rig(target_.device());
  const MatrixView input = rig.input("input", inputs.input, rig.activation_dtype(), options.spacing);
  const MatrixView logits =
      rig.input("router_logits", inputs.logits, DType::kFloat32, loosen(options.spacing));
  RouterInput router{logits};
  if (!inputs.expert_ids.empty()) router = {logits, true, rig.input("expert_ids", inputs.expert_ids)};
  router.selection_bias = rig.input("selection_bias", selection_bias_);
  router.expert_map = rig.input("expert_map", expert_map_);
  const MatrixView output = rig.output("output", input.rows, op_.hidden(), input.dtype, options.spacing);
  rig.run(*target_.kernel, op_, arguments(input, router, output), options.replays);
  return rig.read(output);
}

MoeProblem random_moe(const MoeSize& size, WeightFormat format) {
  return {random_weights(size.gate_up(format), 1), random_weights(size.down(format), 2), size.top_k};
}

MoeProblem generated_moe(const MoeSize& size, WeightFormat format) {
  return {generated_weights(size.gate_up(format), 1), generated_weights(size.down(format), 2), size.top_k};
}

MoeProblem like_gpt_oss(MoeProblem problem, float limit) {
  problem.gate_up.with_bias();
  problem.down.with_bias();
  problem.activation = GatedActivation::gpt_oss(limit);
  return problem;
}

void LinearTest::expect_agreement_on(const LinearProblem& problem, const HostMatrix& input,
                                     const std::vector<int64_t>& token_counts, const RunOptions& options) {
  const HostMatrix& expected =
      shared_result([&] { return LinearRunner(reference_target<LinearOp>(), problem).run(input); });
  const LinearOp op = problem.op();
  const LinearRunner runner(target(), problem);
  for (const int64_t tokens : token_counts) {
    if (!admits(op, tokens)) continue;
    // One failure says enough about a problem.
    ASSERT_TRUE(
        is_close(runner.run(input.first_rows(tokens), options), expected.first_rows(tokens), tolerance(op)))
        << describe_case(op, tokens, !problem.weights.stack.bias.empty(), options);
  }
}

void MoeTest::expect_agreement_on(const MoeProblem& problem, const MoeInputs& inputs,
                                  const std::vector<int64_t>& token_counts, const RunOptions& options) {
  const HostMatrix& expected =
      shared_result([&] { return MoeRunner(reference_target<MoeOp>(), problem).run(inputs); });
  const MoeOp op = problem.op();
  const MoeRunner runner(target(), problem);
  for (const int64_t tokens : token_counts) {
    if (!admits(op, tokens)) continue;
    ASSERT_TRUE(
        is_close(runner.run(inputs.first_rows(tokens), options), expected.first_rows(tokens), tolerance(op)))
        << describe_case(op, tokens, !problem.down.stack.bias.empty(), options)
        << (op.renormalize ? "" : ", not renormalised");
  }
}

}  // namespace nybble::test
