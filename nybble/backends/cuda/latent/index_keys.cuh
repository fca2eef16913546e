// A warp's kTileEntries index keys, which go from memory straight to registers, as operand A. Lane 4·g + t
// has its quarter of keys g + 8·i (see index_queries.cuh), and ends with the score of key g + 8·t. A key's
// score depends on no other key, so those that were never written do no harm.
#pragma once

#include "nybble/backends/cuda/latent/index_queries.cuh"

namespace nybble::cuda {

constexpr int kOwnKeys = kTileEntries / 8;

__device__ inline int scored_key() { return lane_index() / 4 + 8 * (lane_index() % 4); }

template <KvFormat kFormat>
struct StoredKeys {
  static constexpr bool kRounded = is_quantized(kFormat);
  static constexpr int kKeyBytes = IndexRow{kFormat, kIndexDimension}.bytes();
  static constexpr int kBytes = kTileEntries * kKeyBytes;

  __device__ static const uint4* own_row(const std::byte* keys, int key) {
    return reinterpret_cast<const uint4*>(keys + (lane_index() / 4 + 8 * key) * kKeyBytes);
  }
};

// chunk() gives four pairs. A score is finish() of the weighted sum of rectified() products.
class Bf16Keys : public StoredKeys<KvFormat::kBFloat16> {
 public:
  __device__ explicit Bf16Keys(const std::byte* keys) : keys_(keys) {}

  __device__ uint4 chunk(int key, int index) const {
    return own_row(keys_, key)[4 * index + lane_index() % 4];
  }
  __device__ static float rectified(float product) { return at_least(product, 0); }
  __device__ static float finish(float sum) { return sum; }

 private:
  const std::byte* keys_;
};

// Each key is in units of its greatest scale, so that one multiplication both corrects its codes' bias and
// scales them. The unit goes on the score, which it also makes NaN for a marked key.
class Fp4Keys : public StoredKeys<KvFormat::kFp8E4m3> {
 public:
  __device__ explicit Fp4Keys(const std::byte* keys) {
#pragma unroll
    for (int key = 0; key < kOwnKeys; ++key) {
      codes_[key] = own_row(keys, key)[lane_index() % 4];
      const auto scale = [scales = own_row(keys, key)[4].x](int block) -> int {
        return select_bytes(scales, 0, 0x4440 + block);
      };
      const int greatest = max(max(scale(0), scale(1)), max(scale(2), scale(3)));
      if (key == lane_index() % 4) unit_ = static_cast<uint8_t>(greatest);
      factors_[key] = power_pair(scale(lane_index() % 4) - greatest + 126);
    }
  }

  __device__ uint4 chunk(int key, int index) const {
    const uint32_t words[] = {codes_[key].x, codes_[key].y, codes_[key].z, codes_[key].w};
    const auto pair = [&](int place) { return Fp4CacheCodes::across(words[index], place, factors_[key]); };
    return {pair(0), pair(1), pair(2), pair(3)};
  }

  // Twice max(product, 0), which ranks alike, and leaves the integer unit to expand codes.
  __device__ static float rectified(float product) { return product + fabsf(product); }
  __device__ float finish(float sum) const { return sum * UE8M0::decode(unit_); }

 private:
  uint4 codes_[kOwnKeys];
  uint32_t factors_[kOwnKeys];
  uint8_t unit_ = 0;
};

}  // namespace nybble::cuda
