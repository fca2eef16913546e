// One token's queries for the indexer, in shared memory as operand B of mma.sync and of wgmma. FP4 under a
// power of two is exact in bf16.
//
// A product may take the elements in any order that both operands share. Lane 4·g + t takes a quarter of head
// g, and of key g, as 16 pairs. Rounded, that is block t, and its pair 4·w + i is elements i and i + 4 of
// word w, as codes expand most cheaply. Unrounded, it is every fourth 16 bytes, so that loads of keys
// coalesce.
#pragma once

#include "nybble/backends/cuda/attention/stored_codes.cuh"
#include "nybble/backends/cuda/chunk.cuh"
#include "nybble/backends/cuda/latent/index_transform.cuh"
#include "nybble/backends/cuda/ptx/mma.cuh"

namespace nybble::cuda {

constexpr int kQuarterChunks = kIndexDimension / 4 / kChunkColumns;
static_assert(kIndexDimension / 4 == IndexRow::kBlock, "a lane has one scale");

class IndexQueries {
 public:
  // Of a head's 16 bytes that hold one pair of every quarter.
  __device__ static int offset(int head, int pair) {
    return pair / 8 * kMostIndexHeads * kSwizzledBytes + ptx::swizzled<kSwizzledBytes>(head, pair % 8);
  }
  __device__ ptx::SharedAddress address(int head, int pair) const {
    return ptx::shared_address(pairs_) + offset(head, pair);
  }
  // Of the four heads, among 16, whose sums this lane gets.
  __device__ float4 weights(int group) const { return weights_[group][lane_index() % 4]; }

  // It may run before the previous kernel has finished. A barrier must follow.
  __device__ void find_turns(const float* frequencies, int position) {
    if (threadIdx.x < kStoredRotated / 2) turns_[threadIdx.x] = rotation(position, frequencies[threadIdx.x]);
  }

  // Four lanes take a head, a block each. Heads past the last repeat it, with no weight. A barrier must
  // follow.
  template <bool kRounded>
  __device__ void load(const Bf16* queries, const float* head_weights, int heads) {
    static_assert(4 * kMostIndexHeads == kSelectThreads);
    const float weight = head() < heads ? head_weights[head()] : 0;
    const Bf16* source = queries + min(head(), heads - 1) * kIndexDimension + block() * IndexRow::kBlock;
    float values[IndexRow::kBlock];
#pragma unroll
    for (int first = 0; first < IndexRow::kBlock; first += kChunkColumns) {
      const Chunk chunk = PackedChunk<Bf16>::load(source + first).unpack();
#pragma unroll
      for (int index = 0; index < kChunkColumns; ++index) values[first + index] = chunk.values[index];
    }
    if (const int first = block() * IndexRow::kBlock - (kIndexDimension - kStoredRotated); first >= 0) {
#pragma unroll
      for (int pair = 0; pair < kQuarterPairs; ++pair)
        turn_neighbours(values + 2 * pair, turns_[first / 2 + pair]);
    }
    hadamard(values);
    if (block() == 0) (&weights_[head() / 16][head() % 8 / 2].x)[head() % 16 / 8 * 2 + head() % 2] = weight;
    kRounded ? store_rounded(values) : store_unrounded(values);
  }

 private:
  static constexpr int kQuarterPairs = IndexRow::kBlock / 2;
  static constexpr int kSwizzledBytes = 128;

  __device__ static int head() { return threadIdx.x / 4; }
  __device__ static int block() { return threadIdx.x % 4; }

  // NaN and infinity both give NaN.
  __device__ void store_rounded(const float (&values)[IndexRow::kBlock]) {
    const uint8_t scale = IndexRow::encode_scale(bound_kv_value(greatest_magnitude(values)));
    const auto nearest = [inverse = inverse_step(scale)](float value) {
      // The last place of binade · kAnchor is E2M1's step there, so adding it rounds. None is past 6.
      constexpr float kAnchor = 0x1.8p22F;
      const float binade = fmaxf(__uint_as_float(__float_as_uint(value * inverse) & 0x7F800000), 1);
      return fmaf(binade, -kAnchor, fmaf(binade, kAnchor, value * inverse));
    };
#pragma unroll
    for (int pair = 0; pair < kQuarterPairs; ++pair) {
      const float* first = values + pair / 4 * 8 + pair % 4;
      reinterpret_cast<uint32_t*>(pairs_ + offset(head(), pair))[block()] =
          multiply_pairs(pack_bf16(nearest(first[0]), nearest(first[4])), power_pair(scale - 127));
    }
  }

  __device__ void store_unrounded(const float (&values)[IndexRow::kBlock]) {
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) {
      const auto of = [&](int quarter) {
        return pack_bf16(values[8 * quarter + 2 * pair], values[8 * quarter + 2 * pair + 1]);
      };
      *reinterpret_cast<uint4*>(pairs_ + offset(head(), 4 * block() + pair)) = {of(0), of(1), of(2), of(3)};
    }
  }

  alignas(1024) std::byte pairs_[kMostIndexHeads * kIndexDimension * 2];
  float4 weights_[kMostIndexHeads / kIndexHeadsAtOnce][4];
  float2 turns_[kStoredRotated / 2];
};

}  // namespace nybble::cuda
