// Quantises a layer's input, once for all of a token's experts. A block takes one group of one token.
#include "nybble/backends/cuda/launch.cuh"
#include "nybble/backends/cuda/pipeline/fp8_operands.cuh"
#include "nybble/backends/cuda/pipeline/launchers.h"
#include "nybble/backends/cuda/ptx/dependent_launch.cuh"

namespace nybble::cuda {
namespace {

using namespace pipeline;

constexpr int kMostThreads = 256;

// 32 neighbouring bf16 values of one token.
struct alignas(16) Run {
  uint32_t pairs[kRunColumns / 2];

  // Ignores NaN.
  __device__ float greatest_magnitude() const {
    auto greatest = bit_cast<__nv_bfloat162>(0U);
#pragma unroll
    for (const uint32_t pair : pairs) greatest = __hmax2(greatest, __habs2(bit_cast<__nv_bfloat162>(pair)));
    return fmaxf(__low2float(greatest), __high2float(greatest));
  }

  __device__ void store_fp8(float inverse_scale, uint4* target) const {
    float values[kRunColumns];
#pragma unroll
    for (int pair = 0; pair < kRunColumns / 2; ++pair) {
      values[fp8_place(2 * pair)] = unpack_bf16(pairs[pair]).x;
      values[fp8_place(2 * pair + 1)] = unpack_bf16(pairs[pair]).y;
    }
    const auto word = [&](int first) {
      return to_e4m3({values[first], values[first + 1], values[first + 2], values[first + 3]}, inverse_scale);
    };
    target[0] = {word(0), word(4), word(8), word(12)};
    target[1] = {word(16), word(20), word(24), word(28)};
  }
};

// `input` is the first group's columns. A thread keeps its first run in registers, so only a row with more
// runs than a block has threads is read twice.
__global__ void __launch_bounds__(kMostThreads)
    quantize_input_kernel(const MatrixView input, const Fp8Buffers fp8) {
  __shared__ float warp_greatest[kMostThreads / 32];
  const int64_t token = blockIdx.x;
  const auto* row = reinterpret_cast<const Run*>(input.row<Bf16>(token) + blockIdx.y * input.columns);
  const auto runs = static_cast<int>(input.columns / kRunColumns);
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();

  const Run own = row[min(static_cast<int>(threadIdx.x), runs - 1)];
  float greatest = fmaxf(0, own.greatest_magnitude());
#pragma unroll 1
  for (int run = threadIdx.x + blockDim.x; run < runs; run += blockDim.x)
    greatest = fmaxf(greatest, Run(row[run]).greatest_magnitude());
  greatest = warp_max(greatest);
  if (lane_index() == 0) warp_greatest[threadIdx.x / 32] = greatest;
  __syncthreads();
  const float scale =
      fp8_activation_scale(warp_max(lane_index() < blockDim.x / 32 ? warp_greatest[lane_index()] : 0));

  const int64_t target_row = blockIdx.y * input.rows + token;
  if (threadIdx.x == 0) fp8.input_scales[target_row] = scale;
  const float inverse_scale = 1 / scale;
  auto* target = reinterpret_cast<uint4*>(fp8.input + target_row * input.columns);
  if (threadIdx.x < runs) own.store_fp8(inverse_scale, target + 2 * threadIdx.x);
#pragma unroll 1
  for (int run = threadIdx.x + blockDim.x; run < runs; run += blockDim.x)
    Run(row[run]).store_fp8(inverse_scale, target + 2 * run);
}

}  // namespace

void launch_fp8_quantizer(const MatrixView& input, const Fp8Buffers& fp8, const LaunchContext& context,
                          int groups) {
  const MatrixView first = input.slice_columns(0, input.columns / groups);
  const auto threads = std::min<int64_t>(round_up(first.columns / kRunColumns, 32), kMostThreads);
  launch(quantize_input_kernel, {dim3(input.rows, groups), static_cast<int>(threads)}, context, first, fp8);
}

}  // namespace nybble::cuda
