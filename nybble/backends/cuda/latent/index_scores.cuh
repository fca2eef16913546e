// The indexer's scores on tensor cores. Keys are operand A, and go from memory straight to registers. A
// token's heads are operand B, and stay in shared memory. FP4 under a power of two is exact in bf16, so the
// products are too.
//
// A product may take the elements in any order that both operands share. Lane 4·g + t takes a quarter of key
// g and of head g, as four chunks of 8 elements.
#pragma once

#include "nybble/backends/cuda/attention/stored_codes.cuh"
#include "nybble/backends/cuda/chunk.cuh"
#include "nybble/backends/cuda/latent/index_transform.cuh"
#include "nybble/backends/cuda/ptx/mma.cuh"

namespace nybble::cuda {

constexpr int kQuarterChunks = kIndexDimension / 4 / kChunkColumns;
static_assert(kIndexDimension / 4 == IndexRow::kBlock, "a lane has one scale");

// One token's, in shared memory. Rounded, a lane's quarter is a block, and each pair is elements i and i + 4
// of a chunk, as a word of codes gives them most cheaply. Unrounded, it is every fourth chunk, so that loads
// coalesce.
template <bool kRounded>
struct IndexQueries {
  uint4 chunks[kMostIndexHeads / 8][kQuarterChunks][32];
  float2 weights[kMostIndexHeads / 2];
  float2 turns[kStoredRotated / 2];

  // It may run before the previous kernel has finished. A barrier must follow.
  __device__ void find_turns(const float* frequencies, int position) {
    if (threadIdx.x < kStoredRotated / 2) turns[threadIdx.x] = rotation(position, frequencies[threadIdx.x]);
  }

  // Four lanes take a head, a block each. A barrier must follow.
  __device__ void load(const Bf16* queries, const float* head_weights, int heads) {
    static_assert(4 * kMostIndexHeads == kSelectThreads);
    if (threadIdx.x / 4 >= heads) return;
    const int block = threadIdx.x % 4;
    const float weight = head_weights[threadIdx.x / 4];
    Chunk loaded[kQuarterChunks];
#pragma unroll
    for (int chunk = 0; chunk < kQuarterChunks; ++chunk)
      loaded[chunk] =
          PackedChunk<Bf16>::load(queries + threadIdx.x * IndexRow::kBlock + chunk * kChunkColumns).unpack();
    float values[IndexRow::kBlock];
#pragma unroll
    for (int index = 0; index < IndexRow::kBlock; ++index)
      values[index] = loaded[index / kChunkColumns].values[index % kChunkColumns];
    if (const int first = block * IndexRow::kBlock - (kIndexDimension - kStoredRotated); first >= 0) {
#pragma unroll
      for (int pair = 0; pair < IndexRow::kBlock / 2; ++pair)
        turn_neighbours(values + 2 * pair, turns[first / 2 + pair]);
    }
    hadamard(values);
    if (block == 0) (&weights[0].x)[threadIdx.x / 4] = weight;
    if constexpr (kRounded) {
      store_rounded(values);
    } else {
#pragma unroll
      for (int chunk = 0; chunk < kQuarterChunks; ++chunk) {
        const float* eight = values + chunk * kChunkColumns;
        chunks[threadIdx.x / 32][block][lane_index() - block + chunk] = {
            pack_bf16(eight[0], eight[1]), pack_bf16(eight[2], eight[3]), pack_bf16(eight[4], eight[5]),
            pack_bf16(eight[6], eight[7])};
      }
    }
  }

 private:
  // NaN and infinity both give NaN.
  __device__ void store_rounded(const float (&values)[IndexRow::kBlock]) {
    const uint8_t scale = IndexRow::encode_scale(bound_kv_value(greatest_magnitude(values)));
    const auto nearest = [inverse = inverse_step(scale)](float value) {
      // The last place of binade · kAnchor is E2M1's step there, so adding it rounds. The scale leaves none
      // past 6.
      constexpr float kAnchor = 0x1.8p22F;
      const float binade = fmaxf(__uint_as_float(__float_as_uint(value * inverse) & 0x7F800000), 1);
      return fmaf(binade, -kAnchor, fmaf(binade, kAnchor, value * inverse));
    };
#pragma unroll
    for (int chunk = 0; chunk < kQuarterChunks; ++chunk) {
      const auto pair = [&, eight = values + chunk * kChunkColumns](int index) {
        return pack_bf16(nearest(eight[index]), nearest(eight[index + 4]));
      };
      chunks[threadIdx.x / 32][chunk][lane_index()] =
          scale_pairs({pair(0), pair(1), pair(2), pair(3)}, power_pair(scale - 127));
    }
  }
};

// A warp's kTileEntries keys. Lane 4·g + t has its quarter of keys g + 8·i, and gets the score of key g +
// 8·t.
template <bool kRounded>
class KeyTile {
 public:
  static constexpr int kKeyBytes =
      IndexRow{kRounded ? KvFormat::kFp8E4m3 : KvFormat::kBFloat16, kIndexDimension}.bytes();
  static constexpr int kBytes = kTileEntries * kKeyBytes;

