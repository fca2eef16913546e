// One block for each group of strips and each tile of tokens, dense or grouped by expert.
#include "nybble/backends/cuda/launch.cuh"
#include "nybble/backends/cuda/native/operands.cuh"
#include "nybble/backends/cuda/product/tiled_product.cuh"
#include "nybble/backends/cuda/ptx/dependent_launch.cuh"
#include "nybble/backends/cuda/quantize/launchers.h"

namespace nybble::cuda {
namespace {

struct Parameters {
  WeightView weight;
  NativeRows input;
  float input_scale;
  OutputView output;
  GatedActivation activation;
  bool keeps_sides;
  GroupedTokens grouped;
  int dense_tokens;
  int strip_groups;
  int group_strips;
};

struct BlockWork {
  TokenTile tile;  // with no tokens, the block has nothing to do
  int strip_group;
};

template <int kTokens>
__device__ BlockWork find_work(const Parameters& parameters) {
  if (parameters.grouped.tiles == nullptr) {
    const auto [tile, strip_group] =
        place_in_band(blockIdx.x, ceil_div(parameters.dense_tokens, kTokens), parameters.strip_groups);
    return {{0, tile * kTokens, min(kTokens, parameters.dense_tokens - tile * kTokens)}, strip_group};
  }
  const int tile = blockIdx.x / parameters.strip_groups;
  if (tile >= *parameters.grouped.tile_count) return {};
  return {parameters.grouped.tiles[tile], static_cast<int>(blockIdx.x % parameters.strip_groups)};
}

template <class Tile, int kTokens>
__global__ void __launch_bounds__(Tiling::kWarps * 32)
    native_product_kernel(const __grid_constant__ Parameters parameters) {
// Hopper's code holds the twin, for tests. No other GPU is ever given this kernel.
#if defined(NYBBLE_HAS_BLOCK_SCALED_MMA) || __CUDA_ARCH__ == 900
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();  // only after the wait: the combine reads the routing before its own
  const BlockWork work = find_work<kTokens>(parameters);
  const TokenTile& tile = work.tile;
  if (tile.count == 0) return;

  TiledProduct<Tile, kTokens, NativeInput<Tile, kTokens>> product(parameters.weight, tile.expert,
                                                                  work.strip_group, tile.count);
  product.prefetch_weights();
  const int32_t* source_rows = parameters.grouped.source_rows;
  const int group = work.strip_group * Tiling::of(Tile::kFormat, kTokens).strips() / parameters.group_strips;
  const int first_row = tile.first + group * parameters.dense_tokens;
  product.multiply({parameters.input, tile.count, [&](int token) {
                      return source_rows != nullptr ? source_rows[first_row + token] : first_row + token;
                    }});
  product.scale_sums(parameters.input_scale);
  if (parameters.keeps_sides) return product.store_sides(parameters.output, tile.first);
  product.store(parameters.activation, parameters.output, tile.first);
#endif
}

}  // namespace

void launch_native_quantizer(const MatrixView& values, const PackedWeight& weight, const NativeRows& target,
                             const LaunchContext& context) {
  const QuantizeOp op{.shape = target.shape,
                      .silu_and_mul = values.columns != weight.shape.columns,
                      .zero_columns = target.shape.columns - weight.shape.columns};
  launch_quantize_under(1 / weight.input_scale, op, {values, target.view}, context);
}

template <int kTokens>
void launch_native_product(const NativeProduct& product, const LaunchContext& context) {
  const WeightFormat format = product.weight.shape.format;
  const Tiling tiling = Tiling::native(format, kTokens);
  const WeightView weight = WeightView::of(product.weight);
  const Parameters parameters{weight,
                              product.input,
                              product.weight.input_scale,
                              OutputView::of(product.output),
                              product.activation,
                              product.output.columns != weight.geometry.outputs,
                              product.grouped,
                              static_cast<int>(product.output.rows),
                              ceil_div(weight.geometry.strips, tiling.strips()),
                              product.group_strips};
  const int64_t tiles =
      product.grouped.tiles != nullptr ? product.most_tiles : ceil_div(product.output.rows, kTokens);
  launch(format == WeightFormat::kNvfp4 ? native_product_kernel<NativeTile<WeightFormat::kNvfp4>, kTokens>
                                        : native_product_kernel<NativeTile<WeightFormat::kMxfp4>, kTokens>,
         {dim3(tiles * parameters.strip_groups), Tiling::kWarps * 32, tiling.shared_bytes(format)}, context,
         parameters);
}

template void launch_native_product<16>(const NativeProduct&, const LaunchContext&);
template void launch_native_product<64>(const NativeProduct&, const LaunchContext&);

}  // namespace nybble::cuda
