// How fast offloaded experts reach the device while streams decode.
#pragma once

#include "nybble/bench/streams.h"

namespace nybble::bench {

struct OffloadTiming {
  double hit_rate = 0;
  double missed_bytes_per_step = 0;
  double link_bytes_per_second = 0;  // of one large copy from staging memory
  // Over the time by which a step exceeds one that repeats its token, and so mostly hits. Empty for several
  // streams, and where the two differ too little to tell.
  std::optional<double> miss_bytes_per_second = {};
};

// Empty if nothing is offloaded, or the steps are too few to time. It overwrites the KV cache, as
// profile_step() does.
std::optional<OffloadTiming> time_offloading(Engine& engine, const Streams& streams);

}  // namespace nybble::bench
