#include "nybble/backends/cpu/panels.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "nybble/backends/cpu/backend.h"
#include "nybble/backends/cpu/kernels.h"
#include "nybble/backends/cpu/weights.h"
#include "nybble/core/parallel_for.h"

namespace nybble::cpu {
namespace {

constexpr int64_t kCacheLine = 64;

using Products = std::array<float, size_t{kPanelTokens} * kTileRows>;

int64_t slot_bytes(const WeightShape& shape) {
  if (is_fp4(shape.format)) return shape.columns / kQuantizedColumns * int64_t{sizeof(QuantizedBlock)};
  // An odd number of lines, so that the rows of a panel fall in different sets of the cache.
  return (ceil_div(shape.columns * int64_t{sizeof(float)}, kCacheLine) | 1) * kCacheLine;
}

// A task must be worth the handing out, and short enough that all threads finish together.
int64_t share_tiles(int64_t tiles, int64_t bytes_each) {
  constexpr int64_t kLeastBytes = 32 << 10;
  constexpr int64_t kTasksPerThread = 8;
  return std::max(ceil_div(kLeastBytes, bytes_each), ceil_div(tiles, kTasksPerThread * thread_count()));
}

auto fp4_routine(WeightFormat format) {
  static const bool wide = has_avx512_vnni();
  if (format == WeightFormat::kNvfp4) return wide ? avx512::multiply_nvfp4 : multiply_nvfp4;
  return wide ? avx512::multiply_mxfp4 : multiply_mxfp4;
}

// Copies of a constant length become a few moves, where others are a call that costs more than the copy.
void copy_outputs(const float* products, int64_t outputs, float* row) {
  if (outputs == kTileRows) {
    std::memcpy(row, products, kTileRows * sizeof(float));
  } else if (outputs == kHalfTileRows) {
    std::memcpy(row, products, kHalfTileRows * sizeof(float));
  } else {
    std::copy_n(products, outputs, row);
  }
}

}  // namespace

Panel* cut_into_panels(int64_t expert, int64_t first_slot, int64_t slots, Panel* panels) {
  for (int64_t done = 0; done < slots; done += kPanelTokens) {
    *panels++ = {static_cast<int32_t>(expert), static_cast<int32_t>(first_slot + done),
                 static_cast<int32_t>(std::min<int64_t>(kPanelTokens, slots - done))};
  }
  return panels;
}

int64_t PanelProducts::storage_bytes(const WeightShape& shape, int64_t slots) {
  return slots * slot_bytes(shape);
}

PanelProducts::PanelProducts(const PackedWeight& weight, const GatedActivation& activation,
                             std::span<const Panel> panels, std::byte* storage)
    : weight_(weight),
      activation_(activation),
      panels_(panels),
      storage_(storage),
      slot_bytes_(slot_bytes(weight.shape)) {}

void PanelProducts::gather_slot(const Panel& panel, int index, const float* values) const {
  std::byte* start = storage_ + panel.first_slot * slot_bytes_;
  if (is_fp4(weight_.shape.format)) {
    quantize_activations(values, weight_.shape.columns, reinterpret_cast<QuantizedBlock*>(start) + index,
                         panel.slots);
  } else {
    std::memcpy(start + index * slot_bytes_, values, weight_.shape.columns * sizeof(float));
  }
}

void PanelProducts::gather(const MatrixView& input, const int32_t* rows) const {
  // A panel's slots share cache lines, so one thread writes them all.
  const int64_t grain = items_per_task(slots() * input.columns / std::ssize(panels_));
  parallel_for(std::ssize(panels_), grain, [&](int64_t begin, int64_t end) {
    for (const Panel& panel : panels_.subspan(begin, end - begin)) {
      for (int index = 0; index < panel.slots; ++index) {
        const int slot = panel.first_slot + index;
        gather_slot(panel, index, input.row<float>(rows != nullptr ? rows[slot] : slot));
      }
    }
  });
}

int64_t PanelProducts::multiply(const Panel& panel, int64_t tile, float* products) const {
  const WeightShape& shape = weight_.shape;
  const std::byte* weights = tile_start(weight_, panel.expert, tile);
  const std::byte* activations = storage_ + panel.first_slot * slot_bytes_;
  if (is_fp4(shape.format)) {
    fp4_routine(shape.format)(weights, shape.columns, reinterpret_cast<const QuantizedBlock*>(activations),
                              panel.slots, products);
  } else {
    (shape.format == WeightFormat::kFp8 ? multiply_fp8 : multiply_bfloat16)(
        weights, shape.columns, reinterpret_cast<const float*>(activations),
        slot_bytes_ / int64_t{sizeof(float)}, panel.slots, products);
  }

  const int64_t first_output = tile * outputs_per_tile(shape);
  const int64_t outputs = std::min<int64_t>(outputs_per_tile(shape), shape.outputs() - first_output);
  if (weight_.bias != nullptr) {
    const float* source = weight_.bias + panel.expert * shape.rows + first_output;
    std::array<float, kTileRows> bias{};
    std::copy_n(source, outputs, bias.begin());
    if (shape.gated) std::copy_n(source + shape.outputs(), outputs, bias.begin() + kHalfTileRows);
    add_bias(products, panel.slots, bias.data());
  }
  if (shape.gated)
    activate(products, panel.slots, activation_.sharpness, activation_.limit, activation_.up_offset);
  return outputs;
}

void PanelProducts::write(const MatrixView& output) const {
  const int64_t tiles = tiles_per_expert(weight_.shape);
  const int64_t count = std::ssize(panels_) * tiles;
  parallel_for(count, share_tiles(count, tile_bytes(weight_.shape)), [&](int64_t begin, int64_t end) {
    alignas(kCacheLine) Products products;
    for (int64_t item = begin; item < end; ++item) {
      const Panel& panel = panels_[item / tiles];
      const int64_t tile = item % tiles;
      const int64_t outputs = multiply(panel, tile, products.data());
      for (int64_t index = 0; index < panel.slots; ++index) {
        copy_outputs(&products[index * kTileRows], outputs,
                     output.row<float>(panel.first_slot + index) + tile * outputs_per_tile(weight_.shape));
      }
    }
  });
}

// A task owns some columns of the output and visits every panel, so the order of each sum is fixed.
void PanelProducts::combine(const MatrixView& output, const int32_t* rows, const float* factors) const {
  const int64_t tiles = tiles_per_expert(weight_.shape);
  const int64_t width = outputs_per_tile(weight_.shape);
  const int64_t grain = share_tiles(tiles, std::ssize(panels_) * tile_bytes(weight_.shape));
  parallel_for(tiles, grain, [&](int64_t begin, int64_t end) {
    for (int64_t row = 0; row < output.rows; ++row) {
      std::fill(output.row<float>(row) + begin * width,
                output.row<float>(row) + std::min(end * width, output.columns), 0);
    }
    alignas(kCacheLine) Products products;
    for (const Panel& panel : panels_) {
      for (int64_t tile = begin; tile < end; ++tile) {
        const int64_t outputs = multiply(panel, tile, products.data());
        for (int64_t index = 0; index < panel.slots; ++index) {
          const int64_t slot = panel.first_slot + index;
          add_scaled(output.row<float>(rows[slot]) + tile * width, &products[index * kTileRows],
                     factors[slot], outputs);
        }
      }
    }
  });
}

}  // namespace nybble::cpu
