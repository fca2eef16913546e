// Pre in one launch that reads the residual once. A cluster of 16 blocks holds the whole projection, and
// takes tiles of tokens in turn. A tile stays in registers while the blocks exchange its sums twice: those of
// the projection, and then the squares of the collapsed streams.
//
// The exchanges protect each other's buffers. A block can send for one only after it has received every
// block's part of the other, which each sends only after it has read the one before.
#include <algorithm>

#include "nybble/backends/cuda/launch.cuh"
#include "nybble/backends/cuda/mhc/mixing.cuh"
#include "nybble/backends/cuda/mhc/projection.cuh"
#include "nybble/backends/cuda/ptx/cluster.cuh"
#include "nybble/backends/cuda/ptx/dependent_launch.cuh"

namespace nybble::cuda::mhc {
namespace {

constexpr int kBlocks = kWideClusterBlocks;

// Every block needs the first four mixes. The others go only to the block that will work out the token's post
// and combination: the cluster's tokens are dealt out, so a block owns one in every second tile.
constexpr int kOwnedMixes = kMhcMixes - kMhcStreams;
constexpr int kTilesPerOwnedToken = kBlocks / kTileTokens;
// Sinkhorn's iteration takes as long as a tile does, so a block waits until it has a token for each lane.
constexpr int kTilesPerSinkhorn = 32 * kTilesPerOwnedToken;

struct alignas(16) CommonSums {
  float mixes[kTileTokens][kMhcStreams];
  float squares[kTileTokens];
};

struct alignas(16) Control {
  CommonSums common[kBlocks];  // this and the next two are by sender
  float owned[kBlocks][kOwnedMixes];
  float collapsed_squares[kBlocks][kTileTokens];
  float warp_squares[kMostClusterWarps][kTileTokens];
  float waiting_mixes[32][kMhcMixes + 1];  // the padding spreads lanes over banks
  float scales[3];
  float bases[kMhcMixes];
  ptx::Barrier projected;
  ptx::Barrier collapsed;
};
static_assert(sizeof(Control) <= kClusterControlBytes);

template <class Op>
class ClusterBlock {
 public:
  __device__ explicit ClusterBlock(const Problem& problem)
      : problem_(problem),
        control_(*reinterpret_cast<Control*>(dynamic_shared_memory())),
        warps_(reinterpret_cast<WarpProjection<Op>*>(dynamic_shared_memory() + kClusterControlBytes)),
        column_(lane_column(rank() * warp_count() + warp_index())) {}

  __device__ __forceinline__ void run() {
    prepare();
    const ChunkNorm norm(problem_.pre.weights.norm, column_);
    ptx::wait_for_previous_kernel();
    ptx::let_next_kernel_start();

    TileInput<Op> input(problem_, lane_token(tile_of(0)), column_);
    for (int turn = 0; tile_of(turn) < problem_.tiles(); ++turn) {
      const int token = lane_token(tile_of(turn));
      const Streams residual = input.residual(problem_, token, column_);
      input = TileInput<Op>(problem_, lane_token(tile_of(turn + 1)), column_);
      warps_[warp_index()].project(residual);
      send_projections(turn);

      const PackedChunk<Bf16> collapsed = collapse(residual, turn);
      send_squares(collapsed);
      if (kHasMixing && is_last_warp()) store_waiting_mixing(turn);

      control_.collapsed.wait(turn % 2);
      const float squares = sum_by_quad([&](int block) { return control_.collapsed_squares[block]; });
      if (token >= problem_.tokens() || column_ >= problem_.hidden()) continue;
      norm.apply(collapsed, squares / static_cast<float>(problem_.hidden()), problem_.settings.norm_epsilon)
          .store(problem_.pre.layer_input.template row<Bf16>(token) + column_);
    }
  }

 private:
  static constexpr bool kHasMixing = kMixes<Op> == kMhcMixes;

