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
  int group_strips;
  int ring_stride;
  bool spreads;
};

template <class Tile, int kTokens>
NYBBLE_STRIP_KERNEL(Tile)
strip_linear_kernel(const __grid_constant__ Parameters parameters) {
  if (kIsNeverLaunched<Tile>) return;
  const auto& [weight, input, output, activation, token_groups, group_strips, ring_stride, spreads] =
      parameters;
  const int strip = blockIdx.x / token_groups;
  const int first_token = blockIdx.x % token_groups * kTokens;
  const int tokens = min(kTokens, input.tokens - first_token);

  const bool holds_next_kernel = kTokens == 1 && Tile::kFormat == WeightFormat::kFp8 && spreads;
  if (!holds_next_kernel) ptx::let_next_kernel_start();
  using Product = StripProduct<Tile, kTokens>;
  Product product(weight, 0, strip, warp_index(), blockDim.x / 32,
                  kTokens == 1 ? Product::kRingBytes : ring_stride);
  product.prefetch_weights();
  const RowPairWriter<typename Tile::Element> writer(weight, 0, strip);
  const Bits16* first_input =
      input.data + first_token * input.row_stride + strip / group_strips * weight.geometry.columns;
  ptx::wait_for_previous_kernel();
  if (holds_next_kernel) ptx::let_next_kernel_start();

  float sums[1][4] = {};
  product.template multiply<kTokens == 1>({first_input, input.row_stride, tokens}, sums[0]);
  product.add_across_warps(sums[0]);
  if (threadIdx.x < 32) writer.store_tokens(weight.geometry, activation, output, first_token, tokens, sums);
}

}  // namespace

template <int kTokens>
void launch_strip_linear(const LinearOp& op, const LinearOp::Arguments& arguments,
                         const LaunchContext& context) {
  const auto tokens = static_cast<int>(arguments.tokens());
  const int token_groups = ceil_div(tokens, kTokens);
  const int64_t blocks = int64_t{StripGeometry::of(op.weight).strips} * token_groups;
  const int warps = linear_strip_warps(op.weight, blocks, kTokens, *context.device);
  // Strips that are about one to a multiprocessor would start early on the first ones to come free, two on
  // each. So they reserve more than half of its shared memory. After FP8 ones, the next kernel also waits
  // until they have their input.
  const DeviceDescription& device = *context.device;
  const bool gains = is_fp4(op.weight.format) || (kTokens == 1 && op.weight.format == WeightFormat::kFp8);
  const int64_t least_bytes = gains ? lone_shared_bytes_for(blocks, device) : 0;
  const Parameters parameters{WeightView::of(arguments.weight, arguments.input.dtype),
                              {arguments.input.row<Bits16>(0), arguments.input.row_stride, tokens},
                              OutputView::of(arguments.output),
                              op.activation,
                              token_groups,
                              group_strips(op),
                              linear_ring_stride(op.weight, warps, kTokens),
                              least_bytes > 0};
  const int64_t shared_bytes = std::max<int64_t>(warps * parameters.ring_stride, least_bytes);
  const auto launch_for = [&]<class Tile>(Tile) {
    launch(strip_linear_kernel<Tile, kTokens>, {dim3(blocks), warps * 32, shared_bytes}, context, parameters);
  };
  if (with_native_word_tile(arguments.weight, launch_for)) return;
  with_tile_type(arguments.weight, arguments.input.dtype, launch_for);
}

template void launch_strip_linear<1>(const LinearOp&, const LinearOp::Arguments&, const LaunchContext&);
template void launch_strip_linear<8>(const LinearOp&, const LinearOp::Arguments&, const LaunchContext&);

}  // namespace nybble::cuda
