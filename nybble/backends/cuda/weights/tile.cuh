// One lane's part of a weight tile, for each format. Constructing a tile reads it from shared memory;
// step(s) expands columns [16·s, 16·s + 16) exactly into an A operand of the tile's Element.
#pragma once

#include "nybble/backends/cuda/ptx/architecture.cuh"
#include "nybble/backends/cuda/ptx/mma.cuh"
#include "nybble/backends/cuda/weights/code_word.h"
#include "nybble/backends/cuda/weights/lookup_word.h"
#include "nybble/backends/cuda/weights/weight_view.cuh"

namespace nybble::cuda {
namespace detail {

// As bf16 values.
constexpr uint32_t kTwoTo120 = 0x7B80;
constexpr uint32_t kTwoTo126 = 0x7E80;
constexpr uint32_t kTwoToMinus127 = 0x00400040;  // twice; it is what UE8M0 byte 0 means, and is subnormal

// Both values of `pair` times half `which` of `scales`. The hardware picks the half for free.
template <class Element>
__device__ inline uint32_t scale_pair(uint32_t pair, uint32_t scales, int which) {
  if constexpr (std::is_same_v<Element, Fp16>) {
    const auto both = bit_cast<__half2>(scales);
    return bit_cast<uint32_t>(
        __hmul2(bit_cast<__half2>(pair), which == 0 ? __low2half2(both) : __high2half2(both)));
  } else {
    const auto both = bit_cast<__nv_bfloat162>(scales);
    const __nv_bfloat162 scale = which == 0 ? __low2bfloat162(both) : __high2bfloat162(both);
    return bit_cast<uint32_t>(__hmul2(bit_cast<__nv_bfloat162>(pair), scale));
  }
}

// `expand(word, pair, half)` gives one pair of a word of rows g (half 0) or g + 8, with its block scale.
template <class Expand>
__device__ inline uint4 expand_step(const uint4& codes, int step, Expand expand) {
  const uint32_t low = step < 2 ? codes.x : codes.y;
  const uint32_t high = step < 2 ? codes.z : codes.w;
  const int pair = step % 2 * 2;
  return {expand(low, pair, 0), expand(high, pair, 1), expand(low, pair + 1, 0), expand(high, pair + 1, 1)};
}

}  // namespace detail

// The block scales of this lane's row in one half of an FP4 tile, the first in the lowest byte.
template <WeightFormat kFormat>
__device__ inline uint32_t row_scales(const std::byte* tile, int half) {
  using Bytes = std::conditional_t<kFormat == WeightFormat::kNvfp4, uint32_t, uint16_t>;
  return *reinterpret_cast<const Bytes*>(tile + scale_offset(kFormat, {0, half, lane_index() / 4}, 0));
}

template <class Expanded>
struct Nvfp4Tile {
  using Element = Expanded;
  static constexpr WeightFormat kFormat = WeightFormat::kNvfp4;
  uint4 codes;
  uint2 scales;  // four blocks for each half

  Nvfp4Tile() = default;
  __device__ explicit Nvfp4Tile(const std::byte* tile)
      : codes(reinterpret_cast<const uint4*>(tile)[lane_index()]),
        scales(reinterpret_cast<const uint2*>(tile + kTileCodeBytes)[lane_index() / 4]) {}

  __device__ uint4 step(int index, const WeightView&) const {
    return detail::expand_step(codes, index, [&](uint32_t word, int pair, int half) {
      const uint32_t bytes = half == 0 ? scales.x : scales.y;
      uint32_t two_scales;  // bytes 0 and 2, or 1 and 3
      if constexpr (std::is_same_v<Element, Fp16>) {
        two_scales = (index % 2 == 0 ? bytes << 7 : bytes >> 1) & 0x7F807F80;
        return detail::scale_pair<Fp16>(decode_fp16_pair(word, pair), two_scales, index / 2);
      } else {
        // In one instruction, which the compiler would split for its two constants.
        asm("lop3.b32 %0, %1, 0x0FF00FF0, %2, 0xEA;"
            : "=r"(two_scales)
            : "r"(index % 2 == 0 ? bytes << 4 : bytes >> 4), "r"(kScaleHighBits));
        return detail::scale_pair<Bf16>(decode_pair(word, pair), two_scales, index / 2);
      }
    });
  }
};

// What the MXFP4 tiles read.
struct Mxfp4Codes {
  static constexpr WeightFormat kFormat = WeightFormat::kMxfp4;
  uint4 codes;
  uint32_t scales;  // two blocks for each half

