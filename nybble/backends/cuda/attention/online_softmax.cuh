// What the decode and prefill kernels share: loading a page, and one warp's attention for 16 query rows.
// A row is one head of one token. Scores are kept in base 2.
#pragma once

#include <cfloat>

#include "nybble/backends/cuda/attention/launchers.h"
#include "nybble/backends/cuda/ptx/mma.cuh"
#include "nybble/backends/cuda/warp.cuh"

namespace nybble::cuda {

// Stands in for the largest score before any key is seen. It is finite so that differences are never NaN.
constexpr float kNoScore = -FLT_MAX;

struct AttentionParameters {
  AttentionOp op;
  AttentionOp::Arguments arguments;

  __device__ const Bf16* query(int64_t token, int head) const { return at(arguments.queries, token, head); }
  __device__ Bf16* output(int64_t token, int head) const { return at(arguments.output, token, head); }

  // The sink takes part in the softmax like a key whose value is zero.
  __device__ float normalizer(int head, float largest, float sum) const {
    if (arguments.sinks != nullptr) sum += exp2f(arguments.sinks[head] * kLog2E - largest);
    return 1 / sum;
  }

 private:
  __device__ Bf16* at(const MatrixView& matrix, int64_t token, int head) const {
    return static_cast<Bf16*>(matrix.data) + token * matrix.row_stride + head * op.heads.dimension;
  }
};

// Positions [first, end).
struct KeyRange {
  int first;
  int end;

  __device__ bool contains(int key) const { return key >= first && key < end; }
};

// A page's keys, then its values, as they lie in shared memory.
template <int kHead>
struct SharedPage {
  static constexpr int kRowBytes = kHead * 2;
  static constexpr int kValuesOffset = kPageTokens * kRowBytes;
  static constexpr int kBytes = 2 * kValuesOffset;

  // A warp starts the copy. Slots outside `keys` become zeros: they may hold NaN, which no mask would stop.
  __device__ static void copy(ptx::SharedAddress target, const AttentionParameters& parameters, int sequence,
                              int kv_head, int page, KeyRange keys) {
    const auto& [op, arguments] = parameters;
    const int first_key = page * kPageTokens;
    const int64_t start =
        first_key < keys.end ? arguments.batch.cache_offset(op.heads, sequence, first_key, kv_head) : 0;
    constexpr int kChunks = kRowBytes / 16;
    const int chunk = lane_index() % kChunks;
#pragma unroll
    for (int first_slot = 0; first_slot < kPageTokens; first_slot += 32 / kChunks) {
      const int slot = first_slot + lane_index() / kChunks;
      const bool valid = keys.contains(first_key + slot) && chunk * 8 < op.heads.dimension;
      const int64_t offset = start + slot * op.heads.dimension + chunk * 8;
      const ptx::SharedAddress row = target + ptx::swizzled<kRowBytes>(slot, chunk);
      ptx::copy_16_or_zero(row, static_cast<const Bf16*>(arguments.cache.keys) + offset, valid);
      ptx::copy_16_or_zero(row + kValuesOffset, static_cast<const Bf16*>(arguments.cache.values) + offset,
                           valid);
    }
  }
};

// Lane 4·g + t works on rows g (half 0) and g + 8 (half 1).
template <int kHead>
class OnlineSoftmax {
 public:
  float values[kHead / 8][4] = {};  // Σ 2^(score - largest) · value, as C operands
  float largest[2] = {kNoScore, kNoScore};

  // A null query makes a row of zeros.
  __device__ OnlineSoftmax(const Bf16* const (&queries)[2], const AttentionOp& op)
      : scale_(op.scale * kLog2E) {
    const auto pair = [&](int half, int first_column) {
      const int column = first_column + lane_index() % 4 * 2;
      const bool valid = queries[half] != nullptr && column < op.heads.dimension;
      return valid ? *reinterpret_cast<const uint32_t*>(queries[half] + column) : 0;
    };
#pragma unroll
    for (int step = 0; step < kHead / 16; ++step) {
      queries_[step] = {pair(0, 16 * step), pair(1, 16 * step), pair(0, 16 * step + 8),
                        pair(1, 16 * step + 8)};
    }
  }

  // Takes in kPages neighbouring pages, of which each row sees only its `visible` keys.
  template <int kPages>
  __device__ void attend(ptx::SharedAddress pages, int first_key, const KeyRange (&visible)[2]) {
    float scores[2 * kPages][4] = {};
#pragma unroll
    for (int page = 0; page < kPages; ++page) {
      score_page(pages + page * Page::kBytes, scores[2 * page], scores[2 * page + 1]);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) exponentiate(scores, half, first_key, visible[half]);
#pragma unroll
    for (int page = 0; page < kPages; ++page) {
      add_page_values(pages + page * Page::kBytes + Page::kValuesOffset, scores[2 * page],
                      scores[2 * page + 1]);
    }
  }

  // Σ 2^(score - largest) over a row.
  __device__ float sum(int half) const { return warp_sum<4>(sums_[half]); }

 private:
  using Page = SharedPage<kHead>;

  __device__ void score_page(ptx::SharedAddress keys, float (&early)[4], float (&late)[4]) const {
    const int slot = lane_index() / 16 * 8 + lane_index() % 8;
#pragma unroll
    for (int step = 0; step < kHead / 16; ++step) {
      const uint4 key =
          ptx::load_matrices(keys + ptx::swizzled<Page::kRowBytes>(slot, 2 * step + lane_index() / 8 % 2));
      ptx::mma(early, queries_[step], key.x, key.y);
      ptx::mma(late, queries_[step], key.z, key.w);
    }
  }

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

  __device__ void add_page_values(ptx::SharedAddress page, const float (&early)[4], const float (&late)[4]) {
    const uint4 weights{pack_bf16(early[0], early[1]), pack_bf16(early[2], early[3]),
                        pack_bf16(late[0], late[1]), pack_bf16(late[2], late[3])};
#pragma unroll
    for (int step = 0; step < kHead / 16; ++step) {
      const uint4 value = ptx::load_matrices_transposed(
          page + ptx::swizzled<Page::kRowBytes>(lane_index() % 16, 2 * step + lane_index() / 16));
      ptx::mma(values[2 * step], weights, value.x, value.y);
      ptx::mma(values[2 * step + 1], weights, value.z, value.w);
    }
  }

  uint4 queries_[kHead / 16];
  float scale_;
  float sums_[2] = {};  // this lane's share
};

}  // namespace nybble::cuda
