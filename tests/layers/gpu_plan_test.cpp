// The real catalogue's choices for GPUs, made without one.
#include <gmock/gmock.h>

#include <random>

#include "nybble/backends/cuda/attention/prompt_shape.h"
#include "nybble/backends/cuda/linear/launchers.h"
#include "nybble/backends/cuda/moe/launchers.h"
#include "nybble/backends/cuda/moe/streamed_shape.h"
#include "nybble/layers/operation.h"
#include "nybble/layers/with_activations.h"
#include "nybble/plan/presets.h"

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
      EXPECT_EQ(choice(op, device, 1), device == "h100" ? "cuda_moe_spread" : "cuda_moe_direct");
      EXPECT_EQ(choice(op, device, 8), device == "h100" ? "cuda_moe_streamed" : "cuda_moe_grouped_8");
    }
    const LinearOp qkv{{WeightFormat::kNvfp4, 1, 5120, 2048}};
    EXPECT_EQ(choice(qkv, device, 1), device == "h100" ? "cuda_linear_spread" : "cuda_linear_strip_1");
    EXPECT_EQ(choice(qkv, device, 8), device == "h100" ? "cuda_linear_spread" : "cuda_linear_strip_8");
    const AttentionOp attention{{32, 4, 128}};
    EXPECT_EQ(choice(attention, device, 1), "cuda_attention_decode");
    EXPECT_EQ(choice(attention, device, 2048),
              device == "h100" ? "cuda_attention_warpgroups" : "cuda_attention_prefill");
    for (const int64_t sequences : {1, 64, 512, 2048}) {
      EXPECT_EQ(choice(AttentionOp{.heads = {64, 8, 64}, .longest_run = 1}, device, sequences),
                "cuda_attention_decode");
    }
  }
}

TEST(GpuPlan, ASlowRoutingIsNotRunTwiceInTurn) {
  EXPECT_EQ(choice(moe(WeightFormat::kNvfp4, 2048, 512, 256, 8), "h100", 1), "cuda_moe_spread");
  EXPECT_EQ(choice(moe(WeightFormat::kNvfp4, 2048, 512, 512, 10), "h100", 1), "cuda_moe_direct");
}

// A crew that missed a phase of a barrier would hang, as would copies that wait for a stage not yet asked
// for.
TEST(GpuPlan, EachPlaceInASpreadRingStaysWithOneCrew) {
  const DeviceDescription device = describe_device("h100");
  for (const WeightFormat format : {WeightFormat::kNvfp4, WeightFormat::kFp8, WeightFormat::kBFloat16}) {
    for (int tiles = 1; tiles <= 260; ++tiles) {
      for (int strips = 1; strips <= 32; ++strips) {
        for (const int64_t experts : {1, 8}) {
          const WeightShape weight{format, experts, 16, int64_t{tiles} * cuda::kTileColumns};
          const auto shape = cuda::SpreadShape::of(weight, strips, 1, strips % 8 + 1, device);
          const int stage_tiles = cuda::kCrewWarps * shape.warp_tiles;
          ASSERT_EQ(shape.strip_stages, ceil_div(tiles, stage_tiles));
          ASSERT_TRUE(shape.stages == strips * shape.strip_stages || shape.stages % cuda::kSpreadCrews == 0);
          ASSERT_TRUE(0 < shape.stages_in_flight && shape.stages_in_flight <= shape.stages &&
                      shape.stages <= cuda::kMostSpreadStages)
              << strips << " strips of " << tiles << " tiles";
        }
      }
    }
  }
}

TEST(GpuPlan, OnlyALargeDenseWeightTakesTheRoomOfTheNextKernel) {
  const DeviceDescription device = describe_device("h100");
  const auto leaves_room = [&](const WeightShape& weight, int strips) {
    return 2 * cuda::SpreadShape::of(weight, strips, 1, 1, device).shared_bytes <
           device.shared_memory_per_block;
  };
  EXPECT_TRUE(leaves_room({WeightFormat::kNvfp4, 1, 5120, 2048}, 3));      // Qwen3's Q, K and V
  EXPECT_FALSE(leaves_room({WeightFormat::kBFloat16, 1, 5120, 2880}, 3));  // gpt-oss's
  EXPECT_TRUE(leaves_room({WeightFormat::kMxfp4, 32, 5760, 2880}, 11));    // its experts
}

