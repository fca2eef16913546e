#include "nybble/backends/cpu/avx2/vector_math.h"
#include "nybble/backends/cpu/vector_routines.h"

namespace nybble::cpu {

uint64_t read_memory(const std::byte* memory, int64_t bytes) {
  __m256i checksum = _mm256_setzero_si256();
  for (int64_t line = 0; line < bytes; line += 64) {
    prefetch_ahead(memory + line);
    checksum ^= load_bytes(memory + line) ^ load_bytes(memory + line + 32);
  }
  return checksum[0] ^ checksum[1] ^ checksum[2] ^ checksum[3];
}

double run_int8_products() {
  constexpr int kSteps = 1 << 19;
  constexpr int kChains = 8;
  constexpr int kOperations = 64;  // 32 products and their sums
  const __m256i weights = _mm256_set1_epi8(3);
  __m256i activations = _mm256_set1_epi8(5);
  __m256i sums[kChains] = {};
  for (int step = 0; step < kSteps; ++step) {
#pragma GCC unroll 8
    for (__m256i& sum : sums) {
      // The compiler must believe that each product differs and that each sum is used.
      asm volatile("" : "+x"(activations));
      sum = _mm256_add_epi16(sum, _mm256_maddubs_epi16(weights, activations));
      asm volatile("" : "+x"(sum));
    }
  }
  return double{kSteps} * kChains * kOperations;
}

}  // namespace nybble::cpu
