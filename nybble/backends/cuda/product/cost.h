// Rough times of the products, fitted to an H100 and scaled by a device's nominal rates.
#pragma once

#include <cmath>

#include "nybble/backends/cuda/product/spread_shape.h"

namespace nybble::cuda {

constexpr double kLaunchMicroseconds = 2;
constexpr double kCyclesPerMicrosecond = 1750;

// For a problem that a kernel is not meant for, so that the plan does not warn of falling back from it.
inline Assessment without_estimate(Assessment assessment) {
  assessment.microseconds = INFINITY;
  return assessment;
}

// `blocks` blocks each read a strip and multiply it by up to 8 tokens. `distinct_bytes` come from memory.
double strip_product_microseconds(const WeightShape& shape, double blocks, double distinct_bytes,
                                  const DeviceDescription& device);

// `strips` in all are shared evenly among the multiprocessors, and each meets up to 8 tokens.
double streamed_product_microseconds(const WeightShape& shape, double strips, double distinct_bytes,
                                     const DeviceDescription& device);

double spread_product_microseconds(const WeightShape& shape, const SpreadShape& spread, double distinct_bytes,
                                   const DeviceDescription& device);

double bundle_product_microseconds(const WeightShape& shape, const BundleShape& bundle, int tile_tokens,
                                   const DeviceDescription& device);

// `token_tiles` tiles of `tile_tokens` each meet all of one expert's strips.
double tiled_product_microseconds(const WeightShape& shape, int tile_tokens, double token_tiles,
                                  double distinct_bytes, const DeviceDescription& device);

// The same on mma.sync with FP8 or FP4 input. It follows from their nominal rates alone: nothing has been
// timed on them.
double quantized_product_microseconds(const WeightShape& shape, int tile_tokens, double token_tiles,
                                      double distinct_bytes, const DeviceDescription& device);

// Likewise for CUTLASS's GEMM on `rows` in all, with the pass that finishes its sums.
double tcgen05_product_microseconds(const WeightShape& shape, double rows, double token_tiles,
                                    double distinct_bytes, const DeviceDescription& device);

// The same on Hopper's pipeline, where tiles hold `mean_tokens` tokens. It leaves out the last items' tail.
double pipeline_microseconds(const WeightShape& shape, bool fp8, double mean_tokens, double token_tiles,
                             double distinct_bytes, const DeviceDescription& device);

struct DensePipelinePlan {
  int tile_tokens = 0;
  int parts = 1;
  double microseconds = 0;
};

// The best token tile for a dense product: smaller ones can fill the last round of items better.
DensePipelinePlan plan_dense_pipeline(const WeightShape& shape, bool fp8, int64_t tokens,
                                      const DeviceDescription& device);

// The same with the columns split into parts, whose sums a second kernel adds.
DensePipelinePlan plan_split_pipeline(const WeightShape& shape, int64_t tokens,
                                      const DeviceDescription& device);

// Room for the parts' sums, at this token count or any lower.
int64_t split_workspace_bytes(const WeightShape& shape, int64_t tokens);

// The time of a kernel that quantises `values` bf16 activations.
double quantizer_microseconds(double values, const DeviceDescription& device);

struct BoxedPlan {
  BoxedShape shape;
  double microseconds;
};

// The best token tile for a boxed product.
BoxedPlan plan_boxes(const WeightShape& shape, int64_t tokens, const DeviceDescription& device,
                     int most_tile_tokens = kMostBoxTokens);

}  // namespace nybble::cuda
