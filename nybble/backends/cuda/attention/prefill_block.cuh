// Attention for runs of many tokens. A block takes 16 rows a warp of one sequence and one KV head, where the
// query heads that share the KV head are neighbouring rows, so each page is loaded once for all of them.
#pragma once

#include "nybble/backends/cuda/attention/prefill_softmax.cuh"
#include "nybble/backends/cuda/attention/splits.cuh"
#include "nybble/backends/cuda/launch.cuh"
#include "nybble/backends/cuda/ptx/dependent_launch.cuh"

namespace nybble::cuda {

// The two rows that a lane works on.
struct LaneRows {
  const Bf16* queries[2];
  bool exists[2];  // a row past the end of the run repeats the last
  KeyRange visible[2];
  int tokens[2];
  int heads[2];
};

// A block's rows, among those of one run.
struct Tile {
  int sequence;
  int run_start;
  int rows;  // of the run
  int first_row;
};

__device__ inline LaneRows find_rows(const AttentionParameters& parameters, const Tile& tile,
                                     int first_position, int kv_head) {
  const int group = parameters.group;
  LaneRows lane;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int wanted = tile.first_row + warp_index() * kPrefillRows + half * 8 + lane_index() / 4;
    const int row = min(wanted, tile.rows - 1);
    const int position = first_position + row / group;
    lane.tokens[half] = tile.run_start + row / group;
    lane.heads[half] = kv_head * group + row % group;
    lane.queries[half] = parameters.query(lane.tokens[half], lane.heads[half]);
    lane.exists[half] = wanted < tile.rows;
    lane.visible[half] = {parameters.op.first_visible_key(position), position + 1};
  }
  return lane;
}

// This comes before any store, which the compiler would not move a load across.
template <int kGroups>
__device__ void apply_gates(const AttentionParameters& parameters, const LaneRows& lane,
                            float (&values)[kGroups][4]) {
  const int last_group = parameters.op.heads.dimension / 8 - 1;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const auto* row =
        reinterpret_cast<const uint32_t*>(parameters.gate(lane.tokens[half], lane.heads[half])) +
        lane_index() % 4;
    uint32_t pairs[kGroups];
#pragma unroll
    for (int group = 0; group < kGroups; ++group) pairs[group] = group <= last_group ? row[4 * group] : 0;
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const float2 gates = unpack_bf16(pairs[group]);
      values[group][2 * half] *= sigmoid(gates.x);
      values[group][2 * half + 1] *= sigmoid(gates.y);
    }
  }
}

// Among a row's four lanes: lane t's word w becomes lane w's word t.
__device__ inline uint4 transpose_in_row(uint4 words) {
  const auto exchange = [](uint32_t& low, uint32_t& high, int distance) {
    const bool is_upper = (lane_index() & distance) != 0;
    const uint32_t received = __shfl_xor_sync(kAllLanes, is_upper ? low : high, distance);
    low = is_upper ? received : low;
    high = is_upper ? high : received;
  };
  exchange(words.x, words.y, 1);
  exchange(words.z, words.w, 1);
  exchange(words.x, words.z, 2);
  exchange(words.y, words.w, 2);
  return words;
}

// A store takes a cycle for each row that it touches, so lanes first gather 16 bytes each.
template <class Products>
__device__ void store_rows(const AttentionParameters& parameters, const LaneRows& lane,
                           PrefillSoftmax<Products>& softmax) {
  if (parameters.op.heads.gated) apply_gates(parameters, lane, softmax.values);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float normalizer =
        parameters.normalizer(parameters.sink(lane.heads[half]), softmax.largest[half], softmax.sum(half));
    const auto pair = [&](int group) {
      return pack_bf16(softmax.values[group][2 * half] * normalizer,
                       softmax.values[group][2 * half + 1] * normalizer);
    };
    Bf16* output = parameters.output(lane.tokens[half], lane.heads[half]);
#pragma unroll
    for (int group = 0; group < Products::kHead / 8; group += 4) {
      const uint4 pairs = transpose_in_row({pair(group), pair(group + 1), pair(group + 2), pair(group + 3)});
      const int column = (group + lane_index() % 4) * 8;
      if (lane.exists[half] && column < parameters.op.heads.dimension)
        *reinterpret_cast<uint4*>(output + column) = pairs;
    }
  }
}

