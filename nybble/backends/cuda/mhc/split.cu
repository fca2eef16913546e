// Pre in two launches, for any GPU. The first projects slices of the columns. The second adds up a token's
// slices, reads its residual again and collapses it, while other blocks work out its post and combination.
#include <algorithm>

#include "nybble/backends/cuda/block_sum.cuh"
#include "nybble/backends/cuda/launch.cuh"
#include "nybble/backends/cuda/mhc/mixing.cuh"
#include "nybble/backends/cuda/mhc/projection.cuh"
#include "nybble/backends/cuda/ptx/dependent_launch.cuh"

namespace nybble::cuda::mhc {
namespace {

constexpr int kPasses = 2;  // of a chunk for each thread, in the collapse
constexpr int kMostThreads = kWidestSplit / kPasses / kChunkColumns;

#if __CUDA_ARCH__ >= 800
constexpr int kSliceBlocks = 4;  // on a multiprocessor
#else
constexpr int kSliceBlocks = 2;  // Turing's products need more registers
#endif

// The grid is [slices, groups of tiles].
template <class Op>
__global__ void __launch_bounds__(kSliceWarps * 32, kSliceBlocks)
    project_kernel(const __grid_constant__ Problem problem, TileSums* slice_sums) {
  auto& post_weights = *reinterpret_cast<PostWeights*>(dynamic_shared_memory());
  auto* warps = reinterpret_cast<WarpProjection<Op>*>(dynamic_shared_memory() + sizeof(PostWeights));
  WarpProjection<Op>& own = warps[warp_index()];
  const int warp = blockIdx.x * kSliceWarps + warp_index();
  own.load(problem, warp);
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();

  TileInput<Op, true> input(problem, post_weights, lane_column(warp));
  for (int round = 0; tile_of(round) < problem.tiles(); ++round) {
    const Streams residual = input.residual(round);
    input.load(round + 1);
    const auto sums = own.project(residual);
    __syncthreads();  // the last round's sums have been read
    sums.store(own.sums);
    input.synchronize();
    input.store(residual, round);
    if (threadIdx.x < sizeof(TileSums) / sizeof(float4)) {
      reinterpret_cast<float4*>(slice_sums + int64_t{tile_of(round)} * gridDim.x + blockIdx.x)[threadIdx.x] =
          sum_over_warps(warps, threadIdx.x);
    }
  }
}

struct Finish {
  Problem problem;
  const TileSums* slice_sums;
  int slices;
  int mixing_blocks;  // which come first in the grid

  // Gives every lane of the warp a token's first kCount mixes, over the residual's RMS.
  template <int kCount>
  __device__ void load_mixes(int token, float (&mixes)[kMhcMixes]) const {
    const TileSums* sums = slice_sums + int64_t{token / kTileTokens} * slices;
    float squares = 0;
    float4 quads[kCount / 4] = {};
#pragma unroll 1  // seldom more than one round, and unrolled it would spill
    for (int slice = lane_index(); slice < slices; slice += 32) {
      const int place = token % kTileTokens;
      squares += sums[slice].collapse.squares[place];
#pragma unroll
      for (int quad = 0; quad < kCount / 4; ++quad) {
        const float* four =
            quad == 0 ? sums[slice].collapse.mixes[place] : sums[slice].mixing[place] + 4 * (quad - 1);
        add_scaled(quads[quad], 1, *reinterpret_cast<const float4*>(four));
      }
    }
    const float inverse_rms = problem.inverse_rms(warp_sum(squares));
#pragma unroll
    for (int quad = 0; quad < kCount / 4; ++quad) {
      const float values[] = {quads[quad].x, quads[quad].y, quads[quad].z, quads[quad].w};
#pragma unroll
      for (int index = 0; index < 4; ++index) mixes[4 * quad + index] = warp_sum(values[index]) * inverse_rms;
    }
  }

