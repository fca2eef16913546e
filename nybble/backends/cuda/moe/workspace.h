#pragma once

#include <algorithm>

#include "nybble/backends/cuda/fp8/launchers.h"
#include "nybble/backends/cuda/tcgen05/launchers.h"
#include "nybble/ops/moe.h"

namespace nybble::cuda {

// One block routes up to 32 tokens, a warp for each. Past that, small blocks spread the work sooner.
inline int routing_blocks(int64_t tokens) {
  return tokens <= 32 ? 1 : static_cast<int>(std::min<int64_t>(ceil_div(tokens, 8), 128));
}

// The scratch memory of the kernels that group tokens by expert. An assignment is one token's use of one
// expert, numbered token · slots + slot. Its position is its row once assignments are in expert order. An
// empty slot has expert and position -1, and weight 0.
struct GroupedWorkspace {
  MatrixView activated;       // [positions, width]
  MatrixView expert_outputs;  // [positions, hidden]
  int32_t* experts;           // [assignments]
  float* routing_weights;     // [assignments]
  int32_t* positions;         // [assignments]
  int32_t* source_rows;       // [positions] the token
  int32_t* block_counts;      // [routing blocks, experts]
  TokenTile* tiles;           // [most_tiles]
  int32_t* tile_count;
  int32_t* counters;    // [1 + most_tiles], which routing clears for the pipeline
  Fp8Buffers fp8 = {};  // for a layer that allows FP8 activations
  int64_t most_tiles;
  int64_t bytes = 0;

  // With null `memory`, it only works out `bytes`. `dtype` is that of the input.
  GroupedWorkspace(const MoeOp& op, int64_t tokens, int tile_tokens, std::byte* memory,
                   DType dtype = DType::kBFloat16) {
    const int64_t assignments = tokens * op.slots();
    const int64_t partial_tiles = std::min(assignments, op.experts());
    most_tiles = partial_tiles + (assignments - partial_tiles) / tile_tokens;
    WorkspaceParts parts{memory};
    const auto take = [&]<class Element>(Element*& pointer, int64_t count) {
      pointer = parts.take<Element>(count);
      bytes = parts.bytes;
    };
    activated = parts.take_matrix(dtype, assignments, op.width());
    expert_outputs = parts.take_matrix(dtype, assignments, op.hidden());
    take(experts, assignments);
    take(routing_weights, assignments);
    take(positions, assignments);
    take(source_rows, assignments);
    take(block_counts, routing_blocks(tokens) * op.experts());
    take(tiles, most_tiles);
    take(tile_count, 1);
    take(counters, 1 + most_tiles);
    if (!op.allows_fp8()) return;
    take(fp8.input, tokens * op.hidden());
    take(fp8.input_scales, tokens);
    fp8.activated = static_cast<std::byte*>(activated.data);  // which no kernel then uses for 16-bit values
    take(fp8.block_scales, most_tiles * ceil_div(op.width(), kFp8BlockColumns) * kItemTokens);
  }
};

// The same with what FP8 products on mma.sync need besides.
struct Fp8Workspace {
  GroupedWorkspace grouped;
  WorkspaceParts parts;
  MatrixView unquantized;  // float32 [positions, width]
  Fp8Rows activated;

  Fp8Workspace(const MoeOp& op, int64_t tokens, int tile_tokens, std::byte* memory)
      : grouped(op, tokens, tile_tokens, memory),
        parts{memory, grouped.bytes},
        unquantized(parts.take_matrix(DType::kFloat32, grouped.activated.rows, op.width())),
        activated(
            Fp8Rows::take(parts, unquantized.rows, op.width(), ceil_div(op.width(), kFp8BlockColumns))) {}
};

// The same for native FP4 products.
struct NativeWorkspace {
  GroupedWorkspace grouped;
  WorkspaceParts parts;
  NativeRows input;    // [tokens, hidden]
  MatrixView between;  // the activation's result, or [positions, 2 * width] if the quantiser activates

  NativeWorkspace(const MoeOp& op, int64_t tokens, int tile_tokens, std::byte* memory)
      : grouped(op, tokens, tile_tokens, memory),
        parts{memory, grouped.bytes},
        input(op.gate_up, tokens, parts),
        between(op.activation == GatedActivation{}
                    ? parts.take_matrix(DType::kBFloat16, grouped.activated.rows, 2 * op.width())
                    : grouped.activated) {}
};

struct BlockScaledWorkspace : NativeWorkspace {
  NativeRows activated;  // [positions, width]

  BlockScaledWorkspace(const MoeOp& op, int64_t tokens, int tile_tokens, std::byte* memory)
      : NativeWorkspace(op, tokens, tile_tokens, memory), activated(op.down, between.rows, parts) {}
};

struct Tcgen05Workspace : NativeWorkspace {
  static constexpr int kTileTokens = 1 << 30;  // so each expert's tokens are one tile

  float* sums;
  Tcgen05Product gate_up;
  Tcgen05Product down;
  ExpertGroups groups;

  Tcgen05Workspace(const MoeOp& op, int64_t tokens, const DeviceDescription& device, std::byte* memory)
      : NativeWorkspace(op, tokens, kTileTokens, memory),
        sums(parts.take<float>(std::max(Tcgen05Product::sum_count(op.gate_up, between.rows),
                                        Tcgen05Product::sum_count(op.down, between.rows)))),
        gate_up(
            Tcgen05Product::take(parts, op.gate_up, between.rows, grouped.most_tiles, sums, true, device)),
        down(Tcgen05Product::take(parts, op.down, between.rows, grouped.most_tiles, sums, true, device)),
        groups{grouped.tiles, grouped.tile_count, parts.take<int32_t>(grouped.most_tiles + 1),
               parts.take<int32_t>(grouped.most_tiles + 1), parts.take<int32_t>(op.experts())} {
    down.input.expert_offsets = groups.first_rows;
    down.input.blockscale_offsets = groups.first_scale_rows;
  }
};

}  // namespace nybble::cuda
