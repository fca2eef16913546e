#pragma once

#include <algorithm>

#include "nybble/backends/cuda/native/launchers.h"
#include "nybble/backends/cuda/pipeline/launchers.h"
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
    const auto take = [&]<class Element>(Element*& pointer, int64_t count) {
      pointer = memory != nullptr ? reinterpret_cast<Element*>(memory + bytes) : nullptr;
      bytes += round_up(count * int64_t{sizeof(Element)}, 256);
    };
    const auto take_matrix = [&](int64_t columns) {
      uint16_t* values = nullptr;
      take(values, assignments * columns);
      return MatrixView::dense(values, dtype, assignments, columns);
    };
    activated = take_matrix(op.width());
    expert_outputs = take_matrix(op.hidden());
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

// The same with what native FP4 products need besides.
struct NativeWorkspace {
  GroupedWorkspace grouped;
  NativeRows input;      // [tokens, hidden]
  NativeRows activated;  // [positions, width]
  MatrixView sides;      // [positions, 2 * width]: gate and up, if the quantiser activates them
  int64_t bytes;

  NativeWorkspace(const MoeOp& op, int64_t tokens, int tile_tokens, std::byte* memory)
      : grouped(op, tokens, tile_tokens, memory),
        input(op.gate_up, tokens, after(memory, grouped.bytes)),
        activated(op.down, grouped.activated.rows, after(memory, grouped.bytes + input.bytes)),
        bytes(grouped.bytes + input.bytes + activated.bytes) {
    if (op.activation != GatedActivation{}) return;
    sides = MatrixView::dense(after(memory, bytes), DType::kBFloat16, grouped.activated.rows, 2 * op.width());
    bytes += sides.rows * sides.columns * size_of(sides.dtype);
  }

 private:
  static std::byte* after(std::byte* memory, int64_t taken) {
    return memory != nullptr ? memory + taken : nullptr;
  }
};

}  // namespace nybble::cuda