  __device__ static int rank() { return blockIdx.x; }
  __device__ static int warp_count() { return blockDim.x / 32; }
  __device__ static bool is_last_warp() { return threadIdx.x / 32 == warp_count() - 1; }
  __device__ static int tile_of(int turn) { return turn * gridDim.y + blockIdx.y; }
  __device__ static int first_owner(int turn) { return turn % kTilesPerOwnedToken * kTileTokens; }
  __device__ static bool owns_a_token(int turn) {
    return kHasMixing && rank() / kTileTokens == turn % kTilesPerOwnedToken;
  }

  // `values_of(block)` is that block's value for each token.
  template <class ValuesOf>
  __device__ static float sum_by_quad(ValuesOf values_of) {
    float sum = 0;
#pragma unroll
    for (int first = 0; first < kBlocks; first += 4)
      sum += values_of(first + lane_index() % 4)[lane_index() / 4];
    return warp_sum<4>(sum);
  }

  // All that needs only weights, and so overlaps the previous kernel.
  __device__ __forceinline__ void prepare() {
    const MhcWeights& weights = problem_.pre.weights;
    if (threadIdx.x == 0) {
      control_.projected.initialize(1);
      control_.collapsed.initialize(1);
    }
    const float scale = threadIdx.x < (kHasMixing ? 3 : 1) ? weights.scales[threadIdx.x] : 0;
    const float base = threadIdx.x < kMixes<Op> ? weights.bases[threadIdx.x] : 0;
    warps_[warp_index()].load(problem_, column_);
    if (threadIdx.x < 3) control_.scales[threadIdx.x] = scale;
    if (threadIdx.x < kMhcMixes) control_.bases[threadIdx.x] = base;
    ptx::publish_barriers_to_cluster();
  }

  __device__ __forceinline__ void send_projections(int turn) {
    constexpr int kTokenQuads = kMhcMixes / 4;
    constexpr int kCommonQuads = sizeof(CommonSums) / sizeof(float4);
    constexpr int kOwnedQuads = kOwnedMixes / 4;
    constexpr int kCommonMessages = kBlocks * kCommonQuads;
    if (threadIdx.x == 0) {
      control_.projected.arrive_expecting(sizeof(Control::common) +
                                          (owns_a_token(turn) ? sizeof(Control::owned) : 0));
    }
    __syncthreads();
    const int messages = kCommonMessages + (kHasMixing ? kTileTokens * kOwnedQuads : 0);
    for (int message = threadIdx.x; message < messages; message += blockDim.x) {
      if (message < kCommonMessages) {
        const int quad = message % kCommonQuads;
        const int source = quad < kTileTokens ? quad * kTokenQuads : kTileTokens * (kTokenQuads - 1) + quad;
        ptx::send(message / kCommonQuads, reinterpret_cast<float4*>(&control_.common[rank()]) + quad,
                  sum_over_warps(warps_, source), control_.projected);
      } else {
        const int token = (message - kCommonMessages) / kOwnedQuads;
        const int quad = (message - kCommonMessages) % kOwnedQuads;
        ptx::send(first_owner(turn) + token, &control_.owned[rank()][4 * quad],
                  sum_over_warps(warps_, token * kTokenQuads + 1 + quad), control_.projected);
      }
    }
  }

  __device__ __forceinline__ PackedChunk<Bf16> collapse(const Streams& residual, int turn) {
    control_.projected.wait(turn % 2);
    const float inverse_rms =
        problem_.inverse_rms(sum_by_quad([&](int block) { return control_.common[block].squares; }));
    const int own_stream = lane_index() % 4;
    float mix = 0;
#pragma unroll
    for (const CommonSums& sums : control_.common) mix += sums.mixes[lane_index() / 4][own_stream];
    const float own_weight = nybble::mhc::pre_weight(problem_.settings, mix * inverse_rms, control_.scales[0],
                                                     control_.bases[own_stream]);
    float weights[kMhcStreams];
#pragma unroll
    for (int stream = 0; stream < kMhcStreams; ++stream) {
      weights[stream] = __shfl_sync(kAllLanes, own_weight, stream, 4);
    }
    if (owns_a_token(turn) && is_last_warp()) keep_owned_mixes(inverse_rms, turn);
    return residual.weighted_sum(weights);
  }