  Mxfp4Codes() = default;
  __device__ explicit Mxfp4Codes(const std::byte* tile)
      : codes(reinterpret_cast<const uint4*>(tile)[lane_index()]),
        scales(reinterpret_cast<const uint32_t*>(tile + kTileCodeBytes)[lane_index() / 4]) {}

  // A step's UE8M0 bytes for the two halves, in 16 bits each.
  __device__ uint32_t exponents(int step) const { return __byte_perm(scales, 0, step < 2 ? 0x4240 : 0x4341); }

  // Of lookup words: columns [32·run, 32·run + 32) exactly, as an E5M2 A operand in the order of fp8_place().
  __device__ uint4 fp8_run(int run, const WeightView& weight) const {
    const auto offset = static_cast<uint32_t>(kWidestFp8Span - weight.greatest_exponent);
    const auto expand = [&](uint32_t word, int half) {
      // One dot product both picks the scale's byte and adds the offset.
      return decode_lookup_word(word, __dp4a(scales, 1U << 8 * (2 * half + run), offset));
    };
    const Fp8Codes low = expand(run == 0 ? codes.x : codes.y, 0);
    const Fp8Codes high = expand(run == 0 ? codes.z : codes.w, 1);
    return {low.first, high.first, low.second, high.second};
  }
};

// kLookupWords reads a weight that was packed for FP8 activations.
template <bool kLookupWords>
struct Mxfp4Tile : Mxfp4Codes {
  using Element = Bf16;
  using Mxfp4Codes::Mxfp4Codes;

  __device__ uint4 step(int index, const WeightView& weight) const {
    const uint32_t two_scales = (exponents(index) << 7) + weight.exponent_shift;
    return detail::expand_step(codes, index, [&](uint32_t word, int pair, int half) {
      return detail::scale_pair<Bf16>(kLookupWords ? decode_lookup_pair(word, pair) : decode_pair(word, pair),
                                      two_scales, half);
    });
  }
};

// Takes scales of any span, for a second multiplication. Its steps are bf16, whatever the input is.
template <class Input>
struct WideMxfp4Tile : Mxfp4Codes {
  using Element = Input;
  using Mxfp4Codes::Mxfp4Codes;

  __device__ uint4 step(int index, const WeightView&) const {
    const uint32_t two_scales = __vmaxu2(exponents(index) << 7, detail::kTwoToMinus127);
    return detail::expand_step(codes, index, [&](uint32_t word, int pair, int half) {
      return detail::scale_pair<Bf16>(detail::scale_pair<Bf16>(decode_pair(word, pair), detail::kTwoTo126, 0),
                                      two_scales, half);
    });
  }
};

// The greatest scale becomes 2^15, which gives the same expanded weights as in bf16.
struct Mxfp4Fp16Tile : Mxfp4Codes {
  using Element = Fp16;
  using Mxfp4Codes::Mxfp4Codes;

  __device__ uint4 step(int index, const WeightView& weight) const {
    const uint32_t shift = __byte_perm(30 - weight.greatest_exponent, 0, 0x1010);
    // Blocks of zeros may have any lower scale.
    const uint32_t two_scales = __viaddmax_s16x2(exponents(index), shift, 0) << 10;
    return detail::expand_step(codes, index, [&](uint32_t word, int pair, int half) {
      return detail::scale_pair<Fp16>(decode_fp16_pair(word, pair), two_scales, half);
    });
  }
};

struct Bf16Tile {
  using Element = Bf16;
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

// E4M3 codes, without their scales: kernels apply `factors` to the sums.
struct Fp8Tile {
  using Element = Bf16;
  static constexpr WeightFormat kFormat = WeightFormat::kFp8;
  uint4 runs[2];
  TileFactors factors;

  Fp8Tile() = default;
  __device__ explicit Fp8Tile(const std::byte* tile)
      : runs{reinterpret_cast<const uint4*>(tile)[lane_index()],
             reinterpret_cast<const uint4*>(tile)[32 + lane_index()]},
        factors(*reinterpret_cast<const TileFactors*>(tile + kFp8TileCodeBytes)) {}

