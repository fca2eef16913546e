#include <cmath>
#include <numeric>

#include "tests/backends/conformance.h"

namespace nybble::test {
namespace {

using enum BlockFormat;

constexpr std::array kFormats = {kNvfp4, kMxfp4, kMxfp8};
constexpr std::array kHalves = {DType::kBFloat16, DType::kFloat16};

struct QuantizeCase {
  QuantizeOp op;
  HostMatrix input;
  std::vector<float> global_scales = {21.5F};
  std::vector<int32_t> counts = {};  // of each expert's rows
  Spacing spacing = Spacing::kDense;
};

struct Quantized {
  std::vector<uint8_t> codes;
  std::vector<uint8_t> scales;
};

BlockScaledView view_without_bytes(Rig& rig, const QuantizeCase& problem) {
  BlockScaledView view{.scale_rows = problem.op.shape.scale_rows(problem.input.rows)};
  if (problem.op.shape.format == kNvfp4)
    view.global_scales = rig.input("global_scales", problem.global_scales);
  std::vector<int32_t> offsets = {0};
  std::vector<int32_t> scale_offsets = {0};
  for (const int32_t count : problem.counts) {
    offsets.push_back(offsets.back() + count);
    scale_offsets.push_back(scale_offsets.back() + round_up(count, kScaleTileRows));
  }
  if (problem.counts.empty()) return view;
  view.expert_offsets = rig.input("expert_offsets", offsets);
  view.blockscale_offsets = rig.input("blockscale_offsets", scale_offsets);
  return view;
}

Quantized quantize(Target<QuantizeOp> target, const QuantizeCase& problem) {
  Rig rig(target.device());
  const BlockScaledShape& shape = problem.op.shape;
  BlockScaledView output = view_without_bytes(rig, problem);
  output.codes = rig.output_bytes("codes", problem.input.rows * shape.row_bytes());
  output.scales = rig.output_bytes("scales", output.scale_rows * shape.scale_columns());
  rig.run(*target.kernel, problem.op,
          {rig.input("input", problem.input, problem.op.dtype, problem.spacing), output});
  return {rig.read_bytes(output.codes), rig.read_bytes(output.scales)};
}

HostMatrix activate(Target<SiluAndMulOp> target, const HostMatrix& input, DType dtype) {
  Rig rig(target.device());
  const SiluAndMulOp::Arguments arguments{
      rig.input("input", input, dtype, Spacing::kPadded),
      rig.output("output", input.rows, input.columns / 2, dtype, Spacing::kPadded)};
  rig.run(*target.kernel, {input.columns / 2, dtype}, arguments);
  return rig.read(arguments.output);
}

QuantizeCase random_case(const BlockScaledShape& shape, int64_t rows, DType dtype = DType::kBFloat16) {
  return {{shape, dtype}, random_matrix(rows, shape.columns, 1, 3)};
}

// Empty experts first, between and last, either side of a tile's rows, and three rows of no expert.
QuantizeCase expert_case(BlockFormat format, int64_t columns) {
  const std::vector<int32_t> counts = {0, 1, 129, 0, 0, 128, 127, 33, 0};
  QuantizeCase problem =
      random_case({format, columns, true, std::ssize(counts)}, std::reduce(counts.begin(), counts.end()) + 3);
  problem.counts = counts;
  problem.global_scales = {NAN, 1, 70, NAN, NAN, 0.3F, 500, 9, NAN};
  return problem;
}

void expect_same_bytes(const std::vector<uint8_t>& actual, const std::vector<uint8_t>& expected,
                       std::string_view what) {
  ASSERT_EQ(actual.size(), expected.size());
  const auto [got, wanted] = std::ranges::mismatch(actual, expected);
  if (got == actual.end()) return;
  ADD_FAILURE() << "byte " << got - actual.begin() << " of the " << what << " is " << int{*got} << ", not "
                << int{*wanted};
}

class Quantize : public KernelTest<QuantizeOp> {
 protected:
  void expect_result(const QuantizeCase& problem, const Quantized& expected) {
    if (!admits(problem.op, problem.input.rows)) return;
    SCOPED_TRACE(concat(problem.op.describe(), ", ", problem.input.rows, " row(s)"));
    const Quantized actual = quantize(target(), problem);
    expect_same_bytes(actual.codes, expected.codes, "codes");
    expect_same_bytes(actual.scales, expected.scales, "scales");
  }

