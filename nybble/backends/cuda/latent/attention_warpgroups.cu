// Latent attention for many tokens, on Hopper's wgmma. A block takes items of 64 heads of one token, in turn.
// An item's sums fill the registers of two warpgroups, so each has half of the columns. The first also makes
// the scores, and hands their weights to the second. A third gathers rows and queries, and runs ahead into
// the next item.
#include "nybble/backends/cuda/chunk.cuh"
#include "nybble/backends/cuda/latent/attention_rows.cuh"
#include "nybble/backends/cuda/launch.cuh"
#include "nybble/backends/cuda/ptx/barrier.cuh"
#include "nybble/backends/cuda/ptx/dependent_launch.cuh"
#include "nybble/backends/cuda/ptx/mma.cuh"
#include "nybble/backends/cuda/ptx/wgmma_attention.cuh"

namespace nybble::cuda {
namespace {

constexpr int kGroupThreads = 128;
constexpr int kThreads = 3 * kGroupThreads;

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

constexpr int kHeads = kLatentWarpgroupTile.heads;
constexpr int kRows = kLatentWarpgroupTile.rows;
constexpr int kSteps = kRows / 16;
constexpr int kStages = 2;
constexpr int kPartBytes = kRows * 128;
constexpr int kHalfColumns = kLatentColumns / 2;

// The queries, or a round's rows, as wgmma reads them: one part after another.
struct Tile {
  std::byte bytes[kLatentParts * kPartBytes];

  __device__ uint4& chunk(int part, int row, int chunk) {
    return *reinterpret_cast<uint4*>(bytes + part * kPartBytes + ptx::swizzled<128>(row, chunk));
  }
  __device__ ptx::SharedAddress address() const { return ptx::shared_address(bytes); }
};

// What a thread of the first warpgroup hands to the same thread of the second.
struct Weights {
  uint4 steps[kSteps][kGroupThreads];  // operand A
  float4 factors[kGroupThreads];  // for each of its two heads: the rescale, and then its share of the sum
};

struct Shared {
  Tile queries;
  Tile rounds[kStages];
  Weights weights[kStages];
  float score_factors[kHeads];
  ptx::Barrier queries_filled;
  ptx::Barrier queries_emptied;
  ptx::Barrier filled[kStages];
  ptx::Barrier weighed[kStages];
  ptx::Barrier emptied[kStages];
};
static_assert(sizeof(Shared) <= kLatentWarpgroupsSharedBytes);

// Counts a block's rounds, over all of its items.
struct Turn {
  int count = 0;

  __device__ int stage() const { return count % kStages; }
  __device__ int parity() const { return count / kStages % 2; }
};

struct Item {
  int token;
  int first_head;

  __device__ Item(const LatentParameters& parameters, int index) {
    const int tiles = ceil_div(parameters.op.heads, kHeads);
    token = index / tiles;
    first_head = index % tiles * kHeads;
  }

  // A tile that has too few heads repeats the last.
  __device__ int head(const LatentParameters& parameters, int row) const {
    return min(first_head + row, parameters.op.heads - 1);
  }
};

__device__ int group_thread() { return threadIdx.x % kGroupThreads; }
__device__ int quad_lane() { return threadIdx.x % 4; }

// A quad loads this row of a tile, and the eighth after it. Neighbouring quads store to different banks.
__device__ int loaded_row() {
  const int quad = lane_index() / 4;
  return group_thread() / 32 * 16 + (quad / 2 ^ quad % 2 * 5);
}

// A lane's quarter of a rounded row.
struct RoundedQuarter {
  uint4 codes[kRotatedPart];
  uint4 rotated_part[2];
  uint2 scales;

