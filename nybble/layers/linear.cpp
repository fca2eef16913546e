#include "nybble/layers/linear.h"

#include <utility>

namespace nybble {
namespace {

LinearOp checked(const LinearOp& op) {
  op.validate_settings();
  require(!op.norm || op.norm->hidden == op.weight.columns, "linear: the norm must be as wide as the input");
  return op;
}

}  // namespace

Linear::Linear(WeightStack weights, const DeviceDescription& device, const PlanOptions& options,
               GatedActivation activation, Activations activations, std::optional<AddNormOp> norm)
    : weights_(std::move(weights)),
      operation_(checked({weights_.shape(as_taken_by(device, activations)), activation, norm}), device,
                 options),
      arena_bytes_(weights_.arena_bytes(device.backend, op().weight.activations)) {}

void Linear::load(Arena& arena, const PackObserver& observer) {
  packed_ = std::exchange(weights_, {}).pack(arena, observer, op().weight.activations);
}

void Linear::run(const MatrixView& input, const MatrixView& output, const LaunchContext& context) const {
  operation_.run({input, packed_, output}, context);
}

void Linear::run_after_norm(const AddNormOp::Arguments& norm, const MatrixView& output,
                            const LaunchContext& context) const {
  require(op().norm.has_value(), "linear: this layer was made without a norm");
  operation_.run({norm.output, packed_, output, norm}, context);
}

}  // namespace nybble
