// Per-head norm, rotation and the KV write in one pass: one warp for each head of each token.
#include "nybble/backends/cuda/launch.cuh"
#include "nybble/backends/cuda/ptx/dependent_launch.cuh"
#include "nybble/backends/cuda/rowwise/launchers.h"
#include "nybble/backends/cuda/warp.cuh"

namespace nybble::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kPasses = kWidestRopeHead / 2 / 32;  // a lane takes elements i and i + dimension / 2 in each

// {cos, sin}. The fast functions are accurate only near zero, so whole turns come off first, in two steps.
__device__ float2 rotation(float angle) {
  const float turns = rintf(angle * 0.159154943F);
  const float rest = fmaf(turns, 1.74845553e-7F, fmaf(turns, -6.28318548F, angle));
  return {__cosf(rest), __sinf(rest)};
}

__global__ void __launch_bounds__(kWarps * 32)
    rope_kernel(const RopeOp op, const RopeOp::Arguments arguments) {
  const HeadShape heads = op.heads;
  const int token = blockIdx.x;
  const int head = blockIdx.y * kWarps + warp_index();  // queries, then keys, then values
  const bool is_query = head < heads.query_heads;
  const bool is_value = head >= heads.query_heads + heads.kv_heads;
  const float* norm = is_value ? nullptr : is_query ? arguments.query_norm : arguments.key_norm;
  const int half = heads.dimension / 2;

  ptx::let_next_kernel_start();
  float frequencies[kPasses];
  float2 norm_weights[kPasses];
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    const int index = min(pass * 32 + lane_index(), half - 1);
    frequencies[pass] = __ldg(arguments.frequencies + index);
    norm_weights[pass] =
        norm != nullptr ? float2{__ldg(norm + index), __ldg(norm + half + index)} : float2{1, 1};
  }
  ptx::wait_for_previous_kernel();
  if (head >= heads.query_heads + 2 * heads.kv_heads) return;

  const int position = arguments.batch.positions[token];
  const int sequence = arguments.batch.token_sequences[token];
  Bf16* vector =
      static_cast<Bf16*>(arguments.qkv.data) + token * arguments.qkv.row_stride + head * heads.dimension;
  float2 pairs[kPasses] = {};
  float squares = 0;
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    const int index = pass * 32 + lane_index();
    if (index < half) pairs[pass] = {__bfloat162float(vector[index]), __bfloat162float(vector[half + index])};
    squares += pairs[pass].x * pairs[pass].x + pairs[pass].y * pairs[pass].y;
  }
  if (!is_query) {
    const int kv_head = (head - heads.query_heads) % heads.kv_heads;
    vector = static_cast<Bf16*>(is_value ? arguments.cache.values : arguments.cache.keys) +
             arguments.batch.cache_offset(heads, sequence, position, kv_head);
  }
  float factor = is_value ? 1 : op.magnitude;
  if (norm != nullptr)
    factor *= rsqrtf(warp_sum(squares) / static_cast<float>(heads.dimension) + op.norm_epsilon);

#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    const int index = pass * 32 + lane_index();
    if (index >= half) continue;
    const float2 turn =
        is_value ? float2{1, 0} : rotation(__fmul_rn(static_cast<float>(position), frequencies[pass]));
    const float first = pairs[pass].x * factor * norm_weights[pass].x;
    const float second = pairs[pass].y * factor * norm_weights[pass].y;
    vector[index] = __float2bfloat16(first * turn.x - second * turn.y);
    vector[half + index] = __float2bfloat16(second * turn.x + first * turn.y);
  }
}

}  // namespace

void launch_rope(const RopeOp& op, const RopeOp::Arguments& arguments, const LaunchContext& context) {
  const dim3 blocks(arguments.tokens(), ceil_div(op.heads.query_heads + 2 * op.heads.kv_heads, kWarps));
  launch(rope_kernel, {blocks, kWarps * 32}, context, op, arguments);
}

}  // namespace nybble::cuda