  void expect_agreement(const QuantizeCase& problem) {
    expect_result(problem, shared_result([&] { return quantize(reference_target<QuantizeOp>(), problem); }));
  }
};

TEST_P(Quantize, EveryRowCount) {
  for (const int64_t rows : kTokenCounts) expect_agreement(random_case({kNvfp4, 352}, rows));
}

TEST_P(Quantize, FormatsLayoutsAndStrides) {
  for (const BlockFormat format : kFormats) {
    for (const int64_t columns : {32, 160, 768, 2880}) {
      QuantizeCase problem = random_case({format, columns, columns != 160}, 35, kHalves[columns / 32 % 2]);
      problem.spacing = Spacing::kPadded;
      expect_agreement(problem);
      problem.op.zero_columns = 96;
      problem.op.shape.columns += 96;
      expect_agreement(problem);
    }
    expect_agreement(expert_case(format, 96));
    expect_agreement(random_case({format, 96}, 5, DType::kFloat32));
  }
}

// In order, a block holds neighbours. Mixed, it holds sizes far apart, and some infinities and NaNs.
TEST_P(Quantize, EverySixteenBitInput) {
  for (const DType dtype : kHalves) {
    for (const uint32_t stride : {1, 37, 4099}) {
      HostMatrix input(256, 256);
      for (uint32_t index = 0; index < 65536; ++index) {
        const auto code = static_cast<uint16_t>(index * stride);
        input.values[index] = dtype == DType::kFloat16 ? Float16::decode(code) : BFloat16::decode(code);
      }
      for (const BlockFormat format : kFormats) expect_agreement({{{format, 256}, dtype}, input});
      for (const float global_scale : {0.0F, 1e-42F, 1e-30F, 1.0F, 3e38F, INFINITY}) {
        expect_agreement({{{kNvfp4, 256}, dtype}, input, {global_scale}});
      }
    }
  }
}

NYBBLE_TEST_AGAINST_REFERENCE(Quantize, QuantizeOp);

using QuantizeByHand = Quantize;

TEST_P(QuantizeByHand, TiesNibblesAndTheSwizzle) {
  // Row 33's fifth block, with a scale of exactly 1, is the only one that is not zero.
  QuantizeCase problem{{{kNvfp4, 80}}, HostMatrix(34, 80), {1}};
  const std::array<float, 10> values = {0.25F, 0.75F, 1.25F, 1.75F, 2.5F, 3.5F, 5, -6, -0.125F, 0.5F};
  std::ranges::copy(values, &problem.input.at(33, 64));
  Quantized expected{std::vector<uint8_t>(34 * 40), std::vector<uint8_t>(128 * 8)};
  std::ranges::copy(std::array<uint8_t, 5>{0x20, 0x42, 0x64, 0xF6, 0x18}, &expected.codes[33 * 40 + 32]);
  expected.scales[512 + 16 + 4] = 0x38;
  expect_result(problem, expected);
}

TEST_P(QuantizeByHand, FusedEqualsActivationThenQuantisation) {
  for (const Target<SiluAndMulOp> activation : targets_on<SiluAndMulOp>({backend()})) {
    for (const BlockFormat format : kFormats) {
      for (const DType dtype : kHalves) {
        QuantizeCase problem = expert_case(format, 544);
        problem.op.dtype = dtype;
        const HostMatrix halves = random_matrix(problem.input.rows, 2 * 544, 2, 4);
        problem.input = activate(activation, halves, dtype);
        const Quantized expected = quantize(target(), problem);
        problem.op.silu_and_mul = true;
        problem.input = halves;
        expect_result(problem, expected);
      }
    }
  }
}

NYBBLE_TEST_EVERY_KERNEL(QuantizeByHand, QuantizeOp);

using SiluAndMul = KernelTest<SiluAndMulOp>;

TEST_P(SiluAndMul, WidthsAndTypes) {
  for (const DType dtype : kHalves) {
    for (const int64_t columns : {8, 520, 2880}) {
      if (!admits({columns, dtype}, 9)) continue;
      const HostMatrix input = random_matrix(9, 2 * columns, 1, 6);
      EXPECT_TRUE(is_close(activate(target(), input, dtype),
                           activate(reference_target<SiluAndMulOp>(), input, dtype), kFloat16Tolerance));
    }
  }
}

NYBBLE_TEST_AGAINST_REFERENCE(SiluAndMul, SiluAndMulOp);

using SiluAndMulLimit = KernelTest<SiluAndMulOp>;

TEST_P(SiluAndMulLimit, ClampsTheGateAboveAndUpOnBothSides) {
  const SiluAndMulOp op{8, DType::kFloat16, 2};
  if (!admits(op, 1)) return;
  HostMatrix input(1, 16);
  input.values = {1, 5, -5, 1, 1, 5, 0, -1, 1, 1, 1, 7, -7, -7, 7, 1.5F};
  HostMatrix expected(1, 8);
  expected.values = {0.7311F, 1.7616F, -0.03346F, 1.4621F, -1.4621F, -3.5232F, 0, -0.4034F};
  Rig rig(target().device());
  const SiluAndMulOp::Arguments arguments{rig.input("input", input, op.dtype),
                                          rig.output("output", 1, 8, op.dtype)};
  rig.run(*target().kernel, op, arguments);
  EXPECT_TRUE(is_close(rig.read(arguments.output), expected, kFloat16Tolerance));
}

NYBBLE_TEST_EVERY_KERNEL(SiluAndMulLimit, SiluAndMulOp);

HostMatrix dequantize(Target<DequantizeOp> target, const QuantizeCase& problem, const Quantized& quantized) {
  Rig rig(target.device());
  BlockScaledView input = view_without_bytes(rig, problem);
  input.codes = const_cast<uint8_t*>(rig.input("codes", quantized.codes));
  input.scales = const_cast<uint8_t*>(rig.input("scales", quantized.scales));
  const MatrixView output =
      rig.output("output", problem.input.rows, problem.op.shape.columns, problem.op.dtype, Spacing::kPadded);
  rig.run(*target.kernel, {problem.op.shape, problem.op.dtype}, {input, output});
  return rig.read(output);
}

using Dequantize = KernelTest<DequantizeOp>;

TEST_P(Dequantize, RestoresWhatWasQuantised) {
  for (const BlockFormat format : kFormats) {
    for (const QuantizeCase& problem :
         {random_case({format, 608, false}, 5, DType::kFloat16), expert_case(format, 96)}) {
      if (!admits({problem.op.shape, problem.op.dtype}, problem.input.rows)) continue;
      const Quantized quantized = quantize(reference_target<QuantizeOp>(), problem);
      const HostMatrix actual = dequantize(target(), problem, quantized);
      EXPECT_TRUE(is_close(actual, dequantize(reference_target<DequantizeOp>(), problem, quantized), 0));
      EXPECT_LT(relative_error(actual.first_rows(5), problem.input.first_rows(5)),
                format == kMxfp8 ? 0.04 : 0.14);
    }
  }
}

NYBBLE_TEST_AGAINST_REFERENCE(Dequantize, DequantizeOp);

}  // namespace
}  // namespace nybble::test
