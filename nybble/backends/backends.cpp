#include "nybble/backends/backends.h"

#include "nybble/backends/cpu/backend.h"
#include "nybble/backends/cuda/backend.h"
#include "nybble/backends/cuda/weights/layout.h"
#include "nybble/backends/reference/backend.h"
#include "nybble/core/error.h"
#include "nybble/plan/presets.h"

namespace nybble {
namespace {

bool is_local_device(std::string_view name) {
  return name == "auto" || name == "cuda" || name == "cpu" || name == "reference";
}

}  // namespace

const Catalogue& catalogue() {
  static const Catalogue kCatalogue = [] {
    Catalogue kernels;
    reference::add_kernels(kernels);
    cpu::add_kernels(kernels);
    cuda::add_kernels(kernels);
    return kernels;
  }();
  return kCatalogue;
}

std::unique_ptr<Device> open_device(std::string_view name) {
  require(is_local_device(name), "device must be auto, cuda, cpu or reference, not '", name, "'");
  const bool automatic = name == "auto";
  if (name == "cuda" || (automatic && !cuda::why_unavailable())) return cuda::open_device();
  if (name == "cpu" || (automatic && !cpu::why_unavailable())) return cpu::open_device();
  return reference::open_device();
}

std::optional<std::string> why_unavailable(std::string_view name) {
  try {
    open_device(name);
  } catch (const Error& error) {
    return error.what();
  }
  return std::nullopt;
}

DeviceDescription describe_device(std::string_view name) {
  if (is_local_device(name)) return open_device(name)->description();
  if (auto preset = find_preset(name)) return *preset;
  std::string names = "auto, cuda, cpu, reference";
  for (const std::string_view preset : preset_names()) names += concat(", ", preset);
  fail("device must be one of ", names, "; not '", name, "'");
}

int64_t packed_bytes(Backend backend, const WeightShape& shape) {
  if (backend == Backend::kCuda) return cuda::packed_bytes(shape);
  return backend == Backend::kCpu ? cpu::packed_bytes(shape) : reference::packed_bytes(shape);
}

std::array<int64_t, 2> packed_expert_bytes(Backend backend, WeightShape shape) {
  shape.experts = 1;
  const int64_t bytes = packed_bytes(backend, shape);
  const int64_t first = backend == Backend::kCuda ? cuda::row_factors_offset(shape) : bytes;
  return {first, bytes - first};
}

}  // namespace nybble
