// Turns the user's one setting into each layer's Activations.
#pragma once

#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "nybble/ops/linear.h"
#include "nybble/ops/moe.h"
#include "nybble/plan/planner.h"

namespace nybble {

enum class ActivationRequest : uint8_t {
  kAuto,       // quantised where the checkpoint was calibrated for that, and the GPU is then faster
  kUnchanged,  // in the device's own type
  kFp8,        // wherever the weights' format allows it
  kFp4,        // likewise
};

// What FP8 activations mean for a quantised format: on Blackwell, those of MXFP4's native products.
Activations fp8_activations_for(WeightFormat format, const DeviceDescription& device);

// What a layer's checkpoint says of its input.
struct Calibration {
  bool intended = false;            // the config means it to be quantised
  std::string lacking_tensor = {};  // an NVFP4 weight that has no input scale
};

struct ActivationChoice {
  Activations activations = Activations::kAsGiven;
  std::string why_unquantized = {};  // for the plan; empty if the weights' format allows nothing else
};

// For the layers of one model, on one device and with one choice of kernels.
class ActivationChooser {
 public:
  explicit ActivationChooser(ActivationRequest request) : request_(request) {}

  // What the user asked for is returned even if the device or the tensors cannot do it, so that planning
  // refuses it with the reason.
  ActivationChoice choose(const LinearOp& op, const Calibration& calibration, const DeviceDescription& device,
                          const PlanOptions& options);
  ActivationChoice choose(const MoeOp& op, const Calibration& calibration, const DeviceDescription& device,
                          const PlanOptions& options);

  // Refuses a request that no layer could take.
  void require_request_met() const;
  // About the first quantised layer that stayed in 16 bits against the request or its checkpoint; or empty.
  [[nodiscard]] std::string warning() const;

 private:
  template <class Op>
  ActivationChoice choose_for(const Op& op, WeightFormat format, const Calibration& calibration,
                              const DeviceDescription& device, const PlanOptions& options);

  // Whether the plan would quantise at some token count. Layers that are alike are planned once.
  template <class Op>
  bool would_quantize(const Op& op, const DeviceDescription& device, const PlanOptions& options);

  template <class Op>
  ActivationChoice pass_over(const Op& op, std::string why);

  using Question = std::pair<std::variant<LinearOp, MoeOp>, int64_t>;  // and the most tokens

  ActivationRequest request_;
  std::vector<std::pair<Question, bool>> answers_;
  bool quantizes_any_ = false;
  std::string passed_over_;  // the first such layer, and why
};

}  // namespace nybble
