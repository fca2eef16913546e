#include "nybble/layers/moe.h"

#include <utility>

namespace nybble {

Moe::Moe(WeightStack gate_up, WeightStack down, const MoeSettings& settings, const DeviceDescription& device,
         const PlanOptions& options)
    : gate_up_(std::move(gate_up)),
      down_(std::move(down)),
      operation_(
          MoeOp{gate_up_.shape(), down_.shape(), settings.top_k, settings.renormalize, settings.activation},
          device, options),
      arena_bytes_(gate_up_.arena_bytes(device.backend) + down_.arena_bytes(device.backend)) {}

void Moe::load(Arena& arena, const PackObserver& observer) {
  packed_gate_up_ = std::exchange(gate_up_, {}).pack(arena, observer);
  packed_down_ = std::exchange(down_, {}).pack(arena, observer);
}

void Moe::run(const MatrixView& input, const MatrixView& router_logits, const MatrixView& output,
              const LaunchContext& context) const {
  operation_.run({input, router_logits, packed_gate_up_, packed_down_, output}, context);
}

}  // namespace nybble