// A plan assesses only the last token count of each range.
TEST(GpuPlan, ASpreadProductThatFitsAlsoFitsWithFewerTokens) {
  const DeviceDescription device = describe_device("h100");
  for (const WeightFormat format : {WeightFormat::kNvfp4, WeightFormat::kFp8, WeightFormat::kBFloat16}) {
    for (const int64_t rows : {128, 1024, 1904, 2080, 4096}) {
      for (int64_t columns = 1024; columns <= 16384; columns += 128) {
        const LinearOp op{{format, 1, rows, columns}};
        bool more_fit = false;
        for (int tokens = 64; tokens > 0; --tokens) {
          const auto shape = cuda::SpreadLinearShape::of(op, tokens, /*norms=*/true, device);
          const bool fits = cuda::kSpreadStaticBytes + shape.shared_bytes <= device.shared_memory_per_block &&
                            shape.block.strips * shape.block.tokens <= cuda::kMostSpreadResults;
          ASSERT_TRUE(fits || !more_fit) << op.describe() << " at " << tokens << " tokens";
          more_fit = more_fit || (fits && shape.blocks * shape.token_tiles <= device.processors);
        }
      }
    }
  }
}

TEST(GpuPlan, AKernelThatFailedItsCheckIsNotLaunchedByAnother) {
  DeviceDescription device = describe_device("a100");
  const auto chosen = [&] {
    return Operation<AttentionOp>({{32, 4, 128}}, device, {}).plan().range_for(32).chosen().kernel;
  };
  EXPECT_EQ(chosen(), "cuda_attention_short_prompt");
  device.failed_kernels.emplace("cuda_attention_prefill", "a wrong result");
  EXPECT_EQ(chosen(), "cuda_attention_decode");
}

// An offloaded layer must run its own kernels on a cache, which holds more experts.
TEST(GpuPlan, TheStreamedKernelFitsWhateverTheNumberOfExperts) {
  DeviceDescription device = describe_device("h100");
  device.processors = 114;
  const auto bytes = [&](int64_t experts) {
    const MoeOp op = moe(WeightFormat::kNvfp4, 4096, 1536, experts, 8);
    return cuda::StreamedShape::of(op, op.gate_up, 16, device).shared_bytes;
  };
  EXPECT_EQ(bytes(64), bytes(1000));
}

TEST(GpuPlan, WideHeadsTakeTheKernelsThatFitEachGpu) {
  for (const KvFormat format : kKvFormats) {
    const AttentionOp prompt{.heads = {16, 2, 256, true}, .kv_format = format};
    SCOPED_TRACE(prompt.describe());
    EXPECT_EQ(choice(prompt, "h100", 2048), "cuda_attention_warpgroups");
    EXPECT_EQ(choice(prompt, "rtx-5090", 2048), "cuda_attention_prefill");
    EXPECT_EQ(choice(prompt, "t4", 2048), "cuda_attention_decode");
    AttentionOp drafted = prompt;
    drafted.longest_run = 5;
    EXPECT_EQ(choice(drafted, "h100", 5), "cuda_attention_drafts");
    for (const std::string_view device : {"h100", "rtx-5090"}) {
      AttentionOp op = prompt;
      op.longest_run = 1;
      for (const int64_t sequences : {2, 64, 512})
        EXPECT_EQ(choice(op, device, sequences), "cuda_attention_decode");
      op.rope = {.heads = op.heads, .kv_format = format, .unrotated = 192};
      EXPECT_EQ(choice(op, device, 1), "cuda_attention_rope_decode");
    }
  }
}

TEST(GpuPlan, OneTokensAttentionRunsInOneEvenWave) {
  for (const std::string_view name : {"rtx-3090", "a100", "h100", "rtx-5090"}) {
    const DeviceDescription device = describe_device(name);
    for (const HeadShape heads : {HeadShape{64, 8, 64}, {32, 4, 128}, {16, 2, 256, true}}) {
      for (const KvFormat format : kKvFormats) {
        const AttentionOp op{.heads = heads, .kv_format = format};
        SCOPED_TRACE(concat(name, ", ", op.describe()));
        const cuda::DecodeShape shape = cuda::decode_shape(op, 1, /*does_rope=*/true, device);
        const int64_t fit = device.shared_memory_per_block /
                            (shape.shared_bytes + cuda::rope_attention_shared_bytes(heads.dimension));
        const int64_t share = ceil_div(cuda::decode_blocks_per_token(op) * shape.splits, device.processors);
        EXPECT_GE(fit, share);
        EXPECT_TRUE(fit == share || !device.has(Feature::kDependentLaunch));
      }
    }
  }
}

