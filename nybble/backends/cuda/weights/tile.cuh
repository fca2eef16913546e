// One lane's part of a weight tile, for each format. Constructing a tile reads it from shared memory;
// step(s) expands columns [16·s, 16·s + 16) exactly into a bf16 A operand.
#pragma once

#include "nybble/backends/cuda/ptx/async_copy.cuh"
#include "nybble/backends/cuda/weights/code_word.h"
#include "nybble/backends/cuda/weights/weight_view.cuh"

namespace nybble::cuda {
namespace detail {

// Both values of `pair` times half `which` of `scales`. The hardware picks the half for free.
__device__ inline uint32_t scale_pair(uint32_t pair, uint32_t scales, int which) {
  const auto both = bit_cast<__nv_bfloat162>(scales);
  const __nv_bfloat162 scale = which == 0 ? __low2bfloat162(both) : __high2bfloat162(both);
  return bit_cast<uint32_t>(__hmul2(bit_cast<__nv_bfloat162>(pair), scale));
}

// `scaled(pair, half)` applies this step's block scale for rows g (half 0) or g + 8.
template <class Scaled>
__device__ inline uint4 expand_step(const uint4& codes, int step, Scaled scaled) {
  const uint32_t low = step < 2 ? codes.x : codes.y;
  const uint32_t high = step < 2 ? codes.z : codes.w;
  const int pair = step % 2 * 2;
  return {scaled(decode_pair(low, pair), 0), scaled(decode_pair(high, pair), 1),
          scaled(decode_pair(low, pair + 1), 0), scaled(decode_pair(high, pair + 1), 1)};
}

}  // namespace detail

struct Nvfp4Tile {
  static constexpr WeightFormat kFormat = WeightFormat::kNvfp4;
  uint4 codes;
  uint2 scales;  // four blocks for each half

  Nvfp4Tile() = default;
  __device__ explicit Nvfp4Tile(const std::byte* tile)
      : codes(reinterpret_cast<const uint4*>(tile)[lane_index()]),
        scales(reinterpret_cast<const uint2*>(tile + kTileCodeBytes)[lane_index() / 4]) {}

  __device__ uint4 step(int index, const WeightView&) const {
    return detail::expand_step(codes, index, [&](uint32_t pair, int half) {
      const uint32_t bytes = half == 0 ? scales.x : scales.y;
      // Bytes 0 and 2, or 1 and 3. In one instruction, which the compiler would split for its two constants.
      uint32_t two_scales;
      asm("lop3.b32 %0, %1, 0x0FF00FF0, %2, 0xEA;"
          : "=r"(two_scales)
          : "r"(index % 2 == 0 ? bytes << 4 : bytes >> 4), "r"(kScaleHighBits));
      return detail::scale_pair(pair, two_scales, index / 2);
    });
  }
};

// kWide takes scales of any span, for a second multiplication.
template <bool kWide>
struct Mxfp4Tile {
  static constexpr WeightFormat kFormat = WeightFormat::kMxfp4;
  uint4 codes;
  uint32_t scales;  // two blocks for each half

  Mxfp4Tile() = default;
  __device__ explicit Mxfp4Tile(const std::byte* tile)
      : codes(reinterpret_cast<const uint4*>(tile)[lane_index()]),
        scales(reinterpret_cast<const uint32_t*>(tile + kTileCodeBytes)[lane_index() / 4]) {}

  __device__ uint4 step(int index, const WeightView& weight) const {
    const uint32_t exponents = __byte_perm(scales, 0, index < 2 ? 0x4240 : 0x4341) << 7;
    return detail::expand_step(codes, index, [&](uint32_t pair, int half) {
      if constexpr (!kWide) return detail::scale_pair(pair, exponents + weight.exponent_shift, half);
      constexpr uint32_t kTwoTo126 = 0x7E80;
      constexpr uint32_t kTwoToMinus127 = 0x00400040;  // what byte 0 means; it is subnormal in bf16
      return detail::scale_pair(detail::scale_pair(pair, kTwoTo126, 0), __vmaxu2(exponents, kTwoToMinus127),
                                half);
    });
  }
};

struct Bf16Tile {
  static constexpr WeightFormat kFormat = WeightFormat::kBFloat16;
  uint4 steps[4];

  Bf16Tile() = default;
  __device__ explicit Bf16Tile(const std::byte* tile) {
#pragma unroll
    for (int index = 0; index < 4; ++index) {
      steps[index] = reinterpret_cast<const uint4*>(tile)[index * 32 + lane_index()];
    }
  }

  __device__ uint4 step(int index, const WeightView&) const { return steps[index]; }
};

// The tiles that speed is tuned for.
template <class Tile>
constexpr bool kIsCommonFp4 = std::is_same_v<Tile, Nvfp4Tile> || std::is_same_v<Tile, Mxfp4Tile<false>>;

// Calls `use` with a value of the tile type that reads `weight`.
template <class Use>
void with_tile_type(const PackedWeight& weight, Use use) {
  if (weight.shape.format == WeightFormat::kNvfp4) return use(Nvfp4Tile{});
  if (weight.shape.format == WeightFormat::kBFloat16) return use(Bf16Tile{});
  if (has_wide_exponents(weight)) return use(Mxfp4Tile<true>{});
  use(Mxfp4Tile<false>{});
}

// A warp starts the copy of one tile. Both addresses already include the lane's 16-byte offset.
template <class Tile>
__device__ inline void copy_tile(ptx::SharedAddress target, const std::byte* source) {
  constexpr int kBytes = tile_bytes(Tile::kFormat);
#pragma unroll
  for (int offset = 0; offset < kBytes; offset += 512) {
    if (offset + 512 <= kBytes || lane_index() * 16 < kBytes - offset) {
      ptx::copy_16(target + offset, source + offset);
    }
  }
}

}  // namespace nybble::cuda