// This block's partial result, as split blockIdx.y.
template <class Products>
__device__ void store_split(const AttentionParameters& parameters, const Splits& splits, const LaneRows& lane,
                            const PrefillSoftmax<Products>& softmax) {
  const int dimension = parameters.op.heads.dimension;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float sum = softmax.sum(half);
    if (!lane.exists[half]) continue;
    const int index = splits.first_of(parameters, lane.tokens[half], lane.heads[half]) + blockIdx.y;
    if (lane_index() % 4 == 0) splits.tallies[index] = {softmax.largest[half], sum};
    float* values = splits.values + index * dimension + lane_index() % 4 * 2;
#pragma unroll
    for (int group = 0; group < Products::kHead / 8; ++group) {
      if (group * 8 >= dimension) continue;
      *reinterpret_cast<float2*>(values + group * 8) = {softmax.values[group][2 * half],
                                                        softmax.values[group][2 * half + 1]};
    }
  }
}

// Numbers the tiles of kBlockRows rows in a step, so that a block can find its own without a running sum. A
// sequence's tiles start at the tile that its first row would be in if rows were packed, plus one for each
// sequence before it. That leaves at most one idle tile a sequence.
template <int kBlockRows>
__host__ __device__ int first_tile(int run_start, int sequence, int group) {
  return run_start * group / kBlockRows + sequence;
}

// An idle tile's first row is past the end of its run.
template <int kBlockRows>
__device__ Tile find_tile(const AttentionParameters& parameters, int tile) {
  const RaggedBatch& batch = parameters.arguments.batch;
  const int first = parameters.arguments.first_sequence();
  const int group = parameters.group;
  int passed = 0;
  for (int sequence = first + 1 + lane_index(); sequence < batch.sequences; sequence += 32) {
    passed += first_tile<kBlockRows>(batch.run_starts[sequence], sequence, group) <= tile ? 1 : 0;
  }
  const int sequence = first + integer_sum(passed);
  const int run_start = batch.run_starts[sequence];
  return {sequence, run_start, (batch.run_starts[sequence + 1] - run_start) * group,
          (tile - first_tile<kBlockRows>(run_start, sequence, group)) * kBlockRows};
}

// Those that any of its rows sees.
template <int kBlockRows>
__device__ KeyRange keys_of(const AttentionParameters& parameters, const Tile& tile, int first_position) {
  const int last_row = min(tile.first_row + kBlockRows, tile.rows) - 1;
  return {parameters.op.first_visible_key(first_position + tile.first_row / parameters.group),
          first_position + last_row / parameters.group + 1};
}

// The pages that this warp loads, if its block takes every `splits`-th round, from `split`.
template <class Products>
__device__ DealtPages pages_to_load(const AttentionParameters& parameters, const Tile& tile, KeyRange keys,
                                    int split = 0, int splits = 1) {
  constexpr int kRoundPages = Products::kRoundPages;
  return {parameters.arguments.batch.pages_of(tile.sequence), keys,
          split * kRoundPages + warp_index() % kRoundPages, splits * kRoundPages};
}

