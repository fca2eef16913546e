// The kernels that write and read CUTLASS's group arrays: their description, and the GEMM's twin.
#include "nybble/backends/cuda/discovery.h"
#include "nybble/backends/cuda/launch.cuh"
#include "nybble/backends/cuda/ptx/dependent_launch.cuh"
#include "nybble/backends/cuda/tcgen05/group_arrays.cuh"

namespace nybble::cuda {
namespace {

using namespace tcgen05;

constexpr int kThreads = 128;

struct Parameters {
  Tcgen05Product products[2];
  RowsGeometry weights[2];
  int count;
  ExpertGroups experts;
};

// Index `groups`, which is always empty, ends the two lists of first rows.
__device__ Group find_expert_group(const ExpertGroups& experts, int index) {
  const int tiles = *experts.tile_count;
  Group group;
  for (int earlier = 0; earlier < min(index, tiles); ++earlier) {
    group.first_row += experts.tiles[earlier].count;
    group.first_scale_row += round_up(experts.tiles[earlier].count, kScaleTileRows);
  }
  experts.first_rows[index] = group.first_row;
  experts.first_scale_rows[index] = group.first_scale_row;
  if (index >= tiles) return {};
  group.expert = experts.tiles[index].expert;
  group.rows = experts.tiles[index].count;
  group.first_sum_row = group.first_row;
  experts.scale_shifts[group.expert] = group.first_scale_row - group.first_row;
  return group;
}

__device__ Group find_linear_group(const Tcgen05Product& product, int index) {
  return {.first_weight_row = static_cast<int>(product.sums.columns) / product.groups * index,
          .first_row = index * product.sums.rows,
          .first_scale_row = index * product.input.scale_rows,
          .rows = static_cast<int>(product.sums.rows)};
}

// A thread for each group.
__global__ void __launch_bounds__(kThreads) describe_kernel(const __grid_constant__ Parameters parameters) {
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  const int index = blockIdx.x * kThreads + threadIdx.x;
  const int groups = parameters.products[0].groups;
  if (index > groups) return;
  const bool of_experts = parameters.experts.tiles != nullptr;
  Group group = of_experts ? find_expert_group(parameters.experts, index)
                           : find_linear_group(parameters.products[0], index);
  if (index == groups) return;
  for (int side = 0; side < parameters.count; ++side) {
    const Tcgen05Product& product = parameters.products[side];
    const RowsGeometry& weight = parameters.weights[side];
    group.weight_rows = of_experts ? weight.rows : weight.rows / groups;
    if (product.weight.shape.format == WeightFormat::kNvfp4) {
      describe_group<WeightFormat::kNvfp4>(product, weight, index, group);
    } else {
      describe_group<WeightFormat::kMxfp4>(product, weight, index, group);
    }
  }
}

// The blocks of one row of the grid share a group's sums.
template <WeightFormat kFormat>
__global__ void __launch_bounds__(kThreads) twin_kernel(const __grid_constant__ GroupArrays<kFormat> arrays) {
#if __CUDA_ARCH__ == 900
  const int group = blockIdx.y;
  const int weight_rows = cute::get<1>(arrays.shapes[group]);
  const int64_t sums = int64_t{cute::get<0>(arrays.shapes[group])} * weight_rows;
  for (int64_t index = blockIdx.x * kThreads + threadIdx.x; index < sums; index += gridDim.x * kThreads)
    write_twin_sum(arrays, group, index / weight_rows, index % weight_rows);
#endif
}

template <WeightFormat kFormat>
void launch_twin(const Tcgen05Product& product, const LaunchContext& context) {
  const dim3 blocks(ceil_div(4 * context.device->processors, product.groups), product.groups);
  launch(twin_kernel<kFormat>, {.blocks = blocks, .threads = kThreads, .starts_early = false}, context,
         GroupArrays<kFormat>(product));
}

}  // namespace

void launch_group_description(const Tcgen05Product& first, const Tcgen05Product* second,
                              const ExpertGroups& experts, const LaunchContext& context) {
  const Tcgen05Product& last = second != nullptr ? *second : first;
  const Parameters parameters{{first, last},
                              {RowsGeometry::of(first.weight.shape), RowsGeometry::of(last.weight.shape)},
                              second != nullptr ? 2 : 1,
                              experts};
  launch(describe_kernel, {dim3(first.groups / kThreads + 1), kThreads}, context, parameters);
}

void launch_tcgen05_product(const Tcgen05Product& product, const LaunchContext& context) {
#ifdef NYBBLE_HAS_CUTLASS_GEMM
  int generation = 0;
  check(cudaDeviceGetAttribute(&generation, cudaDevAttrComputeCapabilityMajor, current_gpu()),
        "describe the GPU");
  if (generation != 9) return launch_cutlass_gemm(product, context);
#endif
  if (product.weight.shape.format == WeightFormat::kNvfp4)
    return launch_twin<WeightFormat::kNvfp4>(product, context);
  launch_twin<WeightFormat::kMxfp4>(product, context);
}

}  // namespace nybble::cuda
