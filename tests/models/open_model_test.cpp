// Models from configs alone. The Python tests cover stored weights, against transformers.
#include <cmath>
#include <set>

#include "nybble/models/model.h"
#include "nybble/ops/attention.h"
#include "nybble/ops/moe.h"
#include "nybble/program/fusion.h"
#include "tests/checkpoint/scratch_folder.h"
#include "tests/models/weight_of.h"

namespace nybble {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
constexpr WeightFormat kNvfp4 = WeightFormat::kNvfp4;
constexpr WeightFormat kMxfp4 = WeightFormat::kMxfp4;
constexpr WeightFormat kBFloat16 = WeightFormat::kBFloat16;

// Later keys override earlier ones.
Model open_tiny(const std::string& model_type, const std::string& changes, ModelOptions options = {}) {
  const ScratchFolder folder;
  folder.write("config.json",
               concat(R"({"model_type": ")", model_type, R"(", "vocab_size": 100, "hidden_size": 64,
    "num_hidden_layers": 4, "num_attention_heads": 4, "intermediate_size": 96, "moe_intermediate_size": 32,
    "num_local_experts": 4, "num_experts_per_tok": 2)",
                      changes.empty() ? "" : ", ", changes, "}"));
  folder.write("generation_config.json", R"({"eos_token_id": [7, 8]})");
  options.generate_weights = true;
  return open_model(folder.path(), options);
}

const WeightStack& in_layer(const Model& model, std::string_view module, int layer = 0) {
  return test::weight_of(model, concat("model.layers.", layer, ".", module));
}

// Of the nodes with this role, in order.
template <class Op>
std::vector<Op> operations(const Model& model, std::string_view role) {
  std::vector<Op> found;
  for (const Node& node : model.program.body) {
    if (node.role == role) found.push_back(node.as<Op>()->op({model.program.weights}));
  }
  return found;
}

// They start at 1, as a norm's generated weights do, but then fall.
std::vector<float> rope_frequencies(const Model& model) {
  return *std::ranges::find_if(model.program.vectors,
                               [](const auto& values) { return values[0] == 1 && values[1] != 1; });
}

int64_t bytes_of(const WeightStack& stack) {
  const WeightShape shape = stack.shape();
  return stored_bytes(shape.format, shape.experts * shape.rows * shape.columns);
}

TEST(BuiltIn, Qwen3IsQuantisedAsPublished) {
  Model model = open_model("qwen3-30b-a3b", {.generate_weights = true});
  fuse(model.program);
  ASSERT_EQ(model.layers, 48);
  ASSERT_EQ(in_layer(model, "self_attn.q_proj").matrices.size(), 3);
  EXPECT_NEAR(
      48.0 * (bytes_of(in_layer(model, "self_attn.q_proj")) + bytes_of(in_layer(model, "self_attn.o_proj"))),
      509.6e6, 1e5);
  EXPECT_NEAR(48.0 *
                  (bytes_of(in_layer(model, "mlp.experts.up_proj")) +
                   bytes_of(in_layer(model, "mlp.experts.down_proj"))) *
                  8 / 128,
              1019.2e6, 1e5);
  EXPECT_EQ(in_layer(model, "mlp.gate").format, kBFloat16);
  EXPECT_EQ(test::weight_of(model, "lm_head").format, kBFloat16);
  EXPECT_NEAR(model.checkpoint_bytes, 18.09e9, 1e7);
}

TEST(BuiltIn, GptOssHasItsWindowsClampAndYarn) {
  const Model model = open_model("gpt-oss-20b", {.generate_weights = true});
  EXPECT_EQ(operations<AttentionOp>(model, "decode_attention")[22].window, 128);
  EXPECT_EQ(operations<AttentionOp>(model, "decode_attention")[23].window, 0);
  EXPECT_EQ(in_layer(model, "self_attn.q_proj").format, kBFloat16);
  EXPECT_EQ(in_layer(model, "mlp.experts.down_proj").format, kMxfp4);
  EXPECT_EQ(operations<MoeOp>(model, "experts")[0].activation, GatedActivation::gpt_oss(7));
  EXPECT_FLOAT_EQ(operations<RopeOp>(model, "rope")[0].magnitude, 1 + 0.1F * std::log(32.0F));
  for (int pair = 0; pair < 32; ++pair) {
    const double ramp = std::clamp((pair - 8.0928) / (17.3980 - 8.0928), 0.0, 1.0);
    const double expected = std::pow(150000, -pair / 32.0) * (1 - ramp + ramp / 32);
    EXPECT_NEAR(rope_frequencies(model)[pair] / expected, 1, 1e-4) << pair;
  }
}