  __device__ __forceinline__ void keep_owned_mixes(float inverse_rms, int turn) {
    const float factor = __shfl_sync(kAllLanes, inverse_rms, rank() % kTileTokens * 4);
    if (lane_index() >= kOwnedMixes) return;
    float mix = 0;
#pragma unroll
    for (const auto& sums : control_.owned) mix += sums[lane_index()];
    control_.waiting_mixes[turn % kTilesPerSinkhorn / kTilesPerOwnedToken][kMhcStreams + lane_index()] =
        mix * factor;
  }

  __device__ __forceinline__ void send_squares(PackedChunk<Bf16> collapsed) {
    const float squares = warp_sum<4>(collapsed.unpack().sum_of_squares());
    if (lane_index() % 4 == 0) control_.warp_squares[threadIdx.x / 32][lane_index() / 4] = squares;
    if (threadIdx.x == 0) control_.collapsed.arrive_expecting(sizeof(Control::collapsed_squares));
    __syncthreads();
    if (threadIdx.x >= 2 * kBlocks) return;
    const int first_token = threadIdx.x % 2 * 4;
    float4 total = {};
#pragma unroll 4
    for (int warp = 0; warp < warp_count(); ++warp) {
      add_scaled(total, 1, *reinterpret_cast<const float4*>(&control_.warp_squares[warp][first_token]));
    }
    ptx::send(threadIdx.x / 2, &control_.collapsed_squares[rank()][first_token], total, control_.collapsed);
  }

  __device__ __forceinline__ void store_waiting_mixing(int turn) {
    const int waited = turn % kTilesPerSinkhorn;
    if (waited != kTilesPerSinkhorn - 1 && tile_of(turn + 1) < problem_.tiles()) return;
    const int own_turn = turn - waited + lane_index() * kTilesPerOwnedToken + rank() / kTileTokens;
    const int token = tile_of(own_turn) * kTileTokens + rank() % kTileTokens;
    if (token < problem_.tokens()) {
      store_mixing(problem_.settings, control_.waiting_mixes[lane_index()], control_.scales, control_.bases,
                   problem_.pre.mixing, token);
    }
    __syncwarp();
  }

  const Problem& problem_;
  Control& control_;
  WarpProjection<Op>* warps_;
  int column_;
};

template <class Op>
__global__ void __launch_bounds__(kMostClusterWarps * 32, 1)
    cluster_kernel(const __grid_constant__ Problem problem) {
#if __CUDA_ARCH__ >= 900
  ClusterBlock<Op>(problem).run();
#endif
}

}  // namespace

template <class Op>
void launch_cluster(const Op& op, const typename Op::Arguments& arguments, const LaunchContext& context) {
  const Problem problem = Problem::of(op, arguments);
  LaunchShape shape{.blocks = dim3(kBlocks),
                    .threads = static_cast<int>(32 * cluster_warps(op.shape.hidden)),
                    .shared_bytes = cluster_shared_bytes<Op>(op.shape.hidden),
                    .cluster_blocks = kBlocks};
  // Each cluster loads the projection once, so there are no more than can run together.
  const int clusters = std::max(1, resident_clusters(cluster_kernel<Op>, shape, *context.device));
  shape.blocks.y = ceil_div(problem.tiles(), ceil_div(problem.tiles(), clusters));
  launch(cluster_kernel<Op>, shape, context, problem);
}

template void launch_cluster(const MhcPreOp&, const MhcPreOp::Arguments&, const LaunchContext&);
template void launch_cluster(const MhcHeadOp&, const MhcHeadOp::Arguments&, const LaunchContext&);
template void launch_cluster(const MhcPostPreOp&, const MhcPostPreOp::Arguments&, const LaunchContext&);

}  // namespace nybble::cuda::mhc
