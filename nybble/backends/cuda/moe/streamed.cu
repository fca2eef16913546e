// The MoE layer for a few tokens that may share experts: two products and the combine. A product has one
// block on each multiprocessor, which takes an even share of the chosen experts' strips. Every block of the
// first one repeats the routing.
#include "nybble/backends/cuda/launch.cuh"
#include "nybble/backends/cuda/moe/block_routing.cuh"
#include "nybble/backends/cuda/moe/strip_stream.cuh"
#include "nybble/backends/cuda/product/idle_prefetch.cuh"
#include "nybble/backends/cuda/product/operands.cuh"
#include "nybble/backends/cuda/ptx/dependent_launch.cuh"
#include "nybble/backends/cuda/ptx/wgmma.cuh"

namespace nybble::cuda {
namespace {

constexpr int kThreads = (kStreamedWarps + 1) * 32;  // the last warp never multiplies

// Both products write rows in expert order; the gated one gathers its input by token.
struct Parameters : ProductOperands {
  StreamedShape shape;
  int tokens;
  GroupedWorkspace workspace;
  GuessedExperts guessed = {};
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// The block's rows of the input, in shared memory.
class HeldInput {
 public:
  // A barrier must follow.
  __device__ explicit HeldInput(const Parameters& parameters) : parameters_(parameters) {
    if (threadIdx.x == 0) arrived().initialize(blockDim.x / 32);
    ptx::fence_async_proxy();
    // Columns that pad the weight meet zeros.
    const int padding = bytes() + threadIdx.x % 8 * 16;
    if (padding >= parameters.weight.geometry.tiles * kInputTileBytes) return;
#pragma unroll 1
    for (int index = threadIdx.x / 8; index < parameters.shape.rows; index += blockDim.x / 8)
      *reinterpret_cast<uint4*>(row(index) + padding) = {};
  }

  // Every warp calls this once: if it can, before it fills its ring, or these copies queue behind those.
  // source(index) is the row of the input to hold at `index`.
  template <class Source>
  __device__ void copy(int count, Source source) const {
    if (lane_index() == 0) {
#pragma unroll 1
      for (int index = threadIdx.x / 32; index < count; index += blockDim.x / 32) {
        arrived().expect(bytes());
        ptx::copy_bytes(address(index), parameters_.input + source(index) * parameters_.input_stride, bytes(),
                        arrived());
      }
      arrived().arrive();
    }
    __syncwarp();
  }

  __device__ void wait() const { arrived().wait(0); }
  __device__ ptx::SharedAddress address(int index) const { return ptx::shared_address(row(index)); }

 private:
  __device__ static ptx::Barrier& arrived() {
    __shared__ ptx::Barrier barrier;
    return barrier;
  }
  __device__ int bytes() const { return parameters_.weight.geometry.columns * 2; }
  __device__ std::byte* row(int index) const {
    return dynamic_shared_memory() + parameters_.shape.input + index * parameters_.shape.row_bytes;
  }

  const Parameters& parameters_;
};

// held(position) is the address of that position's input.
template <bool kGated, class Tile, class Held>
__device__ void multiply_and_store(const Parameters& parameters, StripStream<Tile>& stream, Held held) {
  WeightView weight = parameters.weight;  // what the compiler knows shortens each strip's epilogue
  weight.geometry.gated = kGated;
  if (!has_row_factors(Tile::kFormat)) weight.row_factors = nullptr;
  const OutputView output{parameters.output.data, parameters.output.row_stride, false};
  // Any sooner after the down product's wait, and the next layer's weights would hold up its own, and then
  // leave memory idle during the combine.
  stream.template multiply</*kLetsNextKernelStart=*/!kGated>(held, [&](TokenTile tokens, int strip) {
    const RowPairWriter<typename Tile::Element> writer(weight, tokens.expert, strip);
    return [&, writer, tokens](const float(&sums)[1][4]) {
      writer.store_tokens(weight.geometry, parameters.activation, output, tokens.first, tokens.count, sums);
    };
  });
}

#endif

template <class Tile, class Router>
__global__ void __launch_bounds__(kThreads, 1)
    streamed_gate_up_kernel(const __grid_constant__ Parameters parameters,
                            const __grid_constant__ Router router) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  StripStream<Tile>::initialize();
  const HeldInput input(parameters);
  const BlockRouting routing(parameters.shape.routing);
  routing.clear();
  ptx::wait_for_previous_kernel();
  routing.choose(router, parameters.tokens);
  if (threadIdx.x == kThreads - 1) parameters.guessed.ask();
  __syncwarp();
  const int tiles = routing.group();

