// Latent attention on mma.sync. A block takes 16 heads of one token, and each of its warps one part of the
// columns: of the queries, of every row, and of the output. So a row is expanded once, into the registers
// that serve as both key and value, and warps exchange only their shares of the scores. With few tokens,
// several blocks take a token's rounds in turn, and a second kernel merges their results.
//
// Lane 4·g + t holds columns 16·t to 16·t + 15 of its warp's part, as eight pairs: of heads g and g + 8, and
// of rows g, g + 8, g + 16 and g + 24 of a round.
#include "nybble/backends/cuda/attention/launchers.h"
#include "nybble/backends/cuda/latent/attention_rows.cuh"
#include "nybble/backends/cuda/launch.cuh"
#include "nybble/backends/cuda/ptx/architecture.cuh"
#include "nybble/backends/cuda/ptx/dependent_launch.cuh"
#include "nybble/backends/cuda/ptx/mma.cuh"

namespace nybble::cuda {
namespace {

constexpr int kHeads = kLatentWarpTile.heads;
constexpr int kRows = kLatentWarpTile.rows;
constexpr int kSteps = kRows / 16;
constexpr int kLaneRows = kRows / 8;
constexpr int kLanePairs = 8;
constexpr int kThreads = kLatentParts * 32;
constexpr int kMergeThreads = 128;

using Pairs = uint32_t[kLanePairs];
using Sums = float[kLanePairs][4];

struct alignas(16) Shared {
  float scores[kLatentParts][kSteps][kHeads]
              [16];                 // each part's share, in the order of the lanes that hold them
  uint32_t weights[kSteps][32][4];  // operand A, for each lane
  float query_squares[kLatentParts][kHeads];
  float rescales[kHeads];
  float normalizers[kHeads];

  // The next round as it is stored. Each lane reads back only what it copied.
  __device__ uint4* stored() { return reinterpret_cast<uint4*>(this + 1); }
};
static_assert(sizeof(Shared) + kRows * kLatentColumns * 2 <= latent_warps_shared_bytes(KvFormat::kBFloat16));

// What the splits of each token and head leave for the merge.
struct Partials {
  int splits;
  float* values;         // [tokens, heads, splits, kLatentColumns], each at its stored_column()
  LatentTally* tallies;  // [tokens, heads, splits]

  __device__ int first_of(const LatentParameters& parameters, int token, int head) const {
    return (token * parameters.op.heads + head) * splits;
  }

  // It lets a quad's lanes store side by side, and is its own inverse.
  __device__ static int stored_column(int column) {
    return (column & ~0x3C) | (column & 0x0C) << 2 | (column & 0x30) >> 2;
  }
};

__device__ int quad_index() { return lane_index() / 4; }
__device__ int first_pair() { return lane_index() % 4 * kLanePairs; }  // of a lane, in its part

// Unlike a load, this is safe while another kernel writes there.
__device__ void prefetch_line(const std::byte* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address) : "memory");
}

__device__ void assign(Pairs& pairs, uint4 first, uint4 second) {
  const Pairs all = {first.x, first.y, first.z, first.w, second.x, second.y, second.z, second.w};
#pragma unroll
  for (int pair = 0; pair < kLanePairs; ++pair) pairs[pair] = all[pair];
}

// Brings a warp's part of a round's rows, one round ahead.
class PartLoader {
 public:
  __device__ PartLoader(const LatentParameters& parameters, int part, Shared& shared)
      : part_(part), has_codes_(parameters.quantized() && part != kRotatedPart) {
    const int column_bytes = parameters.quantized() ? 1 : 2;  // of the parts before this one
    offset_ = part * kLatentPartColumns * column_bytes + 2 * first_pair() * (has_codes_ ? 1 : 2);
    slots_ = shared.stored() + part * column_bytes * kLaneRows * 32 + lane_index();
  }

  // Each lane gives the round's row of its own index.
  __device__ void copy(const std::byte* row) {
    if (has_codes_) scale_ = static_cast<uint32_t>(row[kRoundedScalesOffset + part_]);
#pragma unroll
    for (int index = 0; index < kLaneRows; ++index) {
      const uintptr_t start =
          __shfl_sync(kAllLanes, reinterpret_cast<uintptr_t>(row), 8 * index + quad_index());
      const auto* source = reinterpret_cast<const uint4*>(start + offset_);
      ptx::copy_16(ptx::shared_address(&slot(index, 0)), source);
      if (!has_codes_) ptx::copy_16(ptx::shared_address(&slot(index, 1)), source + 1);
    }
    ptx::commit_copies();
  }

