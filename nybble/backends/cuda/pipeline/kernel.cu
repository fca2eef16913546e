// The pipeline's kernel, which only deals out the roles of state.cuh, and its launchers.
#include <cudaTypedefs.h>

#include "nybble/backends/cuda/launch.cuh"
#include "nybble/backends/cuda/pipeline/feeders.cuh"
#include "nybble/backends/cuda/pipeline/multiplier.cuh"
#include "nybble/backends/cuda/ptx/dependent_launch.cuh"

namespace nybble::cuda {
namespace {

using namespace pipeline;

template <class Tile>
__global__ void __launch_bounds__(kThreads, 1)
    pipeline_kernel(const __grid_constant__ Parameters parameters) {
  static_assert(sizeof(SharedState<Tile>) <= pipeline_shared_bytes(Tile::kFormat));
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  auto& shared = *reinterpret_cast<SharedState<Tile>*>(dynamic_shared_memory());
  const int warp = warp_index();
  if (threadIdx.x == 0) {
    ptx::prefetch_tensor_map(&parameters.products[0].tile_map);
    shared.initialize();
    ptx::fence_async_proxy();
  }
  __syncthreads();
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();  // only after the wait: the combine reads the routing before its own

  if (warp < kMultiplierWarps) {
    ptx::grow_registers<216>();
    Multiplier<Tile>(shared, warp).run(parameters);
  } else {
    ptx::shrink_registers<72>();
    if (warp < kMultiplierWarps + kGathererWarps) {
      gather_input(parameters, shared, threadIdx.x - kMultiplierWarps * 32);
    } else if (lane_index() == 0 && warp == kMultiplierWarps + kGathererWarps) {
      schedule_and_copy_weights(parameters, shared);
    } else if (lane_index() == 0) {
      publish_items(parameters, shared);
    }
  }
#endif
}

// Through the runtime, so that the library loads on machines without a driver.
PFN_cuTensorMapEncodeTiled_v12000 find_map_encoder() {
  void* function = nullptr;
#if CUDART_VERSION >= 12050
  check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault),
        "find the driver's tensor maps");
#else
  check(cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &function, cudaEnableDefault),
        "find the driver's tensor maps");
#endif
  require(function != nullptr, "the NVIDIA driver has no tensor maps");
  return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
}

// In 8-byte elements, because a box may be only 256 elements wide. A box is one tile of each of an item's
// strips.
CUtensorMap map_tiles(const PackedWeight& weight) {
  static const auto kEncode = find_map_encoder();
  const StripGeometry geometry = StripGeometry::of(weight.shape);
  const auto strip_bytes = static_cast<cuuint64_t>(geometry.strip_bytes);
  const cuuint64_t sizes[] = {strip_bytes / 8, static_cast<cuuint64_t>(geometry.strips),
                              static_cast<cuuint64_t>(weight.shape.experts)};
  const cuuint64_t strides[] = {strip_bytes, strip_bytes * geometry.strips};
  const cuuint32_t box[] = {static_cast<cuuint32_t>(tile_bytes(weight.shape.format) / 8), kItemStrips, 1};
  const cuuint32_t steps[] = {1, 1, 1};
  CUtensorMap map;
  const CUresult status = kEncode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT64, 3, weight.data, sizes, strides, box,
                                  steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_NONE,
                                  CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  require(status == CUDA_SUCCESS, "CUDA could not map a weight: driver error ", status);
  return map;
}

Product describe(const PipelineProduct& product) {
  const WeightView weight = WeightView::of(product.weight);
  const MatrixView& output = product.output;
  const bool wide_stores = output.dtype == DType::kBFloat16 && output.columns % 8 == 0 &&
                           output.row_stride % 8 == 0 && reinterpret_cast<uintptr_t>(output.data) % 16 == 0;
  return {map_tiles(product.weight),
          weight,
          product.input.row<Bf16>(0),
          product.input.row_stride,
          OutputView::of(output),
          ceil_div(weight.geometry.strips, kItemStrips),
          wide_stores};
}

void launch_pipeline(const PackedWeight& weight, const Parameters& parameters, const LaunchContext& context) {
  with_tile_type(weight, [&]<class Tile>(Tile) {
    launch(pipeline_kernel<Tile>,
           {dim3(context.device->processors), kThreads, pipeline_shared_bytes(Tile::kFormat)}, context,
           parameters);
  });
}

}  // namespace

void launch_dense_pipeline(const PipelineProduct& product, GatedActivation activation, int tile_tokens,
                           const LaunchContext& context) {
  launch_pipeline(product.weight,
                  {{describe(product)}, activation, {}, static_cast<int>(product.input.rows), tile_tokens},
                  context);
}

void launch_grouped_pipeline(PipelineProduct gate_up, PipelineProduct down, GatedActivation activation,
                             const GroupedTokens& tokens, const LaunchContext& context) {
  // One kernel reads both weights, so if either needs the wide MXFP4 tile, both are read through it.
  if (has_wide_exponents(gate_up.weight) || has_wide_exponents(down.weight)) {
    gate_up.weight.exponents = down.weight.exponents = {0, 254};
  }
  launch_pipeline(gate_up.weight, {{describe(gate_up), describe(down)}, activation, tokens}, context);
}

}  // namespace nybble::cuda
