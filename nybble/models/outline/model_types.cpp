#include "nybble/models/outline/model_types.h"

#include <algorithm>

#include "nybble/core/comma_separated.h"

namespace nybble {
namespace {

constexpr std::array<std::string_view, 3> kNumberedMatrices = {"w1", "w3", "w2"};
constexpr ModuleNames kMixtralNames = {.moe = "block_sparse_moe", .expert = kNumberedMatrices};
constexpr std::string_view kDeepseekV3Defaults =
    R"({"q_lora_rank": 1536, "n_shared_experts": 1, "first_k_dense_replace": 3})";

constexpr auto kModelTypes = std::to_array<ModelType>({
    {"deepseek_v2", "DeepseekV2ForCausalLM", latent_attention, deepseek_feed_forward,
     R"({"q_lora_rank": 1536, "n_shared_experts": 2})"},
    {"deepseek_v3", "DeepseekV3ForCausalLM", latent_attention, deepseek_feed_forward, kDeepseekV3Defaults},
    {"glm4_moe", "Glm4MoeForCausalLM", grouped_query_attention, deepseek_feed_forward,
     R"({"num_key_value_heads": 8, "n_shared_experts": 1, "first_k_dense_replace": 1})"},
    {"kimi_k2", "DeepseekV3ForCausalLM", latent_attention, deepseek_feed_forward, kDeepseekV3Defaults},
    {"kimi_linear", "KimiLinearForCausalLM", kimi_attention, kimi_feed_forward,
     R"({"n_shared_experts": 1, "first_k_dense_replace": 1})", kMixtralNames},
    {"llama4_text",
     "Llama4ForCausalLM",
     grouped_query_attention,
     llama4_feed_forward,
     R"({"num_key_value_heads": 8, "head_dim": 128})",
     {.mlp = "feed_forward", .moe = "feed_forward", .shared = "shared_expert"}},
    {"minimax_m2", "MiniMaxM2ForCausalLM", grouped_query_attention, mixtral_feed_forward,
     R"({"num_key_value_heads": 8, "head_dim": 128})", kMixtralNames},
    {"mistral", "MistralForCausalLM", grouped_query_attention, dense_feed_forward,
     R"({"num_key_value_heads": 8})"},
    {"mistral4", "Mistral4ForCausalLM", latent_attention, deepseek_feed_forward,
     R"({"q_lora_rank": 1024, "n_shared_experts": 1})"},
    {"mixtral", "MixtralForCausalLM", grouped_query_attention, mixtral_feed_forward,
     R"({"num_key_value_heads": 8})", kMixtralNames},
    {"olmoe", "OlmoeForCausalLM", grouped_query_attention, mixtral_feed_forward},
    {"qwen2", "Qwen2ForCausalLM", grouped_query_attention, dense_feed_forward,
     R"({"num_key_value_heads": 32})"},
    {"qwen2_moe",
     "Qwen2MoeForCausalLM",
     grouped_query_attention,
     qwen2_moe_feed_forward,
     R"({"num_key_value_heads": 16})",
     {.shared = "shared_expert"}},
    // Drafters have the model_type of one of the engine's families, so only the architecture tells them
    // apart.
    {"llama", "LlamaForCausalLMEagle3", eagle3_attention, dense_feed_forward, "{}", {}, Drafting::kEagle3},
    {"qwen3",
     "DFlashDraftModel",
     grouped_query_attention,
     dense_feed_forward,
     R"({"num_key_value_heads": 32, "head_dim": 128})",
     {.layers = "layers."},
     Drafting::kDFlash},
});

// A multimodal model, and the language model in its text_config.
struct Wrapper {
  std::string_view name;
  std::string_view architecture;
  std::string_view text_type;
};

constexpr auto kWrappers = std::to_array<Wrapper>({
    {"kimi_k3", "KimiK3ForConditionalGeneration", "kimi_linear"},
    {"llama4", "Llama4ForConditionalGeneration", "llama4_text"},
    {"mistral3", "Mistral3ForConditionalGeneration", "mistral"},
    {"mistral3", "Mistral3ForConditionalGeneration", "mistral4"},
});

// The architecture must agree too: a classifier of a listed type has other layers.
template <class Entry>
bool describes(const Entry& entry, const Json& config) {
  const std::vector<Json> architectures = config["architectures"].one_or_several();
  return config["model_type"].text_or(entry.name) == entry.name &&
         (architectures.empty() || architectures.front().text() == entry.architecture);
}

}  // namespace

LanguageModel find_language_model(const Json& config) {
  const Json text = config["text_config"];
  for (const Wrapper& wrapper : kWrappers) {
    if (describes(wrapper, config) && text["model_type"].text_or("") == wrapper.text_type) {
      return {std::ranges::find(kModelTypes, wrapper.text_type, &ModelType::name), text, true};
    }
  }
  for (const ModelType& type : kModelTypes) {
    if (describes(type, config))
      return {&type, config, std::ranges::count(kWrappers, type.name, &Wrapper::text_type) > 0};
  }
  const auto label = [](const ModelType& type) {
    return type.drafting == Drafting::kNone ? type.name : type.architecture;
  };
  fail("there is no outline of it as model_type ", config["model_type"].show(),
       text ? " with a text_config of model_type " + text["model_type"].show() : "",
       "; nybble plan outlines the language models of ", comma_separated(kModelTypes, label));
}

}  // namespace nybble