  __device__ void expand(Pairs (&rows)[kLaneRows]) const {
    ptx::wait_for_copies<0>();
    if (has_codes_) {
#pragma unroll
      for (int index = 0; index < kLaneRows; ++index) {
        const uint4 codes = slot(index, 0);
        const uint32_t scale = __shfl_sync(kAllLanes, scale_, 8 * index + quad_index());
        assign(rows[index], expand_latent_codes({codes.x, codes.y}, scale),
               expand_latent_codes({codes.z, codes.w}, scale));
      }
    } else {
#pragma unroll
      for (int index = 0; index < kLaneRows; ++index) assign(rows[index], slot(index, 0), slot(index, 1));
    }
  }

 private:
  __device__ uint4& slot(int index, int half) const { return slots_[(half * kLaneRows + index) * 32]; }

  int part_;
  bool has_codes_;
  int offset_;
  uint4* slots_;
  uint32_t scale_ = 0;
};

// A warp's part of the block's queries.
struct Queries {
  Pairs heads[2];

  __device__ explicit Queries(const Bf16* first) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto* source = reinterpret_cast<const uint4*>(first + 8 * half * kLatentColumns);
      assign(heads[half], source[0], source[1]);
    }
  }

  __device__ void share_squares(float (&squares)[kHeads]) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float sum = 0;
#pragma unroll
      for (const uint32_t pair : heads[half]) sum = add_squares(pair, sum);
      sum = warp_sum<4>(sum);
      if (first_pair() == 0) squares[8 * half + quad_index()] = sum;
    }
  }

  __device__ void rotate(float2 lane_rotation) {
#pragma unroll
    for (int pair = 0; pair < kLanePairs; ++pair) {
      const float2 turn = of_pair(lane_rotation, pair);
#pragma unroll
      for (Pairs& head : heads) head[pair] = pack_bf16(rotated(unpack_bf16(head[pair]), turn));
    }
  }

  __device__ void share_scores(const Pairs (&rows)[kLaneRows], float (&shares)[kSteps][kHeads][16]) const {
    float scores[kLaneRows][4] = {};
#pragma unroll
    for (int pair = 0; pair < kLanePairs; pair += 2) {
      const uint4 operand = {heads[0][pair], heads[1][pair], heads[0][pair + 1], heads[1][pair + 1]};
#pragma unroll
      for (int index = 0; index < kLaneRows; ++index)
        ptx::mma(scores[index], operand, rows[index][pair], rows[index][pair + 1]);
    }
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const float(&low)[4] = scores[2 * step];
      const float(&high)[4] = scores[2 * step + 1];
      auto* target = reinterpret_cast<float4*>(shares[step]) + lane_index();
      target[0] = {low[0], low[1], high[0], high[1]};
      target[32] = {low[2], low[3], high[2], high[3]};
    }
  }

  // Lane i holds the rotation of pair i.
  __device__ static float2 of_pair(float2 lane_rotation, int pair) {
    return {__shfl_sync(kAllLanes, lane_rotation.x, first_pair() + pair),
            __shfl_sync(kAllLanes, lane_rotation.y, first_pair() + pair)};
  }
};

// Each thread sums two scores of a round over the parts, and weighs them. A warp has two heads.
class Softmax {
 public:
  __device__ Softmax(const float* sinks, bool has_sinks) {
    if (has_sinks) tally_ = LatentTally::of_sink(sinks[head()], leads());
  }

  __device__ static int head() { return threadIdx.x / 32 * 2 + lane_index() / 8 % 2; }
  __device__ static bool leads() { return step() == 0 && slot() == 0; }

  __device__ void find_factor(const LatentParameters& parameters, const Shared& shared) {
    float sum = 0;
#pragma unroll
    for (const auto& squares : shared.query_squares) sum += squares[head()];
    factor_ = parameters.score_factor(sum);
  }

  __device__ void weigh(int rows_left, Shared& shared) {
    float2 scores = {};
#pragma unroll
    for (const auto& shares : shared.scores) {
      const float2 share = reinterpret_cast<const float2*>(shares[step()][head()])[slot()];
      scores = {scores.x + share.x, scores.y + share.y};
    }
    const int row = 16 * step() + slot() % 2 * 8 + slot() / 2 * 2;
    scores = {row < rows_left ? scores.x * factor_ : -INFINITY,
              row + 1 < rows_left ? scores.y * factor_ : -INFINITY};
    const float largest = warp_max<8>(fmaxf(scores.x, scores.y));
    const float rescale = tally_.raise_to(fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, 16)));
    shared.weights[step()][head() % 8 * 4 + slot() / 2][slot() % 2 * 2 + head() / 8] =
        tally_.weigh(scores.x, scores.y);
    if (leads()) shared.rescales[head()] = rescale;
  }

  __device__ LatentTally total() const {
    const float sum = warp_sum<8>(tally_.sum);
    return {tally_.anchor, sum + __shfl_xor_sync(kAllLanes, sum, 16)};
  }

 private:
  __device__ static int step() { return lane_index() / 16; }
  __device__ static int slot() { return lane_index() % 8; }

  LatentTally tally_;
  float factor_ = 0;
};

