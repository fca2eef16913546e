#include "nybble/models/activation_choice.h"

#include <algorithm>

#include "nybble/layers/operation.h"
#include "nybble/layers/with_activations.h"

namespace nybble {
namespace {

using enum Activations;

// What the request means for one weight, before the device has its say.
Activations for_weight(ActivationRequest request, WeightFormat format, bool of_experts, bool calibrated,
                       const DeviceDescription& device) {
  const Activations own = is_fp4(format) ? kNativeFp4 : format == WeightFormat::kFp8 ? kFp8 : kAsGiven;
  switch (request) {
    case ActivationRequest::kAuto:
      return calibrated ? own : kAsGiven;
    case ActivationRequest::kUnchanged:
      return kAsGiven;
    case ActivationRequest::kFp8:
      // The activations of native MXFP4 products are FP8 too.
      if (format == WeightFormat::kMxfp4 && device.has(Feature::kBlockScaledMma)) return kNativeFp4;
      return own == kFp8 || (format == WeightFormat::kMxfp4 && of_experts) ? kFp8 : kAsGiven;
    case ActivationRequest::kFp4:
      // NVFP4 activations need a global scale from calibration, and MXFP8 ones have none.
      return own == kNativeFp4 && (calibrated || format == WeightFormat::kMxfp4) ? kNativeFp4 : kAsGiven;
  }
  return kAsGiven;
}

std::string why_unwanted(ActivationRequest request, WeightFormat format) {
  if (request == ActivationRequest::kUnchanged) return "the user chose bf16 activations";
  if (request == ActivationRequest::kFp8)
    return concat("the user chose fp8 activations, which this ", name_of(format), " layer cannot take");
  if (request == ActivationRequest::kFp4 && format == WeightFormat::kFp8)
    return "the user chose fp4 activations, which this fp8 layer cannot take";
  return concat("the checkpoint has no calibration for this layer's input",
                format == WeightFormat::kNvfp4 ? "" : "; --activations can ask to quantise it all the same");
}

// Whether the plan would quantise at some token count. Asking the planner takes in every gate, any kernel
// that the user chose, and any that failed its check.
template <class Op>
bool would_quantize(const Op& op, const DeviceDescription& device, const PlanOptions& options) {
  try {
    return std::ranges::any_of(
        Operation<Op>(op, device, options).plan().ranges,
        [](const TokenRangePlan& range) { return range.chosen().assessment.quantizes_activations; });
  } catch (const Error&) {
    return false;
  }
}

}  // namespace

template <class Op>
ActivationChoice ActivationChooser::choose_for(const Op& op, WeightFormat format,
                                               const Calibration& calibration,
                                               const DeviceDescription& device, const PlanOptions& options) {
  if (!is_quantized(format)) return {};
  const Activations wanted =
      for_weight(request_, format, std::is_same_v<Op, MoeOp>, calibration.intended, device);
  if (wanted == kAsGiven) return {kAsGiven, why_unwanted(request_, format)};
  if (request_ == ActivationRequest::kAuto) {
    if (device.backend != Backend::kCuda || !would_quantize(with_activations(op, wanted), device, options))
      return {};
    if (!calibration.lacking_tensor.empty()) {
      if (costly_tensor_.empty()) costly_tensor_ = calibration.lacking_tensor;
      return {kAsGiven, calibration.lacking_tensor + " has no usable input scale"};
    }
  }
  quantizes_any_ = true;
  return {wanted};
}

ActivationChoice ActivationChooser::choose(const LinearOp& op, const Calibration& calibration,
                                           const DeviceDescription& device, const PlanOptions& options) {
  return choose_for(op, op.weight.format, calibration, device, options);
}

ActivationChoice ActivationChooser::choose(const MoeOp& op, const Calibration& calibration,
                                           const DeviceDescription& device, const PlanOptions& options) {
  if (op.gate_up.format != op.down.format)
    return {kAsGiven, "the gate, up and down weights differ in format"};
  return choose_for(op, op.gate_up.format, calibration, device, options);
}

void ActivationChooser::require_request_met() const {
  require(quantizes_any_ || request_ != ActivationRequest::kFp8,
          "FP8 activations need fp8 weights or mxfp4 experts, and this model has neither");
  require(
      quantizes_any_ || request_ != ActivationRequest::kFp4,
      "FP4 activations need mxfp4 weights, or nvfp4 weights that were calibrated for them, and this model ",
      "has neither");
}

}  // namespace nybble
