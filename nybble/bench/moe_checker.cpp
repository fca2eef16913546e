#include "nybble/bench/moe_checker.h"

#include "nybble/bench/timing.h"
#include "nybble/bench/workspace.h"
#include "nybble/layers/with_activations.h"
#include "nybble/verify/device_matrix.h"

namespace nybble::bench {

MoeChecker::MoeChecker(const MoeOp& op, bool bias)
    : device_(open_device("reference")), op_(op), weights_(*device_, op, bias, 1) {}

MoeChecker::Expected MoeChecker::expected(std::span<const float> input,
                                          std::span<const float> router_logits) {
  return {run(Activations::kAsGiven, input, router_logits), op_.activations() != Activations::kAsGiven
                                                                ? run(op_.activations(), input, router_logits)
                                                                : std::vector<float>{}};
}

std::vector<float> MoeChecker::run(Activations activations, std::span<const float> input,
                                   std::span<const float> router_logits) {
  // The reference has one layout, so one copy of the weights serves both kinds of activations.
  const MoeOp op = with_activations(op_, activations);
  MoeWeightSet weights = weights_[0];
  weights.gate_up.shape = op.gate_up;
  weights.down.shape = op.down;
  const int64_t rows = std::ssize(input) / op.hidden();
  const ReadyOperation<MoeOp> operation(*device_, op, {.max_tokens = rows});

  DeviceMatrix inputs(*device_, DType::kFloat32, rows, op.hidden());
  DeviceMatrix logits(*device_, DType::kFloat32, rows, op.experts());
  const DeviceMatrix outputs(*device_, DType::kFloat32, rows, op.hidden());
  inputs.upload(input);
  logits.upload(router_logits);
  operation.run({inputs.view(), {logits.view()}, weights.gate_up, weights.down, outputs.view()});
  return outputs.download(sample_rows(rows));
}

}  // namespace nybble::bench
