#include "nybble/backends/cuda/pipeline/kernel.cuh"

namespace nybble::cuda::pipeline {

template void launch_kernel<Fp8Tile>(const Parameters&, const LaunchContext&);
template void launch_kernel<StoredFp8Tiles<false>>(const Parameters&, const LaunchContext&);
template void launch_kernel<StoredFp8Tiles<true>>(const Parameters&, const LaunchContext&);

}  // namespace nybble::cuda::pipeline
