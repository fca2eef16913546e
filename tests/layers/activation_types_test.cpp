// What fp16 and FP8 activations are refused for. Checking arguments needs only a description of a GPU.
#include <gmock/gmock.h>

#include "nybble/layers/linear.h"
#include "nybble/layers/moe.h"
#include "tests/support/devices.h"
#include "tests/support/weights.h"

namespace nybble::test {
namespace {

using enum WeightFormat;

auto refuses(const auto&... words) {
  return testing::ThrowsMessage<Error>(testing::AllOf(testing::HasSubstr(words)...));
}

struct Call {
  WeightFormat format = kMxfp4;
  DType input = DType::kFloat16;
  DType output = input;
  int span = 0;  // of the last weight
  Activations activations = Activations::kAsGiven;
};

// Never read or written.
alignas(256) std::array<std::byte, 256> memory;

MatrixView row_of(DType dtype, int64_t columns) {
  return MatrixView::dense(memory.data(), dtype, 1, columns);
}

PackedWeight packed(const WeightShape& shape, int span) {
  return {shape, Backend::kCuda, memory.data(), nullptr, {100, static_cast<uint8_t>(100 + span)}};
}

auto linear(const Call& call) {
  return [=] {
    const LinearOp op{{call.format, 1, 32, 32, false, call.activations}};
    op.validate({row_of(call.input, 32), packed(op.weight, call.span), row_of(call.output, 32)},
                describe_device("h100"));
  };
}

auto moe(const Call& call) {
  return [=] {
    const MoeOp op = MoeSettings{.activations = call.activations}.op({call.format, 1, 64, 32, true},
                                                                     {call.format, 1, 32, 32});
    op.validate({row_of(call.input, 32),
                 {row_of(DType::kFloat32, 1)},
                 packed(op.gate_up, 0),
                 packed(op.down, call.span),
                 row_of(call.output, 32)},
                describe_device("h100"));
  };
}

TEST(Float16Arguments, NeedFp4Weights) {
  EXPECT_NO_THROW(linear({.span = 100})());
  EXPECT_NO_THROW(moe({.span = 100})());
  EXPECT_NO_THROW(moe({kNvfp4})());
  EXPECT_THAT(linear({kBFloat16}), refuses("fp16 input needs nvfp4 or mxfp4", "pass bf16"));
  EXPECT_THAT(moe({kBFloat16}), refuses("gate_up is bf16"));
}

TEST(Float16Arguments, DoNotMixWithOtherTypes) {
  EXPECT_NO_THROW(linear({.output = DType::kFloat32})());
  EXPECT_THAT(linear({.output = DType::kBFloat16}), refuses("output must be fp16", "not bf16"));
  EXPECT_THAT(moe({.input = DType::kBFloat16, .output = DType::kFloat16}), refuses("output must be bf16"));
  EXPECT_THAT(moe({.output = DType::kFloat32}), refuses("output must be fp16"));
  EXPECT_THAT(moe({.input = DType::kFloat32}), refuses("input must be bf16 or fp16"));
}

TEST(Fp8Arguments, NeedAnMxfp4MoeWithBFloat16InputAndScalesThatFit) {
  const auto in_fp8 = [](WeightFormat format, DType dtype, int span) {
    return Call{format, dtype, dtype, span, Activations::kFp8};
  };
  EXPECT_NO_THROW(moe(in_fp8(kMxfp4, DType::kBFloat16, 26))());
  EXPECT_THAT(moe(in_fp8(kMxfp4, DType::kBFloat16, 27)),
              refuses("down span 27", "at most 26", "without FP8"));
  EXPECT_THAT(moe(in_fp8(kMxfp4, DType::kFloat16, 0)), refuses("not fp16", "pass bf16"));
  EXPECT_THAT(moe(in_fp8(kNvfp4, DType::kBFloat16, 0)), refuses("need mxfp4", "are nvfp4"));
  EXPECT_THAT(linear(in_fp8(kMxfp4, DType::kBFloat16, 0)), refuses("need fp8 weights"));
  const MoeOp half{{kMxfp4, 1, 64, 32, true}, {kMxfp4, 1, 32, 32, false, Activations::kFp8}};
  EXPECT_THAT([&] { half.validate_settings(); }, refuses("the same activations"));
}

// One expert, whose gate has the scale byte 100 and whose up weights have 100 + span.
void load_for_fp8(Backend backend, int span) {
  const auto matrix = [](std::string name, int byte) {
    OwnedWeightMatrix owned = fp4_matrix(
        kMxfp4, 32, 32, [](int64_t, int64_t) { return 2; },
        [&](int64_t, int64_t) { return static_cast<uint8_t>(byte); });
    owned.matrix.name = std::move(name);
    return owned;
  };
  TestWeights gate_up;
  gate_up.add(matrix("gate_proj", 100));
  gate_up.add(matrix("up_proj", 100 + span));
  gate_up.stack.gated = true;
  TestWeights down;
  down.add(matrix("down_proj", 200));
  Device& device = shared_device(backend);
  Moe layer(gate_up.stack, down.stack, {.activations = Activations::kFp8}, device.description(), {});
  Arena arena(device, layer.arena_bytes(), "weights");
  layer.load(arena);
}

TEST(Fp8Layer, LoadingNamesTheTensorsWhoseScalesAreTooFarApart) {
  EXPECT_NO_THROW(load_for_fp8(Backend::kReference, 26));
  EXPECT_THAT([] { load_for_fp8(Backend::kReference, 27); },
              refuses("span 27", "100 in gate_proj", "127 in up_proj", "without FP8"));
}

TEST(NativeFp4Layer, Nvfp4NeedsAUsableInputScaleBeforeItLoads) {
  WeightStack stack = random_weights({kNvfp4, 1, 32, 32}, 1).stack;
  const auto plan = [&] { Linear(stack, describe_device("rtx-5090"), {}, {}, Activations::kNativeFp4); };
  EXPECT_NO_THROW(plan());
  stack.matrices.front().input_scale = 0;
  EXPECT_THAT(plan, refuses("matrix 0 has no usable input scale"));
  stack.matrices.front().input_scale = -1;
  EXPECT_THAT(plan, refuses("an input scale of -1"));
}

TEST(Fp8Layer, TheCpuRefusesIt) {
  if (const auto reason = why_unavailable(Backend::kCpu)) GTEST_SKIP() << *reason;
  EXPECT_THAT([] { load_for_fp8(Backend::kCpu, 0); }, refuses("FP8 activations need a Hopper GPU"));
}

}  // namespace
}  // namespace nybble::test
