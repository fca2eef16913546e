#include "nybble/backends/cuda/pipeline/kernel.cuh"

namespace nybble::cuda::pipeline {

template void launch_kernel<Nvfp4Tile<Bf16>>(const Parameters&, const LaunchContext&);
template void launch_kernel<Mxfp4Tile<false>>(const Parameters&, const LaunchContext&);

}  // namespace nybble::cuda::pipeline
