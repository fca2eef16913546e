// Launch shapes of the ways to multiply by a packed weight. Plain C++, shared by planner and launchers.
#pragma once

#include <algorithm>

#include "nybble/backends/cuda/weights/layout.h"
#include "nybble/core/matrix_view.h"
#include "nybble/plan/kernel.h"

namespace nybble::cuda {

constexpr int kInputTileBytes = kTileColumns * 2;  // one token's share of a tile

constexpr int kUngroupedStrips = 1 << 30;

// It is of 16 bits, and can be written 16 bytes at a time.
inline bool takes_wide_stores(const MatrixView& output) {
  return output.dtype != DType::kFloat32 && output.columns % 8 == 0 && output.row_stride % 8 == 0 &&
         reinterpret_cast<uintptr_t>(output.data) % 16 == 0;
}

// A run of rows that one block multiplies by one expert.
struct alignas(16) TokenTile {
  int32_t expert;
  int32_t first;
  int32_t count;
};

struct BandPlace {
  int token_tile;
  int strip_group;
};

// The order of a dense product's work. Pieces that run together cover a band of token tiles, so that weights
// and input both come mostly from L2.
NYBBLE_HOST_DEVICE inline BandPlace place_in_band(int index, int token_tiles, int strip_groups,
                                                  int most_band_tiles = 16) {
  const int first_tile = index / (most_band_tiles * strip_groups) * most_band_tiles;
  const int within_band = index - first_tile * strip_groups;
  const int band_tiles = std::min(most_band_tiles, token_tiles - first_tile);
  return {first_tile + within_band % band_tiles, within_band / band_tiles};
}

// Blocks that start early go wherever there is room. With this much shared memory, no two share a
// multiprocessor.
inline int64_t lone_block_shared_bytes(const DeviceDescription& device) {
  return device.shared_memory_per_block / 2 + 1024;
}

// Whether so many blocks are worth spreading that way.
inline bool takes_a_processor_each(int64_t blocks, const DeviceDescription& device) {
  return device.has(Feature::kDependentLaunch) && 2 * blocks > device.processors &&
         blocks <= device.processors;
}

// The least that each of them then reserves.
inline int64_t lone_shared_bytes_for(int64_t blocks, const DeviceDescription& device) {
  return takes_a_processor_each(blocks, device) ? lone_block_shared_bytes(device) : 0;
}

// Strip products (strip_product.cuh): each warp streams part of one strip past 1 or 8 tokens.

constexpr int kMostStripWarps = 16;  // in a block
constexpr int kFewestStripWarps =
    6;  // many short blocks spread over the processors better than few long ones

NYBBLE_HOST_DEVICE constexpr int strip_stages(WeightFormat format) {
  return is_fp4(format) ? 6 : format == WeightFormat::kFp8 ? 3 : 2;
}

NYBBLE_HOST_DEVICE constexpr int strip_ring_bytes(WeightFormat format, int tokens) {
  return strip_stages(format) * (tile_bytes(format) + tokens * kInputTileBytes);
}

// How many warps share a strip: enough to keep memory busy, and few enough that the next kernel fits beside.
inline int warps_per_strip(const WeightShape& shape, int64_t strips, int tokens,
                           const DeviceDescription& device, int warps_per_processor = 24) {
  const int64_t affordable =
      device.shared_memory_per_block / 2 / strip_ring_bytes(staged_format(shape), tokens);
  const int64_t most = std::min<int64_t>({kMostStripWarps, affordable, StripGeometry::of(shape).tiles});
  const int64_t wanted =
      std::max<int64_t>(kFewestStripWarps, warps_per_processor * int64_t{device.processors} / strips);
  return static_cast<int>(std::max<int64_t>(1, std::min(wanted, most)));
}

// Bundles (linear/bundle.cu): a block takes several strips and a tile of tokens, and its warps split the
// columns.

constexpr int kMostBundleWarps = 8;
constexpr int kMostBundleStrips = 5;
constexpr int kMostBundleStages = 4;

struct BundleShape {
  int strips;  // of a block
  int warps;
  int stages;
  int stage_bytes;
  int token_tiles;
  int64_t blocks;

