// A linear layer for a few dozen tokens, in one launch. A block takes a bundle of strips and kTokens tokens,
// so that about one block on each multiprocessor reads the input. As in a strip product, each warp streams
// its own columns through a private ring, and the warps add up their sums at the end.
#include "nybble/backends/cuda/launch.cuh"
#include "nybble/backends/cuda/linear/launchers.h"
#include "nybble/backends/cuda/product/operands.cuh"
#include "nybble/backends/cuda/ptx/dependent_launch.cuh"
#include "nybble/backends/cuda/ptx/mma.cuh"
#include "nybble/backends/cuda/weights/tile_source.cuh"

namespace nybble::cuda {
namespace {

struct Parameters : ProductOperands {
  int tokens;
  int group_strips;
  BundleShape shape;
};

// One warp's part. A stage of its ring has a tile of the input, and then one of each strip.
template <class Tile, int kTokens>
class BundleProduct {
 public:
  static constexpr int kGroups = kTokens / 8;

  __device__ BundleProduct(const Parameters& parameters, int first_strip, int first_token, int tokens)
      : parameters_(parameters),
        strips_(min(parameters.shape.strips, parameters.weight.geometry.strips - first_strip)),
        tokens_(tokens),
        ring_(ring_of(warp_index())) {
    const StripGeometry& geometry = parameters.weight.geometry;
    first_tile_ = geometry.tiles * warp_index() / parameters.shape.warps;
    tiles_ = geometry.tiles * (warp_index() + 1) / parameters.shape.warps - first_tile_;
    first_weights_ = {parameters.weight, 0, first_strip, first_tile_};
    input_ = parameters.input + (first_token + lane_index() / 8) * parameters.input_stride +
             first_strip / parameters.group_strips * geometry.columns;
  }

  // It may run before the previous kernel has finished.
  __device__ void prefetch_weights() const {
#pragma unroll 1
    for (int tile = 0; tile < min(stages(), tiles_); ++tile) copy_weights(tile, stage(tile));
  }

  // Leaves this warp's sums in its ring.
  __device__ void multiply() {
#pragma unroll 1
    for (int tile = 0; tile < stages(); ++tile) {
      if (tile < tiles_) copy_input(tile, stage(tile));
      ptx::commit_copies();
    }
    float sums[kMostBundleStrips][kGroups][4] = {};
#pragma unroll 1
    for (int tile = 0, slot = 0; tile < tiles_; ++tile, slot = slot + 1 < stages() ? slot + 1 : 0) {
      wait_for_oldest_stage();
      multiply_stage(tile, stage(slot), sums);
      __syncwarp();
      if (tile + stages() < tiles_) {
        copy_weights(tile + stages(), stage(slot));
        copy_input(tile + stages(), stage(slot));
      }
      ptx::commit_copies();
    }
#pragma unroll
    for (int strip = 0; strip < kMostBundleStrips; ++strip) {
      if (strip >= strips_) break;
#pragma unroll
      for (int group = 0; group < kGroups; ++group)
        sums_in(ring_, strip, group) = ptx::as_vector(sums[strip][group]);
    }
  }

  // Over the warps, in a fixed order. Call it after a barrier.
  __device__ float4 total(int strip, int group) const {
    float4 sum{};
#pragma unroll 8
    for (int warp = 0; warp < parameters_.shape.warps; ++warp)
      add_scaled(sum, 1, sums_in(ring_of(warp), strip, group));
    return sum;
  }

  __device__ int strips() const { return strips_; }

 private:
  static constexpr int kTileBytes = tile_bytes(Tile::kFormat);
  static constexpr int kInputBytes = kTokens * kInputTileBytes;

  __device__ int stages() const { return parameters_.shape.stages; }
  __device__ std::byte* stage(int slot) const { return ring_ + slot * parameters_.shape.stage_bytes; }
  __device__ std::byte* ring_of(int warp) const {
    return dynamic_shared_memory() + warp * stages() * parameters_.shape.stage_bytes;
  }
  __device__ static float4& sums_in(std::byte* ring, int strip, int group) {
    return reinterpret_cast<float4*>(ring)[(strip * kGroups + group) * 32 + lane_index()];
  }

  __device__ void wait_for_oldest_stage() const {
    static_assert(kMostBundleStages == 4);
    if (stages() == 4) {
      ptx::wait_for_copies<3>();
    } else if (stages() == 3) {
      ptx::wait_for_copies<2>();
    } else {
      ptx::wait_for_copies<1>();
    }
    __syncwarp();
  }

  __device__ void copy_weights(int tile, std::byte* target) const {
#pragma unroll
    for (int strip = 0; strip < kMostBundleStrips; ++strip) {
      if (strip >= strips_) break;
      first_weights_.copy(ptx::shared_address(target) + kInputBytes + strip * kTileBytes + lane_index() * 16,
                          strip * parameters_.weight.geometry.tiles + tile);
    }
  }

