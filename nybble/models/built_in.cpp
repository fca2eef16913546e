// The shapes and formats of published checkpoints, so that they can be planned and timed without a download.
#include "nybble/models/built_in.h"

#include <utility>

#include "nybble/models/model.h"

namespace nybble {
namespace {

// nvidia/Qwen3-30B-A3B-NVFP4
constexpr std::string_view kQwen3Moe = R"({
  "model_type": "qwen3_moe", "num_hidden_layers": 48, "hidden_size": 2048, "vocab_size": 151936,
  "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128,
  "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": true,
  "max_position_embeddings": 40960, "rope_theta": 1000000, "eos_token_id": 151645,
  "quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["mlp.gate", "lm_head"]}
})";

// nvidia/Qwen3.6-35B-A3B-NVFP4. Its sizes of heads and its layer types are the family's defaults.
constexpr std::string_view kQwen36Moe = R"({
  "model_type": "qwen3_5_moe_text", "num_hidden_layers": 40, "hidden_size": 2048, "vocab_size": 248320,
  "num_attention_heads": 16, "num_key_value_heads": 2, "linear_num_key_heads": 16, "linear_num_value_heads": 32,
  "num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512,
  "shared_expert_intermediate_size": 512,
  "max_position_embeddings": 262144, "rope_theta": 10000000, "eos_token_id": [248044, 248046],
  "quantization_config": {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "ignore": ["mtp*"],
    "quantized_layers": {
    "self_attn": {"quant_algo": "FP8"}, "in_proj_qkv": {"quant_algo": "FP8"},
    "in_proj_z": {"quant_algo": "FP8"}, "out_proj": {"quant_algo": "FP8"},
    "experts": {"quant_algo": "W4A16_NVFP4"}, "shared_expert": {"quant_algo": "W4A16_NVFP4"},
    "lm_head": {"quant_algo": "W4A16_NVFP4"}}}
})";

// openai/gpt-oss-20b and -120b. Their window, YaRN and clamp are the family's defaults.
std::string gpt_oss(int layers, int experts) {
  return concat(R"({"num_hidden_layers": )", layers, R"(, "num_local_experts": )", experts, R"(,
    "model_type": "gpt_oss", "hidden_size": 2880, "vocab_size": 201088,
    "num_attention_heads": 64, "num_key_value_heads": 8, "num_experts_per_tok": 4, "intermediate_size": 2880,
    "eos_token_id": 200002, "quantization_config": {"quant_method": "mxfp4"}})");
}

// deepseek-ai/DeepSeek-V4-Flash. Its attention's other sizes, its router and its clamp are the family's
// defaults.
std::string deepseek_v4_flash() {
  std::string ratios = "0, 0, 4";
  for (int pair = 0; pair < 20; ++pair) ratios += ", 128, 4";
  return concat(R"({"compress_ratios": [)", ratios, R"(],
    "model_type": "deepseek_v4", "num_hidden_layers": 43, "hidden_size": 4096, "vocab_size": 129280,
    "num_attention_heads": 64, "n_routed_experts": 256, "num_experts_per_tok": 6, "moe_intermediate_size": 2048,
    "rope_scaling": {"type": "yarn", "factor": 16, "original_max_position_embeddings": 65536},
    "num_nextn_predict_layers": 1, "eos_token_id": 1,
    "expert_dtype": "fp4", "quantization_config": {"quant_method": "fp8"}})");
}

std::vector<std::pair<std::string, std::string>> configs() {
  return {{"qwen3-30b-a3b", std::string(kQwen3Moe)},
          {"qwen3.6-35b-a3b", std::string(kQwen36Moe)},
          {"gpt-oss-20b", gpt_oss(24, 32)},
          {"gpt-oss-120b", gpt_oss(36, 128)},
          {"deepseek-v4-flash", deepseek_v4_flash()}};
}

}  // namespace

std::vector<std::string> built_in_models() {
  std::vector<std::string> names;
  for (const auto& [name, text] : configs()) names.push_back(name);
  return names;
}

std::optional<ConfigFiles> built_in_config(const std::string& name) {
  for (const auto& [known, text] : configs()) {
    if (known == name) return ConfigFiles{.model = Json::parse(text, name)};
  }
  return std::nullopt;
}

}  // namespace nybble
