// Small helpers that compile for both the host and the GPU.
#pragma once

#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#define NYBBLE_HOST_DEVICE __host__ __device__
#else
#define NYBBLE_HOST_DEVICE
#endif

namespace nybble {

template <class Integer, class Divisor>
NYBBLE_HOST_DEVICE constexpr Integer ceil_div(Integer value, Divisor divisor) {
  return static_cast<Integer>((value + divisor - 1) / divisor);
}

template <class Integer, class Multiple>
NYBBLE_HOST_DEVICE constexpr Integer round_up(Integer value, Multiple multiple) {
  return static_cast<Integer>(ceil_div(value, multiple) * multiple);
}

// std::bit_cast is not available in device code.
template <class To, class From>
NYBBLE_HOST_DEVICE inline To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

}  // namespace nybble
