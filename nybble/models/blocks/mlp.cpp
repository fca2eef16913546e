#include "nybble/models/blocks/blocks.h"
#include "nybble/ops/quantize.h"
#include "nybble/program/products.h"

namespace nybble {

Value gated_mlp(const Scope& module, Value input, const MlpSettings& settings) {
  Program& program = module.program();
  const int64_t width = settings.width;
  const WeightId gate_up =
      module.projections(WeightKind::kMlp, {settings.names.gate, settings.names.up}, width, input.columns,
                         MatrixRole::kReadsResidual, settings.biases);
  const WeightId down = module.projections(WeightKind::kMlp, {settings.names.down}, input.columns, width,
                                           MatrixRole::kWritesResidual, settings.biases);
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

}  // namespace nybble