TEST(GpuPlan, APromptsKeysAreSplitOnlyToFillTheGpuAndWithinTheWorkspace) {
  const DeviceDescription device = describe_device("h100");
  for (const HeadShape heads : {HeadShape{64, 8, 64}, {32, 4, 128}, {16, 2, 256, true}}) {
    const AttentionOp op{heads};
    SCOPED_TRACE(op.describe());
    EXPECT_EQ(choice(op, "h100", 24), "cuda_attention_short_prompt");
    EXPECT_TRUE(cuda::decodes_faster(op, {24, 1, 24, 0}, device));
    EXPECT_FALSE(cuda::decodes_faster(op, {24, 1, 24, 4096}, device));
    for (const cuda::PromptKernel& kernel :
         {cuda::PromptKernel::on_warps(op, device), cuda::PromptKernel::on_warpgroups(op, device)}) {
      const auto splits = [&](int64_t tokens, int64_t context) {
        return cuda::choose_prompt_splits(op, {tokens, 1, tokens, context}, kernel, device).count;
      };
      EXPECT_GT(splits(128, 4096), 1);
      EXPECT_EQ(splits(8192, 32768), 1);
      for (int64_t tokens = 1; tokens < 3000; tokens += 1 + tokens / 8) {
        EXPECT_EQ(splits(tokens, 0), 1);
        if (const int count = splits(tokens, 1 << 20); count > 1) {
          EXPECT_LE(count * tokens * heads.query_heads * (heads.dimension + 2) * 4,
                    cuda::prompt_workspace_bytes(op, tokens, kernel));
        }
      }
      EXPECT_LT(cuda::prompt_workspace_bytes(op, 1 << 17, kernel), 70 << 20);
    }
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
  constexpr std::array kFormats = {WeightFormat::kNvfp4, WeightFormat::kMxfp4, WeightFormat::kBFloat16,
                                   WeightFormat::kFp8};
  std::mt19937 random(1);
  const auto up_to = [&](int most) { return 1 + static_cast<int>(random() % most); };
  for (int round = 0; round < 30; ++round) {
    const auto format = kFormats[round % kFormats.size()];
    for (const DeviceDescription& device :
         {describe_device("h100"), describe_device("rtx-3090"), describe_device("t4")}) {
      const int experts = up_to(1024);
      expect_sound_plan(
          moe(format, 32L * up_to(256), 32L * up_to(128), experts, up_to(std::min(experts, 32))), device);
      expect_sound_plan(LinearOp{{format, 1, up_to(200000), 32L * up_to(512)}}, device);
      const int kv_heads = up_to(16);
      expect_sound_plan(AttentionOp{{kv_heads * up_to(32), kv_heads, 8 * up_to(32)}, 1, round % 2 * 128},
                        device);
      expect_sound_plan(AttentionOp{{kv_heads * up_to(32), kv_heads, 32 * up_to(8)},
                                    1,
                                    round % 2 * 128,
                                    kKvFormats[round % kKvFormats.size()],
                                    true},
                        device);
    }
  }
}

MoeOp with_fp8(const MoeOp& op) { return with_activations(op, Activations::kFp8); }

TEST(GpuPlan, NativeFp4TakesManyTokensAndLeavesOneInBFloat16) {
  const LinearOp qkv =
      with_activations(LinearOp{{WeightFormat::kNvfp4, 1, 5120, 2048}}, Activations::kNativeFp4);
  for (const std::string_view device : {"rtx-5090", "rtx-pro-6000", "dgx-spark"}) {
    for (const MoeOp& weights : {kQwen, kGptOss}) {
      const MoeOp op = with_activations(weights, Activations::kNativeFp4);
      EXPECT_EQ(choice(op, device, 1), "cuda_moe_direct");
      EXPECT_EQ(choice(op, device, 2048), "cuda_moe_native_64");
      expect_sound_plan(op, describe_device(device));
    }
    EXPECT_EQ(choice(qkv, device, 1), "cuda_linear_strip_1");
    EXPECT_EQ(choice(qkv, device, 2048), "cuda_linear_native_64");
    expect_sound_plan(qkv, describe_device(device));
  }
  EXPECT_THAT([&] { choice(qkv, "h100", 1); }, ThrowsMessage<Error>(HasSubstr("H100 80GB HBM3 lacks")));
}

TEST(GpuPlan, Tcgen05TakesManyTokensAndOtherKernelsReadItsLayout) {
  for (const std::string_view name : {"b200", "gb300", "thor"}) {
    DeviceDescription device = describe_device(name);
    const Activations native = as_taken_by(device, Activations::kNativeFp4);
    const LinearOp qkv = with_activations(LinearOp{{WeightFormat::kNvfp4, 1, 5120, 2048}}, native);
    EXPECT_EQ(choice(qkv, name, 1), "cuda_linear_strip_1");
    EXPECT_EQ(choice(qkv, name, 2048), "cuda_linear_tcgen05") << name;
    expect_sound_plan(qkv, device);
    for (const MoeOp& weights : {kQwen, kGptOss}) {
      const MoeOp op = with_activations(weights, native);
      EXPECT_EQ(choice(op, name, 1), "cuda_moe_direct");
      // Thor's memory is so slow that narrow experts lose more to their float32 sums than they gain.
      EXPECT_EQ(choice(op, name, 2048),
                name == "thor" && weights == kQwen ? "cuda_moe_grouped_64" : "cuda_moe_tcgen05")
          << name;
      expect_sound_plan(op, device);
    }
    device.failed_kernels.emplace("cuda_moe_tcgen05", "a test");
    EXPECT_EQ(
        Operation<MoeOp>(with_activations(kQwen, native), device, {}).plan().range_for(2048).chosen().kernel,
        "cuda_moe_grouped_64");
  }
}

TEST(GpuPlan, AdaAndSm120MultiplyManyTokensInFp8) {
  const LinearOp qkv = with_activations(LinearOp{{WeightFormat::kFp8, 1, 5120, 2048}}, Activations::kFp8);
  for (const std::string_view device : {"rtx-4090", "l4", "l40s", "rtx-5090", "rtx-pro-6000"}) {
    EXPECT_EQ(choice(qkv, device, 1), "cuda_linear_strip_1");
    EXPECT_EQ(choice(qkv, device, 2048), "cuda_linear_tiled_fp8_64") << device;
    EXPECT_EQ(choice(with_fp8(kGptOss), device, 1), "cuda_moe_direct");
    EXPECT_EQ(choice(with_fp8(kGptOss), device, 2048), "cuda_moe_grouped_fp8_64") << device;
    expect_sound_plan(qkv, describe_device(device));
    expect_sound_plan(with_fp8(kGptOss), describe_device(device));
  }
}

// A changed rule could give a strip to one warp, and still be right.
TEST(GpuPlan, FewTokensKeepTheirLaunchShapes) {
  for (const std::string_view name : preset_names()) {
    const DeviceDescription device = describe_device(name);
    for (const MoeOp& op : {kQwen, kGptOss}) {
      for (const int64_t tokens : {1, 8}) {
        const int64_t strips = tokens * op.slots() * cuda::StripGeometry::of(op.gate_up).strips;
        EXPECT_EQ(cuda::warps_per_strip(op.gate_up, strips, 1, device), 6) << name;
      }
      EXPECT_GE(cuda::direct_down_parts(op, device) * op.slots(), name == "t4" ? 8 : 16) << name;
    }
  }
}

TEST(GpuPlan, Fp8IsUsedOnlyWhenAllowedAndForManyTokens) {
  const DeviceDescription device = describe_device("h100");
  const Operation<MoeOp> usual(kGptOss, device, {});
  for (const TokenRangePlan& range : usual.plan().ranges)
    EXPECT_FALSE(range.chosen().assessment.quantizes_activations);
  const Operation<MoeOp> allowed(with_fp8(kGptOss), device, {});
  EXPECT_FALSE(allowed.plan().range_for(1).chosen().assessment.quantizes_activations);
  for (const int64_t tokens : {2048, 8192}) {
    const Candidate& chosen = allowed.plan().range_for(tokens).chosen();
    EXPECT_EQ(chosen.kernel, "cuda_moe_pipelined_fp8");
    EXPECT_TRUE(chosen.assessment.quantizes_activations);
  }
  for (const MoeOp& op : {kGptOss, moe(WeightFormat::kMxfp4, 96, 352, 512, 10)})
    expect_sound_plan(with_fp8(op), device);
  EXPECT_EQ(packed_bytes(Backend::kCuda, with_fp8(kGptOss).down), packed_bytes(Backend::kCuda, kGptOss.down));
}

TEST(GpuPlan, Fp8IsRefusedWithoutItsTensorCores) {
  EXPECT_THAT([] { choice(with_fp8(kGptOss), "a100", 1); },
              ThrowsMessage<Error>(testing::AllOf(HasSubstr("FP8"), HasSubstr("A100 80GB lacks"))));
}

TEST(GpuPlan, NamesTheLimitThatAShapeBreaks) {
  EXPECT_THAT([] { choice(moe(WeightFormat::kMxfp4, 64, 64, 2048, 2), "h100", 1); },
              ThrowsMessage<Error>(HasSubstr("at most 1024 experts")));
  EXPECT_THAT(
      [] {
        choice(AttentionOp{{8, 8, 264}}, "h100", 1);
      },
      ThrowsMessage<Error>(HasSubstr("at most 256")));
}

TEST(GpuPlan, PackingAddsAtMostOnePercentAtRealShapes) {
  for (const WeightShape& shape : {kQwen.gate_up, kQwen.down, kGptOss.gate_up, kGptOss.down}) {
    EXPECT_LE(packed_bytes(Backend::kCuda, shape), shape.experts * shape.bytes_per_expert() * 101 / 100);
  }
}

}  // namespace
}  // namespace nybble
