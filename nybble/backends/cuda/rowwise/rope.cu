// Per-head norm, rotation and the KV write in one pass: one warp for each head of each token.
#include "nybble/backends/cuda/launch.cuh"
#include "nybble/backends/cuda/ptx/dependent_launch.cuh"
#include "nybble/backends/cuda/rowwise/launchers.h"
#include "nybble/backends/cuda/warp.cuh"

namespace nybble::cuda {
namespace {

constexpr int kPasses = kWidestRopeHead / 2 / 32;  // a lane takes elements i and i + dimension / 2 in each

// {cos, sin}. The fast functions are accurate only near zero, so whole turns come off first, in two steps.
__device__ float2 rotation(float angle) {
  const float turns = rintf(angle * 0.159154943F);
  const float rest = fmaf(turns, 1.74845553e-7F, fmaf(turns, -6.28318548F, angle));
  return {__cosf(rest), __sinf(rest)};
}

// A warp quantises a head whose values are in shared memory. Each lane takes four neighbours.
__device__ void quantize_head(const float* head, int dimension, KvFormat format, float tensor_scale,
                              KvRow row) {
  static_assert(kWidestRopeHead == 4 * 32);
  const int first = 4 * lane_index();
  float values[4];
  float magnitude = 0;
#pragma unroll
  for (int index = 0; index < 4; ++index) {
    values[index] = first < dimension ? bound_kv_value(head[first + index]) : 0;
    magnitude = fmaxf(magnitude, fabsf(values[index]));
  }
  float step = tensor_scale;
  if (const int block = block_size(format); block > 0) {
    magnitude = block == 16 ? warp_max<4>(magnitude) : warp_max<8>(magnitude);
    const uint8_t scale = encode_kv_scale(format, magnitude, tensor_scale);
    if (first < dimension && first % block == 0) row.scales[first / block] = scale;
    step *= decode_kv_scale(format, scale);
  }
  if (first >= dimension) return;
  uint32_t codes = 0;
#pragma unroll
  for (int index = 0; index < 4; ++index) {
    codes |= uint32_t{encode_kv_code(format, values[index], step)} << index * code_bits(format);
  }
  if (code_bits(format) == 8) {
    reinterpret_cast<uint32_t*>(row.codes)[lane_index()] = codes;
  } else {
    reinterpret_cast<uint16_t*>(row.codes)[lane_index()] = static_cast<uint16_t>(codes);
  }
}

// Calls store(index, value) for each of this lane's elements.
template <class Store>
__device__ void store_pairs(const float2 (&pairs)[kPasses], int half, Store store) {
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    const int index = pass * 32 + lane_index();
    if (index >= half) continue;
    store(index, pairs[pass].x);
    store(half + index, pairs[pass].y);
  }
}

__global__ void __launch_bounds__(kRopeWarps * 32)
    rope_kernel(const RopeOp op, const RopeOp::Arguments arguments, const KvLayout layout) {
  const HeadShape heads = op.heads;
  const int token = blockIdx.x;
  const int head = blockIdx.y * kRopeWarps + warp_index();  // queries, then keys, then values
  const bool is_query = head < heads.query_heads;
  const bool is_value = head >= heads.query_heads + heads.kv_heads;
  const float* norm = is_value ? nullptr : is_query ? arguments.query_norm : arguments.key_norm;
  const int half = heads.dimension / 2;

  ptx::let_next_kernel_start();
  if (head >= heads.query_heads + 2 * heads.kv_heads) return;
  const int position = arguments.batch.positions[token];
  Bf16* vector =
      static_cast<Bf16*>(arguments.qkv.data) + token * arguments.qkv.row_stride + head * heads.dimension;
  KvRow row{reinterpret_cast<uint8_t*>(vector)};
  if (!is_query) {
    row = arguments.batch.cache_row(layout, is_value ? arguments.cache.values : arguments.cache.keys,
                                    arguments.batch.token_sequences[token], position,
                                    (head - heads.query_heads) % heads.kv_heads);
  }
  float frequencies[kPasses];
  float2 norm_weights[kPasses];
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    const int index = min(pass * 32 + lane_index(), half - 1);
    frequencies[pass] = arguments.frequencies[index];
    norm_weights[pass] = norm != nullptr ? float2{norm[index], norm[half + index]} : float2{1, 1};
  }
  ptx::wait_for_previous_kernel();

  float2 pairs[kPasses];
  float squares = 0;
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    const int index = min(pass * 32 + lane_index(), half - 1);  // no branch, so that the loads overlap
    pairs[pass] = {__bfloat162float(vector[index]), __bfloat162float(vector[half + index])};
    if (pass * 32 + lane_index() < half)
      squares += pairs[pass].x * pairs[pass].x + pairs[pass].y * pairs[pass].y;
  }
  float factor = op.magnitude;
  if (norm != nullptr)
    factor *= rsqrtf(__fdividef(warp_sum(squares), static_cast<float>(heads.dimension)) + op.norm_epsilon);

#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    if (is_value || pass * 32 >= half) continue;
    const float2 turn = rotation(__fmul_rn(static_cast<float>(position), frequencies[pass]));
    const float first = pairs[pass].x * factor * norm_weights[pass].x;
    const float second = pairs[pass].y * factor * norm_weights[pass].y;
    pairs[pass] = {first * turn.x - second * turn.y, second * turn.x + first * turn.y};
  }
  if (is_query || !is_quantized(layout.format)) {
    store_pairs(pairs, half, [&](int index, float value) {
      reinterpret_cast<Bf16*>(row.codes)[index] = __float2bfloat16(value);
    });
    return;
  }
  float* in_order = reinterpret_cast<float*>(dynamic_shared_memory()) + warp_index() * kWidestRopeHead;
  store_pairs(pairs, half, [&](int index, float value) { in_order[index] = value; });
  __syncwarp();
  const KvScales scales = arguments.cache.scales;
  quantize_head(in_order, heads.dimension, layout.format, is_value ? scales.values : scales.keys, row);
}

}  // namespace

void launch_rope(const RopeOp& op, const RopeOp::Arguments& arguments, const LaunchContext& context) {
  const dim3 blocks(arguments.tokens(), ceil_div(op.heads.query_heads + 2 * op.heads.kv_heads, kRopeWarps));
  launch(rope_kernel, {blocks, kRopeWarps * 32, rope_shared_bytes(op)}, context, op, arguments,
         KvLayout(op.kv_format, op.heads));
}

}  // namespace nybble::cuda
