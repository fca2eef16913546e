// A linear layer for many tokens: one block for each group of strips and each tile of kTokens tokens.
#include "nybble/backends/cuda/launch.cuh"
#include "nybble/backends/cuda/linear/launchers.h"
#include "nybble/backends/cuda/product/operands.cuh"
#include "nybble/backends/cuda/product/tiled_product.cuh"
#include "nybble/backends/cuda/ptx/dependent_launch.cuh"

namespace nybble::cuda {
namespace {

struct Parameters : ProductOperands {
  int tokens;
  int strip_groups;
  int group_strips;
};

// Left to itself (0), the assembler would spill the tile that splits its input, to fit one more block.
template <class Tile, int kTokens>
__global__ void __launch_bounds__(Tiling::kWarps * 32, kSplitsInput<Tile> ? 1 : 0)
    tiled_linear_kernel(const __grid_constant__ Parameters parameters) {
  if (kIsNeverLaunched<Tile>) return;
  const auto [token_tile, strip_group] =
      place_in_band(blockIdx.x, ceil_div(parameters.tokens, kTokens), parameters.strip_groups);
  const int first_token = token_tile * kTokens;
  const int tokens = min(kTokens, parameters.tokens - first_token);

  ptx::let_next_kernel_start();
  TiledProduct<Tile, kTokens> product(parameters.weight, 0, strip_group, tokens);
  product.prefetch_weights();
  const int group = strip_group * Tiling::of(Tile::kFormat, kTokens).strips() / parameters.group_strips;
  const Bits16* input = parameters.input + group * parameters.weight.geometry.columns;
  ptx::wait_for_previous_kernel();
  product.multiply({parameters.weight, tokens,
                    [&](int token) { return input + (first_token + token) * parameters.input_stride; }});
  product.store(parameters.activation, parameters.output, first_token);
}

}  // namespace

template <int kTokens>
void launch_tiled_linear(const LinearOp& op, const LinearOp::Arguments& arguments,
                         const LaunchContext& context) {
  const Tiling tiling = Tiling::of(op.weight.format, kTokens);
  const Parameters parameters{
      ProductOperands::of(arguments.weight, arguments.input, arguments.output, op.activation),
      static_cast<int>(arguments.tokens()), ceil_div(StripGeometry::of(op.weight).strips, tiling.strips()),
      group_strips(op)};
  const dim3 blocks(parameters.strip_groups * ceil_div(arguments.tokens(), kTokens));
  const auto launch_for = [&]<class Tile>(Tile) {
    launch(tiled_linear_kernel<Tile, kTokens>,
           {blocks, Tiling::kWarps * 32, tiling.shared_bytes(Tile::kFormat)}, context, parameters);
  };
  if (!with_rows_tile(arguments.weight, launch_for))
    with_tile_type(arguments.weight, arguments.input.dtype, launch_for);
}

template void launch_tiled_linear<16>(const LinearOp&, const LinearOp::Arguments&, const LaunchContext&);
template void launch_tiled_linear<64>(const LinearOp&, const LinearOp::Arguments&, const LaunchContext&);

}  // namespace nybble::cuda
