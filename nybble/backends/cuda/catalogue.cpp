#include "nybble/backends/cuda/catalogue.h"

#include "nybble/backends/cuda/backend.h"

namespace nybble::cuda {

void add_kernels(Catalogue& catalogue) {
  add_attention_kernels(catalogue);
  add_linear_kernels(catalogue);
  add_mhc_kernels(catalogue);
  add_moe_kernels(catalogue);
  add_quantize_kernels(catalogue);
  add_rowwise_kernels(catalogue);
  add_sampling_kernels(catalogue);
}

}  // namespace nybble::cuda
