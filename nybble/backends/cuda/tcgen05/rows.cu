// The passes before and after the GEMM: one brings tokens into their experts' order, and one finishes its
// sums.
#include "nybble/backends/cuda/launch.cuh"
#include "nybble/backends/cuda/ptx/dependent_launch.cuh"
#include "nybble/backends/cuda/tcgen05/launchers.h"
#include "nybble/backends/cuda/weights/weight_view.cuh"

namespace nybble::cuda {
namespace {

constexpr int kThreads = 256;

struct GatherParameters {
  NativeRows tokens;
  Assignments assignments;
  const int32_t* scale_shifts;
  BlockScaledShape shape;
  BlockScaledView target;
  int count;
};

// A warp for each assignment. Rows of scales that pad a group stay as they are: they meet no row that is
// stored.
__global__ void __launch_bounds__(kThreads)
    gather_kernel(const __grid_constant__ GatherParameters parameters) {
  const auto& [tokens, assignments, scale_shifts, shape, target, count] = parameters;
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  const int assignment = blockIdx.x * (kThreads / 32) + threadIdx.x / 32;
  if (assignment >= count || assignments.positions[assignment] < 0) return;
  const int64_t row = assignments.positions[assignment];
  const int64_t token = assignment / assignments.slots;

  const auto* codes = reinterpret_cast<const uint4*>(tokens.view.codes + token * tokens.shape.row_bytes());
  for (int chunk = lane_index(); chunk * 16 < shape.row_bytes(); chunk += 32)
    reinterpret_cast<uint4*>(target.codes + row * shape.row_bytes())[chunk] = codes[chunk];
  const auto* scales = reinterpret_cast<const uint32_t*>(tokens.view.scales + token * tokens.shape.blocks());
  const int64_t scale_row = row + scale_shifts[assignments.experts[assignment]];
  for (int word = lane_index(); word * 4 < shape.blocks(); word += 32)
    *reinterpret_cast<uint32_t*>(target.scales + shape.scale_offset(scale_row, word * 4)) = scales[word];
}

struct FinishParameters {
  WeightView weight;
  MatrixView sums;
  Assignments assignments;
  float input_scale;
  GatedActivation activation;
  OutputView output;
  bool keeps_sides;
};

// A block for each token or assignment. A thread takes the two halves' rows g of a strip.
__global__ void __launch_bounds__(kThreads)
    finish_kernel(const __grid_constant__ FinishParameters parameters) {
  const auto& [weight, sums, assignments, input_scale, activation, output, keeps_sides] = parameters;
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();  // only after the wait: the combine reads the routing before its own
  const bool of_experts = assignments.positions != nullptr;
  const int row = of_experts ? assignments.positions[blockIdx.x] : blockIdx.x;
  if (row < 0) return;
  const int expert = of_experts ? assignments.experts[blockIdx.x] : 0;
  const int group = threadIdx.x % 8;
#pragma unroll 2
  for (int strip = threadIdx.x / 8; strip < weight.geometry.strips; strip += kThreads / 8) {
    const RowPairWriter<Bf16> writer(weight, expert, strip, group);
    const float* own = sums.row<float>(row) + RowsGeometry::row_of({strip, 0, group});
    const float low = own[0] * input_scale;
    const float high = own[8] * input_scale;
    if (keeps_sides) {
      writer.store_sides(weight.geometry, output, row, low, high);
    } else {
      writer.store(weight.geometry, activation, output, row, low, high);
    }
  }
}

}  // namespace

void launch_gather_rows(const NativeRows& tokens, const Assignments& assignments, const int32_t* scale_shifts,
                        const Tcgen05Product& product, const LaunchContext& context) {
  const auto count = static_cast<int>(product.sums.rows);
  launch(gather_kernel, {dim3(ceil_div(count, kThreads / 32)), kThreads}, context,
         GatherParameters{tokens, assignments, scale_shifts, product.input_shape, product.input, count});
}

void launch_finish_rows(const Tcgen05Product& product, const Assignments& assignments,
                        GatedActivation activation, const MatrixView& output, const LaunchContext& context) {
  const WeightView weight = WeightView::of(product.weight);
  launch(finish_kernel, {dim3(product.sums.rows), kThreads}, context,
         FinishParameters{weight, product.sums, assignments, product.weight.input_scale, activation,
                          OutputView::of(output), output.columns != weight.geometry.outputs});
}

}  // namespace nybble::cuda
