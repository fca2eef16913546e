#pragma once

#include "nybble/layers/operation.h"
#include "nybble/layers/weight_stack.h"

namespace nybble {

// A dense projection. Construct it to plan, which needs no device; then load it, and run it.
class Linear {
 public:
  Linear(WeightStack weights, const DeviceDescription& device, const PlanOptions& options,
         GatedActivation activation = {}, Activations activations = Activations::kAsGiven,
         std::optional<AddNormOp> norm = {});

  [[nodiscard]] int64_t arena_bytes() const { return arena_bytes_; }
  void load(Arena& arena, const PackObserver& observer = {});
  // In place of load(): uses weights that are already on the device, as a tied output head does.
  void share(const PackedWeight& packed) { packed_ = packed; }

  // input [tokens, columns] → output [tokens, outputs]
  void run(const MatrixView& input, const MatrixView& output, const LaunchContext& context) const;
  // For a layer that was given a norm. It writes the norm's output, which is the product's input.
  void run_after_norm(const AddNormOp::Arguments& norm, const MatrixView& output,
                      const LaunchContext& context) const;

  [[nodiscard]] const LinearOp& op() const { return operation_.op(); }
  [[nodiscard]] const OperationPlan& plan() const { return operation_.plan(); }
  // For exactly this many tokens; the plan's figure serves every count.
  [[nodiscard]] int64_t workspace_bytes(int64_t tokens, const DeviceDescription& device) const {
    return operation_.workspace_bytes(tokens, device);
  }

 private:
  WeightStack weights_;
  Operation<LinearOp> operation_;
  int64_t arena_bytes_;
  PackedWeight packed_;
};

}  // namespace nybble
