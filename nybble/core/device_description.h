#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "nybble/core/matrix_view.h"

namespace nybble {

enum class Backend : uint8_t { kReference, kCpu, kCuda };

// Kernels are gated on features, never on version numbers: a newer GPU may lack what an older one has.
enum class Feature : uint8_t {
  kAvx2,             // with FMA
  kBFloat16Mma,      // mma.sync on bf16; without it, kernels multiply in ordinary arithmetic
  kDependentLaunch,  // a kernel may start while the one before it finishes
  kWarpgroupMma,     // wgmma
  kFp8Mma,           // mma.sync on FP8 values, where that is one instruction
  kTensorMemoryMma,  // tcgen05, on FP4 and FP8 values with their block scales
  kBlockScaledMma,   // mma.sync on FP4 and FP8 values with their block scales
  kWideClusters,     // clusters of kWideClusterBlocks, each block with all the shared memory that it may have
};

constexpr int kWideClusterBlocks = 16;

std::string_view name_of(Backend backend);
std::string_view name_of(Feature feature);

// All that the planner knows of a device. It is plain data, so any machine can plan for any device.
struct DeviceDescription {
  std::string name;
  Backend backend = Backend::kReference;
  std::set<Feature> features;
  int processors = 1;                   // multiprocessors, or CPU threads
  int64_t shared_memory_per_block = 0;  // bytes; 0 on a CPU
  int64_t memory_bytes = 0;
  bool integrated = false;  // a GPU whose memory is the host's
  // Nominal rates, used only to rank kernels. Benchmarks measure their own.
  double bytes_per_second = 1;
  double flops_per_second = 1;
  int compute_capability = 0;       // 10 · major + minor, of a GPU. It is for reports: gates test features
  std::set<Feature> withheld = {};  // what the hardware has, but this build cannot use
  std::string remedy = {};          // how to get all of those: "build with ..."
  // Whether nybble's tests have run on this kind of device. Of GPUs, that is Hopper with its own code.
  bool run_on_hardware = true;
  // Kernels that did not match the reference when they were checked on it, and how.
  std::map<std::string, std::string, std::less<>> failed_kernels = {};

  [[nodiscard]] bool has(Feature feature) const { return features.contains(feature); }
  // Whether the hardware has it, whatever the build can use.
  [[nodiscard]] bool could_have(Feature feature) const { return has(feature) || withheld.contains(feature); }
  // For a feature that it does not have: the end of a sentence "needs ...", with any remedy.
  [[nodiscard]] std::string describe_missing(Feature feature) const;

  // A sentence for each of failed_kernels.
  [[nodiscard]] std::vector<std::string> describe_failures() const;

  [[nodiscard]] DType activation_dtype() const {
    return backend == Backend::kCuda ? DType::kBFloat16 : DType::kFloat32;
  }
};

}  // namespace nybble
