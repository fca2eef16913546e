// Pre in one launch that reads the residual once. A cluster of 16 blocks holds the whole projection, and
// takes tiles of tokens in turn. A tile stays in registers for three rounds, with one exchange of sums
// between rounds:
//
//   round t      project it, and send the sums
//   round t + 1  collapse it, and send the squares of the result
//   round t + 2  normalise it
//
// A block sends for a round only after it has received every block's sums of the round before. So none is
// more than a round ahead of another, and two mailboxes are enough.
#include <algorithm>

#include "nybble/backends/cuda/launch.cuh"
#include "nybble/backends/cuda/mhc/mixing.cuh"
#include "nybble/backends/cuda/mhc/projection.cuh"
#include "nybble/backends/cuda/ptx/cluster.cuh"
#include "nybble/backends/cuda/ptx/dependent_launch.cuh"

namespace nybble::cuda::mhc {
namespace {

constexpr int kBlocks = kWideClusterBlocks;

// Every block gets a tile's CollapseSums. The other mixes go only to the block that will work out the token's
// post and combination: the cluster's tokens are dealt out, so a block owns one in every second tile.
constexpr int kRoundsPerOwnedToken = kBlocks / kTileTokens;
// Sinkhorn's iteration takes as long as a round does, so a block waits until it has tokens for many lanes.
constexpr int kWaitingTokens = 16;
[[maybe_unused]] constexpr int kRoundsPerSinkhorn = kWaitingTokens * kRoundsPerOwnedToken;

// What the receiving warp works out for the others.
struct TokenFactors {
  alignas(16) float pre[kTileTokens][kMhcStreams];
  float collapsed_mean_square[kTileTokens];  // of the tile before
};

struct Control {
  CollapseSums mailboxes[2][kBlocks];  // by sender
  alignas(16) float owned[kBlocks][kMixingMixes];
  PostWeights post_weights;
  TokenFactors factors;
  float waiting_mixes[kWaitingTokens][kMhcMixes + 1];  // the padding spreads lanes over banks
  float scales[3];
  float bases[kMhcMixes];
  ptx::Barrier filled[2];
};
static_assert(sizeof(Control) <= kClusterControlBytes);

// For Blackwell, the compiler would work out the lane's addresses before the loop, and then spill them.
[[maybe_unused]] __device__ inline int lane_in_loop() {
  int lane = lane_index();
#if __CUDA_ARCH__ >= 1000
  asm volatile("" : "+r"(lane));
#endif
  return lane;
}

template <class Op, bool kLoops>
class ClusterBlock {
 public:
  __device__ explicit ClusterBlock(const Problem& problem)
      : problem_(problem),
        control_(*reinterpret_cast<Control*>(dynamic_shared_memory())),
        warps_(reinterpret_cast<WarpProjection<Op>*>(dynamic_shared_memory() + kClusterControlBytes)),
        own_(warps_[warp_index()]),
        column_(lane_column(warp_in_cluster())) {}

  __device__ __forceinline__ void run() {
    prepare();
    ptx::wait_for_previous_kernel();
    ptx::let_next_kernel_start();

    TileInput<Op, kLoops> input(problem_, control_.post_weights, column_);
    if (kLoops) prefetch(1);
    Streams projected;
    PackedChunk<Bf16> collapsed;
#pragma unroll(kLoops ? 1 : 3)
    for (int round = 0; kLoops || round < 3; ++round) {
      Streams residual;
      typename WarpProjection<Op>::Sums sums;
      if (has_tile(round)) {
        residual = input.residual(round);
        sums = own_.project(residual);
        if constexpr (kLoops) {
          input.load(round + 1);
          prefetch(round + 2);
        }
      }
      if (round >= 1 && is_warp_for(Job::kReceive)) receive(round - 1);
      if (round >= 1 && owns_a_token(round - 1) && is_warp_for(Job::kSinkhorn)) keep_owned_mixes(round - 1);
      __syncthreads();
      if (round >= 2) store_layer_input(collapsed, round - 2);
      if (round >= 1) {
        if (!has_tile(round - 1)) return;
        collapsed = collapse(projected);
      }
      sums.store(own_.sums);
      input.synchronize();
      if (is_warp_for(Job::kSendCollapseSums)) send_collapse_sums(round);
      if (kHasMixing && is_warp_for(Job::kSendOwnedMixes)) send_owned_mixes(round);
      if (has_tile(round)) input.store(residual, round);
      projected = residual;
      if (kHasMixing && round >= 1 && is_warp_for(Job::kSinkhorn)) store_waiting_mixing(round - 1);
    }
  }

 private:
  static constexpr bool kHasMixing = kMixes<Op> == kMhcMixes;

  __device__ static int rank() { return blockIdx.x; }
  __device__ static int warp_in_cluster() { return rank() * (blockDim.x / 32) + threadIdx.x / 32; }
  __device__ bool has_tile(int round) const {
    return kLoops ? problem_.token_at(round, 0) < problem_.tokens() : round == 0;
  }
  __device__ static int first_owner(int round) { return round % kRoundsPerOwnedToken * kTileTokens; }
  __device__ static bool owns_a_token(int round) {
    return kHasMixing && rank() / kTileTokens == round % kRoundsPerOwnedToken;
  }
  __device__ void wait_for_sums(int round) const { control_.filled[round % 2].wait(round / 2 % 2); }

