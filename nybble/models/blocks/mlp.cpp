#include "nybble/models/blocks/blocks.h"
#include "nybble/models/blocks/cuts.h"
#include "nybble/ops/quantize.h"
#include "nybble/program/products.h"

namespace nybble {
namespace {

struct MlpWeights {
  WeightId gate_up;
  WeightId down;
};

MlpWeights take_weights(const Scope& module, int64_t hidden, const MlpSettings& settings) {
  return {module.projections(WeightKind::kMlp, {settings.names.gate, settings.names.up}, settings.width,
                             hidden, MatrixRole::kReadsResidual, settings.biases),
          module.projections(WeightKind::kMlp, {settings.names.down}, hidden, settings.width,
                             MatrixRole::kWritesResidual, settings.biases)};
}

// `own` is a run of the MLP's width.
Value record_part(const Scope& module, Value input, const MlpSettings& settings, MlpWeights weights,
                  Slice own) {
  Program& program = module.program();
  const int64_t width = own.count;
  const WeightId gate_up = keep_rows(module, weights.gate_up, {own});
  const WeightId down = keep_columns(module, weights.down, own);
  const Value halves = program.add_value(2 * width);
  const Value activated = program.add_value(width);
  const Value update = program.add_value(input.columns);
  program.body.push_back(product("gate_up", input, gate_up, halves));
  program.body.emplace_back(
      "activation",
      Call<SiluAndMulOp>{[=, limit = settings.limit](const Target& target) {
                           return SiluAndMulOp{width, target.activation_dtype, limit};
                         },
                         [=](const SiluAndMulOp&, Frame& frame) {
                           return SiluAndMulOp::Arguments{frame.read(halves), frame.write(activated)};
                         }});
  program.body.push_back(product("down", activated, down, update));
  return update;
}

}  // namespace

Value gated_mlp(const Scope& module, Value input, const MlpSettings& settings) {
  const MlpWeights weights = take_weights(module, input.columns, settings);
  const Slice own = own_share(module, "columns", settings.width, column_unit(module, weights.down));
  return sum_of_parts(module, record_part(module, input, settings, weights, own));
}

std::optional<Value> part_of_gated_mlp(const Scope& module, Value input, const MlpSettings& settings) {
  const MlpWeights weights = take_weights(module, input.columns, settings);
  const Slice own = module.shard().share_of(settings.width, column_unit(module, weights.down));
  if (own.count == 0) return std::nullopt;
  return record_part(module, input, settings, weights, own);
}

}  // namespace nybble