  __device__ void load(const std::byte* row) {
    const uint4* source = reinterpret_cast<const uint4*>(row) + quad_lane();
    scales = *reinterpret_cast<const uint2*>(row + kRoundedScalesOffset);
#pragma unroll
    for (int part = 0; part < kRotatedPart; ++part) codes[part] = source[4 * part];
#pragma unroll
    for (int half = 0; half < 2; ++half) rotated_part[half] = source[kRoundedRotatedOffset / 16 + 4 * half];
  }

  __device__ void expand(Tile& tile, int row) const {
#pragma unroll
    for (int part = 0; part < kRotatedPart; ++part) {
      const uint32_t scale = select_bytes(part < 4 ? scales.x : scales.y, 0, 0x4440 + part % 4);
      tile.chunk(part, row, 2 * quad_lane()) = expand_latent_codes({codes[part].x, codes[part].y}, scale);
      tile.chunk(part, row, 2 * quad_lane() + 1) = expand_latent_codes({codes[part].z, codes[part].w}, scale);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half)
      tile.chunk(kRotatedPart, row, 4 * half + quad_lane()) = rotated_part[half];
  }
};

__device__ void copy_plain_row(const std::byte* source, Tile& tile, int row) {
#pragma unroll
  for (int index = 0; index < 2 * kLatentParts; ++index) {
    ptx::copy_16(ptx::shared_address(&tile.chunk(index / 2, row, index % 2 * 4 + quad_lane())),
                 source + (4 * index + quad_lane()) * 16);
  }
}

__device__ void load_queries(const LatentParameters& parameters, Item item, int position, int parity,
                             Shared& shared) {
#pragma unroll 1
  for (int row = loaded_row(), pass = 0; pass < 2; ++pass, row += 8) {
    const auto* source =
        reinterpret_cast<const uint4*>(parameters.query(item.token, item.head(parameters, row)));
    uint4 chunks[2 * kLatentParts];
#pragma unroll
    for (int index = 0; index < 2 * kLatentParts; ++index) chunks[index] = source[4 * index + quad_lane()];
    if (pass == 0) shared.queries_emptied.wait(parity ^ 1);
    float squares[4] = {};
#pragma unroll
    for (int index = 0; index < 2 * kLatentParts; ++index) {
      const int chunk = index % 2 * 4 + quad_lane();
      uint32_t pairs[4] = {chunks[index].x, chunks[index].y, chunks[index].z, chunks[index].w};
#pragma unroll
      for (int pair = 0; pair < 4; ++pair) {
        squares[pair] = add_squares(pairs[pair], squares[pair]);
        if (index / 2 == kRotatedPart) {
          pairs[pair] = pack_bf16(
              rotated(unpack_bf16(pairs[pair]), parameters.rotation_of(4 * chunk + pair, position)));
        }
      }
      shared.queries.chunk(index / 2, row, chunk) = {pairs[0], pairs[1], pairs[2], pairs[3]};
    }
    const float sum = warp_sum<4>(squares[0] + squares[1] + squares[2] + squares[3]);
    if (quad_lane() == 0) shared.score_factors[row] = parameters.score_factor(sum);
  }
  ptx::fence_async_proxy();
  shared.queries_filled.arrive();
}

__device__ void prefetch_queries(const LatentParameters& parameters, Item item) {
  if (group_thread() >= kHeads) return;
  ptx::prefetch_to_l2(parameters.query(item.token, item.head(parameters, group_thread())),
                      2 * kLatentColumns);
}

// The round that the loader is about to take, with the pages of a lane's two rows.
struct NextRound {
  int item = blockIdx.x;
  int first_row = 0;
  TokenRows rows;
  RowSearch searches[2];

  __device__ explicit NextRound(const LatentParameters& parameters)
      : rows(parameters, Item(parameters, item).token) {
    search();
  }

  __device__ void advance(const LatentParameters& parameters, int items) {
    first_row += kRows;
    if (first_row >= rows.count()) {
      first_row = 0;
      item += gridDim.x;
      rows = TokenRows(parameters, Item(parameters, min(item, items - 1)).token);
    }
    search();
  }

