#pragma once

#include <cmath>

#include "nybble/backends/cuda/product/cost.h"
#include "nybble/layers/operation.h"

namespace nybble {

// Of experts, only those that one token picks. A table that is only looked up in counts for nothing.
template <class Op>
int64_t bytes_per_decoded_token(const Op& op) {
  if constexpr (requires { op.expected_slots(); })  // a rank may hold only some experts
    return std::llround(op.expected_slots() * static_cast<double>(op.bytes_per_expert()));
  if constexpr (requires { op.bytes_per_decoded_token(); }) return op.bytes_per_decoded_token();
  return 0;
}

template <class Op>
double microseconds_of(const Operation<Op>& operation, int64_t tokens, const DeviceDescription& device) {
  if (tokens == 0) return 0;
  const size_t chosen = operation.plan().range_for(tokens).chosen().catalogue_index;
  // Only the costs of products include their launches.
  const bool lacks_launch = device.backend == Backend::kCuda && bytes_per_decoded_token(operation.op()) == 0;
  return catalogue().kernels<Op>()[chosen].assess(operation.op(), tokens, device).microseconds +
         (lacks_launch ? cuda::kLaunchMicroseconds : 0);
}

}  // namespace nybble