// Layer 0 has only a window, and layer 2 compresses. The ramp's bounds are rounded outward, to 15 and 25.
TEST(BuiltIn, DeepseekV4HasYarnOnlyWhereItCompresses) {
  const Model model = open_model("deepseek-v4-flash", {.generate_weights = true, .num_hidden_layers = 3});
  std::vector<std::vector<float>> tables;
  std::ranges::copy_if(model.program.vectors, std::back_inserter(tables),
                       [](const std::vector<float>& values) { return values.size() == 32; });
  ASSERT_EQ(tables.size(), 2);
  for (int pair = 0; pair < 32; ++pair) {
    const double ramp = std::clamp((pair - 15) / 10.0, 0.0, 1.0);
    EXPECT_NEAR(tables[0][pair] / std::pow(10000, -pair / 32.0), 1, 1e-6) << pair;
    EXPECT_NEAR(tables[1][pair] / std::pow(160000, -pair / 32.0), 1 - ramp + ramp / 16, 1e-6) << pair;
  }
}

TEST(BuiltIn, NeedsGeneratedWeights) {
  EXPECT_THAT(built_in_models(), ElementsAre("qwen3-30b-a3b", "qwen3.6-35b-a3b", "gpt-oss-20b",
                                             "gpt-oss-120b", "deepseek-v4-flash"));
  EXPECT_THAT(refusal([] { return open_model("gpt-oss-20b", {}); }), HasSubstr("--load-format dummy"));
  EXPECT_THAT(refusal([] { return open_model("gpt-oss", {.generate_weights = true}); }),
              HasSubstr("gpt-oss-120b"));
}

TEST(OpenModel, GeneratedMatricesAllDiffer) {
  const Model model = open_tiny("qwen3_moe", "");
  std::set<uint64_t> seeds;
  for (int layer = 0; layer < 4; ++layer) {
    for (const WeightMatrix& matrix : in_layer(model, "mlp.experts.up_proj", layer).matrices)
      seeds.insert(matrix.recipe.value().seed);
  }
  EXPECT_EQ(seeds.size(), 4 * 4 * 2);
}

TEST(OpenModel, EndTokensComeFromBothFiles) {
  EXPECT_THAT(open_tiny("llama", R"("eos_token_id": 8)").end_tokens, ElementsAre(8, 7));
  const Model model = open_tiny("llama", R"("eos_token_id": [5, 100])");
  EXPECT_THAT(model.end_tokens, ElementsAre(5, 7, 8));
  EXPECT_THAT(model.warnings, ElementsAre(HasSubstr("eos_token_id[1] is 100")));
}

TEST(OpenModel, YarnAddedByHandKeepsTheBaseAndLengthensTheContext) {
  const Model model =
      open_tiny("qwen3", R"("rope_parameters": {"rope_theta": 1e6}, "max_position_embeddings": 40960,
      "rope_scaling": {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 32768})");
  EXPECT_FLOAT_EQ(rope_frequencies(model)[1], std::pow(1e6F, -1.0F / 64));
  EXPECT_EQ(model.max_positions, 131072);
}

TEST(OpenModel, AnExcludedProjectionSplitsQueryKeyValue) {
  Model model = open_tiny("llama", R"("quantization_config": {"quant_algo": "NVFP4", "ignore": ["v_proj"]})");
  fuse(model.program);
  EXPECT_EQ(in_layer(model, "self_attn.q_proj").matrices.size(), 2);
  EXPECT_EQ(in_layer(model, "self_attn.v_proj").format, kBFloat16);
}