  // Eight lanes copy a token's share. Rows past tokens_ only reach sums that are never stored.
  __device__ void copy_input(int tile, std::byte* target) const {
    const int column = (first_tile_ + tile) * kTileColumns + lane_index() % 8 * 8;
#pragma unroll
    for (int first = 0; first < kTokens; first += 4) {
      const int token = first + lane_index() / 8;
      if (token >= tokens_) continue;
      ptx::copy_16_or_zero(
          ptx::shared_address(target) + ptx::swizzled<kInputTileBytes>(token, lane_index() % 8),
          input_ + first * parameters_.input_stride + column, column < parameters_.weight.geometry.columns);
    }
  }

  __device__ __forceinline__ void multiply_stage(int tile, const std::byte* source,
                                                 float (&sums)[kMostBundleStrips][kGroups][4]) const {
    uint4 inputs[2][kGroups];  // B operands, for two steps each
#pragma unroll
    for (int index = 0; index < 2 * kGroups; ++index) {
      inputs[index / kGroups][index % kGroups] =
          ptx::load_matrices(ptx::shared_address(source) +
                             ptx::swizzled<kInputTileBytes>(index % kGroups * 8 + lane_index() % 8,
                                                            index / kGroups * 4 + lane_index() / 8));
    }
#pragma unroll
    for (int strip = 0; strip < kMostBundleStrips; ++strip) {
      if (strip >= strips_) break;
      const Tile weights(source + kInputBytes + strip * kTileBytes);
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        const uint4 expanded = weights.step(step, parameters_.weight);
#pragma unroll
        for (int group = 0; group < kGroups; ++group) {
          const uint4& input = inputs[step / 2][group];
          multiply_step<Tile>(sums[strip][group], expanded, step % 2 == 0 ? input.x : input.z,
                              step % 2 == 0 ? input.y : input.w);
        }
      }
      if constexpr (Tile::kFormat == WeightFormat::kFp8) {
        for (float(&group)[4] : sums[strip]) scale_halves(group, weights.factors_after(tile + 1 == tiles_));
      }
    }
  }

  const Parameters& parameters_;
  int strips_;
  int tokens_;
  std::byte* ring_;
  int first_tile_;
  int tiles_;
  TileSource<Tile> first_weights_;
  const Bits16* input_;
};

template <class Tile, int kTokens>
__global__ void __launch_bounds__(kMostBundleWarps * 32, kTokens == 16 ? 2 : 1)
    bundle_linear_kernel(const __grid_constant__ Parameters parameters) {
#if __CUDA_ARCH__ >= 900
  using Product = BundleProduct<Tile, kTokens>;
  const BundleShape& shape = parameters.shape;
  const int first_strip = blockIdx.x / shape.token_tiles * shape.strips;
  const int first_token = blockIdx.x % shape.token_tiles * kTokens;
  const int tokens = min(kTokens, parameters.tokens - first_token);

  Product product(parameters, first_strip, first_token, tokens);
  product.prefetch_weights();
  // Each strip's results are shared among as many warps.
  const int sharers = shape.warps / product.strips();
  const int strip = warp_index() / sharers;
  const int first_group = warp_index() % sharers;
  const RowPairWriter<typename Tile::Element> writer(parameters.weight, 0, first_strip + strip);
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();

  product.multiply();
  __syncthreads();
  if (strip >= product.strips()) return;
  for (int group = first_group; group * 8 < tokens; group += sharers) {
    float sums[1][4];
    ptx::assign(sums[0], product.total(strip, group));
    writer.store_tokens(parameters.weight.geometry, parameters.activation, parameters.output,
                        first_token + group * 8, tokens - group * 8, sums);
  }
#endif
}

}  // namespace

template <int kTokens>
void launch_bundle_linear(const LinearOp& op, const LinearOp::Arguments& arguments,
                          const LaunchContext& context) {
  const BundleShape shape =
      BundleShape::of(op.weight, group_strips(op), arguments.tokens(), kTokens, *context.device);
  const Parameters parameters{
      ProductOperands::of(arguments.weight, arguments.input, arguments.output, op.activation),
      static_cast<int>(arguments.tokens()), group_strips(op), shape};
  const int64_t least_bytes = lone_shared_bytes_for(shape.blocks, *context.device);
  with_tile_type(arguments.weight, arguments.input.dtype, [&]<class Tile>(Tile) {
    launch(bundle_linear_kernel<Tile, kTokens>,
           {dim3(shape.blocks), shape.warps * 32, std::max(shape.shared_bytes(), least_bytes)}, context,
           parameters);
  });
}

template void launch_bundle_linear<16>(const LinearOp&, const LinearOp::Arguments&, const LaunchContext&);
template void launch_bundle_linear<32>(const LinearOp&, const LinearOp::Arguments&, const LaunchContext&);

}  // namespace nybble::cuda
