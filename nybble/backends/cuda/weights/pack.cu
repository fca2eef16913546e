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

  // Two neighbouring elements: a byte of FP4 codes, or a word of bf16 values.
  template <class Pair>
  __device__ Pair pair(int64_t row, int column) const {
    const int64_t index = (row * columns + column) / 2;
    if (values != nullptr) return reinterpret_cast<const Pair*>(values)[index];
    constexpr int kPerDraw = 8 / sizeof(Pair);
    return static_cast<Pair>(generated_values(recipe, format, index / kPerDraw) >>
                             (index % kPerDraw * 8 * sizeof(Pair)));
  }

  __device__ uint8_t scale(int64_t row, int column) const {
    const int64_t index = (row * columns + column) / block_size(format);
    return values != nullptr ? scales[index] : generated_scale(recipe, format, index);
  }
};

struct Target {
  StripGeometry geometry;
  std::byte* tiles;
  float* row_factors;
  int64_t expert;
  int first_row;
  bool lookup_words;
};

// Lane t's share of 32 columns of one row.
__device__ void pack_fp4_run(const Source& source, int64_t row, int run, int t, RowPlace place,
                             std::byte* tile, bool lookup_words) {
  const bool nvfp4 = source.format == WeightFormat::kNvfp4;
  uint32_t word = 0;
  for (int index = 0; index < 4; ++index) {
    const int column = run * 32 + index * 8 + 2 * t;
    if (column >= source.columns) break;
    const uint8_t scale = source.scale(row, column);
    const auto codes = source.pair<uint8_t>(row, column);
    word |= lookup_words ? encode_lookup_pair(codes, index)
                         : encode_pair(nvfp4 ? fold_scale_into_codes(codes, scale) : codes, index);
    if (column % block_size(source.format) == 0) {
      const int block = column % kTileColumns / block_size(source.format);
      tile[scale_offset(source.format, place, block)] = std::byte{nvfp4 ? encode_nvfp4_scale(scale) : scale};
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

// One block for each row.
__global__ void pack_kernel(Source source, Target target) {
  const int64_t row = blockIdx.x;
  const RowPlace place = target.geometry.place_of(target.first_row + blockIdx.x);
  std::byte* strip = target.tiles + target.geometry.strip_offset(target.expert, place.strip);
  for (int run = threadIdx.x / 4; run * 32 < source.columns; run += blockDim.x / 4) {
    std::byte* tile = strip + run / 2 * tile_bytes(source.format);
    if (is_fp4(source.format)) {
      pack_fp4_run(source, row, run, threadIdx.x % 4, place, tile, target.lookup_words);
    } else {
      pack_bf16_run(source, row, run, threadIdx.x % 4, place, tile);
    }
  }
  if (source.format == WeightFormat::kNvfp4 && threadIdx.x == 0) {
    target.row_factors[target.geometry.row_factor_index(target.expert, place)] =
        source.global_scale * kNvfp4Correction;
  }
}

}  // namespace

void pack_rows(const WeightMatrix& source, const PackedWeight& target, int64_t expert, int64_t first_row,
               void* stream) {
  require(source.columns % 2 == 0, source.name, ": the GPU cannot hold an odd number of input columns");
  const Source rows{source.format, source.columns,      reinterpret_cast<const uint8_t*>(source.values),
                    source.scales, source.global_scale, source.recipe.value_or(WeightRecipe{})};
  const Target place{StripGeometry::of(target.shape),
                     target.data,
                     reinterpret_cast<float*>(target.data + row_factors_offset(target.shape)),
                     expert,
                     static_cast<int>(first_row),
                     target.shape.activations == Activations::kFp8};
  pack_kernel<<<static_cast<unsigned>(source.rows), 128, 0, static_cast<cudaStream_t>(stream)>>>(rows, place);
  check(cudaGetLastError(), "pack weights");
}

}  // namespace nybble::cuda
