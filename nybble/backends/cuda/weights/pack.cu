// Writes checkpoint-order rows into the layout of layout.h.
#include "nybble/backends/cuda/launch.cuh"
#include "nybble/backends/cuda/weights/code_word.h"
#include "nybble/backends/cuda/weights/layout.h"
#include "nybble/backends/cuda/weights/lookup_word.h"
#include "nybble/backends/cuda/weights/pack.h"

namespace nybble::cuda {
namespace {

// Dense rows in device memory, or a recipe when `values` is null.
struct Source {
  WeightFormat format;
  int64_t columns;
  const uint8_t* values;
  const uint8_t* scales;
  float global_scale;
  WeightRecipe recipe;
  const float* fp8_scales;  // [rows, fp8_scales_per_row]
  int fp8_scales_per_row;

  // Two neighbouring elements: a byte of FP4 codes, two of FP8 codes, or a word of bf16 values.
  template <class Pair>
  __device__ Pair pair(int64_t row, int column) const {
    const int64_t index = (row * columns + column) / 2;
    if (values != nullptr) return reinterpret_cast<const Pair*>(values)[index];
    constexpr int kPerDraw = 8 / sizeof(Pair);
    const uint64_t draw = format == WeightFormat::kFp8 ? generated_fp8_values(recipe, index / kPerDraw)
                                                       : generated_values(recipe, format, index / kPerDraw);
    return static_cast<Pair>(draw >> (index % kPerDraw * 8 * sizeof(Pair)));
  }

  __device__ uint8_t scale(int64_t row, int column) const {
    const int64_t index = (row * columns + column) / block_size(format);
    return values != nullptr ? scales[index] : generated_scale(recipe, format, index);
  }

  __device__ float fp8_scale(int64_t row, int block) const {
    if (values != nullptr) return fp8_scales[row * fp8_scales_per_row + block];
    return generated_fp8_scale(recipe, row / kFp8WeightBlock * fp8_scales_per_row + block);
  }
};

// One row's FP8 scales, divided between its row factor and its tiles.
class Fp8RowScales {
 public:
  __device__ Fp8RowScales(const Source& source, int64_t row) : source_(source), row_(row) {
    for (int block = 0; block < source.fp8_scales_per_row; ++block) {
      greatest_ = fmaxf(greatest_, fabsf(source.fp8_scale(row, block)));
    }
  }

  __device__ float row_factor() const { return in_blocks() ? 1 : source_.fp8_scale(row_, 0); }

  __device__ bool counts_as_zeros(int tile) const {
    return in_blocks() && !(fabsf(block_scale(tile)) > greatest_ * kLeastFp8ScaleRatio);
  }

  __device__ float unit(int tile) const {
    if (!in_blocks() || greatest_ == 0) return 1;
    return counts_as_zeros(tile) ? greatest_ : block_scale(tile);
  }

 private:
  __device__ bool in_blocks() const { return source_.fp8_scales_per_row > 1; }
  __device__ float block_scale(int tile) const {
    return source_.fp8_scale(row_, tile * kTileColumns / kFp8WeightBlock);
  }

