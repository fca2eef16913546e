#include "nybble/backends/cuda/product/cost.h"

#include <cmath>

#include "nybble/backends/cuda/pipeline/launchers.h"

namespace nybble::cuda {
namespace {

constexpr double kCyclesPerMicrosecond = 1750;

// Cycles that a multiprocessor spends on one weight tile: to fetch and expand it, and to multiply it.
double tile_cycles(const WeightShape& shape, int tokens, const DeviceDescription& device) {
  const double flops_per_cycle = device.flops_per_second / device.processors / (kCyclesPerMicrosecond * 1e6);
  constexpr double kShareOfPeak = 0.55;  // that mma.sync reaches
  const double multiply = 2.0 * kStripRows * kTileColumns * tokens / (kShareOfPeak * flops_per_cycle);
  if (shape.activations == Activations::kFp8) return 32 + multiply;  // lookup words take longer to expand
  return (is_fp4(shape.format) ? 24 : 44) + multiply;
}

double at_least_memory_time(double cycles, double distinct_bytes, const DeviceDescription& device) {
  constexpr double kShareOfBandwidth = 0.88;
  const double memory = roofline_microseconds(device, distinct_bytes / kShareOfBandwidth, 0);
  const double arithmetic = cycles / kCyclesPerMicrosecond;
  // The two overlap, but never perfectly.
  return kLaunchMicroseconds + std::max(memory, arithmetic) + 0.1 * std::min(memory, arithmetic);
}

// One item's time in the pipeline, when memory keeps up.
double pipeline_item_microseconds(const WeightShape& shape, bool fp8, double tokens, int parts = 1) {
  constexpr double kCyclesPerToken = 10;
  double least_cycles = is_fp4(shape.format) ? 450 : 800;  // to expand, or just to fetch, a stage
  if (shape.activations == Activations::kFp8 && !fp8) least_cycles = 600;  // lookup words, as bf16
  const double tile_cycles = (fp8 ? 0.6 : 1) * std::max(least_cycles, kCyclesPerToken * tokens);
  return 1 + ceil_div(StripGeometry::of(shape).tiles, parts) * tile_cycles / kCyclesPerMicrosecond;
}

DensePipelinePlan best_token_tile(const WeightShape& shape, int64_t tokens, int parts,
                                  const DeviceDescription& device) {
  const int strip_groups = ceil_div(StripGeometry::of(shape).strips, kItemStrips);
  DensePipelinePlan best{.microseconds = INFINITY};
  for (int tile_tokens = 8; tile_tokens <= kItemTokens; tile_tokens += 8) {
    const int64_t rounds = ceil_div(ceil_div(tokens, tile_tokens) * strip_groups * parts, device.processors);
    const double cycles = static_cast<double>(rounds) *
                          pipeline_item_microseconds(shape, false, tile_tokens, parts) *
                          kCyclesPerMicrosecond;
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

double tiled_product_microseconds(const WeightShape& shape, int tile_tokens, double token_tiles,
                                  double distinct_bytes, const DeviceDescription& device) {
  const StripGeometry geometry = StripGeometry::of(shape);
  const int strips = Tiling::of(shape.format, tile_tokens).strips();
  const double blocks = token_tiles * ceil_div(geometry.strips, strips);
  // Up to four blocks on a multiprocessor cannot hide their latencies, and take twice as long each.
  const double sharing = std::ceil(blocks / device.processors);
  const double blocks_in_turn = std::clamp(8.0, sharing, 2 * sharing);
  return at_least_memory_time(
      blocks_in_turn * strips * geometry.tiles * tile_cycles(shape, tile_tokens, device), distinct_bytes,
      device);
}

double pipeline_microseconds(const WeightShape& shape, bool fp8, double mean_tokens, double token_tiles,
                             double distinct_bytes, const DeviceDescription& device) {
  const double items = token_tiles * ceil_div(StripGeometry::of(shape).strips, kItemStrips);
  const double microseconds =
      std::max(1.0, items / device.processors) * pipeline_item_microseconds(shape, fp8, mean_tokens);
  return at_least_memory_time(microseconds * kCyclesPerMicrosecond, distinct_bytes, device);
}

DensePipelinePlan plan_dense_pipeline(const WeightShape& shape, int64_t tokens,
                                      const DeviceDescription& device) {
  return best_token_tile(shape, tokens, 1, device);
}

DensePipelinePlan plan_split_pipeline(const WeightShape& shape, int64_t tokens,
                                      const DeviceDescription& device) {
  const int64_t bytes = part_bytes(shape, tokens);
  DensePipelinePlan best{.microseconds = INFINITY};
  for (int parts = 2; parts * bytes <= split_workspace_bytes(shape, tokens); ++parts) {
    DensePipelinePlan plan = best_token_tile(shape, tokens, parts, device);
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

void assess_product(const WeightShape& shape, Assessment& assessment) {
  assessment.precision = "bf16 x bf16, float32 sums";
  assessment.reject_unless(shape.format != WeightFormat::kFp8,
                           "takes nvfp4, mxfp4 or bf16 weights; fp8 weights run only on the cpu device");
  assessment.reject_unless(shape.columns % 8 == 0, "needs a multiple of 8 input columns, not ",
                           shape.columns);
}

}  // namespace nybble::cuda