__device__ float2 of_lane_heads(const float (&values)[kHeads]) {
  return {values[quad_index()], values[quad_index() + 8]};
}

// Keys become values.
__device__ void transpose(Pairs (&rows)[kLaneRows]) {
#pragma unroll
  for (int index = 0; index < kLaneRows * kLanePairs; ++index) {
    uint32_t& pair = rows[index / kLanePairs][index % kLanePairs];
    pair = ptx::transpose_matrix(pair);
  }
}

__device__ void add_values(const Pairs (&values)[kLaneRows], const Shared& shared, Sums& sums) {
  scale_heads(sums, of_lane_heads(shared.rescales));
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    const uint4 weights = *reinterpret_cast<const uint4*>(shared.weights[step][lane_index()]);
#pragma unroll
    for (int pair = 0; pair < kLanePairs; ++pair)
      ptx::mma(sums[pair], weights, values[2 * step][pair], values[2 * step + 1][pair]);
  }
}

__device__ void store_output(const Sums& sums, bool rotates, float2 lane_rotation, Bf16* first) {
  Pairs heads[2];
#pragma unroll
  for (int pair = 0; pair < kLanePairs; ++pair) {
    const float2 turn = Queries::of_pair(lane_rotation, pair);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float2 values = {sums[pair][2 * half], sums[pair][2 * half + 1]};
      heads[half][pair] = pack_bf16(rotates ? rotated(values, turn) : values);
    }
  }
#pragma unroll
  for (int index = 0; index < 4; ++index) {
    const uint32_t* pairs = heads[index / 2] + index % 2 * 4;
    reinterpret_cast<uint4*>(first + index / 2 * 8 * kLatentColumns)[index % 2] = {pairs[0], pairs[1],
                                                                                   pairs[2], pairs[3]};
  }
}

// `first` is this split's row of the lane's first head.
__device__ void store_partial(const Sums& sums, int column, int splits, float* first) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    float* target = first + 8 * half * splits * kLatentColumns + Partials::stored_column(column);
#pragma unroll
    for (int pair = 0; pair < kLanePairs; pair += 2) {
      *reinterpret_cast<float4*>(target + Partials::stored_column(2 * pair)) = {
          sums[pair][2 * half], sums[pair][2 * half + 1], sums[pair + 1][2 * half],
          sums[pair + 1][2 * half + 1]};
    }
  }
}

// The grid is [tokens · tiles of heads, splits]. On Turing a product is a call, which needs more registers.
__global__ void __launch_bounds__(kThreads, kCompiledCapability == 75 ? 1 : 2)
    latent_attention_warps_kernel(const __grid_constant__ LatentParameters parameters,
                                  const Partials partials) {
  auto& shared = *reinterpret_cast<Shared*>(dynamic_shared_memory());
  const int tiles = parameters.op.heads / kHeads;
  const int token = blockIdx.x / tiles;
  const int first_head = blockIdx.x % tiles * kHeads;
  const int split = blockIdx.y;
  const int stride = partials.splits * kRows;
  const int part = warp_index();
  const int column = part * kLatentPartColumns + 2 * first_pair();

  ptx::let_next_kernel_start();
  const TokenRows rows(parameters, token);
  int first_row = split * kRows;
  if (first_row >= rows.count()) return;
  Softmax softmax(parameters.arguments.sinks + first_head, split == 0);
  const float2 lane_rotation = parameters.rotation_of(lane_index(), rows.position());
  const auto choose = [&](int rounds_ahead) {
    return rows.choose(first_row + rounds_ahead * stride + lane_index());
  };
  PartLoader loader(parameters, part, shared);
  RowSearch next;
  if (!rows.selects()) {
    next = rows.find_page(choose(0));
    prefetch_line(rows.address(next) + (parameters.row_bytes - 1) * part / kRotatedPart);
  }
  ptx::wait_for_previous_kernel();

  Queries queries(parameters.query(token, first_head + quad_index()) + column);
  if (rows.selects()) next = rows.find_page(choose(0));
  loader.copy(rows.address(next));
  next = rows.find_page(choose(1));
  RowSearch after = choose(2);
  queries.share_squares(shared.query_squares[part]);
  if (part == kRotatedPart) queries.rotate(lane_rotation);
  __syncthreads();
  softmax.find_factor(parameters, shared);

  Sums sums = {};
  for (; first_row < rows.count(); first_row += stride) {
    Pairs round[kLaneRows];
    loader.expand(round);
    queries.share_scores(round, shared.scores[part]);
    if (first_row + stride < rows.count()) {
      loader.copy(rows.address(next));
      next = rows.find_page(after);
      after = choose(3);
    }
    __syncthreads();
    softmax.weigh(rows.count() - first_row, shared);
    transpose(round);
    __syncthreads();
    add_values(round, shared, sums);
  }

  const LatentTally total = softmax.total();
  if (partials.splits > 1) {
    const auto index_of = [&](int head) {
      return partials.first_of(parameters, token, first_head + head) + split;
    };
    store_partial(sums, column, partials.splits, partials.values + index_of(quad_index()) * kLatentColumns);
    if (Softmax::leads()) partials.tallies[index_of(Softmax::head())] = total;
    return;
  }
  if (Softmax::leads()) shared.normalizers[Softmax::head()] = fast_reciprocal(total.sum);
  __syncthreads();
  scale_heads(sums, of_lane_heads(shared.normalizers));
  store_output(sums, part == kRotatedPart, parameters.rotation_of(lane_index(), -rows.position()),
               parameters.output(token, first_head + quad_index()) + column);
}

