#include "nybble/layers/linear.h"

#include <utility>

namespace nybble {

Linear::Linear(WeightStack weights, const DeviceDescription& device, const PlanOptions& options,
               GatedActivation activation)
    : weights_(std::move(weights)),
      operation_(LinearOp{weights_.shape(), activation}, device, options),
      arena_bytes_(weights_.arena_bytes(device.backend)) {}

void Linear::load(Arena& arena, const PackObserver& observer) {
  packed_ = std::exchange(weights_, {}).pack(arena, observer);
}

void Linear::run(const MatrixView& input, const MatrixView& output, const LaunchContext& context) const {
  operation_.run({input, packed_, output}, context);
}

}  // namespace nybble
