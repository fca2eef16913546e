#include "nybble/backends/cuda/catalogue.h"

#include "nybble/backends/cuda/backend.h"

namespace nybble::cuda {

void add_kernels(Catalogue& catalogue) {
  add_attention_kernels(catalogue);
  add_delta_kernels(catalogue);
  add_latent_attention_kernels(catalogue);
  add_latent_index_kernels(catalogue);
  add_linear_kernels(catalogue);
  add_mhc_kernels(catalogue);
  add_moe_kernels(catalogue);
  add_offload_kernels(catalogue);
  add_quantize_kernels(catalogue);
  add_rowwise_kernels(catalogue);
  add_sampling_kernels(catalogue);
}

std::string_view describe_build() {
#ifdef NYBBLE_HAS_CUDA
  return NYBBLE_CUDA_BUILD;
#else
  return {};
#endif
}

}  // namespace nybble::cuda
