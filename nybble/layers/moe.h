#pragma once

#include "nybble/layers/operation.h"
#include "nybble/layers/weight_stack.h"

namespace nybble {

struct MoeSettings {
  int top_k = 1;
  bool renormalize = true;
  GatedActivation activation = {};
};

// A mixture-of-experts layer. Construct it to plan, which needs no device; then load it, and run it.
class Moe {
 public:
  // gate_up is [experts, 2 * width, hidden] and gated; down is [experts, hidden, width].
  Moe(WeightStack gate_up, WeightStack down, const MoeSettings& settings, const DeviceDescription& device,
      const PlanOptions& options);

  [[nodiscard]] int64_t arena_bytes() const { return arena_bytes_; }
  void load(Arena& arena, const PackObserver& observer = {});

  // input [tokens, hidden] and float32 router_logits [tokens, experts] → output [tokens, hidden]
  void run(const MatrixView& input, const MatrixView& router_logits, const MatrixView& output,
           const LaunchContext& context) const;

  [[nodiscard]] const MoeOp& op() const { return operation_.op(); }
  [[nodiscard]] const OperationPlan& plan() const { return operation_.plan(); }

 private:
  WeightStack gate_up_;
  WeightStack down_;
  Operation<MoeOp> operation_;
  int64_t arena_bytes_;
  PackedWeight packed_gate_up_;
  PackedWeight packed_down_;
};

}  // namespace nybble