  __device__ void search() {
#pragma unroll
    for (int half = 0; half < 2; ++half) searches[half] = rows.choose(first_row + loaded_row() + 8 * half);
#pragma unroll
    for (RowSearch& search : searches) search = rows.find_page(search);
  }
};

template <bool kQuantized>
__device__ void load_items(const LatentParameters& parameters, int items, Shared& shared) {
  NextRound next(parameters);
  int item_parity = 0;
  for (Turn turn; next.item < items; ++turn.count) {
    const int item = next.item;
    const int position = next.rows.position();
    const bool starts_item = next.first_row == 0;
    Tile& tile = shared.rounds[turn.stage()];
    if constexpr (kQuantized) {
      RoundedQuarter quarters[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) quarters[half].load(next.rows.address(next.searches[half]));
      next.advance(parameters, items);
      shared.emptied[turn.stage()].wait(turn.parity() ^ 1);
#pragma unroll
      for (int half = 0; half < 2; ++half) quarters[half].expand(tile, loaded_row() + 8 * half);
    } else {
      shared.emptied[turn.stage()].wait(turn.parity() ^ 1);
#pragma unroll
      for (int half = 0; half < 2; ++half)
        copy_plain_row(next.rows.address(next.searches[half]), tile, loaded_row() + 8 * half);
      ptx::commit_copies();
      next.advance(parameters, items);
      ptx::wait_for_copies<0>();
    }
    ptx::fence_async_proxy();
    shared.filled[turn.stage()].arrive();
    // The queries come second, because their tile is free later than a round's.
    if (!starts_item) continue;
    load_queries(parameters, Item(parameters, item), position, item_parity, shared);
    item_parity ^= 1;
    if (item + gridDim.x < items) prefetch_queries(parameters, Item(parameters, item + gridDim.x));
  }
}

// A thread's sums and scores are of this row of the queries, and of the eighth after it.
__device__ int summed_row() { return group_thread() / 32 * 16 + lane_index() / 4; }

// A quad's lanes each give a pair of four chunks, and get all of one chunk.
__device__ void gather_chunk(uint32_t (&pairs)[4]) {
#pragma unroll
  for (int distance = 1; distance < 4; distance *= 2) {
    const bool is_upper = (quad_lane() & distance) != 0;
#pragma unroll
    for (int low = 0; low < 4; ++low) {
      if ((low & distance) != 0) continue;
      uint32_t& high = pairs[low + distance];
      const uint32_t other = __shfl_xor_sync(kAllLanes, is_upper ? pairs[low] : high, distance);
      pairs[low] = is_upper ? other : pairs[low];
      high = is_upper ? high : other;
    }
  }
}

// A warpgroup's half of the columns of an item's output.
template <int kHalf>
class Sums {
 public:
  __device__ Sums() {
#pragma unroll
    for (auto& quarter : quarters_) ptx::clear(quarter);
  }

  __device__ void add(const Tile& rows, const uint4 (&weights)[kSteps], float2 rescales) {
    const uint64_t first = ptx::transposed_descriptor(rows.address() + kHalf * sizeof(Tile) / 2, kPartBytes);
#pragma unroll
    for (auto& quarter : quarters_) {
      scale_heads(quarter, rescales);
      ptx::pin_all(quarter);
    }
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
#pragma unroll
      for (int quarter = 0; quarter < 2; ++quarter)
        ptx::add_transposed(quarters_[quarter], weights[step],
                            first + (2 * quarter * kPartBytes + step * 16 * 128) / 16);
    }
    ptx::wgmma_commit();
    ptx::wgmma_wait<0>();
#pragma unroll
    for (auto& quarter : quarters_) ptx::pin_all(quarter);
  }

