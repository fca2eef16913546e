// A processor with AVX-512 runs the conformance cases on those routines alone. This ties the AVX2 ones to
// them.
#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <random>
#include <vector>

#include "nybble/backends/cpu/backend.h"
#include "nybble/backends/cpu/vector_routines.h"
#include "nybble/backends/cpu/weights.h"

namespace nybble::cpu {
namespace {

using Multiply = decltype(&multiply_nvfp4);

// Any bytes are a tile, with scales of every size.
std::vector<std::byte> random_tile(WeightFormat format, int64_t columns, std::mt19937& random) {
  std::vector<std::byte> tile(tile_bytes({format, 1, kTileRows, columns}));
  for (std::byte& byte : tile) byte = static_cast<std::byte>(random());
  return tile;
}

std::vector<QuantizedBlock> random_panel(int64_t columns, int tokens, std::mt19937& random) {
  std::vector<float> values(columns * tokens);
  for (float& value : values) value = std::normal_distribution<float>()(random);
  std::fill_n(values.begin(), kQuantizedColumns, -1);  // with weights of 6, the largest sums of a block
  std::vector<QuantizedBlock> panel(values.size() / kQuantizedColumns);
  quantize_activations(values.data(), std::ssize(values), panel.data(), 1);
  return panel;
}

void expect_same_bits(WeightFormat format, Multiply narrow, Multiply wide) {
  if (!has_avx512_vnni()) GTEST_SKIP() << "this processor lacks AVX-512 VNNI";
  std::mt19937 random(1);
  for (int trial = 0; trial < 4 * kPanelTokens; ++trial) {
    const int tokens = 1 + trial / 4;
    const int64_t columns = trial % 2 == 0 ? 32 : 352;
    auto tile = random_tile(format, columns, random);
    if (trial % 8 == 0) std::ranges::fill(tile, std::byte{0x77});  // every weight is 6
    // 0x77777777 as a global scale would make every sum infinite.
    if (trial % 8 == 0 && format == WeightFormat::kNvfp4)
      std::fill_n(tile.begin(), kFloatScaleBytes, std::byte{0x3F});
    const auto panel = random_panel(columns, tokens, random);
    std::vector<float> expected(size_t{kPanelTokens + 1} * kTileRows, 7);
    std::vector<float> actual = expected;
    narrow(tile.data(), columns, panel.data(), tokens, expected.data());
    wide(tile.data(), columns, panel.data(), tokens, actual.data());
    for (size_t index = 0; index < actual.size(); ++index) {
      if (std::isnan(actual[index]) && std::isnan(expected[index])) continue;
      ASSERT_EQ(std::bit_cast<uint32_t>(actual[index]), std::bit_cast<uint32_t>(expected[index]))
          << "trial " << trial << ", product " << index;
    }
  }
}

TEST(Avx512, Nvfp4ProductsHaveTheBitsOfAvx2) {
  expect_same_bits(WeightFormat::kNvfp4, multiply_nvfp4, avx512::multiply_nvfp4);
}
TEST(Avx512, Mxfp4ProductsHaveTheBitsOfAvx2) {
  expect_same_bits(WeightFormat::kMxfp4, multiply_mxfp4, avx512::multiply_mxfp4);
}

}  // namespace
}  // namespace nybble::cpu
