#include "nybble/backends/cuda/pipeline/kernel.cuh"

namespace nybble::cuda::pipeline {

template void launch_kernel<Nvfp4Tile<Fp16>>(const Parameters&, const LaunchContext&);
template void launch_kernel<Mxfp4Fp16Tile>(const Parameters&, const LaunchContext&);

}  // namespace nybble::cuda::pipeline
