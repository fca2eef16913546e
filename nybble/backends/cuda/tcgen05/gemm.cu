#include "nybble/backends/cuda/tcgen05/gemm.cuh"

#include <cutlass/gemm/device/gemm_universal_adapter.h>

#include "nybble/backends/cuda/discovery.h"

namespace nybble::cuda {
namespace {

template <WeightFormat kFormat>
void launch_gemm(const Tcgen05Product& product, const LaunchContext& context) {
  using Adapter = cutlass::gemm::device::GemmUniversalAdapter<typename tcgen05::Gemm<kFormat>::Kernel>;
  auto arguments = tcgen05::Gemm<kFormat>::arguments(product, *context.device);
  arguments.hw_info.device_id = current_gpu();
  // Never as a dependent launch: its scheduler reads the groups' shapes before it waits.
  const cutlass::Status status =
      Adapter().run(arguments, product.tensor_maps, static_cast<cudaStream_t>(context.stream), nullptr,
                    /*launch_with_pdl=*/false);
  require(status == cutlass::Status::kSuccess,
          "CUTLASS could not launch its product: ", cutlass::cutlassGetStatusString(status));
}

}  // namespace

void launch_cutlass_gemm(const Tcgen05Product& product, const LaunchContext& context) {
  if (product.weight.shape.format == WeightFormat::kNvfp4)
    return launch_gemm<WeightFormat::kNvfp4>(product, context);
  launch_gemm<WeightFormat::kMxfp4>(product, context);
}

}  // namespace nybble::cuda