  const BlockStrips strips(tiles, parameters.weight.geometry.strips);
  const int first = strips.first_position();
  input.copy(strips.end_position() - first, [&](int index) { return routing.token_at(first + index); });
  StripStream<Tile> stream(parameters.weight, parameters.shape, strips);
  stream.fill_ring();
  // The down product reads the tiles before its wait, so it may start only once they are in L2. Under load,
  // that takes microseconds, which only one warp spends.
  if (blockIdx.x != gridDim.x - 1) {
    ptx::let_next_kernel_start();
  } else {
    routing.publish(parameters.workspace, tiles, router.slots(), parameters.tokens);
    __syncthreads();
    if (warp_index() == kStreamedWarps) {
      __threadfence();
      ptx::let_next_kernel_start();
    }
  }
  input.wait();
  multiply_and_store<true>(parameters, stream, [&](int position) { return input.address(position - first); });
#endif
}

template <class Tile>
__global__ void __launch_bounds__(kThreads, 1)
    streamed_down_kernel(const __grid_constant__ Parameters parameters) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  const GroupedWorkspace& workspace = parameters.workspace;
  const int tiles = __ldcg(workspace.tile_count);
#pragma unroll 1
  for (int index = threadIdx.x; index < workspace.most_tiles; index += blockDim.x)
    token_tiles()[index] =
        bit_cast<TokenTile>(__ldcg(reinterpret_cast<const int4*>(workspace.tiles + index)));
  StripStream<Tile>::initialize();
  const HeldInput input(parameters);
  __syncthreads();

  const BlockStrips strips(tiles, parameters.weight.geometry.strips);
  const int first = strips.first_position();
  const int count = strips.end_position() - first;
  StripStream<Tile> stream(parameters.weight, parameters.shape, strips);
  stream.fill_ring();
  ptx::wait_for_previous_kernel();  // before the combine may start: it reads the routing before its own wait
  // With more tokens, the next product has no room to start beside this one anyway.
  if (parameters.tokens > kMostSpreadTokens) ptx::let_next_kernel_start();
  input.copy(count, [&](int index) { return first + index; });
  input.wait();
  multiply_and_store<false>(parameters, stream,
                            [&](int position) { return input.address(position - first); });
#endif
}

}  // namespace

void launch_streamed_moe(const MoeOp& op, const MoeOp::Arguments& arguments, const LaunchContext& context) {
  const DeviceDescription& device = *context.device;
  const DType dtype = arguments.input.dtype;
  const auto tokens = static_cast<int>(arguments.tokens());
  const GroupedWorkspace workspace(op, tokens, kStreamedTileTokens, context.workspace, dtype);
  const auto describe = [&](const PackedWeight& weight, const MatrixView& input, const MatrixView& output) {
    return Parameters{ProductOperands::of(weight, input, output, op.activation),
                      StreamedShape::of(op, weight.shape, tokens, device), tokens, workspace};
  };
  Parameters gate_up = describe(arguments.gate_up, arguments.input, workspace.activated);
  if (takes_most_experts(op, tokens)) {
    constexpr double kGroupingMicroseconds = 1.5;
    gate_up.guessed = GuessedExperts::of(arguments.gate_up, kGroupingMicroseconds, device);
    gate_up.guessed.prefetch.cycles_apart = 0;  // the logits have come, and the whole block is waiting
  }
  const Parameters down = describe(arguments.down, workspace.activated, workspace.expert_outputs);
  const auto launch_shape = [&](const StreamedShape& shape) {
    return LaunchShape{dim3(device.processors), kThreads, shape.shared_bytes};
  };
  with_router(op, arguments, [&]<class Router>(const Router& router) {
    with_expert_tile_type(arguments.gate_up, dtype, [&]<class Tile>(Tile) {
      launch(streamed_gate_up_kernel<Tile, Router>, launch_shape(gate_up.shape), context, gate_up, router);
    });
  });
  with_expert_tile_type(arguments.down, dtype, [&]<class Tile>(Tile) {
    launch(streamed_down_kernel<Tile>, launch_shape(down.shape), context, down);
  });
  launch_combine(op, arguments, workspace, context);
}

}  // namespace nybble::cuda