  __device__ uint4 step(int index, const WeightView&) const {
    const uint4& run = runs[index / 2];
    const auto expand = [](uint32_t even, uint32_t odd, int pair) {
      // Each code fills 16 bits with its sign above it, so one shift moves both into place.
      const uint32_t extended = select_bytes(even, odd, 0xC480 + 0x1111 * pair);
      return detail::scale_pair<Bf16>(extended << 4 & 0x87F087F0, detail::kTwoTo120, 0);
    };
    const int pair = index % 2 * 2;
    return {expand(run.x, run.z, pair), expand(run.y, run.w, pair), expand(run.x, run.z, pair + 1),
            expand(run.y, run.w, pair + 1)};
  }

  __device__ float2 factors_after(bool last) const {
    return last ? float2{factors.closing[0], factors.closing[1]}
                : float2{factors.onward[0], factors.onward[1]};
  }
};

// Multiplies the rows of a C operand's two halves.
__device__ inline void scale_halves(float (&sums)[4], float2 factors) {
#pragma unroll
  for (int index = 0; index < 4; ++index) sums[index] *= index < 2 ? factors.x : factors.y;
}

// Reads a weight that was packed for native FP4, for the few tokens that stay in bf16.
template <WeightFormat kStored>
struct NativeWordTile {
  using Element = Bf16;
  static constexpr WeightFormat kFormat = kStored;
  static constexpr int kBlocks = kTileColumns / block_size(kFormat);
  uint4 codes;         // byte i of a word is pair i
  uint32_t scales[2];  // of each half

  NativeWordTile() = default;
  // The four lanes of a group hold the words of a run.
  __device__ explicit NativeWordTile(const std::byte* tile) {
    const uint4* group = reinterpret_cast<const uint4*>(tile) + lane_index() / 4 * 4;
    const auto gather = [&](uint32_t uint4::*word) {
      return own_pairs({group[0].*word, group[1].*word, group[2].*word, group[3].*word});
    };
    codes = {gather(&uint4::x), gather(&uint4::y), gather(&uint4::z), gather(&uint4::w)};
    for (int half = 0; half < 2; ++half) scales[half] = row_scales<kFormat>(tile, half);
  }

  __device__ uint4 step(int index, const WeightView&) const {
    return detail::expand_step(codes, index, [&](uint32_t word, int pair, int half) {
      const uint32_t byte = scales[half] >> index * kBlocks / 4 * 8 & 0xFF;
      const uint32_t scale = kFormat == WeightFormat::kNvfp4
                                 ? detail::scale_pair<Bf16>(byte << 4, detail::kTwoTo120, 0)
                                 : max(byte << 7, detail::kTwoToMinus127 & 0xFFFF);
      const uint32_t values = decode_stored_pair(static_cast<uint8_t>(word >> 8 * pair));
      return detail::scale_pair<Bf16>(detail::scale_pair<Bf16>(values, detail::kTwoTo126, 0), scale, 0);
    });
  }

  // Of a row's run of 32 columns: byte t of each word.
  __device__ static uint32_t own_pairs(uint4 run) {
    const uint32_t byte_t = 0x40 + 0x11 * (lane_index() % 4);
    return select_bytes(select_bytes(run.x, run.y, byte_t), select_bytes(run.z, run.w, byte_t), 0x5410);
  }
};

// The same for a weight in plain rows, of which shared memory has [row][32 bytes] and then [row][4 scales].
template <WeightFormat kStored>
struct RowsTile : NativeWordTile<kStored> {
  static constexpr WeightFormat kFormat = WeightFormat::kNvfp4;  // see staged_format()

