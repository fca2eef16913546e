// The MoE layer with tokens grouped by expert: routing, the gate and up product with its activation, the down
// product, and the combine. A block multiplies one tile of an expert's tokens by a group of its strips.
#include "nybble/backends/cuda/launch.cuh"
#include "nybble/backends/cuda/moe/launchers.h"
#include "nybble/backends/cuda/product/operands.cuh"
#include "nybble/backends/cuda/product/tiled_product.cuh"
#include "nybble/backends/cuda/ptx/dependent_launch.cuh"

namespace nybble::cuda {
namespace {

// One kernel serves both products. Both write rows in expert order; the gated one gathers its input by token.
struct Parameters : ProductOperands {
  const TokenTile* tiles;
  const int32_t* tile_count;
  const int32_t* source_rows;
  int strip_groups;
};

template <class Tile, int kTokens>
__global__ void __launch_bounds__(Tiling::kWarps * 32)
    grouped_product_kernel(const __grid_constant__ Parameters parameters) {
  if (kIsNeverLaunched<Tile>) return;
  // The gated product lets the down product start only once routing is complete, so the down product can read
  // its tile and fetch its weights before it waits.
  const bool gated = parameters.weight.geometry.gated;
  if (gated) ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  const int tile_index = blockIdx.x / parameters.strip_groups;
  const auto tile = bit_cast<TokenTile>(__ldcg(reinterpret_cast<const int4*>(parameters.tiles + tile_index)));
  if (tile_index >= __ldcg(parameters.tile_count)) return;

  TiledProduct<Tile, kTokens> product(parameters.weight, tile.expert, blockIdx.x % parameters.strip_groups,
                                      tile.count);
  product.prefetch_weights();
  if (!gated) ptx::wait_for_previous_kernel();
  product.multiply({parameters.weight, tile.count, [&](int token) {
                      const int row = gated ? parameters.source_rows[tile.first + token] : tile.first + token;
                      return parameters.input + row * parameters.input_stride;
                    }});
  product.store(parameters.activation, parameters.output, tile.first);
}

template <int kTokens>
void launch_product(const MoeOp& op, const PackedWeight& packed, const MatrixView& input,
                    const MatrixView& output, const GroupedWorkspace& workspace,
                    const LaunchContext& context) {
  const Tiling tiling = Tiling::of(packed.shape.format, kTokens);
  const Parameters parameters{ProductOperands::of(packed, input, output, op.activation), workspace.tiles,
                              workspace.tile_count, workspace.source_rows,
                              ceil_div(StripGeometry::of(packed.shape).strips, tiling.strips())};
  const dim3 blocks(workspace.most_tiles * parameters.strip_groups);
  const auto launch_for = [&]<class Tile>(Tile) {
    launch(grouped_product_kernel<Tile, kTokens>,
           {blocks, Tiling::kWarps * 32, tiling.shared_bytes(Tile::kFormat)}, context, parameters);
  };
  if (!with_rows_tile(packed, launch_for)) with_expert_tile_type(packed, input.dtype, launch_for);
}

}  // namespace

template <int kTokens>
void launch_grouped_moe(const MoeOp& op, const MoeOp::Arguments& arguments, const LaunchContext& context) {
  const GroupedWorkspace workspace(op, arguments.tokens(), kTokens, context.workspace, arguments.input.dtype);
  launch_routing(op, arguments, kTokens, workspace, context);
  launch_product<kTokens>(op, arguments.gate_up, arguments.input, workspace.activated, workspace, context);
  launch_product<kTokens>(op, arguments.down, workspace.activated, workspace.expert_outputs, workspace,
                          context);
  launch_combine(op, arguments, workspace, context);
}

template void launch_grouped_moe<8>(const MoeOp&, const MoeOp::Arguments&, const LaunchContext&);
template void launch_grouped_moe<16>(const MoeOp&, const MoeOp::Arguments&, const LaunchContext&);
template void launch_grouped_moe<32>(const MoeOp&, const MoeOp::Arguments&, const LaunchContext&);
template void launch_grouped_moe<64>(const MoeOp&, const MoeOp::Arguments&, const LaunchContext&);

}  // namespace nybble::cuda
