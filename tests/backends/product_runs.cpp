#include "tests/backends/product_runs.h"

#include <cmath>
#include <limits>

#include "nybble/core/random.h"

namespace nybble::test {
namespace {

template <class Op>
std::string describe_case(const Op& op, int64_t tokens, bool bias, const RunOptions& options) {
  return concat(op.describe(), ", ", tokens, " token(s)", bias ? ", bias" : "",
                options.spacing == Spacing::kDense ? "" : ", strided",
                options.float_output ? ", float32 output" : "", options.float16 ? ", fp16" : "");
}

DType input_dtype(const Rig& rig, const RunOptions& options) {
  return options.float16 && rig.activation_dtype() == DType::kBFloat16 ? DType::kFloat16
                                                                       : rig.activation_dtype();
}

}  // namespace

HostMatrix LinearRunner::run(const HostMatrix& input, const RunOptions& options) const {
  SCOPED_TRACE(describe_case(op_, input.rows, weights_.packed.bias != nullptr, options));
  Rig rig(target_.device());
  const DType output_dtype = options.float_output ? DType::kFloat32 : input_dtype(rig, options);
  const LinearOp::Arguments arguments{
      .input = rig.input("input", input, input_dtype(rig, options), options.spacing),
      .weight = weights_.packed,
      .output =
          rig.output("output", input.rows, op_.weight.outputs(), output_dtype, loosen(options.spacing))};
  rig.run(*target_.kernel, op_, arguments, options.replays);
  return rig.read(arguments.output);
}

MoeInputs MoeInputs::chosen(const MoeOp& op, int64_t tokens) {
  MoeInputs inputs{random_matrix(tokens, op.hidden(), 11), random_matrix(tokens, op.top_k, 12, 0.1F, 0.5F)};
  const auto experts = static_cast<int32_t>(op.router_experts());
  const std::array outside = {-1, experts, std::numeric_limits<int32_t>::min(),
                              std::numeric_limits<int32_t>::max()};
  for (float& weight : inputs.logits.values) {
    const uint64_t bits = random_bits(13, inputs.expert_ids.size());
    const bool empty = bits % 4 == 0;
    inputs.expert_ids.push_back(empty ? outside[bits / 4 % 4] : static_cast<int32_t>(bits / 4 % experts));
    if (empty) weight = NAN;
  }
  return inputs;
}

MoeInputs MoeInputs::select_rows(std::span<const int64_t> rows) const {
  MoeInputs selected{input.select_rows(rows), logits.select_rows(rows)};
  if (shared_logits) selected.shared_logits = shared_logits->select_rows(rows);
  if (shared_output) selected.shared_output = shared_output->select_rows(rows);
  selected.draws = draws;
  for (const int64_t row : rows) {
    if (!token_ids.empty()) selected.token_ids.push_back(token_ids[row]);
  }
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
  const MatrixView input = rig.input("input", inputs.input, input_dtype(rig, options), options.spacing);
  const MatrixView logits =
      rig.input("router_logits", inputs.logits, DType::kFloat32, loosen(options.spacing));
  RouterInput router{logits};
  if (!inputs.expert_ids.empty()) router = {logits, true, rig.input("expert_ids", inputs.expert_ids)};
  router.selection_bias = rig.input("selection_bias", selection_bias_);
  router.expert_map = rig.input("expert_map", expert_map_);
  router.by_token = {rig.input("expert_table", expert_table_), rig.input("token_ids", inputs.token_ids),
                     rig.input("draws", inputs.draws)};
  const MatrixView output = rig.output("output", input.rows, op_.hidden(), input.dtype, options.spacing);
  MoeOp::Arguments all = arguments(input, router, output);
  if (inputs.shared_logits) {
    all.router.shared_logits =
        rig.input("shared_logits", *inputs.shared_logits, DType::kFloat32, loosen(options.spacing));
  }
  if (inputs.shared_output)
    all.shared_output = rig.input("shared_output", *inputs.shared_output, input.dtype, options.spacing);
  rig.run(*target_.kernel, op_, all, options.replays);
  return rig.read(output);
}

MoeProblem random_moe(const MoeSize& size, WeightFormat format) {
  return {random_weights(size.gate_up(format), 1), random_weights(size.down(format), 2), {size.top_k}};
}

MoeProblem generated_moe(const MoeSize& size, WeightFormat format) {
  return {generated_weights(size.gate_up(format), 1), generated_weights(size.down(format), 2), {size.top_k}};
}

MoeProblem like_gpt_oss(MoeProblem problem, float limit) {
  problem.gate_up.with_bias();
  problem.down.with_bias();
  problem.settings.activation = GatedActivation::gpt_oss(limit);
  return problem;
}

void LinearTest::expect_agreement_on(const LinearProblem& problem, const HostMatrix& input,
                                     const std::vector<int64_t>& token_counts, const RunOptions& options) {
  const auto result_with = [&](Activations activations) {
    return &shared_result([&] {
      return LinearRunner(reference_target<LinearOp>(),
                          {problem.weights, problem.activation, activations, problem.groups})
          .run(input);
    });
  };
  const LinearOp op = problem.op();
  const HostMatrix* exact = result_with(Activations::kAsGiven);
  const HostMatrix* quantized =
      problem.activations == Activations::kAsGiven ? exact : result_with(problem.activations);
  const HostMatrix& expected = quantizes_activations(op) ? *quantized : *exact;
  const LinearRunner runner(target(), problem);
  for (const int64_t tokens : token_counts) {
    if (!admits(op, tokens)) continue;
    // One failure says enough about a problem.
    ASSERT_TRUE(is_close(runner.run(input.first_rows(tokens), options), expected.first_rows(tokens),
                         tolerance(op, options.float16)))
        << describe_case(op, tokens, !problem.weights.stack.bias.empty(), options);
  }
}

const HostMatrix& MoeTest::reference_result(const MoeProblem& problem, const MoeInputs& inputs) {
  const auto result_with = [&](Activations activations) -> const HostMatrix& {
    return shared_result(
        [&] { return MoeRunner(reference_target<MoeOp>(), problem.with(activations)).run(inputs); });
  };
  const HostMatrix& exact = result_with(Activations::kAsGiven);
  if (problem.settings.activations == Activations::kAsGiven) return exact;
  const HostMatrix& quantized = result_with(problem.settings.activations);
  return quantizes_activations(problem.op()) ? quantized : exact;
}

void MoeTest::expect_agreement_on(const MoeProblem& problem, const MoeInputs& inputs,
                                  const std::vector<int64_t>& token_counts, const RunOptions& options) {
  const HostMatrix& expected = reference_result(problem, inputs);
  const MoeOp op = problem.op();
  const MoeRunner runner(target(), problem);
  std::string first_failure;  // in full; of the others, a figure says enough
  std::string errors;
  for (const int64_t tokens : token_counts) {
    if (!admits(op, tokens)) continue;
    const HostMatrix actual = runner.run(inputs.first_rows(tokens), options);
    const auto result = is_close(actual, expected.first_rows(tokens), tolerance(op, options.float16));
    if (result) continue;
    if (first_failure.empty()) {
      first_failure = concat(describe_case(op, tokens, !problem.down.stack.bias.empty(), options),
                             op.renormalize ? "" : ", not renormalised", ": ", result.message());
    }
    errors += concat(" ", tokens, ": ", relative_error(actual, expected.first_rows(tokens)), ";");
  }
  EXPECT_TRUE(errors.empty()) << first_failure << "  errors at the token counts that fail:" << errors;
}

}  // namespace nybble::test