  // `shares` are the lane's of its two heads' denominators.
  __device__ void store(const LatentParameters& parameters, Item item, int position, float2 shares) const {
    const float normalizers[2] = {fast_reciprocal(warp_sum<4>(shares.x)),
                                  fast_reciprocal(warp_sum<4>(shares.y))};
    const int head = item.first_head + summed_row();
    Bf16* target = parameters.output(item.token, head) + kHalf * kHalfColumns + 8 * quad_lane();
#pragma unroll
    for (int first = 0; first < kHalfColumns / 8; first += 4) {
      PackedChunk<Bf16> packed[2];
#pragma unroll
      for (int chunk = first; chunk < first + 4; ++chunk) {
        const float(&sums)[4] = quarters_[chunk / 16][chunk % 16];
        const int rotated_chunk = kHalf * kHalfColumns / 8 + chunk - kRotatedPart * 8;
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          float2 pair = {sums[2 * half] * normalizers[half], sums[2 * half + 1] * normalizers[half]};
          if (rotated_chunk >= 0)
            pair = rotated(pair, parameters.rotation_of(4 * rotated_chunk + quad_lane(), -position));
          packed[half].words[chunk - first] = pack_bf16(pair);
        }
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        gather_chunk(packed[half].words);
        if (head < parameters.op.heads) packed[half].store(target + 8 * half * kLatentColumns + 8 * first);
      }
    }
  }

 private:
  float quarters_[2][16][4];
};

using Scores = float[kRows / 8][4];

__device__ void multiply(const Tile& queries, const Tile& rows, Scores& scores) {
  const uint64_t first_query = ptx::input_descriptor(queries.address());
  const uint64_t first_row = ptx::input_descriptor(rows.address());
  ptx::clear(scores);
  ptx::pin_all(scores);
  ptx::wgmma_fence();
#pragma unroll
  for (int step = 0; step < kLatentColumns / 16; ++step) {
    const int offset = (step / 4 * kPartBytes + step % 4 * 32) / 16;
    ptx::add_scores<false>(scores, first_query + offset, first_row + offset);
  }
  ptx::wgmma_commit();
  ptx::wgmma_wait<0>();
  ptx::pin_all(scores);
}

// Returns the rescales.
__device__ float2 weigh(Scores& scores, int rows_left, LatentTally (&tallies)[2], uint4 (&weights)[kSteps]) {
  if (rows_left < kRows) {
#pragma unroll
    for (int index = 0; index < kRows / 2; ++index) {
      if (index / 4 * 8 + index % 2 >= rows_left - 2 * quad_lane()) scores[index / 4][index % 4] = -INFINITY;
    }
  }
  float rescales[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    float largest = -INFINITY;
#pragma unroll
    for (const auto& group : scores) largest = fmaxf(largest, fmaxf(group[2 * half], group[2 * half + 1]));
    rescales[half] = tallies[half].raise_to(warp_max<4>(largest));
  }
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    const float(&low)[4] = scores[2 * step];
    const float(&high)[4] = scores[2 * step + 1];
    weights[step] = ptx::pinned({tallies[0].weigh(low[0], low[1]), tallies[1].weigh(low[2], low[3]),
                                 tallies[0].weigh(high[0], high[1]), tallies[1].weigh(high[2], high[3])});
  }
  return {rescales[0], rescales[1]};
}

