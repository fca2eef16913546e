// The residual addition, RMSNorm and a linear layer in one launch, for few tokens. Each strip's block forms
// the input for itself, and applies the norm's factor to its sums. One more block writes the norm's results.
#include "nybble/backends/cuda/launch.cuh"
#include "nybble/backends/cuda/linear/launchers.h"
#include "nybble/backends/cuda/product/strip_product.cuh"
#include "nybble/backends/cuda/ptx/dependent_launch.cuh"
#include "nybble/backends/cuda/rowwise/norm_row.cuh"

namespace nybble::cuda {
namespace {

struct Parameters {
  AddNormOp norm;
  AddNormOp::Arguments norm_arguments;
  WeightView weight;
  OutputView output;
  GatedActivation activation;
};

template <class Tile>
NYBBLE_STRIP_KERNEL(Tile)
norm_strip_kernel(const __grid_constant__ Parameters parameters) {
  if (kIsNeverLaunched<Tile>) return;
  const WeightView& weight = parameters.weight;
  const NormRow row(parameters.norm, parameters.norm_arguments);
  const int token = blockIdx.x / (weight.geometry.strips + 1);
  const int strip = static_cast<int>(blockIdx.x % (weight.geometry.strips + 1)) - 1;

  ptx::let_next_kernel_start();
  if (strip < 0) {
    row.prefetch_weights();
    ptx::wait_for_previous_kernel();
    return row.write(token);
  }
  using Product = StripProduct<Tile, 1>;
  Product product(weight, 0, strip, warp_index(), blockDim.x / 32);
  product.prefetch_weights();
  const RowPairWriter<Bf16> writer(weight, 0, strip);
  auto* input = reinterpret_cast<uint4*>(dynamic_shared_memory() + blockDim.x / 32 * Product::kRingBytes);
  const int padding = weight.geometry.columns / 8 + threadIdx.x;
  if (padding < weight.geometry.tiles * kTileColumns / 8) input[padding] = {};
  ptx::wait_for_previous_kernel();

  const float factor = row.weigh(token, [&](int column, const EightFloats&, const EightFloats& weighted) {
    input[column / 8] = weighted.as_bf16();
  });
  float sums[4] = {};
  product.multiply_shared(input, sums);
  product.add_across_warps(sums);
  if (threadIdx.x < 32 && lane_index() % 4 == 0) {
    writer.store(weight.geometry, parameters.activation, parameters.output, token, factor * sums[0],
                 factor * sums[2]);
  }
}

}  // namespace

void launch_norm_strip_linear(const LinearOp& op, const LinearOp::Arguments& arguments,
                              const LaunchContext& context) {
  const Parameters parameters{*op.norm, arguments.norm, WeightView::of(arguments.weight),
                              OutputView::of(arguments.output), op.activation};
  const NormStripShape shape = NormStripShape::of(op, arguments.tokens(), *context.device);
  const auto launch_for = [&]<class Tile>(Tile) {
    if constexpr (std::is_same_v<typename Tile::Element, Bf16>) {
      launch(norm_strip_kernel<Tile>, {dim3(shape.blocks), shape.warps * 32, shape.shared_bytes}, context,
             parameters);
    }
  };
  if (with_native_word_tile(arguments.weight, launch_for)) return;
  with_tile_type(arguments.weight, DType::kBFloat16, launch_for);
}

}  // namespace nybble::cuda