  // A block takes as few strips as let all blocks run at once, and none of two groups.
  static BundleShape of(const WeightShape& shape, int group_strips, int64_t tokens, int tile_tokens,
                        const DeviceDescription& device) {
    const StripGeometry geometry = StripGeometry::of(shape);
    const auto token_tiles = static_cast<int>(ceil_div(tokens, tile_tokens));
    const int warps = std::min(kMostBundleWarps, geometry.tiles);
    const auto stage_bytes = [&](int strips) {
      return round_up(tile_tokens * kInputTileBytes + strips * tile_bytes(shape.format), 128);
    };
    const auto affordable_stages = [&](int strips) {
      return static_cast<int>(device.shared_memory_per_block / warps / stage_bytes(strips));
    };
    const auto suits = [&](int strips) {
      return affordable_stages(strips) >= 2 &&
             (group_strips == kUngroupedStrips || group_strips % strips == 0);
    };
    int strips = std::min(
        {ceil_div(geometry.strips, std::max(1, device.processors / token_tiles)), kMostBundleStrips, warps});
    while (strips > 1 && !suits(strips)) --strips;
    const int stages = std::clamp(std::min(affordable_stages(strips), ceil_div(geometry.tiles, warps)), 2,
                                  kMostBundleStages);
    return {strips,      warps,
            stages,      stage_bytes(strips),
            token_tiles, int64_t{ceil_div(geometry.strips, strips)} * token_tiles};
  }

  [[nodiscard]] int64_t shared_bytes() const { return int64_t{warps} * stages * stage_bytes; }
};

// Boxes (linear/boxed.cu): a block takes kBoxStrips strips by a tile of tokens at a time.

constexpr int kBoxStrips = 8;
constexpr int kFewestBoxTokens = 32;
constexpr int kMostBoxTokens = 256;
constexpr int kMostBoxedStages = 16;
constexpr int kBoxedStaticBytes = 9 * 1024;

struct BoxedShape {
  int tile_tokens;  // 32, 64, 128 or 256
  int stages;
  int token_tiles;
  int strip_groups;

  static BoxedShape of(const WeightShape& shape, int64_t tokens, int tile_tokens,
                       const DeviceDescription& device) {
    const int64_t stages =
        (device.shared_memory_per_block - kBoxedStaticBytes) / stage_bytes(shape.format, tile_tokens);
    return {tile_tokens, static_cast<int>(std::clamp<int64_t>(stages, 2, kMostBoxedStages)),
            static_cast<int>(ceil_div(tokens, tile_tokens)),
            ceil_div(StripGeometry::of(shape).strips, kBoxStrips)};
  }

  [[nodiscard]] NYBBLE_HOST_DEVICE int items() const { return token_tiles * strip_groups; }

  // Short stages would spend their time on barriers.
  static NYBBLE_HOST_DEVICE constexpr int stage_tiles(WeightFormat format, int tokens) {
    return is_fp4(format) && tokens <= 128 ? 2 : 1;
  }

  // wgmma's swizzle repeats every 1024 bytes, so stages start on such boundaries.
  static NYBBLE_HOST_DEVICE constexpr int stage_bytes(WeightFormat format, int tokens) {
    return round_up(
        stage_tiles(format, tokens) * (tokens * kInputTileBytes + kBoxStrips * tile_bytes(format)), 1024);
  }
};

// Tiled products (tiled_product.cuh): a block multiplies several strips by a tile of tokens that it shares.

struct Tiling {
  static constexpr int kWarps = 4;
  int tokens;
  int strips_per_warp;
  int stages;
  int token_bytes = kInputTileBytes;  // of a stage

  static NYBBLE_HOST_DEVICE constexpr Tiling of(WeightFormat format, int tokens) {
    // More strips reuse each fragment of the input, which matters once tensor cores are the limit.
    const int strips = tokens >= 32 ? 2 : 1;
    if (!is_fp4(format)) return {tokens, strips, 3};
    // Two blocks must fit in the 100 KiB of the smaller GPUs' multiprocessors.
    return {tokens, strips, tokens >= 64 ? 3 : tokens >= 32 ? 4 : 6};
  }

  // A token's codes are followed by its scales, and padded so that the tokens of one load use different
  // banks.
  static NYBBLE_HOST_DEVICE constexpr Tiling native(WeightFormat format, int tokens) {
    Tiling tiling = of(format, tokens);
    tiling.token_bytes = format == WeightFormat::kNvfp4 ? 48 : 96;
    return tiling;
  }

  // Likewise, with one float32 scale.
  static NYBBLE_HOST_DEVICE constexpr Tiling fp8(WeightFormat format, int tokens) {
    Tiling tiling = of(format, tokens);
    tiling.token_bytes = kTileColumns + 16;
    return tiling;
  }

  [[nodiscard]] NYBBLE_HOST_DEVICE constexpr int strips() const { return kWarps * strips_per_warp; }
  [[nodiscard]] NYBBLE_HOST_DEVICE constexpr int stage_bytes(WeightFormat format) const {
    return tokens * token_bytes + strips() * tile_bytes(format);
  }
  [[nodiscard]] constexpr int shared_bytes(WeightFormat format) const { return stages * stage_bytes(format); }
};

}  // namespace nybble::cuda
