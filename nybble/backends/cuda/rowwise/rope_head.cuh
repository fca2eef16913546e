// One warp's share of RopeOp: the norm and rotation of one head of one token, and its way into the cache.
#pragma once

#include "nybble/backends/cuda/rotation.cuh"
#include "nybble/backends/cuda/rowwise/launchers.h"
#include "nybble/backends/cuda/warp.cuh"

namespace nybble::cuda {

// A warp quantises a head whose values are in shared memory. Each lane takes four neighbours in each pass.
template <int kWidth>
__device__ void quantize_head(const float* head, int dimension, KvFormat format, float tensor_scale,
                              KvRow row) {
  constexpr int kPasses = kWidth / 4 / 32;
  float values[kPasses][4];
  float magnitudes[kPasses] = {};
  bool is_finite = true;
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    const int first = 4 * (pass * 32 + lane_index());
#pragma unroll
    for (int index = 0; index < 4; ++index) {
      const float value = first < dimension ? head[first + index] : 0;
      is_finite &= isfinite(value);
      values[pass][index] = bound_kv_value(value);
      magnitudes[pass] = fmaxf(magnitudes[pass], fabsf(values[pass][index]));
    }
  }
  is_finite = __all_sync(kAllLanes, is_finite) != 0;
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    const int first = 4 * (pass * 32 + lane_index());
    float step = tensor_scale;
    if (const int block = block_size(format); block > 0) {
      const float magnitude = block == 16 ? warp_max<4>(magnitudes[pass]) : warp_max<8>(magnitudes[pass]);
      const uint8_t scale = encode_kv_scale(format, magnitude, tensor_scale);
      if (first < dimension && first % block == 0) row.scales[first / block] = is_finite ? scale : kKvNanMark;
      step *= decode_kv_scale(format, scale);
    }
    if (first >= dimension) continue;
    uint32_t codes = 0;
#pragma unroll
    for (int index = 0; index < 4; ++index) {
      codes |= uint32_t{encode_kv_code(format, values[pass][index], step)} << index * code_bits(format);
    }
    if (!is_finite) codes = kKvNanMark * 0x01010101U;
    if (code_bits(format) == 8) {
      reinterpret_cast<uint32_t*>(row.codes)[first / 4] = codes;
    } else {
      reinterpret_cast<uint16_t*>(row.codes)[first / 4] = static_cast<uint16_t>(codes);
    }
  }
}

// Heads are numbered as they lie in a row: queries, then keys, then values. A lane takes a pair of elements
// in each pass. Those past the rotated part are paired with their neighbours, and turn by no angle. kHeads
// neighbouring query heads can share their angles and weights.
template <int kWidth, int kHeads = 1>
class RopeHead {
 public:
  // It may run before the previous kernel has finished.
  __device__ RopeHead(const RopeOp& op, const RopeOp::Arguments& arguments, int token, int head)
      : op_(op),
        vector_(static_cast<Bf16*>(arguments.qkv.data) + token * arguments.qkv.row_stride +
                (op.heads.gated ? head + min(head, op.heads.query_heads) : head) * op.heads.dimension),
        half_(op.heads.dimension / 2),
        turning_(kTurnsAll ? half_ : op.pairs()) {
    const bool is_query = head < op.heads.query_heads;
    const bool is_value = head >= op.heads.query_heads + op.heads.kv_heads;
    const float* norm = is_value ? nullptr : is_query ? arguments.query_norm : arguments.key_norm;
    const auto position = static_cast<float>(arguments.batch.positions[token]);
    rotates_ = !is_value;
    normalizes_ = norm != nullptr;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const float frequency = arguments.frequencies[min(pair(pass), turning_ - 1)];
      const int2 at = elements(pass);
      rotations_[pass] = rotation(__fmul_rn(turns(pass) ? position : 0, frequency));
      norm_weights_[pass] = normalizes_ ? float2{norm[at.x], norm[at.y]} : float2{1, 1};
    }
  }

  __device__ void load() {
#pragma unroll
    for (int index = 0; index < kHeads * kPasses; ++index) {
      const Bf16* head = vector(index / kPasses);
      const int2 at = elements(index % kPasses);
      pairs_[index / kPasses][index % kPasses] = {__bfloat162float(head[at.x]), __bfloat162float(head[at.y])};
    }
  }

  __device__ void rotate() {
    if (!rotates_) return;
    float norm_factors[kHeads];
#pragma unroll
    for (float& factor : norm_factors) factor = 1;
    if (normalizes_) {  // one branch for all heads, so that their shuffles overlap
#pragma unroll
      for (int head = 0; head < kHeads; ++head) norm_factors[head] = norm_factor_of(pairs_[head]);
    }
#pragma unroll
    for (int head = 0; head < kHeads; ++head) rotate(pairs_[head], norm_factors[head]);
  }

  template <class Element>
  __device__ void store(Element* target, int head = 0) const {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      if (pair(pass) >= half_) continue;
      const int2 at = elements(pass);
      target[at.x] = static_cast<Element>(pairs_[head][pass].x);
      target[at.y] = static_cast<Element>(pairs_[head][pass].y);
    }
  }

  __device__ void store_in_place() const {
#pragma unroll
    for (int head = 0; head < kHeads; ++head) store(vector(head), head);
  }

  // A quantised format needs `scratch`: kWidth floats of shared memory.
  __device__ void store_cached(KvRow row, float tensor_scale, float* scratch) const {
    if (!is_quantized(op_.kv_format)) return store(reinterpret_cast<Bf16*>(row.codes));
    store(scratch);
    __syncwarp();
    quantize_head<kWidth>(scratch, 2 * half_, op_.kv_format, tensor_scale, row);
  }

 private:
  static constexpr int kPasses = kWidth / 2 / 32;
  static constexpr bool kTurnsAll = kWidth == kNarrowRopeHead;

  using Pairs = float2[kPasses];

  __device__ Bf16* vector(int head) const { return vector_ + head * op_.heads.query_stride(); }

  __device__ float norm_factor_of(const Pairs& pairs) const {
    float squares = 0;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      if (pair(pass) < half_) squares += pairs[pass].x * pairs[pass].x + pairs[pass].y * pairs[pass].y;
    }
    return rsqrtf(__fdividef(warp_sum(squares), static_cast<float>(2 * half_)) + op_.norm_epsilon);
  }

  __device__ void rotate(Pairs& pairs, float norm_factor) const {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const float factor = turns(pass) ? op_.magnitude * norm_factor : norm_factor;
      const float2 angle = rotations_[pass];
      const float first = pairs[pass].x * factor * norm_weights_[pass].x;
      const float second = pairs[pass].y * factor * norm_weights_[pass].y;
      pairs[pass] = {first * angle.x - second * angle.y, second * angle.x + first * angle.y};
    }
  }

  __device__ static int pair(int pass) { return pass * 32 + lane_index(); }
  __device__ bool turns(int pass) const { return kTurnsAll || pair(pass) < turning_; }

  // Lanes past the end repeat the last pair. With no branch, the loads overlap.
  __device__ int2 elements(int pass) const {
    const int index = min(pair(pass), half_ - 1);
    return kTurnsAll || index < turning_ ? int2{index, turning_ + index} : int2{2 * index, 2 * index + 1};
  }

  const RopeOp& op_;
  Bf16* vector_;
  int half_;
  int turning_;  // pairs
  bool rotates_;
  bool normalizes_;
  float2 rotations_[kPasses];
  float2 norm_weights_[kPasses];
  Pairs pairs_[kHeads];
};

}  // namespace nybble::cuda
