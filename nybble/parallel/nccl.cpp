#include "nybble/parallel/nccl.h"

#include <dlfcn.h>

#include "nybble/core/error.h"

namespace nybble {

Nccl::Nccl(const std::string& library) {
  void* loaded = dlopen(library.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (loaded == nullptr) {
    fail("several GPUs need NCCL, which did not load (", dlerror(),  // NOLINT(concurrency-mt-unsafe)
         "); install the system's libnccl2, or nvidia-nccl-cu13 or nvidia-nccl-cu12 with pip");
  }
  const auto find = [&]<class Function>(Function& function, const char* name) {
    function = reinterpret_cast<Function>(dlsym(loaded, name));
    require(function != nullptr, library, " lacks ", name, "; install a newer NCCL");
  };
  find(get_unique_id, "ncclGetUniqueId");
  find(init_rank, "ncclCommInitRank");
  find(abort, "ncclCommAbort");
  find(get_async_error, "ncclCommGetAsyncError");
  find(all_reduce, "ncclAllReduce");
  find(broadcast, "ncclBroadcast");
  find(get_error_string, "ncclGetErrorString");
  find(get_last_error, "ncclGetLastError");
}

std::string Nccl::describe(Status status, std::string_view action) const {
  return concat("NCCL could not ", action, ": ", get_error_string(status), ". ", get_last_error(nullptr));
}

void Nccl::check(Status status, std::string_view action) const {
  if (status != kSuccess) fail(describe(status, action));
}

}  // namespace nybble
