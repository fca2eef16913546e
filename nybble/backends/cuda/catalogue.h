// Each folder's catalogue.cpp describes its kernels in plain C++, in every build.
#pragma once

#include "nybble/plan/catalogue.h"

// Without nvcc a kernel can be planned but not launched.
#ifdef NYBBLE_HAS_CUDA
#define NYBBLE_LAUNCHER(launcher) launcher
#else
#define NYBBLE_LAUNCHER(launcher) nullptr
#endif

// Nor can tcgen05's without CUTLASS's headers, or in a build for no GPU that runs or tests them.
#ifdef NYBBLE_HAS_TCGEN05
#define NYBBLE_TCGEN05_LAUNCHER(launcher) launcher
#else
#define NYBBLE_TCGEN05_LAUNCHER(launcher) nullptr
#endif

namespace nybble::cuda {

// For a kernel whose time is that of moving its data.
inline Assessment assess_one_pass(int64_t bytes, const DeviceDescription& device) {
  return {.microseconds = roofline_microseconds(device, static_cast<double>(bytes), 0),
          .precision = "float32"};
}

// For a kernel that also does the work of `other`: its reasons and its shared memory.
inline void add_needs(const Assessment& other, Assessment& assessment) {
  for (const std::string& reason : other.reasons) assessment.reject_unless(false, reason);
  assessment.shared_memory_bytes = std::max(assessment.shared_memory_bytes, other.shared_memory_bytes);
}

// For one that launches `other` first.
inline void add_earlier_launch(const Assessment& other, Assessment& assessment) {
  constexpr double kLaunchMicroseconds = 1.4;
  assessment.microseconds += kLaunchMicroseconds + other.microseconds;
  add_needs(other, assessment);
}

void add_attention_kernels(Catalogue& catalogue);
void add_delta_kernels(Catalogue& catalogue);
void add_latent_attention_kernels(Catalogue& catalogue);
void add_latent_index_kernels(Catalogue& catalogue);
void add_linear_kernels(Catalogue& catalogue);
void add_mhc_kernels(Catalogue& catalogue);
void add_moe_kernels(Catalogue& catalogue);
void add_offload_kernels(Catalogue& catalogue);
void add_quantize_kernels(Catalogue& catalogue);
void add_rowwise_kernels(Catalogue& catalogue);
void add_sampling_kernels(Catalogue& catalogue);

}  // namespace nybble::cuda
