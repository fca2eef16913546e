#include "nybble/layers/linear.h"

#include <utility>

namespace nybble {
namespace {

LinearOp checked(const LinearOp& op) {
  op.validate_settings();
  return op;
}

}  // namespace

Linear::Linear(WeightStack weights, const DeviceDescription& device, const PlanOptions& options,
               GatedActivation activation, Activations activations)
    : weights_(std::move(weights)),
      operation_(checked({weights_.shape(activations), activation}), device, options),
      arena_bytes_(weights_.arena_bytes(device.backend)) {}

void Linear::load(Arena& arena, const PackObserver& observer) {
  packed_ = std::exchange(weights_, {}).pack(arena, observer, op().weight.activations);
}

void Linear::run(const MatrixView& input, const MatrixView& output, const LaunchContext& context) const {
  operation_.run({input, packed_, output}, context);
}

}  // namespace nybble
