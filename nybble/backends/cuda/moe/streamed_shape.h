// Launch shapes of the streamed MoE layer's two products. Plain C++, shared by planner and launcher.
#pragma once

#include <algorithm>

#include "nybble/backends/cuda/moe/launchers.h"
#include "nybble/backends/cuda/product/shapes.h"
#include "nybble/ops/moe.h"

namespace nybble::cuda {

// An expert is read again for each tile of its tokens. With more tokens, real routing would make that common.
constexpr int kMostStreamedTokens = 16;
constexpr int kStreamedTileTokens = 8;
constexpr int kStreamedWarps = 16;                   // that multiply
constexpr int kStreamedStages = 2 * kStreamedWarps;  // of a block
constexpr int kMostStreamStages = 4;                 // of a warp
constexpr int kMostStreamedStrips = 1 << 21;         // below which quotient() is exact
constexpr int kStreamedStaticBytes = 1024;

NYBBLE_HOST_DEVICE constexpr int stream_stage_tiles(WeightFormat format) {
  return is_fp4(format) ? 4 : format == WeightFormat::kFp8 ? 2 : 1;
}

// Offsets in shared memory of what a block knows of the routing. Its tiles come first. See BlockRouting.
struct RoutingLayout {
  int experts;
  int most_tiles;
  int masks;
  int slots;
  int first_rows;
  int sources;
  int end;

  // Its size does not depend on the experts, so a layer that fits also fits when it runs on a cache of them.
  static RoutingLayout of(const MoeOp& op, int64_t tokens) {
    const auto assignments = static_cast<int>(tokens * op.slots());
    RoutingLayout layout{.experts = static_cast<int>(op.experts()), .most_tiles = assignments};
    layout.masks = layout.most_tiles * int{sizeof(TokenTile)};
    layout.slots = layout.masks + kMostExperts * 4;
    layout.first_rows = layout.slots + assignments * 8;
    layout.sources = layout.first_rows + kMostExperts * 4;
    layout.end = round_up(layout.sources + assignments * 4, 128);
    return layout;
  }
};

// Shared memory has the routing, or only its tiles; the input of all the token tiles that a block's strips
// can span; and the warps' rings.
struct StreamedShape {
  RoutingLayout routing;
  int input;  // its offset
  int rows;
  int row_bytes;
  int rings;  // their offset
  int shared_bytes;

  static StreamedShape of(const MoeOp& op, const WeightShape& weight, int64_t tokens,
                          const DeviceDescription& device) {
    StreamedShape shape{RoutingLayout::of(op, tokens)};
    const int block_tiles = ceil_div(shape.routing.most_tiles, device.processors) + 1;
    const int64_t rows =
        std::min(block_tiles * std::min<int64_t>(tokens, kStreamedTileTokens), tokens * op.slots());
    shape.row_bytes =
        StripGeometry::of(weight).tiles * kInputTileBytes + 16;  // padded, to spread rows over the banks
    shape.input = weight.gated ? shape.routing.end : round_up(shape.routing.masks, 128);
    shape.rows = static_cast<int>(rows);
    shape.rings = round_up(shape.input + shape.rows * shape.row_bytes, 128);
    shape.shared_bytes =
        shape.rings + kStreamedStages * stream_stage_tiles(weight.format) * tile_bytes(weight.format);
    shape.shared_bytes = std::max(shape.shared_bytes, static_cast<int>(lone_block_shared_bytes(device)));
    return shape;
  }
};

}  // namespace nybble::cuda