TEST(Quantize, CoversProjectionsAlone) {
  const Model model = open_tiny("granitemoe", "", {.quantize = kMxfp4, .quantize_attention = kMxfp4});
  for (const WeightStack* stack : {&in_layer(model, "self_attn.q_proj"), &in_layer(model, "self_attn.o_proj"),
                                   &in_layer(model, "block_sparse_moe.experts.up_proj"),
                                   &in_layer(model, "block_sparse_moe.experts.down_proj")}) {
    EXPECT_EQ(stack->format, kMxfp4);
  }
  for (const WeightStack* stack :
       {&test::weight_of(model, "model.embed_tokens"), &test::weight_of(model, "lm_head"),
        &in_layer(model, "block_sparse_moe.router.layer")}) {
    EXPECT_EQ(stack->format, kBFloat16);
  }
}

TEST(Quantize, GivesATiedHeadItsOwnCopy) {
  const std::string tied = R"("tie_word_embeddings": true)";
  const Model model = open_tiny("llama", tied, {.quantize_head = kNvfp4});
  EXPECT_EQ(model.program.used_weights().size(), open_tiny("llama", tied).program.used_weights().size() + 1);
  EXPECT_EQ(test::weight_of(model, "lm_head").format, kNvfp4);
  EXPECT_EQ(test::weight_of(model, "model.embed_tokens").format, kBFloat16);
}

TEST(Quantize, IsNeverDroppedInSilence) {
  const std::string experts = R"("quantization_config": {"quant_method": "mxfp4"})";
  const Model partly = open_tiny("gpt_oss", experts, {.quantize = kNvfp4});
  EXPECT_EQ(in_layer(partly, "self_attn.o_proj").format, WeightFormat::kFp8);
  EXPECT_EQ(in_layer(partly, "mlp.experts.down_proj").format, kMxfp4);
  EXPECT_THAT(partly.warnings, ElementsAre(HasSubstr("already mxfp4")));
  EXPECT_TRUE(open_tiny("gpt_oss", experts, {.quantize = kMxfp4}).warnings.empty());

  const std::string all = R"("quantization_config": {"quant_algo": "NVFP4"})";
  EXPECT_THAT(refusal([&] { return open_tiny("llama", all, {.quantize = kMxfp4}); }),
              HasSubstr("already quantised"));
  EXPECT_THAT(refusal([&] { return open_tiny("llama", all, {.quantize_head = kMxfp4}); }),
              HasSubstr("already nvfp4"));
}

TEST(OpenModel, RefusesSettingsThatItCannotHonour) {
  const std::vector<std::array<std::string, 3>> cases = {
      {"mixtral", "", "mixtral"},
      {"qwen3", R"("architectures": ["Qwen3ForSequenceClassification"])", "Qwen3ForSequenceClassification"},
      {"mistral", R"("architectures": ["LlamaForCausalLM"])", "does not go with"},
      {"llama", R"("hidden_act": "gelu")", "hidden_act"},
      {"llama", R"("sliding_window": 64)", "sliding_window"},
      {"llama", R"("partial_rotary_factor": 0.5)", "partial_rotary_factor"},
      {"llama", R"("rope_interleaved": true)", "rope_interleaved"},
      {"llama", R"("is_causal": false)", "is_causal"},
      {"llama", R"("dtype": "int8")", "dtype"},
      {"llama", R"("rope_scaling": {"type": "dynamic", "factor": 2})", "dynamic"},
      {"llama", R"("rope_scaling": {"rope_type": "llama3"})", "rope_scaling.factor"},
      {"qwen3", R"("rope_parameters": {"full_attention": {"rope_theta": 5}})", "full_attention"},
      {"qwen3", R"("num_hidden_layers": 1, "layer_types": ["linear_attention"])", "linear_attention"},
      {"gpt_oss", R"("layer_types": ["full_attention"])", "1 entries for 4 layers"},
      {"gpt_oss", R"("sliding_window": null)", "sliding_window"},
      {"qwen3_moe", R"("shared_expert_intermediate_size": 64)", "shared_expert_intermediate_size"},
      {"qwen3_moe", R"("num_experts": 8)", "disagrees"},
      {"qwen3_moe", R"("num_experts_per_tok": 5)", "num_experts_per_tok"},
      {"qwen3_moe", R"("decoder_sparse_step": 0)", "decoder_sparse_step"},
      {"granitemoe", R"("logits_scaling": 0)", "logits_scaling"},
      {"llama", R"("num_key_value_heads": 3)", "does not divide"},
      {"llama", R"("head_dim": 63)", "head_dim"},
      {"llama", R"("hidden_size": 2)", "head_dim"},
      {"llama", R"("vocab_size": 9223372036854775807)", "vocab_size"},
      {"llama", R"("intermediate_size": 232, "quantization_config": {"quant_algo": "NVFP4"})", "down_proj"},
      {"qwen3_moe", R"("num_hidden_layers": 512, "num_local_experts": 4096)", "experts in all"},
      {"gpt_oss", R"("intermediate_size": 262144, "num_local_experts": 4096)", "too large to generate"},
  };
  for (const auto& bad : cases) {
    EXPECT_THAT(refusal([&] { return open_tiny(bad[0], bad[1]); }), HasSubstr(bad[2])) << bad[1];
  }
}