// A round is kRoundPages neighbouring pages, of which each of the first warps loads one.
template <bool kQuantized, class Products>
__device__ void attend_in_rounds(const AttentionParameters& parameters, DealtPages& pages, int kv_head,
                                 KeyRange keys, const LaneRows& lane, PrefillSoftmax<Products>& softmax,
                                 bool only_loads = false) {
  constexpr int kRoundPages = Products::kRoundPages;
  constexpr int kRoundBytes = Products::Page::kRoundBytes;
  using Page =
      std::conditional_t<kQuantized, QuantizedPage<Products::kHead, kRoundPages>, typename Products::Page>;
  std::byte* memory = dynamic_shared_memory() + Products::Queries::kSharedBytes;
  const int warp = warp_index() % kRoundPages;
  const bool loads = Products::kWarps == kRoundPages || warp_index() < kRoundPages;
  // Rounds of bf16 pages alternate between the two halves of the memory. Quantised pages always arrive in the
  // second, and are expanded into the first.
  const auto arrival = [&](int round) {
    return memory + (kQuantized ? 1 : round % 2) * kRoundBytes + warp * Page::kStride;
  };
  const auto first_key = [&](int round) { return (pages.page(round) - warp) * kPageTokens; };
  const auto start_copy = [&](int round) {
    if (!loads || first_key(round) >= keys.end) return;
    Page::copy(arrival(round), parameters.head_page(pages.look_up(round), kv_head), parameters.layout,
               keys.slots_of(pages.page(round)));
    ptx::commit_copies();
  };

  start_copy(0);
  for (int round = 0; first_key(round) < keys.end; ++round) {
    std::byte* ready = memory + (kQuantized ? 0 : round % 2) * kRoundBytes;
    ptx::wait_for_copies<0>();
    __syncthreads();  // this round has arrived, and every warp has left the last
    if constexpr (kQuantized) {
      if (loads) {
        Page::expand(arrival(round), ready + warp * Products::Page::kStride, parameters.layout,
                     keys.slots_of(pages.page(round)));
      }
      __syncthreads();
    }
    start_copy(round + 1);
    if (!only_loads) softmax.attend(ready, first_key(round), lane.visible, [] {});
  }
}

template <bool kQuantized, class Products>
__device__ void attend_to_tile(const AttentionParameters& parameters, int end_tile) {
  constexpr int kBlockRows = Products::kRows;
  const int kv_heads = parameters.op.heads.kv_heads;
  const int kv_head = blockIdx.x % kv_heads;

  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  // Later rows see more keys, so they start first.
  const Tile tile = find_tile<kBlockRows>(parameters, end_tile - 1 - blockIdx.x / kv_heads);
  if (tile.first_row >= tile.rows) return;
  const int first_position = parameters.arguments.batch.positions[tile.run_start];
  const KeyRange keys = keys_of<kBlockRows>(parameters, tile, first_position);
  const LaneRows lane = find_rows(parameters, tile, first_position, kv_head);
  PrefillSoftmax<Products> softmax(lane.queries, parameters);
  DealtPages pages = pages_to_load<Products>(parameters, tile, keys);
  attend_in_rounds<kQuantized>(parameters, pages, kv_head, keys, lane, softmax);
  store_rows(parameters, lane, softmax);
}

// Numbers [first, end), as first_tile() gives them.
struct TileRange {
  int first;
  int end;
};

template <int kBlockRows>
TileRange tiles_of(const AttentionOp& op, const AttentionOp::Arguments& arguments) {
  const int group = op.heads.group();
  const int first = first_tile<kBlockRows>(arguments.first_token(), arguments.first_sequence(), group);
  if (arguments.batch.sequences == arguments.first_sequence() + 1)  // then none need be idle
    return {first, first + ceil_div(static_cast<int>(arguments.tokens()) * group, kBlockRows)};
  return {first,
          first_tile<kBlockRows>(static_cast<int>(arguments.queries.rows), arguments.batch.sequences, group)};
}

// The kernel takes the parameters, the number after the last tile, and `more`.
template <int kBlockRows, class Kernel, class... More>
void launch_tiles(Kernel kernel, const AttentionOp& op, const AttentionOp::Arguments& arguments,
                  const LaunchContext& context, int warps, TileShape shape, const More&... more) {
  const TileRange tiles = tiles_of<kBlockRows>(op, arguments);
  launch(kernel,
         {dim3((tiles.end - tiles.first) * op.heads.kv_heads, shape.splits), warps * 32, shape.shared_bytes},
         context, AttentionParameters{op, arguments}, tiles.end, more...);
}

}  // namespace nybble::cuda
