#pragma once

#include <vector>

#include "nybble/layers/operation.h"
#include "nybble/layers/weight_stack.h"

namespace nybble {

// MoeOp explains those that it shares.
struct MoeSettings {
  int top_k = 1;
  bool renormalize = true;
  GatedActivation activation = {};
  RouterScore score = RouterScore::kSoftmax;
  float routing_scale = 1;
  // [router experts], or empty. Added to sigmoid or square-root-softplus scores, for choosing only.
  std::vector<float> selection_bias = {};
  // [router experts]: each one's index in the stacks, or -1 if it is held elsewhere. Empty if all are here.
  std::vector<int32_t> expert_map = {};
  // The stacks' last expert is shared. Of a layer's parts, only one should hold it.
  bool shared_expert = false;
  // Lets kernels quantise activations, which is faster for many tokens and less exact. kFp8 needs Ada,
  // Hopper or sm_120, and kNativeFp4 a Blackwell GPU.
  Activations activations = Activations::kAsGiven;

  // The operation on weights of these shapes, unchecked.
  [[nodiscard]] MoeOp op(WeightShape gate_up, WeightShape down) const;
};

// A mixture-of-experts layer. Construct it to plan, which needs no device; then load it, and run it.
class Moe {
 public:
  // gate_up is [experts, 2 * width, hidden] and gated; down is [experts, hidden, width].
  Moe(WeightStack gate_up, WeightStack down, const MoeSettings& settings, const DeviceDescription& device,
      const PlanOptions& options);

  [[nodiscard]] int64_t arena_bytes() const { return arena_bytes_; }
  void load(Arena& arena, const PackObserver& observer = {});

  // input [tokens, hidden] and float32 router_logits [tokens, router experts] → output [tokens, hidden]
  void run(const MatrixView& input, const MatrixView& router_logits, const MatrixView& output,
           const LaunchContext& context) const;

  // The same with the caller's routing: dense expert_ids and float32 expert_weights, both [tokens, top_k].
  // Ids are the router's, before the expert map. One out of range, such as -1, adds nothing.
  void run_experts(const MatrixView& input, const int32_t* expert_ids, const MatrixView& expert_weights,
                   const MatrixView& output, const LaunchContext& context) const;

  [[nodiscard]] const MoeOp& op() const { return operation_.op(); }
  [[nodiscard]] const OperationPlan& plan() const { return operation_.plan(); }
  // For exactly this many tokens; the plan's figure serves every count.
  [[nodiscard]] int64_t workspace_bytes(int64_t tokens, const DeviceDescription& device) const {
    return operation_.workspace_bytes(tokens, device);
  }

 private:
  void launch(const MatrixView& input, RouterInput router, const MatrixView& output,
              const LaunchContext& context) const;

  WeightStack gate_up_;
  WeightStack down_;
  std::vector<float> selection_bias_;
  std::vector<int32_t> expert_map_;
  Operation<MoeOp> operation_;
  int64_t arena_bytes_;
  PackedWeight packed_gate_up_;
  PackedWeight packed_down_;
  const float* stored_selection_bias_ = nullptr;
  const int32_t* stored_expert_map_ = nullptr;
};

}  // namespace nybble