__device__ void score_items(const LatentParameters& parameters, int items, Shared& shared) {
  Turn turn;
  for (int index = blockIdx.x, item_parity = 0; index < items; index += gridDim.x, item_parity ^= 1) {
    const Item item(parameters, index);
    const TokenRows rows(parameters, item.token);
    LatentTally tallies[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float sink = parameters.arguments.sinks[item.head(parameters, summed_row() + 8 * half)];
      tallies[half] = LatentTally::of_sink(sink, quad_lane() == 0);
    }
    Sums<0> sums;
    shared.queries_filled.wait(item_parity);
    const float2 factors = {shared.score_factors[summed_row()], shared.score_factors[summed_row() + 8]};
    for (int rows_left = rows.count(); rows_left > 0; rows_left -= kRows, ++turn.count) {
      const int stage = turn.stage();
      shared.filled[stage].wait(turn.parity());
      Scores scores;
      multiply(shared.queries, shared.rounds[stage], scores);
      shared.queries_emptied.arrive_if(rows_left <= kRows);
      scale_heads(scores, factors);
      uint4 weights[kSteps];
      const float2 rescales = weigh(scores, rows_left, tallies, weights);
#pragma unroll
      for (int step = 0; step < kSteps; ++step)
        shared.weights[stage].steps[step][group_thread()] = weights[step];
      shared.weights[stage].factors[group_thread()] = {rescales.x, rescales.y, tallies[0].sum,
                                                       tallies[1].sum};
      shared.weighed[stage].arrive();
      sums.add(shared.rounds[stage], weights, rescales);
      shared.emptied[stage].arrive();
    }
    sums.store(parameters, item, rows.position(), {tallies[0].sum, tallies[1].sum});
  }
}

__device__ void follow_items(const LatentParameters& parameters, int items, Shared& shared) {
  Turn turn;
  for (int index = blockIdx.x; index < items; index += gridDim.x) {
    const Item item(parameters, index);
    const TokenRows rows(parameters, item.token);
    Sums<1> sums;
    float4 factors = {};
    for (int rows_left = rows.count(); rows_left > 0; rows_left -= kRows, ++turn.count) {
      const int stage = turn.stage();
      shared.filled[stage].wait(turn.parity());
      shared.weighed[stage].wait(turn.parity());
      factors = shared.weights[stage].factors[group_thread()];
      uint4 weights[kSteps];
#pragma unroll
      for (int step = 0; step < kSteps; ++step)
        weights[step] = ptx::pinned(shared.weights[stage].steps[step][group_thread()]);
      sums.add(shared.rounds[stage], weights, {factors.x, factors.y});
      shared.emptied[stage].arrive();
    }
    sums.store(parameters, item, rows.position(), {factors.z, factors.w});
  }
}

#endif

__global__ void __launch_bounds__(kThreads, 1)
    latent_attention_warpgroups_kernel(const __grid_constant__ LatentParameters parameters, const int items) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  auto& shared = *reinterpret_cast<Shared*>(dynamic_shared_memory());
  ptx::let_next_kernel_start();
  if (threadIdx.x == 0) {
    shared.queries_filled.initialize(kGroupThreads);
    shared.queries_emptied.initialize(kGroupThreads);
#pragma unroll
    for (int stage = 0; stage < kStages; ++stage) {
      shared.filled[stage].initialize(kGroupThreads);
      shared.weighed[stage].initialize(kGroupThreads);
      shared.emptied[stage].initialize(2 * kGroupThreads);
    }
  }
  __syncthreads();
  ptx::wait_for_previous_kernel();
  const int warpgroup = warp_index() / 4;
  if (warpgroup == 0) {
    ptx::grow_registers<192>();
    score_items(parameters, items, shared);
  } else if (warpgroup == 1) {
    ptx::grow_registers<176>();
    follow_items(parameters, items, shared);
  } else {
    ptx::shrink_registers<136>();
    if (parameters.quantized()) {
      load_items<true>(parameters, items, shared);
    } else {
      load_items<false>(parameters, items, shared);
    }
  }
#endif
}

}  // namespace

void launch_latent_attention_warpgroups(const LatentAttentionOp& op,
                                        const LatentAttentionOp::Arguments& arguments,
                                        const LaunchContext& context) {
  const auto items = static_cast<int>(kLatentWarpgroupTile.count(op, arguments.tokens()));
  launch(latent_attention_warpgroups_kernel,
         {dim3(std::min(items, context.device->processors)), kThreads, kLatentWarpgroupsSharedBytes}, context,
         LatentParameters{op, arguments}, items);
}

}  // namespace nybble::cuda
