#pragma once

#include <string>

#include "nybble/core/device_description.h"
#include "nybble/core/matrix_view.h"

namespace nybble {

// sum = residual + update_scale · update; then output = RMSNorm(sum) · weight.
struct AddNormOp {
  static constexpr std::string_view kName = "add_norm";

  int64_t hidden = 0;
  float epsilon = 1e-6F;
  float update_scale = 1;

  struct Arguments {
    MatrixView residual;            // [rows, hidden], float32 on every device
    MatrixView update;              // [rows, hidden]; with null data, nothing is added
    const float* weight = nullptr;  // [hidden]
    MatrixView output;              // [tokens, hidden]
    // [tokens] distinct rows of residual and update to work on. Null means all of them, in order.
    const int32_t* selected_rows = nullptr;
    MatrixView sum = {};  // like residual; with null data, the sum replaces the residual

    [[nodiscard]] int64_t tokens() const { return output.rows; }
  };

  [[nodiscard]] std::string describe() const;
  void validate(const Arguments& arguments, const DeviceDescription& device) const;
  bool operator==(const AddNormOp&) const = default;
};

}  // namespace nybble
