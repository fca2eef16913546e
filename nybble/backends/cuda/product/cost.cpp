#include "nybble/backends/cuda/product/cost.h"

#include <cmath>

#include "nybble/backends/cuda/tcgen05/launchers.h"

namespace nybble::cuda {
namespace {

constexpr double kInputBytesPerCycle = 64;  // from L2 to a multiprocessor

// Cycles that a multiprocessor takes to multiply one weight tile in bf16.
double multiply_cycles(int tokens, const DeviceDescription& device) {
  constexpr double kCyclesPerTokenWithoutTensorCores = 50;
  if (!device.has(Feature::kBFloat16Mma)) return kCyclesPerTokenWithoutTensorCores * tokens;
  const double flops_per_cycle = device.flops_per_second / device.processors / (kCyclesPerMicrosecond * 1e6);
  constexpr double kShareOfPeak = 0.55;  // that mma.sync reaches
  return 2.0 * kStripRows * kTileColumns * tokens / (kShareOfPeak * flops_per_cycle);
}

double quantized_speedup(const WeightShape& shape) { return shape.format == WeightFormat::kNvfp4 ? 4 : 2; }

// The same, with the cycles to fetch and expand it.
double tile_cycles(const WeightShape& shape, int tokens, const DeviceDescription& device) {
  const double multiply = multiply_cycles(tokens, device);
  // Words that are laid out for other products take longer to expand.
  if (has_lookup_words(shape)) return 32 + multiply;
  if (is_native_fp4(shape.activations)) return 44 + multiply;
  if (shape.format == WeightFormat::kFp8) return 32 + 1.2 * multiply;
  return (is_fp4(shape.format) ? 24 : 44) + multiply;
}

double at_least_memory_time(double cycles, double distinct_bytes, const DeviceDescription& device) {
  constexpr double kShareOfBandwidth = 0.88;
  const double memory = roofline_microseconds(device, distinct_bytes / kShareOfBandwidth, 0);
  const double arithmetic = cycles / kCyclesPerMicrosecond;
  // The two overlap, but never perfectly.
  return kLaunchMicroseconds + std::max(memory, arithmetic) + 0.1 * std::min(memory, arithmetic);
}

// How many weight tiles the busiest multiprocessor takes in a tiled product.
double tiles_in_turn(const WeightShape& shape, int tile_tokens, double token_tiles,
                     const DeviceDescription& device) {
  const StripGeometry geometry = StripGeometry::of(shape);
  const int strips = Tiling::of(shape.format, tile_tokens).strips();
  const double blocks = token_tiles * ceil_div(geometry.strips, strips);
  // Up to four blocks on a multiprocessor cannot hide their latencies, and take twice as long each.
  const double sharing = std::ceil(blocks / device.processors);
  return std::clamp(8.0, sharing, 2 * sharing) * strips * geometry.tiles;
}

// One item's time in the pipeline, when memory keeps up.
double pipeline_item_microseconds(const WeightShape& shape, bool fp8, double tokens, int parts = 1) {
  const bool rescales = shape.format == WeightFormat::kFp8 && !fp8;
  double least_cycles = is_fp4(shape.format) ? 450 : 800;  // to expand, or just to fetch, a stage
  if (rescales || (has_lookup_words(shape) && !fp8)) least_cycles = 600;
  const double tile_cycles = (fp8 ? 0.6 : 1) * std::max(least_cycles, (rescales ? 11.5 : 10) * tokens);
  return 1 + ceil_div(StripGeometry::of(shape).tiles, parts) * tile_cycles / kCyclesPerMicrosecond;
}

// With no wait for memory to hide in, expanding FP4 overlaps the products only in part.
double dense_item_cycles(const WeightShape& shape, bool fp8, int tokens, int parts) {
  if (!is_fp4(shape.format))
    return pipeline_item_microseconds(shape, fp8, tokens, parts) * kCyclesPerMicrosecond;
  return kCyclesPerMicrosecond + ceil_div(StripGeometry::of(shape).tiles, parts) * (480 + 5.8 * tokens);
}

DensePipelinePlan best_token_tile(const WeightShape& shape, bool fp8, int64_t tokens, int parts,
                                  const DeviceDescription& device) {
  const int strip_groups = ceil_div(StripGeometry::of(shape).strips, kItemStrips);
  DensePipelinePlan best{.microseconds = INFINITY};
  for (int tile_tokens = 8; tile_tokens <= kItemTokens; tile_tokens += 8) {
    const int64_t rounds = ceil_div(ceil_div(tokens, tile_tokens) * strip_groups * parts, device.processors);
    const double cycles = static_cast<double>(rounds) * dense_item_cycles(shape, fp8, tile_tokens, parts);
    const double microseconds =
        at_least_memory_time(cycles, static_cast<double>(shape.bytes_per_expert()), device);
    if (microseconds < best.microseconds) best = {tile_tokens, parts, microseconds};
  }
  return best;
}

constexpr int kMostParts = 16;

int64_t part_bytes(const WeightShape& shape, int64_t tokens) {
  return tokens * StripGeometry::of(shape).strips * kStripRows * int64_t{sizeof(float)};
}

}  // namespace

double strip_product_microseconds(const WeightShape& shape, double blocks, double distinct_bytes,
                                  const DeviceDescription& device) {
  const double tiles = std::ceil(blocks / device.processors) * StripGeometry::of(shape).tiles;
  return at_least_memory_time(tiles * tile_cycles(shape, 8, device), distinct_bytes, device);
}

double streamed_product_microseconds(const WeightShape& shape, double strips, double distinct_bytes,
                                     const DeviceDescription& device) {
  constexpr double kStartMicroseconds = 0.25;  // to share out the strips
  constexpr double kShareOfBandwidth = 0.9;
  const double cycles =
      std::ceil(strips / device.processors) * StripGeometry::of(shape).tiles * tile_cycles(shape, 8, device);
  return kLaunchMicroseconds + kStartMicroseconds +
         std::max(roofline_microseconds(device, distinct_bytes / kShareOfBandwidth, 0),
                  cycles / kCyclesPerMicrosecond);
}

double spread_product_microseconds(const WeightShape& shape, const SpreadShape& spread, double distinct_bytes,
                                   const DeviceDescription& device) {
  constexpr double kSavedMicroseconds = 0.7;  // of a launch, by what it does before its wait
  const double input_cycles = (spread.ring - spread.input) / kInputBytesPerCycle;
  const double cycles = spread.tiles_in_turn() * kCrewWarps * tile_cycles(shape, kMostSpreadTokens, device);
  return at_least_memory_time(cycles, distinct_bytes, device) + input_cycles / kCyclesPerMicrosecond -
         kSavedMicroseconds;
}

double bundle_product_microseconds(const WeightShape& shape, const BundleShape& bundle, int tile_tokens,
                                   const DeviceDescription& device) {
  // A wave fills the GPU's shared memory, so the next one starts as a new launch would.
  const auto waves = static_cast<double>(ceil_div(bundle.blocks, device.processors));
  const double cycles =
      StripGeometry::of(shape).tiles * (bundle.strips * tile_cycles(shape, tile_tokens, device) +
                                        tile_tokens * kInputTileBytes / kInputBytesPerCycle);
  return (waves - 1) * kLaunchMicroseconds +
         at_least_memory_time(waves * cycles, static_cast<double>(shape.bytes_per_expert()), device);
}

double tiled_product_microseconds(const WeightShape& shape, int tile_tokens, double token_tiles,
                                  double distinct_bytes, const DeviceDescription& device) {
  return at_least_memory_time(
      tiles_in_turn(shape, tile_tokens, token_tiles, device) * tile_cycles(shape, tile_tokens, device),
      distinct_bytes, device);
}

double quantized_product_microseconds(const WeightShape& shape, int tile_tokens, double token_tiles,
                                      double distinct_bytes, const DeviceDescription& device) {
  // FP8 products also expand or rescale each tile, and scale its products.
  const double other_cycles = is_native_fp4(shape.activations) ? 12 : 24 + tile_tokens / 8.0;
  const double cycles = other_cycles + multiply_cycles(tile_tokens, device) / quantized_speedup(shape);
  return at_least_memory_time(tiles_in_turn(shape, tile_tokens, token_tiles, device) * cycles, distinct_bytes,
                              device);
}

double tcgen05_product_microseconds(const WeightShape& shape, double rows, double token_tiles,
                                    double distinct_bytes, const DeviceDescription& device) {
  const StripGeometry geometry = StripGeometry::of(shape);
  constexpr int kStrips = kTcgen05Tile / kStripRows;
  const double rounds = std::ceil(token_tiles * ceil_div(geometry.strips, kStrips) / device.processors);
  const double cycles =
      rounds * kStrips * geometry.tiles * multiply_cycles(kTcgen05Tile, device) / quantized_speedup(shape);
  const double sums = rows * static_cast<double>(shape.rows);
  // One launch overlaps nothing, and builds its tensor maps first. The other reads the sums and writes bf16.
  return 3 * kLaunchMicroseconds + at_least_memory_time(cycles, distinct_bytes + 4 * sums, device) +
         roofline_microseconds(device, 6 * sums, 0);
}

double pipeline_microseconds(const WeightShape& shape, bool fp8, double mean_tokens, double token_tiles,
                             double distinct_bytes, const DeviceDescription& device) {
  const double items = token_tiles * ceil_div(StripGeometry::of(shape).strips, kItemStrips);
  const double microseconds =
      std::max(1.0, items / device.processors) * pipeline_item_microseconds(shape, fp8, mean_tokens);
  return at_least_memory_time(microseconds * kCyclesPerMicrosecond, distinct_bytes, device);
}

DensePipelinePlan plan_dense_pipeline(const WeightShape& shape, bool fp8, int64_t tokens,
                                      const DeviceDescription& device) {
  return best_token_tile(shape, fp8, tokens, 1, device);
}

DensePipelinePlan plan_split_pipeline(const WeightShape& shape, int64_t tokens,
                                      const DeviceDescription& device) {
  const int64_t bytes = part_bytes(shape, tokens);
  DensePipelinePlan best{.microseconds = INFINITY};
  for (int parts = 2; parts * bytes <= split_workspace_bytes(shape, tokens); ++parts) {
    DensePipelinePlan plan = best_token_tile(shape, false, tokens, parts, device);
    // The sums go to L2 and come back, each way at about the rate of main memory.
    plan.microseconds +=
        kLaunchMicroseconds + roofline_microseconds(device, 2.0 * parts * static_cast<double>(bytes), 0);
    if (plan.microseconds < best.microseconds) best = plan;
  }
  return best;
}

int64_t split_workspace_bytes(const WeightShape& shape, int64_t tokens) {
  constexpr int64_t kStaysInCache = 16 << 20;
  const int64_t bytes = part_bytes(shape, tokens);
  return std::clamp(kStaysInCache, 2 * bytes, kMostParts * bytes);
}

BoxedPlan plan_boxes(const WeightShape& shape, int64_t tokens, const DeviceDescription& device,
                     int most_tile_tokens) {
  constexpr double kCopiedBytesPerCycle = 44;  // from L2, to each multiprocessor at once
  BoxedPlan best{{}, INFINITY};
  for (int tile_tokens = kFewestBoxTokens; tile_tokens <= most_tile_tokens; tile_tokens *= 2) {
    const BoxedShape boxes = BoxedShape::of(shape, tokens, tile_tokens, device);
    const int64_t rounds = ceil_div(boxes.items(), device.processors);
    const int copied_bytes = tile_tokens * kInputTileBytes + kBoxStrips * tile_bytes(shape.format);
    // Expanding, multiplying or copying is the limit.
    const double cycles_a_tile =
        std::max({300 + 1.2 * tile_tokens, 10 + 4.1 * tile_tokens, copied_bytes / kCopiedBytesPerCycle});
    const double item_cycles = kCyclesPerMicrosecond + StripGeometry::of(shape).tiles * cycles_a_tile;
    const double microseconds = at_least_memory_time(static_cast<double>(rounds) * item_cycles,
                                                     static_cast<double>(shape.bytes_per_expert()), device);
    if (microseconds < best.microseconds) best = {boxes, microseconds};
  }
  return best;
}

double quantizer_microseconds(double values, const DeviceDescription& device) {
  return kLaunchMicroseconds + roofline_microseconds(device, 3 * values, 0);
}

}  // namespace nybble::cuda
