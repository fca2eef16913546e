#include "nybble/formats/weight_format.h"

#include "nybble/core/error.h"

namespace nybble {

std::string_view name_of(WeightFormat format) {
  switch (format) {
    case WeightFormat::kNvfp4:
      return "nvfp4";
    case WeightFormat::kMxfp4:
      return "mxfp4";
    case WeightFormat::kBFloat16:
      return "bf16";
    case WeightFormat::kFloat16:
      return "fp16";
    case WeightFormat::kFloat32:
      return "fp32";
    case WeightFormat::kFp8:
      return "fp8";
  }
  return "unknown";
}

WeightFormat parse_fp4_format(std::string_view name, std::string_view option) {
  for (const WeightFormat format : {WeightFormat::kNvfp4, WeightFormat::kMxfp4}) {
    if (name == name_of(format)) return format;
  }
  fail(option, " must be nvfp4 or mxfp4, not '", name, "'");
}

WeightFormat parse_quantized_format(std::string_view name, std::string_view option) {
  for (const WeightFormat format : {WeightFormat::kNvfp4, WeightFormat::kMxfp4, WeightFormat::kFp8}) {
    if (name == name_of(format)) return format;
  }
  fail(option, " must be nvfp4, mxfp4 or fp8, not '", name, "'");
}

}  // namespace nybble
