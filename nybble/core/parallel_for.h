#pragma once

#include <cstdint>
#include <functional>

namespace nybble {

int thread_count();

// Calls body(begin, end) on ranges that cover [0, count), each `grain` long but for the last, on all
// threads. The first exception that a body throws is rethrown here. A nested call runs on its caller's
// thread.
void parallel_for(int64_t count, int64_t grain, const std::function<void(int64_t, int64_t)>& body);

}  // namespace nybble
