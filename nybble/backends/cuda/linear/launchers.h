#pragma once

#include "nybble/backends/cuda/product/spread_shape.h"
#include "nybble/backends/cuda/rowwise/launchers.h"
#include "nybble/ops/linear.h"
#include "nybble/plan/kernel.h"

namespace nybble::cuda {

// Of one group of a grouped product. Without groups, more than any weight has.
inline int group_strips(const LinearOp& op) {
  return op.groups == 1 ? kUngroupedStrips : static_cast<int>(op.group_rows() / kStripRows);
}

// Only this launcher and launch_spread_linear<true> run the norm. The others leave it to their caller.
void launch_norm_strip_linear(const LinearOp& op, const LinearOp::Arguments& arguments,
                              const LaunchContext& context);

struct NormStripShape {
  int64_t blocks;
  int warps;
  int64_t shared_bytes;

  static NormStripShape of(const LinearOp& op, int64_t tokens, const DeviceDescription& device) {
    const StripGeometry geometry = StripGeometry::of(op.weight);
    // More warps than a plain strip gets: they also share the pass over the row.
    int warps = warps_per_strip(op.weight, geometry.strips * tokens, 1, device, 28);
    // Short strips in several waves spend less on starting if fewer warps share them.
    if (geometry.strips > 8 * device.processors) warps = std::min(warps, std::max(2, geometry.tiles / 8));
    const int64_t product_bytes = int64_t{warps} * strip_ring_bytes(staged_format(op.weight), 1) +
                                  int64_t{geometry.tiles} * kInputTileBytes;
    return {(geometry.strips + 1) * tokens, warps,
            std::max(product_bytes, norm_shared_bytes({op.weight.columns}))};
  }
};

struct SpreadLinearShape {
  SpreadShape block;
  int blocks;  // that multiply, for each tile of tokens
  int token_tiles;
  int64_t shared_bytes;

  // A narrow weight's blocks share out the tokens too. A norm has one more block for each token.
  static SpreadLinearShape of(const LinearOp& op, int tokens, bool norms, const DeviceDescription& device) {
    const int strips = StripGeometry::of(op.weight).strips;
    const int processors = std::max(1, device.processors - (norms ? tokens : 0));
    const int block_tokens = std::min(kMostSpreadTokens, ceil_div(tokens, std::max(1, processors / strips)));
    const int block_strips = ceil_div(strips, processors);
    const SpreadShape block = SpreadShape::of(op.weight, block_strips, block_tokens, block_tokens, device);
    return {block, ceil_div(strips, block_strips), ceil_div(tokens, block_tokens),
            std::max<int64_t>(block.shared_bytes, norms ? norm_shared_bytes({op.weight.columns}) : 0)};
  }
};

template <bool kNorms>
void launch_spread_linear(const LinearOp& op, const LinearOp::Arguments& arguments,
                          const LaunchContext& context);

inline int linear_strip_warps(const WeightShape& shape, int64_t blocks, int tokens,
                              const DeviceDescription& device) {
  // Expanding FP8 keeps a warp busy for long enough that long strips need more of them.
  const bool crowds =
      tokens == 1 && shape.format == WeightFormat::kFp8 && StripGeometry::of(shape).tiles >= 64;
  const int warps = warps_per_strip(shape, blocks, tokens, device, crowds ? 32 : 24);
  if (tokens == 1) {
    // Once the rings hold the whole strip, more warps only make the block wait longer for room to start.
    const int enough = ceil_div(StripGeometry::of(shape).tiles, strip_stages(shape.format));
    return std::min(warps, std::max(enough, kFewestStripWarps));
  }
  if (!is_quantized(shape.format) || blocks <= 4 * int64_t{device.processors}) return warps;
  // Several tokens' rings are so large that a multiprocessor has room for few. Narrower blocks all start at
  // once or, in several waves, keep their rings full for longer.
  constexpr int64_t kResidentWarps = 22;
  const int64_t fewest = is_fp4(shape.format) ? 2 : 3;
  return static_cast<int>(
      std::min<int64_t>(warps, std::max(fewest, kResidentWarps * device.processors / blocks)));
}

// Stages for several tokens are large. Without those that a warp would not use, more blocks run in one wave.
inline int linear_ring_stride(const WeightShape& shape, int warps, int tokens) {
  const int stages = strip_stages(shape.format);
  const int used =
      tokens == 1 ? stages : std::min<int>(stages, ceil_div(StripGeometry::of(shape).tiles, warps));
  return strip_ring_bytes(staged_format(shape), tokens) / stages * used;
}

// kTokens is 16 or 32.
template <int kTokens>
void launch_bundle_linear(const LinearOp& op, const LinearOp::Arguments& arguments,
                          const LaunchContext& context);

// kTokens is 1 or 8.
template <int kTokens>
void launch_strip_linear(const LinearOp& op, const LinearOp::Arguments& arguments,
                         const LaunchContext& context);

// kTokens is 16 or 64.
template <int kTokens>
void launch_tiled_linear(const LinearOp& op, const LinearOp::Arguments& arguments,
                         const LaunchContext& context);

// kTokens is 16 or 64.
template <int kTokens>
void launch_native_linear(const LinearOp& op, const LinearOp::Arguments& arguments,
                          const LaunchContext& context);

// kTokens is 16 or 64.
template <int kTokens>
void launch_tiled_fp8_linear(const LinearOp& op, const LinearOp::Arguments& arguments,
                             const LaunchContext& context);

void launch_tcgen05_linear(const LinearOp& op, const LinearOp::Arguments& arguments,
                           const LaunchContext& context);

void launch_fp8_linear(const LinearOp& op, const LinearOp::Arguments& arguments,
                       const LaunchContext& context);

void launch_pipelined_linear(const LinearOp& op, const LinearOp::Arguments& arguments,
                             const LaunchContext& context);

void launch_boxed_linear(const LinearOp& op, const LinearOp::Arguments& arguments,
                         const LaunchContext& context);

void launch_split_linear(const LinearOp& op, const LinearOp::Arguments& arguments,
                         const LaunchContext& context);

}  // namespace nybble::cuda
