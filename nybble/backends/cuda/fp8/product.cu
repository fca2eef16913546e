// The build adds sm_89 to this file's targets, because the instruction does not assemble for sm_80.
#include "nybble/backends/cuda/fp8/operands.cuh"
#include "nybble/backends/cuda/launch.cuh"
#include "nybble/backends/cuda/product/tiled_product.cuh"
#include "nybble/backends/cuda/product/tiled_work.cuh"
#include "nybble/backends/cuda/ptx/dependent_launch.cuh"

namespace nybble::cuda {
namespace {

struct Parameters {
  WeightView weight;
  Fp8Rows input;
  OutputView output;
  GatedActivation activation;
  TiledWork work;
};

template <class Tile, int kTokens>
__global__ void __launch_bounds__(Tiling::kWarps * 32, 1)
    fp8_product_kernel(const __grid_constant__ Parameters parameters) {
#ifdef NYBBLE_HAS_FP8_MMA
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();  // only after the wait: the combine reads the routing before its own
  const auto [tile, strip_group] = parameters.work.of_block<kTokens>();
  if (tile.count == 0) return;

  using Input = Fp8Input<Tile, kTokens>;
  TiledProduct<Tile, kTokens, Input> product(parameters.weight, tile.expert, strip_group, tile.count);
  product.prefetch_weights();
  product.multiply({parameters.weight, parameters.input, tile.count,
                    parameters.work.input_rows(tile.first, strip_group * Input::kTiling.strips())});
  // From the units of E5M2 weights to those that WeightView::factor expects.
  if constexpr (is_fp4(Tile::kFormat)) product.scale_sums(1.0F / (1 << (kFp8GreatestExponent - 1)));
  product.store(parameters.activation, parameters.output, tile.first);
#endif
}

}  // namespace

template <int kTokens>
void launch_tiled_fp8_product(const TiledFp8Product& product, const LaunchContext& context) {
  const WeightFormat format = product.weight.shape.format;
  const Tiling tiling = Tiling::fp8(format, kTokens);
  const WeightView weight = WeightView::of(product.weight);
  const TiledWork work =
      TiledWork::of(product.grouped, product.output.rows, weight.geometry, tiling, product.group_strips);
  launch(is_fp4(format) ? fp8_product_kernel<Mxfp4Tile<true>, kTokens> : fp8_product_kernel<Fp8Tile, kTokens>,
         {work.blocks(kTokens, product.most_tiles), Tiling::kWarps * 32, tiling.shared_bytes(format)},
         context,
         Parameters{weight, product.input, OutputView::of(product.output), product.activation, work});
}

template void launch_tiled_fp8_product<16>(const TiledFp8Product&, const LaunchContext&);
template void launch_tiled_fp8_product<64>(const TiledFp8Product&, const LaunchContext&);

}  // namespace nybble::cuda
