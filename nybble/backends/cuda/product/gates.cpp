#include "nybble/backends/cuda/product/gates.h"

#include "nybble/backends/cuda/weights/layout.h"
#include "nybble/formats/fp8_activations.h"

namespace nybble::cuda {
namespace {

using enum ProductKind;

// What a kind of product needs its weights to be packed for, if it quantises.
Activations activations_of(ProductKind kind) {
  if (kind == kPipelinedFp8 || kind == kTiledFp8) return Activations::kFp8;
  if (kind == kNative) return Activations::kNativeFp4;
  return kind == kTcgen05 ? Activations::kNativeFp4Rows : Activations::kAsGiven;
}

std::string_view precision_of(const WeightShape& shape, ProductKind kind, const DeviceDescription& device) {
  if (kind == kTiledFp8) return "fp8 x fp8 (E4M3 activations), float32 sums of 64-column blocks";
  if (kind == kPipelinedFp8) {
    return is_fp4(shape.format) ? "fp8 x fp8 (E4M3 activations, exact weights), sums of about 14 bits"
                                : "fp8 x fp8 (E4M3 activations), float32 sums of 14-bit blocks";
  }
  if (is_native_fp4(activations_of(kind))) {
    return shape.format == WeightFormat::kNvfp4 ? "nvfp4 x nvfp4, float32 sums"
                                                : "mxfp4 x mxfp8, float32 sums";
  }
  return device.has(Feature::kBFloat16Mma) ? "bf16 x bf16, float32 sums"
                                           : "bf16 x bf16 without tensor cores (slow), float32 sums";
}

// Where no token count would get the products that were asked for, every kernel says so: the option is
// refused and not dropped.
void assess_request(const WeightShape& shape, const DeviceDescription& device, Assessment& assessment) {
  const auto needs = [&](Feature feature, std::string_view asker, std::string_view owners) {
    if (device.has(feature)) return;
    if (device.could_have(feature))
      return assessment.reject_unless(false, asker, " need ", device.describe_missing(feature));
    assessment.reject_unless(false, asker, " need the tensor cores of ", owners, ", which ", device.name,
                             " lacks");
  };
  if (shape.activations == Activations::kFp8) {
    const Feature own = device.could_have(Feature::kWarpgroupMma) ? Feature::kWarpgroupMma : Feature::kFp8Mma;
    needs(own, "FP8 activations", "Ada, Hopper or sm_120");
    assessment.reject_unless(
        device.has(own) || !device.has(Feature::kTensorMemoryMma),
        "on this GPU, only FP4 weights take quantised activations: see --activations fp4");
    assessment.reject_unless(shape.columns % kFp8ColumnMultiple == 0, "FP8 activations need a multiple of ",
                             kFp8ColumnMultiple, " input columns, not ", shape.columns);
  } else if (is_native_fp4(shape.activations)) {
    // A request for FP8 also ends here, with MXFP4 weights.
    needs(has_plain_rows(shape) ? Feature::kTensorMemoryMma : Feature::kBlockScaledMma,
          shape.format == WeightFormat::kMxfp4 ? "FP4 activations and MXFP8 activations" : "FP4 activations",
          "Blackwell");
  }
}

}  // namespace

void assess_product(const WeightShape& shape, ProductKind kind, const DeviceDescription& device,
                    Assessment& assessment) {
  const Activations own = activations_of(kind);
  assessment.precision = precision_of(shape, kind, device);
  assessment.quantizes_activations = own != Activations::kAsGiven;
  assess_request(shape, device, assessment);
  assessment.reject_unless(shape.columns % 8 == 0, "needs a multiple of 8 input columns, not ",
                           shape.columns);
  if (is_native_fp4(shape.activations)) {
    assessment.reject_unless(kind != kPipelined && (kind != kTiled || has_plain_rows(shape)),
                             "does not read weights that are packed for native FP4");
    assessment.reject_unless(!is_native_fp4(own) || own == shape.activations,
                             "does not read weights that are packed for another GPU's native FP4");
  } else {
    assessment.reject_unless(!is_native_fp4(own), "runs only with --activations fp4");
  }
  assessment.reject_unless(own != Activations::kFp8 || shape.activations == own,
                           "runs only with --activations fp8");
  assessment.reject_unless(!is_native_fp4(own) || is_fp4(shape.format), "takes nvfp4 or mxfp4 weights");
}

}  // namespace nybble::cuda
