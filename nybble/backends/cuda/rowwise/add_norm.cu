// The residual addition and RMSNorm in one pass: one block for each token.
#include "nybble/backends/cuda/block_sum.cuh"
#include "nybble/backends/cuda/launch.cuh"
#include "nybble/backends/cuda/ptx/dependent_launch.cuh"
#include "nybble/backends/cuda/rowwise/launchers.h"

namespace nybble::cuda {
namespace {

constexpr int kPasses = 4;  // of four columns a thread
constexpr int kMostThreads = kWidestNorm / kPasses / 4;

__global__ void __launch_bounds__(kMostThreads)
    add_norm_kernel(const AddNormOp op, const AddNormOp::Arguments arguments) {
  const int64_t token = blockIdx.x;
  const auto column_of = [](int pass) -> int { return (pass * blockDim.x + threadIdx.x) * 4; };
  const auto hidden = static_cast<int>(op.hidden);

  ptx::let_next_kernel_start();
  float4 weights[kPasses];
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    if (column_of(pass) < hidden)
      weights[pass] = __ldg(reinterpret_cast<const float4*>(arguments.weight + column_of(pass)));
  }
  ptx::wait_for_previous_kernel();

  const int64_t row = arguments.selected_rows != nullptr ? arguments.selected_rows[token] : token;
  float* residual = static_cast<float*>(arguments.residual.data) + row * arguments.residual.row_stride;
  const auto* update = static_cast<const Bf16*>(arguments.update.data);
  float4 values[kPasses] = {};
  float squares = 0;
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    if (column_of(pass) >= hidden) continue;
    float4& value = values[pass];
    value = *reinterpret_cast<const float4*>(residual + column_of(pass));
    if (update != nullptr) {
      add_scaled(value, op.update_scale,
                 load_4_bf16(update + row * arguments.update.row_stride + column_of(pass)));
    }
    squares += value.x * value.x + value.y * value.y + value.z * value.z + value.w * value.w;
  }

  const float factor = rsqrtf(block_sum(squares) / static_cast<float>(hidden) + op.epsilon);
  Bf16* output = static_cast<Bf16*>(arguments.output.data) + token * arguments.output.row_stride;
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    if (column_of(pass) >= hidden) continue;
    const float4 value = values[pass];
    const float4 weight = weights[pass];
    store_4_bf16(output + column_of(pass), {value.x * factor * weight.x, value.y * factor * weight.y,
                                            value.z * factor * weight.z, value.w * factor * weight.w});
    if (update != nullptr) *reinterpret_cast<float4*>(residual + column_of(pass)) = value;
  }
}

}  // namespace

void launch_add_norm(const AddNormOp& op, const AddNormOp::Arguments& arguments,
                     const LaunchContext& context) {
  const auto threads = static_cast<int>(round_up(ceil_div(op.hidden, 4 * kPasses), 32));
  launch(add_norm_kernel, {dim3(arguments.tokens()), threads}, context, op, arguments);
}

}  // namespace nybble::cuda