  RowsTile() = default;
  // `index` counts the tiles of its strip.
  __device__ RowsTile(const std::byte* tile, int index) {
    const uint4* runs = reinterpret_cast<const uint4*>(tile) + lane_index() / 4 * 2;
    this->codes = {this->own_pairs(runs[0]), this->own_pairs(runs[1]), this->own_pairs(runs[16]),
                   this->own_pairs(runs[17])};
    const auto* words = reinterpret_cast<const uint32_t*>(tile + kTileCodeBytes) + lane_index() / 4;
    for (int half = 0; half < 2; ++half)
      this->scales[half] = words[8 * half] >> index * this->kBlocks % 4 * 8;
  }
};

template <class Tile>
constexpr bool kReadsPlainRows = std::is_constructible_v<Tile, const std::byte*, int>;

// Only GPUs with tcgen05 have weights in plain rows, and Hopper tests them. Others' kernels stay empty.
template <class Tile>
constexpr bool kIsNeverLaunched = kReadsPlainRows<Tile> &&
                                  (kCompiledCapability < 90 || kCompiledCapability >= 120);

// Only bf16 holds such a tile's weights, so it takes each fp16 input value as the sum of two bf16 values.
template <class Tile>
constexpr bool kSplitsInput = std::is_same_v<Tile, WideMxfp4Tile<Fp16>>;

// The tiles that speed is tuned for.
template <class Tile>
constexpr bool kIsCommonFp4 = is_fp4(Tile::kFormat) &&
                              !std::is_same_v<Tile, WideMxfp4Tile<typename Tile::Element>> &&
                              !std::is_same_v<Tile, NativeWordTile<Tile::kFormat>> && !kReadsPlainRows<Tile>;

// sums += one step of a Tile times 8 tokens, as ptx::mma takes them.
template <class Tile>
__device__ inline void multiply_step(float (&sums)[4], const uint4& step, uint32_t b0, uint32_t b1) {
  if constexpr (kSplitsInput<Tile>) {
    const float4 input = unpack<Fp16>(b0, b1);
    const uint2 rounded{pack_bf16(input.x, input.y), pack_bf16(input.z, input.w)};
    const float4 taken = unpack<Bf16>(rounded.x, rounded.y);
    ptx::mma<Bf16>(sums, step, rounded.x, rounded.y);
    ptx::mma<Bf16>(sums, step, pack_bf16(input.x - taken.x, input.y - taken.y),
                   pack_bf16(input.z - taken.z, input.w - taken.w));
  } else {
    ptx::mma<typename Tile::Element>(sums, step, b0, b1);
  }
}

// Calls `use` with a value of the tile type that reads `weight` for an input of `dtype`.
template <class Use>
void with_tile_type(const PackedWeight& weight, DType dtype, Use use) {
  const bool fp16 = dtype == DType::kFloat16;
  if (weight.shape.format == WeightFormat::kBFloat16) return use(Bf16Tile{});
  if (weight.shape.format == WeightFormat::kFp8) return use(Fp8Tile{});
  if (weight.shape.format == WeightFormat::kNvfp4)
    return fp16 ? use(Nvfp4Tile<Fp16>{}) : use(Nvfp4Tile<Bf16>{});
  if (has_wide_exponents(weight, dtype))
    return fp16 ? use(WideMxfp4Tile<Fp16>{}) : use(WideMxfp4Tile<Bf16>{});
  return fp16 ? use(Mxfp4Fp16Tile{}) : use(Mxfp4Tile<false>{});
}

// The same for kernels that also take weights packed for FP8 activations.
template <class Use>
void with_expert_tile_type(const PackedWeight& weight, DType dtype, Use use) {
  if (has_lookup_words(weight.shape)) return use(Mxfp4Tile<true>{});
  with_tile_type(weight, dtype, use);
}

// For kernels that also take weights in plain rows. Returns false, without calling `use`, for any other.
template <class Use>
bool with_rows_tile(const PackedWeight& weight, Use use) {
  if (!has_plain_rows(weight.shape)) return false;
  const bool nvfp4 = weight.shape.format == WeightFormat::kNvfp4;
  nvfp4 ? use(RowsTile<WeightFormat::kNvfp4>{}) : use(RowsTile<WeightFormat::kMxfp4>{});
  return true;
}

// The same for either layout of native FP4.
template <class Use>
bool with_native_word_tile(const PackedWeight& weight, Use use) {
  if (weight.shape.activations != Activations::kNativeFp4) return with_rows_tile(weight, use);
  const bool nvfp4 = weight.shape.format == WeightFormat::kNvfp4;
  nvfp4 ? use(NativeWordTile<WeightFormat::kNvfp4>{}) : use(NativeWordTile<WeightFormat::kMxfp4>{});
  return true;
}

}  // namespace nybble::cuda
