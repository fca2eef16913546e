#include "nybble/core/parallel_for.h"

#include <omp.h>

#include <algorithm>
#include <exception>
#include <mutex>

#include "nybble/core/portable.h"

namespace nybble {

int thread_count() { return omp_get_max_threads(); }

void parallel_for(int64_t count, int64_t grain, const std::function<void(int64_t, int64_t)>& body) {
  const int64_t ranges = ceil_div(count, grain);
  if (ranges <= 1) {
    if (count > 0) body(0, count);
    return;
  }
  std::exception_ptr failure;
  std::mutex failure_mutex;
#pragma omp parallel for schedule(dynamic)
  for (int64_t range = 0; range < ranges; ++range) {
    try {
      body(range * grain, std::min(count, (range + 1) * grain));
    } catch (...) {  // an exception may not leave an OpenMP region
      const std::lock_guard lock(failure_mutex);
      if (!failure) failure = std::current_exception();
    }
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace nybble
