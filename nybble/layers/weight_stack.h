#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "nybble/layers/arena.h"
#include "nybble/ops/packed_weight.h"

namespace nybble {

// Called after each matrix is on the device, when its host memory is no longer needed.
using PackObserver = std::function<void(const WeightMatrix&)>;

// A run of rows, columns, heads or experts.
struct Slice {
  int64_t first = 0;
  int64_t count = 0;

  [[nodiscard]] int64_t end() const { return first + count; }
  // The same run, where each of its members is `size` of something.
  [[nodiscard]] Slice operator*(int64_t size) const { return {first * size, count * size}; }
  [[nodiscard]] Slice operator+(int64_t offset) const { return {first + offset, count}; }
  bool operator==(const Slice&) const = default;
};

// Checkpoint-order matrices that become one packed weight. Quantised ones keep their own global scales.
struct WeightStack {
  // In row order: q, k, v; or gate, up; or expert 0's gate and up, then expert 1's, and so on.
  std::vector<WeightMatrix> matrices;
  WeightFormat format = WeightFormat::kBFloat16;  // on the device; plain matrices are converted to it
  int64_t experts = 1;
  bool gated = false;
  std::vector<float> bias = {};       // [experts, rows], or empty
  bool calibrated = false;            // its checkpoint means its input to be quantised as its weights are
  std::optional<Slice> columns = {};  // of each matrix, if not all are kept
  // If `matrices` are only some rows, all of them. Every rank then finds the same shared_scale().
  std::vector<WeightMatrix> uncut = {};

  // Refuses matrices that cannot be stacked, naming the tensor. Reads no weights.
  [[nodiscard]] WeightShape shape(Activations activations = Activations::kAsGiven) const;
  // The name of the first NVFP4 matrix that has no input scale, or empty.
  [[nodiscard]] std::string without_input_scale() const;
  [[nodiscard]] int64_t arena_bytes(Backend backend, Activations activations = Activations::kAsGiven) const;

  // What convert() needs for one expert's matrices. They share a global scale, because other engines keep
  // only one for q, k and v, or for gate and up, and must be able to load these weights once they are saved.
  [[nodiscard]] std::optional<float> shared_scale(int64_t expert) const;

  // Checks values and scales, converts and packs one matrix at a time, so the host never holds more than
  // that.
  PackedWeight pack(Arena& arena, const PackObserver& observer = {},
                    Activations activations = Activations::kAsGiven) const;
};

}  // namespace nybble
