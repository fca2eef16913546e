#include "nybble/backends/cuda/product/cost.h"

#include <cmath>

namespace nybble::cuda {
namespace {

constexpr double kCyclesPerMicrosecond = 1750;

// Cycles that a multiprocessor spends on one weight tile: to fetch and expand it, and to multiply it.
double tile_cycles(const WeightShape& shape, int tokens, const DeviceDescription& device) {
  const double flops_per_cycle = device.flops_per_second / device.processors / (kCyclesPerMicrosecond * 1e6);
  constexpr double kShareOfPeak = 0.55;  // that mma.sync reaches
  const double multiply = 2.0 * kStripRows * kTileColumns * tokens / (kShareOfPeak * flops_per_cycle);
  return (is_fp4(shape.format) ? 24 : 44) + multiply;
}

double at_least_memory_time(double cycles, double distinct_bytes, const DeviceDescription& device) {
  constexpr double kShareOfBandwidth = 0.88;
  const double memory = roofline_microseconds(device, distinct_bytes / kShareOfBandwidth, 0);
  const double arithmetic = cycles / kCyclesPerMicrosecond;
  // The two overlap, but never perfectly.
  return kLaunchMicroseconds + std::max(memory, arithmetic) + 0.1 * std::min(memory, arithmetic);
}

}  // namespace

double strip_product_microseconds(const WeightShape& shape, double blocks, double distinct_bytes,
                                  const DeviceDescription& device) {
  const double tiles = std::ceil(blocks / device.processors) * StripGeometry::of(shape).tiles;
  return at_least_memory_time(tiles * tile_cycles(shape, 8, device), distinct_bytes, device);
}

double tiled_product_microseconds(const WeightShape& shape, int tile_tokens, double token_tiles,
                                  double distinct_bytes, const DeviceDescription& device) {
  const StripGeometry geometry = StripGeometry::of(shape);
  const int strips = Tiling::of(shape.format, tile_tokens).strips();
  const double blocks = token_tiles * ceil_div(geometry.strips, strips);
  // A block alone on its multiprocessor cannot hide its own latencies.
  const double blocks_in_turn = std::max(2.0, std::ceil(blocks / device.processors));
  return at_least_memory_time(
      blocks_in_turn * strips * geometry.tiles * tile_cycles(shape, tile_tokens, device), distinct_bytes,
      device);
}

void assess_product(const WeightShape& shape, Assessment& assessment) {
  assessment.precision = "bf16 x bf16, float32 sums";
  assessment.reject_unless(shape.columns % 8 == 0, "needs a multiple of 8 input columns, not ",
                           shape.columns);
}

}  // namespace nybble::cuda
