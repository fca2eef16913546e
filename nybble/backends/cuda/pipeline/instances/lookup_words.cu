#include "nybble/backends/cuda/pipeline/kernel.cuh"

namespace nybble::cuda::pipeline {

template void launch_kernel<Mxfp4Tile<true>>(const Parameters&, const LaunchContext&);
template void launch_kernel<LookupTiles>(const Parameters&, const LaunchContext&);

}  // namespace nybble::cuda::pipeline
