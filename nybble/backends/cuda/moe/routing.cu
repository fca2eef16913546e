// From router logits to tiles of tokens, each for one expert.
//
// Atomics decide a token's place among its expert's tokens, and that place changes from run to run. Results
// do not: a token's sums do not depend on which column of a tile it takes.
#include "nybble/backends/cuda/launch.cuh"
#include "nybble/backends/cuda/moe/top_k.cuh"
#include "nybble/backends/cuda/ptx/dependent_launch.cuh"

namespace nybble::cuda {
namespace {

constexpr int kGroupThreads = kMostExperts;
constexpr int kTokensChosenInPlace = 32;  // the grouping block has a warp for each

struct Parameters {
  RouterView router;
  int tokens;
  int tile_tokens;
  int most_tiles;
  int32_t* experts;
  float* routing_weights;
  int32_t* order;
  TokenTile* tiles;
};

__device__ void route_token(const Parameters& parameters, int token) {
  if (token >= parameters.tokens) return;
  const int top_k = parameters.router.top_k;
  const Choice choice = choose_experts(parameters.router, token, top_k);
  const float weight = routing_weight(parameters.router, token, choice);
  if (lane_index() >= top_k) return;
  parameters.experts[token * top_k + lane_index()] = choice.expert;
  parameters.routing_weights[token * top_k + lane_index()] = weight;
}

__global__ void __launch_bounds__(128) choose_kernel(const __grid_constant__ Parameters parameters) {
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  route_token(parameters, blockIdx.x * 4 + warp_index());
}

// Each thread's totals of `value` over the threads before it.
__device__ int2 sum_of_earlier_threads(int2 value) {
  __shared__ int2 warp_totals[32];
  int2 running = value;
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const int2 earlier{__shfl_up_sync(kAllLanes, running.x, distance),
                       __shfl_up_sync(kAllLanes, running.y, distance)};
    if (lane_index() >= distance) running = {running.x + earlier.x, running.y + earlier.y};
  }
  const int warp = warp_index();
  if (lane_index() == 31) warp_totals[warp] = running;
  __syncthreads();
  const int2 total = lane_index() < warp ? warp_totals[lane_index()] : int2{};
  return {running.x - value.x + __reduce_add_sync(kAllLanes, total.x),
          running.y - value.y + __reduce_add_sync(kAllLanes, total.y)};
}

// A counting sort of the assignments by expert, in one block with a thread for each expert.
__global__ void __launch_bounds__(kGroupThreads) group_kernel(const __grid_constant__ Parameters parameters) {
  __shared__ int cursors[kMostExperts];
  __shared__ int used_tiles;
  const int expert = threadIdx.x;
  const int assignments = parameters.tokens * parameters.router.top_k;
  cursors[expert] = 0;
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  if (parameters.tokens <= kTokensChosenInPlace) route_token(parameters, warp_index());
  __syncthreads();

#pragma unroll 4
  for (int index = threadIdx.x; index < assignments; index += blockDim.x) {
    atomicAdd(&cursors[parameters.experts[index]], 1);
  }
  __syncthreads();

  const int count = cursors[expert];
  const int tiles = ceil_div(count, parameters.tile_tokens);
  const auto [first, first_tile] = sum_of_earlier_threads({count, tiles});
  cursors[expert] = first;
  if (expert == blockDim.x - 1) used_tiles = first_tile + tiles;
  for (int tile = 0; tile < tiles; ++tile) {
    const int skipped = tile * parameters.tile_tokens;
    parameters.tiles[first_tile + tile] = {expert, first + skipped,
                                           min(parameters.tile_tokens, count - skipped)};
  }
  __syncthreads();

#pragma unroll 4
  for (int index = threadIdx.x; index < assignments; index += blockDim.x) {
    parameters.order[atomicAdd(&cursors[parameters.experts[index]], 1)] = index;
  }
  for (int tile = used_tiles + threadIdx.x; tile < parameters.most_tiles; tile += blockDim.x) {
    parameters.tiles[tile] = {};
  }
}

}  // namespace

void launch_routing(const MoeOp& op, const MatrixView& router_logits, int tile_tokens,
                    const LaunchContext& context) {
  const auto tokens = static_cast<int>(router_logits.rows);
  const GroupedWorkspace workspace(op, tokens, tile_tokens);
  const Parameters parameters{RouterView::of(op, router_logits),
                              tokens,
                              tile_tokens,
                              static_cast<int>(workspace.most_tiles),
                              reinterpret_cast<int32_t*>(context.workspace + workspace.experts),
                              reinterpret_cast<float*>(context.workspace + workspace.routing_weights),
                              reinterpret_cast<int32_t*>(context.workspace + workspace.order),
                              reinterpret_cast<TokenTile*>(context.workspace + workspace.tiles)};
  if (tokens > kTokensChosenInPlace)
    launch(choose_kernel, {dim3(ceil_div(tokens, 4)), 128}, context, parameters);
  const int threads = std::max(round_up(parameters.router.experts, 32), 32 * std::min(tokens, 32));
  launch(group_kernel, {dim3(1), threads}, context, parameters);
}

}  // namespace nybble::cuda
