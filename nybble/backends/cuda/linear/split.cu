// A linear layer with too few rows and tokens to occupy the GPU. Hopper's pipeline multiplies parts of the
// columns side by side, and a second kernel adds up the parts in a fixed order.
#include "nybble/backends/cuda/launch.cuh"
#include "nybble/backends/cuda/linear/launchers.h"
#include "nybble/backends/cuda/pipeline/launchers.h"
#include "nybble/backends/cuda/product/cost.h"
#include "nybble/backends/cuda/ptx/dependent_launch.cuh"
#include "nybble/backends/cuda/weights/weight_view.cuh"

namespace nybble::cuda {
namespace {

constexpr int kThreads = 256;

struct Parameters {
  WeightView weight;
  const float* partial_sums;
  OutputView output;
  GatedActivation activation;
  int tokens;
  int parts;
};

// A thread takes one token's sums for rows g and g + 8 of a strip.
template <class Element>
__global__ void __launch_bounds__(kThreads) add_parts_kernel(const __grid_constant__ Parameters parameters) {
  const auto& [weight, partial_sums, output, activation, tokens, parts] = parameters;
  const int64_t token = blockIdx.x;
  const int strip = (blockIdx.y * kThreads + threadIdx.x) / 8;
  const int group = threadIdx.x % 8;
  ptx::let_next_kernel_start();
  const RowPairWriter<Element> writer(weight, 0, strip, group);
  ptx::wait_for_previous_kernel();
  if (strip >= weight.geometry.strips) return;

  const int64_t rows = weight.geometry.strips * kStripRows;
  const float* own = partial_sums + token * rows + strip * kStripRows + group;
  float low = 0;
  float high = 0;
#pragma unroll 4
  for (int part = 0; part < parts; ++part, own += tokens * rows) {
    low += __ldcg(own);
    high += __ldcg(own + 8);
  }
  writer.store(weight.geometry, activation, output, token, low, high);
}

}  // namespace

void launch_split_linear(const LinearOp& op, const LinearOp::Arguments& arguments,
                         const LaunchContext& context) {
  const DensePipelinePlan plan = plan_split_pipeline(op.weight, arguments.tokens(), *context.device);
  auto* partial_sums = reinterpret_cast<float*>(context.workspace);
  launch_split_pipeline({arguments.weight, arguments.input, {}, group_strips(op)}, partial_sums,
                        plan.tile_tokens, plan.parts, context);

  const Parameters parameters{WeightView::of(arguments.weight, arguments.input.dtype),
                              partial_sums,
                              OutputView::of(arguments.output),
                              op.activation,
                              static_cast<int>(arguments.tokens()),
                              plan.parts};
  launch(arguments.input.dtype == DType::kFloat16 ? add_parts_kernel<Fp16> : add_parts_kernel<Bf16>,
         {dim3(parameters.tokens, ceil_div(parameters.weight.geometry.strips * 8, kThreads)), kThreads},
         context, parameters);
}

}  // namespace nybble::cuda
