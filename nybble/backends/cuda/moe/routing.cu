// From router logits to tiles of tokens, each for one expert: a counting sort in two steps. Each block
// chooses experts for its own tokens and counts them; then, knowing every block's counts, it places its
// assignments. When one block takes all the tokens, both steps are one launch.
//
// Atomics decide a token's place among its expert's tokens, and that place changes from run to run. Results
// do not: a token's sums do not depend on which column of a tile it takes.
#include "nybble/backends/cuda/block_scan.cuh"
#include "nybble/backends/cuda/launch.cuh"
#include "nybble/backends/cuda/moe/routers.cuh"
#include "nybble/backends/cuda/ptx/dependent_launch.cuh"

namespace nybble::cuda {
namespace {

struct Parameters {
  GroupedWorkspace workspace;
  int tokens;
  int tile_tokens;
  int slots;
  int experts;  // in the weights

  // The first token of a block.
  __device__ int first_token(int block) const { return int64_t{tokens} * block / gridDim.x; }
};

using ExpertCounts = int[kMostExperts];

// Leaves each assignment's rank among this block's uses of its expert in `positions`.
template <class Router>
__device__ void choose_and_count(const Parameters& parameters, const Router& router, ExpertCounts& counts) {
  const int end = parameters.first_token(blockIdx.x + 1);
  for (int token = parameters.first_token(blockIdx.x) + warp_index(); token < end; token += blockDim.x / 32) {
    const Slot slot = router.route(token);
    if (lane_index() >= parameters.slots) continue;
    const int assignment = token * parameters.slots + lane_index();
    parameters.workspace.experts[assignment] = slot.expert;
    parameters.workspace.routing_weights[assignment] = slot.weight;
    parameters.workspace.positions[assignment] =
        is_empty_slot<Router>(slot.expert) ? -1 : atomicAdd(&counts[slot.expert], 1);
  }
  __syncthreads();
}

// Shares an expert's tokens evenly among its tiles, in the groups of 8 that tensor cores take.
__device__ void write_tiles(TokenTile* target, int tiles, TokenTile all) {
  const int groups = ceil_div(all.count, 8);
  for (int tile = 0, first = 0; tile < tiles; ++tile) {
    const int count = min(8 * ((groups + tiles - 1 - tile) / tiles), all.count - first);
    target[tile] = {all.expert, all.first + first, count};
    first += count;
  }
}

// Only blocks with a tile wait in the down product, and some block must, or later kernels could overtake the
// gated product. So when every slot is empty there is still one tile, whose result nobody reads.
__device__ void publish_tile_count(const GroupedWorkspace& workspace, int tiles) {
  if (tiles == 0 && threadIdx.x == 0) {
    workspace.tiles[0] = {0, 0, 1};
    workspace.source_rows[0] = 0;
  }
  tiles = max(tiles, 1);
  if (threadIdx.x == 0) *workspace.tile_count = tiles;
  for (int index = threadIdx.x; index <= tiles; index += blockDim.x) workspace.counters[index] = 0;
}

// A thread for each expert. `starts` comes in as the uses by earlier blocks, and `count` is all its uses.
__device__ void place(const Parameters& parameters, int count, ExpertCounts& starts) {
  const GroupedWorkspace& workspace = parameters.workspace;
  const int expert = threadIdx.x;
  const int tiles = ceil_div(count, parameters.tile_tokens);
  const Scan scan = scan_block({count, tiles});
  starts[expert] += scan.earlier.x;
  if (expert % gridDim.x == blockIdx.x)
    write_tiles(workspace.tiles + scan.earlier.y, tiles, {expert, scan.earlier.x, count});
  if (blockIdx.x == 0) publish_tile_count(workspace, scan.total.y);
  __syncthreads();

  const int slots = parameters.slots;
  const int end = parameters.first_token(blockIdx.x + 1) * slots;
  for (int assignment = parameters.first_token(blockIdx.x) * slots + threadIdx.x; assignment < end;
       assignment += blockDim.x) {
    const int chosen = workspace.experts[assignment];
    const int rank = workspace.positions[assignment];
    if (chosen == kNoExpert) continue;
    const int position = starts[chosen] + rank;
    workspace.positions[assignment] = position;
    workspace.source_rows[position] = assignment / slots;
  }
}

template <class Router>
__global__ void __launch_bounds__(kMostExperts, 1)
    count_kernel(const __grid_constant__ Parameters parameters, const __grid_constant__ Router router) {
  __shared__ ExpertCounts counts;
  __shared__ ExpertCounts starts;
  counts[threadIdx.x] = starts[threadIdx.x] = 0;
  __syncthreads();
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  choose_and_count(parameters, router, counts);
  if (gridDim.x == 1) return place(parameters, counts[threadIdx.x], starts);
  const int experts = parameters.experts;
  if (threadIdx.x < experts)
    parameters.workspace.block_counts[blockIdx.x * experts + threadIdx.x] = counts[threadIdx.x];
}

__global__ void __launch_bounds__(kMostExperts) place_kernel(const __grid_constant__ Parameters parameters) {
  __shared__ ExpertCounts counts;
  __shared__ ExpertCounts starts;
  counts[threadIdx.x] = starts[threadIdx.x] = 0;
  __syncthreads();
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  // Where there are threads to spare, several share the sum over one expert's counts.
  const int experts = parameters.experts;
  const int sharers = blockDim.x / experts;
  const int expert = threadIdx.x % experts;
  if (threadIdx.x < sharers * experts) {
    int all = 0;
    int earlier = 0;
#pragma unroll 8
    for (int block = threadIdx.x / experts; block < gridDim.x; block += sharers) {
      const int count = parameters.workspace.block_counts[block * experts + expert];
      all += count;
      if (block < blockIdx.x) earlier += count;
    }
    atomicAdd(&counts[expert], all);
    atomicAdd(&starts[expert], earlier);
  }
  __syncthreads();
  place(parameters, counts[threadIdx.x], starts);
}

}  // namespace

void launch_routing(const MoeOp& op, const MoeOp::Arguments& arguments, int tile_tokens,
                    const GroupedWorkspace& workspace, const LaunchContext& context) {
  const auto tokens = static_cast<int>(arguments.tokens());
  const Parameters parameters{workspace, tokens, tile_tokens, op.slots(), static_cast<int>(op.experts())};
  const int blocks = routing_blocks(tokens);
  const int warps = std::clamp(ceil_div(tokens, blocks), ceil_div(parameters.experts, 32), 32);
  with_router(op, arguments, [&]<class Router>(const Router& router) {
    launch(count_kernel<Router>, {dim3(blocks), warps * 32}, context, parameters, router);
  });
  if (blocks > 1) launch(place_kernel, {dim3(blocks), kMostExperts}, context, parameters);
}

}  // namespace nybble::cuda
