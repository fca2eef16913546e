#include <immintrin.h>

#include "nybble/backends/cpu/vector_routines.h"

namespace nybble::cpu::avx512 {

double run_int8_products() {
  constexpr int kSteps = 1 << 18;
  constexpr int kChains = 12;       // enough to hide the instruction's latency
  constexpr int kOperations = 128;  // 64 products and their sums
  const __m512i operand = _mm512_set1_epi8(3);
  __m512i sums[kChains] = {};
  for (int step = 0; step < kSteps; ++step) {
#pragma GCC unroll 12
    for (__m512i& sum : sums) asm volatile("vpdpbusd %1, %1, %0" : "+v"(sum) : "v"(operand));
  }
  return double{kSteps} * kChains * kOperations;
}

}  // namespace nybble::cpu::avx512
