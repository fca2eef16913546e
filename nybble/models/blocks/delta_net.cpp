#include "nybble/models/blocks/delta_net.h"

#include <cmath>

#include "nybble/models/blocks/delta_rule.h"
#include "nybble/program/products.h"

namespace nybble {
namespace {

// [tokens, projected_width]
Value project(const Scope& module, Value input, const DeltaHeads& heads) {
  Program& program = module.program();
  const Value projected = program.add_value(heads.projected_width());
  int64_t column = 0;
  const auto record = [&](std::string_view name, int rows) {
    const WeightId weight =
        module.projections(WeightKind::kAttention, {name}, rows, input.columns, MatrixRole::kReadsResidual);
    program.body.push_back(product("delta_input", input, weight, projected.slice(column, rows)));
    column += rows;
  };
  if (heads.by_key_head) {
    record("in_proj_qkvz", heads.channels() + heads.value_width());
  } else {
    record("in_proj_qkv", heads.channels());
    record("in_proj_z", heads.value_width());
  }

  // Like a router, b and a have few rows and much effect, so no option quantises them. They are one weight
  // because a's columns alone need not start on the boundary that a GPU writes to.
  const auto gates_from = [&](std::initializer_list<std::string_view> names, int rows) {
    return module.projections(WeightKind::kRouter, names, rows, input.columns, MatrixRole::kRouter);
  };
  const int gate_columns = 2 * heads.value_heads;
  const WeightId gates = heads.by_key_head ? gates_from({"in_proj_ba"}, gate_columns)
                                           : gates_from({"in_proj_b", "in_proj_a"}, heads.value_heads);
  program.body.push_back(product("delta_gates", input, gates, projected.slice(column, gate_columns)));
  return projected;
}

DeltaRuleVectors take_vectors(const Scope& module, const DeltaHeads& heads) {
  const auto take = [&](std::string_view name, const TensorShape& shape, VectorRole role) {
    return module.source().vector((module / name).name(), shape, role);
  };
  std::vector<float> rates = take("A_log", {heads.value_heads}, VectorRole::kLogDecayRate);
  for (float& rate : rates) {
    require(std::isfinite(std::exp(rate)), module.name(), ".A_log holds ", rate,
            ", whose exponential is not a finite number");
    rate = std::exp(rate);
  }
  Program& program = module.program();
  return {program.add_vector(
              take("conv1d.weight", {heads.channels(), 1, kConvolutionTaps}, VectorRole::kConvolution)),
          program.add_vector(std::move(rates)),
          program.add_vector(take("dt_bias", {heads.value_heads}, VectorRole::kTimeStepBias)),
          // Even where the model's other norms multiply by 1 + w.
          (module / "norm").with_norm_offset(0).norm(heads.value_dimension)};
}

}  // namespace

DeltaNetSettings read_delta_net(const Json& config, const DecoderSettings& decoder) {
  const auto size = [&](std::string_view key, int fallback, int64_t greatest) {
    return static_cast<int>(config[key].integer_or(fallback, 1, greatest));
  };
  const DeltaHeads heads{size("linear_num_key_heads", 16, kMaxHeads),
                         size("linear_num_value_heads", 32, kMaxHeads),
                         size("linear_key_head_dim", 128, kMaxHeadDimension),
                         size("linear_value_head_dim", 128, kMaxHeadDimension)};
  if (heads.value_heads % heads.key_heads != 0) {
    config["linear_num_key_heads"].refuse("is ", heads.key_heads, ", which does not divide the ",
                                          heads.value_heads, " value heads");
  }
  config["linear_conv_kernel_dim"].require_integer_or_missing(kConvolutionTaps);
  const std::string gate = config["output_gate_type"].text_or("silu");
  if (gate != "silu" && gate != "swish") config["output_gate_type"].refuse_unsupported("silu");
  return {heads, decoder.norm_epsilon};
}

Value gated_delta_net(const Scope& module, Value input, const DeltaNetSettings& settings) {
  Program& program = module.program();
  const Value projected = project(module, input, settings.heads);
  const Value mixed = apply_delta_rule(program, projected, settings.heads, settings.norm_epsilon,
                                       take_vectors(module, settings.heads));
  const WeightId weight = module.projections(WeightKind::kAttention, {"out_proj"}, input.columns,
                                             mixed.columns, MatrixRole::kWritesResidual);
  const Value update = program.add_value(input.columns);
  program.body.push_back(product("delta_output", mixed, weight, update));
  return update;
}

}  // namespace nybble
