// Every conformance test rests on is_close, so it must notice the faults that kernels really have.
#include "tests/support/host_matrix.h"

#include <cmath>

namespace nybble::test {
namespace {

TEST(IsClose, NoticesOneBadRowOrElementInALargeMatrix) {
  const HostMatrix expected = random_matrix(300, 2880, 1);
  const auto is_close_after = [&](const auto& change) {
    HostMatrix actual = expected;
    change(actual);
    return static_cast<bool>(is_close(actual, expected, 0.005));
  };
  const auto scale = [](std::span<float> values, float factor) {
    for (float& value : values) value *= factor;
  };
  EXPECT_TRUE(is_close_after([&](HostMatrix& matrix) { scale(matrix.values, 1.004F); }));
  EXPECT_FALSE(is_close_after([&](HostMatrix& matrix) { scale(matrix.values, 1.006F); }));
  EXPECT_FALSE(is_close_after([&](HostMatrix& matrix) { scale(matrix.row(299), 1.02F); }));
  EXPECT_FALSE(is_close_after([](HostMatrix& matrix) { matrix.at(7, 2879) += 0.4F; }));
  EXPECT_FALSE(is_close_after([](HostMatrix& matrix) { matrix.at(0, 0) = NAN; }));
}

}  // namespace
}  // namespace nybble::test
