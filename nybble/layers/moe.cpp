#include "nybble/layers/moe.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "nybble/layers/with_activations.h"

namespace nybble {
namespace {

void check_expert_map(const std::vector<int32_t>& map, int64_t held) {
  std::vector<bool> taken(held);
  for (const int32_t local : map) {
    if (local == -1) continue;
    require(local >= 0 && local < held, "moe: expert_map holds ", local,
            ", which is neither -1 nor one of the ", held, " routed experts in the weights");
    require(!taken[local], "moe: expert_map holds ", local, " twice");
    taken[local] = true;
  }
}

MoeOp make_op(const WeightStack& gate_up, const WeightStack& down, const MoeSettings& settings) {
  const MoeOp op = settings.op(gate_up.shape(settings.activations), down.shape(settings.activations));
  op.validate_settings();
  check_expert_map(settings.expert_map, op.routed_experts());
  const std::vector<float>& bias = settings.selection_bias;
  require(bias.empty() || std::ssize(bias) == op.router_experts(), "moe: selection_bias must have ",
          op.router_experts(), " values, not ", bias.size());
  require(std::ranges::none_of(bias, [](float value) { return std::isnan(value); }),
          "moe: selection_bias holds NaN");
  return op;
}

}  // namespace

MoeOp MoeSettings::op(WeightShape gate_up, WeightShape down) const {
  gate_up.activations = down.activations = activations;
  return {gate_up,      down, top_k, renormalize, activation, score, routing_scale, std::ssize(expert_map),
          shared_expert};
}

Moe::Moe(WeightStack gate_up, WeightStack down, const MoeSettings& settings, const DeviceDescription& device,
         const PlanOptions& options)
    : gate_up_(std::move(gate_up)),
      down_(std::move(down)),
      selection_bias_(settings.selection_bias),
      expert_map_(settings.expert_map),
      operation_(
          with_activations(make_op(gate_up_, down_, settings), as_taken_by(device, settings.activations)),
          device, options),
      arena_bytes_(gate_up_.arena_bytes(device.backend, op().activations()) +
                   down_.arena_bytes(device.backend, op().activations()) +
                   Arena::stored_footprint<float>(selection_bias_) +
                   Arena::stored_footprint<int32_t>(expert_map_)) {}

void Moe::load(Arena& arena, const PackObserver& observer) {
  stored_selection_bias_ = arena.store<float>(selection_bias_);
  stored_expert_map_ = arena.store<int32_t>(expert_map_);
  packed_gate_up_ = std::exchange(gate_up_, {}).pack(arena, observer, op().gate_up.activations);
  packed_down_ = std::exchange(down_, {}).pack(arena, observer, op().down.activations);
}

void Moe::run(const MatrixView& input, const MatrixView& router_logits, const MatrixView& output,
              const LaunchContext& context) const {
  launch(input, {router_logits}, output, context);
}

void Moe::run_experts(const MatrixView& input, const int32_t* expert_ids, const MatrixView& expert_weights,
                      const MatrixView& output, const LaunchContext& context) const {
  launch(input, {.values = expert_weights, .chosen_by_caller = true, .expert_ids = expert_ids}, output,
         context);
}

void Moe::launch(const MatrixView& input, RouterInput router, const MatrixView& output,
                 const LaunchContext& context) const {
  router.selection_bias = stored_selection_bias_;
  router.expert_map = stored_expert_map_;
  operation_.run({input, router, packed_gate_up_, packed_down_, output}, context);
}

}  // namespace nybble
