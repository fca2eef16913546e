#include "nybble/backends/cuda/pipeline/kernel.cuh"

namespace nybble::cuda::pipeline {

template void launch_kernel<Bf16Tile>(const Parameters&, const LaunchContext&);
template void launch_kernel<WideMxfp4Tile<Bf16>>(const Parameters&, const LaunchContext&);
template void launch_kernel<WideMxfp4Tile<Fp16>>(const Parameters&, const LaunchContext&);

}  // namespace nybble::cuda::pipeline