  // All that needs only weights, and so overlaps the previous kernel.
  __device__ __forceinline__ void prepare() {
    const MhcWeights& weights = problem_.pre.weights;
    if (threadIdx.x == 0) {
      for (ptx::Barrier& barrier : control_.filled) barrier.initialize(1);
    }
    const float scale = threadIdx.x < (kHasMixing ? 3 : 1) ? weights.scales[threadIdx.x] : 0;
    const float base = threadIdx.x < kMixes<Op> ? weights.bases[threadIdx.x] : 0;
    const int norm_column = column_ + lane_index() / 4;
    const bool has_norm = problem_.normalizes() && norm_column < problem_.hidden();
    const auto norm_weight = has_norm ? PackedValue::load(weights.norm, norm_column) : PackedValue{};
    own_.load(problem_, warp_in_cluster());
    // Arithmetic ends the load here. A first use in the loop would wait for all loads in flight, every round.
    asm volatile("add.f32 %0, %1, 0f00000000;"
                 : "=f"(norm_weight_)
                 : "f"(norm_weight.unpack(weights.norm.dtype)));
    if (threadIdx.x < 3) control_.scales[threadIdx.x] = scale;
    if (threadIdx.x < kMhcMixes) control_.bases[threadIdx.x] = base;
    ptx::publish_barriers_to_cluster();
  }

  // Loads in flight hold lines of what little L1 is left, so they should be short: from L2, not from memory.
  // Two blocks share each token.
  __device__ __forceinline__ void prefetch(int round) const {
    const int token = problem_.token_at(round, rank() / 2);
    if (threadIdx.x != blockDim.x - 32 || token >= problem_.tokens()) return;
    const int hidden = problem_.hidden();
    const int stream_bytes = hidden * sizeof(Bf16);
    ptx::prefetch_to_l2(problem_.first_residual<Op>(token) + rank() % 2 * 2 * hidden, 2 * stream_bytes);
    if (kIsFused<Op> && rank() % 2 == 0) {
      ptx::prefetch_to_l2(problem_.post.layer_output.template row<Bf16>(token), stream_bytes);
    }
  }

  // Each half of the warp adds them up, and sends them to half of the blocks.
  __device__ __forceinline__ void send_collapse_sums(int round) const {
    ptx::Barrier& filled = control_.filled[round % 2];
    if (lane_index() == 0) {
      filled.arrive_expecting(sizeof(control_.mailboxes[0]) +
                              (owns_a_token(round) ? sizeof(control_.owned) : 0));
    }
    const int quad = lane_index() % 16;
    if (quad < kCollapseQuads) {
      const float4 sums = sum_over_warps(warps_, quad);
      float4* target = reinterpret_cast<float4*>(&control_.mailboxes[round % 2][rank()]) + quad;
#pragma unroll
      for (int block = 0; block < kBlocks; block += 2)
        ptx::send(block + lane_index() / 16, target, sums, filled);
    }
    __syncwarp();
  }

  __device__ __forceinline__ void send_owned_mixes(int round) const {
    constexpr int kTokenQuads = kMixingMixes / 4;
    for (int quad = lane_index(); quad < kTileTokens * kTokenQuads; quad += 32) {
      ptx::send(first_owner(round) + quad / kTokenQuads, &control_.owned[rank()][quad % kTokenQuads * 4],
                sum_over_warps(warps_, kCollapseQuads + quad), control_.filled[round % 2]);
    }
    __syncwarp();
  }

  // Lane 4·g + t works out token g's weight for stream t.
  __device__ __forceinline__ void receive(int round) const {
    const int lane = lane_in_loop();
    const int token = lane / 4;
    const int stream = lane % 4;
    const CollapseSums* mailbox = control_.mailboxes[round % 2];
    wait_for_sums(round);
    float mix = 0;
    float squares = 0;
    float collapsed_squares = 0;
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      mix += mailbox[block].mixes[token][stream];
      if (block % 4 != 0) continue;  // the token's four lanes share the other two sums
      squares += mailbox[block + stream].squares[token];
      collapsed_squares += mailbox[block + stream].collapsed_squares[token];
    }
    const float inverse_rms = problem_.inverse_rms(warp_sum<4>(squares));
    const float collapsed_mean_square = problem_.over_hidden(warp_sum<4>(collapsed_squares));
    TokenFactors& factors = control_.factors;
    factors.pre[token][stream] = nybble::mhc::pre_weight(problem_.settings, mix * inverse_rms,
                                                         control_.scales[0], control_.bases[stream]);
    if (stream == 0) factors.collapsed_mean_square[token] = collapsed_mean_square;
  }

