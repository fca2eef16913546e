// How every benchmark of one operation takes its time: the median over replays of a graph of many calls.
#pragma once

#include "nybble/backends/device.h"
#include "nybble/bench/statistics.h"

namespace nybble::bench {

struct Method {
  int64_t cold_bytes;   // of other data, read between two uses of any
  int64_t least_calls;  // in a graph
  int warm_up_replays;
  int replays;

  static Method of(const Device& device) {
    if (device.description().backend == Backend::kCuda) {
      return {.cold_bytes = 1 << 30, .least_calls = 8, .warm_up_replays = 3, .replays = 11};
    }
    return {.cold_bytes = 1 << 28, .least_calls = 1, .warm_up_replays = 1, .replays = 3};
  }
};

struct CallTime {
  double microseconds = 0;
  double spread = 0;  // (slowest replay - fastest) / median
};

// `work` queues `calls` calls.
inline CallTime time_calls(Device& device, int64_t calls, const std::function<void()>& work) {
  const Method method = Method::of(device);
  const Graph graph = device.capture(work);
  for (int replay = 0; replay < method.warm_up_replays; ++replay) graph();
  std::vector<double> times(method.replays);
  for (double& time : times) time = device.time_microseconds(graph) / static_cast<double>(calls);
  const double median = quantile(times, 0.5);
  return {median, (quantile(times, 1) - quantile(times, 0)) / median};
}

// The rows to check among `tokens`: the first, the last, and some spread between them.
inline std::vector<int64_t> sample_rows(int64_t tokens) {
  constexpr int64_t kSampleRows = 6;
  const int64_t count = std::min(tokens, kSampleRows);
  std::vector<int64_t> rows(count);
  for (int64_t index = 1; index < count; ++index) rows[index] = index * (tokens - 1) / (count - 1);
  return rows;
}

}  // namespace nybble::bench
