// The MoE layer for very few tokens, in two launches. Every block repeats its token's top-k, so there is no
// routing launch; and one block sums all of a token's experts for its rows, so there is no combine launch.
// Tokens do not share the weights that they read.
#include "nybble/backends/cuda/launch.cuh"
#include "nybble/backends/cuda/moe/routers.cuh"
#include "nybble/backends/cuda/product/operands.cuh"
#include "nybble/backends/cuda/product/strip_product.cuh"
#include "nybble/backends/cuda/ptx/dependent_launch.cuh"

namespace nybble::cuda {
namespace {

template <class Router>
struct Parameters : ProductOperands {
  Router router;
  int guessing_slots = 0;
};

// A shared expert that ran apart came after the router, so the logits are most likely final before the wait.
// One more slot of blocks then comes first, and has L2 fetch the best expert while the others wait and route.
// Stale logits only waste the fetch.
bool guesses_an_expert(const MoeOp& op, int64_t tokens, const DeviceDescription& device) {
  return tokens == 1 && op.adds_shared_output && !op.routes_by_token && !has_plain_rows(op.gate_up) &&
         device.has(Feature::kDependentLaunch);
}

__device__ inline void prefetch_guessed_strip(const GeneralRouter& router, const WeightView& weight) {
#if __CUDA_ARCH__ >= 900
  if (threadIdx.x >= 32) return;
  const int expert = router.expert_of(0, 0);
  if (lane_index() == 0 && expert != kNoExpert)
    ptx::prefetch_to_l2(weight.strip(expert, blockIdx.x), weight.geometry.strip_bytes);
#endif
}

// One block for each strip of each assignment. Writes activated [assignments, width].
template <class Tile, class Router>
NYBBLE_STRIP_KERNEL(Tile)
direct_gate_up_kernel(const __grid_constant__ Parameters<Router> parameters) {
  __shared__ int block_expert;
  __shared__ int64_t assignment;  // the general router's kernel would spill if it kept `slot`
  if (kIsNeverLaunched<Tile>) return;
  const WeightView& weight = parameters.weight;
  const int strip = blockIdx.x % weight.geometry.strips;
  const int slot = blockIdx.y - (Router::kFillsEverySlot ? 0 : parameters.guessing_slots);
  const int64_t token = blockIdx.x / weight.geometry.strips;

  if constexpr (!Router::kFillsEverySlot) {
    if (slot < 0) return prefetch_guessed_strip(parameters.router, weight);
  }
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();  // only after the wait: the down kernel reads the logits before its own
  if (threadIdx.x < 32) {
    const int expert = parameters.router.expert_of(token, slot);
    if (lane_index() == slot) block_expert = expert;
    if (!Router::kFillsEverySlot && lane_index() == 0) assignment = token * parameters.router.slots() + slot;
  }
  __syncthreads();
  if (is_empty_slot<Router>(block_expert)) return;

  StripProduct<Tile, 1> product(weight, block_expert, strip, warp_index(), blockDim.x / 32);
  const RowPairWriter<typename Tile::Element> writer(weight, block_expert, strip);
  float sums[4] = {};
  product.multiply({parameters.input + token * parameters.input_stride, 0, 1}, sums);
  product.add_across_warps(sums);
  if (threadIdx.x < 32 && lane_index() % 4 == 0) {
    writer.store(weight.geometry, parameters.activation, parameters.output,
                 Router::kFillsEverySlot ? token * parameters.router.slots() + slot : assignment, sums[0],
                 sums[2]);
  }
}

// One block for each strip of each token; its warps are divided among the token's experts.
template <class Tile, class Router>
NYBBLE_STRIP_KERNEL(Tile)
direct_down_kernel(const __grid_constant__ Parameters<Router> parameters) {
  __shared__ int experts[kMostTopK];
  __shared__ float routing_weights[kMostTopK];
  __shared__ float shared_terms[kStripRows];
  if (kIsNeverLaunched<Tile>) return;
  const WeightView& weight = parameters.weight;
  const int slots = parameters.router.slots();
  const int strip = blockIdx.x % weight.geometry.strips;
  const int64_t token = blockIdx.x / weight.geometry.strips;

  if (threadIdx.x < 32) {
    const Slot own = parameters.router.route(token);
    experts[lane_index()] = own.expert;
    routing_weights[lane_index()] = own.weight;
    if constexpr (!Router::kFillsEverySlot) {
      // Like the logits, these were complete before the gate and up kernel let this one start.
      const int row = lane_index() % kStripRows;
      const int column =
          min(weight.geometry.output_of({strip, row / 8, row % 8}), weight.geometry.outputs - 1);
      const float term = parameters.router.shared.template term<typename Tile::Element>(token, column);
      if (lane_index() < kStripRows) shared_terms[row] = term;
    }
  }
  __syncthreads();

  const int parts = blockDim.x / 32 / slots;
  const int slot = warp_index() / parts;
  const int part = warp_index() % parts;
  // The warps of an empty slot take a part so small that it has no tiles. They still wait, and add zeros.
  const bool empty = is_empty_slot<Router>(experts[slot]);
  const int expert = empty ? 0 : experts[slot];
  StripProduct<Tile, 1> product(weight, expert, strip, empty ? 0 : part,
                                empty ? weight.geometry.tiles + 1 : parts);
  product.prefetch_weights();
  RowFinish finishes[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    finishes[half] = weight.row_finish(expert, {strip, half, lane_index() / 4});
    if (part != 0 || empty) finishes[half].bias = 0;
  }
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();  // any sooner, and its blocks would crowd onto the first free processors

  float sums[4] = {};
  product.template multiply<Router::kFillsEverySlot>(
      {parameters.input + (token * slots + slot) * parameters.input_stride, 0, 1}, sums);
  // The general router's kernel would spill if it kept `slot` through the product.
  const float routing_weight = routing_weights[Router::kFillsEverySlot ? slot : warp_index() / parts];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    sums[2 * half] = routing_weight * finishes[half](sums[2 * half]);
  }
  product.add_across_warps(sums);
  const int half = lane_index() % 4;
  const int column = weight.geometry.output_of({strip, half, lane_index() / 4});
  if (threadIdx.x < 32 && half < 2 && column < weight.geometry.outputs) {
    float sum = half == 0 ? sums[0] : sums[2];
    if constexpr (!Router::kFillsEverySlot) sum += shared_terms[half * 8 + lane_index() / 4];
    parameters.output.template store<typename Tile::Element>(token, column, sum);
  }
}

template <class Use>
void with_any_tile_type(const PackedWeight& weight, DType dtype, Use use) {
  if (!with_native_word_tile(weight, use)) with_expert_tile_type(weight, dtype, use);
}

template <class Router>
void launch_products(const MoeOp& op, const Router& router, const MoeOp::Arguments& arguments,
                     const LaunchContext& context) {
  const MatrixView activated = MatrixView::dense(context.workspace, arguments.input.dtype,
                                                 arguments.tokens() * op.slots(), op.width());

  const Parameters<Router> gate_up{
      ProductOperands::of(arguments.gate_up, arguments.input, activated, op.activation), router,
      guesses_an_expert(op, arguments.tokens(), *context.device) ? 1 : 0};
  const int64_t strips = gate_up.weight.geometry.strips * arguments.tokens();
  const int warps = direct_gate_up_warps(op, arguments.tokens(), *context.device);
  with_any_tile_type(arguments.gate_up, arguments.input.dtype, [&]<class Tile>(Tile) {
    launch(direct_gate_up_kernel<Tile, Router>,
           {dim3(strips, gate_up.guessing_slots + op.slots()), warps * 32,
            warps * strip_ring_bytes(Tile::kFormat, 1)},
           context, gate_up);
  });

  const Parameters<Router> down{ProductOperands::of(arguments.down, activated, arguments.output, {}), router};
  const int down_warps = op.slots() * direct_down_parts(op, *context.device);
  const int64_t down_blocks = down.weight.geometry.strips * arguments.tokens();
  // Lone blocks start too late to hide a slow routing.
  const int64_t least_bytes = routes_slowly(op) ? 0 : lone_shared_bytes_for(down_blocks, *context.device);
  with_any_tile_type(arguments.down, arguments.input.dtype, [&]<class Tile>(Tile) {
    launch(direct_down_kernel<Tile, Router>,
           {dim3(down_blocks), down_warps * 32,
            std::max<int64_t>(down_warps * strip_ring_bytes(Tile::kFormat, 1), least_bytes)},
           context, down);
  });
}

}  // namespace

void launch_direct_moe(const MoeOp& op, const MoeOp::Arguments& arguments, const LaunchContext& context) {
  with_router(op, arguments, [&](const auto& router) { launch_products(op, router, arguments, context); });
}

}  // namespace nybble::cuda
