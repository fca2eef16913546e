// Passes over one row of floats, of any length.
#include "nybble/backends/cpu/avx2/vector_math.h"
#include "nybble/backends/cpu/vector_routines.h"

namespace nybble::cpu {
namespace {

// The vector at `first`. Lanes past the end of the row hold `filler`.
__m256 load_or(const float* values, int64_t first, int64_t count, float filler) {
  if (first + kLanes <= count) return _mm256_loadu_ps(values + first);
  const __m256i inside =
      _mm256_cmpgt_epi32(_mm256_set1_epi32(static_cast<int>(count - first)), lane_indices());
  return _mm256_blendv_ps(splat(filler), _mm256_maskload_ps(values + first, inside),
                          _mm256_castsi256_ps(inside));
}

// All bits are set in the lanes that are inside the row and at least `least`.
__m256 at_least(const float* values, int64_t first, int64_t count, float least) {
  return _mm256_cmp_ps(load_or(values, first, count, __builtin_nanf("")), splat(least), _CMP_GE_OQ);
}

}  // namespace

// The compiler vectorises the plain loops here.

void add_scaled(float* __restrict target, const float* __restrict source, float factor, int64_t count) {
  for (int64_t index = 0; index < count; ++index)
    target[index] = __builtin_fmaf(factor, source[index], target[index]);
}

float sum_of_squares(const float* values, int64_t count) {
  __m256 squares = _mm256_setzero_ps();
  for (int64_t first = 0; first < count; first += kLanes) {
    const __m256 vector = load_or(values, first, count, 0);
    squares = _mm256_fmadd_ps(vector, vector, squares);
  }
  return sum_lanes(squares);
}

void silu_and_multiply(float* gate, const float* up, int64_t count) {
  for (int64_t first = 0; first < count; first += kLanes) {
    const __m256 gates = load_or(gate, first, count, 0);
    // exponential() stops growing, which would leave a hugely negative gate far from zero.
    const __m256 damping = _mm256_blendv_ps(splat(1) + exponential(-gates), splat(kInfinity),
                                            _mm256_cmp_ps(gates, splat(-88), _CMP_LT_OQ));
    const __m256 products = gates / damping * load_or(up, first, count, 0);
    if (first + kLanes <= count) {
      _mm256_storeu_ps(gate + first, products);
    } else {
      for (int lane = 0; first + lane < count; ++lane) gate[first + lane] = products[lane];
    }
  }
}

void rms_normalize(const float* input, const float* weight, float epsilon, float* output, int64_t count) {
  const float factor =
      1 / __builtin_sqrtf(sum_of_squares(input, count) / static_cast<float>(count) + epsilon);
  for (int64_t index = 0; index < count; ++index) output[index] = input[index] * factor * weight[index];
}

void rotate(float* __restrict head, const float* cosines, const float* sines, int64_t half) {
  for (int64_t index = 0; index < half; ++index) {
    const float first = head[index];
    const float second = head[half + index];
    head[index] = first * cosines[index] - second * sines[index];
    head[half + index] = second * cosines[index] + first * sines[index];
  }
}

float maximum(const float* values, int64_t count) {
  __m256 largest = splat(-kInfinity);
  __m256 unordered = _mm256_setzero_ps();
  for (int64_t first = 0; first < count; first += kLanes) {
    const __m256 vector = load_or(values, first, count, -kInfinity);
    largest = _mm256_max_ps(largest, vector);
    unordered = _mm256_or_ps(unordered, _mm256_cmp_ps(vector, vector, _CMP_UNORD_Q));
  }
  return _mm256_movemask_ps(unordered) != 0 ? __builtin_nanf("") : largest_lane(largest);
}

int64_t find_at_least(const float* values, int64_t start, int64_t count, float least) {
  for (int64_t first = start; first < count; first += kLanes) {
    const int found = _mm256_movemask_ps(at_least(values, first, count, least));
    if (found != 0) return first + __builtin_ctz(found);
  }
  return count;
}

int64_t count_at_least(const float* values, int64_t count, float least) {
  int64_t total = 0;
  for (int64_t first = 0; first < count; first += kLanes) {
    total += __builtin_popcount(_mm256_movemask_ps(at_least(values, first, count, least)));
  }
  return total;
}

double mass_at_least(const float* values, int64_t count, float least, float largest, float temperature) {
  double total = 0;
  for (int64_t first = 0; first < count; first += kLanes) {
    const __m256 kept = at_least(values, first, count, least);
    if (_mm256_movemask_ps(kept) == 0) continue;
    const __m256 exponents = (load_or(values, first, count, 0) - splat(largest)) / splat(temperature);
    total += sum_lanes(_mm256_and_ps(kept, exponential(exponents)));
  }
  return total;
}

}  // namespace nybble::cpu
