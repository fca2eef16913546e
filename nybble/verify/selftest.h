// Holds a device's kernels against the reference, on the user's own machine.
#pragma once

#include <functional>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "nybble/backends/backends.h"

namespace nybble::verify {

struct KernelReport {
  std::string_view operation;
  std::string_view kernel;
  std::vector<std::string> reasons = {};  // why the device cannot run it on any problem; empty if it can
  int cases = 0;                          // that ran
  // Relative L2, in the case that came nearest to its tolerance.
  double error = 0;
  double tolerance = 0;
  std::optional<std::string> failure = {};  // the first case that failed, and how; no more are run
};

struct SelftestOptions {
  // On both sides of the sizes at which kernels start another tile or take another path.
  std::vector<int64_t> token_counts = {1, 2, 8, 9, 33, 65, 300};
  std::set<std::string_view> kernels = {};  // empty for all
  std::function<void(int64_t done, int64_t total)> progress = {};
};

// Every kernel of the device's back end, with its `reasons`. Runs nothing, so it takes a preset too.
std::vector<KernelReport> list_kernels(const DeviceDescription& device,
                                       const Catalogue& kernels = catalogue());

// The same, with results. A fault can leave a GPU unusable: this throws if so, naming the kernel.
std::vector<KernelReport> selftest(Device& device, const SelftestOptions& options = {},
                                   const Catalogue& kernels = catalogue());

}  // namespace nybble::verify
