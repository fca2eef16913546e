// What linear and MoE kernels are made of: activations gathered into panels, and their products with tiles.
#pragma once

#include <span>
#include <string_view>

#include "nybble/backends/cpu/vector_routines.h"
#include "nybble/core/matrix_view.h"
#include "nybble/ops/activation.h"
#include "nybble/ops/packed_weight.h"

namespace nybble::cpu {

// Kernels take this many tokens at a time, which bounds their workspace and keeps it in the cache.
constexpr int64_t kTokensPerPass = 512;

// A slot is a token on its way through one expert. A panel is up to kPanelTokens slots of one expert.
struct Panel {
  int32_t expert = 0;
  int32_t first_slot = 0;
  int32_t slots = 0;
};

// Writes the panels for `slots` slots from `first_slot` on, and returns the end of those that it wrote.
Panel* cut_into_panels(int64_t expert, int64_t first_slot, int64_t slots, Panel* panels);

// The products of one packed weight with the slots of some panels.
class PanelProducts {
 public:
  static int64_t storage_bytes(const WeightShape& shape, int64_t slots);
  static std::string_view precision(bool fp4) { return fp4 ? "int8 activations in blocks of 16" : "float32"; }

  PanelProducts(const PackedWeight& weight, const GatedActivation& activation, std::span<const Panel> panels,
                std::byte* storage);

  // Takes in the activations of every slot: row rows[slot] of `input`, or row `slot` if `rows` is null.
  void gather(const MatrixView& input, const int32_t* rows) const;
  // output[slot] = the slot's products, after bias and activation.
  void write(const MatrixView& output) const;
  // output[rows[slot]] = Σ factors[slot] · the slot's products, summed in order of slot.
  void combine(const MatrixView& output, const int32_t* rows, const float* factors) const;

 private:
  void gather_slot(const Panel& panel, int index, const float* values) const;
  // Writes [panel.slots, kTileRows], and returns how many of each row are outputs.
  int64_t multiply(const Panel& panel, int64_t tile, float* products) const;
  [[nodiscard]] int64_t slots() const { return panels_.back().first_slot + panels_.back().slots; }

  PackedWeight weight_;
  GatedActivation activation_;
  std::span<const Panel> panels_;
  std::byte* storage_;
  int64_t slot_bytes_;
};

}  // namespace nybble::cpu
