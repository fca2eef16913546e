#pragma once

#include <cstdint>
#include <functional>

namespace nybble {

// How many threads share a parallel_for that this thread calls, itself included. At first it is
// OMP_NUM_THREADS, or else the number of processors that the thread may run on.
int thread_count();

// Affects only the calling thread.
void set_thread_count(int count);

// Calls body(begin, end) on ranges that cover [0, count), each `grain` long but for the last, on whichever
// threads are free. The first exception that a body throws is rethrown here. A nested call runs on its
// caller's thread.
void parallel_for(int64_t count, int64_t grain, const std::function<void(int64_t, int64_t)>& body);

}  // namespace nybble