  __device__ static int scored_key() { return lane_index() / 4 + 8 * (lane_index() % 4); }

  // A key's score depends on no other key, so those that were never written do no harm.
  __device__ explicit KeyTile(const std::byte* keys) {
#pragma unroll
    for (int key = 0; key < kOwnKeys; ++key) {
      const auto* row = reinterpret_cast<const uint4*>(keys + (lane_index() / 4 + 8 * key) * kKeyBytes);
      if constexpr (kRounded) {
        expand(key, row[lane_index() % 4], row[4].x);
      } else {
#pragma unroll
        for (int chunk = 0; chunk < kQuarterChunks; ++chunk)
          chunks_[key][chunk] = row[4 * chunk + lane_index() % 4];
      }
    }
  }

  __device__ float score(const IndexQueries<kRounded>& queries, int heads) const {
    constexpr int kHeadTiles = kIndexHeadsAtOnce / 8;
    float scores[kOwnKeys] = {};
#pragma unroll 1
    for (int first_tile = 0; first_tile < heads / 8; first_tile += kHeadTiles) {
      float dots[kHeadTiles][kOwnKeys / 2][4] = {};
#pragma unroll
      for (int chunk = 0; chunk < kQuarterChunks; ++chunk) {
#pragma unroll
        for (int tile = 0; tile < kHeadTiles; ++tile) {
          const uint4 query = queries.chunks[first_tile + tile][chunk][lane_index()];
#pragma unroll
          for (int half = 0; half < kOwnKeys / 2; ++half) {
            const uint4& low = chunks_[2 * half][chunk];
            const uint4& high = chunks_[2 * half + 1][chunk];
            ptx::mma(dots[tile][half], {low.x, high.x, low.y, high.y}, query.x, query.y);
            ptx::mma(dots[tile][half], {low.z, high.z, low.w, high.w}, query.z, query.w);
          }
        }
      }
#pragma unroll
      for (int tile = 0; tile < kHeadTiles; ++tile) {
        const float2 weights = queries.weights[4 * (first_tile + tile) + lane_index() % 4];
#pragma unroll
        for (int key = 0; key < kOwnKeys; ++key) {
          const float* two = dots[tile][key / 2] + 2 * (key % 2);
          scores[key] =
              fmaf(weights.y, at_least(two[1], 0), fmaf(weights.x, at_least(two[0], 0), scores[key]));
        }
      }
    }
    // Each exchange halves the keys that a lane has, and doubles the heads in their sums.
    const auto exchange = [](float low, float high, int distance) {
      const bool keeps_high = (lane_index() & distance) != 0;
      return (keeps_high ? high : low) + __shfl_xor_sync(kAllLanes, keeps_high ? low : high, distance);
    };
    const float sum = exchange(exchange(scores[0], scores[1], 1), exchange(scores[2], scores[3], 1), 2);
    return kRounded ? sum * UE8M0::decode(unit_) : sum;
  }

 private:
  static constexpr int kOwnKeys = kTileEntries / 8;

  // In units of the key's greatest scale, so that one multiplication both corrects the codes' bias and scales
  // them. The unit goes on the score, which it also makes NaN for a marked key.
  __device__ void expand(int key, uint4 codes, uint32_t scales) {
    const auto scale = [&](int block) -> int { return select_bytes(scales, 0, 0x4440 + block); };
    const int greatest = max(max(scale(0), scale(1)), max(scale(2), scale(3)));
    if (key == lane_index() % 4) unit_ = static_cast<uint8_t>(greatest);
    const uint32_t factors = power_pair(scale(lane_index() % 4) - greatest + 126);
    const uint32_t words[] = {codes.x, codes.y, codes.z, codes.w};
#pragma unroll
    for (int chunk = 0; chunk < kQuarterChunks; ++chunk) {
      const auto pair = [&](int index) { return Fp4CacheCodes::across(words[chunk], index, factors); };
      chunks_[key][chunk] = {pair(0), pair(1), pair(2), pair(3)};
    }
  }

  uint4 chunks_[kOwnKeys][kQuarterChunks];
  uint8_t unit_ = 0;
};

}  // namespace nybble::cuda
