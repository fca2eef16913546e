// One warp's attention for 16 query rows. A row is one head of one token.
#pragma once

#include "nybble/backends/cuda/attention/prefill_page.cuh"
#include "nybble/backends/cuda/attention/prefill_queries.cuh"

namespace nybble::cuda {

// What each kind of Products derives from: the types of a tile's operands.
template <int kHeadColumns, int kTileWarps, int kPages>
struct TileOperands {
  static constexpr int kHead = kHeadColumns;
  static constexpr int kWarps = kTileWarps;
  static constexpr int kRows = kWarps * kPrefillRows;
  static constexpr int kRoundPages = kPages;
  using Page = Bf16Page<kHead, kPages>;
  using Queries = std::conditional_t<is_wide(kHead), SharedQueries<kHead, kRows>, RegisterQueries<kHead>>;
  using Scores = float[2 * kPages][4];
  using Sums = float[kHead / 8][4];
};

// Lane 4·g + t works on rows g (half 0) and g + 8 (half 1).
//
// Products::score(keys, queries, scores) and Products::add_values(values, weights, sums) multiply by a round
// of Bf16Pages, with operands in the layouts of mma().
template <class Products>
class PrefillSoftmax {
 public:
  typename Products::Sums values = {};  // Σ 2^(score - largest) · value, as C operands
  float largest[2] = {kNoScore, kNoScore};

  __device__ PrefillSoftmax(const Bf16* const (&queries)[2], const AttentionParameters& parameters)
      : queries_(queries, parameters.op.heads.dimension), scale_(parameters.score_scale) {}

  __device__ PrefillSoftmax(const typename Products::Queries& queries, const AttentionParameters& parameters)
      : queries_(queries), scale_(parameters.score_scale) {}

  // Takes in a round, of which each row sees only its `visible` keys. It calls after_keys() once it has
  // finished with the keys, and has yet to read the values.
  template <class AfterKeys>
  __device__ void attend(const std::byte* round, int first_key, const KeyRange (&visible)[2],
                         AfterKeys after_keys) {
    const ptx::SharedAddress keys = ptx::shared_address(round);
    typename Products::Scores scores = {};
    Products::score(keys, queries_, scores);
    after_keys();
    rescale(weigh(scores, first_key, visible));
    Products::add_values(
        keys + Products::Page::kValuesOffset, [&](int page) { return weights_of(scores, page); }, values);
  }

  // The parts of attend(), for a caller that overlaps them.
  __device__ const typename Products::Queries& queries() const { return queries_; }

  // Turns scores into weights, and gives each row's factor for rescale().
  __device__ float2 weigh(typename Products::Scores& scores, int first_key, const KeyRange (&visible)[2]) {
    mask(scores, first_key, visible);
    return {exponentiate(scores, 0), exponentiate(scores, 1)};
  }

  __device__ void rescale(float2 corrections) {
    // Late rounds seldom bring a larger score, and all but the narrowest heads have enough sums to repay the
    // test.
    if (Products::kHead > 64 && !__any_sync(kAllLanes, corrections.x != 1 || corrections.y != 1)) return;
#pragma unroll
    for (auto& group : values) {
#pragma unroll
      for (int index = 0; index < 4; ++index) group[index] *= index < 2 ? corrections.x : corrections.y;
    }
  }

  // One page's, as operand A.
  __device__ static uint4 weights_of(const typename Products::Scores& weights, int page) {
    const float(&early)[4] = weights[2 * page];
    const float(&late)[4] = weights[2 * page + 1];
    return {pack_bf16(early[0], early[1]), pack_bf16(early[2], early[3]), pack_bf16(late[0], late[1]),
            pack_bf16(late[2], late[3])};
  }

  // Σ 2^(score - largest) over a row.
  __device__ float sum(int half) const { return warp_sum<4>(sums_[half]); }

 private:
  // One branch serves both rows, so that the rest of their work can interleave.
  template <int kGroups>
  __device__ void mask(float (&scores)[kGroups][4], int first_key, const KeyRange (&visible)[2]) const {
    // The later row's keys start and end no earlier.
    if (first_key >= visible[1].first && first_key + 8 * kGroups <= visible[0].end) return;
#pragma unroll
    for (int index = 0; index < 4 * kGroups; ++index) {
      const int key = first_key + index / 4 * 8 + lane_index() % 4 * 2 + index % 2;
      if (!visible[index / 2 % 2].contains(key)) scores[index / 4][index % 4] = -INFINITY;
    }
  }

  // Turns one row's scores into weights, and gives the factor that brings earlier sums to the new largest
  // score.
  template <int kGroups>
  __device__ float exponentiate(float (&scores)[kGroups][4], int half) {
    const auto score = [&](int index) -> float& { return scores[index / 2][2 * half + index % 2]; };
    float own_largest = score(0);
#pragma unroll
    for (int index = 1; index < 2 * kGroups; ++index) own_largest = fmaxf(own_largest, score(index));
    const float new_largest = fmaxf(largest[half], warp_max<4>(own_largest) * scale_);
    const float correction = fast_exp2(largest[half] - new_largest);
    largest[half] = new_largest;
    sums_[half] *= correction;
#pragma unroll
    for (int index = 0; index < 2 * kGroups; ++index) {
      score(index) = fast_exp2(fmaf(score(index), scale_, -new_largest));
      sums_[half] += score(index);
    }
    return correction;
  }

  typename Products::Queries queries_;
  float scale_;
  float sums_[2] = {};  // this lane's share
};

}  // namespace nybble::cuda
