// One warp's attention for 16 query rows. A row is one head of one token.
#pragma once

#include "nybble/backends/cuda/attention/prefill_page.cuh"

namespace nybble::cuda {

// Lane 4·g + t works on rows g (half 0) and g + 8 (half 1).
//
// Products::score(keys, queries, scores) and Products::add_values(values, weights, sums) multiply by a round
// of Bf16Pages, with operands in the layouts of mma().
template <int kHead, class Products>
class PrefillSoftmax {
 public:
  float values[kHead / 8][4] = {};  // Σ 2^(score - largest) · value, as C operands
  float largest[2] = {kNoScore, kNoScore};

  __device__ PrefillSoftmax(const Bf16* const (&queries)[2], const AttentionParameters& parameters)
      : scale_(parameters.score_scale) {
    const auto pair = [&](int half, int first_column) {
      const int column = first_column + lane_index() % 4 * 2;
      const bool valid = column < parameters.op.heads.dimension;
      return valid ? *reinterpret_cast<const uint32_t*>(queries[half] + column) : 0;
    };
#pragma unroll
    for (int step = 0; step < kHead / 16; ++step) {
      queries_[step] = {pair(0, 16 * step), pair(1, 16 * step), pair(0, 16 * step + 8),
                        pair(1, 16 * step + 8)};
    }
  }

  // Takes in a round, of which each row sees only its `visible` keys.
  __device__ void attend(const std::byte* round, int first_key, const KeyRange (&visible)[2]) {
    const ptx::SharedAddress keys = ptx::shared_address(round);
    float scores[2 * kRoundPages][4] = {};
    Products::template score<kHead>(keys, queries_, scores);
    exponentiate(scores, 0, first_key, visible[0]);
    exponentiate(scores, 1, first_key, visible[1]);
    const auto weights = [&](int page) {
      const float(&early)[4] = scores[2 * page];
      const float(&late)[4] = scores[2 * page + 1];
      return uint4{pack_bf16(early[0], early[1]), pack_bf16(early[2], early[3]), pack_bf16(late[0], late[1]),
                   pack_bf16(late[2], late[3])};
    };
    Products::template add_values<kHead>(keys + Bf16Page<kHead>::kValuesOffset, weights, values);
  }

  // Σ 2^(score - largest) over a row.
  __device__ float sum(int half) const { return warp_sum<4>(sums_[half]); }

 private:
  // Turns one row's scores into weights, and rescales what came before to the new largest score.
  template <int kGroups>
  __device__ void exponentiate(float (&scores)[kGroups][4], int half, int first_key, KeyRange visible) {
    const auto score = [&](int index) -> float& { return scores[index / 2][2 * half + index % 2]; };
#pragma unroll
    for (int index = 0; index < 2 * kGroups; ++index) score(index) *= scale_;
    if (first_key < visible.first || first_key + 8 * kGroups > visible.end) {
#pragma unroll
      for (int index = 0; index < 2 * kGroups; ++index) {
        if (!visible.contains(first_key + index / 2 * 8 + lane_index() % 4 * 2 + index % 2))
          score(index) = -INFINITY;
      }
    }
    float new_largest = largest[half];
#pragma unroll
    for (int index = 0; index < 2 * kGroups; ++index) new_largest = fmaxf(new_largest, score(index));
    new_largest = warp_max<4>(new_largest);
    const float correction = fast_exp2(largest[half] - new_largest);
    largest[half] = new_largest;
    sums_[half] *= correction;
#pragma unroll
    for (int index = 0; index < 2 * kGroups; ++index) {
      score(index) = fast_exp2(score(index) - new_largest);
      sums_[half] += score(index);
    }
#pragma unroll
    for (auto& group : values) {
      group[2 * half] *= correction;
      group[2 * half + 1] *= correction;
    }
  }

  uint4 queries_[kHead / 16];
  float scale_;
  float sums_[2] = {};  // this lane's share
};

}  // namespace nybble::cuda