  const Source& source_;
  int64_t row_;
  float greatest_ = 0;
};

struct Target {
  StripGeometry geometry;
  std::byte* tiles;
  float* row_factors;
  int64_t expert;
  int first_row;
  Activations activations;
};

// Lane t's share of 32 columns of one row.
__device__ void pack_fp4_run(const Source& source, int64_t row, int run, int t, RowPlace place,
                             std::byte* tile, Activations activations) {
  const bool nvfp4 = source.format == WeightFormat::kNvfp4;
  const bool native = activations == Activations::kNativeFp4;
  uint32_t word = 0;
  for (int index = 0; index < 4; ++index) {
    const int column = run * 32 + (native ? 8 * t + 2 * index : 8 * index + 2 * t);
    if (column >= source.columns) break;
    const uint8_t scale = source.scale(row, column);
    auto codes = source.pair<uint8_t>(row, column);
    if (nvfp4) codes = fold_scale_into_codes(codes, scale);
    if (native) {
      word |= uint32_t{codes} << 8 * index;
    } else {
      word |= activations == Activations::kFp8 ? encode_lookup_pair(codes, index) : encode_pair(codes, index);
    }
    if (column % block_size(source.format) == 0) {
      const int block = column % kTileColumns / block_size(source.format);
      const uint8_t stored = !nvfp4 ? scale : native ? scale & 0x7F : encode_nvfp4_scale(scale);
      tile[scale_offset(source.format, place, block)] = std::byte{stored};
    }
  }
  *reinterpret_cast<uint32_t*>(tile + code_word_offset(place, run % 2, t)) = word;
}

__device__ void pack_bf16_run(const Source& source, int64_t row, int run, int t, RowPlace place,
                              std::byte* tile) {
  for (int column = run * 32 + 2 * t; column < run * 32 + 32 && column < source.columns; column += 8) {
    *reinterpret_cast<uint32_t*>(tile + bf16_pair_offset(place, column % kTileColumns / 2)) =
        source.pair<uint32_t>(row, column);
  }
}

__device__ void pack_fp8_run(const Source& source, int64_t row, int run, int t, RowPlace place,
                             std::byte* tile) {
  uint32_t words[2] = {};
  for (int index = 0; index < 4 && run * 32 + index * 8 + 2 * t < source.columns; ++index) {
    const uint32_t codes = source.pair<uint16_t>(row, run * 32 + index * 8 + 2 * t);
    words[0] |= (codes & 0xFF) << 8 * index;
    words[1] |= codes >> 8 << 8 * index;
  }
  for (int parity = 0; parity < 2; ++parity) {
    *reinterpret_cast<uint32_t*>(tile + fp8_word_offset(place, run % 2, t, parity)) = words[parity];
  }
}

// The whole block. Returns the row's factor.
__device__ float pack_fp8_row(const Source& source, int64_t row, RowPlace place, int tiles,
                              std::byte* strip) {
  const Fp8RowScales scales(source, row);
  for (int run = threadIdx.x / 4; run * 32 < source.columns; run += blockDim.x / 4) {
    const int index = run / 2;
    std::byte* tile = strip + index * tile_bytes(WeightFormat::kFp8);
    if (!scales.counts_as_zeros(index)) pack_fp8_run(source, row, run, threadIdx.x % 4, place, tile);
    if (place.group != 0 || threadIdx.x % 8 != 0) continue;
    auto& factors = *reinterpret_cast<TileFactors*>(tile + kFp8TileCodeBytes);
    factors.closing[place.half] = scales.unit(index);
    factors.onward[place.half] = scales.unit(index) / (index + 1 < tiles ? scales.unit(index + 1) : 1);
  }
  return scales.row_factor();
}

// One block for each row.
__global__ void pack_kernel(Source source, Target target) {
  const int64_t row = blockIdx.x;
  const RowPlace place = target.geometry.place_of(target.first_row + blockIdx.x);
  std::byte* strip = target.tiles + target.geometry.strip_offset(target.expert, place.strip);
  float factor = source.global_scale * (target.activations == Activations::kNativeFp4 ? 1 : kNvfp4Correction);
  if (source.format == WeightFormat::kFp8) {
    factor = pack_fp8_row(source, row, place, target.geometry.tiles, strip);
  } else {
    for (int run = threadIdx.x / 4; run * 32 < source.columns; run += blockDim.x / 4) {
      std::byte* tile = strip + run / 2 * tile_bytes(source.format);
      if (is_fp4(source.format)) {
        pack_fp4_run(source, row, run, threadIdx.x % 4, place, tile, target.activations);
      } else {
        pack_bf16_run(source, row, run, threadIdx.x % 4, place, tile);
      }
    }
  }
  if (has_row_factors(source.format) && threadIdx.x == 0) {
    target.row_factors[target.geometry.row_factor_index(target.expert, place)] = factor;
  }
}

// The same for RowsGeometry.
__global__ void pack_plain_rows_kernel(Source source, Target target) {
  const int64_t row = blockIdx.x;
  const RowPlace place = target.geometry.place_of(target.first_row + blockIdx.x);
  const RowsGeometry rows = RowsGeometry::of(target.geometry, source.format);
  const bool nvfp4 = source.format == WeightFormat::kNvfp4;
  std::byte* codes = target.tiles + rows.code_offset(target.expert, rows.row_of(place));
  for (int column = 2 * threadIdx.x; column < source.columns; column += 2 * blockDim.x) {
    const uint8_t scale = source.scale(row, column);
    const auto pair = source.pair<uint8_t>(row, column);
    codes[column / 2] = std::byte{nvfp4 ? fold_scale_into_codes(pair, scale) : pair};
    if (column % block_size(source.format) != 0) continue;
    target.tiles[rows.scale_offset(target.expert, rows.row_of(place), column / block_size(source.format))] =
        static_cast<std::byte>(nvfp4 ? scale & 0x7F : scale);
  }
  if (nvfp4 && threadIdx.x == 0)
    target.row_factors[target.geometry.row_factor_index(target.expert, place)] = source.global_scale;
}

}  // namespace

void pack_rows(const WeightMatrix& source, const PackedWeight& target, int64_t expert, int64_t first_row,
               void* stream) {
  require(source.columns % 2 == 0, source.name, ": the GPU cannot hold an odd number of input columns");
  const Source rows{source.format,
                    source.columns,
                    reinterpret_cast<const uint8_t*>(source.values),
                    source.scales,
                    source.global_scale,
                    source.recipe.value_or(WeightRecipe{}),
                    reinterpret_cast<const float*>(source.fp8_scales.data),
                    static_cast<int>(fp8_scales_per_row(source))};
  const Target place{StripGeometry::of(target.shape),
                     target.data,
                     reinterpret_cast<float*>(target.data + row_factors_offset(target.shape)),
                     expert,
                     static_cast<int>(first_row),
                     target.shape.activations};
  const auto kernel = has_plain_rows(target.shape) ? pack_plain_rows_kernel : pack_kernel;
  kernel<<<static_cast<unsigned>(source.rows), 128, 0, static_cast<cudaStream_t>(stream)>>>(rows, place);
  check(cudaGetLastError(), "pack weights");
}

}  // namespace nybble::cuda
