// Helpers for the AVX2 files. All have internal linkage, for the reason that vector_routines.h gives.
#pragma once

#include <immintrin.h>

#include <cstdint>

namespace nybble::cpu {

constexpr int kLanes = 8;
constexpr float kInfinity = __builtin_inff();

static inline __m256 splat(float value) { return _mm256_set1_ps(value); }
static inline __m256i load_bytes(const void* address) {
  return _mm256_loadu_si256(static_cast<const __m256i*>(address));
}
static inline __m256i lane_indices() { return _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7); }

// Asks for what a stream of weights will reach shortly. Past the end of memory it does nothing.
static inline void prefetch_ahead(const void* address) {
  constexpr uintptr_t kDistance = 2048;
  _mm_prefetch(reinterpret_cast<const char*>(reinterpret_cast<uintptr_t>(address) + kDistance), _MM_HINT_T0);
}

static inline float sum_lanes(__m256 values) {
  __m128 half = _mm256_castps256_ps128(values) + _mm256_extractf128_ps(values, 1);
  half += _mm_movehl_ps(half, half);
  return half[0] + half[1];
}

static inline float largest_lane(__m256 values) {
  __m128 half = _mm_max_ps(_mm256_castps256_ps128(values), _mm256_extractf128_ps(values, 1));
  half = _mm_max_ps(half, _mm_movehl_ps(half, half));
  return _mm_max_ss(half, _mm_movehdup_ps(half))[0];
}

// e^x to a relative error of about 2e-7. It is 0 below -87, stops growing at 88, and keeps NaN.
static inline __m256 exponential(__m256 x) {
  const __m256 underflows = _mm256_cmp_ps(x, splat(-87), _CMP_LT_OQ);
  x = _mm256_max_ps(splat(-87), _mm256_min_ps(splat(88), x));
  // x = n·ln 2 + r. ln 2 is in two parts, so that r keeps its low bits.
  const __m256 n = _mm256_round_ps(x * splat(1.44269504F), _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
  const __m256 r = _mm256_fmadd_ps(n, splat(1.9046543e-9F), _mm256_fnmadd_ps(n, splat(0.693147182F), x));
  constexpr float kTaylor[] = {1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1, 1};
  __m256 series = splat(1.0F / 720);
  for (const float coefficient : kTaylor) series = _mm256_fmadd_ps(series, r, splat(coefficient));
  const __m256i power =
      _mm256_slli_epi32(_mm256_add_epi32(_mm256_cvtps_epi32(n), _mm256_set1_epi32(127)), 23);
  return _mm256_andnot_ps(underflows, series * _mm256_castsi256_ps(power));
}

}  // namespace nybble::cpu
