// The blocks of a tiled product on quantised input: one for each group of strips and each tile of tokens,
// dense or grouped by expert.
#pragma once

#include "nybble/backends/cuda/pipeline/launchers.h"

namespace nybble::cuda {

struct BlockWork {
  TokenTile tile;  // with no tokens, the block has nothing to do
  int strip_group;
};

struct TiledWork {
  GroupedTokens grouped;  // all null for a dense product; without source_rows, the input is grouped too
  int dense_tokens;
  int strip_groups;
  int group_strips;  // see LinearOp::groups. The input has all of one group's tokens, and then the next's

  static TiledWork of(const GroupedTokens& grouped, int64_t rows, const StripGeometry& weight,
                      const Tiling& tiling, int group_strips) {
    return {grouped, static_cast<int>(rows), ceil_div(weight.strips, tiling.strips()), group_strips};
  }

  [[nodiscard]] dim3 blocks(int tile_tokens, int64_t most_grouped_tiles) const {
    return dim3(strip_groups *
                (grouped.tiles != nullptr ? most_grouped_tiles : ceil_div(dense_tokens, tile_tokens)));
  }

  template <int kTokens>
  __device__ BlockWork of_block() const {
    if (grouped.tiles == nullptr) {
      const auto [tile, strip_group] =
          place_in_band(blockIdx.x, ceil_div(dense_tokens, kTokens), strip_groups);
      return {{0, tile * kTokens, min(kTokens, dense_tokens - tile * kTokens)}, strip_group};
    }
    const int tile = blockIdx.x / strip_groups;
    if (tile >= *grouped.tile_count) return {};
    return {grouped.tiles[tile], static_cast<int>(blockIdx.x % strip_groups)};
  }

  // Gives the input row of each of a block's tokens.
  __device__ auto input_rows(int first_token, int first_strip) const {
    return [sources = grouped.source_rows, first = first_token + first_strip / group_strips * dense_tokens](
               int token) { return sources != nullptr ? sources[first + token] : first + token; };
  }
};

}  // namespace nybble::cuda
