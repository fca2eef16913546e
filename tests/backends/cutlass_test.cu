// What the tcgen05 kernels hand to CUTLASS, held against CUTLASS's own layouts and checks. It needs no GPU.
#include <gtest/gtest.h>

#include <vector>

#include "nybble/backends/backends.h"
#include "nybble/backends/cuda/tcgen05/gemm.cuh"
#include "nybble/core/random.h"

namespace nybble::cuda::tcgen05 {
namespace {

template <class Format>
class Cutlass : public testing::Test {};
using Formats = testing::Types<std::integral_constant<WeightFormat, WeightFormat::kNvfp4>,
                               std::integral_constant<WeightFormat, WeightFormat::kMxfp4>>;
TYPED_TEST_SUITE(Cutlass, Formats);

std::vector<WeightShape> ragged_shapes(WeightFormat format) {
  std::vector<WeightShape> shapes;
  for (const int64_t columns : {block_size(format), 96, 416, 2880}) {
    for (const int64_t rows : {2, 128, 262})
      for (const bool gated : {false, true})
        shapes.push_back({format, 2, rows, columns, gated, Activations::kNativeFp4Rows});
  }
  return shapes;
}

// A product for one expert's tokens, in host memory.
struct HostProduct {
  DeviceDescription device = describe_device("b200");
  std::vector<std::byte> weight;
  std::vector<float> sums;
  std::vector<std::byte> workspace;
  Tcgen05Product product;

  HostProduct(const WeightShape& shape, int64_t rows)
      : weight(packed_bytes(Backend::kCuda, shape)), sums(Tcgen05Product::sum_count(shape, rows)) {
    WorkspaceParts sizes{};
    Tcgen05Product::take(sizes, shape, rows, 2, sums.data(), true, device);
    workspace.resize(sizes.bytes);
    WorkspaceParts parts{workspace.data()};
    product = Tcgen05Product::take(parts, shape, rows, 2, sums.data(), true, device);
    product.weight.data = weight.data();
  }
};

TYPED_TEST(Cutlass, FindsEveryScaleWhereItIsWritten) {
  constexpr WeightFormat kFormat = TypeParam::value;
  constexpr int kTokens = 141;
  for (const WeightShape& shape : ragged_shapes(kFormat)) {
    const RowsGeometry weight = RowsGeometry::of(shape);
    const BlockScaledShape input = HostProduct(shape, kTokens).product.input_shape;
    const GroupShape group{kTokens, weight.rows, weight.columns};
    const auto of_input = ScaleConfig<kFormat>::tile_atom_to_shape_SFA(group);
    const auto of_weight = ScaleConfig<kFormat>::tile_atom_to_shape_SFB(group);
    EXPECT_EQ(weight.scale_offset(0, 0, 0) + cute::cosize(of_weight), weight.expert_bytes());
    for (int block = 0; block < weight.scale_columns; ++block) {
      const int column = block * block_size(kFormat);
      for (int row = 0; row < kTokens; ++row)
        ASSERT_EQ(input.scale_offset(row, block), of_input(row, column, 0));
      for (int row = 0; row < weight.rows; ++row)
        ASSERT_EQ(weight.scale_offset(1, row, block) - weight.scale_offset(1, 0, 0),
                  of_weight(row, column, 0));
    }
  }
}

TYPED_TEST(Cutlass, TakesEveryPaddedShapeWithinItsWorkspace) {
  constexpr WeightFormat kFormat = TypeParam::value;
  using Kernel = typename Gemm<kFormat>::Kernel;
  for (const WeightShape& shape : ragged_shapes(kFormat)) {
    const HostProduct host(shape, 3);
    const RowsGeometry weight = RowsGeometry::of(shape);
    auto arguments = Gemm<kFormat>::arguments(host.product, host.device);
    EXPECT_LE(Kernel::get_workspace_size(arguments), kTcgen05BytesForEachProcessor * host.device.processors);
    GroupShape groups[2] = {{3, weight.rows, weight.columns}, {0, weight.rows, weight.columns}};
    arguments.problem_shape.host_problem_shapes = groups;
    EXPECT_TRUE(Kernel::can_implement(arguments));
    cute::get<2>(groups[0]) += 16;
    EXPECT_FALSE(Kernel::can_implement(arguments));
    // A tensor map of FP4 codes wants 32.
    EXPECT_EQ(weight.code_offset(1, kStripRows) % 32, 0);
    EXPECT_EQ(weight.scale_offset(1, 0, 0) % 32, 0);
  }
}

// The second group has the second expert, and its scales start further on than its codes.
TYPED_TEST(Cutlass, AGroupsArraysLeadToItsOwnRows) {
  constexpr WeightFormat kFormat = TypeParam::value;
  constexpr bool kNvfp4 = kFormat == WeightFormat::kNvfp4;
  const WeightShape shape{kFormat, 2, 150, 160, false, Activations::kNativeFp4Rows};
  const RowsGeometry weight = RowsGeometry::of(shape);
  const Group group{1, 0, weight.rows, 5, 128, 5, 130};
  HostProduct host(shape, group.first_row + group.rows);
  const Tcgen05Product& product = host.product;
  // From 1/2 to 2 in either format of scales, and finite as any code.
  const auto fill = [](void* first, int64_t count, uint64_t seed) {
    for (int64_t index = 0; index < count; ++index) {
      const uint64_t bits = random_bits(seed, index);
      static_cast<uint8_t*>(first)[index] = kNvfp4      ? 0x30 + bits % 17
                                            : seed == 1 ? bits % 0x7F
                                                        : 126 + bits % 3;
    }
  };
  fill(host.weight.data(), std::ssize(host.weight), 0);
  fill(product.input.codes, product.sums.rows * product.input_shape.row_bytes(), 1);
  fill(product.input.scales, product.input.scale_rows * weight.scale_columns, 2);
  describe_group<kFormat>(product, weight, 1, group);

  const auto* packed = reinterpret_cast<const uint8_t*>(host.weight.data());
  const auto scale = [](uint8_t byte) { return kNvfp4 ? E4M3::decode(byte) : UE8M0::decode(byte); };
  const auto nibble = [](const uint8_t* row, int column) {
    return E2M1::decode(row[column / 2] >> column % 2 * 4 & 15);
  };
  for (const int row : {0, 33, 129}) {
    const uint8_t* input = product.input.codes + (group.first_row + row) * product.input_shape.row_bytes();
    for (const int weight_row : {0, 41, 149}) {
      double sum = 0;
      for (int column = 0; column < weight.columns; ++column) {
        const int block = column / block_size(kFormat);
        sum +=
            double{kNvfp4 ? nibble(input, column) : E4M3::decode(input[column])} *
            scale(
                product.input.scales[product.input_shape.scale_offset(group.first_scale_row + row, block)]) *
            nibble(packed + weight.code_offset(1, weight_row), column) *
            scale(packed[weight.scale_offset(1, weight_row, block)]);
      }
      write_twin_sum(GroupArrays<kFormat>(product), 1, row, weight_row);
      EXPECT_FLOAT_EQ(product.sums.row<float>(group.first_sum_row + row)[weight_row], sum);
    }
  }
}

}  // namespace
}  // namespace nybble::cuda::tcgen05
