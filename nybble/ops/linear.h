#pragma once

#include <optional>
#include <string>

#include "nybble/core/matrix_view.h"
#include "nybble/ops/activation.h"
#include "nybble/ops/add_norm.h"
#include "nybble/ops/packed_weight.h"

namespace nybble {

// output = input · weightᵀ + bias. For a gated weight, the activation then joins the two halves.
struct LinearOp {
  static constexpr std::string_view kName = "linear";

  WeightShape weight;
  GatedActivation activation = {};
  std::optional<AddNormOp> norm = {};  // runs first, and writes the input
  // The weight's rows and the input's columns are each cut into this many equal runs, and a run of rows meets
  // only its own run of columns. Activations are quantised a run at a time.
  int64_t groups = 1;

  struct Arguments {
    MatrixView input;  // [tokens, input_columns()]
    PackedWeight weight;
    MatrixView output;  // [tokens, weight.outputs()], in the input's dtype or float32
    // Its output is `input`. It selects no rows. Nothing may be written over its residual or update,
    // which many blocks may be reading.
    AddNormOp::Arguments norm = {};

    [[nodiscard]] int64_t tokens() const { return input.rows; }
  };

  [[nodiscard]] int64_t input_columns() const { return groups * weight.columns; }
  [[nodiscard]] int64_t group_rows() const { return weight.rows / groups; }
  [[nodiscard]] int64_t bytes_per_decoded_token() const { return weight.bytes_per_expert(); }
  [[nodiscard]] std::string describe() const;
  void validate_settings() const;  // the part of validate() that needs no arguments
  void validate(const Arguments& arguments, const DeviceDescription& device) const;
  bool operator==(const LinearOp&) const = default;
};

}  // namespace nybble
