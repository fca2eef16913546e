// Linked in place of the kernels and the device when the target is not x86-64.
#include "nybble/backends/cpu/backend.h"
#include "nybble/core/error.h"

namespace nybble::cpu {

void add_kernels(Catalogue&) {}

std::optional<std::string> why_unavailable() {
  return "the CPU back end needs an x86-64 build; the slow 'reference' device runs anywhere";
}

std::unique_ptr<Device> open_device() { fail(*why_unavailable()); }

bool has_avx512_vnni() { return false; }

}  // namespace nybble::cpu
