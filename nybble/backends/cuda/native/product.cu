// One block for each group of strips and each tile of tokens, dense or grouped by expert.
#include "nybble/backends/cuda/launch.cuh"
#include "nybble/backends/cuda/native/operands.cuh"
#include "nybble/backends/cuda/product/tiled_product.cuh"
#include "nybble/backends/cuda/product/tiled_work.cuh"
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
  TiledWork work;
};

template <class Tile, int kTokens>
__global__ void __launch_bounds__(Tiling::kWarps * 32)
    native_product_kernel(const __grid_constant__ Parameters parameters) {
// Hopper's code holds the twin, for tests. No other GPU is ever given this kernel.
#if defined(NYBBLE_HAS_BLOCK_SCALED_MMA) || __CUDA_ARCH__ == 900
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();  // only after the wait: the combine reads the routing before its own
  const auto [tile, strip_group] = parameters.work.of_block<kTokens>();
  if (tile.count == 0) return;

  using Input = NativeInput<Tile, kTokens>;
  TiledProduct<Tile, kTokens, Input> product(parameters.weight, tile.expert, strip_group, tile.count);
  product.prefetch_weights();
  const int first_strip = strip_group * Input::kTiling.strips();
  product.multiply({parameters.input, tile.count, parameters.work.input_rows(tile.first, first_strip)});
  product.scale_sums(parameters.input_scale);
  if (parameters.keeps_sides) return product.store_sides(parameters.output, tile.first);
  product.store(parameters.activation, parameters.output, tile.first);
#endif
}

}  // namespace

void launch_native_quantizer(const MatrixView& values, const PackedWeight& weight,
                             const BlockScaledShape& shape, const BlockScaledView& target,
                             const LaunchContext& context) {
  const QuantizeOp op{.shape = shape,
                      .silu_and_mul = values.columns != weight.shape.columns,
                      .zero_columns = shape.columns - weight.shape.columns};
  launch_quantize_under(1 / weight.input_scale, op, {values, target}, context);
}

template <int kTokens>
void launch_native_product(const NativeProduct& product, const LaunchContext& context) {
  const WeightFormat format = product.weight.shape.format;
  const Tiling tiling = Tiling::native(format, kTokens);
  const WeightView weight = WeightView::of(product.weight);
  const Parameters parameters{
      weight,
      product.input,
      product.weight.input_scale,
      OutputView::of(product.output),
      product.activation,
      product.output.columns != weight.geometry.outputs,
      TiledWork::of(product.grouped, product.output.rows, weight.geometry, tiling, product.group_strips)};
  launch(
      format == WeightFormat::kNvfp4 ? native_product_kernel<NativeTile<WeightFormat::kNvfp4>, kTokens>
                                     : native_product_kernel<NativeTile<WeightFormat::kMxfp4>, kTokens>,
      {parameters.work.blocks(kTokens, product.most_tiles), Tiling::kWarps * 32, tiling.shared_bytes(format)},
      context, parameters);
}

template void launch_native_product<16>(const NativeProduct&, const LaunchContext&);
template void launch_native_product<64>(const NativeProduct&, const LaunchContext&);

}  // namespace nybble::cuda
