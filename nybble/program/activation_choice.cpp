#include "nybble/program/activation_choice.h"

#include <algorithm>

#include "nybble/layers/operation.h"
#include "nybble/layers/with_activations.h"

namespace nybble {
namespace {

using enum Activations;

// Such a GPU serves a request for FP8 with its products for MXFP4. Where only the build lacks them, this
// leads to the refusal that has the remedy.
bool has_native_fp4(const DeviceDescription& device) {
  return device.could_have(Feature::kBlockScaledMma) || device.could_have(Feature::kTensorMemoryMma);
}

// What the request means for one weight, before the device has its say.
Activations for_weight(ActivationRequest request, WeightFormat format, bool of_experts, bool calibrated,
                       const DeviceDescription& device) {
  const Activations native = as_taken_by(device, kNativeFp4);
  const Activations own = is_fp4(format) ? native : format == WeightFormat::kFp8 ? kFp8 : kAsGiven;
  switch (request) {
    case ActivationRequest::kAuto:
      return calibrated ? own : kAsGiven;
    case ActivationRequest::kUnchanged:
      return kAsGiven;
    case ActivationRequest::kFp8:
      if (fp8_activations_for(format, device) == native) return native;
      return own == kFp8 || (format == WeightFormat::kMxfp4 && of_experts) ? kFp8 : kAsGiven;
    case ActivationRequest::kFp4:
      // NVFP4 activations need a global scale from calibration, and MXFP8 ones have none.
      return own == native && (calibrated || format == WeightFormat::kMxfp4) ? native : kAsGiven;
  }
  return kAsGiven;
}

bool asks_to_quantize(ActivationRequest request) {
  return request == ActivationRequest::kFp8 || request == ActivationRequest::kFp4;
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

// Asking the planner takes in every gate, any kernel that the user chose, and any that failed its check.
template <class Op>
bool plan_quantizes(const Op& op, const DeviceDescription& device, const PlanOptions& options) {
  try {
    return std::ranges::any_of(
        Operation<Op>(op, device, options).plan().ranges,
        [](const TokenRangePlan& range) { return range.chosen().assessment.quantizes_activations; });
  } catch (const Error&) {
    return false;
  }
}

}  // namespace

Activations fp8_activations_for(WeightFormat format, const DeviceDescription& device) {
  return format == WeightFormat::kMxfp4 && has_native_fp4(device) ? as_taken_by(device, kNativeFp4) : kFp8;
}

template <class Op>
bool ActivationChooser::would_quantize(const Op& op, const DeviceDescription& device,
                                       const PlanOptions& options) {
  const Question question{op, options.max_tokens};
  const auto known = std::ranges::find(answers_, question, &std::pair<Question, bool>::first);
  if (known != answers_.end()) return known->second;
  return answers_.emplace_back(question, plan_quantizes(op, device, options)).second;
}

template <class Op>
ActivationChoice ActivationChooser::pass_over(const Op& op, std::string why) {
  if (passed_over_.empty()) passed_over_ = concat(Op::kName, " (", op.describe(), "), because ", why);
  return {kAsGiven, std::move(why)};
}

template <class Op>
ActivationChoice ActivationChooser::choose_for(const Op& op, WeightFormat format,
                                               const Calibration& calibration,
                                               const DeviceDescription& device, const PlanOptions& options) {
  if (!is_quantized(format)) return {};
  const Activations wanted =
      for_weight(request_, format, std::is_same_v<Op, MoeOp>, calibration.intended, device);
  if (wanted == kAsGiven) {
    const std::string why = why_unwanted(request_, format);
    return asks_to_quantize(request_) ? pass_over(op, why) : ActivationChoice{kAsGiven, why};
  }
  // FP8 attention must not keep the request from MXFP4 experts, which such a GPU can serve.
  if (request_ == ActivationRequest::kFp8 && format == WeightFormat::kFp8 && has_native_fp4(device) &&
      !device.has(Feature::kFp8Mma)) {
    return pass_over(op, "fp8 weights need " + device.describe_missing(Feature::kFp8Mma));
  }
  const Op quantized = with_activations(op, wanted);
  if (request_ == ActivationRequest::kAuto) {
    if (device.backend != Backend::kCuda || !would_quantize(quantized, device, options)) return {};
    if (!calibration.lacking_tensor.empty())
      return pass_over(op, calibration.lacking_tensor + " has no usable input scale");
  } else if (const auto chosen = options.kernels.find(Op::kName); chosen != options.kernels.end()) {
    const auto kernels = catalogue().kernels<Op>();
    const auto kernel = std::ranges::find(kernels, chosen->second, &Kernel<Op>::name);
    if (kernel != kernels.end() && !kernel->assess(quantized, 1, device).quantizes_activations) {
      return pass_over(op, concat("the user chose ", chosen->second, ", which does not quantise them"));
    }
  }
  quantizes_any_ = true;
  return {wanted};
}

ActivationChoice ActivationChooser::choose(const LinearOp& op, const Calibration& calibration,
                                           const DeviceDescription& device, const PlanOptions& options) {
  return choose_for(LinearOp{op.weight}, op.weight.format, calibration, device,
                    options);  // whatever is fused in
}

ActivationChoice ActivationChooser::choose(const MoeOp& op, const Calibration& calibration,
                                           const DeviceDescription& device, const PlanOptions& options) {
  if (op.gate_up.format == op.down.format)
    return choose_for(op, op.gate_up.format, calibration, device, options);
  return asks_to_quantize(request_) ? pass_over(op, "its gate, up and down weights differ in format")
                                    : ActivationChoice{};
}

void ActivationChooser::require_request_met() const {
  if (quantizes_any_ || !asks_to_quantize(request_)) return;
  fail(request_ == ActivationRequest::kFp8
           ? "FP8 activations need fp8 weights or mxfp4 experts"
           : "FP4 activations need mxfp4 weights, or nvfp4 weights that were calibrated for them",
       ", and no layer can take them", passed_over_.empty() ? "" : ": not ", passed_over_);
}

std::string ActivationChooser::warning() const {
  return passed_over_.empty() ? "" : "activations stay in 16 bits for some layers, such as " + passed_over_;
}

}  // namespace nybble
