#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

#include "nybble/core/device_description.h"
#include "nybble/formats/weight_matrix.h"

namespace nybble {

// What a weight is packed to be multiplied by. Activations are quantised only at the token counts where the
// plan says so.
enum class Activations : uint8_t {
  kAsGiven,
  kFp8,            // by formats/fp8_activations.h: for FP8 weights, and for an MoE layer's MXFP4 experts
  kNativeFp4,      // by formats/native_activations.h: NVFP4 for NVFP4 weights, and MXFP8 for MXFP4
  kNativeFp4Rows,  // the same, on weights in the plain rows that tcgen05 reads
};

constexpr bool is_native_fp4(Activations activations) {
  return activations == Activations::kNativeFp4 || activations == Activations::kNativeFp4Rows;
}

// Callers ask for kNativeFp4, and get the layout that the device's products read.
inline Activations as_taken_by(const DeviceDescription& device, Activations activations) {
  const bool takes_rows =
      activations == Activations::kNativeFp4 && device.could_have(Feature::kTensorMemoryMma);
  return takes_rows ? Activations::kNativeFp4Rows : activations;
}

// FP8 products fold MXFP4 scales into the weights, which must then fit E5M2 exactly. This is the most that a
// tensor's UE8M0 bytes may differ by.
constexpr int kWidestFp8Span = 26;

// [experts, rows out, columns in]. A dense layer has one expert.
struct WeightShape {
  WeightFormat format = WeightFormat::kBFloat16;  // nvfp4, mxfp4, fp8 or bf16
  int64_t experts = 1;
  int64_t rows = 0;
  int64_t columns = 0;
  bool gated = false;  // the first half of the rows is a gate projection, the second half its up projection
  Activations activations = Activations::kAsGiven;

  [[nodiscard]] int64_t outputs() const { return gated ? rows / 2 : rows; }
  [[nodiscard]] int64_t bytes_per_expert() const { return stored_bytes(format, rows * columns); }
  bool operator==(const WeightShape&) const = default;
};

// Weights in a device's memory, in the layout of its back end. The view does not own them.
struct PackedWeight {
  WeightShape shape;
  Backend layout = Backend::kReference;
  std::byte* data = nullptr;     // aligned to 256 bytes
  const float* bias = nullptr;   // [experts, rows] in checkpoint order, or null
  ExponentRange exponents = {};  // MXFP4 only
  float input_scale = 1;         // the global scale of NVFP4 activations: the greatest of its matrices'
};

}  // namespace nybble