  // One warp.
  __device__ void mix(int token) const {
    if (token >= problem.tokens()) return;
    float mixes[kMhcMixes];
    load_mixes<kMhcMixes>(token, mixes);
    const MhcWeights& weights = problem.pre.weights;
    if (lane_index() != 0) return;
    store_mixing(problem.settings, mixes, weights.scales, weights.bases, problem.pre.mixing, token);
  }

  // One block.
  __device__ void collapse(int token) const {
    const auto column_of = [](int pass) -> int { return (pass * blockDim.x + threadIdx.x) * kChunkColumns; };
    Streams residual[kPasses];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      if (column_of(pass) >= problem.hidden()) continue;
      residual[pass] = Streams::load(problem.selected_residual(token) + column_of(pass), problem.hidden());
    }
    const MhcWeights& weights = problem.pre.weights;
    __shared__ float pre[kMhcStreams];
    if (threadIdx.x < 32) {
      float mixes[kMhcMixes];
      load_mixes<kMhcStreams>(token, mixes);
      if (threadIdx.x == 0)
        nybble::mhc::pre_weights(problem.settings, mixes, weights.scales, weights.bases, pre);
    }
    __syncthreads();

    PackedChunk<Bf16> collapsed[kPasses];
    Chunk norms[kPasses];
    float squares = 0;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      collapsed[pass] = residual[pass].collapse(pre);
      if (problem.normalizes() && column_of(pass) < problem.hidden())
        norms[pass] = load_chunk(weights.norm, 0, column_of(pass));
      squares += collapsed[pass].unpack().sum_of_squares();
    }
    const float mean_square = problem.over_hidden(block_sum(squares));
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      if (column_of(pass) >= problem.hidden()) continue;
      if (problem.normalizes())
        collapsed[pass] = normalize(collapsed[pass], norms[pass], mean_square, problem.settings.norm_epsilon);
      collapsed[pass].store(problem.pre.layer_input.row<Bf16>(token) + column_of(pass));
    }
  }
};

__global__ void __launch_bounds__(kMostThreads) finish_kernel(const __grid_constant__ Finish finish) {
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  if (blockIdx.x < finish.mixing_blocks) return finish.mix(blockIdx.x * (blockDim.x / 32) + warp_index());
  finish.collapse(gridDim.x - 1 - blockIdx.x);  // the last tokens first, while they are still in L2
}

}  // namespace

template <class Op>
void launch_split(const Op& op, const typename Op::Arguments& arguments, const LaunchContext& context) {
  const Problem problem = Problem::of(op, arguments);
  auto* slice_sums = reinterpret_cast<TileSums*>(context.workspace);
  const auto slice_count = static_cast<int>(slices(op.shape.hidden));
  constexpr int kSharedBytes = slice_shared_bytes<Op>();
  // Each block loads its slice of the projection once, so there are no more than can run together.
  const int64_t resident_blocks =
      context.device->processors *
      std::min<int64_t>(4, context.device->shared_memory_per_block / kSharedBytes);
  const auto groups = std::clamp<int64_t>(resident_blocks / slice_count, 1, problem.tiles());
  launch(project_kernel<Op>, {dim3(slice_count, groups), kSliceWarps * 32, kSharedBytes}, context, problem,
         slice_sums);

  const int warps = ceil_div(problem.hidden(), 32 * kPasses * kChunkColumns);
  const int mixing_blocks = kMixes<Op> == kMhcMixes ? ceil_div(problem.tokens(), warps) : 0;
  launch(finish_kernel, {dim3(mixing_blocks + problem.tokens()), warps * 32}, context,
         Finish{problem, slice_sums, slice_count, mixing_blocks});
}

template void launch_split(const MhcPreOp&, const MhcPreOp::Arguments&, const LaunchContext&);
template void launch_split(const MhcHeadOp&, const MhcHeadOp::Arguments&, const LaunchContext&);
template void launch_split(const MhcPostPreOp&, const MhcPostPreOp::Arguments&, const LaunchContext&);

}  // namespace nybble::cuda::mhc
