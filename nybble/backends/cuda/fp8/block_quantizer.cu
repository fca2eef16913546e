// A warp quantises one block of one row, and each lane writes four neighbouring places.
#include "nybble/backends/cuda/fp8/launchers.h"
#include "nybble/backends/cuda/launch.cuh"
#include "nybble/backends/cuda/pipeline/fp8_operands.cuh"
#include "nybble/backends/cuda/ptx/dependent_launch.cuh"

namespace nybble::cuda {
namespace {

constexpr int kWarps = 8;

__global__ void __launch_bounds__(kWarps * 32)
    quantize_blocks_kernel(const MatrixView values, const Fp8Rows target) {
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  const unsigned index = blockIdx.x * kWarps + threadIdx.x / 32;
  const int64_t row = index / target.blocks;
  if (row >= values.rows) return;
  const int place = index % target.blocks * kFp8BlockColumns + lane_index() * 4;
  const bool inside = place < target.columns;
  float4 own{};
  if (inside) {
    static_assert(fp8_place(3) == 20 && fp8_place(3 + 8) == 21);
    const float* first =
        values.row<float>(row) + place / 32 * 32 + lane_index() % 4 * 2 + lane_index() / 4 % 2;
    own = {first[0], first[8], first[16], first[24]};
  }
  const float greatest = fmaxf(fmaxf(fabsf(own.x), fabsf(own.y)), fmaxf(fabsf(own.z), fabsf(own.w)));
  const float scale = fp8_activation_scale(warp_max(fmaxf(0, greatest)));
  if (lane_index() == 0) target.scales[index] = scale;
  if (inside)
    *reinterpret_cast<uint32_t*>(target.codes + row * target.columns + place) =
        pipeline::to_e4m3(own, 1 / scale);
}

}  // namespace

void launch_fp8_block_quantizer(const MatrixView& values, const Fp8Rows& target,
                                const LaunchContext& context) {
  launch(quantize_blocks_kernel, {dim3(ceil_div(values.rows * target.blocks, kWarps)), kWarps * 32}, context,
         values, target);
}

}  // namespace nybble::cuda
