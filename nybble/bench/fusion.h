// Times a fused operation beside the operations that it replaces, with cold caches.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "nybble/layers/operation.h"

namespace nybble::bench {

struct FusionOptions {
  int64_t width = 0;
  std::vector<int64_t> tokens;
  std::string device = "auto";
  std::map<std::string, std::string, std::less<>> kernels = {};  // operation name → the user's choice
};

struct VariantTiming {
  std::string kernels;
  double microseconds = 0;    // a call: the median over replays
  double spread = 0;          // (slowest replay - fastest) / median
  double relative_error = 0;  // of the worst timed output against the reference, on sampled rows
};

struct FusionTiming {
  int64_t tokens = 0;
  int64_t bytes = 0;              // that the fused operation must read and write
  double floor_microseconds = 0;  // for those bytes, at the measured rate of copying
  VariantTiming fused = {};
  VariantTiming unfused = {};
};

struct FusionResult {
  DeviceDescription device;
  MeasuredLimits limits = {};
  std::vector<FusionTiming> timings = {};
};

using TimingProgress = std::function<void(int64_t done, int64_t total)>;

// mHC's post, pre and RMSNorm, in bf16. The width is the hidden size.
FusionResult benchmark_mhc(const FusionOptions& options, const TimingProgress& progress = {});

// SiLU-multiply and NVFP4 quantisation of bf16 rows, which are shared evenly among `experts`.
FusionResult benchmark_quantize(const FusionOptions& options, int64_t experts,
                                const TimingProgress& progress = {});

// What each of those gives to time_fusion(): a call, fused or not, with memory of its own.
class FusionCall {
 public:
  virtual ~FusionCall() = default;

  [[nodiscard]] virtual std::string kernels() const = 0;
  [[nodiscard]] virtual int64_t bytes() const = 0;
  virtual void run() const = 0;
  [[nodiscard]] virtual double relative_error() const = 0;  // of what run() left
};

using MakeFusionCall = std::function<std::unique_ptr<FusionCall>(Device&, const PlanOptions&, bool fused)>;

// What the user calls the options, and the operations whose kernels the user may choose.
struct FusionNames {
  std::string_view width;
  std::string_view tokens;
  std::vector<std::string_view> operations;
};

// A call takes its options' max_tokens tokens.
FusionResult time_fusion(const FusionOptions& options, const FusionNames& names,
                         const MakeFusionCall& make_call, const TimingProgress& progress);

}  // namespace nybble::bench