class PublishedConfigs : public testing::Test {
 protected:
  void SetUp() override {
    const char* shared = std::getenv("NYBBLE_SHARED_DIR");
    if (shared != nullptr) folder_ = std::filesystem::path(shared) / "configs";
    if (!std::filesystem::is_directory(folder_)) GTEST_SKIP() << "NYBBLE_SHARED_DIR has no published configs";
  }

  [[nodiscard]] Model open(const std::string& name) const {
    return open_model(folder_ / name, {.generate_weights = true});
  }

  std::filesystem::path folder_;
};

TEST_F(PublishedConfigs, OpenOrAreRefusedWithTheCause) {
  const std::set<std::string> accepted = {"Qwen--Qwen3-0.6B",
                                          "Qwen--Qwen3-30B-A3B-FP8",
                                          "Qwen--Qwen3-Next-80B-A3B",
                                          "Qwen--Qwen3.5-122B-A10B-FP8",
                                          "Qwen--Qwen3.5-35B-A3B",
                                          "RedHatAI--Qwen3.5-122B-A10B-NVFP4",
                                          "deepseek-ai--DeepSeek-V4-Flash",
                                          "nvidia--DeepSeek-V4-Flash-NVFP4",
                                          "nvidia--Qwen3-235B-A22B-NVFP4",
                                          "nvidia--Qwen3.5-122B-A10B-NVFP4",
                                          "nvidia--Qwen3.6-27B-NVFP4",
                                          "nvidia--Qwen3.6-35B-A3B-NVFP4",
                                          "openai--gpt-oss-120b",
                                          "openai--gpt-oss-20b"};
  for (const auto& entry : std::filesystem::directory_iterator(folder_)) {
    if (!std::filesystem::exists(entry.path() / "config.json")) continue;
    const std::string name = entry.path().filename();
    EXPECT_THAT(refusal([&] { return open(name); }),
                HasSubstr(accepted.contains(name) ? "(accepted)" : "config.json: architectures[0] is \""))
        << name;
  }
}

TEST_F(PublishedConfigs, DeepseekV4MatchesTheBuiltInOne) {
  const ModelOptions options{.generate_weights = true, .num_hidden_layers = 4};
  const Model published = open_model((folder_ / "deepseek-ai--DeepSeek-V4-Flash").string(), options);
  const Model built_in = open_model("deepseek-v4-flash", options);
  EXPECT_TRUE(published.program.vectors == built_in.program.vectors);
  EXPECT_EQ(operations<MoeOp>(published, "experts"), operations<MoeOp>(built_in, "experts"));
  EXPECT_EQ(published.end_tokens, built_in.end_tokens);
}

TEST_F(PublishedConfigs, MatchTheBuiltInOnes) {
  for (const std::string name : {"gpt-oss-20b", "gpt-oss-120b"}) {
    const Model published = open("openai--" + name);
    const Model built_in = open_model(name, {.generate_weights = true});
    EXPECT_EQ(published.checkpoint_bytes, built_in.checkpoint_bytes);
    EXPECT_EQ(rope_frequencies(published), rope_frequencies(built_in));
    EXPECT_EQ(published.max_positions, built_in.max_positions);
    EXPECT_EQ(operations<RopeOp>(published, "rope"), operations<RopeOp>(built_in, "rope"));
    EXPECT_EQ(operations<MoeOp>(published, "experts"), operations<MoeOp>(built_in, "experts"));
  }
}

}  // namespace
}  // namespace nybble