  __device__ __forceinline__ PackedChunk<Bf16> collapse(const Streams& residual) const {
    const int token = lane_index() / 4;
    const float4 pre = *reinterpret_cast<const float4*>(control_.factors.pre[token]);
    const PackedChunk<Bf16> collapsed = residual.collapse({pre.x, pre.y, pre.z, pre.w});
    const float squares = warp_sum<4>(collapsed.unpack().sum_of_squares());
    if (lane_index() % 4 == 0) own_.sums.collapse.collapsed_squares[token] = squares;
    return collapsed;
  }

  __device__ __forceinline__ void store_layer_input(PackedChunk<Bf16> collapsed, int round) const {
    if (problem_.normalizes()) {
      Chunk weights;
#pragma unroll
      for (int index = 0; index < kChunkColumns; ++index) {
        weights.values[index] = __shfl_sync(kAllLanes, norm_weight_, 4 * index + lane_index() % 4);
      }
      collapsed = normalize(collapsed, weights, control_.factors.collapsed_mean_square[lane_index() / 4],
                            problem_.settings.norm_epsilon);
    }
    if (problem_.has(problem_.token_at(round), column_)) {
      collapsed.store(problem_.pre.layer_input.template row<Bf16>(problem_.token_at(round)) + column_);
    }
  }

  __device__ __forceinline__ void keep_owned_mixes(int round) const {
    wait_for_sums(round);
    const int lane = lane_in_loop();
    float mix = 0;
#pragma unroll
    for (const auto& sums : control_.owned) mix += sums[lane % kMixingMixes];
    const float squares = control_.mailboxes[round % 2][lane % kBlocks].squares[rank() % kTileTokens];
    mix *= problem_.inverse_rms(warp_sum<kBlocks>(squares));
    if (lane < kMixingMixes) {
      control_.waiting_mixes[round % kRoundsPerSinkhorn / kRoundsPerOwnedToken][kMhcStreams + lane] = mix;
    }
  }

  __device__ __forceinline__ void store_waiting_mixing(int round) const {
    const int waited = round % kRoundsPerSinkhorn;
    if (waited != kRoundsPerSinkhorn - 1 && has_tile(round + 1)) return;
    const int own_round = round - waited + lane_index() * kRoundsPerOwnedToken + rank() / kTileTokens;
    const int token = problem_.token_at(own_round, rank() % kTileTokens);
    if (own_round <= round && token < problem_.tokens()) {
      store_mixing(problem_.settings, control_.waiting_mixes[lane_index()], control_.scales, control_.bases,
                   problem_.pre.mixing, token);
    }
    __syncwarp();
  }

  const Problem& problem_;
  Control& control_;
  WarpProjection<Op>* warps_;
  WarpProjection<Op>& own_;
  int column_;
  float norm_weight_;  // of column_ + g, in lane 4·g + t
};

// The grid is [the blocks of a cluster, clusters].
template <class Op, bool kLoops>
__global__ void __launch_bounds__(kMostClusterWarps * 32, 1)
    cluster_kernel(const __grid_constant__ Problem problem) {
#if __CUDA_ARCH__ >= 900 && CUDART_VERSION >= 12010
  ClusterBlock<Op, kLoops>(problem).run();
#endif
}

template <class Op>
LaunchShape one_cluster(const Op& op) {
  return {.blocks = dim3(kBlocks),
          .threads = static_cast<int>(32 * cluster_warps(op.shape.hidden)),
          .shared_bytes = cluster_shared_bytes<Op>(op.shape.hidden),
          .cluster_blocks = kBlocks};
}

// The smallest tiles that give `clusters` no more rounds than full tiles would.
Problem shared_evenly(Problem problem, int clusters) {
  problem.tile_tokens = ceil_div(problem.tokens(), round_up(problem.tiles(), clusters));
  return problem;
}

}  // namespace

template <class Op>
void launch_cluster(const Op& op, const typename Op::Arguments& arguments, const LaunchContext& context) {
  const Problem problem = shared_evenly(Problem::of(op, arguments), cluster_places(*context.device));
  LaunchShape shape = one_cluster(op);
  shape.blocks.y = problem.tiles();
  launch(cluster_kernel<Op, false>, shape, context, problem);
}

template <class Op>
void launch_persistent(const Op& op, const typename Op::Arguments& arguments, const LaunchContext& context) {
  const Problem problem = Problem::of(op, arguments);
  LaunchShape shape = one_cluster(op);
  shape.blocks.y =
      std::clamp(resident_clusters(cluster_kernel<Op, true>, shape, *context.device), 1, problem.tiles());
  launch(cluster_kernel<Op, true>, shape, context, problem);
}

template void launch_cluster(const MhcPreOp&, const MhcPreOp::Arguments&, const LaunchContext&);
template void launch_cluster(const MhcHeadOp&, const MhcHeadOp::Arguments&, const LaunchContext&);
template void launch_cluster(const MhcPostPreOp&, const MhcPostPreOp::Arguments&, const LaunchContext&);
template void launch_persistent(const MhcPreOp&, const MhcPreOp::Arguments&, const LaunchContext&);
template void launch_persistent(const MhcHeadOp&, const MhcHeadOp::Arguments&, const LaunchContext&);
template void launch_persistent(const MhcPostPreOp&, const MhcPostPreOp::Arguments&, const LaunchContext&);

}  // namespace nybble::cuda::mhc
