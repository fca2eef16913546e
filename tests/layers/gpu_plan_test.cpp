// The real catalogue's choices for GPUs, made without one.
#include <gmock/gmock.h>

#include <random>

#include "nybble/layers/operation.h"

namespace nybble {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

MoeOp moe(WeightFormat format, int64_t hidden, int64_t width, int64_t experts, int top_k) {
  return {{format, experts, 2 * width, hidden, true}, {format, experts, hidden, width}, top_k};
}

const MoeOp kQwen = moe(WeightFormat::kNvfp4, 2048, 768, 128, 8);
const MoeOp kGptOss = moe(WeightFormat::kMxfp4, 2880, 2880, 32, 4);

template <class Op>
std::string_view choice(const Op& op, std::string_view device, int64_t tokens) {
  return Operation<Op>(op, describe_device(device), {}).plan().range_for(tokens).chosen().kernel;
}

TEST(GpuPlan, FewTokensKeepTheirKernels) {
  for (const std::string_view device : {"a100", "h100"}) {
    for (const MoeOp& op : {kQwen, kGptOss}) {
      EXPECT_EQ(choice(op, device, 1), "cuda_moe_direct");
      EXPECT_EQ(choice(op, device, 8), device == "h100" ? "cuda_moe_pipelined" : "cuda_moe_grouped_8");
    }
    const LinearOp qkv{{WeightFormat::kNvfp4, 1, 5120, 2048}};
    EXPECT_EQ(choice(qkv, device, 1), "cuda_linear_strip_1");
    EXPECT_EQ(choice(qkv, device, 8), "cuda_linear_strip_8");
    const AttentionOp attention{{32, 4, 128}};
    EXPECT_EQ(choice(attention, device, 1), "cuda_attention_decode");
    EXPECT_EQ(choice(attention, device, 2048), "cuda_attention_prefill");
  }
}

template <class Op>
void expect_sound_plan(const Op& op, const DeviceDescription& device) {
  SCOPED_TRACE(op.describe());
  const Operation<Op> operation(op, device, {.max_tokens = 300});
  int64_t covered = 0;
  for (const TokenRangePlan& range : operation.plan().ranges) {
    EXPECT_EQ(range.first_tokens, covered + 1);
    covered = range.last_tokens;
    // The planner looks at only some token counts, so check the ones between them.
    const Kernel<Op>& kernel = catalogue().kernels<Op>()[range.chosen().catalogue_index];
    for (int64_t tokens = range.first_tokens; tokens <= range.last_tokens; ++tokens) {
      const Assessment assessment = assess(kernel, op, tokens, device);
      ASSERT_THAT(assessment.reasons, testing::IsEmpty()) << kernel.name << " at " << tokens;
      ASSERT_LE(assessment.workspace_bytes, range.chosen().assessment.workspace_bytes);
    }
  }
  EXPECT_EQ(covered, 300);
}

TEST(GpuPlan, RandomShapesFitEveryGpuWithoutGaps) {
  DeviceDescription small = describe_device("a100");
  small.shared_memory_per_block = 101376;
  std::mt19937 random(1);
  const auto up_to = [&](int most) { return 1 + static_cast<int>(random() % most); };
  for (int round = 0; round < 30; ++round) {
    const auto format = static_cast<WeightFormat>(round % 3);
    for (const DeviceDescription& device : {describe_device("h100"), small}) {
      const int experts = up_to(1024);
      expect_sound_plan(
          moe(format, 32L * up_to(256), 32L * up_to(128), experts, up_to(std::min(experts, 32))), device);
      expect_sound_plan(LinearOp{{format, 1, up_to(200000), 32L * up_to(512)}}, device);
      const int kv_heads = up_to(16);
      expect_sound_plan(AttentionOp{{kv_heads * up_to(32), kv_heads, 8 * up_to(16)}, 1, round % 2 * 128},
                        device);
    }
  }
}

MoeOp with_fp8(MoeOp op) {
  op.gate_up.activations = op.down.activations = Activations::kFp8;
  return op;
}

TEST(GpuPlan, Fp8IsUsedOnlyWhenAllowedAndForManyTokens) {
  const DeviceDescription device = describe_device("h100");
  const Operation<MoeOp> usual(kGptOss, device, {});
  for (const TokenRangePlan& range : usual.plan().ranges)
    EXPECT_FALSE(range.chosen().assessment.quantizes_to_fp8);
  const Operation<MoeOp> allowed(with_fp8(kGptOss), device, {});
  EXPECT_FALSE(allowed.plan().range_for(1).chosen().assessment.quantizes_to_fp8);
  for (const int64_t tokens : {2048, 8192}) {
    const Candidate& chosen = allowed.plan().range_for(tokens).chosen();
    EXPECT_EQ(chosen.kernel, "cuda_moe_pipelined_fp8");
    EXPECT_TRUE(chosen.assessment.quantizes_to_fp8);
  }
  for (const MoeOp& op : {kGptOss, moe(WeightFormat::kMxfp4, 96, 352, 512, 10)})
    expect_sound_plan(with_fp8(op), device);
  EXPECT_EQ(packed_bytes(Backend::kCuda, with_fp8(kGptOss).down), packed_bytes(Backend::kCuda, kGptOss.down));
}

TEST(GpuPlan, Fp8IsRefusedWithoutWarpgroupMma) {
  EXPECT_THAT([] { choice(with_fp8(kGptOss), "a100", 1); },
              ThrowsMessage<Error>(testing::AllOf(HasSubstr("FP8"), HasSubstr("A100 80GB lacks"))));
}

TEST(GpuPlan, NamesTheLimitThatAShapeBreaks) {
  EXPECT_THAT([] { choice(moe(WeightFormat::kMxfp4, 64, 64, 2048, 2), "h100", 1); },
              ThrowsMessage<Error>(HasSubstr("at most 1024 experts")));
  EXPECT_THAT(
      [] {
        choice(AttentionOp{{8, 8, 256}}, "h100", 1);
      },
      ThrowsMessage<Error>(HasSubstr("at most 128")));
}

TEST(GpuPlan, PackingAddsAtMostOnePercentAtRealShapes) {
  for (const WeightShape& shape : {kQwen.gate_up, kQwen.down, kGptOss.gate_up, kGptOss.down}) {
    EXPECT_LE(packed_bytes(Backend::kCuda, shape), shape.experts * shape.bytes_per_expert() * 101 / 100);
  }
}

}  // namespace
}  // namespace nybble
