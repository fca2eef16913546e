// A linear layer for few tokens: one block for each strip and each group of kTokens tokens.
#include "nybble/backends/cuda/launch.cuh"
#include "nybble/backends/cuda/linear/launchers.h"
#include "nybble/backends/cuda/product/strip_product.cuh"
#include "nybble/backends/cuda/ptx/dependent_launch.cuh"

namespace nybble::cuda {
namespace {

struct Parameters {
  WeightView weight;
  InputRows input;
  OutputView output;
  GatedActivation activation;
  int token_groups;
  bool fits_in_l2;
  int mode;
};

template <class Tile, int kTokens>
NYBBLE_STRIP_KERNEL strip_linear_kernel(const __grid_constant__ Parameters parameters) {
  const auto& [weight, input, output, activation, token_groups, fits_in_l2, mode] = parameters;
  const int strip = blockIdx.x / token_groups;
  const int first_token = blockIdx.x % token_groups * kTokens;
  const int tokens = min(kTokens, input.tokens - first_token);

  if (mode == 0) ptx::let_next_kernel_start();
  StripProduct<Tile, kTokens> product(weight, 0, strip, warp_index(), blockDim.x / 32);
  product.prefetch_weights();
  if (fits_in_l2) product.prefetch_rest_to_l2();
  const RowPairWriter writer(weight, 0, strip);
  ptx::wait_for_previous_kernel();
  if (mode == 1) ptx::let_next_kernel_start();

  float sums[4] = {};
  product.multiply({input.data + first_token * input.row_stride, input.row_stride, tokens}, sums);
  if (mode == 2) ptx::let_next_kernel_start();
  product.add_across_warps(sums);
  if (threadIdx.x >= 32) return;
#pragma unroll
  for (int index = 0; index < 2; ++index) {
    const int token = lane_index() % 4 * 2 + index;
    if (token >= tokens) return;
    writer.store(weight.geometry, activation, output, first_token + token, sums[index], sums[2 + index]);
  }
}

}  // namespace

template <int kTokens>
void launch_strip_linear(const LinearOp& op, const LinearOp::Arguments& arguments,
                         const LaunchContext& context) {
  const int64_t kLargestL2Prefetch = int64_t{tune("L2MB", 32)} << 20;
  const auto tokens = static_cast<int>(arguments.tokens());
  const Parameters parameters{WeightView::of(arguments.weight),
                              {arguments.input.row<Bf16>(0), arguments.input.row_stride, tokens},
                              OutputView::of(arguments.output),
                              op.activation,
                              ceil_div(tokens, kTokens),
                              op.weight.bytes_per_expert() <= kLargestL2Prefetch,
                              tune("LMODE", 0)};
  const int64_t blocks = int64_t{parameters.weight.geometry.strips} * parameters.token_groups;
  const int warps = warps_per_strip(op.weight, blocks, kTokens, *context.device);
  with_tile_type(arguments.weight, [&]<class Tile>(Tile) {
    launch(strip_linear_kernel<Tile, kTokens>,
           {dim3(blocks), warps * 32, warps * strip_ring_bytes(Tile::kFormat, kTokens)}, context, parameters);
  });
}

template void launch_strip_linear<1>(const LinearOp&, const LinearOp::Arguments&, const LaunchContext&);
template void launch_strip_linear<8>(const LinearOp&, const LinearOp::Arguments&, const LaunchContext&);

}  // namespace nybble::cuda
