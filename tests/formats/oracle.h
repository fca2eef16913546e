// The formats worked out from their definitions in double, with none of the codecs' bit tricks.
#pragma once

#include <cmath>
#include <cstdint>
#include <vector>

namespace nybble::test {

struct FloatDefinition {
  int exponent_bits;
  int mantissa_bits;
  int largest_code;  // the greatest finite one

  [[nodiscard]] int sign_bit() const { return 1 << (exponent_bits + mantissa_bits); }

  [[nodiscard]] double value(int code) const {
    const int bias = (1 << (exponent_bits - 1)) - 1;
    const int exponent = code % sign_bit() >> mantissa_bits;
    const double fraction = std::ldexp(code % (1 << mantissa_bits), -mantissa_bits);
    const double magnitude =
        exponent == 0 ? std::ldexp(fraction, 1 - bias) : std::ldexp(1 + fraction, exponent - bias);
    return code >= sign_bit() ? -magnitude : magnitude;
  }

  // Tries every code. Ties go to the even one.
  [[nodiscard]] int nearest(double number) const {
    int best = 0;
    for (int code = 1; code <= largest_code; ++code) {
      const double midpoint = (value(code - 1) + value(code)) / 2;
      if (std::abs(number) > midpoint || (std::abs(number) == midpoint && code % 2 == 0)) best = code;
    }
    return std::signbit(number) ? best + sign_bit() : best;
  }

  // Of both signs: every finite value, every tie between two, and the floats on either side of each.
  [[nodiscard]] std::vector<float> edge_values() const {
    std::vector<float> edges;
    for (int code = 0; code <= largest_code; ++code) {
      const double step = code < largest_code ? value(code + 1) - value(code) : value(code) - value(code - 1);
      for (const double edge : {value(code), value(code) + step / 2}) {
        const auto exact = static_cast<float>(edge);
        for (const float near : {std::nextafter(exact, 0.0F), exact, std::nextafter(exact, INFINITY)}) {
          edges.insert(edges.end(), {near, -near});
        }
      }
    }
    return edges;
  }
};

constexpr FloatDefinition kE2M1{2, 1, 7};
constexpr FloatDefinition kE4M3{4, 3, 0x7E};
constexpr FloatDefinition kE5M2{5, 2, 0x7B};
constexpr FloatDefinition kFp16{5, 10, 0x7BFF};
constexpr FloatDefinition kBf16{8, 7, 0x7F7F};

}  // namespace nybble::test
