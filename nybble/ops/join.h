#pragma once

#include <string>

#include "nybble/core/device_description.h"
#include "nybble/core/matrix_view.h"

namespace nybble {

// For each of a few parts, output = RMSNorm(input + added) · weight, or just that sum for a part with no
// weight. The outputs are often columns of one matrix: this is how a drafter joins an embedding and a model's
// states in one launch.
struct JoinOp {
  static constexpr std::string_view kName = "join";
  static constexpr int kMostParts = 8;

  int64_t width = 0;
  int parts = 1;
  float epsilon = 1e-6F;

  // Each matrix is [tokens, width], in float32 or the device's activation dtype. No output may overlap an
  // input.
  struct Part {
    MatrixView input;
    MatrixView added = {};          // with null data, nothing is added
    const float* weight = nullptr;  // [width]
    MatrixView output = {};
  };

  struct Arguments {
    Part parts[kMostParts] = {};  // NOLINT(*-avoid-c-arrays): device code indexes it

    [[nodiscard]] int64_t tokens() const { return parts[0].output.rows; }
  };

  [[nodiscard]] int64_t bytes(int64_t tokens) const {
    return 2 * tokens * parts * width * size_of(DType::kFloat32);
  }
  [[nodiscard]] std::string describe() const;
  void validate(const Arguments& arguments, const DeviceDescription& device) const;
  bool operator==(const JoinOp&) const = default;
};

}  // namespace nybble
