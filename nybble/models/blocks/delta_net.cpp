#include "nybble/models/blocks/delta_net.h"

#include <cmath>

#include "nybble/models/blocks/cuts.h"
#include "nybble/models/blocks/delta_rule.h"
#include "nybble/program/products.h"

namespace nybble {
namespace {

// The rank's key heads, each with its value heads, among all of the layer's.
struct OwnHeads {
  DeltaHeads all;
  Slice keys;

  [[nodiscard]] Slice values() const { return keys * all.group(); }
  [[nodiscard]] Slice value_columns() const { return values() * all.value_dimension; }
  // Of a list of `size` that has an equal run for each key head.
  [[nodiscard]] Slice of(int64_t size) const { return keys * (size / all.key_heads); }
  // Of the convolution's channels, which are all q, k and then v, with `size` values for each.
  [[nodiscard]] std::vector<Slice> channels(int64_t size) const {
    const Slice queries = keys * all.key_dimension;
    return {queries * size, (queries + all.key_width()) * size,
            (value_columns() + int64_t{2} * all.key_width()) * size};
  }
  [[nodiscard]] DeltaHeads heads() const {
    DeltaHeads own = all;
    own.key_heads = static_cast<int>(keys.count);
    own.value_heads = static_cast<int>(values().count);
    return own;
  }
};

// [tokens, projected_width]
Value project(const Scope& module, Value input, const OwnHeads& own) {
  Program& program = module.program();
  const DeltaHeads& all = own.all;
  const Value projected = program.add_value(own.heads().projected_width());
  int64_t column = 0;
  const auto record = [&](std::string_view name, int rows, const std::vector<Slice>& kept) {
    const WeightId weight =
        module.projections(WeightKind::kAttention, {name}, rows, input.columns, MatrixRole::kReadsResidual);
    const Value output = projected.slice(column, own.of(rows).count);
    program.body.push_back(product("delta_input", input, keep_rows(module, weight, kept), output));
    column += output.columns;
  };
  if (all.by_key_head) {
    const int rows = all.channels() + all.value_width();
    record("in_proj_qkvz", rows, {own.of(rows)});
  } else {
    record("in_proj_qkv", all.channels(), own.channels(1));
    record("in_proj_z", all.value_width(), {own.value_columns()});
  }

  // Like a router, b and a have few rows and much effect, so no option quantises them. They are one weight
  // because a's columns alone need not start on the boundary that a GPU writes to.
  const auto gates_from = [&](std::initializer_list<std::string_view> names, int rows) {
    return keep_rows(module,
                     module.projections(WeightKind::kRouter, names, rows, input.columns, MatrixRole::kRouter),
                     {own.of(rows)});
  };
  const WeightId gates = all.by_key_head ? gates_from({"in_proj_ba"}, 2 * all.value_heads)
                                         : gates_from({"in_proj_b", "in_proj_a"}, all.value_heads);
  program.body.push_back(
      product("delta_gates", input, gates, projected.slice(column, 2 * own.values().count)));
  return projected;
}

DeltaRuleVectors take_vectors(const Scope& module, const OwnHeads& own) {
  const DeltaHeads& heads = own.all;
  const auto take = [&](std::string_view name, const TensorShape& shape, VectorRole role) {
    return module.source().vector((module / name).name(), shape, role);
  };
  std::vector<float> rates = take("A_log", {heads.value_heads}, VectorRole::kLogDecayRate);
  for (float& rate : rates) {
    require(std::isfinite(std::exp(rate)), module.name(), ".A_log holds ", rate,
            ", whose exponential is not a finite number");
    rate = std::exp(rate);
  }
  const auto add = [&](const std::vector<float>& values, const std::vector<Slice>& kept) {
    return module.program().add_vector(keep_values(values, kept));
  };
  return {add(take("conv1d.weight", {heads.channels(), 1, kConvolutionTaps}, VectorRole::kConvolution),
              own.channels(kConvolutionTaps)),
          add(rates, {own.values()}),
          add(take("dt_bias", {heads.value_heads}, VectorRole::kTimeStepBias), {own.values()}),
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
  const OwnHeads own{settings.heads, own_share(module, "key heads", settings.heads.key_heads)};
  const Value projected = project(module, input, own);
  const Value mixed =
      apply_delta_rule(program, projected, own.heads(), settings.norm_epsilon, take_vectors(module, own));
  const WeightId weight = module.projections(WeightKind::kAttention, {"out_proj"}, input.columns,
                                             own.all.value_width(), MatrixRole::kWritesResidual);
  keep_columns(module, weight, own.value_columns());
  const Value update = program.add_value(input.columns);
  program.body.push_back(product("delta_output", mixed, weight, update));
  return sum_of_parts(module, update);
}

}  // namespace nybble