// The grid is [slices of a head, heads, tokens], and a thread takes a pair of columns.
template <int kMostSplits>
__global__ void __launch_bounds__(kMergeThreads)
    merge_latent_splits_kernel(const __grid_constant__ LatentParameters parameters, const Partials partials) {
  static_assert(kMostSplits <= 32, "a lane holds each split's tally");
  const int head = blockIdx.y;
  const int token = blockIdx.z;
  const int place = 2 * (blockIdx.x * kMergeThreads + threadIdx.x);
  const int column = Partials::stored_column(place);
  const int first = partials.first_of(parameters, token, head);

  ptx::let_next_kernel_start();
  const TokenRows rows(parameters, token);
  const int busy = min(partials.splits, ceil_div(rows.count(), kRows));
  const int rotated_pair = (column - kRotatedPart * kLatentPartColumns) / 2;
  const float2 turn =
      rotated_pair < 0 ? float2{1, 0} : parameters.rotation_of(rotated_pair, -rows.position());
  ptx::wait_for_previous_kernel();

  const float* source = partials.values + first * kLatentColumns + place;
  float2 values[kMostSplits];
#pragma unroll
  for (int split = 0; split < kMostSplits; ++split)
    values[split] =
        split < busy ? *reinterpret_cast<const float2*>(source + split * kLatentColumns) : float2{};
  const LatentTally tally = lane_index() < busy ? partials.tallies[first + lane_index()] : LatentTally{};
  __syncthreads();  // or the assembler puts off some loads until the tallies have come
  float share = fast_exp2(tally.anchor - warp_max(tally.anchor));
  share *= fast_reciprocal(warp_sum(share * tally.sum));
  float2 merged = {};
#pragma unroll
  for (int split = 0; split < kMostSplits; ++split) {
    const float factor = __shfl_sync(kAllLanes, share, split);
    merged = {fmaf(factor, values[split].x, merged.x), fmaf(factor, values[split].y, merged.y)};
  }
  *reinterpret_cast<uint32_t*>(parameters.output(token, head) + column) = pack_bf16(rotated(merged, turn));
}

}  // namespace

void launch_latent_attention_warps(const LatentAttentionOp& op, const LatentAttentionOp::Arguments& arguments,
                                   const LaunchContext& context) {
  const int64_t tokens = arguments.tokens();
  const LatentParameters parameters{op, arguments};
  Partials partials{latent_splits(op, tokens, *context.device), reinterpret_cast<float*>(context.workspace)};
  if (partials.splits > 1) {
    partials.tallies = reinterpret_cast<LatentTally*>(partials.values +
                                                      tokens * op.heads * partials.splits * kLatentColumns);
  }
  const int64_t tiles = kLatentWarpTile.count(op, tokens);
  int shared_bytes = latent_warps_shared_bytes(op.shape.format);
  if (tiles <= context.device->processors)
    shared_bytes = std::max(shared_bytes, spreading_shared_bytes(tiles * partials.splits, *context.device));
  launch(latent_attention_warps_kernel, {dim3(tiles, partials.splits), kThreads, shared_bytes}, context,
         parameters, partials);
  if (partials.splits == 1) return;
  // Few splits mean many tokens, whose blocks need to be small.
  constexpr int kFew = 8;
  launch(partials.splits <= kFew ? merge_latent_splits_kernel<kFew>
                                 : merge_latent_splits_kernel<kMostLatentSplits>,
         {dim3(kLatentColumns / 2 / kMergeThreads, op.heads, tokens), kMergeThreads}, context, parameters,
         partials);
}

}  // namespace nybble::cuda
