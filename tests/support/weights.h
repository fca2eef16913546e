#pragma once

#include <array>
#include <functional>
#include <memory>
#include <vector>

#include "nybble/layers/weight_stack.h"

namespace nybble::test {

inline constexpr std::array kResidentFormats = {WeightFormat::kNvfp4, WeightFormat::kMxfp4,
                                                WeightFormat::kBFloat16};
inline constexpr std::array kFp4Formats = {WeightFormat::kNvfp4, WeightFormat::kMxfp4};

// A weight stack together with the host memory of its matrices.
struct TestWeights {
  WeightStack stack;
  std::vector<std::shared_ptr<OwnedWeightMatrix>> storage;

  void add(OwnedWeightMatrix matrix);
  TestWeights& with_bias(float deviation = 0.5F);
};

// Recipes that map inputs of unit size to outputs of about unit size. Each matrix has a size of its own, and
// so its own global scale. An expert's rows are split as `parts` says, or else as the shape needs.
TestWeights generated_weights(const WeightShape& shape, uint64_t seed, std::vector<int64_t> parts = {});

// The same values in host memory, which reach a device as a checkpoint's do.
TestWeights random_weights(const WeightShape& shape, uint64_t seed, std::vector<int64_t> parts = {});

// An FP4 matrix with code(row, column) and scale(row, block).
using ByteAt = std::function<uint8_t(int64_t, int64_t)>;
OwnedWeightMatrix fp4_matrix(WeightFormat format, int64_t rows, int64_t columns, const ByteAt& code,
                             const ByteAt& scale, float global_scale = 1);

// `value`, which E2M1 must hold, on the diagonal.
OwnedWeightMatrix diagonal_matrix(WeightFormat format, int64_t size, float value);

// Some rows of a generated matrix, without generating the rest.
OwnedWeightMatrix generate_rows(const WeightMatrix& matrix, std::span<const int64_t> rows);

// Weights on a device.
struct LoadedWeights {
  LoadedWeights(Device& device, const TestWeights& weights, Activations activations = Activations::kAsGiven)
      : arena(device, weights.stack.arena_bytes(device.description().backend, activations), "test weights"),
        packed(weights.stack.pack(arena, {}, activations)) {}

  Arena arena;
  PackedWeight packed;
};

}  // namespace nybble::test
